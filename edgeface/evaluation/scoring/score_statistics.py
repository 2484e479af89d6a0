"""Statistics of similarity scores. Higher is more similar, and minus infinity marks a face that was not compared."""

import math

import numpy as np
from scipy import stats

from edgeface.common.arrays import Array

NO_SCORE = -math.inf


def compute_threshold(impostor_scores: Array, false_accept_rate: float) -> float:
    """Return the lowest threshold that at most the fraction `false_accept_rate` of `impostor_scores` exceed."""
    max_false_accepts = math.floor(false_accept_rate * len(impostor_scores) + 1e-9)
    return (
        float(np.sort(impostor_scores)[-1 - max_false_accepts])
        if max_false_accepts < len(impostor_scores)
        else NO_SCORE
    )


def compute_fraction_above(scores: Array, thresholds: Array) -> Array:
    """Return the fraction of `scores` that exceed each of `thresholds`."""
    fractions: Array = 1 - np.searchsorted(np.sort(scores), thresholds, "right") / max(len(scores), 1)
    return fractions


def compute_roc(genuine_scores: Array, impostor_scores: Array) -> tuple[Array, Array]:
    """Return the false accept rates in ascending order, and the highest genuine accept rate at each."""
    thresholds = np.unique([NO_SCORE, *impostor_scores])[::-1]
    return compute_fraction_above(impostor_scores, thresholds), compute_fraction_above(genuine_scores, thresholds)


def find_best_threshold(scores: Array, is_genuine: Array) -> float:
    """Return the threshold that maximises verification accuracy, midway between two adjacent `scores`."""
    unique_scores = np.unique(scores[scores > NO_SCORE])
    thresholds = np.concatenate([[NO_SCORE], (unique_scores[:-1] + unique_scores[1:]) / 2, unique_scores[-1:]])
    net_correct_accepts = (
        compute_fraction_above(scores[is_genuine], thresholds) * is_genuine.sum()
        - compute_fraction_above(scores[~is_genuine], thresholds) * (~is_genuine).sum()
    )
    return float(thresholds[net_correct_accepts.round().argmax()])


def cross_validate_pairs(scores: Array, is_genuine: Array, folds: Array) -> Array:
    """Return whether each pair is classified correctly, at the threshold that is best for the other `folds`."""
    is_correct = np.empty(len(scores), bool)
    for fold in np.unique(folds):
        test_mask = folds == fold
        is_correct[test_mask] = (
            scores[test_mask] > find_best_threshold(scores[~test_mask], is_genuine[~test_mask])
        ) == is_genuine[test_mask]
    return is_correct


def rank_mates(scores: Array, mate_columns: Array) -> tuple[Array, Array, Array]:
    """Return each probe's mate rank, mated score and highest non-mated score.

    `scores` has shape (probes, people), and `mate_columns` has the column of each probe's own person. In a tie, the
    mate gets the worse rank.
    """
    is_mate = mate_columns[:, None] == np.arange(scores.shape[1])
    mated_matrix, non_mated_matrix = np.where(is_mate, scores, NO_SCORE), np.where(is_mate, NO_SCORE, scores)
    mated_scores = mated_matrix.max(axis=1, initial=NO_SCORE)
    ranks = np.where(mated_scores > NO_SCORE, 1 + (non_mated_matrix >= mated_scores[:, None]).sum(axis=1), np.inf)
    return ranks, mated_scores, non_mated_matrix.max(axis=1, initial=NO_SCORE)


def compute_d_prime(scores_a: Array, scores_b: Array) -> float | None:
    """Return the mean of `scores_a` minus that of `scores_b`, in pooled standard deviations, or None if undefined."""
    if min(len(scores_a), len(scores_b)) < 2 or not (
        pooled_std := math.sqrt((scores_a.var(ddof=1) + scores_b.var(ddof=1)) / 2)
    ):
        return None
    return float((scores_a.mean() - scores_b.mean()) / pooled_std)


def compute_wasserstein_distance(scores_a: Array, scores_b: Array) -> float | None:
    """Return the Wasserstein distance between `scores_a` and `scores_b`, or None if either is empty."""
    return float(stats.wasserstein_distance(scores_a, scores_b)) if len(scores_a) and len(scores_b) else None
