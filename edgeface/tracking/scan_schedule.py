"""Scheduling of a source's scans (full-frame detections), and of the rolls that each tries besides upright."""

import math
from dataclasses import dataclass

from edgeface.vision.face_finder import NON_UPRIGHT_ROLLS, select_rolls


@dataclass(frozen=True)
class ScanSettings:
    """Settings for the scans that detect new faces. Times are in seconds."""

    interval: float = 0.29  # Minimum time between scans of analysed frames. The default is every second analysis step.
    min_camera_roll: float = 30  # A high-certainty face with at least this roll, in degrees, suggests a rotated camera.
    camera_roll_timeout: float = 60  # Time for which scans continue to try the camera's roll after that face.


class ScanSchedule:
    """Decides when a scan is due, and assigns each scan the next non-upright roll and any camera roll."""

    def __init__(self, settings: ScanSettings | None = None) -> None:
        self.settings = settings or ScanSettings()
        self._last_scan_time, self._scan_index = -math.inf, 0
        self._camera_roll, self._camera_roll_expiry = 0.0, -math.inf

    def is_due(self, time: float) -> bool:
        return time - self._last_scan_time >= self.settings.interval

    def get_rolls(self, frame_index: int, time: float, scan_point: int | None = None) -> list[float]:
        """Return the rolls for the next scan. At a scan point they do not depend on which frames were analysed."""
        if not frame_index:  # The camera's roll is unknown in the first frame.
            return list(NON_UPRIGHT_ROLLS)
        if self.includes_all_rolls(scan_point):
            return self.get_camera_rolls(time)
        return select_rolls(self._get_next_scan_index(scan_point)) + self.get_camera_rolls(time)

    def includes_all_rolls(self, scan_point: int | None) -> bool:
        """Return whether a scan looks for large faces at every roll, in place of small ones at a single roll.

        Every second scan point does, which is at least once in two seconds.
        """
        return scan_point is not None and scan_point % 2 == 0

    def record_scan(self, time: float, scan_point: int | None = None) -> None:
        self._last_scan_time, self._scan_index = time, self._get_next_scan_index(scan_point)

    def get_camera_rolls(self, time: float) -> list[float]:
        """Return a list of the estimated camera roll, or an empty list if the camera is upright or that has expired."""
        return [self._camera_roll] if time < self._camera_roll_expiry else []

    def record_face_roll(self, roll: float, time: float) -> None:
        """Update the estimated camera roll from the `roll` of a high-certainty face."""
        self._camera_roll = roll
        self._camera_roll_expiry = (
            time + self.settings.camera_roll_timeout if abs(roll) >= self.settings.min_camera_roll else -math.inf
        )

    def _get_next_scan_index(self, scan_point: int | None) -> int:
        # While frames are analysed there are two or more scans per scan point. Every roll is tried in either case.
        return self._scan_index + 1 if scan_point is None else 2 * scan_point
