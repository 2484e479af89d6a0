"""Load shedding for a live source. Frames that no decision needs are skipped first, and then any frames."""

import math
import random

from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS

# Decoding becomes on-demand when the delay stays above the first value for longer than the second.
ON_DEMAND_DELAY_SECONDS = 0.2
_SUSTAINED_DELAY_SECONDS = 0.5
# Each source draws its on-demand duration from this range, so that they do not all resume full decoding at once.
_ON_DEMAND_DURATION_RANGE_SECONDS = (60, 300)
THROTTLE_DELAY_SECONDS = 1.0  # Above this delay, fewer frames are analysed.
DROP_DELAY_SECONDS = 1.5  # Above this delay, packets are dropped undecoded until the next key frame.
_THROTTLED_INTERVAL_SECONDS = 0.28  # This interval between analysed frames is short enough to maintain a track.
_MAX_DROP_SECONDS = 10.0  # Dropping is time-limited because intra-refresh encoders send no key frames.


class LoadShedder:
    """Decides which frames a delayed live source skips, and counts those that were due for analysis.

    Frames skipped by on-demand decoding are not counted: every second is still scanned, and every decision still gets
    the observations that it needs.
    """

    def __init__(self, shed_count: int = 0) -> None:
        self.shed_count = shed_count
        self.on_demand = False
        self._next_due_time = self._last_analysis_time = self._on_demand_until = -math.inf
        self._delayed_since = math.inf
        self._dropping_since: float | None = None
        self._is_resuming = False  # True when decoding has resumed but has not produced a frame yet.

    def should_decode(self, timestamp: float, delay_seconds: float, is_key_frame: bool) -> bool:
        """Return whether to decode the packet at `timestamp`, and update the shedding state."""
        self._delayed_since = (
            min(self._delayed_since, timestamp) if delay_seconds > ON_DEMAND_DELAY_SECONDS else math.inf
        )
        if timestamp - self._delayed_since > _SUSTAINED_DELAY_SECONDS:
            self._on_demand_until = timestamp + random.uniform(*_ON_DEMAND_DURATION_RANGE_SECONDS)
        self.on_demand = timestamp < self._on_demand_until
        if delay_seconds > DROP_DELAY_SECONDS:
            self._dropping_since = timestamp
        elif self._dropping_since is not None and (
            is_key_frame or timestamp - self._dropping_since > _MAX_DROP_SECONDS
        ):
            self._dropping_since, self._is_resuming = None, True
        if self._dropping_since is None:
            return True
        if timestamp >= self._next_due_time:
            self.shed_count, self._next_due_time = self.shed_count + 1, timestamp + ANALYSIS_STEP_SECONDS
        return False

    def should_analyze(self, timestamp: float, delay_seconds: float, can_shed: bool = True) -> bool:
        """Return whether to analyse the frame that is due at `timestamp`, and update the shedding state."""
        if self._is_resuming:  # An intra-refresh stream gives no frame until the entire image has been refreshed.
            self.shed_count += int(max(timestamp - self._next_due_time, 0) / ANALYSIS_STEP_SECONDS)
        self._is_resuming, self._next_due_time = False, timestamp + ANALYSIS_STEP_SECONDS
        if (
            delay_seconds > THROTTLE_DELAY_SECONDS
            and can_shed
            and timestamp - self._last_analysis_time < _THROTTLED_INTERVAL_SECONDS
        ):
            self.shed_count += 1
            return False
        self._last_analysis_time = timestamp
        return True
