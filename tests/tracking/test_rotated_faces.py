"""Tests of detecting, aligning, tracking and blurring faces at any roll."""

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, get_final_events, save_jpeg
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeface
from edgeface.demo import write_clip
from edgeface.inference.packs import load_pack
from edgeface.redaction.planner import RedactionPlanner
from edgeface.tracking.processor import FrameProcessor
from edgeface.vision.aligner import build_displacement, estimate_misalignment
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face, compute_intersection_over_minimum
from edgeface.vision.quality import assess_quality
from edgeface.vision.transforms import (
    build_square_transform,
    compose_transforms,
    compute_roll,
    fit_similarity,
    rotate_image,
    warp_crop,
)

FRAME_SIDE = 384


def make_rotated_frame(portrait, roll, downscale=2.0):
    """Return a frame with `portrait` at its centre, rotated anticlockwise by `roll` degrees."""
    frame = compose_frame((portrait, 400, 400), size=(1024, 1024))
    return warp_crop(
        frame,
        build_square_transform(400 + np.array(portrait.shape[1::-1]) / 2, downscale * FRAME_SIDE, FRAME_SIDE, -roll),
        FRAME_SIDE,
    )


def compute_angular_distance(roll, other_roll):
    return abs((roll - other_roll + 180) % 360 - 180)


@pytest.fixture(scope="module")
def finder(shared_directory):
    return FaceCropper(load_pack("sface", shared_directory / "models")).finder


@pytest.fixture(scope="module")
def alignment():
    finder = FaceCropper(load_pack("dlib")).finder
    return fit_similarity(finder.detect_in_photo(COLLINS)[0].points, finder.detector.layout)


@given(st.floats(-180, 180), st.integers(40, 300), st.integers(40, 300))
def test_rotate_image_keeps_all_corners_and_pixel_count(roll, width, height):
    image, matrix = rotate_image(np.zeros((height, width, 3), np.uint8), roll)
    corners = cv2.transform(np.array([[[0, 0], [width - 1, 0], [0, height - 1], [width - 1, height - 1.0]]]), matrix)[0]
    assert (corners > -1).all()
    assert (corners < image.shape[1::-1]).all()
    assert image.size < 1.03 * 3 * width * height
    assert compute_angular_distance(compute_roll(matrix), roll) < 1e-6


@given(st.floats(-20, 20), st.floats(-0.1, 0.1), st.floats(-6, 6), st.floats(-6, 6))
def test_aligner_estimates_small_misalignment(alignment, roll, log_scale, x_offset, y_offset):
    displacement = build_displacement(roll, log_scale, x_offset, y_offset)
    points = np.array([[[38, 52], [74, 52], [56, 92.0]]])
    estimate, baseline = (
        estimate_misalignment(COLLINS, transform)
        for transform in (compose_transforms(alignment, displacement), alignment)
    )
    assert estimate.upright_probability > 0.9
    assert (
        np.abs(
            cv2.transform(points, estimate.error_transform)
            - cv2.transform(points, compose_transforms(baseline.error_transform, displacement))
        ).max()
        < 4
    )


@given(st.floats(80, 280))
def test_aligner_detects_large_rotation_and_estimates_roll(alignment, roll):
    estimate = estimate_misalignment(COLLINS, compose_transforms(alignment, build_displacement(roll, 0, 0, 0)))
    assert estimate.upright_probability < 0.25  # Below this probability, every observation is unusable.
    assert compute_angular_distance(estimate.roll, roll) < 30


@settings(max_examples=15)
@given(st.floats(-180, 180))
def test_detect_in_box_finds_face_at_any_roll(finder, roll):
    upright_face = finder.detect_in_photo(make_rotated_frame(COLLINS, 0))[0]
    expected = upright_face.apply_transform(
        build_square_transform(np.full(2, FRAME_SIDE / 2), FRAME_SIDE, FRAME_SIDE, -roll)
    )
    (face,) = finder.detect_in_box(make_rotated_frame(COLLINS, roll), expected.box)
    assert np.abs(face.points - expected.points).max() < 0.12 * face.size


@pytest.mark.parametrize("roll", [30, 45, 60, 90, 180, 240, 315])
def test_rotated_enrolled_face_is_candidate_and_rotated_stranger_is_unknown(gallery_factory, tmp_path, roll):
    for name, portrait in (("hopper", HOPPER), ("stranger", COLLINS)):
        write_clip(tmp_path / f"{name}.mp4", [make_rotated_frame(portrait, roll)] * 85)
    enrolled_event, stranger_event = get_final_events(
        edgeface.replay([tmp_path / "hopper.mp4", tmp_path / "stranger.mp4"], gallery_factory("sface"))
    )
    assert (enrolled_event.candidates[0].person, stranger_event.decision) == ("hopper", "unknown")


def test_continuously_rotating_face_is_one_encounter(gallery_factory, tmp_path):
    write_clip(tmp_path / "fall.mp4", [make_rotated_frame(HOPPER, roll) for roll in range(0, 200, 3)])
    (event,) = get_final_events(edgeface.replay(tmp_path / "fall.mp4", gallery_factory("sface")))
    assert event.candidates[0].person == "hopper"
    assert event.end > 1.8


@pytest.mark.parametrize("roll", [25, 45, 135])
def test_rotated_face_in_photo_is_recognized(gallery_factory, tmp_path, roll):
    (event,) = edgeface.identify(
        save_jpeg(tmp_path / "photo.jpg", make_rotated_frame(HOPPER, roll, 1)), gallery_factory("sface")
    ).events
    assert event.candidates[0].person == "hopper"


def test_inverted_landmarks_make_observation_unusable(finder):
    (face,) = finder.detect_in_photo(COLLINS)
    inverted_face = Face(face.box, 2 * face.center - face.points, face.confidence)
    quality = assess_quality(COLLINS, finder._correct_alignment(COLLINS, inverted_face)[0], finder.detector.layout)[0]
    assert not quality.is_usable
    assert "landmarks" in quality.reasons


@pytest.mark.parametrize("roll", [45, 90, 225])
def test_rotated_bystander_is_blurred_in_every_frame(finder, roll):
    frame, planner = make_rotated_frame(COLLINS, roll, 3), RedactionPlanner(finder, [])
    box = (
        finder.detect_in_photo(make_rotated_frame(COLLINS, 0, 3))[0]
        .apply_transform(build_square_transform(np.full(2, FRAME_SIDE / 2), FRAME_SIDE, FRAME_SIDE, -roll))
        .box
    )
    planner.add_frames((frame_index, frame_index / 30, frame) for frame_index in range(20))
    coverages = [
        compute_intersection_over_minimum(box, np.array([overlay.blur_box for overlay in frame_overlays])).max()
        for frame_overlays in planner.iter_overlays()
    ]
    assert coverages == pytest.approx([1] * 20, abs=0.01)


@pytest.mark.parametrize("roll", range(60, 330, 30))
def test_rotated_face_of_100_pixels_is_found_within_two_scan_points(finder, shared_directory, roll):
    face_size = finder.detect_in_photo(make_rotated_frame(COLLINS, 0, 1))[0].size
    frame = compose_frame((make_rotated_frame(COLLINS, roll, face_size / 115), 900, 300), size=(1920, 1080))
    processor = FrameProcessor(FaceCropper(load_pack("sface", shared_directory / "models")))
    for scan_point in (5, 6):
        processor.process_frame(30 * scan_point, scan_point, lambda: frame, scan_point)
    assert processor.has_visible_faces


@pytest.mark.parametrize(("frame_rate", "is_time_lapse"), [(1, False), (30, True)])
@pytest.mark.parametrize("roll", [90, 270])
def test_rotated_bystander_in_one_sparse_frame_is_blurred(finder, roll, frame_rate, is_time_lapse):
    frame, planner = make_rotated_frame(COLLINS, roll, 3), RedactionPlanner(finder, [], is_time_lapse)
    planner.add_frames([(0, 0.0, np.zeros_like(frame)), (1, 1 / frame_rate, frame)])
    face_box = (
        finder.detect_in_photo(make_rotated_frame(COLLINS, 0, 3))[0]
        .apply_transform(build_square_transform(np.full(2, FRAME_SIDE / 2), FRAME_SIDE, FRAME_SIDE, -roll))
        .box
    )
    blur_boxes = np.reshape([overlay.blur_box for overlay in list(planner.iter_overlays())[1]], (-1, 4))
    assert compute_intersection_over_minimum(face_box, blur_boxes).max(initial=0) > 0.9
