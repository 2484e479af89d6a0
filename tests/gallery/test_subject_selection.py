"""Tests of which face is enrolled from a photo or a video that shows several."""

import cv2
import pytest
from conftest import COLLINS, HOPPER, compose_frame, run_cli, save_jpeg
from support.galleries import identify_names

import edgeface
from edgeface.common.errors import UsageError
from edgeface.demo import write_clip

FAMILY_PHOTO = compose_frame((HOPPER, 20, 40), (COLLINS, 350, 20))
BYSTANDER = (cv2.resize(HOPPER, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA), 490, 100)
LARGE_COLLINS = cv2.resize(COLLINS, None, fx=2.5, fy=2.5)


@pytest.fixture
def empty_gallery(gallery_factory):
    edgeface.remove_people("hopper", path := gallery_factory("sface"))
    return path


def identify_portraits(gallery):
    """Return the candidates' names for Hopper's portrait and for Collins's."""
    return [identify_names(save_jpeg(gallery.parent / "probe.jpg", image), gallery) for image in (HOPPER, COLLINS)]


def compose_close_up(top):
    """Return a frame with Collins in close-up, cropped above row `top`, and Hopper in the background."""
    return compose_frame((LARGE_COLLINS[top : top + 320, 60:540], 0, 0), BYSTANDER)


def test_video_subject_is_largest_face_even_if_truncated(empty_gallery, tmp_path):
    write_clip(tmp_path / "a.mp4", [compose_close_up(200)] * 4, frame_rate=3)
    assert edgeface.enroll(tmp_path / "a.mp4", empty_gallery, name="Subject").problems == []
    assert identify_portraits(empty_gallery) == [[], ["Subject"]]


def test_video_is_rejected_if_bystander_is_alone_in_most_frames(empty_gallery, tmp_path):
    blurred_close_up = compose_frame((cv2.blur(LARGE_COLLINS[100:420, 60:540], (25, 25)), 0, 0), BYSTANDER)
    write_clip(tmp_path / "a.mp4", [blurred_close_up] + [compose_frame(BYSTANDER)] * 4, frame_rate=3)
    (problem,) = edgeface.enroll(tmp_path / "a.mp4", empty_gallery, name="Subject").problems
    assert "behind a larger one at 0:00.0" in problem


def test_photo_bystander_is_not_enrolled_in_place_of_truncated_larger_face(empty_gallery, tmp_path):
    close_up = cv2.resize(COLLINS, None, fx=1.7, fy=1.7)[150:400]
    photo = save_jpeg(tmp_path / "a.jpg", compose_frame((close_up, 0, 0), (HOPPER[:, :200], 440, 50)))
    (problem,) = edgeface.enroll(photo, empty_gallery, name="Subject").problems
    assert "2 faces could be the subject" in problem


def test_photo_is_ambiguous_if_truncated_face_is_slightly_larger(empty_gallery, tmp_path):
    close_up = cv2.resize(HOPPER, None, fx=1.1, fy=1.1)[100:]
    photo = save_jpeg(tmp_path / "a.jpg", compose_frame((close_up, 0, 0), (COLLINS, 350, 20)))
    (problem,) = edgeface.enroll(photo, empty_gallery, name="Subject").problems
    assert "2 faces could be the subject" in problem


def test_poster_with_repeated_person_enrolls_one_face(empty_gallery, tmp_path):
    poster = save_jpeg(tmp_path / "a.jpg", compose_frame((COLLINS, 20, 20), (COLLINS[:, ::-1], 350, 20)))
    assert edgeface.enroll(poster, empty_gallery, name="Subject").added == 1


def test_group_photo_error_lists_face_numbers(empty_gallery, tmp_path):
    (problem,) = edgeface.enroll(save_jpeg(tmp_path / "a.jpg", FAMILY_PHOTO), empty_gallery, name="Subject").problems
    assert "(numbers 1, 2 of 2, from the left)" in problem
    assert "--face N" in problem


def test_face_option_enrolls_each_person_in_one_photo(empty_gallery, tmp_path):
    photo = save_jpeg(tmp_path / "a.jpg", FAMILY_PHOTO)
    assert edgeface.enroll(photo, empty_gallery, name="Left", face=1).added == 1
    assert run_cli("enroll", photo, "--name", "Right", "--face", 2, "--gallery", empty_gallery).returncode == 0
    assert identify_portraits(empty_gallery) == [["Left"], ["Right"]]


def test_face_number_above_face_count_is_reported(empty_gallery, tmp_path):
    result = edgeface.enroll(save_jpeg(tmp_path / "a.jpg", FAMILY_PHOTO), empty_gallery, name="Subject", face=3)
    assert result.problems == [f"{tmp_path / 'a.jpg'}: there is no face 3; the number of faces is 2"]


@pytest.mark.parametrize(("file_name", "face"), [("a.jpg", 0), ("a.jpg", -1), ("a.mp4", 1), ("a.csv", 1), (".", 1)])
def test_face_option_requires_one_photo_and_positive_number(tmp_path, file_name, face):
    with pytest.raises(UsageError, match="--face"):
        edgeface.enroll(tmp_path / file_name, tmp_path / "g.db", name="Subject", face=face)


@pytest.mark.parametrize("file_name", ["enrol-close-up.mp4", "long-screenshot.png", "poster.jpg", "no-end-marker.jpg"])
def test_real_subject_is_enrolled(shared_directory, empty_gallery, file_name):
    assert edgeface.enroll(shared_directory / "data/faults" / file_name, empty_gallery, name="A").problems == []
    photos = [shared_directory / f"data/signers/gallery/signer-{letter}/1.jpg" for letter in "ab"]
    assert [identify_names(photo, empty_gallery) for photo in photos] == [["A"], []]
