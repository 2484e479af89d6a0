"""A clip's frame times and damaged time spans, derived from timestamps that may be missing or wrong."""

import statistics
from dataclasses import dataclass

_JUMP_THRESHOLD_SECONDS = 1.0  # A timestamp that decreases by more than this means that the clock was reset.
_PERIOD_SAMPLE_COUNT = 30  # The frame period is measured from this many initial intervals.
_PERIOD_TOLERANCE = 0.1  # Rounding alone may make the measured period differ from the declared one by this fraction.
_SPAN_MERGE_GAP_SECONDS = 0.1  # Damaged spans that are at most this far apart are reported as one.
_MAX_LISTED_SPANS = 8


class TimestampNormalizer:
    """Converts a clip's timestamps to strictly increasing times, in seconds from its first frame."""

    def __init__(self, frame_period: float, max_gap_seconds: float) -> None:
        self.frame_period = frame_period  # The declared period is used until there are intervals to measure.
        self.last_time: float | None = None
        self.origin: float | None = None  # This timestamp corresponds to time zero.
        self._max_gap_seconds = max_gap_seconds
        self._intervals: list[float] = []

    def is_jump(self, timestamp: float | None) -> bool:
        """Return whether `timestamp` is so far from the last one that the next frame must confirm it."""
        if timestamp is None or self.last_time is None or self.origin is None:
            return False
        return abs(timestamp - self.origin - self.last_time) > _JUMP_THRESHOLD_SECONDS + self.frame_period

    def normalize(self, timestamp: float | None) -> float:
        """Advance to the next frame and return its time. If `timestamp` is None, advance by one frame period."""
        previous_time = self.last_time
        time = 0.0 if previous_time is None else previous_time + self.frame_period
        if timestamp is not None:
            if (
                self.origin is None
                or not -_JUMP_THRESHOLD_SECONDS
                <= timestamp - self.origin - (previous_time or 0)
                <= self._max_gap_seconds
            ):
                self.origin = timestamp - time
            time = max(timestamp - self.origin, 0.0 if previous_time is None else previous_time + 1e-3)
        if previous_time is not None and len(self._intervals) < _PERIOD_SAMPLE_COUNT:
            self._intervals.append(time - previous_time)
            measured_period = statistics.median_low(self._intervals)
            if len(self._intervals) > 2 and abs(measured_period / self.frame_period - 1) > _PERIOD_TOLERANCE:
                self.frame_period = measured_period
        self.last_time = time
        return time


class LeadIn:
    """The frames at a clip's start that cannot be decoded, because they reference frames that the clip lacks."""

    def __init__(self) -> None:
        self.starts_at_keyframe = False  # A recorder's segment starts at a key frame, which may be a recovery point.
        self.starts_at_recovery_point = False
        self._timestamps: list[float | None] = []
        self._frame_count: int | None = None  # The packet headers give this estimate of the undecodable frames.
        self._first_frame_timestamp: float | None = None
        self._is_finished = False

    def add_packet(self, timestamp: float | None, is_keyframe: bool, recovery_frame_count: int) -> None:
        """Record a packet that was read before the decoder's first output."""
        if is_keyframe and self._frame_count is None:
            self.starts_at_keyframe = not self._timestamps
            self._frame_count = len(self._timestamps) + recovery_frame_count
            self.starts_at_recovery_point = self.starts_at_keyframe and recovery_frame_count > 0
        self._timestamps.append(timestamp)

    def finish(self, timestamp: float | None) -> None:
        """End the lead-in at the `timestamp` of the first decoded frame."""
        self._first_frame_timestamp, self._is_finished = timestamp, True

    def compute_duration(self, frame_period: float) -> float:
        """Return the lead-in's duration in seconds: 0, or at least 0.1, which is the resolution of messages."""
        if not self._is_finished:
            return 0.0
        timestamps = [timestamp for timestamp in self._timestamps if timestamp is not None]
        if self._first_frame_timestamp is not None and timestamps:
            seconds = sum(timestamp < self._first_frame_timestamp for timestamp in timestamps) * frame_period
        else:
            seconds = (self._frame_count or 0) * frame_period
        return seconds and max(seconds, 0.1)


class DamageTracker:
    """Collects the time spans of a clip that are missing or corrupt. Corruption propagates until a key frame."""

    def __init__(self) -> None:
        self._spans: set[tuple[float, float]] = set()
        self._open_span_start: float | None = None

    def open_span(self, time: float) -> None:
        """Start a damaged span at `time`, unless one is already open."""
        self._open_span_start = time if self._open_span_start is None else self._open_span_start

    def close_span(self, time: float) -> None:
        """End the open span at `time`, if there is one."""
        if self._open_span_start is not None:
            self.add_span(self._open_span_start, time)
            self._open_span_start = None

    def add_span(self, start: float, end: float) -> None:
        self._spans.add((start, end))

    def get_spans(self, current_time: float) -> list[tuple[float, float]]:
        """Return the (start, end) spans, unordered and possibly overlapping. An open span ends at `current_time`."""
        return [*self._spans, *([] if self._open_span_start is None else [(self._open_span_start, current_time)])]


@dataclass(frozen=True)
class DamageReport:
    """The unreadable parts of a clip: messages about its start and its end, and (start, end) spans in seconds."""

    start_message: str | None = None
    spans: tuple[tuple[float, float], ...] = ()
    end_message: str | None = None

    def describe(self) -> str | None:
        """Return the report as one message, or None if there is no damage."""
        merged_spans: list[list[float]] = []
        for start, end in sorted(self.spans):
            if not merged_spans or start > merged_spans[-1][1] + _SPAN_MERGE_GAP_SECONDS:
                merged_spans.append([start, end])
            merged_spans[-1][1] = max(merged_spans[-1][1], end)
        span_texts = [f"between {start:.1f} s and {max(end, start + 0.1):.1f} s" for start, end in merged_spans]
        if len(span_texts) > _MAX_LISTED_SPANS:
            extra_spans = merged_spans[_MAX_LISTED_SPANS - 1 :]
            span_texts[_MAX_LISTED_SPANS - 1 :] = [
                f"in {len(extra_spans)} more places between {extra_spans[0][0]:.1f} s and {extra_spans[-1][1]:.1f} s"
            ]
        spans_message = f"damaged {', and '.join(span_texts)}" if span_texts else None
        return "; ".join(filter(None, [self.start_message, spans_message, self.end_message])) or None
