"""Matplotlib plots for reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from edgeface.common.arrays import Array
from edgeface.common.options import DEFAULT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import Estimate
from edgeface.evaluation.scoring.metrics import CurvePoint
from edgeface.evaluation.scoring.table import FPIR_KEY, is_fpir_key

_COLORS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_WIDTH_INCHES, _HEIGHT_INCHES = 5.4, 3.6
_MAX_ROW_LABEL_LENGTH = 28
_DEFAULT_THRESHOLD_LINE_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def create_plot(height_inches: float = _HEIGHT_INCHES) -> tuple[Figure, Axes]:
    """Create an empty figure and its axes in the report style."""
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    axes = figure.subplots()
    _apply_style(axes)
    axes.set_prop_cycle(color=_COLORS)
    return figure, axes


def stack_estimates(estimates: Sequence[Estimate]) -> Array:
    """Return a (3, n) array of values, lower bounds and upper bounds. None becomes NaN, which is not drawn."""
    return np.array([[estimate.value, estimate.low, estimate.high] for estimate in estimates], float).T


def escape_label(text: str) -> str:
    """Escape user-supplied `text` for use as a plot label.

    Matplotlib parses dollar signs as mathtext, hides labels that start with an underscore, and needs valid Unicode.
    """
    return " " + text.encode(errors="replace").decode().replace("$", r"\$")


def plot_rate_curves(
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    x_label: str,
    y_label: str,
    x_is_rank: bool,
    default_hit_rate: float | None = None,
) -> Figure:
    """Plot rates against rank if `x_is_rank`, and otherwise against another rate on a logarithmic axis.

    `default_hit_rate` is 1 - FNIR at edgeface's default threshold, and is drawn as a horizontal line.
    """
    figure, axes = create_plot(_HEIGHT_INCHES + 0.1 * len(curves))
    for name, (x_values, rates) in curves.items():
        axes.plot(x_values, rates, drawstyle="default" if x_is_rank else "steps-post", label=escape_label(name))
    if default_hit_rate is not None:
        axes.axhline(
            default_hit_rate, label=escape_label("found at the default threshold"), **_DEFAULT_THRESHOLD_LINE_STYLE
        )
    if x_is_rank:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.margins(x=0)
    else:
        axes.set_xscale("symlog", linthresh=0.001, linscale=0.4)
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    y_min = min(max(axes.get_ylim()[0], 0), 0.95)
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(y_min, 1 + 0.02 * (1 - y_min)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, len(curves) + (default_hit_rate is not None))
    return figure


def plot_rate_intervals(row_labels: Sequence[str], series: Mapping[str, Sequence[Estimate]], x_label: str) -> Figure:
    """Draw a dot plot that shows the rate and confidence interval of each of `series` in each row."""
    figure, axes = _create_row_plot(row_labels, 0.2 + 0.05 * len(series))
    for series_index, (name, estimates) in enumerate(series.items()):
        value, low, high = stack_estimates(estimates)
        y_positions = np.arange(len(row_labels)) + 0.7 * ((series_index + 0.5) / len(series) - 0.5)
        axes.errorbar(
            value, y_positions, xerr=np.abs([value - low, high - value]), fmt="o", ms=4, label=escape_label(name)
        )
    axes.set(xlabel=x_label, xlim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, len(series))
    return figure


def plot_threshold_curves(points: Sequence[CurvePoint]) -> Figure:
    """Plot FNIR and FPIR against `--fpir`, and mark the default threshold."""
    (figure, axes), thresholds = create_plot(), [point.threshold for point in points]
    error_rates = {"missed": [point.fnir for point in points], "strangers named": [point.fpir for point in points]}
    for name, estimates in error_rates.items():
        value, low, high = stack_estimates(estimates)
        axes.plot(thresholds, value, "o-", markersize=4, clip_on=False, label=escape_label(name))
        axes.fill_between(thresholds, low, high, alpha=0.12)
    axes.axvline(DEFAULT_FPIR, label=escape_label("the default threshold"), **_DEFAULT_THRESHOLD_LINE_STYLE)
    axes.set(xscale="log", xlabel="--fpir", ylim=(0, min(axes.get_ylim()[1], 1)))
    axes.set_xticks(thresholds, [f"{threshold:g}" for threshold in thresholds])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, len(error_rates) + 1)
    return figure


def plot_group_rates(rates: Mapping[str, Mapping[str, Estimate]], columns: Mapping[str, str]) -> Figure:
    """Draw a dot plot with a row per demographic group, and a separately scaled panel for each of `columns`."""
    figure = Figure((_WIDTH_INCHES, 1.3 + 0.28 * len(rates)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, color, (key, heading) in zip(panels, _COLORS, columns.items(), strict=False):
        value, low, high = stack_estimates([group_rates[key] for group_rates in rates.values()])
        axes.errorbar(value, range(len(rates)), xerr=np.abs([value - low, high - value]), fmt="o", ms=4, color=color)
        if key == FPIR_KEY:
            axes.axvline(DEFAULT_FPIR, label=escape_label("the promised rate"), **_DEFAULT_THRESHOLD_LINE_STYLE)
            add_legend(figure, 1)
        x_max = min(axes.get_xlim()[1], 1) if is_fpir_key(key) else 1
        axes.set(xlabel=heading, xlim=(-0.04 * x_max, 1.04 * x_max))
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
        _apply_style(axes)
    _set_row_labels(panels[0], list(rates))
    return figure


def plot_ridgelines(
    row_labels: Sequence[str], bin_edges: Sequence[float], series: Mapping[str, list[list[int]]], x_label: str
) -> Figure:
    """Draw a ridgeline plot that shows the histogram of each of `series` in each row."""
    figure, axes = _create_row_plot(row_labels, 0.3)
    for color, (name, histograms) in zip(_COLORS, series.items(), strict=False):
        for row_index, counts in enumerate(histograms):
            baseline, heights = row_index + 0.4, 0.85 * np.array(counts) / max(*counts, 1)
            legend_label = None if row_index else escape_label(name)
            axes.stairs(
                baseline - heights, bin_edges, baseline=baseline, fill=True, alpha=0.6, color=color, label=legend_label
            )
    if bin_edges[0] < 0 < bin_edges[-1]:
        axes.axvline(0, color="black", linewidth=0.6)
    axes.set_xlabel(x_label)
    axes.grid(False, axis="y")
    add_legend(figure, len(series))
    return figure


def plot_heatmaps(
    heatmaps: Mapping[str, Array],
    value_range: tuple[float, float],
    colorbar_label: str,
    max_offset: float | None = None,
) -> Figure:
    """Draw `heatmaps` side by side on one colour scale.

    With `max_offset`, each is a filled contour plot whose axes run from -`max_offset` to `max_offset` pixels.
    """
    column_count = min(len(heatmaps), 3)
    row_count = -(-len(heatmaps) // column_count)
    figure = Figure((_WIDTH_INCHES, 0.9 + 1.9 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False).ravel()
    for axes, (name, values) in zip(panels, heatmaps.items(), strict=False):
        axes.set_title(escape_label(name), fontsize="medium")
        mappable: ScalarMappable
        if max_offset:
            offsets = np.linspace(-max_offset, max_offset, len(values))
            levels = MaxNLocator(30).tick_values(*value_range)
            mappable = axes.contourf(offsets, offsets, values, levels, cmap="viridis")
            axes.set(
                aspect=1,
                ylim=(max_offset, -max_offset),
                xticks=[-max_offset, 0, max_offset],
                yticks=[-max_offset, 0, max_offset],
            )
        else:
            mappable = axes.imshow(values, cmap="Oranges", vmin=value_range[0], vmax=value_range[1])
            axes.set(xticks=[], yticks=[])
    for axes in panels[len(heatmaps) :]:
        axes.remove()
    figure.colorbar(
        mappable, ax=panels[: len(heatmaps)], label=colorbar_label, location="bottom", aspect=40, ticks=MaxNLocator(6)
    )
    return figure


def _create_row_plot(row_labels: Sequence[str], row_height_inches: float) -> tuple[Figure, Axes]:
    figure, axes = create_plot(1.3 + row_height_inches * len(row_labels))
    _set_row_labels(axes, row_labels)
    return figure, axes


def _set_row_labels(axes: Axes, row_labels: Sequence[str]) -> None:
    """Label the y axis. Long labels are truncated to leave room for the plot; the adjacent table has them in full."""
    short_labels = [
        label if len(label) <= _MAX_ROW_LABEL_LENGTH else f"{label[: _MAX_ROW_LABEL_LENGTH - 1]}…"
        for label in row_labels
    ]
    axes.set_yticks(range(len(row_labels)), [escape_label(label) for label in short_labels])
    axes.set_ylim(len(row_labels) - 0.5, -0.6)


def _apply_style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def add_legend(figure: Figure, entry_count: int) -> None:
    """Add a legend below the plot, where it covers no data."""
    if entry_count:
        figure.legend(loc="outside lower center", ncols=min(entry_count, 3), frameon=False, fontsize="small")
