"""Tone mapping of a whole scene for the detector, so that faces are detectable in its dark and its lit parts alike.

A single gain cannot do that: one that suits a dark scene saturates a face in a torch's beam.
"""

import cv2
import numpy as np

from edgeface.common.arrays import Image

_GRID_SIDE = 64  # Brightness is measured on a grid with this many cells on the image's longer side.
_NEIGHBORHOOD = (15, 15)  # A cell's gain suits the brightest cell in this neighbourhood, and is smoothed over it.
_TARGET_LEVEL = 170  # The gain raises that cell to this level.
_MAX_GAIN = 8
# Under a red or blue light, a weak channel's gain raises it to this fraction of `_TARGET_LEVEL`.
_MIN_CHANNEL_FRACTION = 0.5
# This curve doubles the contrast of shadows, for a backlit face. It leaves mid-tones almost unchanged, because a gamma
# curve washes out well-lit faces, and small or rotated ones are then missed.
_SHADOW_CURVE = np.interp(np.arange(256), [0, 25, 120, 255], [0, 52, 125, 255]).round().astype(np.uint8)
# In fog, the contrast is stretched until the levels span this range. A mostly blank image with one face already does.
_MIN_LEVEL_RANGE = 120
_STRETCHED_MID_LEVEL = 130  # The stretch centres the levels here.
_MAX_DARK_LEVEL = 30  # A scene with a lower mean level is dark.
_MIN_HIGHLIGHT_LEVEL = 80  # A cell at a higher level limits the gain of its neighbourhood to about 2.


def tone_map_scene(image: Image) -> Image:
    """Return `image` with a local gain in its dark areas, brighter shadows, and a contrast stretch if it is foggy."""
    peaks = cv2.blur(cv2.dilate(_compute_cell_means(image), np.ones(_NEIGHBORHOOD, np.uint8)), _NEIGHBORHOOD)
    if peaks.min() < _TARGET_LEVEL:
        channel_gains = _TARGET_LEVEL / np.maximum(peaks, 1, dtype=np.float32)
        min_gains = channel_gains.min(axis=2, keepdims=True)
        gains = np.clip(np.maximum(min_gains, channel_gains * _MIN_CHANNEL_FRACTION), 1, _MAX_GAIN)
        image = cv2.multiply(image, cv2.resize(gains, image.shape[1::-1]), dtype=cv2.CV_8U)
    image = cv2.LUT(image, _SHADOW_CURVE)
    levels = _compute_cell_means(image).mean(axis=2)
    if (gain := min(_MIN_LEVEL_RANGE / max(float(np.ptp(levels)), 1), _MAX_GAIN)) > 1:
        mid_level = float(levels.min() + levels.max()) / 2
        image = cv2.addWeighted(image, gain, image, 0, _STRETCHED_MID_LEVEL - gain * mid_level)
    return image


def has_highlight_in_darkness(image: Image) -> bool:
    """Return whether `image` is dark but has a highlight, near which `tone_map_scene` leaves a face too dark to detect.

    The highlight may be a lamp, a time stamp or an overexposed face, so no single gain suits its neighbourhood.
    """
    return bool(image[::8, ::8].mean() < _MAX_DARK_LEVEL and _compute_cell_means(image).max() > _MIN_HIGHLIGHT_LEVEL)


def _compute_cell_means(image: Image) -> Image:
    scale = min(_GRID_SIDE / max(image.shape), 1)
    grid_size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
    return cv2.resize(image, grid_size, interpolation=cv2.INTER_AREA)
