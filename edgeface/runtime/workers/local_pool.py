"""A pool of local worker processes: startup, message reception, and detection of crashes and hangs."""

import socket
import struct
import time
from multiprocessing.connection import Connection, wait

from edgeface.common.child_process import ChildProcess
from edgeface.common.parallel import count_cores
from edgeface.gallery.snapshot import GallerySnapshot
from edgeface.inference.loader import create_connector, get_server
from edgeface.inference.packs import Pack
from edgeface.inference.weights import fetch_weights
from edgeface.runtime.messages import Assignment, SourceEnded, WorkerDied, WorkerMessage
from edgeface.runtime.workers.control_block import ControlWriter
from edgeface.runtime.workers.worker_process import run_worker, set_socket_option

HANG_TIMEOUT_SECONDS = 30.0  # A replay's worker is considered hung after this long without a message.
_STARTUP_TIMEOUT_SECONDS = 60.0  # The limit for the first message allows for all workers starting concurrently.
_RELEASE_TIMEOUT_SECONDS = 1.5  # A released worker may be silent this long, for example while it waits for a camera.
_READ_TIMEOUT_SECONDS = 2  # Maximum pause within one message from a worker.


class LocalWorkerPool:
    """Up to `capacity` worker processes. They start immediately, so that they load models while the caller does."""

    def __init__(self, pack: Pack, capacity: int) -> None:
        for weights in pack.weight_files:  # Download any missing file once, before each worker needs it.
            fetch_weights(pack, weights)
        self.capacity, self._pack, self._control = capacity, pack, ControlWriter()
        self._connect_to_inference_server = None if pack.device == "cpu" else create_connector(pack)
        self._has_loaded_models = False  # True once any worker has loaded the models.
        self._idle_workers = [self._start_worker() for _ in range(capacity)]
        self._busy_workers: dict[int, _WorkerProcess] = {}  # Keys are source IDs.

    def set_index(self, snapshot: GallerySnapshot) -> None:
        assert snapshot.shared_memory, "the snapshot must be in shared memory"
        self._control.set_index(snapshot.shared_memory)

    def assign_source(self, source_id: int, assignment: Assignment) -> None:
        self._busy_workers[source_id] = self._idle_workers.pop() if self._idle_workers else self._start_worker()
        self._busy_workers[source_id].send_assignment(assignment)

    def receive_messages(self, timeout: float) -> list[tuple[int, WorkerMessage | WorkerDied]]:
        """Terminate the workers that have no assignment, and return the next message of each worker that has one."""
        while self._idle_workers:
            self._idle_workers.pop().kill()
        if self._connect_to_inference_server:
            get_server().check_responsive()
        self._control.set_spare_core(2 * len(self._busy_workers) <= count_cores())
        ready_connections = wait([worker.connection for worker in self._busy_workers.values()], timeout)
        messages = []
        for source_id, worker in list(self._busy_workers.items()):
            if worker.connection in ready_connections or time.monotonic() > worker.deadline:
                message = worker.receive_message()
                if (
                    isinstance(message, WorkerDied)
                    and message.error
                    and self._has_loaded_models
                    and not worker.has_loaded_models
                ):
                    # The error is not fatal, because the workers that have loaded the models can continue.
                    message = WorkerDied(f"could not load the models: {message.error}")
                self._has_loaded_models |= worker.has_loaded_models
                messages.append((source_id, message))
                if isinstance(message, SourceEnded | WorkerDied):
                    del self._busy_workers[source_id]
                    self._idle_workers += [worker] if isinstance(message, SourceEnded) else []
        return messages

    def release_worker(self, source_id: int) -> None:
        """Ask a source's worker to send its final decisions and exit. A `WorkerDied` message follows."""
        if worker := self._busy_workers.get(source_id):
            worker.request_exit()

    def stop(self) -> None:
        # A hung GPU has already been reported, and must not interrupt the shutdown.
        self._connect_to_inference_server = None
        for worker in self._busy_workers.values():
            worker.process.terminate()

    def close(self) -> None:
        for worker in (*self._idle_workers, *self._busy_workers.values()):
            worker.kill()
        self._idle_workers, self._busy_workers = [], {}

    def _start_worker(self) -> "_WorkerProcess":
        connections = [self._connect_to_inference_server()] if self._connect_to_inference_server else []
        return _WorkerProcess(self._pack, self._control.segment_id, connections)


class _WorkerProcess(ChildProcess):
    """One worker process, and the `deadline` for its next message."""

    def __init__(self, pack: Pack, control_id: int, connections: list[Connection]) -> None:
        super().__init__(run_worker, connections)
        set_socket_option(self.connection, socket.SO_RCVTIMEO, struct.pack("ll", _READ_TIMEOUT_SECONDS, 0))
        self.send((pack, control_id))
        self.has_loaded_models = False  # True once the worker has sent a message other than `WorkerDied`.
        self.deadline, self._message_timeout_seconds = 0.0, HANG_TIMEOUT_SECONDS

    def send_assignment(self, assignment: Assignment) -> None:
        self.send(assignment)
        # Opening a stream has two steps, and each may take the camera's full timeout.
        self._message_timeout_seconds = (
            2 * assignment.camera.timeout + 2 if assignment.is_live else HANG_TIMEOUT_SECONDS
        )
        self.deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS

    def request_exit(self) -> None:
        self.process.terminate()
        self.deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        self._message_timeout_seconds = _RELEASE_TIMEOUT_SECONDS

    def receive_message(self) -> WorkerMessage | WorkerDied:
        """Return the next message. If none is available, kill the process and return `WorkerDied`."""
        try:
            if not self.connection.poll():
                return WorkerDied(f"stopped answering (status {self.kill()})")
            message: WorkerMessage | WorkerDied = self.connection.recv()
        except (EOFError, OSError):
            return WorkerDied(f"died (status {self.kill()})")
        if isinstance(message, WorkerDied):
            self.kill()
        else:
            self.has_loaded_models = True
        self.deadline = time.monotonic() + self._message_timeout_seconds
        return message
