"""Synchronisation of a camera's timestamps with the local monotonic clock."""

_MAX_FORWARD_JUMP_SECONDS = 2.0  # Between two packets, timestamps may advance this much more than the local clock.
_MAX_REORDERING_SECONDS = 0.5  # Timestamps may decrease by this much, and so also lead the local clock by this much.
_DRIFT_CORRECTION_GAIN = 0.01  # Each packet corrects this fraction of the offset error.


class CameraClock:
    """Maps a camera's timestamps to this machine's monotonic clock.

    Timestamps are evenly spaced, unlike arrival times, but they can drift, jump, freeze or be missing.
    """

    def __init__(self) -> None:
        self.jump_count = 0
        self._previous_times: tuple[float, float] | None = None  # This is the last (timestamp, arrival time).
        self._offset = 0.0

    def estimate_capture_time(self, timestamp: float | None, arrival_time: float) -> float:
        """Return the capture time of a packet's frame, on the same clock as `arrival_time`."""
        if timestamp is None or (self._previous_times and timestamp == self._previous_times[0]):
            return arrival_time
        if self._previous_times is None:
            self._offset = arrival_time - timestamp
        elif (
            not -_MAX_REORDERING_SECONDS
            <= timestamp - self._previous_times[0]
            <= arrival_time - self._previous_times[1] + _MAX_FORWARD_JUMP_SECONDS
        ):
            self._offset = arrival_time - timestamp
            self.jump_count += 1
        self._previous_times = timestamp, arrival_time
        self._offset += _DRIFT_CORRECTION_GAIN * (arrival_time - timestamp - self._offset)
        self._offset = min(self._offset, arrival_time + _MAX_REORDERING_SECONDS - timestamp)
        return timestamp + self._offset
