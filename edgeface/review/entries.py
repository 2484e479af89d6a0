"""Queries of the review queue. Pages and exports load entries here, which enforces what each viewer may see."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timezone, tzinfo
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from edgeface.common.datetimes import format_utc
from edgeface.gallery.people import search_people
from edgeface.recognition.events import Candidate, Event, ReviewState
from edgeface.review import sightings
from edgeface.review.retention import build_due_condition
from edgeface.storage.database import Gallery
from edgeface.storage.schema import ERASABLE
from edgeface.storage.validation import escape_invalid_bytes, fold_text

Verdict = Literal["same", "different", "unsure"]
EntryScope = Literal["mine", "all", "held", "due", ReviewState]

OPEN_STATES = ("new", "second")
DUE_SOON_DAYS = 7  # Images that will be erased within this many days count as due.
_SCOPE_CONDITIONS = {
    "mine": "state IN ('new', 'second') AND (state = 'new'"
    " OR NOT EXISTS (SELECT 1 FROM reviews WHERE entry = entries.id AND reviewer = :viewer AND retracted IS NULL))",
    "all": "1",
    "held": "hold IS NOT NULL",
    **{state: f"state = '{state}'" for state in get_args(ReviewState)},
}
_SAME_ENCOUNTER = "other.track = entries.track AND other.began <= entries.ended AND entries.began <= other.ended"
# Another search of the footage creates a successor to an entry that closed undecided, and its reviewers must not be
# biased either. That can happen at any time, so the verdict stays hidden until a successor has been decided.
_VERDICTS_HIDDEN = f"""state IN {OPEN_STATES} OR state IN ('withdrawn', 'lapsed') AND (
    EXISTS (SELECT 1 FROM entries AS other WHERE {_SAME_ENCOUNTER} AND +other.state IN {OPEN_STATES})
    OR NOT EXISTS (SELECT 1 FROM entries AS other WHERE {_SAME_ENCOUNTER} AND +other.leader = entries.leader
        AND +other.state IN ('confirmed', 'rejected', 'unresolved')))"""
# Reviewers must judge the images, so scores are hidden from a viewer (?2) who has not submitted a verdict. The scores
# of all entries of an encounter are hidden together, because those entries share them.
_SCORES_HIDDEN = (
    f"EXISTS (SELECT 1 FROM entries AS other WHERE other.track = entries.track AND +other.state IN {OPEN_STATES}\n"
    "    AND NOT EXISTS (SELECT 1 FROM reviews WHERE entry = other.id AND reviewer = ?2 AND retracted IS NULL))"
)


@dataclass(frozen=True)
class Review:
    """One reviewer's verdict on an entry. `verdict`, `rank` and `note` are None while it is hidden from the viewer."""

    reviewer: str
    reviewed_at: str
    verdict: Verdict | None = None
    rank: int | None = None  # Rank of the candidate whom the reviewer judged to be the same person.
    note: str | None = None


@dataclass(frozen=True)
class SiblingEntry:
    """Another entry for the same encounter."""

    id: int
    state: ReviewState
    person: str | None


@dataclass(frozen=True)
class Entry:
    """An item of the review queue: a proposed match between one encounter and one person, with its verdicts."""

    id: int
    state: ReviewState
    decision_status: Literal["early", "final", "withdrawn"]  # Status of the recognizer's decision, not of the review.
    person: str | None  # None if the person has been removed.
    person_id: str | None
    seen_at: str  # Recording time of the best sample if it is known, and otherwise the time of the search.
    image_count: int
    erasure_due_at: str | None  # End of the images' retention period, or None if they are not subject to erasure.
    legal_hold: str | None  # Reason why the images are kept beyond the retention period.
    stored_at: str
    clip_sha256: str | None
    version: str
    threshold: float
    scores_hidden: bool  # True if the candidates' `score` and `fpir` must not be shown to the viewer.
    checksums: object
    event: Event
    reviews: tuple[Review, ...]
    retracted_reviews: tuple[Review, ...]  # These have no effect on `state`.
    siblings: tuple[SiblingEntry, ...]
    case: str | None  # The case of `person`.
    entry_group_id: int  # Entries that are reviewed together share this id.

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def candidate(self) -> Candidate | None:
        """The event's candidate for `person`, or None if that person has been removed."""
        return next((candidate for candidate in self.event.candidates if candidate.person == self.person), None)

    @property
    def confirmed_as_others(self) -> list[SiblingEntry]:
        """The sibling entries in which this encounter was confirmed as a different person."""
        return [
            sibling
            for sibling in self.siblings
            if sibling.state == "confirmed" and sibling.person not in (None, self.person)
        ]

    @property
    def conflicts(self) -> list[SiblingEntry]:
        """The `confirmed_as_others` entries if this entry is also confirmed. At most one of them all is correct."""
        return self.confirmed_as_others if self.state == "confirmed" and self.person else []

    @property
    def shows_other_person(self) -> bool:
        """Whether reviewers have determined that the images show someone other than `person`."""
        return self.state == "rejected" or (self.state != "confirmed" and bool(self.confirmed_as_others))

    def is_reviewable_by(self, reviewer: str) -> bool:
        """Return whether the entry is open and has no verdict from `reviewer`."""
        return self.is_open and all(review.reviewer != reviewer for review in self.reviews)

    def get_candidate_name(self, rank: int | None) -> str | None:
        """Return the name of the candidate at `rank`, or None if there is none or they have been removed."""
        return next((candidate.person for candidate in self.event.candidates if candidate.rank == rank), None)


@dataclass(frozen=True)
class EntryFilter:
    """The filter criteria for a list of entries."""

    show: EntryScope = "mine"  # "mine" selects the entries that the viewer can review.
    person: str = ""  # Words to search for in the name or case of any candidate.
    person_id: str = ""
    source: str = ""  # Substring of a camera's name or a clip's path.
    mode: Literal["", "live", "replay"] = ""
    since: date | None = None  # `since` and `until` apply to the recording time.
    until: date | None = None
    within: int = DUE_SOON_DAYS  # Number of days to look ahead when `show` is "due".


def select_entry_ids(
    gallery: Gallery,
    entry_filter: EntryFilter,
    viewer: str,
    limit: int = -1,
    offset: int = 0,
    zone: tzinfo = timezone.utc,
) -> tuple[list[int], int]:
    """Return one page of the ids that match `entry_filter`, and the total count.

    The newest entries come first, except that due entries are in order of erasure.
    """
    counts_by_id, total = _select_page(gallery, entry_filter, viewer, zone, "id", limit, offset)
    return list(counts_by_id), total


def select_entry_groups(
    gallery: Gallery, entry_filter: EntryFilter, viewer: str, limit: int, offset: int = 0, zone: tzinfo = timezone.utc
) -> tuple[dict[int, int], int]:
    """Return one page of entry groups as {latest matching entry id: matching entry count}, and the total count."""
    return _select_page(gallery, entry_filter, viewer, zone, _get_group_by_column(entry_filter), limit, offset)


def find_next_entry(
    gallery: Gallery, entry_filter: EntryFilter, viewer: str, after_id: int, zone: tzinfo = timezone.utc
) -> int | None:
    """Return the id of the entry in the list row after that of `after_id`, or None.

    The viewer's own queue wraps around to its first row, where new entries arrive.
    """
    group_column, (sort_column, order_by) = _get_group_by_column(entry_filter), _get_sort_order(entry_filter)
    forward_operator, backward_operator = "<>" if "DESC" in order_by else "><"
    with gallery.transaction() as db:
        from_clause, parameters = _build_from_clause(gallery, db, entry_filter, viewer, zone)
        same_group = f"{group_column} = (SELECT {group_column} FROM entries WHERE id = :after)"
        for comparison in (forward_operator, backward_operator) if entry_filter.show == "mine" else (forward_operator,):
            query = (
                f"SELECT id, max({sort_column}) AS last {from_clause} AND NOT {same_group} GROUP BY {group_column}"
                f" HAVING (last, id) {comparison} (SELECT max({sort_column}), id FROM entries WHERE {same_group})"
                f" ORDER BY {order_by} LIMIT 1"
            )
            if row := db.execute(query, {**parameters, "after": after_id}).fetchone():
                return int(row[0])
    return None


def list_person_entry_ids(gallery: Gallery, person_id: str) -> list[int]:
    """Return the ids of the entries of the person `person_id`, except those that were withdrawn."""
    query = "SELECT entries.id FROM people JOIN entries ON person = people.id WHERE uid = ? AND state != 'withdrawn'"
    return [entry_id for (entry_id,) in gallery.select(query, person_id)]


def list_other_entries_in_group(gallery: Gallery, entry: Entry) -> list[int]:
    """Return the ids of the other entries in the entry group of `entry`, in chronological order."""
    query = "SELECT id FROM entries WHERE grouping = ? AND id != ? ORDER BY seen, began, id"
    return [entry_id for (entry_id,) in gallery.select(query, entry.entry_group_id, entry.id)]


def list_continuations(gallery: Gallery, entry: Entry) -> list[tuple[str, float, float]]:
    """Return (file name, start seconds, end seconds) for each part of the sighting that is in another segment."""
    query = (
        "SELECT path, began, ended FROM continuations JOIN recordings ON sha256 = clip WHERE entry = ? ORDER BY started"
    )
    return [
        (escape_invalid_bytes(Path(os.fsdecode(path)).name), start_time, end_time)
        for path, start_time, end_time in gallery.select(query, entry.id)
    ]


def count_undated_entries(gallery: Gallery, entry_filter: EntryFilter, viewer: str) -> int:
    """Count the entries that have no recording time, and match `entry_filter` apart from its dates."""
    with gallery.transaction() as db:
        from_clause, parameters = _build_from_clause(
            gallery, db, replace(entry_filter, since=None, until=None), viewer, timezone.utc
        )
        return int(db.execute(f"SELECT count(*) {from_clause} AND recorded IS NULL", parameters).fetchone()[0])


def load_entries(
    gallery: Gallery, entry_ids: Sequence[int], viewer: str | None = None, for_export: bool = False
) -> list[Entry]:
    """Load `entry_ids`, redacted for the operator named `viewer`.

    While an entry is open, a verdict is visible only to its author. With `for_export` it is hidden from the author too,
    because an export is passed to others.
    """
    ids_json = json.dumps(entry_ids)
    erasure_time = "strftime('%Y-%m-%dT%H:%M:%SZ', kept_since, (SELECT retention_days FROM gallery) || ' days')"
    with gallery.transaction():
        rows = gallery.select(
            "SELECT entries.id, state, standing, name, uid, seen, pictures,"
            f" CASE WHEN {ERASABLE} THEN {erasure_time} END,"
            f" hold, stored, clip_sha256, version, threshold, {_SCORES_HIDDEN}, checksums, event, case_name, grouping"
            " FROM json_each(?1) AS wanted CROSS JOIN entries ON entries.id = value JOIN sightings USING (stream, seq)"
            " LEFT JOIN people ON people.id = person ORDER BY wanted.key",
            ids_json,
            viewer,
        )
        review_rows = gallery.select(
            f"SELECT entry, {_VERDICTS_HIDDEN}, retracted IS NOT NULL, reviewer, at, verdict, rank, note FROM reviews"
            " JOIN entries ON id = entry WHERE entry IN (SELECT value FROM json_each(?)) ORDER BY record",
            ids_json,
        )
        sibling_rows = gallery.select(
            "SELECT entries.id, other.id, other.state, name FROM json_each(?) CROSS JOIN entries ON entries.id = value"
            f" CROSS JOIN entries AS other ON {_SAME_ENCOUNTER} AND other.id != entries.id"
            " LEFT JOIN people ON people.id = other.person ORDER BY other.id",
            ids_json,
        )
    reviews, retracted_reviews, siblings = (defaultdict[int, tuple[Any, ...]](tuple) for _ in range(3))
    for entry_id, is_hidden, is_retracted, reviewer, reviewed_at, *verdict_fields in review_rows:
        review = Review(
            reviewer, reviewed_at, *(verdict_fields if not is_hidden or (reviewer == viewer and not for_export) else ())
        )
        (retracted_reviews if is_retracted else reviews)[entry_id] += (review,)
    for entry_id, *sibling_fields in sibling_rows:
        siblings[entry_id] += (SiblingEntry(*sibling_fields),)
    return [
        Entry(
            entry_id,
            *columns,
            bool(scores_hidden),
            json.loads(checksums_json),
            sightings.parse_event(event_json),
            reviews[entry_id],
            retracted_reviews[entry_id],
            siblings[entry_id],
            case,
            entry_group_id,
        )  # type: ignore[call-arg]
        for entry_id, *columns, scores_hidden, checksums_json, event_json, case, entry_group_id in rows
    ]


def list_encounter_events(gallery: Gallery, entry: Entry) -> list[Event]:
    """Return every event of the entry's encounter in the same stream, in order."""
    query = "SELECT event FROM sightings WHERE track = ? AND +stream = ? ORDER BY seq"
    return [
        sightings.parse_event(event_json) for (event_json,) in gallery.select(query, entry.event.id, entry.event.stream)
    ]


def get_change_token(gallery: Gallery) -> str:
    """Return a cheap token that differs after any change, since each adds a sighting, excerpt or audit record."""
    columns = "(SELECT max(rowid) FROM sightings), (SELECT max(rowid) FROM excerpts), audit_count"
    return "{}.{}.{}".format(*gallery.select(f"SELECT {columns} FROM gallery")[0])


def _select_page(
    gallery: Gallery, entry_filter: EntryFilter, viewer: str, zone: tzinfo, group_column: str, limit: int, offset: int
) -> tuple[dict[int, int], int]:
    """Return one page of {entry id: entry count} with a row per value of `group_column`, and the total row count."""
    with gallery.transaction() as db:
        (from_clause, parameters) = _build_from_clause(gallery, db, entry_filter, viewer, zone)
        (sort_column, order_by) = _get_sort_order(entry_filter)
        (total,) = db.execute(f"SELECT count(DISTINCT {group_column}) {from_clause}", parameters).fetchone()
        if not limit or offset >= total:
            return {}, total
        # SQLite takes `id` from the row that has the maximum.
        query = (
            f"SELECT id, count(*), max({sort_column}) AS last {from_clause} GROUP BY {group_column} ORDER BY {order_by}"
        )
        query += " LIMIT :limit OFFSET :skip"
        return {row[0]: row[1] for row in db.execute(query, {**parameters, "limit": limit, "skip": offset})}, total


def _build_from_clause(
    gallery: Gallery, db: sqlite3.Connection, entry_filter: EntryFilter, viewer: str, zone: tzinfo
) -> tuple[str, dict[str, object]]:
    """Return the FROM and WHERE clauses for `entry_filter`, and their named parameters."""
    conditions = [
        build_due_condition(entry_filter.within) if entry_filter.show == "due" else _SCOPE_CONDITIONS[entry_filter.show]
    ]
    parameters = dict[str, object](viewer=viewer)
    has_candidate = "id IN (SELECT entry FROM people CROSS JOIN entry_candidates ON person = people.id WHERE uid {})"
    uids_json = entry_filter.person and json.dumps(list(search_people(gallery, entry_filter.person)))
    for name, condition, value in (
        ("people", has_candidate.format("IN (SELECT value FROM json_each(:people))"), uids_json),
        ("uid", has_candidate.format("= :uid"), escape_invalid_bytes(entry_filter.person_id)),
        (
            "source",
            "instr(folded(CAST(source || ' ' || coalesce(camera, '') AS BLOB)), :source)",
            fold_text(escape_invalid_bytes(entry_filter.source)),
        ),
        ("mode", "mode = :mode", entry_filter.mode),
        ("since", "recorded >= :since", entry_filter.since and _to_utc_timestamp(entry_filter.since, time.min, zone)),
        ("until", "recorded <= :until", entry_filter.until and _to_utc_timestamp(entry_filter.until, time.max, zone)),
    ):
        if value:
            conditions.append(condition)
            parameters[name] = value
    if entry_filter.source:  # SQLite's own case folding covers only ASCII.
        db.create_function("folded", 1, cache(lambda source: fold_text((source or b"").decode(errors="replace"))))
    return f"FROM entries WHERE {' AND '.join(conditions)}", parameters


def _to_utc_timestamp(day: date, time_of_day: time, zone: tzinfo) -> str:
    """Convert `day` and `time_of_day` in `zone` to the stored UTC format.

    `day` is clamped, because date.min and date.max overflow in some zones.
    """
    return format_utc(datetime.combine(min(max(day, date(2, 1, 1)), date(9998, 1, 1)), time_of_day, zone))


def _get_group_by_column(entry_filter: EntryFilter) -> str:
    """Return the column that defines a list row. Holds and erasure apply per entry, so those lists are not grouped."""
    return "id" if entry_filter.show in ("due", "held") else "grouping"


def _get_sort_order(entry_filter: EntryFilter) -> tuple[str, str]:
    """Return the sort column, and the ORDER BY terms, in which `last` is that column's maximum for the row."""
    return ("kept_since", "last, id") if entry_filter.show == "due" else ("seen", "last DESC, id DESC")
