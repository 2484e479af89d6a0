"""A point-in-time snapshot of a gallery for searching: its index, and the people excluded from it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from edgeface.common.display_text import format_truncated_list
from edgeface.common.shared_memory import SharedMemorySegment, dump_shared_object
from edgeface.inference.packs import Pack
from edgeface.recognition.calibration import Calibration
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW

_INDEX_CHANGING_ACTIONS = ("enrol", "accept", "terms", "rename", "remove", "remove-photos", "rebuild")
_MAX_LOGGED_NAMES = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GallerySnapshot:
    """The index of all searchable people, with the version that shows when it is stale."""

    index: GalleryIndex
    shared_memory: SharedMemorySegment | None  # The segment that holds `index`, if worker processes map it.
    stream: str  # The id of the gallery's live stream.
    version: object  # The value of `_get_snapshot_version` when the snapshot was taken.
    excluded_people: Mapping[str, str]  # Maps the name of each person who is not in `index` to the reason.

    def log_excluded_people(self, previous: "GallerySnapshot | None" = None) -> None:
        """Warn about people who are enrolled but not searched for, except those whom `previous` also excluded."""
        for cause in sorted(set(self.excluded_people.values())):
            names = [
                name
                for name, reason in self.excluded_people.items()
                if reason == cause and not (previous and name in previous.excluded_people)
            ]
            suffix = " (see `edgeface gallery list`)" if len(names) > _MAX_LOGGED_NAMES else ""
            if names:
                log.warning(
                    "Not searched for (%s): %s%s.", cause, format_truncated_list(names, _MAX_LOGGED_NAMES), suffix
                )


def take_snapshot(gallery: Gallery, pack: Pack, calibration: Calibration, shared: bool) -> GallerySnapshot:
    """Read the gallery's templates in one transaction, and index them, in shared memory if `shared`."""
    with gallery.transaction():
        gallery.require_compatible_pack(pack)
        version, templates, excluded_people = _get_snapshot_version(gallery), gallery.load_templates(), {}
        if gallery.select("SELECT count(*) FROM people")[0][0] > len(indexed_names := set(templates.person_names)):
            rows = gallery.select(f"SELECT name, expires <= {NOW} FROM people ORDER BY name")
            excluded_people = {
                name: "expired" if expired else "no photo in use" for name, expired in rows if name not in indexed_names
            }
    index = GalleryIndex(templates, calibration)
    del templates, indexed_names  # Free these before the index is copied, to lower the peak memory.
    shared_memory, index = dump_shared_object(index) if shared else (None, index)
    return GallerySnapshot(index, shared_memory, gallery.live_stream, version, excluded_people)


def reload_snapshot(gallery: Gallery, pack: Pack, snapshot: GallerySnapshot) -> GallerySnapshot:
    """Return `snapshot` if it is current. Otherwise take a new one, and warn about newly excluded people."""
    if _get_snapshot_version(gallery) == snapshot.version:
        return snapshot
    new_snapshot = take_snapshot(gallery, pack, snapshot.index.calibration, bool(snapshot.shared_memory))
    new_snapshot.log_excluded_people(previous=snapshot)
    return new_snapshot


def _get_snapshot_version(gallery: Gallery) -> object:
    """Return a cheap token that changes whenever a snapshot of `gallery` would.

    The revision alone is insufficient: another gallery, or a diverged copy, may have reached the same revision.
    """
    latest_id_queries = ", ".join(
        f"(SELECT coalesce(max(id), 0) FROM audit WHERE action = '{action}')" for action in _INDEX_CHANGING_ACTIONS
    )
    latest_hashes = gallery.select(
        f"SELECT (SELECT hash FROM audit WHERE id = max({latest_id_queries})),"
        " (SELECT sha256 FROM photos ORDER BY id DESC LIMIT 1)"
    )
    return gallery.live_stream, gallery.get_templates_version(), latest_hashes
