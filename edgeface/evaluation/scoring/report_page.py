"""Report output: metrics.json and a self-contained HTML page."""

import base64
import io
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from edgeface import __version__
from edgeface.evaluation.scoring.confidence_intervals import Estimate
from edgeface.evaluation.scoring.plots import plot_group_rates
from edgeface.evaluation.scoring.table import DEFAULT_THRESHOLD_LABEL, FNIR_KEY, Table, build_rate_table
from edgeface.evaluation.scoring.timeline import Timeline


@dataclass(frozen=True)
class ReportSection:
    """A section of a report page. Any field may be empty."""

    heading: str = ""
    text: str = ""
    tables: Sequence[Table] = ()
    plots: Mapping[str, Figure] = field(default_factory=dict)  # The keys are captions.
    items: Sequence[str] = ()
    collapsed_label: str = ""  # If set, the section is initially collapsed and shows only this label.
    timelines: Sequence[Timeline] = ()


@dataclass(frozen=True)
class ReportPage:
    """The content of a report page."""

    title: str
    summary_paragraphs: Sequence[str]
    setup: str  # This text describes what was run.
    sections: Sequence[ReportSection]
    problems: Sequence[str]
    problem_impact: str  # This text explains how `problems` affect the metrics.


def build_group_sections(
    rates: Mapping[str, Mapping[str, Estimate]], columns: Mapping[str, str], text: str
) -> list[ReportSection]:
    """Return one section that tabulates each demographic group's `rates` and plots the first two `columns`.

    The list is empty if `rates` has no groups.
    """
    if not rates:
        return []
    columns = {
        key: heading for key, heading in columns.items() if all(key in group_rates for group_rates in rates.values())
    }
    title = "By group" + f", at {DEFAULT_THRESHOLD_LABEL}" * (FNIR_KEY in columns)
    plot = plot_group_rates(rates, dict(list(columns.items())[:2]))
    text = f"Groups are those of the file given, and never inferred. All have one threshold. {text}"
    return [ReportSection("Groups", text, [build_rate_table(title, rates, columns)], {"The same, plotted": plot})]


def write_report_files(page: ReportPage, metrics: Mapping[str, Any], output_directory: Path) -> None:
    """Write `page` to report.html and `metrics` to metrics.json, in `output_directory`."""
    (output_directory / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    template = jinja2.Template(resources.files(__package__).joinpath("report.html").read_text(), autoescape=True)
    html = template.render(page=page, version=__version__, as_svg=_encode_svg_base64)
    (output_directory / "report.html").write_text(html, "utf-8", "replace")  # File names may be invalid Unicode.


def _encode_svg_base64(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables show the full name.
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()
