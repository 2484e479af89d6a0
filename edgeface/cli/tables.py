"""The result tables that commands print."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgeface.cli.terminal import escape_text
from edgeface.common.datetimes import format_in_zone, parse_utc
from edgeface.common.display_text import append_video_stream, format_clip_time
from edgeface.common.options import ENTRY_GROUP_GAP_SECONDS
from edgeface.recognition.events import Event

if TYPE_CHECKING:
    from edgeface.api.common import Result
    from edgeface.evaluation.scoring.table import Table as ReportTable
    from edgeface.runtime.replay.checkpoints import ClipSummary

_MAX_ROW_COUNT = 40


def create_table(*headers: str) -> Table:
    """Return an empty table with `headers`, in the CLI's style."""
    return Table(
        *(Column(escape_text(header), overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False
    )


def print_events(console: Console, events: Sequence[Event]) -> None:
    """Print a table of the final `events`, or of the strongest candidates if there are more than `_MAX_ROW_COUNT`."""
    final_events = [event for event in events if event.final]
    table_events = (
        final_events if len(final_events) <= _MAX_ROW_COUNT else [event for event in final_events if event.candidates]
    )
    if len(table_events) > _MAX_ROW_COUNT:
        table_events.sort(key=lambda event: event.candidates[0].fpir)
    if table_events:
        common_directory = os.path.commonpath([Path(event.source).absolute().parent for event in table_events])
        table = create_table("Source", "Where", "Decision", "Candidates", "Score", "Stranger odds")
        for event in table_events[:_MAX_ROW_COUNT]:
            cells = (
                _format_source(event, common_directory),
                "x {} y {}".format(*event.box) if event.mode == "photo" else format_clip_time(event.time),
                "\n".join([event.decision, *(event.reasons if event.decision == "inconclusive" else ())]),
                "\n".join(
                    candidate.person + f" ({candidate.case})" * bool(candidate.case) for candidate in event.candidates
                ),
                "\n".join(f"{candidate.score:.2f}" for candidate in event.candidates),
                "\n".join(event.odds(candidate) for candidate in event.candidates),
            )
            table.add_row(*map(escape_text, cells))
        console.print(table)
    if len(table_events) > _MAX_ROW_COUNT:
        console.print(f"... and {len(table_events) - _MAX_ROW_COUNT} weaker candidates; --jsonl writes them all.")
    _print_decision_counts(console, final_events)


def print_replay_result(console: Console, result: "Result", zone: tzinfo) -> None:
    """Print a replay's candidates grouped by person and time, its decision counts, and each clip's coverage."""
    final_events, event_groups = [event for event in result.events if event.final], list[list[Event]]()
    latest_groups: dict[tuple[str, str, int | None], list[Event]] = {}  # The keys are (person, camera, video stream).
    for event in sorted((event for event in final_events if event.candidates), key=_get_sort_key):
        key = event.candidates[0].person, (event.utc and event.camera) or event.source, event.video_stream
        if key not in latest_groups or _compute_gap_seconds(latest_groups[key][-1], event) > ENTRY_GROUP_GAP_SECONDS:
            latest_groups[key] = []
            event_groups.append(latest_groups[key])
        latest_groups[key].append(event)
    if event_groups:
        common_directory = os.path.commonpath(
            [Path(event_group[0].source).absolute().parent for event_group in event_groups]
        )
        rows = [_format_group_row(event_group, result.new, zone, common_directory) for event_group in event_groups]
        nonempty_columns = [column for column in rows[0] if any(row[column] for row in rows)]
        print_rows(console, nonempty_columns, ([row[column] for column in nonempty_columns] for row in rows))
    _print_decision_counts(console, final_events)
    print_clip_summaries(console, result.clips)
    for source, recording in result.recordings.items():
        if recording.start.note:
            time_status = "doubtful" if recording.start.time else "unknown"
            console.print(
                escape_text(f"{source}: its time is {time_status}: {recording.start.note}.", "yellow"), soft_wrap=True
            )


def print_rows(console: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with every cell as plain text."""
    table, original_width = create_table(*headers), console.width
    for row in rows:
        table.add_row(*(escape_text("" if cell is None else str(cell)) for cell in row))
    # Redirected output is not wrapped, so that grep finds a name on one line.
    console.width = original_width if console.is_terminal else 10_000
    console.print(table)
    console.width = original_width


def _format_source(event: Event, common_directory: str) -> str:
    return append_video_stream(str(Path(event.source).absolute().relative_to(common_directory)), event.video_stream)


def _get_sort_key(event: Event) -> tuple[object, ...]:
    """Return a key that orders candidate events by person and then by time, with undated events last."""
    return event.candidates[0].person, not event.utc, event.utc, event.source, event.time


def _compute_gap_seconds(event: Event, next_event: Event) -> float:
    """Return the seconds between two events, in UTC if both are dated and otherwise in clip time."""
    if event.utc and next_event.utc:
        return (parse_utc(next_event.utc) - parse_utc(event.utc)).total_seconds()
    return next_event.start - event.end


def _format_group_row(
    events: list[Event], new_event_ids: Collection[str], zone: tzinfo, common_directory: str
) -> dict[str, str]:
    """Return the cells for a group of `events`, with the first event's time and the strongest event's candidates."""
    first_event, best_event = events[0], min(events, key=lambda event: event.candidates[0].fpir)
    new_count = sum(event.id in new_event_ids for event in events)
    return {
        "Candidate": "\n".join(candidate.person for candidate in best_event.candidates),
        "Case": "\n".join(candidate.case or "" for candidate in best_event.candidates).rstrip(),
        "Recorded": format_in_zone(first_event.utc, zone) if first_event.utc else "",
        "Camera": first_event.camera or "",
        "Clip": _format_source(first_event, common_directory),
        "At": format_clip_time(first_event.time),
        "Sightings": str(len(events)),
        "Score": "\n".join(f"{candidate.score:.2f}" for candidate in best_event.candidates),
        "Stranger odds": "\n".join(best_event.odds(candidate) for candidate in best_event.candidates),
        "New": "new" if new_count == len(events) else f"{new_count} new" if new_count else "",
    }


def _print_decision_counts(console: Console, final_events: Sequence[Event]) -> None:
    counts = Counter[str](event.decision for event in final_events)
    decisions = ("candidate", "unknown", "inconclusive", *(["withdrawn"] if counts["withdrawn"] else []))
    console.print(", ".join(f"{counts[decision]} {decision}" for decision in decisions) + ".")
    if counts["candidate"]:
        console.print("A candidate is a lead for a person to review, not an identification.")
        console.print("Stranger odds: how often someone who is not enrolled would score this high.")


def print_clip_summaries(console: Console, clips: "Sequence[ClipSummary]") -> None:
    """Print each clip's coverage, so that a dark or blurred clip is not mistaken for one that has no faces."""
    for clip in clips:
        line = f"{clip.source}: {clip.searched:,.1f} s searched, {clip.faces:,} face{'s' * (clip.faces != 1)}"
        line += f", {clip.dark:,.1f} s too dark, {clip.blurred:,.1f} s too blurred"
        line += f"; {clip.notice}." if clip.notice else "."
        console.print(escape_text(line, "yellow" if clip.searched <= clip.dark + clip.blurred else ""), soft_wrap=True)


def print_report(console: Console, paragraphs: Sequence[str], tables: "Sequence[ReportTable]") -> None:
    """Print a report's opening `paragraphs`, and then its `tables` with each value above its confidence interval."""
    for paragraph in paragraphs:
        console.print(escape_text(f"{paragraph}\n"))
    for report_table in tables:
        if report_table.title:
            console.print(escape_text(report_table.title, "bold"))
        table = create_table("With 95% intervals", *report_table.columns)
        for label, cells in report_table.rows:
            table.add_row(
                escape_text(label),
                *(escape_text(f"{value}\n") + escape_text(interval, "dim") for value, interval in cells),
            )
        console.print(table)
