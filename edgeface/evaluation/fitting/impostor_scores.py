"""Impostor comparisons between samples of different people, for each kind of search, and their score statistics."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, build_sample_index
from edgeface.recognition.calibration import (
    GOOD_TEMPLATE_QUALITY,
    TAIL_STEP,
    Calibration,
    ScoreStatistics,
    apply_fisher_transform,
    apply_t_norm,
    compute_pair_terms,
)
from edgeface.vision.occlusion import FaceRegion

SAME_CAMERA_KIND = "one camera"  # In this kind of comparison, the templates are video frames from the probe's camera.
_MAX_ROWS = 12_000  # This limits each side of a comparison, which bounds the run time.
_MOMENT_PAIRS_PER_COMPARISON = 200_000
_PROBE_BATCH_SIZE = 256
_QUALITY_BAND_EDGES = (0.35, 0.6)  # These separate poor, fair and good probes.
_BIN_WIDTH, _MIN_Z_SCORE, _BIN_COUNT = 0.002, -10.0, 25_000  # These define the z-score histograms.


@dataclass(frozen=True)
class EmbeddingSet:
    """The probes or the templates of a comparison. Each array has one row per fused embedding."""

    people: Array
    camera_ids: Array
    vectors: Array
    qualities: Array
    is_yawed: Array
    inflations: Array

    @classmethod
    def from_columns(cls, *columns: Any) -> "EmbeddingSet":
        """Create a set from `columns` in field order, subsampled evenly to at most _MAX_ROWS rows."""
        return cls(*(np.array(column)[:: 1 + len(column) // _MAX_ROWS] for column in columns))


@dataclass(frozen=True)
class ImpostorComparison:
    """A set of probes, each of which is searched in a gallery of other people's templates."""

    kind: str
    probes: EmbeddingSet
    templates: EmbeddingSet
    get_gallery_mask: Callable[[int], Array | bool] = lambda _: True  # This selects the templates for a probe's row.
    allows_t_norm: bool = True  # This is true if a real gallery would reveal the similarity that its people share.

    def iter_scores(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield each probe's row, its cosine similarities to its gallery, and the mask of that gallery's templates."""
        person_labels = np.unique(np.concatenate([self.probes.people, self.templates.people]), return_inverse=True)[1]
        probe_labels, template_labels = np.split(person_labels, [len(self.probes.people)])
        for batch_start in range(0, len(probe_labels), _PROBE_BATCH_SIZE):
            batch_scores = self.probes.vectors[batch_start : batch_start + _PROBE_BATCH_SIZE] @ self.templates.vectors.T
            for row, scores in enumerate(batch_scores, batch_start):
                if (template_mask := (template_labels != probe_labels[row]) & self.get_gallery_mask(row)).any():
                    yield row, scores[template_mask], template_mask

    def iter_z_scores(self, statistics: ScoreStatistics, use_t_norm: bool) -> Iterator[tuple[int, Array, Array]]:
        """Yield each probe's row, z-scores and template qualities. `use_t_norm` applies T-norm, as a search does."""
        for row, scores, template_mask in self.iter_scores():
            qualities = self.templates.qualities[template_mask].astype(np.float32)
            z_scores = statistics.standardize_scores(scores, self.probes.qualities[row], qualities)
            z_scores = apply_t_norm(z_scores) if use_t_norm and self.allows_t_norm else z_scores
            yield row, z_scores / (self.probes.inflations[row] * self.templates.inflations[template_mask]), qualities


class PairCondition(NamedTuple):
    """A class of probe-template pairs that must meet the target FPIR on its own."""

    kind: str
    probe_quality_band: int
    is_yawed: bool
    has_good_templates: bool


ConditionHistograms: TypeAlias = dict[PairCondition, Array]  # Each value is a histogram of z-scores.


def build_impostor_comparisons(
    samples: list[LabeledSample], calibration: Calibration, occlusion: FaceRegion | None
) -> list[ImpostorComparison]:
    """Return a comparison for each combination of probe type and gallery type, for probes with `occlusion`."""

    def build_embedding_set(
        set_samples: list[LabeledSample], vectors: Any, qualities: Any, inflations: Any
    ) -> EmbeddingSet:
        people, camera_ids, is_yawed = (
            [getattr(sample, name) for sample in set_samples] for name in ("person", "camera_id", "is_yawed")
        )
        return EmbeddingSet.from_columns(
            people, [camera_id or 0 for camera_id in camera_ids], vectors, qualities, is_yawed, inflations
        )

    def build_probes(probe_samples: list[LabeledSample]) -> EmbeddingSet:
        fused_embeddings = [sample.compute_fused_embedding(calibration) for sample in probe_samples]
        vectors = [calibration.project_probe(embedding) for embedding in fused_embeddings]
        inflations = list(map(calibration.get_statistics(occlusion).compute_inflation, vectors))
        return build_embedding_set(
            probe_samples, vectors, [embedding.quality for embedding in fused_embeddings], inflations
        )

    def build_gallery(include_occluded: bool) -> EmbeddingSet:
        index = build_sample_index(enrollment_samples, calibration, include_occluded)
        zeros = np.zeros(len(index.person_names), bool)
        return EmbeddingSet.from_columns(
            list(index.person_names),
            zeros,
            index.get_fused_embeddings(occlusion),
            index.qualities,
            zeros,
            index.inflations,
        )

    enrollment_samples = [sample for sample in samples if sample.camera_id is None]
    selected_samples = [
        sample
        for sample in samples
        if (sample.occlusion if sample.occlusion in calibration.occlusions else None) == occlusion
    ]
    tracks, photos = (
        [sample for sample in selected_samples if (sample.camera_id is None) == is_photo] for is_photo in (False, True)
    )
    comparisons, track_probes = [], build_probes(tracks)
    if tracks and enrollment_samples:
        comparisons.append(ImpostorComparison("tracks", track_probes, build_gallery(include_occluded=True)))
        if occlusion:
            comparisons.append(
                ImpostorComparison("tracks, bare templates", track_probes, build_gallery(include_occluded=False))
            )
    if photos and not occlusion:
        comparisons.append(ImpostorComparison("photos", build_probes(photos), build_gallery(include_occluded=False)))
    if tracks:  # People may be enrolled from the same camera's footage, possibly in an identical mask.
        vectors = normalize_vectors(np.array([track.embeddings[0] for track in tracks]))
        qualities = [track.qualities[0] for track in tracks]
        centered_vectors = calibration.center_embeddings(vectors, np.array(qualities))
        frame_templates = build_embedding_set(
            tracks,
            vectors if occlusion else centered_vectors,
            qualities,
            calibration.compute_inflation(centered_vectors),
        )
        comparisons.append(
            ImpostorComparison(
                SAME_CAMERA_KIND,
                track_probes,
                frame_templates,
                lambda row: frame_templates.camera_ids == track_probes.camera_ids[row],
                not occlusion,
            )
        )
    return comparisons


def fit_moments(comparisons: list[ImpostorComparison], statistics: ScoreStatistics) -> dict[str, tuple[float, ...]]:
    """Fit the `means` and `spreads` of the Fisher-transformed impostor scores, as functions of quality.

    Each of `comparisons` is subsampled to the same maximum number of pairs, so that a large one does not dominate.
    """
    rng, pairs = np.random.default_rng(0), []
    for comparison in comparisons:
        pairs_per_probe = 1 + _MOMENT_PAIRS_PER_COMPARISON // len(comparison.probes.people)
        for row, scores, template_mask in comparison.iter_scores():
            qualities = comparison.templates.qualities[template_mask]
            indices = rng.choice(len(scores), min(pairs_per_probe, len(scores)), replace=False)
            pairs.append(np.broadcast_arrays(scores[indices], comparison.probes.qualities[row], qualities[indices]))
    scores, probe_qualities, template_qualities = np.concatenate(pairs, axis=1)
    design_matrix = compute_pair_terms(
        probe_qualities.clip(*statistics.qualities), template_qualities.clip(*statistics.qualities)
    )
    scores = apply_fisher_transform(scores)
    mean_coefficients = np.linalg.lstsq(design_matrix, scores)[0]
    std_coefficients = np.linalg.lstsq(
        design_matrix, np.abs(scores - design_matrix @ mean_coefficients) * np.sqrt(np.pi / 2)
    )[0]
    return {"means": tuple(mean_coefficients.round(5).tolist()), "spreads": tuple(std_coefficients.round(5).tolist())}


def compute_condition_histograms(
    comparisons: list[ImpostorComparison], statistics: ScoreStatistics, use_t_norm: bool
) -> ConditionHistograms:
    """Return a z-score histogram for each condition. Histograms use constant memory for any number of people."""
    histograms: ConditionHistograms = defaultdict(lambda: np.zeros(_BIN_COUNT, np.int64))
    for comparison in comparisons:
        for row, z_scores, qualities in comparison.iter_z_scores(statistics, use_t_norm):
            bin_indices = ((z_scores - _MIN_Z_SCORE) / _BIN_WIDTH).clip(0, _BIN_COUNT - 1).astype(np.intp)
            quality_band = int(np.digitize(comparison.probes.qualities[row], _QUALITY_BAND_EDGES))
            for has_good_templates in (True, False):
                condition = PairCondition(
                    comparison.kind, quality_band, bool(comparison.probes.is_yawed[row]), has_good_templates
                )
                np.add.at(
                    histograms[condition], bin_indices[(qualities >= GOOD_TEMPLATE_QUALITY) == has_good_templates], 1
                )
    return dict(histograms)


def compute_tail(histogram: Array, min_exceedances: int) -> Array:
    """Return the z-score of each tail point that at least `min_exceedances` scores in `histogram` exceed."""
    score_count = int(histogram.sum())
    point_count = int(np.log10(max(score_count / min_exceedances, 1)) / TAIL_STEP)
    exceedances = score_count * 10 ** (-TAIL_STEP * np.arange(1, point_count + 1))
    # Each point is conservative by one standard error, which matters only in the far tail, where there are few scores.
    z_scores: Array = _MIN_Z_SCORE + _BIN_WIDTH * (
        1 + np.searchsorted(histogram.cumsum(), score_count - (exceedances - np.sqrt(exceedances)))
    )
    return z_scores
