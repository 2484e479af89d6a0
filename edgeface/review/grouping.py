"""Grouping of one person's entries on one camera, and matching of sightings that cross a segment boundary."""

from collections.abc import Mapping

from edgeface.common.options import ENTRY_GROUP_GAP_SECONDS
from edgeface.storage.database import Gallery

MAX_ENTRY_GROUP_SIZE = 30  # A reviewer can inspect about this many entries before giving a verdict.
_BOUNDARY_MARGIN_SECONDS = 3  # A sighting this close to a clip's start or end may continue in the adjacent segment.
# Adjacent segments are at most this far apart, plus 60 seconds if the start time comes from the file name.
_MAX_SEGMENT_GAP_SECONDS = 2

_SHIFTED_TIME = "strftime('%Y-%m-%dT%H:%M:%fZ', own.recorded, '{:+f} seconds')"
_SEGMENT_GAP = "(julianday({0}.started) - julianday({1}.started)) * 86400 - {1}.duration"
_GAP_TOLERANCE = f"{_MAX_SEGMENT_GAP_SECONDS} + 60 * (own.time_source = 'name')"


def build_same_stream_condition(event_id: str, other_event_id: str) -> str:
    """Return an SQL condition that two event ID expressions have the same `StreamSelection.suffix`."""
    return " = ".join(f"substr({operand}, instr({operand} || '-v', '-v'))" for operand in (event_id, other_event_id))


def assign_entry_group(gallery: Gallery, entry_id: int) -> None:
    """Add the entry to a group of the same person's entries on its camera within GROUP_GAP seconds, or to a new one."""
    same_stream = build_same_stream_condition("other.track", "own.track")  # Each video stream is a separate view.
    with gallery.transaction() as db:
        db.execute("UPDATE entries SET grouping = NULL WHERE id = ?", [entry_id])
        nearby_groups = db.execute(
            "SELECT other.grouping FROM entries AS own CROSS JOIN entries AS other ON other.camera = own.camera"
            f" AND other.recorded BETWEEN {_SHIFTED_TIME.format(-ENTRY_GROUP_GAP_SECONDS)}"
            f" AND {_SHIFTED_TIME.format(ENTRY_GROUP_GAP_SECONDS)}"
            f" WHERE own.id = ?1 AND +other.leader = own.leader AND {same_stream} UNION"
            " SELECT other.grouping FROM entries AS own CROSS JOIN entries AS other ON other.clip = own.clip"
            f" AND other.began <= own.ended + {ENTRY_GROUP_GAP_SECONDS}"
            f" AND own.began <= other.ended + {ENTRY_GROUP_GAP_SECONDS}"
            f" WHERE own.id = ?1 AND +other.leader = own.leader AND {same_stream} ORDER BY 1",
            [entry_id],
        ).fetchall()
        size_query = "SELECT count(*) FROM entries WHERE grouping = ?"
        available_groups = (
            group_id
            for (group_id,) in nearby_groups
            if group_id and db.execute(size_query, [group_id]).fetchone()[0] < MAX_ENTRY_GROUP_SIZE
        )
        db.execute(
            "UPDATE entries SET grouping = coalesce(?, (SELECT max(grouping) + 1 FROM entries), 1) WHERE id = ?",
            [next(available_groups, None), entry_id],
        )


def regroup_clip_entries(gallery: Gallery, clip_sha256: str) -> None:
    """Reassign the entry groups of a clip's entries, after its start time or camera has changed."""
    with gallery.transaction() as db:
        db.execute("UPDATE entries SET grouping = NULL WHERE clip = ?", [clip_sha256])
        for (entry_id,) in db.execute("SELECT id FROM entries WHERE clip = ? ORDER BY began", [clip_sha256]).fetchall():
            assign_entry_group(gallery, entry_id)


def find_entry_in_adjacent_segment(gallery: Gallery, sighting: Mapping[str, object]) -> int | None:
    """Return the id of an unreviewed entry of the same person across a segment boundary from `sighting`, or None."""
    if sighting["mode"] != "replay":
        return None
    with gallery.transaction() as db:
        row = db.execute(
            "SELECT entries.id FROM recordings AS own JOIN recordings AS other ON other.sha256 != own.sha256"
            " AND other.camera IS own.camera AND (own.camera IS NOT NULL OR other.folder = own.folder)"
            " AND other.started BETWEEN date(own.started, '-1 day') AND date(own.started, '+2 days')"
            " JOIN parts ON parts.clip = other.sha256 JOIN entries ON entries.id = parts.entry"
            " WHERE own.sha256 = :clip AND leader = :leader AND state = 'new'"
            f" AND {build_same_stream_condition('parts.track', ':track')}"
            " AND standing = 'final' AND hold IS NULL AND NOT EXISTS (SELECT 1 FROM reviews WHERE entry = entries.id)"
            f" AND (abs({_SEGMENT_GAP.format('own', 'other')}) <= {_GAP_TOLERANCE} AND own.started > other.started"
            f"  AND :began <= {_BOUNDARY_MARGIN_SECONDS} AND parts.ended >= other.duration - {_BOUNDARY_MARGIN_SECONDS}"
            f" OR abs({_SEGMENT_GAP.format('other', 'own')}) <= {_GAP_TOLERANCE} AND other.started > own.started"
            f"  AND parts.began <= {_BOUNDARY_MARGIN_SECONDS} AND :ended >= own.duration - {_BOUNDARY_MARGIN_SECONDS})",
            sighting,
        ).fetchone()
    return row[0] if row else None
