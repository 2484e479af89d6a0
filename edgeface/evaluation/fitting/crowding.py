"""Estimation of how much impostor scores are inflated in dense regions of the embedding space.

An embedder discriminates best between the kinds of face that dominate its training data. Other faces lie closer
together, so they have more look-alikes. No labels are used: the cohort is clustered, and the scores show the effect.
"""

import numpy as np
from scipy.cluster.vq import kmeans, vq

from edgeface.common.arrays import Array
from edgeface.evaluation.fitting.impostor_scores import SAME_CAMERA_KIND, ImpostorComparison
from edgeface.recognition.calibration import CrowdingModel, ScoreStatistics

MEAN_CLUSTER_SIZE = 400
MIN_CLUSTER_SIZE = 50  # The mean embedding of fewer people is noisy, and reveals too much about each of them.
_TOP_SCORE_COUNT = 3  # A probe's inflation is measured by the mean of this many top scores against the cohort.


def fit_crowding(comparisons: list[ImpostorComparison], statistics: ScoreStatistics) -> CrowdingModel | None:
    """Fit a crowding model to `comparisons`, or return None if they have too few people.

    `comparisons` must not already be corrected for crowding.
    """
    photo_comparisons = [comparison for comparison in comparisons if comparison.kind != SAME_CAMERA_KIND]
    if not photo_comparisons or not (cluster_masks := _cluster_cohort(photo_comparisons[0].templates.vectors)):
        return None
    cohort = photo_comparisons[0].templates.vectors
    centroids = np.array([cohort[mask].mean(axis=0) for mask in cluster_masks]) - cohort.mean(axis=0)
    crowding = CrowdingModel(neighbourhoods=centroids.astype(float).round(4).tolist(), limits=(0, 0), slope=0)
    probe_crowding, mean_top_scores = np.transpose(
        [
            (
                crowding.compute_crowding(comparison.probes.vectors[row]),
                np.partition(z_scores, -_TOP_SCORE_COUNT)[-_TOP_SCORE_COUNT:].mean(),
            )
            for comparison in photo_comparisons
            for row, z_scores, _ in comparison.iter_z_scores(statistics, use_t_norm=True)
        ]
    )
    # A probe's top scores are against its own neighbours, so half of the slope is attributed to the templates.
    slope = max(np.polyfit(probe_crowding, np.log(np.maximum(mean_top_scores, 1)), 1)[0] / 2, 0)
    min_crowding, median_crowding = np.quantile(probe_crowding, [0.02, 0.5]).round(5).tolist()
    return crowding.model_copy(update={"limits": (min_crowding, median_crowding), "slope": round(float(slope), 4)})


def _cluster_cohort(cohort: Array) -> list[Array]:
    """Return a mask for each k-means cluster of at least MIN_CLUSTER_SIZE, or none if `cohort` is too small for two."""
    if (cluster_count := len(cohort) // MEAN_CLUSTER_SIZE) < 2:
        return []
    labels = vq(cohort, kmeans(cohort, cluster_count, iter=3, rng=0)[0])[0]
    return [labels == label for label in np.flatnonzero(np.bincount(labels) >= MIN_CLUSTER_SIZE)]
