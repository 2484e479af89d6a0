"""Encoding of H.264 MP4 video for playback."""

from collections.abc import Iterable
from fractions import Fraction
from typing import BinaryIO

import av
import cv2

from edgeface.common.arrays import Image

_TICKS_PER_SECOND = 90_000
# CABAC and deblocking keep the file small.
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "24", "x264-params": "cabac=1:deblock=1"}


def write_mp4(frames: Iterable[tuple[float, Image]], frame_rate: float, file: BinaryIO, comment: str) -> None:
    """Write (seconds, image) `frames` to `file` as an MP4. It has no audio, which would contain bystanders' voices."""
    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        stream = container.add_stream("libx264", Fraction(frame_rate).limit_denominator(1001), _ENCODER_OPTIONS)
        codec = stream.codec_context
        stream.time_base = codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        pts = -1
        for time, image in frames:
            if pts < 0:  # H.264 requires one frame size, with even dimensions.
                codec.height, codec.width = (side + side % 2 for side in image.shape[:2])
            frame = av.VideoFrame.from_ndarray(_resize_and_pad(image, codec.width, codec.height), format="rgb24")
            frame.pts = pts = max(round(time * _TICKS_PER_SECOND), pts + 1)
            frame.time_base = Fraction(1, _TICKS_PER_SECOND)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _resize_and_pad(image: Image, width: int, height: int) -> Image:
    """Scale `image` to fit `width` x `height` at its own aspect ratio, and pad its right and bottom with black."""
    if not (0 <= width - image.shape[1] <= 1 and 0 <= height - image.shape[0] <= 1):
        scale = min(width / image.shape[1], height / image.shape[0])
        image = cv2.resize(image, [max(int(side * scale), 1) for side in image.shape[1::-1]])
    return cv2.copyMakeBorder(image, 0, height - image.shape[0], 0, width - image.shape[1], cv2.BORDER_CONSTANT)
