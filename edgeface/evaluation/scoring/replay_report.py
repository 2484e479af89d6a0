"""The HTML and JSON report of a replay that is scored against ground truth."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from edgeface.evaluation.scoring import summary
from edgeface.evaluation.scoring.metrics import MetricSet, ReplayMetrics
from edgeface.evaluation.scoring.plots import (
    add_legend,
    create_plot,
    escape_label,
    plot_rate_intervals,
    plot_threshold_curves,
    stack_estimates,
)
from edgeface.evaluation.scoring.report_page import ReportPage, ReportSection, build_group_sections, write_report_files
from edgeface.evaluation.scoring.table import build_error_columns
from edgeface.evaluation.scoring.timeline import Timeline

_MetricColumns = list[tuple[str, MetricSet]]
_DEFINITIONS_TEXT = (
    "An encounter is one person's time in view. Someone enrolled is missed unless an encounter at that time ranks them "
    "first and passes the threshold, so a person who was never detected is a miss. A stranger is named, which is a "
    "false alert, when an encounter names someone who was not there, even if the alert was later withdrawn."
)
_GROUPS_TEXT = (
    "The truth file has no positions, so a stranger's encounter counts for a group only if every stranger listed at "
    "that time is in it."
)


def write_replay_report(
    metrics: ReplayMetrics, timelines: Sequence[Timeline], problems: Sequence[str], output_directory: Path
) -> None:
    """Write report.html and metrics.json to `output_directory`."""
    columns = summary.list_metric_columns(metrics)
    rank_rates = {name: [metric_set.rank_1, metric_set.rank_5, metric_set.rank_10] for name, metric_set in columns}
    plots = {
        "Errors as --fpir moves": plot_threshold_curves(metrics.overall.by_threshold),
        "Misses against false alerts": _plot_error_tradeoff(columns),
        "Enrolled people within each rank, at any score": plot_rate_intervals(
            ["Rank 1", "Rank 5", "Rank 10"], rank_rates, ""
        ),
        f"Median seconds to the first alert, at --fpir {metrics.threshold:g}": _plot_alert_latency(columns),
    }
    sections = [
        ReportSection(tables=[summary.build_main_table(metrics)], plots=plots),
        ReportSection(text=_DEFINITIONS_TEXT),
        *build_group_sections(summary.get_group_rates(metrics), build_error_columns(metrics.threshold), _GROUPS_TEXT),
        ReportSection(f"Clips, at --fpir {metrics.threshold:g}", timelines=timelines),
    ]
    setup = f"The pack is {metrics.pack}, with {metrics.people:,} people enrolled."
    problem_impact = "Enrolled people in the parts that were not read count as missed."
    page = ReportPage("Replay report", summary.summarize_replay(metrics), setup, sections, problems, problem_impact)
    write_report_files(page, {**asdict(metrics), "problems": problems}, output_directory)


def _plot_error_tradeoff(columns: _MetricColumns) -> Figure:
    """Plot FNIR against FPIR (a DET curve) for each of `columns`, and mark the default threshold."""
    figure, axes = create_plot()
    for name, metric_set in columns:
        fpir = stack_estimates([point.fpir for point in metric_set.curve])[0]
        fnir, low, high = stack_estimates([point.fnir for point in metric_set.curve])
        (line,) = axes.step(fpir, fnir, ".-", where="post", markersize=3, label=escape_label(name))
        axes.fill_between(fpir, low, high, step="post", alpha=0.12)
        default_point = stack_estimates([metric_set.at_default.fpir, metric_set.at_default.fnir])[0]
        axes.plot(*default_point, "D", color=line.get_color(), clip_on=False)
    axes.plot([], [], "D", color="black", label=escape_label("the default threshold"))
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set(xlabel="Strangers named (FPIR)", ylabel="Missed (FNIR)", xlim=(0, 1), ylim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, len(columns) + 1)
    return figure


def _plot_alert_latency(columns: _MetricColumns) -> Figure:
    """Plot the median seconds to the first alert, with its confidence interval, for each of `columns`."""
    figure, axes = create_plot()
    for index, (value, low, high) in enumerate(
        stack_estimates([metric_set.seconds_to_first_alert for _, metric_set in columns]).T
    ):
        axes.errorbar([index], [value], np.abs([[value - low], [high - value]]), fmt="o", capsize=4, clip_on=False)
    axes.set_xticks(range(len(columns)), [escape_label(name) for name, _ in columns])
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(0, None))
    return figure
