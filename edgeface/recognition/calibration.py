"""Score calibration: a pack's statistics of strangers' scores, which convert a cosine to a false-alert rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.vision.occlusion import FaceRegion
from edgeface.vision.quality import MIN_USABLE_QUALITY

CALIBRATION_FORMAT_VERSION = 2
TAIL_STEP = 0.5  # Spacing of the tail's quantiles, in log10 of probability.
GOOD_TEMPLATE_QUALITY = 0.7  # Strangers match templates of lower quality, such as video frames, more often.
_T_NORM_PRIOR_COUNTS = (5, 40)  # Weights of the calibration's mean and variance in T-norm, as numbers of people.


@dataclass(frozen=True)
class FusedEmbedding:
    """One person's samples or photos, centred and fused into one unit vector."""

    vector: Array
    quality: float
    occlusion: FaceRegion | None = None


def compute_fusion_weights(qualities: Array) -> Array:
    """Return the fusion weight for each of `qualities`. It is the cube, so that high-quality samples dominate."""
    weights: Array = np.maximum(qualities, 1e-3) ** 3
    return weights


def select_majority_occlusion(occlusions: Sequence[FaceRegion | None]) -> FaceRegion | None:
    """Return the commonest of `occlusions`. An occlusion wins a tie with None, as misses outnumber false positives."""
    return max(occlusions, key=lambda occlusion: (occlusions.count(occlusion), occlusion is not None))


def fuse_embeddings(
    vectors: Array, qualities: Array, occlusions: Sequence[FaceRegion | None] = (None,)
) -> FusedEmbedding:
    """Return the quality-weighted mean of the centred embeddings `vectors` (n x dimensions)."""
    weights, occlusion = compute_fusion_weights(qualities), select_majority_occlusion(occlusions)
    return FusedEmbedding(
        normalize_vectors(weights @ vectors).astype(np.float32), float(weights @ qualities / weights.sum()), occlusion
    )


def compute_grading_terms(qualities: Array, norms: Array) -> Array:
    """Return the regression terms (logit of quality, log of the raw embedding's norm) along a new last axis."""
    qualities = np.clip(qualities, 0.01, 0.99)
    return np.stack([np.log(qualities / (1 - qualities)), np.log(np.maximum(norms, 1e-6))], axis=-1)


def compute_quality_terms(qualities: Array) -> Array:
    """Return the regression terms (1, quality, quality squared) along a new last axis."""
    return np.stack([np.ones_like(qualities), qualities, qualities**2], axis=-1)


def compute_pair_terms(probe_quality: Array | float, template_quality: Array | float) -> Array:
    """Return the regression terms (1, `probe_quality`, `template_quality`, their product) along a new last axis."""
    return np.stack(
        np.broadcast_arrays(1.0, probe_quality, template_quality, probe_quality * template_quality), axis=-1
    )


def apply_fisher_transform(scores: Array | float) -> Array:
    """Return the Fisher z-transform of cosine `scores`. It expands the range near 1, where differences matter most."""
    fisher_z: Array = np.arctanh(np.clip(scores, -0.9999, 0.9999))
    return fisher_z


def apply_t_norm(z_scores: Array) -> Array:
    """Standardise one face's `z_scores` again, by how it scores against the rest of this gallery (T-norm).

    A face may resemble every enrolled person, because of a common camera or mask, or a demographic group that is
    under-represented in the calibration.
    """
    cohort_size, top_score = len(z_scores) - 1, float(z_scores.max())  # At most one score is a genuine match.
    mean = max((float(z_scores.sum()) - top_score) / (cohort_size + _T_NORM_PRIOR_COUNTS[0]), 0)
    sum_of_squares = max(float(np.square(z_scores - mean).sum()) - (top_score - mean) ** 2, 0)
    normalized_scores: Array = (z_scores - mean) / (
        (sum_of_squares + _T_NORM_PRIOR_COUNTS[1]) / (cohort_size + _T_NORM_PRIOR_COUNTS[1])
    ) ** 0.5
    return normalized_scores


class _StrictModel(BaseModel):
    """An immutable model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True)


class CrowdingModel(_StrictModel):
    """The local density of the embedding space. A face in a dense region has more look-alikes among strangers.

    The neighbourhoods are unlabelled clusters of a broad cohort. Which one is nearest to a face is never stored.
    """

    neighbourhoods: list[list[float]] = Field(min_length=1)  # Each row is a cluster's mean template minus the cohort's.
    limits: tuple[float, float]  # The minimum and the typical crowding in the cohort.
    slope: float = Field(ge=0)  # Slope of the log of a pair's inflation with respect to either face's crowding.

    def compute_crowding(self, vectors: Array) -> Array:
        """Return each face's mean cosine to the nearest neighbourhood, minus its mean cosine to the entire cohort."""
        crowding: Array = np.vecdot(vectors[..., None, :], self._neighborhood_matrix).max(axis=-1)
        return crowding

    def compute_inflation(self, vectors: Array) -> Array:
        """Return the factor by which each face inflates strangers' top z-score. A pair's is the product of its two.

        The factor is clamped below the cohort's minimum crowding, and is unbounded above.
        """
        min_crowding, typical_crowding = self.limits
        factors: Array = np.exp(
            self.slope * (np.maximum(self.compute_crowding(vectors), min_crowding) - typical_crowding)
        )
        return factors

    @cached_property
    def _neighborhood_matrix(self) -> Array:
        return np.array(self.neighbourhoods, np.float32)


class ScoreStatistics(_StrictModel):
    """The distribution of strangers' (impostor) scores, for unoccluded faces or for faces with one occlusion."""

    qualities: tuple[float, float]  # The observed quality range. The models below are constant outside it.
    # Coefficients of the mean embedding, for the terms of `compute_quality_terms`.
    centres: tuple[list[float], list[float], list[float]]
    # Orthogonal directions that distinguish occluders or demographic groups, not individuals, and are projected out.
    # A direction with a norm below 1 is only partly removed.
    ignored: list[list[float]] = []
    means: tuple[float, float, float, float]  # Coefficients of strangers' mean Fisher z, for `compute_pair_terms`.
    spreads: tuple[float, float, float, float]  # Coefficients of the standard deviation, for the same terms.
    tail: list[float] = Field(min_length=4)  # One pair in 10 ** ((k + 1) * TAIL_STEP) exceeds the z-score tail[k].
    poor_tail: list[float] = Field(min_length=4)  # This replaces `tail` for templates below GOOD_TEMPLATE_QUALITY.
    crowding: CrowdingModel | None = None  # This is None if there were too few people to measure it.

    def center_embeddings(self, embeddings: Array, qualities: Array) -> Array:
        """Subtract the mean embedding for each quality, project out the `ignored` directions, and normalise.

        The mean depends on quality because low-quality samples resemble each other.
        """
        terms = compute_quality_terms(np.clip(qualities, *self.qualities).astype(np.float32))
        residuals = embeddings - np.einsum("...t,td->...d", terms, self._center_matrix)
        for direction in self._ignored_directions:
            residuals -= np.vecdot(residuals, direction)[..., None] * direction
        return normalize_vectors(residuals).astype(np.float32, copy=False)

    def standardize_scores(
        self, scores: Array | float, probe_quality: Array | float, template_quality: Array | float
    ) -> Array:
        """Convert cosine `scores` to z-scores, relative to pairs of strangers with the same qualities."""
        probe_quality = np.clip(probe_quality, *self.qualities).astype(np.float32)
        template_quality = np.clip(template_quality, *self.qualities)
        mean, std = (
            a + b * probe_quality + (c + d * probe_quality) * template_quality
            for a, b, c, d in (self.means, self.spreads)
        )
        z_scores: Array = (apply_fisher_transform(scores) - mean) / np.maximum(std, 1e-3)
        return z_scores

    def compute_inflation(self, vectors: Array) -> Array:
        """Return each face's divisor of a pair's z-score, which makes scores comparable across the embedding space."""
        return self.crowding.compute_inflation(vectors) if self.crowding else np.ones(vectors.shape[:-1], np.float32)

    def compute_false_match_rate(self, z_scores: Array, poor_template_fraction: float) -> Array:
        """Return the probability that a stranger exceeds each of `z_scores` against one enrolled person."""
        probabilities: Array = (1 - poor_template_fraction) * _compute_tail_probability(
            z_scores, self.tail
        ) + poor_template_fraction * _compute_tail_probability(z_scores, self.poor_tail)
        return probabilities

    @property
    def min_measured_false_match_rate(self) -> float:
        """The lowest per-pair probability that `tail` covers without extrapolation."""
        return float(10 ** (-TAIL_STEP * len(self.tail)))

    @cached_property
    def _center_matrix(self) -> Array:
        return np.array(self.centres, np.float32)

    @cached_property
    def _ignored_directions(self) -> Array:
        return np.array(self.ignored, np.float32)


class GradingModel(_StrictModel):
    """A logistic model of whether a sample is recognised, with a mapping from its log odds to the quality scale."""

    weights: tuple[float, float]  # Coefficients for the terms of `compute_grading_terms`.
    odds: list[float] = Field(min_length=2)
    qualities: list[float] = Field(min_length=2)  # The quality at each of the log odds in `odds`.


class Calibration(ScoreStatistics):
    """A pack's complete model of strangers' scores. It holds only statistics, and no individual's embedding."""

    format: int = 1  # The CALIBRATION_FORMAT_VERSION that it was written with. Version 1 has no `crowding`.
    fingerprint: str  # Fingerprint of the pack that it was fitted for.
    tuning: str | None = None  # SHA-256 of that pack's tuning file.
    people: int
    pairs: int
    occlusions: dict[FaceRegion, ScoreStatistics] = Field(default={}, alias="covers")
    grading: GradingModel | None = None
    projection: list[list[float]] | None = None  # The matrix that `edgeface adapt` fits. Its last row is the offset.

    def get_statistics(self, occlusion: FaceRegion | None) -> ScoreStatistics:
        """Return the statistics for faces with `occlusion`, or the unoccluded statistics if it has none."""
        return self.occlusions.get(occlusion, self) if occlusion else self

    def grade_qualities(self, qualities: Array, norms: Array) -> Array:
        """Refine the `qualities` of usable samples, using the `norms` of their raw embeddings."""
        if not self.grading:
            return qualities
        logits = compute_grading_terms(qualities, norms) @ self.grading.weights
        return np.where(
            qualities < MIN_USABLE_QUALITY, qualities, np.interp(logits, self.grading.odds, self.grading.qualities)
        )

    def prepare_embeddings(
        self, features: Array, qualities: Array, occlusions: Sequence[FaceRegion | None]
    ) -> tuple[Array, Array]:
        """Return the centred embeddings and graded qualities for the raw `features` (n x dimensions)."""
        qualities = self.grade_qualities(qualities, np.linalg.norm(features, axis=1))
        samples = zip(normalize_vectors(features), qualities, occlusions, strict=True)
        return np.array(
            [
                self.get_statistics(occlusion).center_embeddings(vector, quality)
                for vector, quality, occlusion in samples
            ]
        ), qualities

    def project_probe(self, probe: FusedEmbedding) -> Array:
        """Return the vector to compare with templates. They are not projected, so adapting needs no new gallery."""
        if self.projection is None or probe.occlusion in self.occlusions:
            return probe.vector
        return normalize_vectors(
            np.einsum("d,de->e", probe.vector, self._projection_matrix[:-1]) + self._projection_matrix[-1]
        )

    def replace_fields(self, **fields: object) -> "Calibration":
        """Return a copy with `fields` replaced. Unlike `model_copy`, this does not copy the cached arrays."""
        return Calibration.model_validate({name: getattr(self, name) for name in Calibration.model_fields} | fields)

    @cached_property
    def _projection_matrix(self) -> Array:
        return np.array(self.projection, np.float32)


def _compute_tail_probability(z_scores: Array, tail: list[float]) -> Array:
    """Return the probability of exceeding each of `z_scores`.

    Beyond the measured `tail` it decays exponentially, which is slower than a normal distribution.
    """
    exponents = np.interp(z_scores, tail, TAIL_STEP * np.arange(1, len(tail) + 1), left=0)
    exponents += np.maximum(z_scores - tail[-1], 0) * 3 * TAIL_STEP / max(tail[-1] - tail[-4], 0.5)
    probabilities: Array = 10.0**-exponents
    return probabilities
