"""Reviewers' verdicts on entries. Confirmation requires two verdicts that agree, and there is no third review."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.recognition.events import ReviewState
from edgeface.review.entries import Entry, Verdict, list_other_entries_in_group, load_entries
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import make_comparison_key, validate_note


def get_evidence_id(entry: Entry) -> str:
    """Return the id of the sighting that `entry` displays. A verdict includes it, to prove which images were judged."""
    return f"{entry.event.stream}-{entry.event.seq}"


def submit_review(
    gallery: Gallery, entry_id: int, evidence_id: str, verdict: Verdict, rank: int | None, note: str
) -> ReviewState:
    """Record the `verdict` of `gallery.operator` on the sighting `evidence_id`, and return the entry's new state."""
    reviewer, note, rank = gallery.operator, validate_note(note), rank if verdict == "same" else None
    assert reviewer
    with gallery.write_transaction(revision_increment=0) as db:
        (entry,) = load_entries(gallery, [entry_id], reviewer)
        if any(
            (review.reviewer, review.verdict, review.rank, review.note) == (reviewer, verdict, rank, note)
            for review in entry.reviews
        ):
            return entry.state  # An identical resubmission, for example after a double click, has no effect.
        if any(make_comparison_key(review.reviewer) == make_comparison_key(reviewer) for review in entry.reviews):
            raise EdgefaceError("you have reviewed this already; the second review must be someone else's")
        if not entry.is_open:
            raise EdgefaceError("this entry was closed while you were looking at it, so your verdict was not recorded")
        if evidence_id != get_evidence_id(entry):
            raise EdgefaceError("newer pictures came while you were looking; look again, then give your verdict")
        if verdict == "same" and not entry.get_candidate_name(rank):
            raise UsageError("say which of the candidates it is")
        previous_verdicts = db.execute(
            "SELECT verdict, rank FROM reviews WHERE entry = ? AND retracted IS NULL", [entry_id]
        ).fetchall()
        state, salt = compute_review_state([*previous_verdicts, (verdict, rank)]), secrets.token_hex(16)
        person = entry.get_candidate_name(rank) if state == "confirmed" else entry.person
        # Without the salt, a first verdict could be recovered from the log by hashing the three possible values.
        commitments = {
            "seal": compute_commitment(salt, entry_id, evidence_id, verdict, rank),
            "note_seal": compute_commitment(salt, note),
        }
        record_id = audit.append_record(gallery, "review", person, entry=entry_id, state=state, **commitments)
        db.execute(
            "INSERT INTO reviews SELECT ?, actor, at, ?, ?, ?, ?, id, NULL FROM audit WHERE id = ?",
            [entry_id, verdict, rank, note, salt, record_id],
        )
        db.execute(
            "UPDATE entries SET state = ?, person = (SELECT id FROM people WHERE name = ?) WHERE id = ?",
            [state, person, entry_id],
        )
        if previous_verdicts:
            db.execute("INSERT INTO outcomes (entry) VALUES (?)", [entry_id])
    return state


def submit_group_review(
    gallery: Gallery,
    entry_id: int,
    evidence_id: str,
    other_evidence_ids: Mapping[int, str],
    verdict: Verdict,
    rank: int | None,
    note: str,
) -> tuple[ReviewState, dict[int, str]]:
    """Record one `verdict` on an entry and on other entries of its entry group.

    `other_evidence_ids` maps each other entry's id to the sighting that the reviewer saw. Return the state of
    `entry_id`, and an error message for each other entry that was skipped.
    """
    errors = {}
    with gallery.write_transaction(revision_increment=0):
        state = submit_review(gallery, entry_id, evidence_id, verdict, rank, note)
        (entry,) = load_entries(gallery, [entry_id])
        entry_group = {
            member.id: member for member in load_entries(gallery, list_other_entries_in_group(gallery, entry))
        }
        for other_entry_id, other_evidence_id in other_evidence_ids.items():
            ranks_by_name = (
                {candidate.person: candidate.rank for candidate in entry_group[other_entry_id].event.candidates}
                if other_entry_id in entry_group
                else {}
            )
            other_rank = ranks_by_name.get(entry.get_candidate_name(rank) or "")
            try:
                if other_entry_id not in entry_group or (verdict == "same" and not other_rank):
                    raise EdgefaceError("it is not a sighting of that person on this camera")
                submit_review(gallery, other_entry_id, other_evidence_id, verdict, other_rank, note)
            except EdgefaceError as error:
                if error.__cause__:  # A database error must roll back every verdict in the transaction.
                    raise
                errors[other_entry_id] = str(error)
    return state, errors


def retract_review(gallery: Gallery, entry_id: int) -> None:
    """Retract the verdict of `gallery.operator`, which is allowed until the second review. Its row is preserved."""
    with gallery.write_transaction(revision_increment=0) as db:
        (entry,) = load_entries(gallery, [entry_id])
        query = "SELECT record FROM reviews WHERE entry = ? AND reviewer = ? AND retracted IS NULL"
        if not (review_row := db.execute(query, [entry_id, gallery.operator]).fetchone()):
            raise EdgefaceError("you have no verdict on this entry to take back")
        if not entry.is_open:
            raise EdgefaceError("this entry is closed, so your verdict can no longer be taken back")
        record_id = audit.append_record(gallery, "retract", entry.person, entry=entry_id, review=review_row[0])
        db.execute("UPDATE reviews SET retracted = ? WHERE record = ?", [record_id, review_row[0]])
        db.execute("UPDATE entries SET state = 'new' WHERE id = ?", [entry_id])


def compute_review_state(verdicts: Sequence[tuple[Verdict, int | None]]) -> ReviewState:
    """Return the state of an entry with these `verdicts`, each a (verdict, chosen rank) pair."""
    if len(verdicts) < 2:
        return "second" if verdicts else "new"
    if verdicts[0] != verdicts[1] or verdicts[0][0] == "unsure":
        return "unresolved"
    return "confirmed" if verdicts[0][0] == "same" else "rejected"


def compute_commitment(*values: object) -> str:
    """Return the hash of `values` with which the audit log commits to a verdict or note without revealing it."""
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()
