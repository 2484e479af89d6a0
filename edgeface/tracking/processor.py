"""The frame processor, which converts one source's frames to face samples."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.tracking.best_shot import BestShotSelector, BestShotSettings
from edgeface.tracking.follower import predict_regions
from edgeface.tracking.samples import SettledTracks, TrackEnded, TrackUpdate
from edgeface.tracking.scan_schedule import ScanSchedule, ScanSettings
from edgeface.tracking.tracker import (
    CameraMotionEstimator,
    Track,
    Tracker,
    TrackingSettings,
    compute_pairwise_distances,
)
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face
from edgeface.vision.face_finder import (
    HIGH_CERTAINTY,
    LOW_CONFIDENCE_THRESHOLD,
    MAX_FACES,
    PROPOSALS_PER_FACE,
    RegionOfInterest,
    select_largest_faces,
)

ANALYSIS_STEP_SECONDS = 0.14  # Minimum time between analysed frames. At 30 fps it selects every fifth frame.


@dataclass(frozen=True)
class ProcessorSettings:
    """The thresholds of the frame processor and its components. Distances are in face sizes."""

    min_separation: float = 0.4  # A proposal further than this from every known face is a new face.
    # A proposal at the position of an uncertain face is tried too if their rolls differ by more degrees than this.
    min_roll_separation: float = 60
    max_faces: int = MAX_FACES  # Maximum number of faces in a frame. If there are more, the largest are kept.
    # Above `max_faces`, a new face's size is multiplied by this, so that equal faces do not displace each other.
    new_face_weight: float = 0.8
    crossing_distance: float = 3  # Within this distance of another face, even a settled face is detected at every step.
    idle_timeout: float = 3.0  # After this many seconds without a face, no earlier face affects later frames.
    scans: ScanSettings = field(default_factory=ScanSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    best_shot: BestShotSettings = field(default_factory=BestShotSettings)


THOROUGH_SETTINGS = ProcessorSettings(scans=ScanSettings(interval=0))


class _LookaheadScan(NamedTuple):
    """The result of scanning a scan point, cached while the deferred frames before it are analysed."""

    frame_index: int
    proposals: list[Face]
    face_count: int


class FrameProcessor:
    """Detects and tracks the faces of one source, and reports their best observations as face samples.

    Call `process_frame` every ANALYSIS_STEP_SECONDS. While `needs_frames` returns False, the caller may defer frames
    before the next scan point without decoding them, and pass that scan point to `try_skip_to_scan_point`.
    """

    def __init__(self, cropper: FaceCropper, settings: ProcessorSettings | None = None) -> None:
        self.settings = settings or ProcessorSettings()
        self.on_demand = False  # If true, only scan points try the non-upright rolls.
        self.settled_tracks: SettledTracks = {}  # The caller sets this from the recognizer's state.
        self.overflow_step_count = 0  # Number of analysis steps in which faces were dropped because of `max_faces`.
        self._cropper, self._finder = cropper, cropper.finder
        self._tracker, self._motion_estimator = Tracker(self.settings.tracking), CameraMotionEstimator()
        self._scan_schedule = ScanSchedule(self.settings.scans)
        self._selectors: dict[Track, BestShotSelector] = {}
        self._visible_tracks: list[Track] = []  # These tracks had a face when detection last ran for them.
        self._lookahead: _LookaheadScan | None = None
        self._last_face_time = -np.inf
        self._exceeds_face_limit = False  # Whether there were too many faces at the last scan or since.

    def process_frame(
        self, frame_index: int, time: float, get_image: Callable[[], Image], scan_point: int | None = None
    ) -> list[TrackUpdate]:
        """Run one analysis step. `get_image` is called only if the frame's pixels are needed."""
        lookahead, active_tracks, proposals = self._lookahead, self._get_active_tracks(time), None
        if lookahead and lookahead.frame_index == frame_index:
            proposals = lookahead.proposals
        elif (
            scan_point is not None
            or self._scan_schedule.is_due(time)
            or (lookahead and len(self._visible_tracks) < lookahead.face_count)
        ):
            proposals = self._scan_frame(get_image(), frame_index, time, scan_point)
        if proposals is not None:
            self._scan_schedule.record_scan(time, scan_point)
        self._lookahead = lookahead if scan_point is None else None
        skipped_tracks = (
            [] if lookahead or proposals is not None else self._select_skippable_tracks(active_tracks, time)
        )
        for track in skipped_tracks:
            self._selectors[track].record_skipped_step(time)
        active_tracks = [track for track in active_tracks if track not in skipped_tracks]
        if proposals is None and not active_tracks:
            self._visible_tracks = skipped_tracks
            return self._end_tracks(self._tracker.update(time, [])[1]) + self._close_due_windows(time)
        image = get_image()
        scene_shift = self._motion_estimator.measure_shift(image) if self._tracker.get_unexpired_tracks(time) else None
        faces = self._detect_faces(image, time, active_tracks, scene_shift, proposals)
        if proposals is None and len(faces) < len(self._visible_tracks) - len(skipped_tracks):
            # A face may have moved out of its predicted region.
            proposals = self._finder.scan(image, self._scan_schedule.get_camera_rolls(time))
            faces = self._detect_faces(image, time, active_tracks, scene_shift, proposals)
        updates = self._update_tracks(frame_index, time, image, faces, scene_shift)
        self._visible_tracks += [track for track in skipped_tracks if track not in self._visible_tracks]
        return updates

    def try_skip_to_scan_point(
        self, frame_index: int, time: float, image: Image, scan_point: int, last_deferred_time: float
    ) -> list[TrackUpdate] | None:
        """Analyse a scan point without analysing the deferred frames before it.

        Return None if it shows a new or changed face, or that a candidate has left. The caller must then pass the
        deferred frames and the scan point to `process_frame`.
        """
        proposals = self._scan_frame(image, frame_index, time, scan_point)
        motion_estimator = copy(self._motion_estimator)
        scene_shift = motion_estimator.measure_shift(image) if self._tracker.get_unexpired_tracks(time) else None
        faces = self._detect_faces(image, time, self._visible_tracks, scene_shift, proposals)
        matched_tracks = self._tracker.match_faces(time, faces, scene_shift)
        if any(self._has_candidate(track) for track in self._visible_tracks if track not in matched_tracks) or not all(
            track in self._visible_tracks and self._is_face_unchanged(track, image, face)
            for face, track in zip(faces, matched_tracks, strict=True)
        ):
            self._lookahead = _LookaheadScan(frame_index, proposals, len(faces))
            return None
        self._motion_estimator = motion_estimator
        self._scan_schedule.record_scan(time, scan_point)
        for track in filter(None, matched_tracks):
            self._selectors[track].record_skipped_step(last_deferred_time)
        return self._close_due_windows(last_deferred_time) + self._update_tracks(
            frame_index, time, image, faces, scene_shift
        )

    def finish(self) -> list[TrackUpdate]:
        """End every track, and return the remaining updates."""
        self._visible_tracks = []
        return self._end_tracks(self._tracker.update(np.inf, [])[1])

    @property
    def has_visible_faces(self) -> bool:
        return bool(self._visible_tracks)

    def needs_frames(self, time: float) -> bool:
        """Return whether any active track is not yet settled."""
        return not all(map(self._is_settled, self._get_active_tracks(time)))

    def is_scan_point_empty(self, frame_index: int, time: float, image: Image, scan_point: int) -> bool:
        """Return whether a scan point would start no track in a new frame processor, without changing any state."""
        new_processor = FrameProcessor(self._cropper, self.settings)
        return not new_processor._detect_faces(
            image, time, [], None, new_processor._scan_frame(image, frame_index, time, scan_point)
        )

    def is_idle(self, time: float) -> bool:
        """Return whether no state from earlier frames affects later ones, so that this equals a new processor."""
        return time - self._last_face_time >= self.settings.idle_timeout and not self._scan_schedule.get_camera_rolls(
            time
        )

    def _scan_frame(self, image: Image, frame_index: int, time: float, scan_point: int | None) -> list[Face]:
        """Return the proposals from a full-frame detection at the scheduled rolls."""
        if scan_point is not None:
            return self._finder.scan(
                image,
                self._scan_schedule.get_rolls(frame_index, time, scan_point),
                min_confidence=LOW_CONFIDENCE_THRESHOLD,
                all_rolls=self._scan_schedule.includes_all_rolls(scan_point),
            )
        return self._finder.scan(
            image,
            self._scan_schedule.get_camera_rolls(time)
            if self.on_demand
            else self._scan_schedule.get_rolls(frame_index, time),
        )

    def _is_settled(self, track: Track) -> bool:
        return self._selectors[track].track_id in self.settled_tracks

    def _has_candidate(self, track: Track) -> bool:
        return self.settled_tracks.get(self._selectors[track].track_id, False)

    def _select_skippable_tracks(self, active_tracks: list[Track], time: float) -> list[Track]:
        """Return the tracks that need no detection until the next scan: visible, settled and far from any other."""
        centers = [self._tracker.predict_center(track, time) for track in active_tracks]
        return [
            track
            for track, distances in zip(active_tracks, compute_pairwise_distances(centers, centers), strict=True)
            if track in self._visible_tracks
            and self._is_settled(track)
            and np.count_nonzero(distances < self.settings.crossing_distance * track.face.size) == 1
        ]

    def _is_face_unchanged(self, track: Track, image: Image, face: Face) -> bool:
        """Return whether `face` continues `track`. It is strict for a candidate, whose event must end as they leave."""
        return self._selectors[track].is_continuation(image, face, strict=self._has_candidate(track))

    def _get_active_tracks(self, time: float) -> list[Track]:
        """Return the tracks that get region detection.

        They include those missing for up to `max_gap`, which may reappear at once. After that, a scan must find them.
        """
        return [track for track in self._tracker.get_unexpired_tracks(time) if not self._selectors[track].is_lost(time)]

    def _detect_faces(
        self, image: Image, time: float, tracks: list[Track], scene_shift: Array | None, proposals: list[Face] | None
    ) -> list[Face]:
        """Return the faces detected in the predicted regions of `tracks` and in the regions of new `proposals`."""
        max_faces = self.settings.max_faces
        regions = predict_regions(self._finder, self._tracker, tracks, time, scene_shift)
        if proposals is not None:
            self._exceeds_face_limit = len(proposals) > PROPOSALS_PER_FACE * max_faces
            known_faces = [track.face for track in tracks]
            for proposal in sorted(
                select_largest_faces(proposals, PROPOSALS_PER_FACE * max_faces),
                key=lambda proposal: -proposal.confidence,
            ):
                if self._is_new_proposal(proposal, regions, known_faces):
                    regions.append(self._finder.compute_region(proposal))
                    known_faces.append(proposal)
        if len(regions) > max_faces:
            priorities = np.array([region.size for region in regions], float)
            priorities[len(tracks) :] *= self.settings.new_face_weight
            regions = [regions[index] for index in np.argsort(-priorities, kind="stable")[:max_faces]]
            self._exceeds_face_limit = True
        faces = self._finder.detect_in_regions(image, regions)
        self._exceeds_face_limit |= len(faces) > max_faces
        self.overflow_step_count += self._exceeds_face_limit
        for face in [face for face in faces if face.certainty >= HIGH_CERTAINTY][:1]:
            self._scan_schedule.record_face_roll(self._finder.compute_region(face).roll, time)
        self._last_face_time = max(self._last_face_time, time) if faces else self._last_face_time
        return select_largest_faces(faces, max_faces)

    def _is_new_proposal(self, proposal: Face, regions: list[RegionOfInterest], known_faces: list[Face]) -> bool:
        """Return whether `proposal` is far from `regions`, or suggests that the nearby faces have a wrong roll."""
        min_distances = self.settings.min_separation * np.minimum([region.size for region in regions], proposal.size)
        nearby_indices = np.flatnonzero(
            compute_pairwise_distances([proposal.center], [region.center for region in regions])[0] <= min_distances
        )
        roll = self._finder.compute_region(proposal).roll
        return all(
            known_faces[index].certainty < HIGH_CERTAINTY
            and (
                proposal.confidence >= HIGH_CERTAINTY
                or abs(math.remainder(roll - regions[index].roll, 360)) > self.settings.min_roll_separation
            )
            for index in nearby_indices
        )

    def _update_tracks(
        self, frame_index: int, time: float, image: Image, faces: list[Face], scene_shift: Array | None
    ) -> list[TrackUpdate]:
        """Assign a frame's `faces` to tracks and their selectors, and return the resulting updates."""
        if faces and scene_shift is None:
            self._motion_estimator.measure_shift(image)  # This stores the reference image for the next step.
        self._visible_tracks, ended_tracks = self._tracker.update(time, faces, scene_shift)
        updates = self._end_tracks(ended_tracks)
        for face_index, track in enumerate(self._visible_tracks):
            if track not in self._selectors:
                # The id derives from the track's first frame, so it does not depend on where the analysis started.
                track_id = frame_index * self.settings.max_faces + face_index
                self._selectors[track] = BestShotSelector(track_id, self._cropper, self.settings.best_shot)
        for face, track, is_near_other_track in zip(
            faces, self._visible_tracks, self._flag_faces_near_other_tracks(faces, time), strict=True
        ):
            updates += self._selectors[track].add_observation(image, face, frame_index, time, is_near_other_track)
        return updates + self._close_due_windows(time)

    def _flag_faces_near_other_tracks(self, faces: list[Face], time: float) -> list[bool]:
        """Return, for each face, whether a track besides its own is predicted within one face size of it."""
        tracks = dict.fromkeys(self._visible_tracks + self._get_active_tracks(time))
        distance_matrix = compute_pairwise_distances(
            [face.center for face in faces], [self._tracker.predict_center(track, time) for track in tracks]
        )
        return [
            bool(np.count_nonzero(distances < face.size) > 1)
            for face, distances in zip(faces, distance_matrix, strict=True)
        ]

    def _close_due_windows(self, time: float) -> list[TrackUpdate]:
        return [sample for selector in self._selectors.values() for sample in selector.close_window_if_due(time)]

    def _end_tracks(self, tracks: list[Track]) -> list[TrackUpdate]:
        updates: list[TrackUpdate] = []
        for selector in map(self._selectors.pop, tracks):
            updates += [*selector.finish(), TrackEnded(selector.track_id)]
        return updates
