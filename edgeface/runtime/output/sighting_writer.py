"""Storage of candidates on a background thread, so that a locked gallery or a full disk blocks no alert."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import astuple
from queue import Empty, SimpleQueue
from typing import Any

from edgeface.common.errors import describe_error
from edgeface.recognition.events import Event
from edgeface.review import images, recordings, sightings
from edgeface.review.lost_entries import LostEntryDetector
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.messages import ExcerptReady
from edgeface.runtime.output.live_alert_log import LiveAlertLog
from edgeface.runtime.search import GallerySearch
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.handle import GalleryHandle

_LIVE_STORE_TIMEOUT_SECONDS = 1.0  # A live alert waits this long for its `seq`. A replay has no timeout.
_LIVE_CLOSE_TIMEOUT_SECONDS = 3.0
_MAX_PENDING_SIGHTINGS = 2000  # Above this limit, the oldest sightings are dropped.
_MAX_PENDING_EXCERPTS = 100  # Above this limit, new excerpts are dropped.
_LOST_ENTRY_CHECK_SECONDS = 2.0  # Minimum interval between checks, each of which reads all unreviewed entries.
_RETRY_INTERVAL_SECONDS = 1.0  # Interval between flushes when none is requested.

log = logging.getLogger(__name__)


class SightingWriter:
    """A queue of sightings, and a thread that stores them in order and retries until each one is stored."""

    def __init__(self, search: GallerySearch, problems: list[str]) -> None:
        self._search, self._problems = search, problems
        self._alert_log = LiveAlertLog(search.gallery.path) if search.mode == "live" else None
        self.last_seq_by_stream = {search.stream: sightings.get_last_seq(search.gallery, search.stream)}
        self._pending_sightings, self._dropped_count = deque[Sighting](), 0
        self._last_stored: tuple[Sighting, Event] | None = None  # The latest stored sighting, and its stored event.
        self._pending_audit_records = deque[tuple[audit.AuditAction, Mapping[str, Any]]]()
        self._pending_excerpts = deque[ExcerptReady]()
        self._is_writable, self._last_error, self._is_closed = True, "", False
        self._flush_requests = SimpleQueue[threading.Event]()  # Each event is set when its flush attempt ends.
        self._flush_start_time: float | None = None  # This is None unless a flush is in progress.
        self._lost_entry_detector = LostEntryDetector(search.gallery)
        self._checked_gallery: Gallery | None = None  # The connection that was last checked for lost entries.
        self._next_check_time, self._is_closing = 0.0, False
        threading.Thread(target=self._run_flush_loop, daemon=True).start()

    @property
    def storage_error(self) -> str | None:
        """The reason why sightings are pending, or None if there are none."""
        timeout_message = f"{self._search.gallery.path} is locked, or its disk is slow"
        return (self._last_error or timeout_message) if self._pending_sightings else None

    def begin_search(self, audit_details: Mapping[str, Any]) -> list[Sighting]:
        """Write the search's audit record, and return the unsent final events of alerts that a killed run left open."""
        self.write_audit_record("search", audit_details)
        if not self._alert_log:
            return []
        with closing(Gallery(self._search.gallery.path)) as gallery:
            self.last_seq_by_stream[gallery.live_stream] = sightings.get_last_seq(gallery, gallery.live_stream)
            unstored_sightings, unsent_sightings = self._alert_log.recover_orphaned_alerts(gallery)
        for sighting in unstored_sightings:
            self.store_sighting(sighting)
        return unsent_sightings

    def write_audit_record(self, action: audit.AuditAction, details: Mapping[str, Any]) -> None:
        """Append a record to the audit log. A live run does not wait for the write."""
        self._pending_audit_records.append((action, details))
        self._request_flush(timeout=0)

    def try_claim_cameras(self) -> bool:
        """Try to become the only live run that reads the gallery's cameras, and return whether this run is that one."""
        return bool(self._alert_log and self._alert_log.try_claim_cameras())

    def store_sighting(self, sighting: Sighting) -> Event:
        """Queue `sighting`. Return the stored event with its `seq`, or the original event if storage is delayed."""
        self._pending_sightings.append(sighting)
        if len(self._pending_sightings) > _MAX_PENDING_SIGHTINGS:
            del self._pending_sightings[1]  # The writer thread may be storing the sighting at index 0.
            self._dropped_count += 1
        # The timeout runs from the start of a blocked flush, so that only the first alert waits for a locked gallery.
        now = time.monotonic()
        self._request_flush((self._flush_start_time or now) + _LIVE_STORE_TIMEOUT_SECONDS - now)
        if (last_stored := self._last_stored) and last_stored[0] is sighting:
            return last_stored[1]
        if self._alert_log:
            self._alert_log.record_unstored_event(sighting)
        return sighting.event

    def store_excerpt(self, excerpt: ExcerptReady) -> None:
        """Queue `excerpt` to be stored after the pending sightings. A live run does not wait for the write."""
        if len(self._pending_excerpts) >= _MAX_PENDING_EXCERPTS:
            self._log_unstored_excerpt(excerpt)
            return
        self._pending_excerpts.append(excerpt)
        self._request_flush(timeout=0)

    def close(self) -> None:
        """Flush once more, and add a message to `problems` if any sighting was not stored."""
        self._is_closing = True
        self._request_flush(_LIVE_CLOSE_TIMEOUT_SECONDS)
        if unstored_count := len(self._pending_sightings) + self._dropped_count:
            cause = self.storage_error or "the gallery was unavailable for too long"
            self._problems.append(f"{cause}; {unstored_count:,} candidate events were reported but not stored")
        for excerpt in self._pending_excerpts.copy():
            self._log_unstored_excerpt(excerpt)
        self._is_closed = True
        if self._alert_log:
            self._alert_log.close()

    def _log_unstored_excerpt(self, excerpt: ExcerptReady) -> None:
        cause = self._last_error or "the gallery is locked, or its disk is slow"
        log.warning("candidate %s has no excerpt, because it could not be stored: %s", excerpt.encounter_id, cause)

    def _request_flush(self, timeout: float) -> None:
        """Ask the writer thread to store the pending items, and wait. `timeout` applies only to a live run."""
        self._flush_requests.put(completion_event := threading.Event())
        completion_event.wait(timeout if self._alert_log else None)

    def _run_flush_loop(self) -> None:
        with closing(GalleryHandle(self._search.gallery.path, self._search.gallery.operator)) as handle:
            while True:
                completion_event = threading.Event()
                with suppress(Empty):
                    completion_event = self._flush_requests.get(timeout=_RETRY_INTERVAL_SECONDS)
                if self._is_closed:
                    return
                self._flush_start_time = time.monotonic()
                try:
                    with handle.acquire() as gallery:
                        self._flush_pending_items(gallery)
                        self._check_for_lost_entries(gallery)
                    self._last_error = ""
                except Exception as error:  # Every error is caught, because a caller may be waiting for this flush.
                    self._last_error = describe_error(error)
                self._flush_start_time = None
                completion_event.set()

    def _check_for_lost_entries(self, gallery: Gallery) -> None:
        """Run the lost-entry check if the file has changed, at most once per interval and once more on closing."""
        # `GalleryHandle` opens a new connection whenever the file changes.
        if gallery is not self._checked_gallery and (self._is_closing or time.monotonic() >= self._next_check_time):
            self._lost_entry_detector.check_gallery(gallery)
            self._checked_gallery, self._next_check_time = gallery, time.monotonic() + _LOST_ENTRY_CHECK_SECONDS

    def _flush_pending_items(self, gallery: Gallery) -> None:
        """Store the pending audit records, sightings and excerpts, in that order."""
        search, alert_log = self._search, self._alert_log
        # A failed audit record is not retried until a sighting has been stored successfully.
        while self._pending_audit_records and self._is_writable:
            if is_written := audit.try_append_record(
                gallery, self._pending_audit_records[0][0], **self._pending_audit_records[0][1]
            ):
                self._pending_audit_records.popleft()
            self._is_writable = is_written
        while self._pending_sightings:
            sighting = self._pending_sightings[0]
            with gallery.transaction("IMMEDIATE"):
                # If the writer was closed during the wait for the lock, the next run may be storing the same event.
                if self._is_closed:
                    return
                after_seq = alert_log.get_highest_seq(gallery, sighting.event.stream) if alert_log else 0
                event = write_sighting(gallery, search, sighting, after_seq)
                if alert_log:
                    alert_log.update_open_alerts(gallery, event)
            if alert_log:
                alert_log.record_stored_event(event, sighting.clip_sha256)
            self._lost_entry_detector.add_event(event)
            self._last_stored, self._is_writable = (self._pending_sightings.popleft(), event), True
        while self._pending_excerpts:
            images.store_excerpt(gallery, *astuple(self._pending_excerpts[0]))
            self._pending_excerpts.popleft()
        # The last `seq` is read from the gallery, because another live run may be appending to the same stream.
        stream = gallery.live_stream if alert_log else search.stream
        self.last_seq_by_stream[stream] = sightings.get_last_seq(gallery, stream)


def write_sighting(gallery: Gallery, search: GallerySearch, sighting: Sighting, after_seq: int) -> Event:
    """Store `sighting` with a `seq` above `after_seq`. `gallery` must be the calling thread's connection."""
    event, crops, clip_sha256 = sighting.event, sighting.crops, sighting.clip_sha256
    # Excerpts of a file can be made only if its recording is stored.
    if clip_sha256 and sighting.recording and not recordings.find_recording(gallery, clip_sha256):
        recordings.store_recording(
            gallery,
            clip_sha256,
            recordings.merge_recording(gallery, clip_sha256, sighting.recording, has_time_options=False),
        )
    return sightings.record_sighting(
        gallery, event, crops, clip_sha256, search.pack, search.fpir, after_seq, sighting.names_revision
    )
