"""Wrappers for the user's `on_event` callback, so that no alert is lost if it raises an exception or blocks."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from edgeface.common.errors import describe_error
from edgeface.recognition.events import Event

_MAX_PENDING_EVENTS = 100_000
_MAX_PROBLEMS = 1000  # The list is bounded because each event may produce a different message.
_STALL_TIMEOUT_SECONDS = 2.0  # After this long without progress, a stopping run abandons the pending events.

log = logging.getLogger(__name__)


class CallbackDispatcher:
    """Calls `function` with each event. An exception is added to `problems`, and the search continues."""

    def __init__(self, function: Callable[[Event], None], problems: list[str]) -> None:
        self._function, self._problems = function, problems

    def dispatch_event(self, event: Event) -> None:
        try:
            self._function(event)
        except Exception as error:
            path_prefix = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
            self._report_problem(
                f"an event could not be delivered: {path_prefix}{describe_error(error)} ({type(error).__name__})"
            )

    def _report_problem(self, problem: str) -> None:
        if problem not in self._problems and len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)
            log.error("%s", problem)


class BackgroundCallbackDispatcher(CallbackDispatcher):
    """A `CallbackDispatcher` that makes its calls in order on a background thread, and so never blocks the loop."""

    def __init__(self, function: Callable[[Event], None], problems: list[str], stop_event: threading.Event) -> None:
        super().__init__(function, problems)
        self._pending_events, self._stop_event, self._last_progress_time = SimpleQueue[Event | None](), stop_event, 0.0
        self._thread = threading.Thread(target=self._dispatch_pending_events, daemon=True)
        self._thread.start()

    def dispatch_event(self, event: Event) -> None:
        if self._pending_events.qsize() < _MAX_PENDING_EVENTS:
            self._pending_events.put(event)
        else:
            self._report_problem(
                f"events were published but not delivered: the queue limit of {_MAX_PENDING_EVENTS:,} was reached"
            )

    def close(self) -> None:
        """Wait until every event is delivered or, once `stop_event` is set, until the callback stalls."""
        self._pending_events.put(None)
        self._last_progress_time = time.monotonic()
        while self._thread.is_alive() and not (
            self._stop_event.is_set() and time.monotonic() - self._last_progress_time > _STALL_TIMEOUT_SECONDS
        ):
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._report_problem(
                f"{self._pending_events.qsize():,} events were published but not delivered: their consumer stalled"
            )

    def _dispatch_pending_events(self) -> None:
        while event := self._pending_events.get():
            super().dispatch_event(event)
            self._last_progress_time = time.monotonic()
