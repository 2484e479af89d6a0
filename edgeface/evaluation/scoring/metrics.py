"""Error rates of a replay against ground truth, as defined in docs/measuring.md."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from edgeface.common.options import DEFAULT_FPIR, MAX_FPIR
from edgeface.evaluation.scoring.confidence_intervals import (
    Estimate,
    estimate_hourly_rate,
    estimate_median,
    estimate_proportion,
)
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups
from edgeface.evaluation.scoring.ground_truth import Appearance
from edgeface.recognition.events import Candidate

UNLABELED_CONDITION = "unlabelled"
REPORT_THRESHOLDS = (0.0001, 0.0003, DEFAULT_FPIR, 0.003, 0.01, MAX_FPIR)  # Reports plot FNIR and FPIR at these.
_MAX_CURVE_POINTS = 200


@dataclass(frozen=True, eq=False)
class ScoredEncounter:
    """An encounter from a replay, with the scores that its events omit."""

    start: float
    end: float
    ranking: Sequence[Candidate]  # This is the final ranking, with no threshold applied.
    history: Sequence[tuple[float, Candidate]]  # Each item is the timestamp and top match of one decision.


@dataclass(frozen=True)
class CurvePoint:
    """FPIR and FNIR at one threshold, which is expressed as a value of `--fpir`."""

    threshold: float
    fpir: Estimate
    fnir: Estimate


@dataclass(frozen=True)
class MetricSet:
    """All metrics of a whole replay, a condition or a demographic group. The field names are keys of metrics.json."""

    rank_1: Estimate
    rank_5: Estimate
    rank_10: Estimate
    fnir: Estimate
    fpir: Estimate
    false_alerts_per_hour: Estimate
    seconds_to_first_alert: Estimate
    curve: list[CurvePoint]
    at_default: CurvePoint  # This point is at DEFAULT_FPIR, regardless of the replay's threshold.
    by_threshold: list[CurvePoint]  # There is one point for each of REPORT_THRESHOLDS.


@dataclass(frozen=True)
class ReplayMetrics:
    """The result of a replay with `--truth`, in the structure of metrics.json."""

    pack: str
    people: int
    threshold: float
    overall: MetricSet
    conditions: dict[str, MetricSet]
    groups: dict[str, MetricSet]


@dataclass(frozen=True)
class _MatedSearch:
    """The search result for one appearance of an enrolled person."""

    person: str
    condition: str
    rank: float
    match_threshold: float  # The person is matched at this threshold and above.
    latency_seconds: float | None


@dataclass(frozen=True)
class _FalseAlertTrial:
    """An encounter, treated as one opportunity for a false alert."""

    condition: str
    alert_threshold: float  # At this threshold and above, the encounter names someone who is absent.
    is_assigned: bool  # An encounter is assigned to an appearance whose person it ranks first.
    possible_people: set[str]  # These are the strangers listed at that time or, if there are none, everyone listed.


def compute_replay_metrics(
    truth: Sequence[Appearance],
    encounters: Mapping[Path, Sequence[ScoredEncounter]],
    clip_durations: Mapping[Path, float],
    threshold: float,
    pack_name: str,
    person_count: int,
    demographic_groups: DemographicGroups | None = None,
) -> ReplayMetrics:
    """Score a replay's `encounters` against `truth`.

    `clip_durations` has the duration in seconds of every replayed clip. Appearances in other clips are ignored.
    """
    appearances_by_clip = defaultdict(list)
    for appearance in truth:
        appearances_by_clip[appearance.clip].append(appearance)
    searches, trials = list[_MatedSearch](), list[_FalseAlertTrial]()
    hours_by_condition: dict[str, float] = defaultdict(float)
    for clip, duration in clip_durations.items():
        appearances, clip_encounters = appearances_by_clip[clip], encounters.get(clip, [])
        assigned_encounters: set[ScoredEncounter] = set()
        searches += [
            score_appearance(appearance, clip_encounters, threshold, assigned_encounters)
            for appearance in appearances
            if appearance.enrolled
        ]
        trials += [
            score_false_alert_trial(encounter, appearances, encounter in assigned_encounters)
            for encounter in clip_encounters
        ]
        timestamps = np.linspace(0, duration, 401)[1::2]
        for timestamp in timestamps:
            hours_by_condition[_find_nearest_condition(appearances, timestamp)] += duration / len(timestamps) / 3600

    def compute_condition_metrics(condition: str) -> MetricSet:
        condition_searches = [search for search in searches if search.condition == condition]
        return _compute_metric_set(
            condition_searches,
            [trial for trial in trials if trial.condition == condition],
            hours_by_condition[condition],
            threshold,
        )

    has_conditions = any(appearance.condition for appearance in truth)
    conditions = sorted({*hours_by_condition, *(search.condition for search in searches)}) if has_conditions else []
    overall_metrics = _compute_metric_set(searches, trials, sum(clip_durations.values()) / 3600, threshold)
    group_metrics = (
        _compute_group_metrics(searches, trials, demographic_groups, threshold) if demographic_groups else {}
    )
    return ReplayMetrics(
        pack_name,
        person_count,
        threshold,
        overall_metrics,
        {name: compute_condition_metrics(name) for name in conditions},
        group_metrics,
    )


def _compute_group_metrics(
    searches: list[_MatedSearch],
    trials: list[_FalseAlertTrial],
    demographic_groups: DemographicGroups,
    threshold: float,
) -> dict[str, MetricSet]:
    """Return the metrics of each demographic group.

    Truth rows have no face positions, so a trial counts for a group only if all its `possible_people` are members.
    """
    people = sorted({search.person for search in searches}.union(*(trial.possible_people for trial in trials)))
    group_metrics = {}
    for name, mask in demographic_groups.compute_member_masks(people).items():
        members = set(compress(people, mask))
        group_trials = [trial for trial in trials if trial.possible_people and trial.possible_people <= members]
        group_metrics[name] = _compute_metric_set(
            [search for search in searches if search.person in members], group_trials, 0, threshold
        )
    return group_metrics


def has_time_overlap(encounter: ScoredEncounter, appearance: Appearance) -> bool:
    """Return whether the closed time intervals of `encounter` and `appearance` intersect."""
    return encounter.start <= appearance.end and appearance.start <= encounter.end


def _find_nearest_condition(appearances: Sequence[Appearance], timestamp: float) -> str:
    """Return the condition of the appearance that is nearest to `timestamp`."""
    nearest_appearance = min(
        appearances,
        key=lambda appearance: max(appearance.start - timestamp, timestamp - appearance.end, 0),
        default=None,
    )
    return (nearest_appearance and nearest_appearance.condition) or UNLABELED_CONDITION


def score_appearance(
    appearance: Appearance,
    encounters: Sequence[ScoredEncounter],
    threshold: float,
    assigned_encounters: set[ScoredEncounter],
) -> _MatedSearch:
    """Return the search result for an enrolled person's `appearance`.

    The best unassigned encounter that ranks the person first is added to `assigned_encounters`.
    """
    matches = [
        (encounter, candidate)
        for encounter in encounters
        if has_time_overlap(encounter, appearance)
        for candidate in encounter.ranking
        if candidate.person == appearance.person
    ]
    rank_1_matches = sorted(
        ((encounter, candidate) for encounter, candidate in matches if candidate.rank == 1),
        key=lambda pair: pair[1].fpir,
    )
    assigned_encounters.update(
        [encounter for encounter, _ in rank_1_matches if encounter not in assigned_encounters][:1]
    )
    alert_latencies = [
        max(timestamp - appearance.start, 0)
        for encounter, candidate in rank_1_matches
        for timestamp, top_match in encounter.history
        if top_match.person == appearance.person and max(top_match.fpir, candidate.fpir) <= threshold
    ]
    rank = min((candidate.rank for _, candidate in matches), default=math.inf)
    match_threshold = rank_1_matches[0][1].fpir if rank_1_matches else math.inf
    return _MatedSearch(
        appearance.person,
        appearance.condition or UNLABELED_CONDITION,
        rank,
        match_threshold,
        min(alert_latencies, default=None),
    )


def score_false_alert_trial(
    encounter: ScoredEncounter, appearances: Sequence[Appearance], is_assigned: bool
) -> _FalseAlertTrial:
    """Return the trial for `encounter`, with the lowest threshold at which it names someone who is absent."""
    present_people = {appearance.person for appearance in appearances if has_time_overlap(encounter, appearance)}
    false_match_fpirs = [top_match.fpir for _, top_match in encounter.history if top_match.person not in present_people]
    strangers = present_people - {appearance.person for appearance in appearances if appearance.enrolled}
    condition = _find_nearest_condition(appearances, (encounter.start + encounter.end) / 2)
    return _FalseAlertTrial(
        condition, min(false_match_fpirs, default=math.inf), is_assigned, strangers or present_people
    )


def _compute_metric_set(
    searches: list[_MatedSearch], trials: list[_FalseAlertTrial], hours: float, threshold: float
) -> MetricSet:
    match_thresholds = np.array([search.match_threshold for search in searches])
    alert_thresholds = np.array([trial.alert_threshold for trial in trials])
    is_unassigned = np.array([not trial.is_assigned for trial in trials], bool)

    def compute_curve_point(point_threshold: float) -> CurvePoint:
        is_false_alert = alert_thresholds <= point_threshold
        # An assigned encounter also counts as a trial if one of its decisions named someone else.
        fpir = estimate_proportion(int(is_false_alert.sum()), int((is_unassigned | is_false_alert).sum()))
        return CurvePoint(
            point_threshold, fpir, estimate_proportion(int((match_thresholds > point_threshold).sum()), len(searches))
        )

    def compute_rank_rate(max_rank: int) -> Estimate:
        return estimate_proportion(sum(search.rank <= max_rank for search in searches), len(searches))

    # The curve is sampled just below each threshold that adds a false alert. At threshold 1, everyone is named.
    breakpoints = np.unique([*alert_thresholds[alert_thresholds < 1], 1.0])
    breakpoints = breakpoints[np.unique(np.geomspace(1, len(breakpoints), _MAX_CURVE_POINTS).round().astype(int)) - 1]
    operating_point = compute_curve_point(threshold)
    return MetricSet(
        rank_1=compute_rank_rate(1),
        rank_5=compute_rank_rate(5),
        rank_10=compute_rank_rate(10),
        fnir=operating_point.fnir,
        fpir=operating_point.fpir,
        false_alerts_per_hour=estimate_hourly_rate(operating_point.fpir.count, hours),
        seconds_to_first_alert=estimate_median(
            [search.latency_seconds for search in searches if search.latency_seconds is not None]
        ),
        curve=[compute_curve_point(float(step_threshold) * 0.9999) for step_threshold in breakpoints]
        + [compute_curve_point(1.0)],
        at_default=compute_curve_point(DEFAULT_FPIR),
        by_threshold=[compute_curve_point(report_threshold) for report_threshold in REPORT_THRESHOLDS],
    )
