"""Tests that labelled clips and cached samples are processed by the production pipeline and recognizer."""

from pathlib import Path

import numpy as np
import pytest
from conftest import COLLINS, HOPPER, save_jpeg

import edgeface
from edgeface.common.arrays import normalize_vectors
from edgeface.common.errors import InputError
from edgeface.evaluation.fitting.decisions import compute_min_fpir
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, SampleExtractor, build_sample_index
from edgeface.evaluation.studies.image_records import locate_person
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import load_pack
from edgeface.recognition.gallery_index import apply_fpir_budget
from edgeface.recognition.track_recognizer import FINAL_FPIR_BUDGET
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

# This clip has one track, whose person changes after 2 s and again after 4 s.
CLIP_WITH_CUTS = "data/faults/cut-to-another-person.mp4"


@pytest.fixture(scope="module")
def components(shared_directory):
    """The cropper, embedder and calibration of the `sface` pack."""
    pack = load_pack("sface", shared_directory / "models")
    return FaceCropper(pack), Embedder(pack), load_calibration(pack)


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_sample_from_clip_with_cuts_contains_one_person(shared_directory, components, is_calibrated):
    cropper, embedder, calibration = components
    (sample,) = SampleExtractor(cropper, embedder, calibration=calibration if is_calibrated else None)(
        ("a", shared_directory / CLIP_WITH_CUTS)
    )
    embeddings = normalize_vectors(sample.embeddings)
    assert len(embeddings) >= 4
    assert (embeddings @ embeddings.T).min() > 0.6  # The cosine across a cut is about 0.3.


def test_study_selects_frames_from_one_side_of_cut(shared_directory, components):
    shots, problem = locate_person("a", shared_directory / CLIP_WITH_CUTS, *components, seed=0)
    assert (len(shots) >= 4, problem) == (True, None)
    assert (
        max(shot.frame_index for shot in shots) - min(shot.frame_index for shot in shots) < 2.1 * 60
    )  # The clip is 60 fps.


def test_unreadable_clip_error_quotes_path_unchanged(components, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cam:1@door.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"^cam:1@door\.mp4: "):
        SampleExtractor(*components[:2])(("a", Path("cam:1@door.mp4")))


def test_lowest_fpir_of_photo_matches_identify(shared_directory, components, tmp_path):
    cropper, embedder, calibration = components
    sampler, models_directory = SampleExtractor(cropper, embedder, simulated_frame_count=0), shared_directory / "models"
    enrollment_path, probe_path = sorted(min((shared_directory / "data/yaleb/even").iterdir()).iterdir())[:2]
    edgeface.enroll(enrollment_path, tmp_path / "g.db", name="a", models=models_directory)
    (event,) = edgeface.identify(probe_path, tmp_path / "g.db", models=models_directory).events
    sample = sampler.embed_crops("a", probe_path, sampler.extract_crops("a", probe_path)[0])
    fpir = compute_min_fpir(sample, build_sample_index(sampler(("a", enrollment_path)), calibration))
    assert np.log10(fpir) == pytest.approx(np.log10(event.candidates[0].fpir), abs=0.05)


def test_lowest_fpir_includes_early_alert_that_better_samples_refute(components, tmp_path):
    cropper, embedder, calibration = components
    sampler = SampleExtractor(cropper, embedder, simulated_frame_count=0)
    (hopper,), (collins,) = (
        sampler((name, save_jpeg(tmp_path / f"{name}.jpg", image))) for name, image in (("h", HOPPER), ("c", COLLINS))
    )
    index, qualities = build_sample_index([hopper], calibration), np.array([0.9, 0.8, 0.5])

    def make_track_sample(*photos):
        return LabeledSample("x", 0, np.vstack([photo.embeddings for photo in photos]), qualities[: len(photos)])

    assert compute_min_fpir(make_track_sample(collins, collins, collins), index) == 1
    assert compute_min_fpir(make_track_sample(collins, collins, hopper), index) < 0.001
    mated_sample = make_track_sample(hopper, hopper)
    final_fpir = apply_fpir_budget(
        index.search(mated_sample.compute_fused_embedding(calibration))[0], FINAL_FPIR_BUDGET
    ).fpir
    assert (compute_min_fpir(mated_sample, index, "h"), compute_min_fpir(mated_sample, index, "c")) == (
        pytest.approx(final_fpir, rel=0.01, abs=0),
        1,
    )
