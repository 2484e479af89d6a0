"""Sightings: the candidate and withdrawal events that a gallery stores."""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from edgeface import __version__
from edgeface.inference.packs import Pack
from edgeface.recognition.events import Candidate, Event
from edgeface.review.queueing import enqueue_sighting
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import escape_invalid_bytes

_EVENT_ADAPTER = TypeAdapter(Event)


def record_sighting(
    gallery: Gallery,
    event: Event,
    crops: Sequence[bytes],
    clip_sha256: str | None,
    pack: Pack,
    threshold: float,
    after_seq: int = 0,
    names_revision: int | None = None,
) -> Event:
    """Store a candidate or withdrawal `event`, and return it with its `seq`, its entry and the current names.

    The new `seq` is greater than `after_seq`. The names in `event` are interpreted at the gallery revision
    `names_revision`, which defaults to the event's own.
    """
    with gallery.write_transaction(revision_increment=0) as db:
        current_names = resolve_current_names(
            gallery, event, event.gallery.revision if names_revision is None else names_revision
        )
        # If the top match has expired or been removed, the crops probably show that person, and are discarded.
        if event.candidates and event.candidates[0].person not in current_names:
            crops = ()
        candidates = tuple(
            _refresh_candidate(gallery, candidate, current_names[candidate.person])
            for candidate in event.candidates
            if candidate.person in current_names
        )
        event = replace(
            event,
            candidates=candidates,
            decision=event.decision if candidates else "withdrawn",
            seq=max(get_last_seq(gallery, event.stream), after_seq) + 1,
        )
        provenance = [clip_sha256, __version__, json.dumps(pack.checksums), threshold]
        db.execute(
            "INSERT INTO sightings (stream, seq, track, event, clip_sha256, version, checksums, threshold)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [event.stream, event.seq, event.id, event.to_json(), *provenance],
        )
        event = replace(event, entry=enqueue_sighting(gallery, event, crops, clip_sha256))
        db.execute(
            "UPDATE sightings SET event = ? WHERE stream = ? AND seq = ?", [event.to_json(), event.stream, event.seq]
        )
    return event


def parse_event(event_json: str) -> Event:
    """Parse a stored event. Invalid bytes in its `source` are escaped, because Pydantic rejects them."""
    fields = json.loads(event_json)
    return _EVENT_ADAPTER.validate_python({**fields, "source": escape_invalid_bytes(fields["source"])})


def get_last_seq(gallery: Gallery, stream: str) -> int:
    """Return the highest stored `seq` of `stream`, or 0 if there is none."""
    with gallery.transaction() as db:
        return int(db.execute("SELECT max(seq) FROM sightings WHERE stream = ?", [stream]).fetchone()[0] or 0)


def load_events(gallery: Gallery, stream: str, after_seq: int, through_seq: int) -> list[Event]:
    """Return the stored events of `stream` with `after_seq` < seq <= `through_seq`."""
    query = "SELECT event FROM sightings WHERE stream = ? AND seq > ? AND seq <= ? ORDER BY seq"
    with gallery.transaction() as db:
        rows = db.execute(query, [stream, after_seq, through_seq]).fetchall()
    return [parse_event(event_json) for (event_json,) in rows]


def resolve_current_names(gallery: Gallery, event: Event, revision: int) -> dict[str, str]:
    """Map each candidate's name at `revision` to their current name, omitting anyone who has expired or been removed.

    A search uses a snapshot of the gallery, and a name may have been reassigned to another person since then.
    """
    query = f"""SELECT name FROM people WHERE (expires IS NULL OR expires > {NOW}) AND id IN (
        SELECT id FROM people WHERE name = ?1 AND since <= ?2
        UNION ALL SELECT person FROM former_names WHERE name = ?1 AND since <= ?2 AND ?2 < until)"""
    return {
        candidate.person: name
        for candidate in event.candidates
        for (name,) in gallery.select(query, candidate.person, revision)
    }


def has_later_sighting(gallery: Gallery, stream: str, encounter_id: str, after_seq: int) -> bool:
    """Return whether `stream` has a sighting of the encounter with a `seq` above `after_seq`."""
    query = "SELECT 1 FROM sightings WHERE stream = ? AND seq > ? AND track = ?"
    return bool(gallery.select(query, stream, after_seq, encounter_id))


def list_current_and_former_names(gallery: Gallery) -> list[str]:
    """Return every name under which an event can refer to a person who is still enrolled."""
    return [name for (name,) in gallery.select("SELECT name FROM people UNION SELECT name FROM former_names")]


def _refresh_candidate(gallery: Gallery, candidate: Candidate, name: str) -> Candidate:
    """Return `candidate` with its current `name`, id and case."""
    ((uid, case),) = gallery.select("SELECT uid, case_name FROM people WHERE name = ?", name)
    return replace(candidate, person=name, person_id=uid, case=case)
