"""Selection of the frames that a search may analyse, from their times alone, before they are decoded."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import av

from edgeface.media.decoding.frames import Frame

MAX_SCAN_INTERVAL_SECONDS = 1.02  # Scan points are at most a second apart, with a margin for 29.97 fps and for jitter.
# The wait for a key frame is limited both in analysis steps and as a fraction of the key frame interval.
_MAX_WAIT_STEPS, _MAX_WAIT_FRACTION = 2, 0.25
_READ_AHEAD_FRAMES = 8  # This covers a one-second GOP, so decoding continues while deferred frames are analysed.


@dataclass(frozen=True)
class PendingFrame:
    """A selected frame that is decoded on demand.

    `scan_point_index` is None unless the frame is a scan point, which is always analysed. `content` is the decoded
    frame, or a function that decodes it and returns None if it is lost. `prefetch` does that decoding in advance on any
    thread, and is None if the frame is already decoded.
    """

    index: int
    time: float
    scan_point_index: int | None
    content: av.VideoFrame | Callable[[], av.VideoFrame | None]
    prefetch: Callable[[], None] | None = None
    is_keyframe: bool = False

    def decode(self) -> Frame | None:
        """Return the decoded frame, or None if it is lost to damage."""
        av_frame = self.content if isinstance(self.content, av.VideoFrame) else self.content()
        return av_frame and Frame(self.index, self.time, av_frame)


class FrameSelection(NamedTuple):
    """The result of selecting a frame. `scan_point_index` is None unless the frame is a scan point."""

    scan_point_index: int | None


class FrameSampler:
    """Selects a frame every `step_seconds`, and a scan point every second, as soon after a key frame as possible."""

    def __init__(self, step_seconds: float, wait_for_keyframe: bool, scan_every_frame: bool = False) -> None:
        """With `wait_for_keyframe`, a selection that is due just before a key frame moves to it, to save decoding."""
        self._scan_every_frame = scan_every_frame
        self._step_seconds = step_seconds
        self._max_wait_seconds = _MAX_WAIT_STEPS * step_seconds * wait_for_keyframe
        self._wait_seconds = 0.0
        self._next_due_time = self._last_scan_time = -math.inf
        self._scan_point_counter = count()

    def select_frame(
        self, time: float, frame_period: float, is_keyframe: bool = False, seconds_to_keyframe: float = math.inf
    ) -> FrameSelection | None:
        """Return a selection for the frame at `time`, or None to skip it. Call this for every frame, in order.

        Pass `seconds_to_keyframe` only if decoding is deferred, so that selecting the next key frame saves work.
        """
        if self._scan_every_frame:
            return FrameSelection(next(self._scan_point_counter))
        if is_keyframe:
            self._wait_seconds = min(self._max_wait_seconds, _MAX_WAIT_FRACTION * seconds_to_keyframe)
        seconds_since_scan = time - self._last_scan_time
        is_scan_point = seconds_since_scan + seconds_to_keyframe > MAX_SCAN_INTERVAL_SECONDS and (
            is_keyframe
            or seconds_to_keyframe <= MAX_SCAN_INTERVAL_SECONDS
            or seconds_since_scan + frame_period > MAX_SCAN_INTERVAL_SECONDS
        )
        if (
            self._step_seconds
            and not is_scan_point
            and (time < self._next_due_time or seconds_to_keyframe < self._wait_seconds)
        ):
            return None
        self._next_due_time = time + self._step_seconds
        self._last_scan_time = time if is_scan_point else self._last_scan_time
        return FrameSelection(next(self._scan_point_counter) if is_scan_point else None)


class FrameTimingEstimator:
    """Estimates a live source's frame period, and the time of its next key frame from the last key frame interval."""

    def __init__(self) -> None:
        self.frame_period = 0.0
        self._last_frame_time = self._last_keyframe_time = self._next_keyframe_time = math.inf

    def add_frame(self, time: float, is_keyframe: bool) -> None:
        self.frame_period, self._last_frame_time = max(time - self._last_frame_time, 0), time
        if is_keyframe:
            self._next_keyframe_time = (
                2 * time - self._last_keyframe_time if time > self._last_keyframe_time else math.inf
            )
            self._last_keyframe_time = time

    @property
    def seconds_to_keyframe(self) -> float:
        """The predicted time from the last frame to the next key frame, or infinity if it is unknown or overdue."""
        return (
            self._next_keyframe_time - self._last_frame_time
            if self._next_keyframe_time > self._last_frame_time
            else math.inf
        )


def prefetch_frames(
    frames: Iterable[PendingFrame], should_prefetch: Callable[[float], bool]
) -> Generator[PendingFrame, None, None]:
    """Yield `frames`, decoding ahead on another thread whenever `should_prefetch` is true of the next frame's time."""
    frames, futures, executor = iter(frames), dict[int, Future[None]](), ThreadPoolExecutor(1)
    try:
        upcoming_frames = deque(islice(frames, _READ_AHEAD_FRAMES))
        while upcoming_frames:
            for frame in upcoming_frames if should_prefetch(upcoming_frames[0].time) else ():
                if frame.prefetch and frame.index not in futures:
                    futures[frame.index] = executor.submit(frame.prefetch)
            yield (frame := upcoming_frames.popleft())
            if frame.scan_point_index is not None:  # Every frame up to a scan point has now been analysed or discarded.
                for index in [index for index in futures if index <= frame.index]:
                    futures.pop(index).cancel()
            upcoming_frames.extend(islice(frames, 1))
    finally:
        executor.shutdown(cancel_futures=True)
