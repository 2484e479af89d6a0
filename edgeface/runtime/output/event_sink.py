"""The event sink, which sends each event to the gallery, then to subscribers, and then to the caller."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from edgeface.bus.catch_up import PAGE_SIZE, CatchUpReply, CatchUpRequest
from edgeface.bus.events import Heartbeat, SourceHealth, Status, StatusState
from edgeface.bus.publisher import Publisher
from edgeface.common.errors import EdgefaceError
from edgeface.recognition.events import Event, Outcome, get_review_stream
from edgeface.review import outcomes, sightings
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.messages import ExcerptReady
from edgeface.runtime.output.callback import CallbackDispatcher
from edgeface.runtime.output.search_audit import build_audit_details, log_search
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.search import GallerySearch
from edgeface.storage.audit import AuditAction
from edgeface.storage.database import Gallery

_HEARTBEAT_INTERVAL_SECONDS = 1.0
_STORAGE_RECOVERED_MESSAGE = "Candidates are being stored again"

log = logging.getLogger(__name__)


class EventSink:
    """Stores, publishes and delivers a job's events.

    If `writer` is None, no event is stored. `events` retains every event, or only the last `max_retained_events`.
    """

    def __init__(
        self,
        search: GallerySearch,
        writer: SightingWriter | None,
        publisher: Publisher | None,
        callback: CallbackDispatcher | None = None,
        max_retained_events: int | None = None,
    ) -> None:
        self._search = search
        self._writer = writer
        self._publisher = publisher
        self._callback = callback
        self.events: deque[Event] = deque(maxlen=max_retained_events)
        self.is_storing = True  # This is false from a storage failure until the backlog has been stored.
        self._next_heartbeat_time = 0.0
        self._review_seq: int | None = None

    def begin_search(self, sources: Iterable[str | Path]) -> None:
        """Record the search in the audit log, and send final events for the alerts that a killed run left open."""
        if not self._writer:
            log_search(self._search, sources)
            return
        for sighting in self._writer.begin_search(build_audit_details(self._search, sources, is_storing=True)):
            event = sighting.event
            log.warning("Closing alert %s, which an earlier run left open", event.id, extra={"source": event.source})
            self.send(sighting)

    def send(self, item: Sighting | Status) -> Event | Status:
        """Store and publish `item`, and return the message as it was published."""
        message = item if isinstance(item, Status) else item.event
        if self._writer and isinstance(item, Sighting) and message.topic == "candidate":
            message = self._writer.store_sighting(item)
            self._update_storage_status()
        if self._publisher:
            self._publisher.send(message)
        if isinstance(message, Event):
            self.deliver_to_caller(message)
        return message

    def send_outcomes(self, new_outcomes: Iterable[Outcome], last_seq: int) -> None:
        """Publish review outcomes. `last_seq` is the sequence number of the gallery's latest outcome."""
        self._review_seq = last_seq
        if self._publisher:
            for outcome in new_outcomes:
                self._publisher.send(outcome)

    def send_service_status(self, state: StatusState, detail: str | None) -> None:
        """Send a status message that applies to the service rather than to one source."""
        self.send(self._search.event_builder.create_status(state, detail))

    def write_audit_record(self, action: AuditAction, **details: object) -> None:
        if self._writer:
            self._writer.write_audit_record(action, details)

    def store_excerpt(self, excerpt: ExcerptReady) -> None:
        """Store a live candidate's excerpt. It is never published."""
        if self._writer:
            self._writer.store_excerpt(excerpt)

    def deliver_to_caller(self, event: Event) -> None:
        """Append `event` to `events` and pass it to the callback, without storing or publishing it."""
        self.events.append(event)
        if self._callback:
            self._callback.dispatch_event(event)

    def serve_subscribers(self, get_source_health: Callable[[], Sequence[SourceHealth]] = tuple) -> None:
        """Handle catch-up requests, and send a heartbeat if one is due. Call it many times per second."""
        self._update_storage_status()
        if self._publisher and (
            self._publisher.serve_requests(self._handle_catch_up_request)
            or time.monotonic() >= self._next_heartbeat_time
        ):
            self._next_heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS
            source_health = tuple(get_source_health())
            heartbeat = Heartbeat(
                stream=self._search.stream,
                mode=self._search.mode,
                source="",
                frames=sum(source.frames for source in source_health),
                shed=sum(source.shed for source in source_health),
                seq=self._writer.last_seq_by_stream.get(self._search.stream, 0) if self._writer else 0,
                catch_up=self._publisher.catch_up_endpoint,
                storing=self.is_storing,
                sources=source_health,
                review_seq=self._review_seq,
            )
            self._publisher.send(heartbeat)

    def _handle_catch_up_request(self, request: CatchUpRequest) -> CatchUpReply:
        """Return one page of stored messages. This runs on a separate thread, so it may block on the gallery."""
        if request.stream not in (stream := self._search.stream, get_review_stream(stream)):
            raise EdgefaceError(f"this publisher's stream is {stream}")
        with closing(Gallery(self._search.gallery.path)) as gallery:
            if request.stream == stream:
                page_end_seq = min(last_seq := sightings.get_last_seq(gallery, stream), request.after + PAGE_SIZE)
                return CatchUpReply(
                    events=[*sightings.load_events(gallery, stream, request.after, page_end_seq)],
                    through=page_end_seq,
                    last=last_seq,
                )
            page_end_seq = min(last_seq := outcomes.get_last_seq(gallery), request.after + PAGE_SIZE)
            return CatchUpReply(
                events=[*outcomes.load_outcomes(gallery, request.after, page_end_seq)],
                through=page_end_seq,
                last=last_seq,
            )

    def _update_storage_status(self) -> None:
        """Log and send a status message if storage has failed or recovered since the previous call."""
        error = self._writer.storage_error if self._writer else None
        if self.is_storing == bool(error):
            self.is_storing, status = (
                not error,
                self._search.event_builder.create_status("not_storing" if error else "storing", error),
            )
            text = (
                f"{error}; candidates are reported, and will be stored when they can be"
                if error
                else _STORAGE_RECOVERED_MESSAGE
            )
            log.log(logging.ERROR if error else logging.INFO, "%s", text, extra={"state": status.state})
            self.send(status)
