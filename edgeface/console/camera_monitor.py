"""Monitoring of the live service and its sources through its heartbeats."""

import threading
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from edgeface.bus.endpoints import get_default_endpoint
from edgeface.bus.events import Heartbeat
from edgeface.bus.subscriber import HEARTBEAT_TIMEOUT_SECONDS, Subscriber
from edgeface.common.display_text import format_truncated_list
from edgeface.common.errors import EdgefaceError
from edgeface.review import audit_queries
from edgeface.storage.database import Gallery

_RESUBSCRIBE_DELAY_SECONDS = 5.0
_MAX_CAMERAS_IN_WARNING = 5


@dataclass(frozen=True)
class CameraStatus:
    """The live service's latest heartbeat, and the warning that every page displays, if there is one."""

    heartbeat: Heartbeat | None  # This is None unless a recent heartbeat came from this gallery's live service.
    warning: str | None


class CameraMonitor:
    """Subscribes to the live service on a background thread, and retains its latest heartbeat."""

    def __init__(self, endpoint: str | None, key_path: Path | None, gallery: Gallery) -> None:
        self.endpoint, self._key_path, self._stream_id = (
            endpoint or get_default_endpoint(),
            key_path,
            gallery.live_stream,
        )
        self._start_time = time.monotonic()
        # A gallery that is used only for replays has no live service, so missing heartbeats cause no warning.
        self._expects_heartbeats = audit_queries.has_live_run(gallery)
        self._last_received: tuple[float, Heartbeat] | None = None
        self._subscription_error: str | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_subscriber, args=[self._create_subscriber()], daemon=True)
        self._thread.start()

    def get_status(self) -> CameraStatus:
        """Return the current status of the live service and its cameras."""
        receive_time, heartbeat = self._last_received or (self._start_time, None)
        if self._subscription_error:
            return CameraStatus(None, self._subscription_error)
        if time.monotonic() - receive_time > HEARTBEAT_TIMEOUT_SECONDS:
            timeout_warning = "The live service has stopped or is out of reach, so no camera is being searched."
            return CameraStatus(None, timeout_warning if self._expects_heartbeats else None)
        if heartbeat and heartbeat.stream != self._stream_id:
            return CameraStatus(None, f"The live service on {self.endpoint} is running on another gallery.")
        return CameraStatus(heartbeat, _build_health_warning(heartbeat) if heartbeat else None)

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _create_subscriber(self) -> Subscriber:
        return Subscriber(self.endpoint, self._key_path, {}, skip_history=True)

    def _run_subscriber(self, subscriber: Subscriber | None) -> None:
        """Receive heartbeats until the monitor is closed, and resubscribe after each error."""
        while not self._stop_event.is_set():
            try:
                with closing(subscriber or self._create_subscriber()) as active_subscriber:
                    self._receive_heartbeats(active_subscriber)
            except EdgefaceError as error:
                subscriber, self._last_received, self._subscription_error = None, None, str(error)
                self._stop_event.wait(_RESUBSCRIBE_DELAY_SECONDS)

    def _receive_heartbeats(self, subscriber: Subscriber) -> None:
        while not self._stop_event.is_set():
            for message in subscriber.iter_messages(0.2, include_heartbeats=True):
                if isinstance(message, Heartbeat):
                    self._subscription_error = None
                    if message.mode == "live":  # A replay's candidates reach the queue through the gallery.
                        self._last_received = time.monotonic(), message
                        self._expects_heartbeats |= message.stream == self._stream_id
                if self._stop_event.is_set():
                    return


def _build_health_warning(heartbeat: Heartbeat) -> str | None:
    """Return a warning if `heartbeat` reports a condition in which sightings may be missing from the queue."""
    failed_sources = [source.source for source in heartbeat.sources if source.state in ("lost", "failed")]
    has_idle_source = any(source.state == "idle" for source in heartbeat.sources)
    warnings = (
        []
        if heartbeat.storing
        else ["The live service could not store its last candidate, so the queue may be behind."]
    )
    if not heartbeat.sources:
        warnings.append("The live service has no camera, so nothing is being searched.")
    elif all(source.state not in ("started", "starting") for source in heartbeat.sources) and (
        failed_sources or has_idle_source
    ):
        warnings.append("No video is coming from any camera, so nothing is being searched.")
    elif failed_sources:
        warnings.append(f"No video is coming from {format_truncated_list(failed_sources, _MAX_CAMERAS_IN_WARNING)}.")
    return " ".join(warnings) or None
