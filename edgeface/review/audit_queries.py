"""Queries of the audit log: filtering records, and resolving each record's person across renames and removals."""

import json
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import date
from typing import Any, Literal

from edgeface.common.display_text import format_truncated_list
from edgeface.storage.audit import COLUMNS, AuditAction, hash_name
from edgeface.storage.database import Gallery
from edgeface.storage.validation import escape_invalid_bytes, make_comparison_key, normalize_name

_HIDDEN_DETAIL_KEYS = ("seal", "note_seal", "stream", "version")
_MAX_SUMMARY_ITEMS = 5  # A summary truncates longer lists.


@dataclass(frozen=True)
class AuditRecord:
    """One record of the audit log, with its person resolved."""

    id: int
    at: str
    actor: str
    via: Literal["command", "console"]
    action: AuditAction
    person: str | None  # The salted hash of the person's name, from `hash_name`.
    details: dict[str, Any]
    hash: str
    name: str | None  # The person's current name, or None if they are not enrolled.
    person_id: str | None  # None for a person who was removed in a gallery format that had no person ids.

    @property
    def about(self) -> str:
        """The display name of the record's person, or an empty string if it has none."""
        return self.name or (f"(removed: {self.person_id or self.person})" if self.person else "")

    @property
    def summary(self) -> str:
        """The human-readable details, with long lists truncated."""
        return self._format_details(_MAX_SUMMARY_ITEMS)

    @property
    def in_full(self) -> str:
        """The human-readable details, without truncation."""
        return self._format_details(sys.maxsize)

    def _format_details(self, max_items: int) -> str:
        visible_details = {
            key: value for key, value in self.details.items() if key not in _HIDDEN_DETAIL_KEYS and value != []
        }
        return escape_invalid_bytes(
            "; ".join(f"{key}: {_format_value(value, max_items)}" for key, value in visible_details.items())
        )


@dataclass(frozen=True)
class AuditFilter:
    """The filter criteria for a list of audit records."""

    action: AuditAction | None = None
    actor: str = ""
    person: str = ""  # A person's name or id.
    removed: bool = False  # If True, `person` selects the name's earlier holders instead of its current holder.
    since: date | None = None
    until: date | None = None
    record: int | None = None  # Highest record id to include.


@dataclass(frozen=True)
class _NameInterval:
    """The inclusive range of record ids in which `name_hash` referred to one person."""

    name_hash: str
    first_record_id: int
    last_record_id: int
    holder: str | int  # The person's uid, or the id of their removal record if they were removed without a uid.


def select_audit_records(
    gallery: Gallery, audit_filter: AuditFilter, limit: int = -1, offset: int = 0
) -> tuple[list[AuditRecord], int]:
    """Return one page of the records that match `audit_filter`, newest first, and the total count."""
    with gallery.transaction():
        conditions, parameters = _build_conditions(gallery, audit_filter)
        from_clause = f"FROM audit WHERE {' AND '.join(conditions)}"
        query = f"SELECT {COLUMNS} {from_clause} ORDER BY id DESC LIMIT ? OFFSET ?"
        rows = gallery.select_untrusted(query, *parameters, limit, offset)
        ((total,),) = gallery.select(f"SELECT count(*) {from_clause}", *parameters)
        names_by_uid = dict(gallery.select("SELECT uid, name FROM people")) if any(row[5] for row in rows) else {}
        name_intervals = _compute_name_intervals(gallery) if any(row[5] and not row[7] for row in rows) else {}
    records = []
    for record_id, *columns in rows:
        timestamp, actor, via, action, name_hash, details, uid, record_hash = (
            value if value is None else str(value) for value in columns
        )
        holders = (
            interval.holder
            for interval in name_intervals.get(name_hash or "", ())
            if interval.first_record_id <= record_id <= interval.last_record_id
        )
        uid = uid or next((holder for holder in holders if isinstance(holder, str)), None)
        records.append(
            AuditRecord(
                record_id,
                timestamp,  # type: ignore[arg-type]
                actor,  # type: ignore[arg-type]
                via,  # type: ignore[arg-type]
                action,  # type: ignore[arg-type]
                name_hash,
                parse_details(details),
                record_hash,  # type: ignore[arg-type]
                names_by_uid.get(uid),
                uid,
            )
        )
    return records, total


def has_earlier_holders(gallery: Gallery, name: str) -> bool:
    """Return whether the log has earlier holders of `name` who are only listed with `AuditFilter.removed`."""
    name_intervals = _compute_name_intervals(gallery)
    return bool(
        _resolve_holders(gallery, name_intervals, name, removed=True)
        - _resolve_holders(gallery, name_intervals, name, removed=False)
    )


def has_live_run(gallery: Gallery) -> bool:
    """Return whether `run` has ever been started on `gallery`."""
    query = """SELECT 1 FROM audit WHERE action = 'search' AND instr(details, '"mode": "live"') LIMIT 1"""
    return bool(gallery.select(query))


def _format_value(value: object, max_items: int) -> str:
    if not isinstance(value, list):
        return ("no", "yes")[value] if isinstance(value, bool) else str(value)
    return format_truncated_list(value, max_items)


def _build_conditions(gallery: Gallery, audit_filter: AuditFilter) -> tuple[list[str], list[object]]:
    """Return the SQL conditions for `audit_filter`, and their positional parameters."""
    conditions, parameters = ["1"], list[object]()
    for condition, value in (
        ("action = ?", audit_filter.action),
        (
            "actor IN (SELECT value FROM json_each(?))",
            audit_filter.actor and _find_matching_actors(gallery, audit_filter.actor),
        ),
        ("at >= ?", audit_filter.since and audit_filter.since.isoformat()),
        # "U" sorts after the "T" of a timestamp, so the whole day is included.
        ("at < ?", audit_filter.until and f"{audit_filter.until.isoformat()}U"),
        ("id <= CAST(? AS INTEGER)", audit_filter.record and str(audit_filter.record)),
    ):
        if value:
            conditions.append(condition)
            parameters.append(value)
    if audit_filter.person:
        name_intervals = _compute_name_intervals(gallery)
        holders = _resolve_holders(gallery, name_intervals, audit_filter.person, audit_filter.removed)
        matching_intervals = [
            astuple(interval)
            for intervals in name_intervals.values()
            for interval in intervals
            if interval.holder in holders
        ]
        conditions.append(
            "id IN (SELECT id FROM audit WHERE person_id IN (SELECT value FROM json_each(?))"
            " UNION SELECT audit.id FROM json_each(?) CROSS JOIN audit ON person = json_extract(value, '$[0]')"
            " AND audit.id BETWEEN json_extract(value, '$[1]') AND json_extract(value, '$[2]')"
            " WHERE +person_id IS NULL)"
        )
        parameters += [json.dumps(list(holders)), json.dumps(matching_intervals)]
    return conditions, parameters


def _find_matching_actors(gallery: Gallery, name: str) -> str:
    """Return a JSON array of the logged actors that have the same comparison key as `name`."""
    actor_rows = gallery.select_untrusted("SELECT DISTINCT actor FROM audit WHERE typeof(actor) = 'text'")
    return json.dumps([actor for (actor,) in actor_rows if make_comparison_key(actor) == make_comparison_key(name)])


def _resolve_holders(
    gallery: Gallery, name_intervals: dict[str, list[_NameInterval]], name_or_id: str, removed: bool
) -> set[str | int]:
    """Resolve `name_or_id` to its current holder or, if there is none or `removed` is set, to its earlier holders."""

    def get_word_keys(name: str) -> list[str]:
        return sorted(map(make_comparison_key, name.split()))

    name_or_id, people_rows = normalize_name(name_or_id), gallery.select("SELECT uid, name FROM people")
    current_holders = {uid for uid, name in people_rows if name == name_or_id}
    earlier_holders = {
        interval.holder for interval in name_intervals.get(hash_name(gallery, name_or_id), ())
    } - current_holders
    if removed:
        return earlier_holders
    return (
        current_holders
        or earlier_holders
        or {
            escape_invalid_bytes(name_or_id),
            *(uid for uid, name in people_rows if get_word_keys(name) == get_word_keys(name_or_id)),
        }
    )


def _compute_name_intervals(gallery: Gallery) -> dict[str, list[_NameInterval]]:
    """Return the intervals of each name hash, by tracing renames and removals backwards from the current people."""
    intervals = defaultdict(list)
    open_intervals: dict[str, tuple[int, str | int]] = {
        hash_name(gallery, name): (sys.maxsize, uid) for uid, name in gallery.select("SELECT uid, name FROM people")
    }

    def complete_interval(name_hash: str, first_record_id: int) -> str | int | None:
        """Give the open interval of `name_hash` its first record, and return its holder, or None if there is none."""
        if name_hash not in open_intervals:
            return None
        intervals[name_hash].append(
            interval := _NameInterval(name_hash, first_record_id, *open_intervals.pop(name_hash))
        )
        return interval.holder

    for record_id, action, name_hash, details, uid in gallery.select_untrusted(
        "SELECT id, action, CAST(person AS TEXT), details, CAST(person_id AS TEXT) FROM audit"
        " WHERE action IN ('rename', 'remove') ORDER BY id DESC"
    ):
        if action == "remove":
            complete_interval(name_hash, record_id + 1)
            open_intervals[name_hash] = record_id, uid or record_id
        else:
            holder, previous_name_hash = complete_interval(name_hash, record_id), str(parse_details(details).get("was"))
            complete_interval(previous_name_hash, record_id + 1)
            open_intervals[previous_name_hash] = record_id - 1, holder or record_id
    for name_hash in list(open_intervals):
        complete_interval(name_hash, 0)
    return dict(intervals)


def parse_details(text: object) -> dict[str, Any]:
    """Parse a record's JSON details. Invalid `text` is returned under "unreadable", so that tampering stays visible."""
    with suppress(ValueError, RecursionError):
        if isinstance(details := json.loads(str(text)), dict):
            return details
    return {"unreadable": str(text)}
