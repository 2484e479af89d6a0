"""The interface between a worker's pipeline loop and the file or camera that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass

from edgeface.media.decoding.sampling import PendingFrame
from edgeface.pipeline.scheduler import ImageConverter
from edgeface.pipeline.source_pipeline import PipelineOutput
from edgeface.runtime.messages import Assignment
from edgeface.runtime.workers.load_shedding import LoadShedder
from edgeface.runtime.workers.progress_reporter import ProgressReporter
from edgeface.tracking.processor import FrameProcessor

FrameGenerator = Generator[PendingFrame, None, None]
FrameConsumer = Callable[[FrameGenerator, ImageConverter], None]


@dataclass(frozen=True)
class SourceContext:
    """The parts of a worker that its source uses."""

    assignment: Assignment
    processor: FrameProcessor
    shedder: LoadShedder
    reporter: ProgressReporter
    keep_alive: Callable[[], None]  # A source calls this frequently. It raises an exception if the worker must stop.
    has_spare_core: Callable[[], bool]


class FrameSource(ABC):
    """Opens a file or a camera, paces its frames, and reports when it starts, is lost and ends."""

    def __init__(self, context: SourceContext) -> None:
        self._context = context

    @abstractmethod
    def read_frames(self, process_frames: FrameConsumer) -> None:
        """Call `process_frames` once for each time that the source is opened. Raise `InputError` if it is abandoned."""

    @property
    def is_on_demand(self) -> bool:
        """Whether only the frames that a decision needs are decoded."""
        context = self._context
        return context.shedder.on_demand if context.assignment.is_live else not context.assignment.thorough

    def observe_output(self, pending_frame: PendingFrame, output: PipelineOutput) -> None:  # noqa: B027
        """Receive each `output` that submitting `pending_frame` to the pipeline produces."""

    def observe_decisions(self, output: PipelineOutput) -> None:  # noqa: B027
        """Receive every `output` of the pipeline, directly after its decisions have been reported."""

    def is_last_frame(self, pending_frame: PendingFrame) -> bool:
        """Return whether to stop after `pending_frame`, which has just been analysed."""
        return False

    def _can_shed(self, frame: PendingFrame) -> bool:
        """Return whether `frame` may be shed: it is not a scan point, and would be analysed rather than deferred."""
        return frame.scan_point_index is None and (
            not self.is_on_demand or self._context.processor.needs_frames(frame.time)
        )
