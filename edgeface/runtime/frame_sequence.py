"""In-process search of frames that the calling program supplies one at a time."""

import math
from collections.abc import Iterable

import av
import numpy as np

from edgeface.common.arrays import Image
from edgeface.common.errors import UsageError
from edgeface.media.decoding.frames import Frame
from edgeface.media.decoding.sampling import FrameSampler, PendingFrame
from edgeface.media.decoding.timeline import TimestampNormalizer
from edgeface.pipeline.source_pipeline import PipelineModels, PipelineOutput, SourcePipeline
from edgeface.runtime.event_builder import SourceMetadata
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.search import GallerySearch
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS

_DEFAULT_FRAME_PERIOD_SECONDS = 0.04  # This value applies until the actual period has been measured.


class FrameSequence:
    """Runs consecutive frames through the same pipeline as a clip's frames."""

    def __init__(
        self, search: GallerySearch, models: PipelineModels, sink: EventSink, source: SourceMetadata, thorough: bool
    ) -> None:
        self._search, self._sink, self._source = search, sink, source
        self._pipeline = SourcePipeline(models, search.index, search.criteria, thorough)
        self._sampler = FrameSampler(ANALYSIS_STEP_SECONDS, wait_for_keyframe=False)
        self._timestamp_normalizer = TimestampNormalizer(_DEFAULT_FRAME_PERIOD_SECONDS, math.inf)
        self._frame_count, self._last_timestamp = 0, -math.inf

    def process_frame(self, frame: Image, seconds: float) -> None:
        """Process an RGB `frame` of shape (height, width, 3). The timestamp `seconds` must increase on each call."""
        if seconds <= self._last_timestamp:
            raise UsageError(
                f"seconds must increase; got {seconds:g} after {self._last_timestamp:g} (call `finish` to restart)"
            )
        self._timestamp_normalizer.normalize(seconds)
        if selection := self._sampler.select_frame(seconds, self._timestamp_normalizer.frame_period):
            # The frame is copied because its analysis may be deferred, and the caller may reuse its buffer.
            frame_copy = av.VideoFrame.from_ndarray(np.array(frame, order="C"), format="rgb24")
            self._publish_outputs(
                self._pipeline.process_frame(
                    PendingFrame(self._frame_count, seconds, selection.scan_point_index, frame_copy), _frame_to_image
                )
            )
        self._frame_count, self._last_timestamp = self._frame_count + 1, seconds

    def finish(self) -> None:
        """Flush the pipeline, and send the final events of the open encounters."""
        self._publish_outputs(self._pipeline.flush())
        self._publish_outputs([self._pipeline.finish()])

    def update_index(self) -> None:
        """Switch the pipeline to the index of the current gallery snapshot."""
        self._publish_outputs([self._pipeline.set_index(self._search.index)])

    def _publish_outputs(self, outputs: Iterable[PipelineOutput]) -> None:
        for output in outputs:
            for recognition in output.recognitions:
                self._sink.send(self._search.event_builder.create_sighting(recognition, self._source))


def _frame_to_image(frame: Frame) -> Image:
    return np.ascontiguousarray(frame.av_frame.to_ndarray())
