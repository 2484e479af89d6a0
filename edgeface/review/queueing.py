"""Creation and update of review queue entries as sightings are stored.

The `sighting` argument of the private functions holds the named SQL parameters that `enqueue_sighting` builds.
"""

from collections.abc import Iterable, Sequence

from edgeface.recognition.events import Event
from edgeface.review import clock_correction, grouping, images
from edgeface.storage.database import Gallery
from edgeface.storage.schema import ADD_CANDIDATES, NOW
from edgeface.storage.validation import escape_invalid_bytes

# The time ranges must overlap too, because another pack or version may give the same id to a different encounter.
_SAME_ENCOUNTER = "track = :track AND began <= :ended AND :began <= ended"
_CONTINUATION_TOP_MATCH = "(SELECT leader FROM entries WHERE id = entry)"
_HAS_REVIEW = "EXISTS (SELECT 1 FROM reviews WHERE entry = entries.id)"


def enqueue_sighting(gallery: Gallery, event: Event, crops: Sequence[bytes], clip_sha256: str | None) -> int | None:
    """Add the stored sighting `event` to the review queue, and return its entry's id, or None if it has no entry.

    All searches share the entry for one encounter and one person.
    """
    top_match_rows = (
        gallery.select("SELECT id FROM people WHERE name = ?", event.candidates[0].person) if event.candidates else []
    )
    sighting = {
        "track": event.id,
        "began": event.start,
        "ended": event.end,
        "leader": top_match_rows[0][0] if top_match_rows else None,
        "stream": event.stream,
        "seq": event.seq,
        "source": escape_invalid_bytes(event.source),
        "mode": event.mode,
        "clip": clip_sha256,
        "camera": event.camera and escape_invalid_bytes(event.camera),
        "utc": event.utc,
        "quality": event.quality,
        "standing": "final" if event.final else "early",
        "state": "new" if crops else "lapsed",
        "pictures": len(crops),
    }
    if event.final:
        _withdraw_superseded_entries(gallery, sighting)
    if top_match_rows and _upsert_entry(gallery, sighting, event.final):
        if crops:
            images.store_crops(gallery, event.stream, event.seq or 0, crops)
        images.erase_unreferenced_images(gallery, event.id)
    with gallery.transaction() as db:
        query = (
            "SELECT max(entry) FROM parts JOIN entries ON id = entry WHERE parts.track = :track"
            " AND parts.began <= :ended AND :began <= parts.ended AND (:leader IS NULL OR :leader IN (leader, person))"
        )
        entry_id: int | None = db.execute(query, sighting).fetchone()[0]
    return entry_id


def get_last_entry_id(gallery: Gallery) -> int:
    """Return the id of the latest entry, or 0 if there is none."""
    return int(gallery.select("SELECT coalesce(max(id), 0) FROM entries")[0][0])


def find_new_event_ids(gallery: Gallery, last_entry_id: int, events: Iterable[Event]) -> set[str]:
    """Return the ids of the final candidate `events` that no entry up to `last_entry_id` covers.

    An entry covers an event if it has the same person, clip and video stream, and an overlapping time range.
    """
    query = (
        "SELECT 1 FROM parts JOIN entries ON entries.id = entry JOIN people ON people.id IN (leader, person)"
        " WHERE parts.track BETWEEN ?1 || '-' AND ?1 || '.' AND entry <= ?2 AND uid = ?3"
        f" AND parts.began <= ?5 AND ?4 <= parts.ended AND {grouping.build_same_stream_condition('parts.track', '?6')}"
    )
    return {
        event.id
        for event in events
        if event.final
        and event.candidates
        and not gallery.select(
            query,
            event.id.partition("-")[0],
            last_entry_id,
            event.candidates[0].person_id,
            event.start,
            event.end,
            event.id,
        )
    }


def _withdraw_superseded_entries(gallery: Gallery, sighting: dict[str, object]) -> None:
    """Withdraw the encounter's early entries for anyone who is not the top match of its final decision.

    Those entries now show a bystander, so their images are erased, unless they are confirmed or on legal hold.
    """
    with gallery.transaction() as db:
        db.execute(
            f"DELETE FROM continuations WHERE {_SAME_ENCOUNTER} AND early AND {_CONTINUATION_TOP_MATCH} IS NOT :leader",
            sighting,
        )
        query = (
            f"SELECT id, state, hold FROM entries WHERE {_SAME_ENCOUNTER}"
            " AND standing = 'early' AND leader IS NOT :leader"
        )
        for entry_id, state, legal_hold in db.execute(query, sighting).fetchall():
            db.execute("UPDATE entries SET standing = 'withdrawn' WHERE id = ?", [entry_id])
            if state != "confirmed" and legal_hold is None:
                images.erase_entry_images(gallery, entry_id, "withdrawn")


def _upsert_entry(gallery: Gallery, sighting: dict[str, object], is_final: bool) -> bool:
    """Create or update the entry for `sighting`. Return whether an entry now displays that sighting."""
    with gallery.transaction() as db:
        entry_id, decision_status, state, is_on_hold, has_review = db.execute(
            f"SELECT max(id), standing, state, hold IS NOT NULL, {_HAS_REVIEW} FROM entries"
            f" WHERE {_SAME_ENCOUNTER} AND :leader IN (leader, person)",
            sighting,
        ).fetchone()
        if entry_id is None and (continued_entry_id := _find_continued_entry(gallery, sighting)):
            return _add_continuation(gallery, continued_entry_id, sighting, is_final)
        # Another search of the footage restores images that were erased before the entry was decided.
        should_reopen = is_final and sighting["pictures"] and state in ("withdrawn", "lapsed")
        if entry_id is None or (should_reopen and has_review):
            cursor = db.execute(
                "INSERT INTO entries (track, began, ended, leader, person, stream, seq, source, mode, seen, standing,"
                " state, pictures, clip, camera, recorded) VALUES (:track, :began, :ended, :leader, :leader, :stream,"
                f" :seq, :source, :mode, coalesce(:utc, {NOW}), :standing, :state, :pictures, :clip, :camera, :utc)",
                sighting,
            )
            _refresh_derived_data(gallery, cursor.lastrowid or 0)
            grouping.assign_entry_group(gallery, cursor.lastrowid or 0)
            return True
        if should_reopen or (
            decision_status == "early" and not has_review and (sighting["pictures"] or not is_on_hold)
        ):
            _replace_sighting(gallery, entry_id, sighting)
            return True
        if is_final:  # Both reviewers must judge the same images, so only the decision status changes.
            db.execute("UPDATE entries SET standing = 'final' WHERE id = ?", [entry_id])
        return False


def _find_continued_entry(gallery: Gallery, sighting: dict[str, object]) -> int | None:
    """Return the id of the entry in another segment that has, or should have, `sighting` as a continuation."""
    with gallery.transaction() as db:
        query = f"SELECT entry FROM continuations WHERE {_SAME_ENCOUNTER} AND {_CONTINUATION_TOP_MATCH} = :leader"
        row = db.execute(query, sighting).fetchone()
    return row[0] if row else grouping.find_entry_in_adjacent_segment(gallery, sighting)


def _add_continuation(gallery: Gallery, entry_id: int, sighting: dict[str, object], is_final: bool) -> bool:
    """Attach `sighting` to an entry in another segment. Return whether the entry now displays it, as the better one."""
    with gallery.transaction() as db:
        previous_encounter_id, should_replace = db.execute(
            f"SELECT entries.track, state = 'new' AND hold IS NULL AND NOT {_HAS_REVIEW} AND :pictures"
            " AND :quality > json_extract(event, '$.quality') FROM entries JOIN sightings USING (stream, seq)"
            " WHERE id = :entry",
            sighting := {**sighting, "entry": entry_id},
        ).fetchone()
        if not (is_final and should_replace):
            db.execute(
                "INSERT INTO continuations VALUES (:entry, :clip, :track, :began, :ended, :standing = 'early')"
                " ON CONFLICT (entry, track) DO UPDATE SET began = :began, ended = :ended,"
                " early = excluded.early WHERE early",
                sighting,
            )
            return False
        db.execute("DELETE FROM continuations WHERE entry = :entry AND track = :track", sighting)
        db.execute(
            "INSERT INTO continuations SELECT id, clip, track, began, ended, 0 FROM entries WHERE id = ?", [entry_id]
        )
    _replace_sighting(gallery, entry_id, sighting)
    images.erase_unreferenced_images(gallery, previous_encounter_id)
    return True


def _replace_sighting(gallery: Gallery, entry_id: int, sighting: dict[str, object]) -> None:
    """Make the entry display `sighting` instead of its current sighting."""
    with gallery.transaction() as db:
        db.execute(
            "UPDATE entries SET track = :track, began = :began, ended = :ended, stream = :stream, seq = :seq,"
            f" source = :source, mode = :mode, seen = coalesce(:utc, {NOW}), standing = :standing, state = :state,"
            " pictures = :pictures, clip = :clip, camera = :camera, recorded = :utc WHERE id = :entry",
            {**sighting, "entry": entry_id},
        )
    _refresh_derived_data(gallery, entry_id)


def _refresh_derived_data(gallery: Gallery, entry_id: int) -> None:
    """Rebuild the entry's candidate list from its current sighting, and restart its retention period."""
    with gallery.transaction() as db:
        db.execute("DELETE FROM entry_candidates WHERE entry = ?", [entry_id])
        db.execute(f"{ADD_CANDIDATES} WHERE entries.id = ?", [entry_id])
    clock_correction.start_retention_period(gallery, entry_id)
