"""Detection of time-lapse video, in which a face may be in only a few consecutive frames."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from edgeface.common.arrays import Array
from edgeface.media.decoding.container import DECODER_OPTIONS, Container
from edgeface.media.decoding.decoders import PacketDecoder

_CAPTURE_RATE_TAG = "com.android.capture.fps"
_MIN_SPEED_FACTOR = 2  # The playback rate is at least this multiple of a tagged capture rate.
_MIN_PLAYBACK_RATE = 20  # At a lower frame rate, real-time motion is discontinuous too.
_SAMPLE_FRAME_COUNT, _GRID_SIZE = 24, (64, 48)
_MAX_STATIC_FRAMES = 15  # With more static frames, too few remain to assess the motion.
_MIN_RELATIVE_PACKET_SIZE = 0.03  # A packet under this fraction of the key frame's size is a static frame.
_CHANGE_THRESHOLD = 12  # A smaller difference in grey levels is noise.
_MIN_CHANGED_FRACTION = 0.01  # A frame in which a smaller fraction of the grid changed is static.
_MAX_FOREGROUND_FRACTION = 0.5  # If more of the grid ever changes, the camera moves or the light flashes.
# Continuous motion changes the image much less in one frame than in `_LONG_INTERVAL_FRAMES`.
_LONG_INTERVAL_FRAMES, _MIN_CHANGE_RATIO = 4, 0.65


def is_time_lapse(path: Path, container: Container) -> bool:
    """Return whether the tags or the first frames of `container`, which is open on `path`, show a time-lapse."""
    # With a variable frame rate, as on phones, FFmpeg's guessed rate is often a multiple of the real one.
    frame_rate = float(container.stream.average_rate or container.stream.guessed_rate or 0)
    with suppress(KeyError, ValueError):
        return 0 < float(container.tags[_CAPTURE_RATE_TAG]) <= frame_rate / _MIN_SPEED_FACTOR
    if container.has_audio or frame_rate < _MIN_PLAYBACK_RATE:
        return False
    with closing(Container(path, None, container.stream.index)) as probe:
        packets = [packet for packet, _ in islice(probe.iter_packets(), _SAMPLE_FRAME_COUNT) if packet]
        # Packet sizes show a static scene without any decoding.
        min_size = _MIN_RELATIVE_PACKET_SIZE * max((packet.size for packet in packets), default=0)
        if len(packets) < _SAMPLE_FRAME_COUNT or sum(packet.size < min_size for packet in packets) > _MAX_STATIC_FRAMES:
            return False
        return _has_discontinuous_motion(_iter_luma_grids(probe.stream.codec_context, packets))


def _iter_luma_grids(codec: av.VideoCodecContext, packets: list["av.Packet[Any]"]) -> Iterator[Array]:
    """Yield the grey levels of each frame in `packets` on a coarse grid, until the first damage."""
    codec.thread_count, codec.options = 1, dict(DECODER_OPTIONS)
    decoder, reformatter = PacketDecoder(codec, None), VideoReformatter()
    for packet in (*packets, None):
        frames, has_error = decoder.decode(packet)
        if has_error or any(frame.is_corrupt for frame in frames):
            return
        for frame in frames:
            yield reformatter.reformat(frame, *_GRID_SIZE, "gray", interpolation="AREA", threads=1).to_ndarray()


def _has_discontinuous_motion(luma_grids: Iterable[Array]) -> bool:
    """Return whether a foreground jumps from frame to frame against a fixed background. Stop as soon as it cannot."""
    grids: list[Array] = []
    foreground, static_frame_count = np.zeros(_GRID_SIZE[::-1], bool), 0
    for grid in luma_grids:
        if grids:
            foreground |= _compute_change(grid, grids[0]) > 0
            static_frame_count += bool(np.mean(_compute_change(grid, grids[-1]) > 0) < _MIN_CHANGED_FRACTION)
        if foreground.mean() > _MAX_FOREGROUND_FRACTION or static_frame_count > _MAX_STATIC_FRAMES:
            return False
        grids.append(grid)
    if len(grids) < _SAMPLE_FRAME_COUNT:
        return False
    indices = range(_LONG_INTERVAL_FRAMES, len(grids))
    short_change, long_change = (
        sum(_compute_change(grids[index], grids[index - interval]).mean() for index in indices)
        for interval in (1, _LONG_INTERVAL_FRAMES)
    )
    return bool(short_change >= _MIN_CHANGE_RATIO * long_change)


def _compute_change(grid: Array, other_grid: Array) -> Array:
    """Return the absolute differences between two grids, with 0 for noise."""
    differences: Array = cv2.absdiff(grid, other_grid)
    differences[differences <= _CHANGE_THRESHOLD] = 0
    return differences
