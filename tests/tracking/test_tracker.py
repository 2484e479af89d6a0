"""Tests of tracking faces by position."""

import cv2
import numpy as np

from edgeface.tracking.tracker import CameraMotionEstimator, Tracker, TrackingSettings
from edgeface.vision.face import Face


def make_face(x, y, size=60):
    return Face(np.array([x, y, x + size, y + size], float), np.zeros((5, 2)), 0.9)


def test_crossing_faces_keep_their_tracks():
    tracker = Tracker()
    for step in range(20):
        faces = [make_face(100 + 25 * step, 200), make_face(590 - 25 * step, 205)]
        assert [track.serial_number for track in tracker.update(step / 10, faces)[0]] == [0, 1]


def test_track_expires_after_max_age_and_rejects_face_beyond_max_distance():
    tracker = Tracker(TrackingSettings(max_age=1, max_distance=0.5, max_distance_per_second=0))
    (first_track,), _ = tracker.update(0, [make_face(100, 200, 40)])
    (second_track,), expired_tracks = tracker.update(0.5, [make_face(130, 200, 40)])
    assert (second_track.serial_number, expired_tracks) == (1, [])
    assert tracker.update(1.1, [make_face(140, 200, 40)]) == ([second_track], [first_track])


def test_camera_shake_does_not_swap_adjacent_tracks():
    background = cv2.resize(np.random.default_rng(0).integers(0, 255, (60, 100, 3), np.uint8), (1400, 900))
    tracker, motion_estimator = Tracker(), CameraMotionEstimator()
    for step, (x, y) in enumerate([(0, 0), (70, 10), (0, 60), (75, 0), (140, 30)]):
        scene_shift = motion_estimator.measure_shift(background[y : y + 720, x : x + 1200])
        faces = [make_face(400 - x, 300 - y, 40), make_face(470 - x, 300 - y, 40)]
        assert [track.serial_number for track in tracker.update(step / 10, faces, scene_shift)[0]] == [0, 1]
