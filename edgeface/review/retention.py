"""Erasure of unconfirmed entries' images after the retention period, and the legal holds that postpone it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.review import clock_correction, images
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.schema import ERASABLE
from edgeface.storage.validation import validate_note

MAX_RETENTION_DAYS = 3650
_PURGE_INTERVAL_SECONDS = 3600.0
_ENTRIES_PER_TRANSACTION = 100  # Batches are small, so that a running service is blocked only briefly.

log = logging.getLogger(__name__)


def get_retention_days(gallery: Gallery) -> int:
    """Return the number of days for which an unconfirmed entry's images are kept."""
    return int(gallery.select("SELECT retention_days FROM gallery")[0][0])


def set_retention_days(gallery: Gallery, days: int) -> None:
    """Set the retention period to `days`. It also applies to images that are already stored."""
    if not 0 <= days <= MAX_RETENTION_DAYS:
        raise UsageError(f"pictures can be kept for 0 to {MAX_RETENTION_DAYS} days, not {days}")
    with gallery.write_transaction(revision_increment=0) as db:
        if (previous_days := get_retention_days(gallery)) != days:
            db.execute("UPDATE gallery SET retention_days = ?", [days])
            audit.append_record(gallery, "retention", days=days, was=previous_days)


def build_due_condition(days_ahead: int) -> str:
    """Return the SQL condition on `entries` for images that are overdue, or due for erasure within `days_ahead`."""
    return f"{ERASABLE} AND kept_since <= {_build_cutoff_expression(days_ahead)}"


def purge_expired_images(gallery: Gallery) -> int:
    """Erase the images and `--resume` records whose retention period has ended. Return the number of entries purged."""
    query, purged_count = f"SELECT id FROM entries WHERE {build_due_condition(0)} LIMIT {_ENTRIES_PER_TRANSACTION}", 0
    clock_correction.correct_retention_periods(gallery)
    while gallery.select(query):
        with gallery.transaction("IMMEDIATE"):
            # The query is repeated under the write lock, because a legal hold may have been placed in the meantime.
            entry_ids = sorted(entry_id for (entry_id,) in gallery.select(query))
            for entry_id in entry_ids:
                images.erase_entry_images(gallery, entry_id)
            if entry_ids:
                audit.append_record(gallery, "purge", entries=entry_ids, days=get_retention_days(gallery))
        purged_count += len(entry_ids)
    # Rows of `finished_clips` also expire, because they record when and where strangers appeared.
    from_expired_clips = f"FROM finished_clips WHERE at <= {_build_cutoff_expression(0)}"
    if gallery.select(f"SELECT 1 {from_expired_clips} LIMIT 1"):
        with gallery.transaction("IMMEDIATE") as db:
            db.execute(f"DELETE {from_expired_clips}")
    if purged_count:
        gallery.truncate_wal()
    return purged_count


@contextmanager
def run_periodic_purge(gallery: Gallery) -> Iterator[None]:
    """Purge now, and then hourly on a thread until the block exits. A failure is logged, and does not stop a search."""
    stop_event = threading.Event()

    def run_purge_loop(path: Path) -> None:
        while not stop_event.wait(_PURGE_INTERVAL_SECONDS):
            with _log_purge_errors(), closing(Gallery(path)) as thread_gallery:
                _log_purged_count(purge_expired_images(thread_gallery))

    with _log_purge_errors():
        _log_purged_count(purge_expired_images(gallery))
    threading.Thread(target=run_purge_loop, args=[gallery.path], daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def place_legal_hold(gallery: Gallery, entry_id: int, reason: str) -> None:
    """Keep an entry's images beyond the retention period. The audit log omits `reason`, so that it can be erased."""
    if not (reason := validate_note(reason)):
        raise UsageError("give a reason for the hold, such as a case number")
    with gallery.write_transaction(revision_increment=0) as db:
        query = "UPDATE entries SET hold = ? WHERE id = ? AND pictures > 0 AND hold IS NULL"
        if not db.execute(query, [reason, entry_id]).rowcount:
            raise EdgefaceError(f"entry {entry_id} is on hold already, or has no pictures left")
        audit.append_record(gallery, "hold", entry=entry_id)


def release_legal_hold(gallery: Gallery, entry_id: int) -> None:
    """Release an entry's legal hold. If the search has withdrawn the candidate, the images are erased immediately."""
    with gallery.write_transaction(revision_increment=0) as db:
        if not db.execute("UPDATE entries SET hold = NULL WHERE id = ? AND hold IS NOT NULL", [entry_id]).rowcount:
            raise EdgefaceError(f"entry {entry_id} is not on hold")
        audit.append_record(gallery, "release", entry=entry_id)
        if gallery.select(f"SELECT 1 FROM entries WHERE id = ? AND standing = 'withdrawn' AND {ERASABLE}", entry_id):
            images.erase_entry_images(gallery, entry_id, "withdrawn")


def list_legal_hold_entry_ids(gallery: Gallery, person_id: str) -> list[int]:
    """Return the sorted ids of the entries of the person `person_id` that are on legal hold."""
    query = "SELECT entries.id FROM people JOIN entries ON person = people.id WHERE uid = ? AND hold IS NOT NULL"
    return sorted(entry_id for (entry_id,) in gallery.select(query, person_id))


def _build_cutoff_expression(days_ahead: int) -> str:
    """Return an SQL expression for the start of a retention period that ends in `days_ahead` days."""
    return f"strftime('%Y-%m-%dT%H:%M:%SZ', 'now', ({days_ahead:d} - (SELECT retention_days FROM gallery)) || ' days')"


def _log_purged_count(count: int) -> None:
    if count:
        log.info("Erased the pictures of %d unconfirmed candidates, whose retention period has ended.", count)


@contextmanager
def _log_purge_errors() -> Iterator[None]:
    try:
        yield
    except EdgefaceError as error:
        log.warning("Pictures whose retention period has ended could not be erased: %s", error)
