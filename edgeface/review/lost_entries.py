"""Detection of unreviewed entries that disappear when the gallery's file is replaced or restored from a backup."""

import logging

from edgeface.recognition.events import Event
from edgeface.review.entries import OPEN_STATES
from edgeface.storage.database import Gallery

log = logging.getLogger(__name__)


class LostEntryDetector:
    """Tracks the encounter IDs of unreviewed entries. It is not thread-safe.

    Sightings are never deleted, so an encounter that no longer has any was lost with the previous file.
    """

    def __init__(self, gallery: Gallery) -> None:
        self._encounter_ids = _load_unreviewed_encounter_ids(gallery)

    def add_event(self, event: Event) -> None:
        """Track a newly stored `event`, in case the file is replaced before the next check."""
        if event.entry and event.candidates:
            self._encounter_ids.add(event.id)

    def check_gallery(self, gallery: Gallery) -> None:
        """Log a warning if `gallery` lacks any tracked encounter, and then track its own unreviewed entries."""
        with gallery.transaction():
            encounter_ids = _load_unreviewed_encounter_ids(gallery)
            lost_count = sum(
                not gallery.select("SELECT 1 FROM sightings WHERE track = ?", encounter_id)
                for encounter_id in self._encounter_ids - encounter_ids
            )
        self._encounter_ids = encounter_ids
        if lost_count:
            log.warning(
                "%s was replaced. Unreviewed sightings that the new file lacks: %d. They can be reviewed only in a copy"
                " of the old file. To update the watchlist and keep the queue, use `edgeface gallery import`.",
                gallery.path,
                lost_count,
                extra={"lost_sightings": lost_count},
            )


def _load_unreviewed_encounter_ids(gallery: Gallery) -> set[str]:
    rows = gallery.select(f"SELECT track FROM entries WHERE state IN {OPEN_STATES}")
    return {encounter_id for (encounter_id,) in rows}
