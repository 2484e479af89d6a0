"""The scheduling state of one live source: its worker lifecycle, restart history and frame rate."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from edgeface.bus.events import SourceHealth
from edgeface.media.streams.camera import Camera
from edgeface.runtime.messages import SourceEnded, SourceLost
from edgeface.runtime.source_state import SourceState

MAX_RESTARTS, RESTART_WINDOW_SECONDS = 10, 60.0
IDLE_TIMEOUT_SECONDS = 15.0  # A camera's worker is released after this long without video.
_RATE_SAMPLE_COUNT, _MIN_RATE_SAMPLE_INTERVAL_SECONDS = 4, 0.9


@dataclass(eq=False)
class LiveSource:
    """A source in a live run. While it sends no video, its worker is released and the prober monitors it."""

    camera: Camera
    state: SourceState
    phase: Literal["waiting", "working", "releasing", "probed", "leaving", "over"] = "waiting"
    next_assignment_time: float = 0  # The earliest monotonic time at which a waiting source gets a worker.
    # This is None while video arrives. The default makes a camera that has never sent video time out immediately.
    lost_since: float | None = -IDLE_TIMEOUT_SECONDS
    restart_count: int = 0
    crash_times: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_RESTARTS + 1))
    delay_seconds: float = 0  # Latency from the latest frame's arrival to the decisions on it.
    on_demand: bool = False
    # This maps each open alert's ID to the ID of the person for whom an excerpt was requested.
    excerpt_person_by_alert: dict[str, str | None] = field(default_factory=dict)
    frame_count_samples: deque[tuple[float, int]] = field(
        default_factory=lambda: deque([(time.monotonic(), 0)], _RATE_SAMPLE_COUNT)
    )

    @property
    def has_worker(self) -> bool:
        return self.phase in ("working", "releasing", "leaving")

    @property
    def elapsed_seconds(self) -> float:
        """The time since the source's first frame."""
        return time.monotonic() - (self.state.counters.epoch or time.monotonic())

    def check_idle_timeout(self) -> bool:
        """Record an attempt that received no video, and return whether `IDLE_TIMEOUT_SECONDS` has elapsed."""
        now = time.monotonic()
        self.lost_since = now if self.lost_since is None else self.lost_since
        return now - self.lost_since >= IDLE_TIMEOUT_SECONDS

    def schedule_restart(self, detail: str) -> SourceLost | SourceEnded:
        """Schedule the replacement of a dead worker, and return the message that describes the source's new state."""
        self.crash_times.append(now := time.monotonic())
        self.phase, self.next_assignment_time = "waiting", now
        if len(self.crash_times) <= MAX_RESTARTS or now - self.crash_times[0] > RESTART_WINDOW_SECONDS:
            self.restart_count += 1
            return SourceLost(detail)
        detail += f", after {MAX_RESTARTS} restarts within {RESTART_WINDOW_SECONDS:.0f} s"
        if self.camera.kind == "file":
            return SourceEnded(f"{self.camera.label}: {detail}")
        self.next_assignment_time = now + RESTART_WINDOW_SECONDS
        return SourceLost(f"{detail}; the next will start in {RESTART_WINDOW_SECONDS:.0f} s", is_suspended=True)

    def sample_health(self) -> SourceHealth:
        """Sample the frame count if a sample is due, and return the source's health."""
        now, source = time.monotonic(), self.state
        if now - self.frame_count_samples[-1][0] >= _MIN_RATE_SAMPLE_INTERVAL_SECONDS:
            self.frame_count_samples.append((now, source.counters.frame_count))
        oldest_time, oldest_frame_count = self.frame_count_samples[0]
        return SourceHealth(
            source=source.name,
            state=source.state,
            detail=source.detail,
            frames=source.counters.frame_count,
            shed=source.counters.shed_count,
            rate=round((source.counters.frame_count - oldest_frame_count) / max(now - oldest_time, 0.5), 1),
            delay=round(self.delay_seconds, 3) if source.state == "started" else 0,
            restarts=self.restart_count,
            on_demand=self.on_demand and source.state == "started",
        )
