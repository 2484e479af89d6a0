"""Tests of the studies' score statistics, against precomputed examples and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve, top_k_accuracy_score

from edgeface.evaluation.scoring.confidence_intervals import estimate_clustered_proportion, estimate_proportion
from edgeface.evaluation.scoring.score_statistics import (
    NO_SCORE,
    compute_d_prime,
    compute_roc,
    compute_threshold,
    compute_wasserstein_distance,
    cross_validate_pairs,
    find_best_threshold,
    rank_mates,
)

scores_with_ties = st.lists(st.integers(-6, 6), min_size=1, max_size=40).map(lambda scores: np.array(scores, float))


@given(scores_with_ties, scores_with_ties, st.sampled_from([0.001, 0.1, 0.25, 0.5]))
def test_accept_rates_and_thresholds_match_scikit_learn(genuine_scores, impostor_scores, target_fpr):
    scores = np.concatenate([genuine_scores, impostor_scores])
    is_genuine = np.arange(len(genuine_scores) + len(impostor_scores)) < len(genuine_scores)
    expected_fpr, expected_tpr, _ = roc_curve(is_genuine, scores, drop_intermediate=False)
    for fpr, tpr in zip(*compute_roc(genuine_scores, impostor_scores), strict=True):
        assert tpr == pytest.approx(expected_tpr[expected_fpr <= fpr + 1e-9].max())
    assert (genuine_scores > compute_threshold(impostor_scores, target_fpr)).mean() == pytest.approx(
        expected_tpr[expected_fpr <= target_fpr].max()
    )
    max_correct_count = (expected_tpr * len(genuine_scores) + (1 - expected_fpr) * len(impostor_scores)).max()
    assert ((scores > find_best_threshold(scores, is_genuine)) == is_genuine).sum() == pytest.approx(max_correct_count)


def test_fold_is_evaluated_at_threshold_fitted_on_remaining_folds():
    # Each fold's accuracy is 100% at its own threshold (0.7 or 0.3), and 50% at the other fold's.
    scores, is_genuine = np.array([0.8, 0.6, 0.4, 0.2]), np.array([True, False, True, False])
    assert cross_validate_pairs(scores, is_genuine, np.array([0, 0, 1, 1])).tolist() == [True, False, False, True]


def test_pair_without_face_is_never_accepted():
    genuine_scores, impostor_scores = np.array([0.9, NO_SCORE]), np.array([0.1, NO_SCORE])
    assert [rates.tolist() for rates in compute_roc(genuine_scores, impostor_scores)] == [[0, 0.5], [0.5, 0.5]]
    scores, is_genuine = np.tile([*genuine_scores, *impostor_scores], 2), np.tile([True, True, False, False], 2)
    assert cross_validate_pairs(scores, is_genuine, np.repeat([0, 1], 4)).tolist() == [True, False, True, True] * 2


@given(st.integers(0, 2**32 - 1))
def test_ranks_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores, mate_indices = rng.normal(size=(20, 12)), rng.integers(12, size=20)
    ranks = rank_mates(scores, mate_indices)[0]
    for rank in (1, 5, 10):
        assert (ranks <= rank).mean() == top_k_accuracy_score(mate_indices, scores, k=rank, labels=range(12))


def test_tied_or_absent_mate_does_not_get_rank_one():
    scores = np.array([[0.5, 0.5, 0.1], [0.2, 0.9, 0.1], [0.3, 0.4, NO_SCORE], [0.3, 0.4, 0.1]])
    ranks, mated_scores, non_mated_scores = rank_mates(scores, np.array([0, 1, 2, -1]))
    assert ranks.tolist() == [2, 1, np.inf, np.inf]
    assert (mated_scores.tolist(), non_mated_scores.tolist()) == ([0.5, 0.9, NO_SCORE, NO_SCORE], [0.5, 0.2, 0.4, 0.4])


def test_d_prime_and_wasserstein_distance_match_precomputed_values():
    assert compute_d_prime(np.array([3.0, 4, 5]), np.array([-7.0, 0, 7])) == pytest.approx(4 / 5)
    assert compute_d_prime(np.ones(3), np.ones(3)) is None
    assert compute_wasserstein_distance(np.array([0.0, 1, 3]), np.array([5.0, 6, 8])) == pytest.approx(5)
    assert compute_wasserstein_distance(np.array([0.0, 0]), np.array([-1.0, 1])) == pytest.approx(
        1
    )  # These two have equal means.
    assert compute_wasserstein_distance(np.ones(3), np.empty(0)) is None


@pytest.mark.parametrize("hit_count", [0, 7, 20])
def test_repeated_trials_of_one_person_do_not_narrow_confidence_interval(hit_count):
    hits, people, expected = np.arange(20) < hit_count, np.arange(20), estimate_proportion(hit_count, 20)
    for repeat_count in (1, 50):
        actual = estimate_clustered_proportion(hits.repeat(repeat_count), people.repeat(repeat_count))
        assert (actual.value, actual.low, actual.high) == pytest.approx((expected.value, expected.low, expected.high))


def test_confidence_interval_covers_true_rate_when_hit_rate_varies_by_person():
    rng, people = np.random.default_rng(0), np.arange(30).repeat(20)
    estimates = [
        estimate_clustered_proportion(rng.random(600) < rng.beta(2, 0.5, 30)[people], people) for _ in range(200)
    ]
    assert np.mean([estimate.low <= 0.8 <= estimate.high for estimate in estimates]) >= 0.92
