"""A replay's error rates as paragraphs and tables, for both the terminal and the HTML report."""

from collections.abc import Sequence

from edgeface.common.options import DEFAULT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import Estimate
from edgeface.evaluation.scoring.metrics import CurvePoint, MetricSet, ReplayMetrics
from edgeface.evaluation.scoring.summary_text import describe_error_rates, describe_problems, describe_worst_conditions
from edgeface.evaluation.scoring.table import (
    DEFAULT_THRESHOLD_LABEL,
    FNIR_KEY,
    FPIR_KEY,
    REQUESTED_FNIR_KEY,
    REQUESTED_FPIR_KEY,
    Table,
    build_error_columns,
    build_rate_table,
    format_estimate_cell,
    format_hourly_cell,
    format_proportion_cell,
)


def summarize_replay(metrics: ReplayMetrics, problems: Sequence[str] = ()) -> list[str]:
    """Return the summary paragraphs of a replay report. The last one lists any `problems`."""
    overall = metrics.overall
    requested_point = CurvePoint(metrics.threshold, overall.fpir, overall.fnir)
    return [
        *describe_error_rates(overall.at_default, "appearances of enrolled people", requested_point),
        *describe_worst_conditions({name: metric_set.at_default for name, metric_set in metrics.conditions.items()}),
        *describe_problems(problems),
    ]


def list_metric_columns(metrics: ReplayMetrics) -> list[tuple[str, MetricSet]]:
    """Return (heading, metric set) pairs for the whole replay and then for each condition."""
    return [("all", metrics.overall), *metrics.conditions.items()]


def build_main_table(metrics: ReplayMetrics) -> Table:
    """Return a table with a row per metric, and columns for the whole replay and for each condition."""
    headings, metric_sets = zip(*list_metric_columns(metrics), strict=True)
    rows = [
        ("Missed (FNIR)", [format_proportion_cell(metric_set.at_default.fnir) for metric_set in metric_sets]),
        (
            "Strangers named (FPIR)",
            [format_proportion_cell(metric_set.at_default.fpir, is_rare=True) for metric_set in metric_sets],
        ),
    ]
    suffix = "" if metrics.threshold == DEFAULT_FPIR else f" at --fpir {metrics.threshold:g}"
    if suffix:
        rows.append((f"Missed{suffix}", [format_proportion_cell(metric_set.fnir) for metric_set in metric_sets]))
        rows.append(
            (
                f"Strangers named{suffix}",
                [format_proportion_cell(metric_set.fpir, is_rare=True) for metric_set in metric_sets],
            )
        )
    rows.append(
        (
            f"False alerts per hour{suffix}",
            [format_hourly_cell(metric_set.false_alerts_per_hour) for metric_set in metric_sets],
        )
    )
    latency_cells = [format_estimate_cell(metric_set.seconds_to_first_alert, ".2f") for metric_set in metric_sets]
    rows.append((f"Median seconds to first alert{suffix}", latency_cells))
    for rank in (1, 5, 10):
        rows.append(
            (
                f"Rank {rank}, at any score",
                [format_proportion_cell(getattr(metric_set, f"rank_{rank}")) for metric_set in metric_sets],
            )
        )
    return Table(f"At {DEFAULT_THRESHOLD_LABEL}" + ", unless a row says otherwise" * bool(suffix), list(headings), rows)


def get_group_rates(metrics: ReplayMetrics) -> dict[str, dict[str, Estimate]]:
    """Return each demographic group's error rates, under the keys that `build_error_columns` uses."""
    return {
        name: {
            FNIR_KEY: metric_set.at_default.fnir,
            FPIR_KEY: metric_set.at_default.fpir,
            REQUESTED_FNIR_KEY: metric_set.fnir,
            REQUESTED_FPIR_KEY: metric_set.fpir,
        }
        for name, metric_set in metrics.groups.items()
    }


def build_replay_tables(metrics: ReplayMetrics) -> list[Table]:
    """Return the main table, followed by the demographic group table if `metrics` has groups."""
    group_table = build_rate_table(
        f"By group, at {DEFAULT_THRESHOLD_LABEL}", get_group_rates(metrics), build_error_columns(metrics.threshold)
    )
    return [build_main_table(metrics), *([group_table] if metrics.groups else [])]
