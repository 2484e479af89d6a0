"""Following faces from frame to frame: predict each track's region, detect the face in it, and update the track."""

from collections.abc import Sequence

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.tracking.best_shot import BestShotSettings
from edgeface.tracking.tracker import CameraMotionEstimator, Track, Tracker
from edgeface.vision.face import Face, compute_intersection_over_minimum, non_maximum_suppression, select_distinct_faces
from edgeface.vision.face_finder import FaceFinder, RegionOfInterest

MAX_GAP_SECONDS = BestShotSettings.max_gap  # An undetected face gets region detection for as long as in a search.
_REDETECTION_OVERLAP = 0.7  # A track needs no region detection if a known face overlaps its last box by more than this.


def predict_regions(
    finder: FaceFinder, tracker: Tracker, tracks: Sequence[Track], time: float, scene_shift: Array | None
) -> list[RegionOfInterest]:
    """Return the region in which the face of each of `tracks` is expected at `time`."""
    return [finder.compute_region(track.face, tracker.predict_center(track, time, scene_shift)) for track in tracks]


class FaceFollower:
    """Follows faces through every frame that it is given. For each frame, call `detect_faces` and then `update_tracks`.

    A search skips frames and tracks that need no analysis, so `FrameProcessor` schedules the same steps itself.
    """

    def __init__(self, finder: FaceFinder) -> None:
        self.scene_shift: Array = np.zeros(2)  # The (x, y) shift in pixels between the last two frames.
        self._finder = finder
        self._tracker = Tracker()
        self._motion_estimator = CameraMotionEstimator()

    def detect_faces(self, image: Image, time: float, known_faces: Sequence[Face] = ()) -> list[Face]:
        """Return `known_faces`, and the faces in the predicted regions of the tracks that those do not cover."""
        self.scene_shift = self._motion_estimator.measure_shift(image)
        faces = select_distinct_faces(known_faces)
        boxes = np.reshape([face.box for face in faces], (-1, 4))
        tracks = [
            track
            for track in self._tracker.get_unexpired_tracks(time)
            if time - track.last_seen_time < MAX_GAP_SECONDS
            and compute_intersection_over_minimum(track.face.box, boxes).max(initial=0) <= _REDETECTION_OVERLAP
        ]
        regions = predict_regions(self._finder, self._tracker, tracks, time, self.scene_shift)
        return non_maximum_suppression(faces + self._finder.detect_in_regions(image, regions))

    def update_tracks(self, time: float, faces: list[Face]) -> list[Track]:
        """Follow `faces` into the next frame, and return the track of each."""
        return self._tracker.update(time, faces, self.scene_shift)[0]
