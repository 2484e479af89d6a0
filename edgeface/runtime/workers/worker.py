"""The worker: the loop that runs a `SourcePipeline` on the frames of one source."""

import gc
from collections.abc import Callable
from typing import Protocol

from edgeface.common.errors import InputError
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.pipeline.scheduler import ImageConverter
from edgeface.pipeline.source_pipeline import PipelineModels, PipelineOutput, SourcePipeline
from edgeface.recognition.protocols import SearchIndex
from edgeface.runtime.messages import Assignment, SourceEnded, WorkerMessage
from edgeface.runtime.workers.camera_source import CameraSource
from edgeface.runtime.workers.file_source import FileSource
from edgeface.runtime.workers.frame_source import FrameGenerator, FrameSource, SourceContext
from edgeface.runtime.workers.load_shedding import LoadShedder
from edgeface.runtime.workers.progress_reporter import ProgressReporter
from edgeface.vision.face_finder import MAX_FACES

TOO_MANY_FACES_NOTICE = f"more than {MAX_FACES} faces were in view, and only the largest were analysed"


class StopRequestedError(Exception):
    """The supervisor has asked the worker to stop."""


class WorkerControl(Protocol):
    """The state that a worker reads before each frame."""

    def get_index(self) -> SearchIndex: ...

    def has_spare_core(self) -> bool: ...


class Worker:
    """Executes one assignment, and passes each message to `send_message`. It never waits for a reply."""

    def __init__(
        self,
        assignment: Assignment,
        models: PipelineModels,
        control: WorkerControl,
        send_message: Callable[[WorkerMessage], None],
    ) -> None:
        self.stop_requested = False
        self._assignment, self._control, self._index = assignment, control, control.get_index()
        self._pipeline = SourcePipeline(models, self._index, assignment.criteria, assignment.thorough)
        shedder = LoadShedder(assignment.counters.shed_count)
        self._reporter = ProgressReporter(assignment.counters, shedder, send_message)
        context = SourceContext(
            assignment, self._pipeline.processor, shedder, self._reporter, self._keep_alive, control.has_spare_core
        )
        is_camera = assignment.is_live and assignment.camera.kind != "file"
        self._source: FrameSource = CameraSource(context) if is_camera else FileSource(context)

    def run(self) -> None:
        """Read a file to its end, or read a camera indefinitely and reconnect when it fails."""
        try:
            self._source.read_frames(self._process_frames)
        except InputError as error:
            self._reporter.send_message(SourceEnded(str(error)))

    def _process_frames(self, frames: FrameGenerator, to_image: ImageConverter) -> None:
        """Run the pipeline on `frames`. Unless a model fails, the open encounters get their final decisions."""
        # Reference cycles hold the previous clip's or connection's decoders, with their frames and any NVDEC sessions.
        gc.collect()
        try:
            for pending_frame in frames:
                is_analyzed = self._process_frame(pending_frame, to_image)
                self._keep_alive()
                if is_analyzed and self._source.is_last_frame(pending_frame):
                    break
            for output in self._pipeline.flush():
                self._report_frame_output(output)
        except (InputError, StopRequestedError):
            self._report_decisions(self._pipeline.finish())
            raise
        finally:
            frames.close()
        self._report_decisions(self._pipeline.finish())

    def _process_frame(self, pending_frame: PendingFrame, to_image: ImageConverter) -> bool:
        """Submit `pending_frame` to the pipeline and report the outputs. Return False if it was deferred or lost."""
        processor, reporter = self._pipeline.processor, self._reporter
        reporter.set_position(pending_frame.index + 1, pending_frame.time)
        previous_overflow_count, analyzed_frame = processor.overflow_step_count, None
        processor.on_demand = self._source.is_on_demand
        for output in self._pipeline.process_frame(pending_frame, to_image):
            self._report_frame_output(output)
            self._source.observe_output(pending_frame, output)
            analyzed_frame = output.frame if output.frame and output.frame.index == pending_frame.index else None
        if analyzed_frame and not self._assignment.is_live:  # Only a replay reports unsearchable video.
            reporter.visibility.add_frame(analyzed_frame)
            # Chunks are joined at scan points, so the counters are reported at each one.
            if pending_frame.scan_point_index is not None and self._assignment.chunk.chunk_count > 1:
                reporter.report_progress()
        if processor.overflow_step_count > previous_overflow_count:
            reporter.report_fault(TOO_MANY_FACES_NOTICE)
        return analyzed_frame is not None

    def _report_frame_output(self, output: PipelineOutput) -> None:
        """Report the `output` of analysing a frame."""
        self._reporter.report_output(output)
        self._source.observe_decisions(output)

    def _report_decisions(self, output: PipelineOutput) -> None:
        """Report the `output` of changing the index or of ending the tracks."""
        self._reporter.report_progress(output)
        self._source.observe_decisions(output)

    def _keep_alive(self) -> None:
        """Apply a new index, send a keepalive, and check for a stop. Call it frequently."""
        if (index := self._control.get_index()) is not self._index:
            self._index = index
            self._report_decisions(self._pipeline.set_index(index))
        self._reporter.send_keepalive()
        if self.stop_requested:
            raise StopRequestedError
