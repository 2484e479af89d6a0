"""A camera as a worker's source: it is read indefinitely, and reconnected when it fails."""

import time
from contextlib import closing
from dataclasses import replace

from tenacity import Retrying, retry_if_exception_type, wait_exponential

from edgeface.common.child_process import release_free_memory
from edgeface.common.errors import InputError, SourceOfflineError
from edgeface.media.decoding.decoders import create_hwaccel
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.media.streams.live_stream import LiveStream
from edgeface.pipeline.source_pipeline import PipelineOutput
from edgeface.runtime.messages import SourceLost, SourceStarted
from edgeface.runtime.workers.footage_cutter import FootageCutter
from edgeface.runtime.workers.frame_source import FrameConsumer, FrameGenerator, FrameSource, SourceContext
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS

_RECONNECT_BACKOFF = wait_exponential(multiplier=0.2, max=1.5)  # The cap is low, so that a camera reconnects quickly.
_STABLE_CONNECTION_SECONDS = 5.0  # A connection that lasts this long resets the backoff.
_TRIM_INTERVAL_PACKETS = 150  # Camera packets between releases of the free memory that frames leave in the heap.


class CameraSource(FrameSource):
    """Reads a live stream, and sheds frames when the pipeline is behind."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._footage_cutter: FootageCutter | None = None  # Set while a connection is open.

    def read_frames(self, process_frames: FrameConsumer) -> None:
        while True:
            retrying = Retrying(wait=_RECONNECT_BACKOFF, retry=retry_if_exception_type(InputError))
            retrying(self._read_connection, process_frames)

    def observe_decisions(self, output: PipelineOutput) -> None:
        if self._footage_cutter and (epoch := self._context.reporter.counters.epoch):
            self._footage_cutter.update_cuts(output, epoch)

    def _read_connection(self, process_frames: FrameConsumer) -> None:
        """Read one connection until it fails. Raise `InputError` if it failed quickly, so that the caller backs off."""
        assignment, reporter = self._context.assignment, self._context.reporter
        reporter.report_progress()
        self._context.keep_alive()
        start_time = time.monotonic()
        try:
            with closing(LiveStream(assignment.camera, create_hwaccel(assignment.decoder))) as stream:
                self._footage_cutter = FootageCutter(stream.buffer, reporter.send_message)
                process_frames(self._iter_frames(stream, self._footage_cutter), stream.to_rgb)
        except InputError as error:
            self._footage_cutter = None
            reporter.send_message(SourceLost(str(error), is_absent=isinstance(error, SourceOfflineError)))
            if time.monotonic() - start_time < _STABLE_CONNECTION_SECONDS:
                raise

    def _iter_frames(self, stream: LiveStream, footage_cutter: FootageCutter) -> FrameGenerator:
        """Yield the frames that are due and not shed. Indexes and times continue across reconnections."""
        reporter, shedder = self._context.reporter, self._context.shedder
        index_offset, has_started = reporter.counters.frame_count, False
        for item in stream.iter_frames(shedder.should_decode, ANALYSIS_STEP_SECONDS, lambda: shedder.on_demand):
            reporter.set_position(index_offset + stream.received_frame_count, reporter.counters.video_seconds)
            footage_cutter.forward_packets()
            if isinstance(item, PendingFrame):
                epoch, reporter.arrival_time = reporter.get_or_set_epoch(item.time), stream.arrival_time
                frame = replace(item, index=index_offset + item.index, time=item.time - epoch)
                if not has_started:
                    reporter.send_message(SourceStarted())
                    has_started = True
                if shedder.should_analyze(item.time, time.monotonic() - stream.arrival_time, self._can_shed(frame)):
                    yield frame
            elif item:
                reporter.report_fault(item)
            if not stream.received_frame_count % _TRIM_INTERVAL_PACKETS:
                release_free_memory()
            self._context.keep_alive()
