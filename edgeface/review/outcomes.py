"""Entry states and outcomes for other programs. They omit verdicts, notes and scores, which could bias a review."""

from collections.abc import Sequence
from dataclasses import asdict

from edgeface.recognition.events import EntryState, Outcome, get_review_stream
from edgeface.review.entries import load_entries
from edgeface.storage.database import Gallery


def load_entry_states(gallery: Gallery, entry_ids: Sequence[int]) -> list[EntryState]:
    return [
        EntryState(
            entry=entry.id,
            state=entry.state,
            person=entry.person,
            person_id=entry.person_id,
            case=entry.case,
            id=entry.event.id,
            mode=entry.event.mode,
            source=entry.event.source,
            camera=entry.event.camera,
            video_stream=entry.event.video_stream,
            time=entry.event.time,
            utc=entry.event.utc,
            decided=entry.reviews[-1].reviewed_at if len(entry.reviews) > 1 else None,
        )
        for entry in load_entries(gallery, entry_ids)
    ]


def get_last_seq(gallery: Gallery) -> int:
    """Return the sequence number of the latest outcome, or 0 if there is none."""
    return int(gallery.select("SELECT coalesce(max(seq), 0) FROM outcomes")[0][0])


def load_outcomes(gallery: Gallery, after_seq: int, through_seq: int) -> list[Outcome]:
    """Return the outcomes with `after_seq` < seq <= `through_seq`, with the people's current names."""
    with gallery.transaction():
        seq_by_entry_id = dict(
            gallery.select(
                "SELECT entry, seq FROM outcomes WHERE seq > ? AND seq <= ? ORDER BY seq", after_seq, through_seq
            )
        )
        states = load_entry_states(gallery, list(seq_by_entry_id))
    return [
        Outcome(stream=get_review_stream(gallery.live_stream), seq=seq_by_entry_id[state.entry], **asdict(state))
        for state in states
    ]
