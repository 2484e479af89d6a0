"""Tests of the image shapes in which the detector receives photos."""

import numpy as np
import pytest
from conftest import HOPPER, compose_frame

from edgeface.inference.packs import load_pack
from edgeface.vision.detectors import load_detector
from edgeface.vision.face_finder import FaceFinder


@pytest.fixture
def detector(shared_directory, monkeypatch):
    """A detector that records the (height, width) of its inputs in `shapes`."""
    detector = load_detector(load_pack("sface", shared_directory / "models"))
    detect, detector.shapes = detector.detect, set()

    def record_and_detect(images, *arguments):
        detector.shapes.add(images[0].shape[:2])
        return detect(images, *arguments)

    monkeypatch.setattr(detector, "detect", record_and_detect)
    return detector


@pytest.mark.parametrize("top", [0, 1350, 1800, 4700])
def test_face_anywhere_in_long_screenshot_is_found_once_within_gpu_size_limit(detector, top):
    (face,) = FaceFinder(detector).detect_in_photo(compose_frame((HOPPER, 100, top), size=(480, 5000)))
    assert top < face.center[1] < top + len(HOPPER)
    assert max(map(max, detector.shapes)) <= 1920


def test_padding_gives_same_face_with_few_input_shapes(detector):
    photos = [compose_frame((HOPPER, 100, 50), size=(400 + 50 * index, 330 + 60 * index)) for index in range(6)]
    padded_faces = [FaceFinder(detector, pads_photos=True).detect_in_photo(photo) for photo in photos]
    assert detector.shapes == {(704, 704), (192, 192)}
    for photo, (padded_face,) in zip(photos, padded_faces, strict=True):
        (face,) = FaceFinder(detector).detect_in_photo(photo)
        assert np.abs(face.points - padded_face.points).max() < 0.02 * face.size
