"""Persistent state of the event stream that live runs share: its highest `seq`, and the alerts with no final event.

The gallery cannot detect that it was restored from a backup, and cannot record an event while it is locked. A small
sidecar file, GALLERY-live, therefore records what subscribers have been sent. It contains no name and no image.
"""

import fcntl
import hashlib
import logging
import os
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from edgeface.recognition.events import Event
from edgeface.review import images, open_alerts, sightings
from edgeface.runtime.event_builder import Sighting
from edgeface.storage.database import Gallery
from edgeface.storage.validation import escape_invalid_bytes

_MIN_FILE_BYTES = 1 << 16  # The file is padded to this size, so that it can still be rewritten on a full disk.
# The run that reads the gallery's cameras locks the byte at this offset, which is above every run ID.
_CAMERAS_LOCK_OFFSET = (1 << 62) + 1

log = logging.getLogger(__name__)


class _OpenAlert(BaseModel):
    """An alert whose final event is not stored yet."""

    run: int
    event: Event  # The alert's most recently sent event, with hashes instead of names.
    clip_sha256: str | None
    after: int  # The stream's highest `seq` when `event` was recorded.


class _SidecarState(BaseModel):
    """The content of the sidecar file, which records what subscribers have been sent."""

    seq: dict[str, int] = {}  # The highest `seq` of each stream.
    alerts: dict[str, _OpenAlert] = {}  # Keys are event IDs.


class LiveAlertLog:
    """One run's access to the sidecar file. Until it is closed, it locks the byte whose offset is the run's ID."""

    def __init__(self, gallery_path: Path) -> None:
        self._run_id, self._lock = 1 + secrets.randbits(62), threading.Lock()
        self._original_run_by_alert: dict[str, int] = {}  # The run that opened each alert that this run has adopted.
        self._fd: int | None = None
        with suppress(OSError):  # If the file cannot be created, no event can be stored either.
            self._fd = os.open(f"{gallery_path.resolve()}-live", os.O_RDWR | os.O_CREAT, 0o600)
        self._try_lock_byte(self._run_id)

    def recover_orphaned_alerts(self, gallery: Gallery) -> tuple[list[Sighting], list[Sighting]]:
        """Return final events for the open alerts of dead runs: those sent but not stored, and those never sent.

        A final event that was never sent repeats the early event, because no later information exists.
        """
        stream, unstored_sightings, unsent_sightings = gallery.live_stream, list[Sighting](), list[Sighting]()
        with gallery.transaction():
            stored_alerts = open_alerts.load_open_alerts(gallery)
            with self._open_state() as state:  # The sidecar lock is not held while waiting for the gallery.
                alerts = {alert_id: alert for alert_id, alert in state.alerts.items() if alert.event.stream == stream}
            for run_id, early_event, clip_sha256 in stored_alerts:
                alert = alerts.pop(early_event.id, None)
                # In a restored gallery, an alert may be open whose final event was sent after the backup was made.
                if (alert or (early_event.seq or 0) > state.seq.get(stream, 0)) and self._try_adopt_alert(
                    early_event.id, run_id
                ):
                    crops = images.load_crops(gallery, stream, early_event.seq or 0)
                    if alert and alert.event.final:
                        unstored_sightings.append(Sighting(_restore_names(alert.event, gallery), crops, clip_sha256))
                    else:
                        unsent_sightings.append(
                            Sighting(
                                replace(early_event, final=True, seq=None, entry=None),
                                crops,
                                clip_sha256,
                                gallery.get_revision(),
                            )
                        )
            for alert_id, alert in alerts.items():  # The gallery never stored these early events, or has lost them.
                if sightings.has_later_sighting(gallery, stream, alert_id, alert.after):
                    # The final event was stored, but the sidecar file was not updated.
                    with self._open_state() as state:
                        state.alerts.pop(alert_id, None)
                elif self._try_adopt_alert(alert_id, alert.run):
                    final_event = replace(_restore_names(alert.event, gallery), final=True, seq=None)
                    (unstored_sightings if alert.event.final else unsent_sightings).append(
                        Sighting(final_event, (), alert.clip_sha256)
                    )
        return unstored_sightings, unsent_sightings

    def get_highest_seq(self, gallery: Gallery, stream: str) -> int:
        """Return the highest `seq` sent to subscribers, and warn if `gallery` is a backup that lacks that event."""
        last_stored_seq = sightings.get_last_seq(gallery, stream)
        with self._open_state() as state:
            highest_seq = state.seq.get(stream, 0)
        if highest_seq > last_stored_seq:
            message = "%s was restored from a backup: it lacks the live events %d to %d. Numbering goes on after them."
            log.warning(message, gallery.path, last_stored_seq + 1, highest_seq)
        return highest_seq

    def update_open_alerts(self, gallery: Gallery, event: Event) -> None:
        """Update the gallery's `open_alerts` table. Call it in the transaction that stores `event`."""
        original_run_id = self._original_run_by_alert.get(event.id, self._run_id)
        open_alerts.update_open_alerts(gallery, event, self._run_id, original_run_id)

    def record_stored_event(self, event: Event, clip_sha256: str | None) -> None:
        """Record in the sidecar file that the gallery has stored `event`."""
        with self._open_state() as state:
            state.seq[event.stream] = max(state.seq.get(event.stream, 0), event.seq or 0)
            if event.final:
                state.alerts.pop(event.id, None)
            else:  # An existing record is retained, because it may be a final event that was sent but not stored.
                state.alerts.setdefault(event.id, self._create_alert(state, event, clip_sha256))

    def record_unstored_event(self, sighting: Sighting) -> None:
        """Record an event that is sent before it is stored, so that its alert gets exactly one final event."""
        with self._open_state() as state:
            event = sighting.event
            # If this is false, the event has just been stored by the writer thread, or has no open alert to close.
            if event.final == (event.id in state.alerts):
                state.alerts[event.id] = self._create_alert(state, event, sighting.clip_sha256)

    def try_claim_cameras(self) -> bool:
        """Try to lock the gallery's cameras for this run, and return whether it holds that lock."""
        return self._try_lock_byte(_CAMERAS_LOCK_OFFSET)

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
            self._fd = None

    def _create_alert(self, state: _SidecarState, event: Event, clip_sha256: str | None) -> _OpenAlert:
        hashed_candidates = tuple(
            replace(candidate, person=_hash_name(event.stream, candidate.person), case=None)
            for candidate in event.candidates
        )
        event = replace(event, candidates=hashed_candidates, source=escape_invalid_bytes(event.source))
        return _OpenAlert(run=self._run_id, event=event, clip_sha256=clip_sha256, after=state.seq.get(event.stream, 0))

    def _try_adopt_alert(self, alert_id: str, run_id: int) -> bool:
        """Take ownership of an alert if the run `run_id` is dead. Return whether this call adopted it."""
        if (
            run_id == self._run_id
            or self._original_run_by_alert.get(alert_id) == run_id
            or not self._try_lock_byte(run_id)
        ):
            return False
        self._original_run_by_alert[alert_id] = run_id
        return True

    def _try_lock_byte(self, offset: int) -> bool:
        """Lock the byte at `offset`, or return False if another run holds it. The kernel unlocks it at process exit."""
        if self._fd is not None:
            try:
                fcntl.fcntl(
                    self._fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
                )
            except (BlockingIOError, PermissionError):
                return False
        return True

    @contextmanager
    def _open_state(self) -> Iterator[_SidecarState]:
        """Lock the sidecar file and yield its content, which is written back if the block modifies it."""
        with self._lock:
            if (fd := self._fd) is None:
                yield _SidecarState()
                return
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                state, old_bytes = _SidecarState(), os.pread(fd, os.fstat(fd).st_size, 0)
                with suppress(ValidationError):  # The file is new, or a power failure has corrupted it.
                    state = _SidecarState.model_validate_json(old_bytes)
                yield state
                if (
                    new_bytes := state.model_dump_json().encode().ljust(max(_MIN_FILE_BYTES, len(old_bytes)))
                ) != old_bytes:
                    with suppress(OSError):  # Writing the gallery fails too, and that error is reported.
                        os.pwrite(fd, new_bytes, 0)
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)


def _hash_name(stream: str, name: str) -> str:
    return hashlib.sha256(f"{stream}:{name}".encode()).hexdigest()[:16]


def _restore_names(event: Event, gallery: Gallery) -> Event:
    """Return a sidecar event with its hashes replaced by the original names. Removed people are omitted."""
    names = sightings.list_current_and_former_names(gallery) if event.candidates else []
    name_by_hash = {_hash_name(event.stream, name): name for name in names}
    candidates = tuple(
        replace(candidate, person=name_by_hash[candidate.person])
        for candidate in event.candidates
        if candidate.person in name_by_hash
    )
    return replace(event, candidates=candidates, decision=event.decision if candidates else "withdrawn")
