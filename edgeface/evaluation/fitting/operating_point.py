"""The effect of a new calibration at the default threshold, measured on the people that it was fitted to."""

import statistics
from dataclasses import dataclass, replace

import numpy as np

from edgeface.common.arrays import normalize_vectors
from edgeface.common.options import DEFAULT_FPIR
from edgeface.evaluation.fitting.decisions import compute_min_fpir
from edgeface.evaluation.fitting.labeled_samples import (
    SIMULATED_CAMERA_COUNT,
    LabeledSample,
    build_sample_index,
    split_references,
)
from edgeface.recognition.calibration import Calibration
from edgeface.recognition.gallery_index import GalleryIndex

_MAX_SAMPLE_SIZE = 1000  # This limits enrolled people and searches of each kind, so that measuring takes seconds.
_THRESHOLD_PAIR_COUNT = 40  # The threshold score is the median over at most this many pairs of people.
_BISECTION_STEPS = 12  # Bisection finds the threshold score to about 0.001.


@dataclass(frozen=True)
class OperatingPoint:
    """A calibration's performance at the default threshold. Each tuple is (error count, search count)."""

    score: float | None  # This is the median of the minimum score for a candidate, or None if it cannot be found.
    missed: tuple[int, int]  # The probes are real photos and clips, excluding each person's reference.
    missed_simulated: tuple[int, int]  # The probes are simulated from those photos, with or without occlusion.
    strangers_named: tuple[int, int]


def measure_operating_point(calibration: Calibration, samples: list[LabeledSample]) -> OperatingPoint:
    """Measure the errors of `calibration` on `samples` at the default threshold.

    For misses, each person's reference is enrolled and their other files are probes. For false alerts, half of the
    people are enrolled and the other half are probes.
    """
    people = split_references(samples)[:_MAX_SAMPLE_SIZE]
    if len(people) < 2:  # This happens if everyone wears a mask, for example.
        return OperatingPoint(None, (0, 0), (0, 0), (0, 0))
    references = {reference.person: reference for reference, _ in people}
    eligible_samples = [sample for sample in samples if sample.person in references]
    probes = [sample for sample in eligible_samples if sample.source_path != references[sample.person].source_path]
    full_index, watchlist = build_sample_index(references.values(), calibration), list(references.values())[::2]
    watchlist_index = build_sample_index(watchlist, calibration)
    watchlist_people = {reference.person for reference in watchlist}

    def count_misses(is_real: bool) -> tuple[int, int]:
        selected_probes = _subsample_evenly(
            [probe for probe in probes if (probe.camera_id in (None, SIMULATED_CAMERA_COUNT)) == is_real]
        )
        return sum(compute_min_fpir(probe, full_index, probe.person) > DEFAULT_FPIR for probe in selected_probes), len(
            selected_probes
        )

    strangers = _subsample_evenly([sample for sample in eligible_samples if sample.person not in watchlist_people])
    false_alert_count = sum(compute_min_fpir(stranger, watchlist_index) <= DEFAULT_FPIR for stranger in strangers)
    pairs = list(zip([stranger for stranger in strangers if not stranger.occlusion], watchlist, strict=False))[
        :_THRESHOLD_PAIR_COUNT
    ]
    threshold_scores = [score for pair in pairs if (score := _find_threshold_score(*pair, watchlist_index)) is not None]
    return OperatingPoint(
        statistics.median(threshold_scores) if threshold_scores else None,
        count_misses(True),
        count_misses(False),
        (false_alert_count, len(strangers)),
    )


def describe_operating_points(before: OperatingPoint | None, after: OperatingPoint) -> list[str]:
    """Return output lines that compare `before` with `after`. `before` is None if the pack had no calibration."""
    if not after.strangers_named[1]:
        return ["What that costs is unknown, because too few of them have an uncovered face to enrol."]

    def format_counts(field_name: str) -> str:
        count, total = getattr(after, field_name)
        return (
            f"{getattr(before, field_name)[0]:,} of {total:,} before, {count:,} after"
            if before
            else f"{count:,} of {total:,}"
        )

    def format_score(point: OperatingPoint) -> str:
        return "unknown" if point.score is None else f"{point.score:.2f}"

    score_text = f"{format_score(before)} before, {format_score(after)} after" if before else format_score(after)
    lines = [f"At the default threshold (--fpir {DEFAULT_FPIR:g}), on these same people:"]
    lines += [
        f"  typical score that a candidate needs: {score_text}",
        f"  strangers named: {format_counts('strangers_named')}",
    ]
    if not after.missed[1]:
        return [*lines, "  missed: unknown, because nobody has a second photo or clip to search for"]
    lines.append(f"  missed, of their other photos and clips: {format_counts('missed')}")
    if after.missed_simulated[1]:
        lines.append(
            f"  missed, of those photos in simulated video, sunglasses or masks: {format_counts('missed_simulated')}"
        )
    return lines


def _find_threshold_score(stranger: LabeledSample, reference: LabeledSample, index: GalleryIndex) -> float | None:
    """Return the lowest score at which `stranger`, interpolated towards the enrolled `reference`, matches that person.

    The threshold applies to a normalised score, so the raw score is found by bisection, not read from the calibration.
    """
    norms = np.linalg.norm(stranger.embeddings, axis=1, keepdims=True)
    low, high, threshold_score = 0.0, 1.0, None
    for _ in range(_BISECTION_STEPS):
        blend_weight = (low + high) / 2
        blended_embeddings = (
            normalize_vectors(
                (1 - blend_weight) * normalize_vectors(stranger.embeddings)
                + blend_weight * normalize_vectors(reference.embeddings[0])
            )
            * norms
        )
        top_match = index.search(
            replace(stranger, embeddings=blended_embeddings).compute_fused_embedding(index.calibration)
        )[0]
        if top_match.person == reference.person and top_match.fpir <= DEFAULT_FPIR:
            high, threshold_score = blend_weight, top_match.score
        else:
            low = blend_weight
    return threshold_score


def _subsample_evenly(samples: list[LabeledSample]) -> list[LabeledSample]:
    """Return at most _MAX_SAMPLE_SIZE evenly spaced elements of `samples`."""
    return [
        samples[index]
        for index in np.linspace(0, len(samples) - 1, min(len(samples), _MAX_SAMPLE_SIZE)).round().astype(int)
    ]
