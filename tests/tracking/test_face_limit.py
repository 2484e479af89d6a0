"""Tests of frames and photos with more faces than the limit."""

import cv2
import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg

import edgeface
from edgeface.inference.packs import load_pack
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS, FrameProcessor, ProcessorSettings
from edgeface.tracking.samples import FaceSample
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import load_detector
from edgeface.vision.face_finder import FaceFinder

SMALL_PORTRAIT = cv2.resize(COLLINS, (150, 150), interpolation=cv2.INTER_AREA)
CROWD_IMAGE = compose_frame((SMALL_PORTRAIT, 10, 60), (HOPPER, 200, 50), (SMALL_PORTRAIT, 460, 60))


@pytest.mark.parametrize(("max_faces", "track_count", "overflow_step_count"), [(3, 3, 0), (1, 1, 4)])
def test_frame_over_face_limit_keeps_largest_faces_and_counts_overflow(max_faces, track_count, overflow_step_count):
    processor = FrameProcessor(FaceCropper(load_pack("dlib")), ProcessorSettings(max_faces=max_faces))
    updates = [
        update
        for step in range(4)
        for update in processor.process_frame(step, step * ANALYSIS_STEP_SECONDS, lambda: CROWD_IMAGE)
    ] + processor.finish()
    left_edges = {sample.track_id: sample.observation.box[0] for sample in updates if isinstance(sample, FaceSample)}
    assert (len(left_edges), processor.overflow_step_count) == (track_count, overflow_step_count)
    assert any(200 < left < 300 for left in left_edges.values())


def test_photo_over_face_limit_keeps_largest_faces_and_reports_problem(tmp_path, gallery, monkeypatch):
    for module in ("vision.face_finder", "runtime.photo_search"):
        monkeypatch.setattr(f"edgeface.{module}.MAX_PHOTO_FACES", 2)
    result = edgeface.identify(save_jpeg(tmp_path / "crowd.jpg", CROWD_IMAGE), gallery)
    assert result.events[0].candidates[0].person == "hopper"
    assert len(result.events) == 2
    assert "crowd.jpg: more faces than the limit of 2" in result.problems[0]


class DuplicatingDetector:
    """A detector wrapper that repeats the largest face in each scan, as detection at many scales would."""

    def __init__(self, detector):
        self._detector = detector

    def __getattr__(self, name):
        return getattr(self._detector, name)

    def detect(self, images, *args):
        detections = self._detector.detect(images, *args)
        if images[0].shape[0] == images[0].shape[1]:  # A square input is a region detection.
            return detections
        return [faces + sorted(faces, key=lambda face: -face.size)[:1] * 8 for faces in detections]


@pytest.mark.parametrize(("max_faces", "expected_overflow"), [(2, True), (3, False)])
def test_duplicate_proposals_count_once_towards_face_limit(monkeypatch, max_faces, expected_overflow):
    monkeypatch.setattr("edgeface.vision.face_finder.MAX_PHOTO_FACES", max_faces)
    faces, has_overflow = FaceFinder(
        DuplicatingDetector(load_detector(load_pack("dlib")))
    ).detect_in_photo_with_overflow(CROWD_IMAGE)
    assert (len(faces), has_overflow) == (max_faces, expected_overflow)
