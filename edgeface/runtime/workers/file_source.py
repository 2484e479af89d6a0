"""A video file as a worker's source: read as fast as possible in a replay, and in real time in a live run."""

import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from edgeface.common.checksum import compute_sha256
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.decoders import create_hwaccel
from edgeface.media.decoding.sampling import PendingFrame, prefetch_frames
from edgeface.pipeline.source_pipeline import PipelineOutput
from edgeface.runtime.messages import SourceDegraded, SourceEnded, SourceStarted
from edgeface.runtime.workers.chunk_selector import ChunkFrameSelector
from edgeface.runtime.workers.frame_source import FrameConsumer, FrameGenerator, FrameSource, SourceContext
from edgeface.runtime.workers.progress_reporter import KEEPALIVE_INTERVAL_SECONDS
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS

_ACTIVE_SECONDS = 1.5  # Seconds of video for which prefetching continues after a non-scan frame was analysed.


class FileSource(FrameSource):
    """Reads one clip, or one chunk of it, to its end."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._path = Path(context.assignment.camera.source)
        self._selector: ChunkFrameSelector | None = None
        self._active_until = 0.0  # The video time until which frames between scan points are expected to be needed.

    def read_frames(self, process_frames: FrameConsumer) -> None:
        context = self._context
        assignment, reporter = context.assignment, context.reporter
        with closing(self._open_clip()) as clip:
            self._selector = ChunkFrameSelector(assignment.chunk, clip, context.processor, context.keep_alive)
            sha256 = None if assignment.chunk.chunk_index else compute_sha256(self._path, context.keep_alive)
            reporter.send_message(SourceStarted(sha256, clip.duration))
            frames = clip.iter_pending_frames(ANALYSIS_STEP_SECONDS, wait_for_keyframe=not assignment.thorough)
            if assignment.is_live:
                process_frames(self._iter_realtime_frames(frames), clip.to_rgb)
            else:
                process_frames(
                    prefetch_frames(self._selector.select_frames(frames), self._should_prefetch), clip.to_rgb
                )
        if self._selector.is_handover:
            reporter.send_message(SourceEnded(damage=clip.get_damage_report(), is_handover=True))
        else:
            self._report_end(clip)

    def observe_output(self, pending_frame: PendingFrame, output: PipelineOutput) -> None:
        if output.frame and (output.frame.index != pending_frame.index or pending_frame.scan_point_index is None):
            self._active_until = pending_frame.time + _ACTIVE_SECONDS

    def is_last_frame(self, pending_frame: PendingFrame) -> bool:
        return bool(self._selector and self._selector.check_chunk_end(pending_frame))

    def _open_clip(self) -> Clip:
        assignment = self._context.assignment
        hwaccel = create_hwaccel(assignment.decoder)
        return Clip(
            self._path, assignment.decoder_thread_count, assignment.camera.upside_down, hwaccel, assignment.stream_index
        )

    def _report_end(self, clip: Clip) -> None:
        """Send the final counters of `clip`, its notice if it has one, and `SourceEnded`."""
        reporter = self._context.reporter
        reporter.visibility.accumulate_until(clip.elapsed_seconds)
        reporter.set_position(clip.frame_count, clip.elapsed_seconds)
        reporter.report_progress()
        if clip.notice:
            reporter.send_message(SourceDegraded(clip.notice))
        problem = clip.damage_message and f"{self._path}: {clip.damage_message}"
        reporter.send_message(SourceEnded(problem, clip.get_damage_report()))

    def _should_prefetch(self, timestamp: float) -> bool:
        """Return whether to decode ahead from `timestamp` on another thread.

        In a crowd someone arrives in most seconds, so deferred frames are likely to be needed soon after others were.
        """
        is_active = self._context.processor.needs_frames(timestamp) or timestamp < self._active_until
        return self._context.assignment.thorough or (is_active and self._context.has_spare_core())

    def _iter_realtime_frames(self, frames: Iterable[PendingFrame]) -> FrameGenerator:
        """Yield the `frames` that are not shed, at the speed at which they were recorded."""
        reporter, shedder = self._context.reporter, self._context.shedder
        epoch, resume_index = reporter.get_or_set_epoch(time.monotonic()), reporter.counters.frame_count
        for frame in frames:
            capture_time = epoch + frame.time
            self._context.keep_alive()
            while (wait_seconds := capture_time - time.monotonic()) > 0:
                time.sleep(min(wait_seconds, KEEPALIVE_INTERVAL_SECONDS))
                self._context.keep_alive()
            # A previous worker may have analysed the first frames, and its alerts must not be raised again.
            if frame.index < resume_index:
                continue
            is_decoded = not frame.prefetch or shedder.should_decode(capture_time, -wait_seconds, frame.is_keyframe)
            if is_decoded and shedder.should_analyze(capture_time, -wait_seconds, self._can_shed(frame)):
                reporter.arrival_time = capture_time
                yield frame
