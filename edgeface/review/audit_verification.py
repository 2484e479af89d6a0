"""Verification of the audit log's hash chain, and of the stored reviews against the commitments in the log."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from edgeface.review.audit_queries import parse_details
from edgeface.review.reviews import compute_commitment, compute_review_state
from edgeface.storage import audit
from edgeface.storage.database import Gallery

_BATCH_SIZE = 2000  # Records and entries are read in batches, so that a writer is not blocked for long.


@dataclass(frozen=True)
class AuditVerification:
    """The result of verifying the audit log. The log is intact if `problems` is empty."""

    records: int
    head: str | None  # The last record's hash, which covers every earlier record.
    problems: list[str]


def verify_audit_log(gallery: Gallery, expected_hash: str | None = None) -> AuditVerification:
    """Verify the log's hash chain, and the reviews against the log.

    `expected_hash` is a record's hash that was saved earlier. It detects a log that was rewritten from the start.
    """
    chain_result = _verify_chain(gallery, expected_hash)
    return replace(chain_result, problems=chain_result.problems + _verify_reviews(gallery))


def _verify_chain(gallery: Gallery, expected_hash: str | None) -> AuditVerification:
    ((record_count, head_hash, max_record_id),) = gallery.select_untrusted(
        "SELECT CAST(audit_count AS INTEGER), audit_head, (SELECT max(id) FROM audit) FROM gallery"
    )
    expected_hash = expected_hash and expected_hash.strip().lower()
    problems = []
    previous_hash = gallery.live_stream
    previous_id = 0
    has_expected_hash = expected_hash is None
    for *row, record_hash in _iter_audit_rows(gallery, max_record_id or 0):
        if row[0] != previous_id + 1:
            problems.append(_describe_missing_records(previous_id + 1, row[0] - 1))
        elif audit.compute_chain_hash(previous_hash, row) != record_hash:
            problems.append(f"record {row[0]} has been altered, or the one before it has")
        previous_hash = record_hash
        previous_id = row[0]
        has_expected_hash = has_expected_hash or record_hash == expected_hash
    if previous_id < record_count:
        problems.append(_describe_missing_records(previous_id + 1, record_count))
    elif (previous_id, previous_hash) != (record_count, head_hash or gallery.live_stream):
        problems.append("the log does not end where the gallery says that it does")
    if not has_expected_hash:
        problems.append(f"no record has the hash {expected_hash}: the log was rewritten, cut short, or is another's")
    return AuditVerification(record_count, head_hash, problems)


def _iter_audit_rows(gallery: Gallery, max_record_id: int) -> Iterator[tuple[Any, ...]]:
    after_id = -(2**63)
    query = f"SELECT {audit.COLUMNS} FROM audit WHERE id > ? AND id <= ? ORDER BY id LIMIT {_BATCH_SIZE}"
    while batch := gallery.select_untrusted(query, after_id, max_record_id):
        yield from batch
        after_id = batch[-1][0]


def _describe_missing_records(first_id: int, last_id: int) -> str:
    return f"record {first_id} is missing" if first_id == last_id else f"records {first_id} to {last_id} are missing"


def _verify_reviews(gallery: Gallery) -> list[str]:
    """Return a message for each mismatch between the audit log and the stored reviews or entry states."""
    with gallery.transaction():
        batch_indices = gallery.select(f"SELECT DISTINCT id / {_BATCH_SIZE} FROM entries")
        orphaned_records = gallery.select(
            "SELECT id FROM audit WHERE action = 'review'"
            " AND NOT EXISTS (SELECT 1 FROM reviews JOIN entries ON entries.id = entry WHERE record = audit.id)"
        )
        stored_retractions = set(
            gallery.select_untrusted("SELECT retracted, record FROM reviews WHERE retracted IS NOT NULL")
        )
        logged_retractions = set(_iter_logged_ids(gallery, "retract", "review"))
    problems = [f"the review of record {record_id} has been deleted" for (record_id,) in orphaned_records]
    problems += sorted(
        {
            f"the log and the review of record {record_id} differ on whether it was taken back"
            for _, record_id in stored_retractions ^ logged_retractions
        }
    )
    entries_missing_notes = set[int]()
    for (batch_index,) in batch_indices:
        problems += _verify_entries(
            gallery, batch_index * _BATCH_SIZE, (batch_index + 1) * _BATCH_SIZE - 1, entries_missing_notes
        )
    entries_missing_notes -= {entry_id for _, entry_id in _iter_logged_ids(gallery, "remove", "entries")}
    return problems + [f"a note on entry {entry_id} has been deleted" for entry_id in sorted(entries_missing_notes)]


def _iter_logged_ids(gallery: Gallery, action: audit.AuditAction, detail_key: str) -> Iterator[tuple[int, int]]:
    """Yield (record id, integer) for each integer under `detail_key` in each record of `action`.

    Other types are skipped, because an altered record may contain anything.
    """
    for record_id, details in gallery.select_untrusted("SELECT id, details FROM audit WHERE action = ?", action):
        value = parse_details(details).get(detail_key)
        yield from (
            (record_id, item) for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)
        )


def _verify_entries(gallery: Gallery, first_id: int, last_id: int, entries_missing_notes: set[int]) -> list[str]:
    """Verify the entries from `first_id` to `last_id`, and add those with an erased note to `entries_missing_notes`."""
    problems, verdicts_by_entry, logged_people = [], defaultdict(list), {}
    with gallery.transaction():
        entry_rows = gallery.select_untrusted(
            "SELECT entries.id, state, uid, name,"
            " (SELECT json_group_array(name) FROM former_names WHERE person = people.id)"
            " FROM entries LEFT JOIN people ON people.id = person WHERE entries.id BETWEEN ? AND ?",
            first_id,
            last_id,
        )
        review_rows = gallery.select_untrusted(
            "SELECT entry, stream || '-' || seq, verdict, rank, note, salt, retracted, details,"
            " coalesce(person_id, audit.person), reviewer = actor AND reviews.at = audit.at"
            " FROM reviews JOIN entries ON entries.id = entry LEFT JOIN audit ON audit.id = record"
            " WHERE entry BETWEEN ? AND ? ORDER BY record",
            first_id,
            last_id,
        )
    for (
        entry_id,
        evidence_id,
        verdict,
        rank,
        note,
        salt,
        retraction_id,
        details,
        logged_person,
        author_matches,
    ) in review_rows:
        commitments = [
            compute_commitment(salt, entry_id, evidence_id, verdict, rank),
            *([] if note is None else [compute_commitment(salt, note)]),
        ]
        if not author_matches or any(commitment not in str(details) for commitment in commitments):
            problems.append(f"a review of entry {entry_id} is not the one that was logged")
        if note is None:
            entries_missing_notes.add(entry_id)
        if retraction_id is None:
            verdicts_by_entry[entry_id].append((verdict, rank))
        logged_people[entry_id] = logged_person
    for entry_id, state, uid, name, former_names_json in entry_rows:
        if (
            name
            and logged_people.get(entry_id, uid) != uid
            and all(
                audit.hash_name(gallery, alias) != logged_people[entry_id]
                for alias in (name, *json.loads(former_names_json))
            )
        ):
            problems.append(f"entry {entry_id} was about someone else when it was reviewed")
        if state != compute_review_state(verdicts_by_entry[entry_id]) and (
            len(verdicts_by_entry[entry_id]) > 1 or state not in ("withdrawn", "lapsed")
        ):
            problems.append(f"entry {entry_id} is marked {state}, which its reviews do not bear out")
    return problems
