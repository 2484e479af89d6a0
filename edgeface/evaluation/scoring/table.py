"""Formatting of metrics as text tables, for the terminal and the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from edgeface.common.display_text import format_clip_time
from edgeface.common.options import DEFAULT_FPIR, MEASUREMENT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import MIN_EVENTS, MIN_TRIALS, Estimate

Cell: TypeAlias = tuple[str, str]  # A cell is a formatted value and its formatted confidence interval.
TableRows: TypeAlias = list[tuple[str, list[Cell]]]

# These keys identify edgeface's own FNIR and FPIR, at the default threshold and at the requested --fpir.
FNIR_KEY, FPIR_KEY = "missed_at_default", "strangers_named_at_default"
REQUESTED_FNIR_KEY, REQUESTED_FPIR_KEY = "missed_as_calibrated", "strangers_named_as_calibrated"
DEFAULT_THRESHOLD_LABEL = f"the default threshold (--fpir {DEFAULT_FPIR:g})"
_HIGH_PRECISION_TRIAL_COUNT = 1000  # With more trials than this, a percentage has two decimal places.


@dataclass(frozen=True)
class Table:
    """A table of formatted metrics, with a label for each row."""

    title: str
    columns: list[str]
    rows: TableRows


def build_error_columns(fpir: float = DEFAULT_FPIR) -> dict[str, str]:
    """Return column headings by rate key, for FNIR and FPIR at the default threshold and, if it differs, at `fpir`."""
    columns = {FNIR_KEY: "Missed", FPIR_KEY: "Strangers named"}
    if fpir not in (DEFAULT_FPIR, MEASUREMENT_FPIR):
        columns |= {REQUESTED_FNIR_KEY: f"Missed at --fpir {fpir:g}", REQUESTED_FPIR_KEY: f"Named at --fpir {fpir:g}"}
    return columns


def build_rate_table(title: str, rows: Mapping[str, Mapping[str, Estimate]], columns: Mapping[str, str]) -> Table:
    """Return a table of rates. `columns` maps rate keys to headings; a rate with no value in any row is omitted."""
    measured_keys = {key for rates in rows.values() for key, estimate in rates.items() if estimate.value is not None}
    visible_columns = {key: heading for key, heading in columns.items() if key in measured_keys}

    def format_row(rates: Mapping[str, Estimate]) -> list[Cell]:
        return [
            format_proportion_cell(rates[key], is_fpir_key(key)) if key in rates else ("", "")
            for key in visible_columns
        ]

    return Table(title, list(visible_columns.values()), [(name, format_row(rates)) for name, rates in rows.items()])


def is_fpir_key(key: str) -> bool:
    """Return whether `key` identifies a false-alert rate."""
    return key.startswith("strangers_named")


def format_proportion_cell(estimate: Estimate, is_rare: bool = False) -> Cell:
    """Format a proportion. The percentage is omitted below MIN_TRIALS trials or, if `is_rare`, MIN_EVENTS events."""
    if estimate.value is None:
        return "too few to measure" if estimate.of else "no data", ""
    format_spec = ".2%" if is_rare or estimate.of > _HIGH_PRECISION_TRIAL_COUNT else ".1%"
    if estimate.of < MIN_TRIALS or (is_rare and estimate.count < MIN_EVENTS):
        return f"{estimate.count} of {estimate.of}", _format_interval(estimate, format_spec)
    return f"{estimate.value:{format_spec}} ({estimate.count}/{estimate.of})", _format_interval(estimate, format_spec)


def format_hourly_cell(estimate: Estimate) -> Cell:
    """Format a rate per hour. Below MIN_EVENTS events, the cell has the count and the footage duration instead."""
    if estimate.value is not None and estimate.count < MIN_EVENTS:
        return f"{estimate.count} in {format_clip_time(3600 * estimate.of, 0)}", _format_interval(estimate, ".1f")
    return format_estimate_cell(estimate, ".1f")


def format_estimate_cell(estimate: Estimate, format_spec: str) -> Cell:
    """Format an `estimate` that is not a proportion."""
    return format_number_cell(estimate.value, format_spec)[0], _format_interval(estimate, format_spec)


def format_number_cell(value: float | None, format_spec: str = ".2f") -> Cell:
    """Format a `value` that has no confidence interval."""
    return ("no data" if value is None else f"{value:{format_spec}}"), ""


def _format_interval(estimate: Estimate, format_spec: str) -> str:
    return "" if estimate.low is None else f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}"
