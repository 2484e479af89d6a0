"""Tests of registering and averaging low-quality observations of a face."""

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER

from edgeface.inference.packs import load_pack
from edgeface.tracking.best_shot import BestShotSelector
from edgeface.tracking.stacking import ObservationStack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality

LOW_QUALITY, STEP_SECONDS = Quality(0.4, ()), 0.12


@pytest.fixture(scope="module")
def cropper():
    return FaceCropper(load_pack("dlib"))


@pytest.fixture(scope="module")
def faces(cropper):
    """The face in each portrait, keyed by the portrait's `id`."""
    return {id(photo): cropper.finder.detect_in_photo(photo)[0] for photo in (COLLINS, HOPPER)}


def make_noisy_observation(photo, faces, rng, noise_std=12):
    """Return a small, noisy (image, face) with random roll, scale and position, and about 1 pixel of landmark error."""
    face = faces[id(photo)]
    matrix = cv2.getRotationMatrix2D(face.center.tolist(), rng.normal(0, 5), 60 / face.size * rng.uniform(0.95, 1.05))
    matrix[:, 2] += 80 - face.center + rng.normal(0, 4, 2)
    image, face = cv2.warpAffine(cv2.GaussianBlur(photo, (0, 0), 1), matrix, (160, 160)), face.apply_transform(matrix)
    image = (image + rng.normal(0, noise_std, (160, 160, 1))).clip(0, 255).astype(np.uint8)
    return image, Face(face.box, face.points + rng.normal(0, 0.7, (5, 2)), 0.85)


def stack_observations(cropper, observations, quality=LOW_QUALITY, step_seconds=STEP_SECONDS):
    """Return the mean crop of `observations`, with the last one as the reference."""
    stack = ObservationStack(cropper)
    for index, (image, face) in enumerate(observations):
        stack.add_observation(image, face, quality, index * step_seconds)
    return stack.compute_mean_crop((len(observations) - 1) * step_seconds)


def test_stacking_registers_moving_face_and_reduces_noise(cropper, faces):
    rng = np.random.default_rng(0)
    observations = [make_noisy_observation(COLLINS, faces, rng) for _ in range(8)]
    clean_crop = cropper.crop_face(cv2.GaussianBlur(COLLINS, (0, 0), 1.3), faces[id(COLLINS)])
    single_error, stacked_error = (
        cv2.norm(crop, clean_crop)
        for crop in (cropper.crop_face(*observations[-1]), stack_observations(cropper, observations))
    )
    assert stacked_error < 0.6 * single_error


def test_observations_of_another_person_are_excluded(cropper, faces):
    rng = np.random.default_rng(1)
    inliers, outliers = ([make_noisy_observation(photo, faces, rng) for _ in range(3)] for photo in (COLLINS, HOPPER))
    assert np.array_equal(stack_observations(cropper, outliers + inliers), stack_observations(cropper, inliers))
    assert stack_observations(cropper, outliers + inliers[:1]) is None


def test_every_second_mean_crop_is_flipped(cropper, faces):
    stack, rng = ObservationStack(cropper), np.random.default_rng(3)
    for index in range(3):
        stack.add_observation(*make_noisy_observation(COLLINS, faces, rng), LOW_QUALITY, index * STEP_SECONDS)
    first_crop, second_crop, third_crop = (stack.compute_mean_crop(STEP_SECONDS) for _ in range(3))
    assert np.array_equal(first_crop, second_crop[:, ::-1])
    assert np.array_equal(first_crop, third_crop)


def test_observations_above_max_quality_or_max_age_are_not_stacked(cropper, faces):
    observations = [make_noisy_observation(COLLINS, faces, np.random.default_rng(seed)) for seed in range(3)]
    assert stack_observations(cropper, observations, Quality(0.95, ())) is None
    assert stack_observations(cropper, observations, step_seconds=1.5) is None


@pytest.mark.parametrize("is_near_other_track", [False, True])
def test_crop_is_single_frame_and_stacking_is_disabled_near_other_track(cropper, faces, is_near_other_track):
    rng, selector, samples = np.random.default_rng(2), BestShotSelector(0, cropper), []
    observations = [make_noisy_observation(COLLINS, faces, rng) for _ in range(8)]
    for index, (image, face) in enumerate(observations):
        samples += selector.add_observation(
            image, face, index, index * STEP_SECONDS, is_near_other_track
        ) + selector.close_window_if_due(index * STEP_SECONDS)
    best_shots = [sample for sample in samples if sample.crop is not None]
    assert all(
        np.array_equal(shot.crop, cropper.crop_face(*observations[shot.observation.frame_index])) for shot in best_shots
    )
    assert any(shot.stacked_crop is not None for shot in best_shots) != is_near_other_track
