"""Tests of which observations of a track are reported and cropped, given their qualities and appearances."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgeface.tracking.best_shot import BestShotSelector, BestShotSettings
from edgeface.tracking.stacking import StackingSettings
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality

STEP_SECONDS, NO_STACKING = 0.125, StackingSettings(max_quality=0)
FACE = Face(np.array([0, 0, 40, 40.0]), np.array([[10, 10], [30, 10], [20, 20], [12, 30], [28, 30.0]]), 1)
FAKE_CROPPER = SimpleNamespace(
    finder=SimpleNamespace(detector=SimpleNamespace(layout=None)),
    crop_and_check_occlusion=lambda image, _, quality: (quality, image),
)


@pytest.fixture(autouse=True)
def _quality_assessment_stub(monkeypatch):
    """A stub that reads the quality score from `image[0, 0]` and the appearance vector from `image[1]`."""
    monkeypatch.setattr(
        "edgeface.tracking.best_shot.assess_quality", lambda image, *_: (Quality(image[0, 0], ()), image[1])
    )


def select_samples(scores, angles=None, **settings):
    """Return the samples of a track with one quality in `scores` for each step. None is a step without the face.

    Each appearance is the unit vector at the corresponding one of `angles`, in radians.
    """
    selector = BestShotSelector(
        0, FAKE_CROPPER, BestShotSettings(stacking=NO_STACKING, **{"replacement_quality_ratio": 1} | settings)
    )
    samples = []
    for step, (score, angle) in enumerate(zip(scores, angles or [0] * len(scores), strict=True)):
        if score is not None:
            samples += selector.add_observation(
                np.array([[score, 0], [np.cos(angle), np.sin(angle)]]), FACE, step, step * STEP_SECONDS, False
            )
        samples += selector.close_window_if_due(step * STEP_SECONDS)
    return samples + selector.finish()


def get_cropped_frames(samples):
    return [sample.observation.frame_index for sample in samples if sample.crop is not None]


def get_discontinuity_frames(samples):
    return [sample.observation.frame_index for sample in samples if sample.after_discontinuity]


def test_each_window_reports_its_best_observation_and_first_window_is_short():
    samples = select_samples([0.5, 0.6, 0.5, 0.7, 0.6])
    assert [
        (sample.observation.frame_index, sample.observation_count, sample.start, sample.end) for sample in samples
    ] == [
        (1, 2, 0, STEP_SECONDS),
        (3, 3, 2 * STEP_SECONDS, 4 * STEP_SECONDS),
    ]


def test_lower_quality_samples_are_cropped_only_at_crop_interval_and_track_end():
    samples = select_samples([0.9] * 2 + [0.5] * 21)
    assert get_cropped_frames(samples) == [0, 14, 20]
    assert sum(sample.observation_count for sample in samples) == 23


def test_last_usable_sample_is_cropped_when_unusable_samples_follow():
    assert get_cropped_frames(select_samples([0.5] * 2 + [0.25] * 6 + [0.1] * 6)) == [0, 5]


def test_gap_is_discontinuity_and_preceding_window_is_resubmitted():
    samples = select_samples([0.9] * 2 + [0.5] * 3 + [None] * 5 + [0.5] * 2)
    assert (get_cropped_frames(samples), get_discontinuity_frames(samples)) == ([0, 2, 10], [0, 10])


def test_appearance_change_is_discontinuity_only_for_stable_face():
    assert get_discontinuity_frames(select_samples([0.6] * 10, [0] * 6 + [0.65] * 4)) == [0, 6]
    assert get_discontinuity_frames(select_samples([0.6] * 10, [0, 0.5, 0, 0.5, 0, 0.5, 1.15, 0.65, 1.15, 0.65])) == [0]


def test_sudden_quality_drop_is_discontinuity_and_gradual_drop_is_not():
    assert get_discontinuity_frames(select_samples([0.7] * 5 + [0.05] * 3)) == [0, 5]
    assert get_discontinuity_frames(select_samples(np.linspace(0.7, 0.05, 20).tolist())) == [0]


def test_settings_control_window_duration_max_gap_and_crop_interval():
    assert [
        sample.observation_count for sample in select_samples([0.5] * 8, first_window_duration=0.3, window_duration=0.3)
    ] == [4, 4]
    assert get_discontinuity_frames(select_samples([0.5] * 2 + [None] * 5 + [0.5] * 2, max_gap=1)) == [0]
    assert get_cropped_frames(select_samples([0.9] * 2 + [0.5] * 12, crop_interval=0.5)) == [0, 5, 11]


def test_window_prefers_latest_observation_of_similar_quality_except_after_discontinuity():
    samples = select_samples([0.7, 0.69, 0.7, 0.69, 0.68, 0.7, 0.69, 0.5], replacement_quality_ratio=0.95)
    assert [sample.observation.frame_index for sample in samples if not sample.is_resubmission] == [0, 4, 6]
