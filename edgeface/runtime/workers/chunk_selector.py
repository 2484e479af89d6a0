"""Selection of the frames in one worker's chunk of a clip. `ChunkingWorkerPool` merges the workers' messages."""

import math
from collections.abc import Callable, Iterable, Iterator

from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.runtime.messages import ClipChunk
from edgeface.tracking.processor import FrameProcessor

MIN_CHUNK_SECONDS = 10.0  # A shorter chunk does not justify the cost of a worker.
# A chunk starts only after scan points have shown no face for this long. In a crowd no handover is possible, so no
# later chunk starts and wastes a core.
_MIN_EMPTY_SECONDS = 2.1


class ChunkFrameSelector:
    """Selects the frames of one chunk of a clip. If the clip cannot be split, the first chunk gets all frames.

    A chunk starts at the first scan point in its time range that follows `_MIN_EMPTY_SECONDS` with no face. It
    continues past its range until the frame processor is idle, which takes a longer interval with no face. By then
    the chunk whose range contains that time has started, and is in the same state.
    """

    def __init__(self, chunk: ClipChunk, clip: Clip, processor: FrameProcessor, keep_alive: Callable[[], None]) -> None:
        self.is_handover = False  # True once the chunk has ended before the end of the clip.
        self._is_first_chunk = not chunk.chunk_index
        self._clip = clip
        self._processor = processor
        self._keep_alive = keep_alive
        chunk_count = max(min(chunk.chunk_count, int((clip.duration or 0) / MIN_CHUNK_SECONDS)), 1)
        self._start_time, self._end_time = (
            (clip.duration or 0) * index / chunk_count if index < chunk_count else math.inf
            for index in (chunk.chunk_index, chunk.chunk_index + 1)
        )
        self._is_splittable: bool | None = None

    def select_frames(self, frames: Iterable[PendingFrame]) -> Iterator[PendingFrame]:
        """Yield `frames` from the start of the chunk onwards."""
        has_started, last_face_time = self._is_first_chunk, -math.inf
        for frame in frames:
            if (
                self._is_splittable is None
                and frame.scan_point_index is not None
                and frame.time >= MIN_CHUNK_SECONDS / 2
            ):
                # Without on-demand decoding, each chunk would have to decode all preceding frames.
                self._is_splittable = bool(frame.prefetch)
            if not has_started:
                if self._is_splittable is False or self._start_time == math.inf or frame.time >= self._end_time:
                    self.is_handover = True
                    return
                self._keep_alive()
                if (
                    frame.time >= self._start_time - _MIN_EMPTY_SECONDS
                    and (is_empty := self._is_empty(frame)) is not None
                ):
                    last_face_time = last_face_time if is_empty else frame.time
                    has_started = frame.time >= self._start_time and frame.time - last_face_time > _MIN_EMPTY_SECONDS
            if has_started:
                yield frame

    def check_chunk_end(self, frame: PendingFrame) -> bool:
        """Return whether the chunk ends at `frame`, which has just been analysed, and update `is_handover`."""
        if self._is_splittable and frame.scan_point_index is not None and frame.time >= self._end_time:
            self.is_handover = self._processor.is_idle(frame.time)
        return self.is_handover

    def _is_empty(self, pending_frame: PendingFrame) -> bool | None:
        """Return whether the frame shows no face, or None if it is not a scan point or cannot be decoded."""
        if pending_frame.scan_point_index is None or not (frame := pending_frame.decode()):
            return None
        return self._processor.is_scan_point_empty(
            frame.index, frame.time, self._clip.to_rgb(frame), pending_frame.scan_point_index
        )
