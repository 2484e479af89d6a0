"""Decoded frames, and their conversion to RGB images."""

from dataclasses import dataclass
from typing import SupportsFloat

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from edgeface.common.arrays import Image
from edgeface.media.decoding.decoders import PacketDecoder
from edgeface.media.decoding.hdr import convert_to_sdr

MAX_FRAME_PIXELS = 8192 * 4320  # This is 8K resolution.
MAX_FRAME_ASPECT_RATIO = 32  # The ratio of the longer side to the shorter is limited, as a scan upscales a thin frame.
_MAX_PIXEL_ASPECT_RATIO = 4  # A header that declares a more extreme ratio is treated as wrong.
# Surveillance recorders store these (width, height) sizes with no aspect tag. The values are pixel aspect ratios.
_RECORDER_ASPECT_RATIOS = {
    # The half-width modes are half D1, 720N, 1080N, 4M-N, 5M-N and 4K-N.
    **dict.fromkeys([(352, 576), (640, 720), (944, 1080), (960, 1080), (960, 1088)], 2.0),
    **dict.fromkeys([(1280, 1440), (1344, 1520), (1280, 1944), (1296, 1944), (1920, 2160)], 2.0),
    **dict.fromkeys([(704, 240), (704, 288)], 0.5),  # The half-height mode is 2CIF.
}
_COMBING_THRESHOLD = 3  # Motion makes one field's lines differ from the other's by more grey levels, on average.


@dataclass(frozen=True)
class Frame:
    """A decoded frame with its position in the source. It is converted to RGB only if it is analysed."""

    index: int
    time: float  # The time is in seconds from the first frame.
    av_frame: av.VideoFrame

    @property
    def size(self) -> tuple[int, int]:
        """The coded (width, height) in pixels."""
        return self.av_frame.width, self.av_frame.height


def get_frame_size_error(width: int, height: int) -> str | None:
    """Return the reason why `width` x `height` frames cannot be analysed, or None if they can."""
    if width * height > MAX_FRAME_PIXELS:
        return f"frames of {width} x {height} are larger than the limit of {MAX_FRAME_PIXELS:,} pixels (8K)"
    if max(width, height) > MAX_FRAME_ASPECT_RATIO * min(width, height):
        return f"frames of {width} x {height} are thinner than the limit of {MAX_FRAME_ASPECT_RATIO} to 1"
    return None


class FrameConverter:
    """Converts one stream's frames to RGB as a player displays them: upright, square-pixel, deinterlaced and SDR."""

    def __init__(
        self, codec: av.VideoCodecContext, pixel_aspect_ratio: SupportsFloat | None, upside_down: bool
    ) -> None:
        """Create a converter. `pixel_aspect_ratio` is the ratio that the container declares."""
        self._codecs, self._upside_down = [codec], upside_down
        self._container_aspect_ratio = _sanitize_aspect_ratio(pixel_aspect_ratio)
        self.notice: str | None = None  # This describes a converted frame whose aspect ratio is uncertain.
        # If the container overrides the codec's pixel aspect ratio, its value applies to every frame size.
        codec_aspect_ratio = _sanitize_aspect_ratio(codec.sample_aspect_ratio)
        self._is_ratio_overridden = (self._container_aspect_ratio or 1) != (codec_aspect_ratio or 1)
        self._aspect_ratios_by_size = {(codec.width, codec.height): self._container_aspect_ratio}
        self._display_matrix = (1, 0, 0, 1)
        self._rgb_reformatter, self._planar_reformatter = VideoReformatter(), VideoReformatter()

    def to_rgb(self, frame: Frame) -> Image:
        """Return `frame` as an RGB image of shape (height, width, 3)."""
        av_frame = frame.av_frame
        width = max(round(av_frame.width * self._get_pixel_aspect_ratio((av_frame.width, av_frame.height))), 1)
        planar_frame = av_frame
        # NVDEC outputs NV12. Converting that directly to RGB is slower and gives different pixel values.
        if av_frame.format.name == "nv12":
            planar_frame = self._planar_reformatter.reformat(av_frame, format="yuv420p", threads=1)
        image = self._rgb_reformatter.reformat(planar_frame, width, format="rgb24", threads=1).to_ndarray()
        image = convert_to_sdr(image, av_frame.color_trc, av_frame.color_primaries)
        if av_frame.interlaced_frame:
            image = _deinterlace(image)
        return np.ascontiguousarray(self._apply_display_matrix(image, av_frame))

    def register_decoder(self, decoder: PacketDecoder) -> PacketDecoder:
        """Register `decoder` as another source of this stream's frames, and return it."""
        self._codecs.append(decoder.codec)
        return decoder

    def update_display_matrix(self, av_frame: av.VideoFrame) -> None:
        """Store the display matrix of `av_frame`, if it has one. A codec may attach it to only one frame."""
        # With `av_frame.side_data`, some PyAV versions would keep the frame alive until a garbage collection.
        if matrix := SideDataContainer(av_frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
            a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
            self._display_matrix = (a, b, c, d)

    def _get_pixel_aspect_ratio(self, size: tuple[int, int]) -> float:
        """Return the pixel aspect ratio for frames of `size`: the declared one, or else that of a recorder's mode."""
        declared_ratio, recorder_ratio = self._get_declared_aspect_ratio(size), _RECORDER_ASPECT_RATIOS.get(size)
        if recorder_ratio and declared_ratio in (None, 1):
            self.notice = _describe_recorder_size(size, recorder_ratio, is_tagged=bool(declared_ratio))
        return declared_ratio or recorder_ratio or 1

    def _get_declared_aspect_ratio(self, size: tuple[int, int]) -> float | None:
        """Return the pixel aspect ratio that the stream declares for frames of `size`, or None.

        PyAV exposes only the decoder's current ratio, and the decoder may already have reached another frame size.
        """
        for codec in self._codecs:
            if (
                size not in self._aspect_ratios_by_size
                and not self._is_ratio_overridden
                and size == (codec.width, codec.height)
            ):
                self._aspect_ratios_by_size[size] = _sanitize_aspect_ratio(codec.sample_aspect_ratio)
        return self._aspect_ratios_by_size.get(size, self._container_aspect_ratio)

    def _apply_display_matrix(self, image: Image, av_frame: av.VideoFrame) -> Image:
        """Rotate and mirror `image` by the display matrix, which maps (x, y) to (ax + cy, bx + dy)."""
        self.update_display_matrix(av_frame)
        a, b, c, d = self._display_matrix
        if abs(b) > abs(a):
            image, a, d = cv2.transpose(image), c, b
        flip_x, flip_y = (a < 0) != self._upside_down, (d < 0) != self._upside_down
        return cv2.flip(image, -1 if flip_x and flip_y else int(flip_x)) if flip_x or flip_y else image


def _sanitize_aspect_ratio(ratio: SupportsFloat | None) -> float | None:
    """Return `ratio` as a float, or None if it is missing or implausible."""
    return float(ratio) if ratio and 1 / _MAX_PIXEL_ASPECT_RATIO <= float(ratio) <= _MAX_PIXEL_ASPECT_RATIO else None


def _describe_recorder_size(size: tuple[int, int], recorder_ratio: float, is_tagged: bool) -> str:
    """Return the notice for frames of a recorder's `size`. `is_tagged` means that they declare square pixels."""
    width, height = size
    mode, stretched_width = "half-width" if recorder_ratio > 1 else "half-height", round(width * recorder_ratio)
    if is_tagged:
        action = f"are tagged as square pixels and were searched as stored; if they are a recorder's {mode} frames"
    else:
        action = (
            f"have no aspect tag and were searched at {stretched_width} x {height}, as a recorder's {mode} frames; "
            "if they are not"
        )
    aspect_ratio = f"{stretched_width if is_tagged else width}:{height}"
    return (
        f"frames of {width} x {height} {action}, faces are distorted: "
        f"search a copy made with `ffmpeg -i CLIP -c copy -aspect {aspect_ratio} COPY.mp4`"
    )


def _deinterlace(image: Image) -> Image:
    """Return `image` with its even lines unchanged, and its odd lines interpolated wherever there is motion."""
    image = image.copy()
    lines_above, odd_lines, lines_below = image[:-2:2], image[1:-1:2], image[2::2]
    if odd_lines.size:
        combing = cv2.absdiff(
            odd_lines, cv2.min(cv2.max(odd_lines, cv2.min(lines_above, lines_below)), cv2.max(lines_above, lines_below))
        )
        motion_mask = cv2.blur(cv2.cvtColor(combing, cv2.COLOR_RGB2GRAY), (7, 7)) > _COMBING_THRESHOLD
        odd_lines[:] = cv2.copyTo(
            cv2.addWeighted(lines_above, 0.5, lines_below, 0.5, 0), motion_mask.view(np.uint8), odd_lines.copy()
        )
    return image
