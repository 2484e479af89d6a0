"""The summary paragraphs of a report: FNIR, FPIR, and whether the sample size is sufficient."""

import math
from collections.abc import Mapping, Sequence

from edgeface.common.display_text import format_truncated_list
from edgeface.common.options import DEFAULT_FPIR, MEASUREMENT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import MIN_TRIALS, Estimate
from edgeface.evaluation.scoring.metrics import CurvePoint

_MAX_LISTED_PROBLEMS = 5  # The terminal summary lists this many problems. All of them are logged after it.
_MAX_FNIR_INTERVAL_WIDTH = 0.2  # If the confidence interval is wider, the sample is reported as too small.


def describe_error_rates(
    default_point: CurvePoint, probe_description: str, requested_point: CurvePoint | None = None
) -> list[str]:
    """Return paragraphs on FNIR and FPIR at the default threshold, and on `requested_point` if its threshold differs.

    `probe_description` is a plural noun phrase, such as "appearances of enrolled people".
    """
    paragraphs = [_describe_fnir(default_point.fnir, probe_description), _describe_fpir(default_point.fpir)]
    if requested_point and requested_point.threshold not in (DEFAULT_FPIR, MEASUREMENT_FPIR):
        paragraphs.append(
            f"At the --fpir {requested_point.threshold:g} of this run, it missed "
            f"{format_proportion(requested_point.fnir)} "
            f"and named someone in {_format_count(requested_point.fpir)} searches for strangers."
        )
    return paragraphs


def describe_worst_conditions(conditions: Mapping[str, CurvePoint]) -> list[str]:
    """Return a paragraph on the condition with the highest FNIR, and on those whose FPIR exceeds the target.

    The list is empty if there are fewer than two `conditions`, or there is nothing to report.
    """
    if len(conditions) < 2:
        return []
    worst_name, worst_point = max(conditions.items(), key=lambda item: item[1].fnir.value or 0)
    sentences = []
    if worst_point.fnir.count:
        sentences.append(
            f"At the default threshold it did worst in “{worst_name}”, "
            f"where it missed {format_proportion(worst_point.fnir)}."
        )
    violations = [
        f"“{name}” ({_format_count(point.fpir)})"
        for name, point in conditions.items()
        if _exceeds_target_fpir(point.fpir)
    ]
    if violations:
        sentences.append(f"Strangers were named more often than promised in {', '.join(violations)}.")
    return [" ".join(sentences)] if sentences else []


def describe_problems(problems: Sequence[str]) -> list[str]:
    """Return a paragraph for the terminal that lists `problems`, if there are any. The HTML page has its own list."""
    lines = format_truncated_list(problems, _MAX_LISTED_PROBLEMS, separator="\n  ", last_separator="\n  ")
    return [f"Not used in full:\n  {lines}"] if problems else []


def format_proportion(estimate: Estimate) -> str:
    """Format `estimate` as a count, with a percentage if the count is nonzero and there are at least MIN_TRIALS."""
    return _format_count(estimate) + (
        f" ({_format_percent(estimate.value)})" if estimate.count and estimate.of >= MIN_TRIALS else ""
    )


def _describe_fnir(fnir: Estimate, probe_description: str) -> str:
    prefix = f"At its default threshold (--fpir {DEFAULT_FPIR:g})"
    if fnir.low is None or fnir.high is None:
        return f"{prefix}, misses cannot be measured here: there were no {probe_description}."
    interval_prefix = "That is too few to say much: the" if fnir.high - fnir.low > _MAX_FNIR_INTERVAL_WIDTH else "The"
    return (
        f"{prefix}, edgeface missed {format_proportion(fnir)} {probe_description}. "
        f"{interval_prefix} true share is likely to be between {_format_percent(fnir.low)} "
        f"and {_format_percent(fnir.high)}."
    )


def _describe_fpir(fpir: Estimate) -> str:
    target_text = f"the promised 1 in {1 / DEFAULT_FPIR:,.0f}"
    if fpir.high is None:
        return f"No stranger was searched for, so this says nothing about {target_text} false alerts."
    count_text = f"It named someone in {_format_count(fpir)} searches for strangers."
    if _exceeds_target_fpir(fpir):
        return (
            f"{count_text} That is more than {target_text}: the true share is likely to be at least "
            f"{_format_percent(fpir.low)}. Run `edgeface calibrate` on footage like this."
        )
    if fpir.high <= DEFAULT_FPIR:
        return f"{count_text} The sample is large enough to show that {target_text} holds here."
    # With this many trials and no false alerts, the upper bound of the 95% interval equals DEFAULT_FPIR.
    required_trials = math.log(0.025) / math.log(1 - DEFAULT_FPIR)
    if fpir.count and fpir.of >= required_trials:
        return (
            f"{count_text} That fits {target_text}, though the true share could be as high as "
            f"{_format_percent(fpir.high)}."
        )
    return (
        f"{count_text} The sample is too small to tell whether {target_text} holds: the true share could be as high as "
        f"{_format_percent(fpir.high)}. Confirming it takes at least {round(required_trials, -2):,.0f} "
        "different strangers."
    )


def _exceeds_target_fpir(fpir: Estimate) -> bool:
    """Return whether `fpir` is significantly above DEFAULT_FPIR.

    A single false alert never counts, because across many conditions one is expected by chance.
    """
    return fpir.count > 1 and fpir.low is not None and fpir.low > DEFAULT_FPIR


def _format_count(estimate: Estimate) -> str:
    return f"{estimate.count:,} of {estimate.of:,}" if estimate.count else f"none of {estimate.of:,}"


def _format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with two significant figures, which is the precision that a sample supports."""
    return f"{float(f'{100 * (fraction or 0):.2g}'):g}%"
