"""Tests of the studies' protocol and matching methods, on synthetic data and without models."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeface import EdgefaceError
from edgeface.common.arrays import normalize_vectors
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups
from edgeface.evaluation.scoring.score_statistics import NO_SCORE
from edgeface.evaluation.studies.baselines import create_baseline
from edgeface.evaluation.studies.covariates import compare_scores, parse_conditions
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.identification import GallerySearcher, SearchOutcomes, compute_identification_rates
from edgeface.evaluation.studies.image_records import ImageRecord, split_records
from edgeface.evaluation.studies.scoring_methods import ScoringMethod, StudyGallery, create_cosine_scorer
from edgeface.evaluation.studies.sensitivity import align_affine, compute_tolerance, shift_landmark
from edgeface.vision.detectors import YuNet
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality


def make_observation(person, embedding, gray_image=None):
    return EmbeddedFace(person, Quality(0.9, ()), normalize_vectors(np.array(embedding, float)), gray_image, None)


def test_search_outcomes_match_precomputed_example():
    gallery = [make_observation("b", [3, 4]), make_observation("a", [1, 0]), make_observation("a", [0, 1])]
    people, probes = ["a", "b", "b"], [make_observation("a", [1, 0]), make_observation("b", [3, 4]), None]
    averaging_searcher = GallerySearcher(
        ScoringMethod("cosine", create_cosine_scorer), StudyGallery(gallery, use_mean_pooling=True)
    )
    outcomes = averaging_searcher.search_probes(people, probes)
    assert outcomes.ranks.tolist() == [2, 1, np.inf]
    assert [*outcomes.mated_scores[:2], *outcomes.stranger_scores[:2]] == pytest.approx([0.5, 1, 0.6, 0.7])
    rates = averaging_searcher.compute_rates(outcomes, DemographicGroups(None), 0.01).overall
    assert [rates[key].count for key in ("rank_1", "rank_5", "false_identifications", "missed_at_1%_fpir")] == [
        1,
        2,
        1,
        2,
    ]
    assert GallerySearcher(ScoringMethod("cosine", create_cosine_scorer), StudyGallery(gallery)).search_probes(
        people, probes
    ).ranks.tolist() == [
        1,
        1,
        np.inf,
    ]


@pytest.mark.parametrize(("search_count", "is_reported"), [(299, False), (300, True)])
def test_miss_rate_at_one_percent_fpir_requires_enough_non_mated_searches(search_count, is_reported):
    scores = np.linspace(0, 1, search_count)
    outcomes = SearchOutcomes(list(map(str, range(search_count))), np.ones(search_count), scores + 0.5, scores, scores)
    assert (
        compute_identification_rates(outcomes, DemographicGroups(None), None).overall["missed_at_1%_fpir"].value
        is not None
    ) == is_reported


def test_leave_one_out_equals_ignoring_mated_score_when_scores_are_independent():
    rng, people = np.random.default_rng(0), list("abcdefgh")
    gallery, probes = ([make_observation(person, rng.normal(size=4)) for person in people] for _ in range(2))
    outcomes = GallerySearcher(
        ScoringMethod("cosine", create_cosine_scorer, is_gallery_dependent=True), StudyGallery(gallery), "a"
    ).search_probes(people, probes)
    assert outcomes.stranger_scores == pytest.approx(outcomes.non_mated_scores)


def test_covariate_statistics_match_precomputed_example():
    def make_outcomes(mated_scores, non_mated_scores):
        return SearchOutcomes([], None, np.array(mated_scores), np.array(non_mated_scores), None)

    blur_effect = compare_scores(
        {
            "clean": make_outcomes([0.7, 0.8, 0.9], [0.2, 0.3, 0.4]),
            "blur": make_outcomes([0.4, 0.5, 0.6, NO_SCORE], [0.3, 0.4, 0.5, NO_SCORE]),
        }
    )["blur"]
    assert (blur_effect.mated.d_prime, blur_effect.non_mated.d_prime, blur_effect.wasserstein_shift) == pytest.approx(
        (3, -1, 0.4)
    )
    assert sum(blur_effect.difference.counts) == 3


def test_condition_names_are_normalized_and_deduplicated():
    assert parse_conditions(["Blur + sunglasses,dark", "sunglasses+blur", "clean"]) == [
        "clean",
        "sunglasses+blur",
        "dark",
    ]
    assert len(parse_conditions([])) == 1 + 5 + 10


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 8))
def test_gallery_and_probes_overlap_in_file_only_if_person_has_one_file(frame_counts, gallery_size):
    shots = [
        ImageRecord("a", Path(str(file_index)), None, frame)
        for file_index, frame_count in enumerate(frame_counts)
        for frame in range(frame_count) or [None]
    ]
    gallery_shots, probe_shots = split_records(shots, gallery_size)
    assert 0 < len(gallery_shots) <= gallery_size
    assert not set(gallery_shots) & set(probe_shots)
    assert len(frame_counts) == 1 or not {shot.path for shot in gallery_shots} & {shot.path for shot in probe_shots}
    assert probe_shots or len(shots) <= gallery_size or any(frame_counts[:-1])


@pytest.mark.parametrize(
    "name",
    ["eigenfaces", "fisherfaces", "lbph", "src", "knn", "svm", "wavelet", "wavelet:upper:rbio2.2:var:braycurtis"]
    + [f"wavelet:db2:{distance}" for distance in ("euclidean", "sqeuclidean", "manhattan")],
)
def test_baseline_distinguishes_synthetic_textures(name):
    rng = np.random.default_rng(0)
    textures = {
        str(scale): cv2.GaussianBlur(rng.normal(0, 40, (120, 120)), (0, 0), 0.4 * scale) * scale
        for scale in range(1, 7)
    }

    def simulate_observation(person):
        gray_image = (128 + textures[person] + rng.normal(0, 0.5, (120, 120))).clip(0, 255).astype(np.uint8)
        return make_observation(person, np.eye(7)[int(person)] + rng.normal(0, 0.05, 7), gray_image)

    searcher = GallerySearcher(
        create_baseline(name, None),
        StudyGallery([simulate_observation(person) for person in list(textures) * 4]),
        textures,
    )
    outcomes = searcher.search_probes(list(textures), [simulate_observation(person) for person in textures])
    assert outcomes.ranks.tolist() == [1] * 6
    assert (outcomes.mated_scores > outcomes.stranger_scores).all()


@pytest.mark.parametrize("name", ["haar", "lbph:upper", "wavelet:db99", "wavelet:std:var", "wavelet:"])
def test_unknown_baseline_is_rejected(name):
    with pytest.raises(EdgefaceError, match="--baseline"):
        create_baseline(name, None)


@pytest.fixture
def face():
    return Face(np.array([0.0, 0, 200, 200]), np.array([[40.0, 60], [160, 60], [90, 130], [60, 170], [140, 170]]), 1)


def test_landmark_offset_scales_with_eye_distance(face):
    shifted_face = shift_landmark(face, 2, 5, -10)
    assert (shifted_face.points - face.points).tolist() == [[0, 0], [0, 0], [10, -20], [0, 0], [0, 0]]


def test_exact_fit_has_no_residual(face):
    shifted_face, image = shift_landmark(face, 2, 5, -10), np.zeros((220, 220, 3), np.uint8)
    for channel, (x, y) in enumerate(shifted_face.points[:3].astype(int)):
        image[y - 4 : y + 5, x - 4 : x + 5, channel] = 255
    warped_image, warped_face = align_affine(YuNet.layout, image, shifted_face)
    for channel, point in enumerate(warped_face.points[:3]):
        assert np.argwhere(warped_image[..., channel] > 100).mean(axis=0)[::-1] == pytest.approx(point, abs=0.7)


def test_tolerance_is_limited_by_worst_direction():
    x_offsets, y_offsets = np.meshgrid(*[np.arange(-15, 16, 5)] * 2)
    margins = 1 - np.maximum(x_offsets, 0) / 12.4 - 0 * y_offsets
    assert [compute_tolerance(margins, fraction) for fraction in (0.9, 0.5, 0)] == [1, 6, 12]
    assert (compute_tolerance(0 * margins + 1, 0.9), compute_tolerance(margins - 1, 0)) == (15, None)
