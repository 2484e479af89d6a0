"""Tests of a replay's error rates, and of their presentation in the report."""

import json
import math
import re
from pathlib import Path

import pytest
from conftest import run_cli
from support.database import dump_without_audit_log

import edgeface
from edgeface import Candidate, EdgefaceError
from edgeface.evaluation.scoring.confidence_intervals import estimate_hourly_rate, estimate_median, estimate_proportion
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups
from edgeface.evaluation.scoring.ground_truth import Appearance
from edgeface.evaluation.scoring.metrics import CurvePoint, ScoredEncounter, compute_replay_metrics
from edgeface.evaluation.scoring.summary import summarize_replay
from edgeface.evaluation.scoring.summary_text import describe_error_rates
from edgeface.evaluation.scoring.table import format_hourly_cell, format_proportion_cell

DAY_CLIP, NIGHT_CLIP = Path("day"), Path("night")


def make_encounter(start, end, names, fpir, early_matches=()):
    """Return an encounter that ranks `names`, the first at `fpir`. Each of `early_matches` is (time, name, FPIR)."""
    ranking = [Candidate(rank, name, 0.5, fpir if rank == 1 else 1) for rank, name in enumerate(names, 1)]
    history = [(time, Candidate(1, name, 0.5, early_fpir)) for time, name, early_fpir in early_matches]
    return ScoredEncounter(start, end, ranking, history + [(end, top_match) for top_match in ranking[:1]])


@pytest.fixture(scope="module")
def example_metrics():
    """The metrics of two clips, with few enough encounters to verify by inspection."""
    truth = [
        Appearance(DAY_CLIP, "a", True, 10, 20, "day"),
        Appearance(DAY_CLIP, "b", True, 30, 40, "day"),
        Appearance(DAY_CLIP, "x", False, 50, 60, "day"),
        Appearance(NIGHT_CLIP, "c", True, 0, 10, "night"),
        Appearance(NIGHT_CLIP, "d", True, 20, 30, "night"),  # This person is never detected.
        Appearance(Path("not replayed"), "e", True),
    ]
    encounters = {
        DAY_CLIP: [
            make_encounter(10, 20, "ab", 1e-5, [(11, "a", 0.5), (12, "a", 1e-4)]),  # The first alert is after 2 s.
            make_encounter(30, 40, "ba", 0.01),  # The mate has rank 1, but does not pass the threshold.
            make_encounter(50, 60, "ab", 0.3, [(51, "b", 5e-4)]),  # A withdrawn alert still counts as a false alert.
            make_encounter(70, 80, "", 1),  # This is an unlisted bystander with no usable face sample.
        ],
        NIGHT_CLIP: [make_encounter(0, 10, "abc", 0.02)],
    }
    return compute_replay_metrics(truth, encounters, {DAY_CLIP: 1800, NIGHT_CLIP: 5400}, 0.001, "sface", 5)


def get_counts(estimate):
    """Return the numerator and denominator of a rate estimate."""
    return estimate.count, estimate.of


def test_overall_metrics_match_precomputed_example(example_metrics):
    overall = example_metrics.overall
    assert [get_counts(estimate) for estimate in (overall.rank_1, overall.rank_5, overall.fnir)] == [
        (2, 4),
        (3, 4),
        (3, 4),
    ]
    assert get_counts(overall.fpir) == (1, 3)
    assert overall.false_alerts_per_hour.value == pytest.approx(0.5)
    assert overall.seconds_to_first_alert.value == 2
    assert [(point.fpir.count, point.fnir.count) for point in overall.curve] == [(0, 3), (1, 2), (2, 2), (2, 2)]


def test_appearances_encounters_and_duration_are_partitioned_by_condition(example_metrics):
    day, night = example_metrics.conditions.values()
    assert [get_counts(estimate) for estimate in (day.fnir, day.fpir, night.fnir, night.fpir)] == [
        (1, 2),
        (1, 2),
        (2, 2),
        (0, 1),
    ]
    assert day.false_alerts_per_hour.value == pytest.approx(2)
    assert night.seconds_to_first_alert.value is None


def test_default_threshold_is_reported_alongside_custom_threshold():
    truth = [Appearance(DAY_CLIP, "a", True, 0, 9)]
    encounters = {DAY_CLIP: [make_encounter(0, 9, "a", 0.005), make_encounter(20, 29, "a", 0.005)]}
    metrics = compute_replay_metrics(truth, encounters, {DAY_CLIP: 30}, 0.01, "sface", 5)
    default_point = metrics.overall.at_default
    assert [
        estimate.count
        for estimate in (default_point.fnir, default_point.fpir, metrics.overall.fnir, metrics.overall.fpir)
    ] == [1, 0, 0, 1]
    default_summary, _, custom_summary = summarize_replay(metrics)
    assert "(--fpir 0.001), edgeface missed 1 of 1 " in default_summary
    assert "--fpir 0.01 of this run, it missed none of 1 and named someone in 1 of 1" in custom_summary


def test_encounter_counts_for_group_only_if_all_possible_identities_are_members(tmp_path):
    (tmp_path / "groups.csv").write_text("person,group\na,old\nx,old\ny,young\nz,young\n")
    rows = ("a", 0), ("y", 0), ("x", 20), ("z", 20), ("x", 40)
    truth = [Appearance(DAY_CLIP, name, name == "a", start, start + 9) for name, start in rows]
    encounters = [
        make_encounter(0, 9, "a", 1e-5),
        *(make_encounter(start, start + 9, "b", 1e-5) for start in (0, 20, 60)),
    ]
    encounters.append(make_encounter(40, 49, "b", 1))
    metrics = compute_replay_metrics(
        truth, {DAY_CLIP: encounters}, {DAY_CLIP: 70}, 0.001, "sface", 5, DemographicGroups(tmp_path / "groups.csv")
    )
    assert get_counts(metrics.overall.fpir) == (3, 4)
    counts_by_group = {name: (get_counts(rates.fnir), get_counts(rates.fpir)) for name, rates in metrics.groups.items()}
    assert counts_by_group == {"old": ((0, 1), (0, 1)), "young": ((0, 0), (1, 1))}


@pytest.mark.parametrize(
    ("false_alert_count", "search_count", "expected_text"),
    [
        (0, 0, "No stranger was searched for"),
        (0, 24, "too small to tell"),
        (1, 24, "too small to tell"),
        (0, 3600, "too small to tell"),
        (0, 3700, "large enough to show"),
        (4, 5000, "That fits the promised"),
        (2, 24, "That is more than the promised"),
    ],
)
def test_summary_states_whether_sample_size_is_sufficient(false_alert_count, search_count, expected_text):
    fnir_summary, fpir_summary = describe_error_rates(
        CurvePoint(0.001, estimate_proportion(false_alert_count, search_count), estimate_proportion(70, 260)),
        "pictures",
    )
    assert expected_text in fpir_summary
    assert "missed 70 of 260 (27%) pictures. The true share is likely to be between 22% and 33%." in fnir_summary


def test_rates_from_few_trials_or_alerts_are_formatted_as_counts():
    cells = (
        format_proportion_cell(estimate_proportion(1, 2)),
        format_proportion_cell(estimate_proportion(0, 500), is_rare=True),
        format_proportion_cell(estimate_proportion(5, 500)),
        format_hourly_cell(estimate_hourly_rate(0, 0.1)),
    )
    assert [value for value, _ in cells] == ["1 of 2", "0 of 500", "1.0% (5/500)", "0 in 6:00"]


def test_confidence_intervals_match_closed_forms():
    assert estimate_proportion(0, 163).high == pytest.approx(1 - 0.025 ** (1 / 163))
    assert (estimate_hourly_rate(0, 2).low, estimate_hourly_rate(0, 2).high) == pytest.approx((0, -math.log(0.025) / 2))
    assert (
        estimate_median([1, 2, 3, 4, 5, 9]).low,
        estimate_median([1, 2, 3, 4, 5, 9]).high,
        estimate_median([1, 2]).low,
    ) == (1, 9, None)
    assert estimate_proportion(0, 0).value is None


def test_groups_option_requires_truth_option(tmp_path):
    with pytest.raises(EdgefaceError, match="--groups needs --truth"):
        edgeface.replay([], tmp_path / "g.db", groups=tmp_path / "groups.csv")


def test_report_is_self_contained_and_escapes_markup(gallery, clips, tmp_path):
    rows = [f"{clips}/both.mp4,hopper,<script>$x^$", f"{clips}/stranger.mp4,hopper,_[red]"]
    (tmp_path / "truth.csv").write_text("\n".join(["clip,person,condition", *rows]))
    initial_dump = dump_without_audit_log(gallery)
    (tmp_path / "groups.csv").write_text("person,group\nhopper,<script>[bold]\n")
    options = "--truth", tmp_path / "truth.csv", "--groups", tmp_path / "groups.csv", "--report", tmp_path / "out"
    result = run_cli("replay", clips, "--gallery", gallery, *options)
    assert result.returncode == 0, result.stderr
    assert "At its default threshold (--fpir 0.001), edgeface missed 1 of 2 appearances" in result.stdout
    assert "<script>[bold]" in result.stdout
    assert "_[red]" in result.stdout
    metrics, page = json.loads((tmp_path / "out/metrics.json").read_text()), (tmp_path / "out/report.html").read_text()
    assert (metrics["overall"]["fnir"]["value"], metrics["conditions"]["_[red]"]["fnir"]["value"]) == (0.5, 1)
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 5
    assert dump_without_audit_log(gallery) == initial_dump
