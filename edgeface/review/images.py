"""Storage and erasure of an entry's images: face crops and, for a live camera, an excerpt.

The best crop is in the sighting's row, and the others are in the `looks` table.
"""

from collections.abc import Sequence

from edgeface.storage.database import Gallery
from edgeface.storage.schema import SPACER

# This query selects the sightings of encounter ?1 whose images an entry displays.
_REFERENCED_SIGHTINGS = "SELECT stream, seq FROM entries WHERE track = ?1 AND pictures"


def load_crops(gallery: Gallery, stream: str, seq: int) -> tuple[bytes, ...]:
    """Return a sighting's face crops as JPEGs, best first."""
    rows = gallery.select(
        "SELECT 0, picture FROM sightings WHERE stream = ?1 AND seq = ?2 AND picture IS NOT NULL"
        " UNION ALL SELECT number, picture FROM looks WHERE stream = ?1 AND seq = ?2 ORDER BY 1",
        stream,
        seq,
    )
    return tuple(crop for _, crop in rows)


def store_crops(gallery: Gallery, stream: str, seq: int, crops: Sequence[bytes]) -> None:
    """Attach `crops` (JPEGs, best first) to a stored sighting."""
    with gallery.transaction() as db:
        db.execute(
            f"UPDATE sightings SET spacer = {SPACER}, picture = ? WHERE stream = ? AND seq = ?",
            [crops[0], stream, seq],
        )
        db.executemany(
            f"INSERT INTO looks VALUES (?, ?, ?, {SPACER}, ?)",
            ([stream, seq, index, crop] for index, crop in enumerate(crops[1:], 1)),
        )


def load_excerpt(gallery: Gallery, encounter_id: str) -> tuple[bytes, bytes] | None:
    """Return a live encounter's excerpt as (MP4, JPEG of one frame), or None if it has none."""
    return next(iter(gallery.select("SELECT video, frame FROM excerpts WHERE track = ?", encounter_id)), None)


def has_excerpt(gallery: Gallery, encounter_id: str) -> bool:
    return bool(gallery.select("SELECT 1 FROM excerpts WHERE track = ?", encounter_id))


def store_excerpt(gallery: Gallery, encounter_id: str, video: bytes, frame: bytes) -> None:
    """Store a live encounter's excerpt, unless its images were erased while the excerpt was being generated."""
    with gallery.transaction("IMMEDIATE") as db:
        db.execute(
            f"INSERT OR IGNORE INTO excerpts SELECT ?1, {SPACER}, ?2, ?3 WHERE EXISTS ({_REFERENCED_SIGHTINGS})",
            [encounter_id, video, frame],
        )


def erase_entry_images(gallery: Gallery, entry_id: int, state_if_open: str = "lapsed") -> None:
    """Erase an entry's images. The entry and its reviews remain, but an open entry is closed as `state_if_open`."""
    with gallery.transaction() as db:
        db.execute(
            "UPDATE entries SET pictures = 0, hold = NULL,"
            " state = CASE WHEN state IN ('new', 'second') THEN ? ELSE state END WHERE id = ?",
            [state_if_open, entry_id],
        )
        erase_unreferenced_images(
            gallery, db.execute("SELECT track FROM entries WHERE id = ?", [entry_id]).fetchone()[0]
        )


def erase_unreferenced_images(gallery: Gallery, encounter_id: str) -> None:
    """Erase those of the encounter's crops and excerpt that no entry displays."""
    with gallery.transaction() as db:
        unreferenced_keys = db.execute(
            "SELECT stream, seq FROM sightings WHERE track = ?1 AND typeof(picture) != 'null'"
            f" EXCEPT {_REFERENCED_SIGHTINGS}",
            [encounter_id],
        ).fetchall()
        db.executemany(
            "UPDATE sightings SET spacer = NULL, picture = NULL WHERE stream = ? AND seq = ?", unreferenced_keys
        )
        db.executemany("DELETE FROM looks WHERE stream = ? AND seq = ?", unreferenced_keys)
        db.execute(f"DELETE FROM excerpts WHERE track = ?1 AND NOT EXISTS ({_REFERENCED_SIGHTINGS})", [encounter_id])
