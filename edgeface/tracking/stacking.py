"""Image stacking: registering and averaging recent low-quality observations of a face, to denoise its crop."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality
from edgeface.vision.transforms import compose_crop_transform, compose_transforms, fit_similarity, warp_crop

# Registration uses this square (left, top, side) of the standard aligned face, at this many pixels a side.
_PATCH_REGION, _PATCH_SIDE = (8.0, 16.0, 96.0), 40
_ECC_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 1e-3)
_NO_MASK = np.empty(0, np.uint8)  # OpenCV treats an empty mask as selecting every pixel.
_GAUSSIAN_KERNEL_SIZE = 3  # The unit is patch pixels.
_STORED_RADIUS = 1.1  # The stored part of a frame extends this many face sizes from the face's centre.


@dataclass(frozen=True)
class StackingSettings:
    """The thresholds that select the observations to stack. Times are in seconds."""

    max_quality: float = 0.9  # A better observation has little noise to remove, and stacking would blur its detail.
    max_observations: int = 8
    max_age: float = 1.0  # Maximum time from the reference observation, to which the others are registered.
    # Minimum correlation with the reference after registration. A lower one means that the pose or person has changed.
    min_correlation: float = 0.9


@dataclass(frozen=True, eq=False)
class _StackEntry:
    """The part of a frame around one observation of a face. `points` are in the coordinates of `image`."""

    time: float
    image: Image
    points: Array
    quality: float
    patch_transform: Array

    @cached_property
    def patch(self) -> Array:
        """The aligned greyscale patch that is used for registration."""
        return cv2.cvtColor(warp_crop(self.image, self.patch_transform, _PATCH_SIDE), cv2.COLOR_RGB2GRAY).astype(
            np.float32
        )


@dataclass
class ObservationStack:
    """The recent low-quality observations of one face. Create a new stack wherever the track may change person."""

    cropper: FaceCropper
    settings: StackingSettings = field(default_factory=StackingSettings)

    def __post_init__(self) -> None:
        self._entries = deque[_StackEntry](maxlen=self.settings.max_observations)
        self._flip_cycle = cycle((False, True))

    def add_observation(self, image: Image, face: Face, quality: Quality, time: float) -> None:
        """Store the part of `image` around `face`, if `quality` is below `max_quality`."""
        if quality.score < self.settings.max_quality:
            top_left = np.maximum(face.center - _STORED_RADIUS * face.size, 0).astype(int)
            right, bottom = np.maximum(face.center + _STORED_RADIUS * face.size, top_left + 1).astype(int)
            points = face.points - top_left
            patch_transform = compose_crop_transform(
                fit_similarity(points, self.cropper.finder.detector.layout), _PATCH_REGION, _PATCH_SIDE
            )
            self._entries.append(
                _StackEntry(
                    time,
                    image[top_left[1] : bottom, top_left[0] : right].copy(),
                    points,
                    quality.score,
                    patch_transform,
                )
            )

    def compute_mean_crop(self, time: float) -> Image | None:
        """Return the mean crop of the observation at `time` and those that register to it, or None if none does.

        Every second result is flipped horizontally, because successive means have mostly the same observations and
        would otherwise have correlated embedding errors.
        """
        should_flip = next(self._flip_cycle)
        reference = next((entry for entry in self._entries if entry.time == time), None)
        if reference is None:
            return None
        neighbors = (entry for entry in self._entries if 0 < abs(entry.time - time) <= self.settings.max_age)
        transforms = {
            entry: matrix for entry in neighbors if (matrix := self._register_entry(entry, reference)) is not None
        }
        if not transforms:
            return None
        transforms[reference] = np.eye(2, 3)
        weights = np.array([entry.quality for entry in transforms]) + 1e-6
        # Averaging the registered landmarks stabilises them without the lag of temporal smoothing.
        points = np.average(
            [entry.points @ transform[:, :2].T + transform[:, 2] for entry, transform in transforms.items()], 0, weights
        )
        crops = [self.cropper.warp_face(entry.image, points, transform) for entry, transform in transforms.items()]
        mean_crop = self.cropper.average_crops(crops, weights)
        return cv2.flip(mean_crop, 1) if should_flip else mean_crop

    def _register_entry(self, entry: _StackEntry, reference: _StackEntry) -> Array | None:
        """Return the affine transform from `entry.image` to `reference.image`, or None if they correlate poorly."""
        with suppress(cv2.error):  # OpenCV raises this if ECC does not converge.
            correlation, reference_to_entry = cv2.findTransformECC(
                reference.patch,
                entry.patch,
                np.eye(2, 3, dtype=np.float32),
                cv2.MOTION_AFFINE,
                _ECC_TERMINATION_CRITERIA,
                _NO_MASK,
                _GAUSSIAN_KERNEL_SIZE,
            )
            if correlation >= self.settings.min_correlation:
                return compose_transforms(
                    entry.patch_transform,
                    *map(cv2.invertAffineTransform, (reference_to_entry, reference.patch_transform)),
                )
        return None
