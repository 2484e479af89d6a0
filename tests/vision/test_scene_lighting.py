"""Tests of detecting and blurring a face in night scenes, backlight and fog."""

import cv2
import numpy as np
import pytest
from conftest import HOPPER, compose_frame, get_final_events
from hypothesis import given
from hypothesis import strategies as st
from support.lighting import LIGHTINGS, relight_frame

import edgeface
from edgeface.demo import write_clip
from edgeface.inference.packs import load_pack
from edgeface.redaction.blurring import detect_large_faces, make_thumbnail
from edgeface.redaction.planner import RedactionPlanner
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.tone_mapping import tone_map_scene

SCENE = compose_frame((HOPPER, 620, 200), size=(960, 540))


@pytest.fixture(scope="module")
def finder(shared_directory):
    return FaceCropper(load_pack("sface", shared_directory / "models")).finder


@pytest.fixture(scope="module")
def face(finder):
    return finder.detect_in_photo(SCENE)[0]


@pytest.fixture(params=LIGHTINGS)
def frame(request, face):
    return relight_frame(SCENE, [(face.center, 0.8 * face.size)], request.param)


def count_boxes_around(point, boxes):
    return sum((box[:2] < point).all() and (point < box[2:]).all() for box in boxes)


def test_scan_finds_face(finder, frame, face):
    detections = finder.detect_in_regions(frame, [finder.compute_region(proposal) for proposal in finder.scan(frame)])
    assert count_boxes_around(face.center, [detection.box for detection in detections]) == 1


def test_photo_detection_finds_face(finder, frame, face):
    assert count_boxes_around(face.center, [detection.box for detection in finder.detect_in_photo(frame)]) == 1


def test_annotated_copy_blurs_face(finder, frame, face):
    planner = RedactionPlanner(finder, [])
    planner.add_frames([(0, 0.0, frame)])
    assert count_boxes_around(face.center, [overlay.blur_box for overlay in next(planner.iter_overlays())])


def test_excerpt_detects_large_face(finder, frame, face):
    thumbnail = make_thumbnail(frame)
    assert count_boxes_around(face.center * len(thumbnail) / len(frame), detect_large_faces(finder, thumbnail, 0))


@pytest.mark.parametrize("pack", ["dlib", "sface"])
def test_face_in_flashing_beam_is_candidate(gallery_factory, tmp_path, pack):
    scene, faces = compose_frame((HOPPER, 400, 50)), [(np.array([510, 160]), 130)]
    frames = [relight_frame(scene, faces, name) for name in ("narrow beam, black surround", "blue flash")]
    write_clip(tmp_path / "night.mp4", [frames[index // 8 % 2] for index in range(24)])
    events = get_final_events(edgeface.replay(tmp_path / "night.mp4", gallery_factory(pack)))
    assert {candidate.person for event in events for candidate in event.candidates} == {"hopper"}


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 255))
def test_tone_mapping_preserves_shape_and_type(width, height, max_level):
    image = cv2.convertScaleAbs(cv2.resize(HOPPER, (width, height)), alpha=max_level / 255)
    result = tone_map_scene(image)
    assert (result.shape, result.dtype) == (image.shape, np.uint8)


def test_lamp_does_not_lower_confidence_of_nearby_dark_face(finder):
    scene = compose_frame((cv2.resize(HOPPER, None, fx=0.5, fy=0.5), 620, 200), size=(1280, 720))
    face = finder.detect_in_photo(scene)[0]
    frames = [relight_frame(scene, faces, "dark, beside a lamp") for faces in ([], [(face.center, face.size)])]
    confidence, confidence_with_lamp = (
        max((item.confidence for item in finder.scan(frame) if count_boxes_around(face.center, [item.box])), default=0)
        for frame in frames
    )
    assert confidence_with_lamp > 0.8 * confidence > 0
