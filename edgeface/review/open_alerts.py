"""The live stream's early alerts whose final event is not stored yet."""

from typing import NamedTuple

from edgeface.recognition.events import Event
from edgeface.review.sightings import parse_event
from edgeface.storage.database import Gallery


class StoredAlert(NamedTuple):
    """A stored early event, with the ID of the run that must send its final event."""

    run_id: int
    event: Event
    clip_sha256: str | None


def load_open_alerts(gallery: Gallery) -> list[StoredAlert]:
    """Return the open alerts of the gallery's live stream, in order of `seq`."""
    rows = gallery.select(
        "SELECT run, event, clip_sha256 FROM open_alerts JOIN sightings USING (stream, seq)"
        " WHERE stream = ? ORDER BY seq",
        gallery.live_stream,
    )
    return [StoredAlert(run_id, parse_event(event_json), clip_sha256) for run_id, event_json, clip_sha256 in rows]


def update_open_alerts(gallery: Gallery, event: Event, run_id: int, original_run_id: int) -> None:
    """Close the alert of a final `event`, or record an early one as open in the run `run_id`.

    `original_run_id` differs from `run_id` if the alert was adopted from a dead run.
    """
    with gallery.transaction() as db:
        db.execute("DELETE FROM open_alerts WHERE track = ? AND run IN (?, ?)", [event.id, run_id, original_run_id])
        if not event.final:
            db.execute("INSERT INTO open_alerts VALUES (?, ?, ?, ?)", [event.id, run_id, event.stream, event.seq])
