"""A worker's progress messages: the source's counters, the pipeline's decisions, keepalives and faults."""

import time
from collections.abc import Callable
from dataclasses import replace

from edgeface.media.visibility import VisibilityMeter
from edgeface.pipeline.source_pipeline import PipelineOutput
from edgeface.runtime.messages import FramesProcessed, SourceCounters, SourceDegraded, WorkerMessage
from edgeface.runtime.workers.load_shedding import LoadShedder

KEEPALIVE_INTERVAL_SECONDS = 0.5
_FAULT_REPORT_INTERVAL_SECONDS = 10.0  # Minimum interval between two reports of the same fault.


class ProgressReporter:
    """Holds one source's counters, and sends them with each decision. It never waits for a reply."""

    def __init__(
        self, counters: SourceCounters, shedder: LoadShedder, send_message: Callable[[WorkerMessage], None]
    ) -> None:
        self.counters = counters
        self.send_message = send_message
        self.visibility = VisibilityMeter()
        self.arrival_time: float | None = None  # Monotonic arrival time of a live source's latest frame.
        self._shedder = shedder
        self._fault_report_times: dict[str, float] = {}
        self._last_send_time = self._last_output_time = time.monotonic()

    def set_position(self, frame_count: int, video_seconds: float) -> None:
        """Record how much of the source has been read."""
        self.counters = replace(self.counters, frame_count=frame_count, video_seconds=video_seconds)

    def get_or_set_epoch(self, now: float) -> float:
        """Return the capture time of the source's first frame. It is set to `now` unless a worker has set it before."""
        self.counters = replace(self.counters, epoch=(epoch := self.counters.epoch or now))
        return epoch

    def report_output(self, output: PipelineOutput) -> None:
        """Send the decisions and the notice in `output` and, for a live frame, the time spent in each stage."""
        if self.arrival_time and output.frame:
            # Decoding accounts for the remaining time since the previous output or since this frame's arrival.
            decode_seconds = (
                time.monotonic() - sum(output.stage_seconds.values()) - max(self.arrival_time, self._last_output_time)
            )
            self.report_progress(
                replace(output, stage_seconds={**output.stage_seconds, "decode": decode_seconds}), self.arrival_time
            )
        elif output.recognitions or output.previews or output.notice:
            self.report_progress(output)  # The counters in this message give the notice's position in the source.
        if output.notice:
            self.send_message(SourceDegraded(output.notice))
        self._last_output_time = time.monotonic()

    def report_progress(self, output: PipelineOutput | None = None, arrival_time: float | None = None) -> None:
        """Send a `FramesProcessed` message with the current counters and the decisions in `output`."""
        if self._shedder.shed_count > self.counters.shed_count:
            self.report_fault("overloaded: frames are being shed")
        output = output or PipelineOutput()
        self.counters = replace(
            self.counters,
            shed_count=self._shedder.shed_count,
            dark_seconds=self.visibility.dark_seconds,
            blurred_seconds=self.visibility.blurred_seconds,
        )
        stage_seconds = {
            stage: seconds for stage, seconds in output.stage_seconds.items() if arrival_time and seconds > 0
        }
        self.send_message(
            FramesProcessed(
                self.counters,
                output.recognitions,
                output.previews,
                arrival_time,
                stage_seconds,
                self._shedder.on_demand,
            )
        )
        self._last_send_time = time.monotonic()

    def send_keepalive(self) -> None:
        """Report progress if none has been reported for `KEEPALIVE_INTERVAL_SECONDS`."""
        if time.monotonic() - self._last_send_time > KEEPALIVE_INTERVAL_SECONDS:
            self.report_progress()

    def report_fault(self, detail: str) -> None:
        """Send a `SourceDegraded` message, unless the same `detail` was sent recently."""
        last_report_time = self._fault_report_times.get(detail, -_FAULT_REPORT_INTERVAL_SECONDS)
        if time.monotonic() - last_report_time >= _FAULT_REPORT_INTERVAL_SECONDS:
            self._fault_report_times[detail] = time.monotonic()
            self.send_message(SourceDegraded(detail))
