"""Best-shot selection: dividing a track into short windows, and reporting each one's best observation as a sample."""

import heapq
import statistics
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.tracking.samples import FaceSample, Observation, make_observation
from edgeface.tracking.stacking import ObservationStack, StackingSettings
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face
from edgeface.vision.quality import GOOD_QUALITY, Quality, assess_quality, estimate_yaw

_EPSILON_SECONDS = 0.001
MAX_FUSED_SAMPLES = 8  # A decision uses at most this many of a face's best samples.


@dataclass(frozen=True)
class BestShotSettings:
    """The selector's thresholds. Times are in seconds, and correlations are between coarse appearance vectors."""

    first_window_duration: float = 0.1  # The first window after a face appears is short, for an early alert.
    window_duration: float = 0.22  # Duration of every other window.
    # A later observation replaces a window's best one if its quality exceeds this fraction of that one's, as it has
    # more neighbours to be stacked with. This does not apply in a window that follows a discontinuity.
    replacement_quality_ratio: float = 0.95

    # These fields define a discontinuity: a point at which the track may have changed person.
    max_gap: float = 0.52  # A face that is missing for longer, such as three analysis steps, is a discontinuity.
    quality_drop_min_quality: float = 0.3  # Minimum quality of the previous window for the quality-drop check to apply.
    quality_drop_ratio: float = 0.4  # A window with quality < ratio * previous quality is a discontinuity.
    min_correlation: float = 0.35  # A lower correlation between successive usable observations is a discontinuity.
    # This factor times the lower of the two qualities is added to `min_correlation`, because noise lowers correlation.
    min_correlation_per_quality: float = 0.4
    # A change (1 - correlation) of more than this multiple of the face's median change is also a discontinuity.
    sudden_change_factor: float = 4
    # The sudden-change check applies only below this correlation, which cuts between people on one camera stay under.
    sudden_change_max_correlation: float = 0.9
    change_history_size: int = 5  # Number of recent changes from which the median change is computed.

    # These fields define a novel sample.
    # Difference from every previous yaw, by `estimate_yaw`. It is about 20 degrees.
    min_new_yaw_difference: float = 0.2
    # A new yaw needs this fraction of the best quality so far, or of GOOD_QUALITY. Below it, yaw is mostly noise.
    new_yaw_quality_ratio: float = 0.7
    # A crop with a lower correlation to the previous crop is novel. Look-alikes on one camera stay below this value.
    same_face_correlation: float = 0.9

    # These fields select the usable samples that get a crop, besides those after a discontinuity or with a new yaw.
    max_best_shots: int = MAX_FUSED_SAMPLES  # With this many best shots, a sample must improve on the worst of them.
    min_quality_ratio: float = 0.7  # With fewer best shots, a sample needs only this fraction of the best quality.
    # With this many high-quality shots, a sample must improve on the best, since they have little noise to average out.
    high_quality_shot_count: int = 3
    high_quality_threshold: float = 0.7  # Minimum quality of a high-quality shot.
    min_improvement_ratio: float = 1.05  # The ratio between two qualities that counts as an improvement.
    crop_interval: float = 1.5  # This long after the last best shot, a sample is cropped whatever its rank.

    stacking: StackingSettings = field(default_factory=StackingSettings)


@dataclass
class _Window:
    """An open window, with its best observation so far."""

    start: float
    after_discontinuity: bool
    image: Image
    face: Face
    observation: Observation
    quality: Quality
    appearance: Array
    stack: ObservationStack  # The stack to which `observation` was added.
    observation_count: int = 0


class BestShotSelector:
    """Converts one track's observations to face samples, one for each window, and flags novelty and discontinuities.

    Cropping and stacking are expensive, so only the track's best shots get a crop. The last usable window before a
    discontinuity or the track's end also gets one, to show who was there last. `recognition.embedding_policy` decides
    which crops are embedded.
    """

    def __init__(self, track_id: int, cropper: FaceCropper, settings: BestShotSettings | None = None) -> None:
        self.settings = settings or BestShotSettings()
        self.track_id, self._cropper = track_id, cropper
        self._window: _Window | None = None
        self._stack = ObservationStack(cropper, self.settings.stacking)
        self._is_first_window = True  # No window has closed since the face appeared or reappeared.
        self._last_seen_time = -np.inf
        self._last_skipped_time = -np.inf  # Time of the last step at which the face was assumed to be present.
        self._last_usable: tuple[Quality, Array] | None = None  # The last usable observation's quality and appearance.
        self._recent_changes = deque[float](maxlen=self.settings.change_history_size)  # Each is 1 - correlation.
        self._has_pending_change = False  # The appearance has changed suddenly since the open window started.
        self._last_window_score = 0.0  # Quality of the last closed window's best observation.
        self._has_pending_discontinuity = False  # There has been no usable window since the last discontinuity.
        self._last_uncropped: tuple[_Window, FaceSample] | None = None  # The last usable window, if it got no crop.
        self._last_crop_appearance: Array | None = None
        self._last_best_shot_time = -np.inf
        self._best_shot_scores: list[float] = []  # The qualities are in descending order.
        self._best_shot_yaws: list[float] = []
        self._best_unusable_score = -1.0

    def add_observation(
        self, image: Image, face: Face, frame_index: int, time: float, is_near_other_track: bool
    ) -> list[FaceSample]:
        """Add the face's detection in one frame, and return the samples of any window that this closes.

        `is_near_other_track` means that another track is near enough to be confused with this one.
        """
        quality, appearance = assess_quality(image, face, self._cropper.finder.detector.layout)
        has_reappeared, has_changed = self.is_lost(time), self._has_appearance_changed(quality, appearance)
        self._record_appearance(quality, appearance)
        # A window also covers the skipped steps before it, so that they do not count as a gap.
        start = (
            self._last_seen_time + _EPSILON_SECONDS
            if self._last_skipped_time > self._last_seen_time and not has_reappeared
            else time
        )
        self._has_pending_change |= has_changed
        # An animated face changes constantly, so a change does not close a window that a discontinuity has just opened.
        is_window_new = (
            self._window
            and self._window.after_discontinuity
            and time - self._window.start < self.settings.window_duration
        )
        samples = self._close_window() if has_reappeared or (self._has_pending_change and not is_window_new) else []
        if has_reappeared:
            self._is_first_window, self._best_unusable_score = True, -1
        if has_reappeared or has_changed or is_near_other_track:  # Two people must never be stacked together.
            self._stack = ObservationStack(self._cropper, self.settings.stacking)
        self._stack.add_observation(image, face, quality, time)
        observation, window = make_observation(face, image, frame_index, time), self._window
        if window is None:
            after_discontinuity, self._has_pending_change = has_reappeared or self._has_pending_change, False
            window = self._window = _Window(
                start, after_discontinuity, image, face, observation, quality, appearance, self._stack
            )
        elif quality.score > window.quality.score * (
            1 if window.after_discontinuity else self.settings.replacement_quality_ratio
        ):
            window.image = image
            window.face = face
            window.observation = observation
            window.quality = quality
            window.appearance, window.stack = appearance, self._stack
        window.observation_count += 1
        window.after_discontinuity |= is_near_other_track
        self._last_seen_time = time
        return samples

    def record_skipped_step(self, time: float) -> None:
        """Record an analysis step at which the face was assumed to be present, without running detection."""
        self._last_skipped_time = time

    def is_lost(self, time: float) -> bool:
        """Return whether the face has been missing for longer than `max_gap`, which is a discontinuity."""
        return time - max(self._last_seen_time, self._last_skipped_time) > self.settings.max_gap

    def is_continuation(self, image: Image, face: Face, strict: bool) -> bool:
        """Return whether `face` would continue the track without a discontinuity. `strict` also rejects look-alikes."""
        quality, appearance = assess_quality(image, face, self._cropper.finder.detector.layout)
        if strict and self._last_usable and appearance @ self._last_usable[1] < self.settings.same_face_correlation:
            return False
        return not self._has_appearance_changed(quality, appearance) and not self._has_quality_dropped(quality)

    def close_window_if_due(self, time: float) -> list[FaceSample]:
        """Close the open window if it has reached its duration, and return the resulting samples."""
        duration = self.settings.first_window_duration if self._is_first_window else self.settings.window_duration
        return self._close_window() if self._window and time - self._window.start >= duration else []

    def finish(self) -> list[FaceSample]:
        """Return the remaining samples of a track that has ended."""
        return self._close_window() + self._resubmit_last_uncropped()

    def _close_window(self) -> list[FaceSample]:
        """Close the open window and return its sample. After a discontinuity, any resubmission precedes that."""
        window, self._window = self._window, None
        if window is None:
            return []
        quality, has_quality_dropped = window.quality, self._has_quality_dropped(window.quality)
        self._is_first_window, self._last_window_score = False, quality.score
        resubmissions = []
        if window.after_discontinuity or has_quality_dropped:
            resubmissions, self._has_pending_discontinuity = self._resubmit_last_uncropped(), True
        is_new_yaw = self._is_new_yaw(window)
        sample = FaceSample(
            self.track_id,
            window.start,
            self._last_seen_time,
            window.observation_count,
            self._has_pending_discontinuity,
            window.observation,
            quality,
            None,
            is_new_yaw,
        )
        if self._update_best_shots(window, is_new_yaw) if quality.is_usable else self._update_best_unusable(window):
            sample = self._attach_crop(window, sample)
        if quality.is_usable and sample.crop is not None:
            sample = replace(sample, stacked_crop=window.stack.compute_mean_crop(window.observation.time))
        if quality.is_usable:
            self._last_uncropped = (window, sample) if sample.crop is None else None
        return [*resubmissions, sample]

    def _resubmit_last_uncropped(self) -> list[FaceSample]:
        """Return the last usable window's sample with a crop, if it was reported without one."""
        last_uncropped, self._last_uncropped = self._last_uncropped, None
        return [self._attach_crop(*last_uncropped).to_resubmission()] if last_uncropped else []

    def _attach_crop(self, window: _Window, sample: FaceSample) -> FaceSample:
        """Return `sample` with its crop and occlusion-adjusted quality, marked novel if unlike the previous crop."""
        quality, crop = self._cropper.crop_and_check_occlusion(window.image, window.face, window.quality)
        previous_appearance, self._last_crop_appearance = self._last_crop_appearance, window.appearance
        is_dissimilar = previous_appearance is None or bool(
            window.appearance @ previous_appearance < self.settings.same_face_correlation
        )
        return replace(sample, quality=quality, crop=crop, is_novel=sample.is_novel or is_dissimilar)

    def _is_new_yaw(self, window: _Window) -> bool:
        """Return whether `window` shows the face at a new yaw, which is more informative than a repeated one."""
        yaw = estimate_yaw(window.face.points)
        min_quality = self.settings.new_yaw_quality_ratio * max([GOOD_QUALITY, *self._best_shot_scores])
        return window.quality.score > min_quality and all(
            abs(yaw - previous_yaw) > self.settings.min_new_yaw_difference for previous_yaw in self._best_shot_yaws
        )

    def _has_appearance_changed(self, quality: Quality, appearance: Array) -> bool:
        """Return whether `appearance` differs too much from the last usable one to be surely of the same face."""
        if not quality.is_usable or (last_usable := self._last_usable) is None:
            return False
        settings = self.settings
        threshold = settings.min_correlation + settings.min_correlation_per_quality * min(
            quality.score, last_usable[0].score
        )
        if self._recent_changes:
            # People on one camera can be very similar, but a stable face does not change that much in one step.
            adaptive_threshold = 1 - settings.sudden_change_factor * statistics.median(self._recent_changes)
            threshold = max(threshold, min(settings.sudden_change_max_correlation, adaptive_threshold))
        return float(appearance @ last_usable[1]) < threshold

    def _record_appearance(self, quality: Quality, appearance: Array) -> None:
        if quality.is_usable:
            if self._last_usable:
                self._recent_changes.append(1 - float(appearance @ self._last_usable[1]))
            self._last_usable = quality, appearance

    def _has_quality_dropped(self, quality: Quality) -> bool:
        previous_score = self._last_window_score
        return (
            previous_score >= self.settings.quality_drop_min_quality
            and quality.score < self.settings.quality_drop_ratio * previous_score
        )

    def _update_best_shots(self, window: _Window, is_new_yaw: bool) -> bool:
        """Add a usable `window` to the best shots if it qualifies, and return whether it did."""
        settings, score, time = self.settings, window.quality.score, window.observation.time
        # A different person needs their own best shots, so a discontinuity resets the ranking.
        best_scores = [] if self._has_pending_discontinuity else self._best_shot_scores
        if (
            len(best_scores) >= settings.high_quality_shot_count
            and best_scores[settings.high_quality_shot_count - 1] >= settings.high_quality_threshold
        ):
            threshold = settings.min_improvement_ratio * best_scores[0]
        elif len(best_scores) == settings.max_best_shots:
            threshold = settings.min_improvement_ratio * best_scores[-1]
        else:
            threshold = settings.min_quality_ratio * max(best_scores, default=0)
        if score <= threshold and not is_new_yaw and time - self._last_best_shot_time <= settings.crop_interval:
            return False
        if is_new_yaw or self._has_pending_discontinuity:
            self._best_shot_yaws = [
                *([] if self._has_pending_discontinuity else self._best_shot_yaws),
                estimate_yaw(window.face.points),
            ]
        self._best_shot_scores = heapq.nlargest(settings.max_best_shots, [*best_scores, score])
        self._last_best_shot_time, self._best_unusable_score, self._has_pending_discontinuity = time, -1, False
        return True

    def _update_best_unusable(self, window: _Window) -> bool:
        """Record an unusable `window`, and return whether it is the best so far of a face with no usable window."""
        is_best = (
            self._has_pending_discontinuity or not self._best_shot_scores
        ) and window.quality.score > self._best_unusable_score
        self._best_unusable_score = max(self._best_unusable_score, window.quality.score)
        return is_best
