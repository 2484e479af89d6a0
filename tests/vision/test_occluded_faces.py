"""Tests of occlusion, shadows and camera adaptation, on real photos."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from conftest import run_cli, save_jpeg

import edgeface
from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.storage.database import Gallery
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.photo_subject import load_subject
from edgeface.vision.synthetic_occlusion import add_mask, add_sunglasses


@pytest.fixture(autouse=True)
def _models_environment(shared_directory, monkeypatch):
    monkeypatch.setenv("EDGEFACE_MODELS", str(shared_directory / "models"))


@pytest.fixture(scope="module")
def cropper(shared_directory):
    return FaceCropper(load_pack("sface", shared_directory / "models"))


def list_first_photos(directory, person_count):
    """Return the first photo of each of the first `person_count` people in `directory`."""
    return [min(person.iterdir()) for person in sorted(directory.iterdir())[:person_count]]


def assess_photo(cropper, path):
    """Return the occlusion-adjusted quality of the subject of the photo at `path`."""
    subject = load_subject(path, cropper.finder)
    return cropper.crop_and_check_occlusion(subject.image, subject.face, subject.quality)[0]


def load_occluded_photo(cropper, path, *occluders, seed=1):
    """Return the photo at `path` with `occluders` drawn in test styles, on which no model was fitted."""
    image, points = read_photo(path), load_subject(path, cropper.finder).face.points
    if "mask" in occluders:
        image = add_mask(image, points, cropper.finder.detector.layout, "testing", np.random.default_rng(seed))[0]
    if "sunglasses" in occluders:
        image = add_sunglasses(image, points, "testing", np.random.default_rng(seed))[0]
    return image


def test_occlusion_is_detected_for_real_masks_and_not_for_unoccluded_faces(shared_directory, cropper):
    unoccluded_qualities, masked_qualities = (
        [assess_photo(cropper, path) for path in list_first_photos(shared_directory / "data/mfr2" / subset, 20)]
        for subset in ("bare", "masked")
    )
    assert not any(quality.occlusion for quality in unoccluded_qualities)
    assert sum(quality.reasons[:1] == ("mouth_covered",) for quality in masked_qualities) >= 18
    assert max(quality.score for quality in masked_qualities if quality.occlusion) < 0.7


@pytest.mark.parametrize(("occluder", "reason"), [("mask", "mouth_covered"), ("sunglasses", "eyes_covered")])
def test_identical_occluder_does_not_cause_false_matches(shared_directory, cropper, tmp_path, occluder, reason):
    photos = list_first_photos(shared_directory / "data/mfr2/bare", 17)[1:]
    for index, path in enumerate(photos):
        save_jpeg(
            tmp_path / ("enrolled" if index < 4 else "strangers") / f"p{index}.jpg",
            load_occluded_photo(cropper, path, occluder),
        )
    assert edgeface.enroll(tmp_path / "enrolled", tmp_path / "g.db").added >= 3  # One photo is barely usable.
    events = edgeface.identify(tmp_path / "strangers", tmp_path / "g.db", fpir=0.05).events
    assert sum(reason in event.reasons for event in events) >= 10
    assert not any(event.candidates for event in events)


def test_face_with_mask_and_sunglasses_is_inconclusive(shared_directory, cropper, tmp_path):
    photos = list_first_photos(shared_directory / "data/mfr2/bare", 12)
    edgeface.enroll(photos[0], tmp_path / "g.db", name="m01")
    for index, path in enumerate(photos):
        save_jpeg(
            tmp_path / "hidden" / f"{index}.jpg", load_occluded_photo(cropper, path, "mask", "sunglasses", seed=index)
        )
    events = edgeface.identify(tmp_path / "hidden", tmp_path / "g.db").events
    occluded_events = [event for event in events if event.reasons[:2] == ("eyes_covered", "mouth_covered")]
    assert {event.decision for event in occluded_events} == {"inconclusive"}


def test_occluded_templates_raise_scores_and_rebuild_restores_missing_ones(shared_directory, tmp_path):
    dataset_directory, path = shared_directory / "data/mfr2", tmp_path / "g.db"
    for photo in list_first_photos(dataset_directory / "bare", 8):
        save_jpeg(tmp_path / "photos" / f"{photo.parent.name}.jpg", read_photo(photo))
    edgeface.enroll(tmp_path / "photos", path)

    def compute_genuine_scores():
        events = edgeface.identify(list_first_photos(dataset_directory / "masked", 8), path, fpir=1).events
        return [
            candidate.score
            for event in events
            for candidate in event.candidates
            if f"/{candidate.person}/" in event.source
        ]

    scores_with_occluded_templates = compute_genuine_scores()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE templates SET disguised = NULL WHERE photo > 1")
    assert np.mean(compute_genuine_scores()) < np.mean(scores_with_occluded_templates)
    edgeface.rebuild_gallery(path)
    with closing(Gallery(path)) as gallery:
        assert gallery.load_templates().occluded_embeddings.any(axis=2).all()


def test_adapt_writes_pack_compatible_with_existing_gallery(shared_directory, tmp_path):
    """The simulated camera films through a window, which adds the same reflection to every image."""
    identity_images = [sorted(person.iterdir()) for person in sorted((shared_directory / "data/lfw/test").iterdir())]
    reflection = read_photo(identity_images[-1][0])
    for person_index, paths in enumerate([paths for paths in identity_images if len(paths) > 2][:23]):
        for image_index, image in enumerate(map(read_photo, paths[:3])):
            camera_image = (0.6 * image + 0.4 * reflection).astype(np.uint8) if image_index else image
            save_jpeg(tmp_path / "faces" / str(person_index) / f"{image_index}.jpg", camera_image[50:200, 60:190])
    result = run_cli("adapt", tmp_path / "faces", "--out", tmp_path / "pack")
    assert "Use the result" in result.stdout, result.stdout + result.stderr
    edgeface.enroll(tmp_path / "faces/0/0.jpg", tmp_path / "g.db")
    adapted_match, baseline_match = (
        edgeface.identify(tmp_path / "faces/0/1.jpg", tmp_path / "g.db", pack=pack, fpir=1).events[0].candidates[0]
        for pack in (tmp_path / "pack/sface.toml", "sface")
    )
    assert adapted_match.score != baseline_match.score
    with pytest.raises(edgeface.EdgefaceError, match=r"at least 20 people.*there are 0"):
        edgeface.adapt(tmp_path / "faces/0", tmp_path / "other")


def test_face_half_in_shadow_is_detected(shared_directory, cropper):
    """Without `brighten_shadows`, six of these faces are missed."""
    photos = sorted((shared_directory / "data/yaleb/side").glob("*/*"))
    assert sum(not cropper.finder.detect_in_photo(read_photo(path)) for path in photos) <= 3
