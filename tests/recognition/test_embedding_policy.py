"""Tests of which of a track's crops the recognizer embeds."""

from dataclasses import replace

import numpy as np
import pytest
from support.embeddings import build_synthetic_index, fit_synthetic_calibration, generate_identities, simulate_embedding

from edgeface.recognition.embedding_policy import EmbeddingSettings
from edgeface.recognition.results import MatchCriteria
from edgeface.recognition.track_recognizer import RecognizerSettings, TrackRecognizer
from edgeface.tracking.samples import FaceSample, Observation, TrackEnded
from edgeface.vision.quality import Quality

IDENTITIES = generate_identities(np.random.default_rng(0), 51)
CANDIDATE, STRANGER = IDENTITIES[0], IDENTITIES[50]


def make_track_samples(identity, sample_count, quality=0.8):
    """Return samples 0.4 s apart, each with its embedding in place of a crop."""
    rng, samples = np.random.default_rng(1), []
    for step in range(sample_count):
        time, crop = 0.4 * step, simulate_embedding(rng, identity, quality)
        observation = Observation(step, time, (0, 0, 9, 9))
        samples.append(FaceSample(0, time, time + 0.3, 3, not step, observation, Quality(quality, ()), crop))
    return samples


def get_embedded_frames(samples, fpir=0.001, **settings):
    """Run a recognizer on `samples`, and return the frame indices of the crops that it embeds, in order."""
    frames, frame_by_crop_id = [], {id(sample.crop): sample.observation.frame_index for sample in samples}

    class RecordingEmbedder:
        """A fake embedder that returns its input and records each crop's frame index."""

        on_accelerator = False

        def extract_features(self, crops):
            frames.extend(frame_by_crop_id[id(crop)] for crop in crops)
            return np.array(crops)

    index = build_synthetic_index(np.random.default_rng(2), IDENTITIES[:50], fit_synthetic_calibration())
    recognizer = TrackRecognizer(
        index, RecordingEmbedder(), MatchCriteria(fpir), RecognizerSettings(embedding=EmbeddingSettings(**settings))
    )
    list(recognizer.process_updates([*samples, TrackEnded(0)]))
    return frames


def test_conclusive_encounter_is_rechecked_and_last_sample_is_embedded_only_for_candidate():
    assert get_embedded_frames(make_track_samples(STRANGER, 8)) == [0, 1, 5]
    assert get_embedded_frames(make_track_samples(CANDIDATE, 8)) == [0, 1, 5, 7]


def test_settings_control_recheck_interval_and_min_samples():
    assert get_embedded_frames(make_track_samples(STRANGER, 8), recheck_interval=1) == [0, 1, 4, 7]
    assert get_embedded_frames(make_track_samples(STRANGER, 5), min_samples=4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("identity", "is_novel", "expected_frames"),
    [(STRANGER, False, [0]), (STRANGER, True, [0, 1]), (CANDIDATE, False, [0, 1])],
)
def test_resubmission_is_embedded_if_novel_or_of_candidate(identity, is_novel, expected_frames):
    first_sample, second_sample = make_track_samples(identity, 2)
    assert (
        get_embedded_frames(
            [
                first_sample,
                replace(second_sample, crop=None),
                replace(second_sample.to_resubmission(), is_novel=is_novel),
            ]
        )
        == expected_frames
    )


def test_skipped_candidate_sample_is_embedded_only_if_another_person_follows():
    samples = make_track_samples(CANDIDATE, 4)
    assert get_embedded_frames([*samples[:3], replace(samples[3], after_discontinuity=True)]) == [0, 1, 3]
    assert get_embedded_frames(
        [*samples[:3], replace(make_track_samples(STRANGER, 4)[3], after_discontinuity=True)]
    ) == [0, 1, 3, 2]


def test_unusable_sample_is_embedded_only_in_measuring_run():
    samples = make_track_samples(STRANGER, 3, quality=0.1)
    assert (get_embedded_frames(samples), get_embedded_frames(samples, fpir=1)) == ([], [0])
