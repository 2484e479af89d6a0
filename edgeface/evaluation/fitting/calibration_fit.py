"""Fitting of a calibration to the impostor scores of labelled samples."""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy.optimize import minimize

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.fitting.crowding import fit_crowding
from edgeface.evaluation.fitting.impostor_scores import (
    ConditionHistograms,
    build_impostor_comparisons,
    compute_condition_histograms,
    compute_tail,
    fit_moments,
)
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, build_sample_index
from edgeface.recognition.calibration import (
    CALIBRATION_FORMAT_VERSION,
    Calibration,
    GradingModel,
    ScoreStatistics,
    compute_grading_terms,
    compute_quality_terms,
)
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS, FaceRegion

MIN_PEOPLE_FRESH, MIN_PEOPLE_TIGHTEN = 100, 10
MIN_MATCH_Z_SCORE = 4.5  # A sample matches a photo above this z-score, which about 1 stranger in 50,000 reaches.
# A tail point needs this many scores above it. Conditions need more, because taking their maximum amplifies noise.
_MIN_EXCEEDANCES, _MIN_CONDITION_EXCEEDANCES = 15, 100
# The tail ends at one pair in three million. In a large photo set, rarer scores are mostly one person with two names.
_MAX_TAIL_POINTS = 13
_MIN_GRADING_OUTCOMES = 100  # Fitting a grading needs this many matches, and as many non-matches.
_IGNORED_STYLE_DIRECTION_COUNT = 3
_WHITENED_AXIS_FRACTION = 0.25  # This fraction of the principal axes of the embeddings is whitened.
_UNFITTED_FIELDS = {"means": (0, 0, 0, 0), "spreads": (1, 0, 0, 0), "tail": (0, 0, 0, 0), "poor_tail": (0, 0, 0, 0)}


def fit_calibration(
    samples: list[LabeledSample], fingerprint: str, center_by_quality: bool = True, tuning: str | None = None
) -> Calibration:
    """Fit a new calibration to `samples` alone. The only label that it uses is `person`."""
    metadata = {
        "format": CALIBRATION_FORMAT_VERSION,
        "fingerprint": fingerprint,
        "tuning": tuning,
        "people": _count_people(samples, MIN_PEOPLE_FRESH),
    }
    unoccluded_samples = [sample for sample in samples if not sample.occlusion]
    calibration = Calibration.model_validate(
        metadata | {"pairs": 0} | _fit_centering(unoccluded_samples, None, center_by_quality) | _UNFITTED_FIELDS
    )
    calibration = calibration.replace_fields(grading=_fit_grading(*compute_match_outcomes(samples, calibration)))
    occlusion_statistics = {}
    for occlusion in MAJOR_OCCLUSIONS:
        if len({sample.person for sample in samples if sample.occlusion == occlusion}) >= MIN_PEOPLE_FRESH:
            occlusion_statistics[occlusion] = _initialize_occlusion_statistics(samples, occlusion, calibration)
    calibration = calibration.replace_fields(
        occlusions=occlusion_statistics, **_fit_centering(unoccluded_samples, calibration, center_by_quality)
    )

    fitted_statistics = {}
    for occlusion_key in (None, *occlusion_statistics):
        comparisons = build_impostor_comparisons(samples, calibration, occlusion_key)
        statistics = calibration.get_statistics(occlusion_key).model_copy(
            update=fit_moments(comparisons, calibration.get_statistics(occlusion_key))
        )
        fitted_statistics[occlusion_key] = statistics.model_copy(
            update={"crowding": fit_crowding(comparisons, statistics)}
        )
    calibration, pair_count = _merge_statistics(calibration, fitted_statistics), 0

    for occlusion_key in (None, *occlusion_statistics):
        comparisons = build_impostor_comparisons(samples, calibration, occlusion_key)
        statistics = calibration.get_statistics(occlusion_key)
        histograms = compute_condition_histograms(comparisons, statistics, use_t_norm=True)
        pooled_histogram = np.sum(list(histograms.values()), axis=0)
        tail = compute_tail(pooled_histogram, _MIN_EXCEEDANCES)[:_MAX_TAIL_POINTS].tolist()
        fitted_statistics[occlusion_key] = _tighten_statistics(
            statistics.model_copy(update={"tail": tail, "poor_tail": tail}), histograms
        )
        pair_count += int(pooled_histogram.sum())
    return _merge_statistics(calibration, fitted_statistics, pairs=pair_count)


def tighten_calibration(calibration: Calibration, samples: list[LabeledSample]) -> Calibration:
    """Raise the thresholds of `calibration` where impostor scores in `samples` exceed its model. None is lowered."""
    person_count, pair_count = calibration.people + _count_people(samples, MIN_PEOPLE_TIGHTEN), calibration.pairs
    fitted_statistics: dict[FaceRegion | None, ScoreStatistics] = {}
    for occlusion in (None, *calibration.occlusions):
        statistics = calibration.get_statistics(occlusion)
        # T-norm would remove the similarity that these people share, which a short watchlist cannot estimate.
        histograms = compute_condition_histograms(
            build_impostor_comparisons(samples, calibration, occlusion), statistics, use_t_norm=False
        )
        if occlusion:  # People who are similar unoccluded are similar occluded, even if the footage does not show it.
            raised_tails = {}
            for field_name in ("tail", "poor_tail"):
                max_increase = np.subtract(
                    getattr(fitted_statistics[None], field_name), getattr(calibration, field_name)
                ).max()
                raised_tails[field_name] = (getattr(statistics, field_name) + max_increase).tolist()
            statistics = statistics.model_copy(update=raised_tails)
        fitted_statistics[occlusion] = _tighten_statistics(statistics, histograms)
        pair_count += sum(int(histogram.sum()) for histogram in histograms.values())
    return _merge_statistics(calibration, fitted_statistics, people=person_count, pairs=pair_count)


def compute_match_outcomes(samples: list[LabeledSample], calibration: Calibration) -> tuple[Array, Array, Array]:
    """Return the quality and norm of each embedding whose person has another photo, and whether it matches that."""
    photos = [sample for sample in samples if sample.camera_id is None and not sample.occlusion]
    photos_by_person, rows = defaultdict(list), list[tuple[float, float, bool]]()
    for photo in photos:
        photos_by_person[photo.person].append(photo)
    cohort_index = build_sample_index(
        [person_photos[0] for person_photos in photos_by_person.values()][:500], calibration
    )
    for sample in samples if photos else []:
        for reference in [
            photo for photo in photos_by_person.get(sample.person, []) if photo.source_path != sample.source_path
        ][:1]:
            vectors = calibration.center_embeddings(normalize_vectors(sample.embeddings), sample.qualities)
            mated_scores = (
                vectors @ calibration.center_embeddings(normalize_vectors(reference.embeddings), reference.qualities)[0]
            )
            impostor_scores = (
                vectors @ cohort_index.get_fused_embeddings()[np.array(cohort_index.person_names) != sample.person].T
            )
            z_scores = (mated_scores - impostor_scores.mean(axis=1)) / impostor_scores.std(axis=1)
            rows += zip(
                sample.qualities, np.linalg.norm(sample.embeddings, axis=1), z_scores > MIN_MATCH_Z_SCORE, strict=True
            )
    qualities, norms, is_match = np.array(rows).reshape(-1, 3).T
    return qualities, norms, is_match.astype(bool)


def _fit_grading(qualities: Array, norms: Array, is_match: Array) -> GradingModel | None:
    """Fit a logistic model of `is_match` from `qualities` and `norms`. Return None if there are too few outcomes."""
    if min(is_match.sum(), (~is_match).sum()) < _MIN_GRADING_OUTCOMES:
        return None
    design_matrix, signs = compute_grading_terms(qualities, norms), np.where(is_match, 1, -1)
    centered_matrix = design_matrix - design_matrix.mean(axis=0)
    solution = minimize(
        lambda w: np.logaddexp(0, -signs * (centered_matrix @ w[1:] + w[0])).sum() + w @ w / 20, np.zeros(3)
    )
    # Quantile mapping preserves the distribution of qualities, so that every quality threshold keeps its meaning.
    weights, quantile_levels = solution.x[1:].round(4), np.linspace(0.001, 0.999, 21)
    log_odds_quantiles, quality_quantiles = (
        np.quantile(values, quantile_levels).round(4).tolist() for values in (design_matrix @ weights, qualities)
    )
    return GradingModel(weights=tuple(weights), odds=log_odds_quantiles, qualities=quality_quantiles)


def _fit_centering(
    samples: list[LabeledSample], grading_calibration: Calibration | None, center_by_quality: bool = True
) -> dict[str, Any]:
    """Return the Statistics fields for the quality range and the mean embedding as a function of quality.

    `grading_calibration` refines the qualities first. If `center_by_quality` is false, a whitening is fitted instead.
    """
    qualities = np.concatenate([sample.qualities for sample in samples])
    features = np.concatenate([sample.embeddings for sample in samples])
    qualities = (
        grading_calibration.grade_qualities(qualities, np.linalg.norm(features, axis=1))
        if grading_calibration
        else qualities
    )
    min_quality, max_quality = np.quantile(qualities, [0.01, 0.99]).round(3)
    if not center_by_quality:
        return {"qualities": (min_quality, max_quality)} | _fit_whitening(normalize_vectors(features))
    centers = np.linalg.lstsq(
        compute_quality_terms(qualities.clip(min_quality, max_quality)), normalize_vectors(features)
    )[0]
    return {"qualities": (min_quality, max_quality), "centres": centers.round(5).tolist()}


def _fit_whitening(vectors: Array) -> dict[str, Any]:
    """Return the Statistics fields for one quality-independent centre, and for whitening the top principal axes.

    This is for an embedder that was trained on distances. A few of its high-variance axes encode features that whole
    groups of people share, and would otherwise dominate the features that distinguish individuals.
    """
    variances, axes = np.linalg.eigh(np.cov(vectors.T))
    axis_count = min(round(_WHITENED_AXIS_FRACTION * len(variances)), len(vectors) // 4)
    axis_scales = np.sqrt(variances[-axis_count - 1] / variances[-axis_count:])
    centers = np.vstack([vectors.mean(axis=0), np.zeros((2, len(variances)))])
    return {
        "centres": centers.round(5).tolist(),
        "ignored": (axes[:, -axis_count:] * np.sqrt(1 - axis_scales)).T.round(5).tolist(),
    }


def _initialize_occlusion_statistics(
    samples: list[LabeledSample], occlusion: FaceRegion, calibration: Calibration
) -> ScoreStatistics:
    """Return statistics for `occlusion` whose moments and tails are not yet fitted.

    They project out the directions that occluded faces share with each other and with the occluded templates.
    """
    occluded_samples = [sample for sample in samples if sample.occlusion == occlusion]
    embeddings_by_camera = defaultdict(list)
    for sample in occluded_samples:
        embeddings_by_camera[sample.camera_id].append(normalize_vectors(sample.embeddings[0]))
    mean_embedding = np.mean([vector for embeddings in embeddings_by_camera.values() for vector in embeddings], axis=0)
    style_offsets = np.array(
        [
            (np.mean(embeddings, axis=0) - mean_embedding) * len(embeddings) ** 0.5
            for embeddings in embeddings_by_camera.values()
        ]
    )
    occluded_templates = [
        sample.occluded_templates[MAJOR_OCCLUSIONS.index(occlusion)]
        for sample in samples
        if sample.occluded_templates is not None
    ]
    directions = [
        mean_embedding,
        *np.linalg.svd(style_offsets, full_matrices=False)[2][:_IGNORED_STYLE_DIRECTION_COUNT],
    ]
    basis = np.linalg.qr(
        np.transpose(directions + ([np.mean(occluded_templates, axis=0)] if occluded_templates else []))
    )[0]
    return ScoreStatistics.model_validate(
        _fit_centering(occluded_samples, calibration) | {"ignored": basis.T.round(5).tolist()} | _UNFITTED_FIELDS
    )


def _merge_statistics(
    calibration: Calibration, fitted_statistics: dict[FaceRegion | None, ScoreStatistics], **metadata: int
) -> Calibration:
    """Return `calibration` updated with `fitted_statistics`, in which the key None is for unoccluded faces."""
    unoccluded_statistics = fitted_statistics[None]
    occlusion_statistics = {occlusion: statistics for occlusion, statistics in fitted_statistics.items() if occlusion}
    return calibration.replace_fields(
        **{name: getattr(unoccluded_statistics, name) for name in (*_UNFITTED_FIELDS, "crowding")},
        occlusions=occlusion_statistics,
        **metadata,
    )


def _count_people(samples: list[LabeledSample], min_count: int) -> int:
    """Return the number of distinct people in `samples`, or raise EdgefaceError if it is below `min_count`."""
    if (person_count := len({sample.person for sample in samples})) < min_count:
        raise EdgefaceError(
            f"this calibration needs usable faces of at least {min_count} people, and there are {person_count}"
        )
    return person_count


def _tighten_statistics(statistics: ScoreStatistics, histograms: ConditionHistograms) -> ScoreStatistics:
    """Return `statistics` with its tails raised to be upper bounds for every condition in `histograms`."""
    tail = _raise_tail(
        statistics.tail, [histogram for condition, histogram in histograms.items() if condition.has_good_templates]
    )
    poor_tail = _raise_tail(statistics.poor_tail, list(histograms.values()))
    return statistics.model_copy(update={"tail": tail, "poor_tail": poor_tail})


def _raise_tail(tail: list[float], histograms: list[Array]) -> list[float]:
    """Return `tail` raised to bound each of `histograms`. Beyond a histogram's last point, its last excess applies."""
    raised_tail = np.array(tail)
    for histogram in histograms:
        if (measured_tail := compute_tail(histogram, _MIN_CONDITION_EXCEEDANCES)[: len(tail)]).size:
            excess = measured_tail - tail[: len(measured_tail)]
            raised_tail = np.maximum(raised_tail, tail + np.pad(excess, (0, len(tail) - len(excess)), mode="edge"))
    return [round(point, 3) for point in np.maximum.accumulate(raised_tail).tolist()]
