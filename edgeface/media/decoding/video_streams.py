"""Listing the video streams of a file that need a search, such as a dash camera's front and cabin views."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import InputError
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.container import Container, is_thumbnail

_COMPARISON_FRACTIONS = (0.1, 0.5, 0.9)  # Two streams are compared at these fractions of their duration.
_COMPARISON_STEP_SECONDS = 0.001  # Every frame is selected, and only the compared ones are decoded.
_MAX_DURATION_DIFFERENCE_SECONDS = 1.0
_THUMBNAIL_SIDE_PIXELS, _THUMBNAIL_MARGIN_PIXELS = 32, 5  # Cameras burn the same text into the margins of every view.
_MIN_CONTRAST = 8  # A lower standard deviation of grey levels, as at night, cannot show that two views are the same.
_MIN_CORRELATION = 0.97


@dataclass(frozen=True)
class VideoStreamInfo:
    """One video stream of a file. `index` is the `stream_index` that `Clip` and `Container` take."""

    index: int
    width: int
    height: int


@dataclass(frozen=True)
class StreamSelection:
    """The video stream that a search reads. The default is the only stream of a file or a camera."""

    index: int | None = None  # The `stream_index` for `Clip`, and the `video_stream` of the events.
    is_primary: bool = True  # The primary stream is the one that `Clip` opens by default.

    @property
    def suffix(self) -> str:
        """The suffix of the stream's event IDs and annotated copy. It is empty for the primary stream."""
        return "" if self.is_primary else f"-v{self.index}"


def select_video_streams(path: Path) -> list[StreamSelection]:
    """Return at least one stream to search in `path`. If the file cannot be opened, its search reports the error."""
    with suppress(InputError, OSError):
        if len(streams := list_video_streams(path)) > 1:
            return [StreamSelection(stream.index, is_primary=stream is streams[0]) for stream in streams]
    return [StreamSelection()]


def list_video_streams(path: Path) -> list[VideoStreamInfo]:
    """Return at least one video stream of `path`, largest first, or raise InputError as `Clip` does.

    Cover art, thumbnails and smaller copies of another stream are left out. A doubtful stream is listed.
    """
    with closing(Container(path, None)) as container:
        streams = [
            VideoStreamInfo(stream.index, stream.codec_context.width, stream.codec_context.height)
            for stream in [stream for stream in container.video_streams if not is_thumbnail(stream)]
            or container.video_streams
        ]
    distinct_streams: list[VideoStreamInfo] = []
    for stream in streams:
        if not any(_is_proxy(path, stream, larger_stream) for larger_stream in distinct_streams):
            distinct_streams.append(stream)
    return distinct_streams


def _is_proxy(path: Path, stream: VideoStreamInfo, original: VideoStreamInfo) -> bool:
    """Return whether `stream` is a proxy of `original`. A second camera may be smaller too, so pixels decide."""
    if stream.width * stream.height >= original.width * original.height:
        return False
    try:
        with (
            closing(Clip(path, stream_index=stream.index)) as clip,
            closing(Clip(path, stream_index=original.index)) as original_clip,
        ):
            duration = original_clip.duration
            if not duration or not clip.duration or abs(duration - clip.duration) > _MAX_DURATION_DIFFERENCE_SECONDS:
                return False
            times = [fraction * duration for fraction in _COMPARISON_FRACTIONS]
            # The comparison is lazy, so two different views cost one frame of each.
            matches = map(_is_same_view, _iter_thumbnails(clip, times), _iter_thumbnails(original_clip, times))
            return all(next(matches, False) for _ in times)
    except InputError:  # The search of that stream reports the error.
        return False


def _iter_thumbnails(clip: Clip, times: list[float]) -> Iterator[Array]:
    """Yield a small grey image of the first decodable frame from each of the increasing `times`."""
    pending_frames = clip.iter_pending_frames(_COMPARISON_STEP_SECONDS)
    interior = slice(_THUMBNAIL_MARGIN_PIXELS, -_THUMBNAIL_MARGIN_PIXELS)
    for time in times:
        for pending_frame in pending_frames:
            if pending_frame.time >= time and (frame := pending_frame.decode()):
                gray_image = cv2.cvtColor(clip.to_rgb(frame), cv2.COLOR_RGB2GRAY)
                thumbnail = cv2.resize(gray_image, (_THUMBNAIL_SIDE_PIXELS,) * 2, interpolation=cv2.INTER_AREA)
                yield thumbnail[interior, interior]
                break


def _is_same_view(thumbnail: Array, other_thumbnail: Array) -> bool:
    return bool(
        min(thumbnail.std(), other_thumbnail.std()) >= _MIN_CONTRAST
        and np.corrcoef(thumbnail.ravel(), other_thumbnail.ravel())[0, 1] >= _MIN_CORRELATION
    )
