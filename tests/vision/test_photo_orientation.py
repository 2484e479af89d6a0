"""Tests of photos that are sideways or upside down and have no EXIF orientation tag."""

import json
import math

import cv2
import numpy as np
import PIL.Image
import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg
from hypothesis import given
from hypothesis import strategies as st
from support.database import execute_sql

import edgeface
from edgeface.inference.packs import load_pack
from edgeface.media.images import decode_photo, read_photo
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.orientation import orient_photo, rotate_box


def save_rotated_image(path, image, quarter_turns):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.rot90(image, quarter_turns)).save(path, compress_level=0)
    return path


def get_candidate_names(photo, gallery):
    return [candidate.person for event in edgeface.identify(photo, gallery).events for candidate in event.candidates]


@given(st.integers(-4, 4), st.integers(0, 5), st.integers(0, 3))
def test_rotated_box_contains_same_pixels(quarter_turns, left, top):
    image = np.arange(63).reshape(7, 9)
    x0, y0, x1, y1 = rotate_box(np.array([left, top, left + 3, top + 2]), image, quarter_turns)
    assert np.array_equal(
        np.rot90(image, quarter_turns)[y0:y1, x0:x1], np.rot90(image[top : top + 2, left : left + 3], quarter_turns)
    )


def test_identify_is_rotation_invariant_and_reports_boxes_in_input_coordinates(any_gallery, tmp_path):
    image = compose_frame((HOPPER, 0, 10), size=(330, 270))
    paths = [save_rotated_image(tmp_path / f"{quarter_turns}.png", image, quarter_turns) for quarter_turns in range(4)]
    events = edgeface.identify(paths, any_gallery).events
    assert [event.candidates for event in events] == [events[0].candidates] * 4
    assert events[0].candidates[0].person == "hopper"
    for quarter_turns, event in enumerate(events):
        assert event.box == tuple(rotate_box(np.array(events[0].box), image, quarter_turns))


def test_enrollment_is_rotation_invariant(any_gallery, tmp_path):
    for quarter_turns in range(4):
        save_rotated_image(tmp_path / "photos" / "collins" / f"{quarter_turns}.png", COLLINS, quarter_turns)
    assert edgeface.enroll(tmp_path / "photos", any_gallery).added == 4
    rows = execute_sql(
        any_gallery, "SELECT region, box, embedding FROM photos JOIN templates ON photo = id WHERE id > 1"
    )
    assert rows == rows[:1] * 4


@pytest.fixture(scope="module")
def finder(shared_directory):
    return FaceCropper(load_pack("sface", shared_directory / "models")).finder


@pytest.mark.parametrize("dataset", ["lfw/fit", "fairface/fit", "mfr2/masked", "yaleb/side", "poses/probes"])
def test_upright_photos_are_not_rotated_and_most_inverted_photos_are(shared_directory, finder, dataset):
    paths = sorted(path for path in (shared_directory / "data" / dataset).rglob("*") if path.is_file())[1::14][:12]
    photos = list(map(read_photo, paths))
    assert [orient_photo(photo, finder).quarter_turns for photo in photos] == [0] * 12
    assert sum(orient_photo(cv2.flip(photo, -1), finder).quarter_turns == 2 for photo in photos) >= 10


def test_detection_runs_once_for_clearly_upright_photo(finder, monkeypatch):
    calls, detect_faces = [], finder.detect_in_photo_with_overflow
    monkeypatch.setattr(
        finder, "detect_in_photo_with_overflow", lambda image: calls.append(image) or detect_faces(image)
    )
    assert orient_photo(HOPPER, finder).image is HOPPER
    assert len(calls) == 1


def test_large_photo_is_rotated_at_full_resolution(finder, monkeypatch):
    monkeypatch.setattr("edgeface.vision.orientation._MAX_TRIAL_SIDE", 150)
    result = orient_photo(np.ascontiguousarray(np.rot90(HOPPER, -1)), finder)
    assert np.array_equal(result.image, HOPPER)
    assert np.array_equal(result.faces[0].points, finder.detect_in_photo(HOPPER)[0].points)


@pytest.mark.parametrize(("pack", "held_count"), [(None, 0), ("arcface", 0), (None, 1)])
def test_check_reports_inverted_stored_photo_and_rebuild_rotates_it(
    gallery_factory, shared_directory, tmp_path, monkeypatch, pack, held_count
):
    gallery, image = (
        gallery_factory("sface"),
        HOPPER if held_count else read_photo(shared_directory / "data/poses/gallery/g01.jpg"),
    )
    # Disable orientation detection and the aligner, so that the photo is stored upside down.
    with monkeypatch.context() as patch:
        patch.setattr("edgeface.vision.orientation.CLEARLY_UPRIGHT_SCORE", -math.inf)
        patch.setattr("edgeface.vision.face_finder.FaceFinder._align_faces", lambda _, image, faces, is_photo: faces)
        assert edgeface.enroll(save_rotated_image(tmp_path / "new.png", image, 2), gallery, name="Di").added == 1
    probe, first_photo_rows = (
        save_jpeg(tmp_path / "probe.jpg", image),
        execute_sql(gallery, "SELECT * FROM photos WHERE id = 1"),
    )
    assert "Di" not in get_candidate_names(probe, gallery)
    (problem,) = edgeface.check_gallery(gallery).problems
    assert problem.startswith("Di, photo")
    assert "upside down" in problem

    result = edgeface.rebuild_gallery(gallery, pack=pack)
    assert (result.photos, result.turned, len(result.problems)) == (2, 1, held_count)
    # Once upright, the photo is held if it matches another enrolled person.
    assert get_candidate_names(probe, gallery) == ["hopper" if held_count else "Di"]
    assert execute_sql(gallery, "SELECT * FROM photos WHERE id = 1") == first_photo_rows
    ((region, box),) = execute_sql(gallery, "SELECT region, box FROM photos WHERE id = 2")
    stored_photo = orient_photo(decode_photo(region), FaceCropper(load_pack("sface")).finder)
    assert (stored_photo.quarter_turns, stored_photo.faces[0].box.tolist()) == (
        0,
        pytest.approx(json.loads(box), abs=5),
    )
    assert not any("upside down" in problem for problem in edgeface.check_gallery(gallery).problems)
