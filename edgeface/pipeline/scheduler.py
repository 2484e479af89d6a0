"""On-demand analysis: which of a source's frames are decoded depends on the faces in view and their decisions."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

from edgeface.common.arrays import Image
from edgeface.media.decoding.frames import Frame
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.tracking.processor import FrameProcessor
from edgeface.tracking.samples import TrackUpdate

ImageConverter: TypeAlias = Callable[[Frame], Image]


@dataclass(frozen=True)
class FrameResult:
    """The frame processor's output for one frame."""

    frame: Frame | None  # None if the updates only end tracks.
    updates: list[TrackUpdate]
    processing_seconds: float = 0  # Time spent in the frame processor.


@dataclass(frozen=True)
class ResolutionChange:
    """A change of frame size (width, height), which ends every track."""

    previous_size: tuple[int, int]
    current_size: tuple[int, int]

    def format_message(self) -> str:
        return "resolution changed from {}x{} to {}x{}".format(*self.previous_size, *self.current_size)


class FrameScheduler:
    """Passes a frame processor the frames that it needs.

    While no decision is open, only scan points are decoded, and the frames between them are deferred. If the next scan
    point shows a new or changed face, or that a candidate has left, the deferred frames are analysed first.

    The methods are generators: the caller updates `FrameProcessor.settled_tracks` between results.
    """

    def __init__(self, processor: FrameProcessor) -> None:
        self._processor = processor
        self._deferred_frames: list[tuple[PendingFrame, ImageConverter]] = []
        self._frame_size: tuple[int, int] | None = None

    def submit_frame(
        self, pending_frame: PendingFrame, to_image: ImageConverter
    ) -> Iterator[FrameResult | ResolutionChange]:
        """Analyse or defer the next sampled frame."""
        can_defer = bool(self._deferred_frames) or not self._processor.needs_frames(pending_frame.time)
        if self._processor.on_demand and pending_frame.scan_point_index is None and can_defer:
            self._deferred_frames.append((pending_frame, to_image))
        else:
            yield from self._analyze_frame(pending_frame, to_image)

    def flush(self) -> Iterator[FrameResult | ResolutionChange]:
        """At the end of the source, analyse the deferred frames if a face is in view, to find when it was last seen."""
        if self._processor.has_visible_faces:
            self._processor.settled_tracks = {}
            yield from self._analyze_deferred_frames()

    def reset(self) -> FrameResult:
        """Discard the deferred frames and end every track."""
        self._deferred_frames, self._frame_size = [], None
        return FrameResult(None, self._processor.finish())

    def _analyze_frame(
        self, pending_frame: PendingFrame, to_image: ImageConverter
    ) -> Iterator[FrameResult | ResolutionChange]:
        """Analyse `pending_frame`, preceded by the deferred frames unless it shows that they can be skipped."""
        if not (frame := pending_frame.decode()):
            # A scan point that fails to decode cannot show that the deferred frames are empty.
            yield from self._analyze_deferred_frames()
            return
        get_image, start_time, updates = cache(partial(to_image, frame)), time.monotonic(), None
        if self._deferred_frames and pending_frame.scan_point_index is not None and frame.size == self._frame_size:
            last_deferred_time = self._deferred_frames[-1][0].time
            updates = self._processor.try_skip_to_scan_point(
                frame.index, frame.time, get_image(), pending_frame.scan_point_index, last_deferred_time
            )
        if updates is None:
            yield from self._analyze_deferred_frames()
            previous_size, self._frame_size = self._frame_size, frame.size
            if previous_size and previous_size != frame.size:
                yield FrameResult(None, self._processor.finish())
                yield ResolutionChange(previous_size, frame.size)
            start_time = time.monotonic()
            updates = self._processor.process_frame(frame.index, frame.time, get_image, pending_frame.scan_point_index)
        self._deferred_frames = []
        yield FrameResult(frame, updates, time.monotonic() - start_time)

    def _analyze_deferred_frames(self) -> Iterator[FrameResult | ResolutionChange]:
        frames, self._deferred_frames = self._deferred_frames, []
        for pending_frame, to_image in frames:
            yield from self._analyze_frame(pending_frame, to_image)
