"""Multi-face tracking between analysed frames, by position and size only."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from lap import lapjv  # Importing SciPy's solver would double a worker's start-up time.

from edgeface.common.arrays import Array, Image
from edgeface.vision.face import Face

_INFEASIBLE_COST = 1e6  # Cost of an assignment that fails the distance or scale gate.


@dataclass(frozen=True)
class TrackingSettings:
    """The tracker's thresholds. Times are in seconds, distances in face sizes; scale change is |log(size ratio)|."""

    max_age: float = 1.5  # Lifetime of a track without a detection. It is enough for a yawed head or a passer-by.
    max_prediction_time: float = 0.7  # A missing face is extrapolated at constant velocity for at most this long.
    max_distance: float = 1.2  # Maximum distance between a face and its track's predicted position.
    max_distance_per_second: float = 1.5  # Increase in `max_distance` for each second without a detection.
    max_scale_change: float = 0.5  # Maximum scale change between a track's successive faces.
    max_scale_change_per_second: float = 0.4  # Increase in `max_scale_change` for each second without a detection.
    scale_change_weight: float = 2  # Weight in the assignment cost. Distance and time since detection have weight 1.
    stationary_weight: float = 1.5  # Weight of the distance from the last position, which is the second hypothesis.
    # Velocity is measured over at least this, so close timestamps do not inflate it.
    min_velocity_interval: float = 0.02


@dataclass(eq=False)
class Track:
    """The motion state of one tracked face."""

    serial_number: int  # Order of creation in the tracker. It is not the `track_id` of face samples.
    face: Face
    last_seen_time: float  # Time at which `face` was detected.
    scene_shift: Array = field(default_factory=lambda: np.zeros(2))  # Total scene shift since `last_seen_time`.
    velocity: Array = field(default_factory=lambda: np.zeros(2))  # Velocity relative to the scene, in pixels a second.


class Tracker:
    """Assigns each frame's faces to tracks. Call `update` once for each analysed frame."""

    def __init__(self, settings: TrackingSettings | None = None) -> None:
        self.settings = settings or TrackingSettings()
        self._tracks: list[Track] = []
        self._next_serial_number = 0

    def get_unexpired_tracks(self, time: float) -> list[Track]:
        """Return the tracks whose last detection is within `max_age` of `time`."""
        return [track for track in self._tracks if time - track.last_seen_time <= self.settings.max_age]

    def predict_center(self, track: Track, time: float, scene_shift: Array | None = None) -> Array:
        """Predict the centre of the track's face. `scene_shift` is the (x, y) shift in pixels since the last update."""
        elapsed_time = min(time - track.last_seen_time, self.settings.max_prediction_time)
        center: Array = track.face.center + track.scene_shift + track.velocity * elapsed_time
        return center if scene_shift is None else center + scene_shift

    def match_faces(self, time: float, faces: list[Face], scene_shift: Array | None = None) -> list[Track | None]:
        """Return the track that `update` would assign to each face, or None for a new one, without changing state."""
        if not faces or not (tracks := self.get_unexpired_tracks(time)):
            return [None] * len(faces)
        track_indices = lapjv(
            self._compute_cost_matrix(faces, tracks, time, scene_shift),
            extend_cost=True,
            cost_limit=_INFEASIBLE_COST / 2,
        )[1]
        return [tracks[track_index] if track_index >= 0 else None for track_index in track_indices]

    def update(
        self, time: float, faces: list[Face], scene_shift: Array | None = None
    ) -> tuple[list[Track], list[Track]]:
        """Assign each face to a matching track or to a new one. `scene_shift` is as in `predict_center`.

        Return the tracks of `faces`, in the same order, and the tracks that have expired.
        """
        unexpired_tracks, matches = self.get_unexpired_tracks(time), self.match_faces(time, faces, scene_shift)
        expired_tracks = [track for track in self._tracks if track not in unexpired_tracks]
        self._tracks = unexpired_tracks
        for track in self._tracks if scene_shift is not None else ():
            track.scene_shift = track.scene_shift + scene_shift
        assignments = {face_index: track for face_index, track in enumerate(matches) if track}
        for face_index, face in enumerate(faces):
            if match := assignments.get(face_index):
                elapsed_time = max(time - match.last_seen_time, self.settings.min_velocity_interval)
                match.velocity = (
                    match.velocity + (face.center - match.face.center - match.scene_shift) / elapsed_time
                ) / 2
                match.face, match.last_seen_time, match.scene_shift = face, time, np.zeros(2)
            else:
                assignments[face_index] = Track(self._next_serial_number, face, time)
                self._tracks.append(assignments[face_index])
                self._next_serial_number += 1
        return [assignments[face_index] for face_index in range(len(faces))], expired_tracks

    def _compute_cost_matrix(
        self, faces: list[Face], tracks: list[Track], time: float, scene_shift: Array | None
    ) -> Array:
        """Return the assignment costs, with shape (faces, tracks)."""
        settings, centers = self.settings, [face.center for face in faces]
        track_sizes, track_ages = np.array([(track.face.size, time - track.last_seen_time) for track in tracks]).T
        predicted_distances = compute_pairwise_distances(
            centers, [self.predict_center(track, time, scene_shift) for track in tracks]
        )
        # The second hypothesis is that the face is stationary in the image: the wearer may be turning to follow it.
        stationary_distances = settings.stationary_weight * compute_pairwise_distances(
            centers, [track.face.center for track in tracks]
        )
        distances = np.minimum(predicted_distances, stationary_distances) / track_sizes
        scale_changes = np.abs(np.log(np.array([[face.size] for face in faces]) / track_sizes))
        distance_gate = distances <= settings.max_distance + settings.max_distance_per_second * track_ages
        scale_gate = scale_changes <= settings.max_scale_change + settings.max_scale_change_per_second * track_ages
        costs: Array = np.where(
            distance_gate & scale_gate,
            distances + settings.scale_change_weight * scale_changes + track_ages,
            _INFEASIBLE_COST,
        )
        return costs


def compute_pairwise_distances(points: Sequence[Array], other_points: Sequence[Array]) -> Array:
    """Return the Euclidean distances between two sets of 2D points, with shape (points, other_points)."""
    distances: Array = np.linalg.norm(np.reshape(points, (-1, 1, 2)) - np.reshape(other_points, (1, -1, 2)), axis=-1)
    return distances


class CameraMotionEstimator:
    """Estimates the scene's global translation between frames, by phase correlation of thumbnails."""

    _THUMBNAIL_SIZE = (160, 96)
    _MIN_PEAK_RESPONSE = 0.15  # A lower correlation peak means that the two images have too little in common.

    def __init__(self) -> None:
        self._previous_thumbnail: Array | None = None
        self._hann_window = cv2.createHanningWindow(self._THUMBNAIL_SIZE, cv2.CV_32F)

    def measure_shift(self, image: Image) -> Array:
        """Return the scene's shift (x, y) in pixels since the previous call, or zero if it cannot be measured."""
        gray = cv2.cvtColor(
            cv2.resize(image, (2 * self._THUMBNAIL_SIZE[0], 2 * self._THUMBNAIL_SIZE[1])), cv2.COLOR_RGB2GRAY
        )
        thumbnail = cv2.resize(gray, self._THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
        previous_thumbnail = self._previous_thumbnail
        self._previous_thumbnail = (thumbnail - thumbnail.mean()) * self._hann_window
        if previous_thumbnail is None:
            return np.zeros(2)
        shift, response = cv2.phaseCorrelate(previous_thumbnail, self._previous_thumbnail)
        return (
            np.array(shift) * image.shape[1::-1] / self._THUMBNAIL_SIZE
            if response > self._MIN_PEAK_RESPONSE
            else np.zeros(2)
        )
