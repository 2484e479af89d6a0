"""The error rates of edgeface's own search on a study's faces, which come first in every study report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgeface.common.options import DEFAULT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import Estimate, estimate_clustered_proportion
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups, GroupedRates
from edgeface.evaluation.scoring.metrics import REPORT_THRESHOLDS, CurvePoint
from edgeface.evaluation.scoring.plots import plot_rate_intervals, plot_threshold_curves
from edgeface.evaluation.scoring.report_page import ReportSection
from edgeface.evaluation.scoring.summary_text import describe_error_rates, describe_worst_conditions
from edgeface.evaluation.scoring.table import (
    DEFAULT_THRESHOLD_LABEL,
    FNIR_KEY,
    FPIR_KEY,
    REQUESTED_FNIR_KEY,
    REQUESTED_FPIR_KEY,
    build_error_columns,
    build_rate_table,
)
from edgeface.evaluation.studies.identification import SearchOutcomes, compute_error_masks, compute_identification_rates

NO_SEARCH_TEXT = (
    "edgeface's own search could not be run on these faces, so this report does not say how many people it would "
    "miss, or how many strangers it would name. That takes a calibrated pack and usable faces of two people or more."
)
_DEFINITIONS_TEXT = (
    "A probe is a picture that is searched for. It is missed unless its own person is ranked first and passes the "
    "threshold. It is then searched for again with its person left out of the gallery, as a stranger."
)


@dataclass(frozen=True)
class SearchMetrics:
    """The error rates of edgeface's own search. The field names are keys under `search` in metrics.json."""

    searches: str  # This plural noun phrase describes the probes.
    fpir: float  # This is the requested threshold, which may be the default.
    rates: GroupedRates
    by_threshold: list[CurvePoint]

    @classmethod
    def from_outcomes(
        cls,
        outcomes: SearchOutcomes,
        probe_description: str,
        demographic_groups: DemographicGroups,
        fpir: float = DEFAULT_FPIR,
    ) -> "SearchMetrics":
        points = []
        for threshold in REPORT_THRESHOLDS:
            fnir_estimate, fpir_estimate = (
                estimate_clustered_proportion(errors, outcomes.people)
                for errors in compute_error_masks(outcomes, threshold)
            )
            points.append(CurvePoint(threshold, fpir_estimate, fnir_estimate))
        return cls(probe_description, fpir, compute_identification_rates(outcomes, demographic_groups, fpir), points)

    def build_summary(self, condition_rates: Mapping[str, GroupedRates]) -> list[str]:
        """Return the report's summary paragraphs. `condition_rates` has the search's rates per condition, if any."""
        overall = self.rates.overall
        requested_point = CurvePoint(self.fpir, overall[REQUESTED_FPIR_KEY], overall[REQUESTED_FNIR_KEY])
        condition_paragraphs = describe_worst_conditions(
            {name: _get_default_point(rates.overall) for name, rates in condition_rates.items()}
        )
        return describe_error_rates(_get_default_point(overall), self.searches, requested_point) + condition_paragraphs

    def build_section(self, condition_rates: Mapping[str, GroupedRates]) -> ReportSection:
        """Return the report's first section, with the error-rate table and plots."""
        rows = {name: rates.overall for name, rates in (condition_rates or {"all": self.rates}).items()}
        columns = build_error_columns(self.fpir)
        plots = {f"Errors as --fpir moves, on {self.searches}": plot_threshold_curves(self.by_threshold)}
        if len(rows) > 1:
            series = {"the default threshold": _get_column(rows, FNIR_KEY)}
            if REQUESTED_FNIR_KEY in columns:
                series[f"--fpir {self.fpir:g}"] = _get_column(rows, REQUESTED_FNIR_KEY)
            plots["Missed"] = plot_rate_intervals(list(rows), series, "Share of the probes")
        table = build_rate_table(f"edgeface's search, at {DEFAULT_THRESHOLD_LABEL}", rows, columns)
        return ReportSection(text=_DEFINITIONS_TEXT, tables=[table], plots=plots)


def _get_default_point(rates: Mapping[str, Estimate]) -> CurvePoint:
    return CurvePoint(DEFAULT_FPIR, rates[FPIR_KEY], rates[FNIR_KEY])


def _get_column(rows: Mapping[str, Mapping[str, Estimate]], key: str) -> Sequence[Estimate]:
    return [rates[key] for rates in rows.values()]
