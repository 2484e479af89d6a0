"""Per-clip report timelines, which show ground-truth appearances beside the replay's encounters."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edgeface.common.display_text import format_clip_time
from edgeface.evaluation.scoring.ground_truth import Appearance
from edgeface.evaluation.scoring.metrics import ScoredEncounter, score_appearance, score_false_alert_trial
from edgeface.recognition.events import Decision

BarKind = Literal["found", "missed", "stranger", "candidate", "false alert", "withdrawn", "unknown", "inconclusive"]

_MIN_BAR_WIDTH_PERCENT = 0.6  # This keeps a short interval in a long clip visible.
_TICK_INTERVALS_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


@dataclass(frozen=True)
class TimelineBar:
    """An appearance or an encounter on a time axis. `left` and `width` are percentages of the clip's duration."""

    kind: BarKind
    name: str
    time_range: str
    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    """The bars of one clip, and the ticks of its time axis."""

    clip: str
    summary: str
    bands: dict[str, list[list[TimelineBar]]]  # Each title maps to lanes. The bars in a lane do not overlap.
    ticks: list[tuple[float, str]]


def build_timelines(
    truth: Sequence[Appearance],
    decisions_by_clip: Mapping[Path, Mapping[ScoredEncounter, Decision]],
    clip_durations: Mapping[Path, float],
    threshold: float,
) -> list[Timeline]:
    """Return a timeline for each clip with a nonzero duration. `clip_durations` is in seconds."""
    appearances_by_clip = defaultdict(list)
    for appearance in truth:
        appearances_by_clip[appearance.clip].append(appearance)
    common_directory = os.path.commonpath([clip.parent for clip in clip_durations] or [Path("/")])
    return [
        _build_timeline(
            str(clip.relative_to(common_directory)),
            appearances_by_clip[clip],
            decisions_by_clip.get(clip, {}),
            duration,
            threshold,
        )
        for clip, duration in clip_durations.items()
        if duration
    ]


def _build_timeline(
    clip_name: str,
    appearances: Sequence[Appearance],
    decisions: Mapping[ScoredEncounter, Decision],
    duration: float,
    threshold: float,
) -> Timeline:
    def create_bar(kind: BarKind, name: str, start: float, end: float) -> TimelineBar:
        start, end = min(start, duration), min(end, duration)
        width = max(100 * (end - start) / duration, _MIN_BAR_WIDTH_PERCENT)
        return TimelineBar(
            kind,
            name,
            f"{format_clip_time(start, 1)} to {format_clip_time(end, 1)}",
            min(100 * start / duration, 100 - width),
            width,
        )

    truth_bars, encounter_bars, encounters = [], [], list(decisions)
    for appearance in appearances:
        is_matched = (
            appearance.enrolled
            and score_appearance(appearance, encounters, threshold, set()).match_threshold <= threshold
        )
        truth_bars.append(
            create_bar(
                "found" if is_matched else "missed" if appearance.enrolled else "stranger",
                appearance.person,
                appearance.start,
                appearance.end,
            )
        )
    for encounter, decision in decisions.items():
        # Only names that passed the threshold are shown. A bystander's top match is never shown.
        if (alert_threshold := score_false_alert_trial(encounter, appearances, False).alert_threshold) <= threshold:
            matched_person = next(
                top_match.person for _, top_match in encounter.history if top_match.fpir == alert_threshold
            )
            encounter_bars.append(create_bar("false alert", matched_person, encounter.start, encounter.end))
        else:
            encounter_bars.append(
                create_bar(
                    decision,
                    encounter.ranking[0].person if decision == "candidate" else "",
                    encounter.start,
                    encounter.end,
                )
            )
    counts = Counter(bar.kind for bar in truth_bars + encounter_bars)
    summary = f"found {counts['found']}, missed {counts['missed']}, false alerts {counts['false alert']}"
    tick_interval = next(
        (interval for interval in _TICK_INTERVALS_SECONDS if duration / interval <= 8),
        3600 * int(duration // 28800 + 1),
    )
    ticks = [
        (100 * timestamp / duration, format_clip_time(timestamp, 0))
        for timestamp in range(0, int(0.95 * duration) + 1, tick_interval)
    ]
    return Timeline(
        clip_name, summary, {"Truth": _assign_lanes(truth_bars), "Seen": _assign_lanes(encounter_bars)}, ticks
    )


def _assign_lanes(bars: list[TimelineBar]) -> list[list[TimelineBar]]:
    """Partition `bars` into the minimum number of lanes such that no bars in a lane overlap."""
    lanes: list[list[TimelineBar]] = []
    for bar in sorted(bars, key=lambda bar: bar.left):
        if free_lane := next((lane for lane in lanes if lane[-1].left + lane[-1].width <= bar.left), None):
            free_lane.append(bar)
        else:
            lanes.append([bar])
    return lanes or [[]]
