"""The supervisor: the main process's event loop, which every video search runs."""

import threading
import time
from typing import Protocol

from edgeface.gallery.snapshot import GallerySnapshot
from edgeface.runtime.messages import Assignment, SourceEnded, WorkerDied, WorkerMessage
from edgeface.runtime.source_state import SourceState

_RECEIVE_TIMEOUT_SECONDS = 0.05  # This also bounds how long a subscriber's request waits for an idle loop.
_SHUTDOWN_TIMEOUT_SECONDS = 1.5  # Workers have this long to send the final decisions of their open encounters.


class WorkerPool(Protocol):
    """Executes assignments, in local processes or on a Ray cluster. Each source is identified by an integer ID."""

    capacity: int  # Maximum number of concurrent assignments.

    def set_index(self, snapshot: GallerySnapshot) -> None:
        """Make the workers search the index of `snapshot`. Call it before the first assignment."""

    def assign_source(self, source_id: int, assignment: Assignment) -> None: ...

    def receive_messages(self, timeout: float) -> list[tuple[int, WorkerMessage | WorkerDied]]: ...

    def stop(self) -> None:
        """Ask each worker to send its remaining decisions and then exit."""

    def close(self) -> None: ...


class SchedulingPolicy(Protocol):
    """The behaviour that differs between a replay and a live run."""

    sources: dict[int, SourceState]

    @property
    def is_finished(self) -> bool: ...

    def schedule_work(self, pool: WorkerPool) -> None:
        """Assign the sources that are ready to `pool`, and run the periodic tasks."""

    def handle_message(self, source_id: int, message: WorkerMessage | WorkerDied) -> None: ...

    def handle_stop(self, source_id: int) -> None:
        """End a source that is still unfinished at shutdown."""

    def finish_output(self) -> None:
        """Complete any output that is still pending after every source has ended."""


def run_supervisor(policy: SchedulingPolicy, pool: WorkerPool, stop_event: threading.Event) -> None:
    """Run until `policy` finishes or `stop_event` is set. Open encounters get final events, even after an error."""
    try:
        while not policy.is_finished and not stop_event.is_set():
            policy.schedule_work(pool)
            _dispatch_messages(policy, pool.receive_messages(_RECEIVE_TIMEOUT_SECONDS))
    finally:
        _shut_down_workers(policy, pool)
        policy.finish_output()


def _dispatch_messages(policy: SchedulingPolicy, messages: list[tuple[int, WorkerMessage | WorkerDied]]) -> None:
    """Pass `messages` to `policy`, and then raise the first fatal error among them, if there is one."""
    for source_id, message in messages:
        policy.handle_message(source_id, _convert_error(message))
    for _, message in messages:
        if isinstance(message, WorkerDied) and message.error:
            raise message.error


def _convert_error(message: WorkerMessage | WorkerDied) -> WorkerMessage | WorkerDied:
    """Convert a model failure to a `SourceEnded` message, so that subscribers receive the cause."""
    return SourceEnded(str(message.error)) if isinstance(message, WorkerDied) and message.error else message


def _shut_down_workers(policy: SchedulingPolicy, pool: WorkerPool) -> None:
    """Stop the workers, dispatch their remaining messages until the timeout, and end every unfinished source."""
    pool.stop()
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    active_source_ids = {source_id for source_id, source in list(policy.sources.items()) if source.state == "started"}
    while active_source_ids and time.monotonic() < deadline:
        for source_id, message in pool.receive_messages(_RECEIVE_TIMEOUT_SECONDS):
            if isinstance(message, SourceEnded | WorkerDied):
                active_source_ids.discard(source_id)
            if not isinstance(message := _convert_error(message), WorkerDied):  # A worker's exit is expected here.
                policy.handle_message(source_id, message)
    pool.close()
    for source_id, source in list(policy.sources.items()):
        if not source.has_ended:
            policy.handle_stop(source_id)
