"""Measurement of the seconds of a clip that are too dark or too blurred to search. docs/files.md has the results."""

import math
import re
from typing import Literal

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from edgeface.common.arrays import Array
from edgeface.media.decoding.frames import Frame

VisibilityDefect = Literal["dark", "blurred"]

MIN_MEASUREMENT_INTERVAL_SECONDS = 0.22
# A defect counts only if it lasts this many consecutive measured frames. A shorter one, as when the wearer turns,
# hides nobody.
MIN_DEFECT_FRAMES = 2
# Levels and contrasts are in grey levels, from 0 (black) to 255 (white). An edge gives a cell a contrast of about a
# seventh of the edge's height.
DIM_LEVEL = 80  # Below this median level, low contrast is attributed to lighting, and median cell contrast to noise.
DARK_CONTRAST = 4.0  # A dim frame is dark if its contrast exceeds the noise by less than this.
BLANK_CONTRAST = 1.5  # A brighter frame is blank if its contrast exceeds the noise by less than this.
FAINT_CONTRAST = 6.0  # A brighter frame with less contrast than this is fogged, unless its edges are sharp.
# An edge's sharpness is its rise over one sample divided by its rise over six: from 1/6 for a ramp to 1 for a step.
FOGGED_SHARPNESS = 0.45
BLURRED_SHARPNESS = 0.25  # A frame with less sharpness than this is blurred, whatever its contrast.
# In a dim frame, samples from this level are a lamp, and contrast within this neighbourhood of them is ignored.
_LAMP_LEVEL, _LAMP_NEIGHBORHOOD = 240, (15, 15)
_EDGE_SPAN_SAMPLES = 6
_MIN_EDGE_HEIGHT = 20  # A rise of fewer grey levels may be a lighting gradient on a wall.
_MIN_EDGE_LENGTH = 8  # An edge must cross this many lines, so that a hot pixel does not count as one.

_TARGET_SAMPLE_COUNT = 320 * 240  # About this many samples are taken from a frame of any size.
# These fractions of the height and the width are excluded on each side, because cameras overlay timestamps there.
_MARGIN_FRACTIONS = (0.15, 0.08)
_CELL_SIDE_SAMPLES = 12
# The first plane of these pixel formats contains only luma.
_PLANAR_LUMA_FORMAT_PATTERN = re.compile(r"(yuv[aj]?\d+p|gray|nv\d\d|p[024])(\d+le)?")


class VisibilityMeter:
    """Accumulates `dark_seconds` and `blurred_seconds`. No time counts as both."""

    def __init__(self) -> None:
        self.dark_seconds = self.blurred_seconds = 0.0
        self._last_measurement_time = -math.inf  # A measured frame's defect is assumed to last until the next one.
        self._defect: VisibilityDefect | None = None
        self._has_clear_frame = False
        self._consecutive_defect_count = 0
        self._pending_seconds = {"dark": 0.0, "blurred": 0.0}  # These are discarded if the defect is too short.
        self._reformatter = VideoReformatter()

    def add_frame(self, frame: Frame) -> None:
        """Measure the next analysed `frame`, unless the previous measurement is too recent."""
        if frame.time - self._last_measurement_time >= MIN_MEASUREMENT_INTERVAL_SECONDS:
            self.accumulate_until(frame.time)
            self._last_measurement_time, self._defect = (
                frame.time,
                detect_visibility_defect(self._sample_luma(frame.av_frame)),
            )
            self._consecutive_defect_count = self._consecutive_defect_count + 1 if self._defect else 0

    def accumulate_until(self, end_seconds: float) -> None:
        """Attribute the time up to `end_seconds` to the last measured frame's defect. Call it at the clip's end."""
        if self._defect:
            self._pending_seconds[self._defect] += max(end_seconds - self._last_measurement_time, 0)
            self._last_measurement_time = end_seconds
        elif math.isfinite(self._last_measurement_time):
            self._has_clear_frame, self._pending_seconds = True, dict.fromkeys(self._pending_seconds, 0.0)
        if self._consecutive_defect_count >= MIN_DEFECT_FRAMES or not self._has_clear_frame:
            self.dark_seconds = self.dark_seconds + self._pending_seconds["dark"]
            self.blurred_seconds = self.blurred_seconds + self._pending_seconds["blurred"]
            self._pending_seconds = dict.fromkeys(self._pending_seconds, 0.0)

    def _sample_luma(self, frame: av.VideoFrame) -> Array:
        """Return the grey levels of `frame`, from 0 to 255, on a regular grid inside the margins."""
        stride = max(round(math.sqrt(frame.width * frame.height / _TARGET_SAMPLE_COUNT)), 1)
        if not _PLANAR_LUMA_FORMAT_PATTERN.fullmatch(frame.format.name):  # The format is RGB, or a webcam's packed YUV.
            size = max(frame.width // stride, 1), max(frame.height // stride, 1)
            frame, stride = self._reformatter.reformat(frame, *size, "gray", interpolation="POINT", threads=1), 1
        format_name, bit_depth, plane = frame.format.name, frame.format.components[0].bits, frame.planes[0]
        luma = np.frombuffer(memoryview(plane), np.uint8 if bit_depth == 8 else "<u2").reshape(frame.height, -1)
        top, left = int(_MARGIN_FRACTIONS[0] * frame.height), int(_MARGIN_FRACTIONS[1] * frame.width)
        samples: Array = luma[top : frame.height - top : stride, left : frame.width - left : stride].astype(np.float32)
        scale = 256 if format_name.startswith("p") else 2 ** (bit_depth - 8)  # P010 and similar use the high bits.
        is_full_range = (
            format_name.startswith(("yuvj", "gray")) or frame.color_range == av.video.reformatter.ColorRange.JPEG
        )
        black_level, white_level = (0, 255) if is_full_range else (16, 235)
        samples -= black_level * scale
        samples *= 255 / (white_level - black_level) / scale
        return samples


def detect_visibility_defect(luma: Array) -> VisibilityDefect | None:
    """Return the defect that would hide a face in `luma`, which has grey levels of shape (rows, columns), or None."""
    row_count, column_count = (side // _CELL_SIDE_SAMPLES for side in luma.shape)
    if row_count * column_count < 4:  # The image is too small to assess.
        return None

    def compute_sorted_cell_means(values: Array) -> Array:
        cropped_values = values[: row_count * _CELL_SIDE_SAMPLES, : column_count * _CELL_SIDE_SAMPLES]
        return np.sort(cv2.resize(cropped_values, (column_count, row_count), interpolation=cv2.INTER_AREA), axis=None)

    levels = compute_sorted_cell_means(luma)
    is_dim = levels[len(levels) // 2] < DIM_LEVEL
    sample_contrasts = cv2.absdiff(cv2.blur(luma, (3, 3)), cv2.blur(luma, (9, 9)))
    if is_dim:
        sample_contrasts[cv2.dilate(luma, np.ones(_LAMP_NEIGHBORHOOD, np.uint8)) >= _LAMP_LEVEL] = 0
    contrasts = compute_sorted_cell_means(sample_contrasts)
    # The second-highest contrast is used, because a face in torchlight covers only a few cells.
    contrast, noise = contrasts[-2], contrasts[len(contrasts) // 2]
    if is_dim and contrast - noise < DARK_CONTRAST:
        return "dark"
    # Rows and columns are measured separately, because camera shake blurs in only one direction.
    edges = [_measure_steepest_edge(cv2.blur(lines, (1, 3))) for lines in (luma, cv2.transpose(luma))]
    if not is_dim and contrast < FAINT_CONTRAST:
        rise, height = max(edges, key=lambda edge: edge[1])
        if contrast - noise < BLANK_CONTRAST or rise < FOGGED_SHARPNESS * height:
            return "blurred"
    is_blurred = any(height >= _MIN_EDGE_HEIGHT and rise < BLURRED_SHARPNESS * height for rise, height in edges)
    return "blurred" if is_blurred else None


def _measure_steepest_edge(lines: Array) -> tuple[float, float]:
    """Return the largest rise that `_MIN_EDGE_LENGTH` of `lines` reach over one sample, and over the edge span."""
    rises, heights = (
        np.sort(cv2.absdiff(lines[:, span:], lines[:, :-span]).max(axis=1)) for span in (1, _EDGE_SPAN_SAMPLES)
    )
    return float(rises[-_MIN_EDGE_LENGTH]), float(heights[-_MIN_EDGE_LENGTH])
