"""Tests of which faces `replay --annotate` blurs and which it boxes."""

from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, enroll_hopper
from support.database import execute_sql

import edgeface
from edgeface.demo import write_clip
from edgeface.redaction.planner import RedactionPlanner
from edgeface.reports.annotator import Annotator, draw_overlays
from edgeface.vision.face import Face
from edgeface.vision.face_finder import RegionOfInterest

FRAME_SIZE = (500, 200)
ENROLLED_HEAD, STRANGER_HEAD = (
    cv2.resize(head, (130, 130), interpolation=cv2.INTER_AREA) for head in (HOPPER, COLLINS)
)


def compute_similarity(frame, head, left, top):
    """Return how much facial detail of `head` is in `frame` at (`left`, `top`): near 1 if sharp, near 0 if blurred."""

    def extract_features(image):
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
        return (cv2.GaussianBlur(gray, None, 1) - cv2.GaussianBlur(gray, None, 4))[50:90, 45:85].ravel()

    frame_features, head_features = extract_features(frame[top : top + 130, left : left + 130]), extract_features(head)
    return frame_features @ head_features / (head_features @ head_features)


def has_candidate_box(frame):
    """Return whether `frame` has enough amber pixels to contain a candidate's box."""
    return (np.abs(frame - np.array([255, 190, 40])).max(axis=2) < 25).sum() > 500


def test_bystanders_are_blurred_in_every_frame_and_events_are_unchanged(shared_directory, tmp_path):
    """Check a clip in which two faces cross, a stranger replaces the candidate at a cut, and one shows for a frame."""
    heads_by_frame = [
        [(ENROLLED_HEAD, 10 + 8 * index, 40), (STRANGER_HEAD, 360 - 8 * index, 40)] for index in range(44)
    ]
    heads_by_frame += [[(ENROLLED_HEAD if index < 14 else STRANGER_HEAD, 360, 40)] for index in range(26)]
    heads_by_frame[-3].append((STRANGER_HEAD, 180, 10))
    write_clip(clip := tmp_path / "street.mov", [compose_frame(*heads, size=FRAME_SIZE) for heads in heads_by_frame])
    gallery, options = (
        enroll_hopper(tmp_path, models=shared_directory / "models"),
        {"models": shared_directory / "models"},
    )
    baseline = edgeface.replay(clip, gallery, **options)
    result = edgeface.replay(clip, gallery, annotate=tmp_path / "out", **options)
    assert [replace(event, stream="") for event in result.events] == [
        replace(event, stream="") for event in baseline.events
    ]
    (copy_path,) = (tmp_path / "out").iterdir()
    assert (copy_path.name, copy_path.stat().st_mode & 0o777, result.problems) == ("street.mp4", 0o600, [])
    with av.open(copy_path) as container:
        video_frames = list(container.decode(video=0))
    assert [frame.time for frame in video_frames] == pytest.approx([index / 30 for index in range(70)], abs=1e-3)
    frames = [frame.to_ndarray(format="rgb24") for frame in video_frames]
    for frame, heads in zip(frames, heads_by_frame, strict=True):
        assert all(compute_similarity(frame, *head) < 0.2 for head in heads if head[0] is STRANGER_HEAD)
    assert all(
        has_candidate_box(frames[index]) and compute_similarity(frames[index], *heads_by_frame[index][0]) > 0.8
        for index in (5, 6, 7, 8, 9, 42, 43, 44)
    )
    assert not any(map(has_candidate_box, frames[58:]))
    assert execute_sql(gallery, "SELECT count(*) FROM audit WHERE action = 'export'") == [(1,)]
    Annotator(tmp_path / "out", [clip], False)  # Overwriting an annotated copy is allowed, so this does not raise.


def test_face_stays_blurred_in_frames_without_a_detection():
    class IntermittentFinder:
        """A fake face finder that detects the moving face in only six frames."""

        def scan(self, image, rolls=(), zoom=1):
            is_detected = zoom == 1 and frame_index in (6, 7, 8, 20, 21, 22)
            return [
                Face(np.array([30, 30, 100, 110.0]) + np.tile([8 * frame_index, 40], 2), np.zeros((5, 2)), 1)
            ] * is_detected

        def compute_region(self, face, center=None):
            return RegionOfInterest(face.center, face.size)

        def detect_in_regions(self, image, regions):
            return []

    planner = RedactionPlanner(IntermittentFinder(), [])
    frames = [compose_frame((STRANGER_HEAD, 8 * index, 40), size=FRAME_SIZE) for index in range(34)]
    for frame_index, frame in enumerate(frames):
        planner.add_frames([(frame_index, frame_index / 30, frame)])
    for index, (frame, overlays) in enumerate(zip(frames, planner.iter_overlays(), strict=True)):
        assert compute_similarity(draw_overlays(frame, overlays), STRANGER_HEAD, 8 * index, 40) < 0.2
