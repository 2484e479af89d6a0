"""Redaction planning: locating the faces in every frame of a clip, and matching them to a replay's candidates."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.parallel import map_in_order
from edgeface.recognition.encounters import ObservedWindow
from edgeface.recognition.face_verifier import CandidateReference
from edgeface.tracking.follower import MAX_GAP_SECONDS, FaceFollower
from edgeface.vision.drawing import expand_box
from edgeface.vision.face import Face, select_distinct_faces
from edgeface.vision.face_finder import NON_UPRIGHT_ROLLS, FaceFinder, select_rolls

# A face may be partly visible before its first detection and after its last, so its blur is extended by this time.
BLUR_PADDING_SECONDS = 0.5
_BLUR_MARGIN = 0.35  # This margin, in face sizes, covers the hair, ears and chin.
_BLUR_MARGIN_PER_SECOND = 1.0  # The margin grows at this rate with the time to the nearest detection.
# A proposal is accepted without region detection from a confidence that is interpolated over (roll, confidence).
_MIN_CONFIDENCE_BY_ROLL = ((20, 45), (0.4, 0.65))
# Zoomed scans find faces that are too small for the recogniser, but that an acquaintance could still identify.
_ZOOMED_SCAN_INTERVAL_SECONDS = 0.25
_ROTATED_SCAN_INTERVAL_SECONDS = 0.06  # At this interval every roll is tried within BLUR_PADDING_SECONDS.
_SCAN_ZOOM, _ZOOMED_SCAN_MAX_SIDE = 2.5, 2560  # Only frames up to this many pixels long get zoomed scans.
PREFETCH_FRAMES_PER_CORE = 3
# A face's velocity is measured over this time. It is also the longest detection gap in which a face keeps its label.
_VELOCITY_WINDOW_SECONDS = 0.2
# A detection matches a replay's box if the L1 distance over their four edges is under this many face sizes.
_MAX_BOX_DISTANCE = 2
_DEFAULT_FRAME_RATE = 25  # This applies to a clip that is too short for its frame rate to be measured.


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The windows in which a replay observed one encounter, and the encounter's candidate if it has one."""

    windows: Sequence[ObservedWindow]
    candidate: CandidateReference | None


@dataclass(frozen=True)
class Overlay:
    """A face to blur or box in one frame. Boxes are (left, top, right, bottom) in pixels."""

    box: Array  # The box is detected or, in a frame with no detection, estimated.
    blur_box: Array  # This box encloses every position at which any part of the face may be.
    candidate: CandidateReference | None  # The candidate is assigned by position, so the face must still be verified.


class _ScanTask(NamedTuple):
    """A frame to scan, with the scans that it gets in addition to the upright one."""

    frame_index: int
    time: float
    image: Image
    rolls: list[float]
    is_zoomed: bool


@dataclass
class _Tracklet:
    """The detections of one track. They are linked by position alone, so they may be of more than one person."""

    # This is a flattened (N, 7) array. Each row is a time, a box and the camera's (x, y) offset.
    detections: "array[float]" = field(default_factory=lambda: array("d"))
    # Each (start, end, trajectory) is an interval in which the replay attributed the track to that trajectory.
    intervals: list[tuple[float, float, Trajectory]] = field(default_factory=list)


class RedactionPlanner:
    """Determines what to blur and what to box in each frame of a clip. Call `add_frames`, then `iter_overlays`."""

    def __init__(self, finder: FaceFinder, trajectories: Iterable[Trajectory], is_time_lapse: bool = False) -> None:
        """With `is_time_lapse`, every frame gets every scan, because a face may be in only that frame."""
        self._is_time_lapse = is_time_lapse
        self._finder, self._follower = finder, FaceFollower(finder)
        self._windows_by_frame: dict[int, list[tuple[ObservedWindow, Trajectory]]] = defaultdict(list)
        for trajectory in trajectories:
            for window in trajectory.windows:
                self._windows_by_frame[window.observation.frame_index].append((window, trajectory))
        self._tracklets: dict[int, _Tracklet] = defaultdict(_Tracklet)
        self._frame_rows = array("d")  # This flattened (N, 3) array has each frame's time and camera offset.
        self._camera_offset, self._next_zoomed_scan_time = np.zeros(2), 0.0
        self._roll_index, self._last_rotated_scan_time = 0, -np.inf

    def add_frames(self, frames: Iterable[tuple[int, float, Image]]) -> None:
        """Scan the next (index, time, image) `frames` in parallel, and track their faces in order."""
        for task, proposals in map_in_order(
            self._run_scan, (self._schedule_scan(*frame) for frame in frames), PREFETCH_FRAMES_PER_CORE
        ):
            self._track_faces(task.frame_index, task.time, task.image, proposals)

    def _schedule_scan(self, frame_index: int, time: float, image: Image) -> _ScanTask:
        """Return the scan task for a frame, with the rotated scans and the zoomed scan that are due."""
        if self._is_time_lapse:
            self._last_rotated_scan_time = self._next_zoomed_scan_time = -np.inf
        # At a low frame rate, several rolls are due in one frame.
        elapsed_intervals = (time - self._last_rotated_scan_time) / _ROTATED_SCAN_INTERVAL_SECONDS
        if rolls := select_rolls(self._roll_index, int(np.clip(elapsed_intervals, 0, len(NON_UPRIGHT_ROLLS)))):
            self._roll_index, self._last_rotated_scan_time = self._roll_index + len(rolls), time
        if is_zoomed := time >= self._next_zoomed_scan_time and max(image.shape) <= _ZOOMED_SCAN_MAX_SIDE:
            self._next_zoomed_scan_time = time + _ZOOMED_SCAN_INTERVAL_SECONDS
        return _ScanTask(frame_index, time, image, rolls, is_zoomed)

    def _run_scan(self, task: _ScanTask) -> tuple[_ScanTask, list[Face]]:
        """Return `task` with its frame's faces. A low-confidence proposal must be confirmed by region detection."""
        finder = self._finder
        proposals = finder.scan(task.image, task.rolls) + (
            finder.scan(task.image, zoom=_SCAN_ZOOM) if task.is_zoomed else []
        )
        proposals = select_distinct_faces(proposals)
        regions = {face: finder.compute_region(face) for face in proposals}
        weak_proposals = [
            face for face in proposals if face.confidence < np.interp(abs(regions[face].roll), *_MIN_CONFIDENCE_BY_ROLL)
        ]
        confirmed_faces = finder.detect_in_regions(task.image, [regions[face] for face in weak_proposals])
        return task, [face for face in proposals if face not in weak_proposals] + confirmed_faces

    def _track_faces(self, frame_index: int, time: float, image: Image, proposals: list[Face]) -> None:
        """Update the tracklets with the next frame, and match its faces to the replay's observations in it."""
        replay_windows = self._windows_by_frame.pop(frame_index, [])
        replay_faces = [
            Face(np.array(window.observation.box, float), np.zeros((5, 2)), 1) for window, _ in replay_windows
        ]
        # Low-confidence proposals are included, because blurring a false positive is harmless.
        faces = self._follower.detect_faces(image, time, [face for face in replay_faces if face.size] + proposals)
        self._camera_offset = self._camera_offset + self._follower.scene_shift
        self._frame_rows.extend([time, *self._camera_offset])
        tracklets = [self._tracklets[track.serial_number] for track in self._follower.update_tracks(time, faces)]
        for face, tracklet in zip(faces, tracklets, strict=True):
            tracklet.detections.extend([time, *face.box, *self._camera_offset])
        for (window, trajectory), replay_face in zip(replay_windows, replay_faces, strict=True):
            if replay_face.size:
                distances = [np.abs(face.box - replay_face.box).sum() for face in faces]
                if min(distances) < _MAX_BOX_DISTANCE * replay_face.size:
                    tracklets[int(np.argmin(distances))].intervals.append((window.start, window.end, trajectory))

    @property
    def frame_rate(self) -> float:
        """The mean rate of the added frames, in frames per second."""
        times = self._frame_rows[::3]
        return (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else _DEFAULT_FRAME_RATE

    def iter_overlays(self) -> Iterator[list[Overlay]]:
        """Yield the faces to blur or box in each frame that was added."""
        pending_tracklets = sorted(
            map(_InterpolatedTracklet, self._tracklets.values()), key=lambda tracklet: -tracklet.times[0]
        )
        active_tracklets: list[_InterpolatedTracklet] = []
        for time, *camera_offset in np.reshape(self._frame_rows, (-1, 3)):
            while pending_tracklets and pending_tracklets[-1].times[0] - BLUR_PADDING_SECONDS <= time:
                active_tracklets.append(pending_tracklets.pop())
            active_tracklets = [
                tracklet for tracklet in active_tracklets if time <= tracklet.times[-1] + BLUR_PADDING_SECONDS
            ]
            yield [tracklet.compute_overlay(time, np.array(camera_offset)) for tracklet in active_tracklets]


class _InterpolatedTracklet:
    """A tracklet that provides a box for every frame, including those in which the face was not detected."""

    def __init__(self, tracklet: _Tracklet) -> None:
        detections = np.reshape(tracklet.detections, (-1, 7))
        self.times, self._boxes, self._camera_offsets = detections[:, 0], detections[:, 1:5], detections[:, 5:]
        intervals = sorted(tracklet.intervals, key=lambda interval: interval[0])
        gap_intervals = [
            (end, start, trajectory)
            for (_, end, trajectory), (start, _, next_trajectory) in pairwise(intervals)
            if trajectory is next_trajectory and end < start <= end + MAX_GAP_SECONDS
        ]
        intervals += gap_intervals
        self._intervals = np.reshape([interval[:2] for interval in intervals], (-1, 2))
        self._candidates = [trajectory.candidate for _, _, trajectory in intervals]

    def compute_overlay(self, time: float, camera_offset: Array) -> Overlay:
        """Return the overlay at `time`, interpolating or extrapolating the box if there is no detection then."""
        next_index = int(np.searchsorted(self.times, time))
        if next_index < len(self.times) and self.times[next_index] == time:
            box = self._boxes[next_index]
            return Overlay(box, expand_box(box, _BLUR_MARGIN), self._get_candidate(time))
        neighbors = [index for index in (next_index - 1, next_index) if 0 <= index < len(self.times)]
        seconds_to_detection = min(abs(time - self.times[index]) for index in neighbors)
        second_index = neighbors[1] if len(neighbors) == 2 else self._find_velocity_reference(neighbors[0])
        time_delta = self.times[second_index] - self.times[neighbors[0]]
        fraction = (time - self.times[neighbors[0]]) / time_delta if time_delta else 0
        box = self._boxes[neighbors[0]] + fraction * np.tile(
            _compute_center(self._boxes[second_index]) - _compute_center(self._boxes[neighbors[0]]), 2
        )
        # The blur covers three motion models: constant velocity, stationary in the image, and stationary in the scene.
        nearby_indices = [index for index in neighbors if abs(time - self.times[index]) <= BLUR_PADDING_SECONDS]
        possible_boxes = np.array(
            [
                box,
                *self._boxes[nearby_indices],
                *(
                    self._boxes[index] + np.tile(camera_offset - self._camera_offsets[index], 2)
                    for index in nearby_indices
                ),
            ]
        )
        possible_boxes = np.array(
            [
                expand_box(possible_box, _BLUR_MARGIN + _BLUR_MARGIN_PER_SECOND * seconds_to_detection)
                for possible_box in possible_boxes
            ]
        )
        blur_box = np.concatenate([possible_boxes[:, :2].min(axis=0), possible_boxes[:, 2:].max(axis=0)])
        return Overlay(
            box,
            blur_box,
            self._get_candidate(time) if len(neighbors) == 2 and time_delta <= _VELOCITY_WINDOW_SECONDS else None,
        )

    def _find_velocity_reference(self, endpoint_index: int) -> int:
        """Return the index of the detection to pair with the first or last one, `endpoint_index`, for a velocity."""
        if endpoint_index:
            return int(np.searchsorted(self.times, self.times[endpoint_index] - _VELOCITY_WINDOW_SECONDS))
        return int(np.searchsorted(self.times, self.times[0] + _VELOCITY_WINDOW_SECONDS, "right")) - 1

    def _get_candidate(self, time: float) -> CandidateReference | None:
        """Return the candidate on which all the intervals that contain `time` agree, or None."""
        interval_indices = np.flatnonzero(
            (self._intervals[:, 0] - 1e-6 <= time) & (time <= self._intervals[:, 1] + 1e-6)
        )
        candidates = {self._candidates[index] for index in interval_indices}
        return candidates.pop() if len(candidates) == 1 else None


def _compute_center(box: Array) -> Array:
    center: Array = (box[:2] + box[2:]) / 2
    return center
