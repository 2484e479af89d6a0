"""Tracking of intra refresh, in which an encoder refreshes the image in strips instead of sending key frames."""

from typing import Any

import av

from edgeface.media.decoding.bitstream import BitstreamParser
from edgeface.media.decoding.container import CorruptionLevel

_MAX_TRACKED_REFRESHES = 64  # Any more would be stale entries for frames that the decoder never output.


class IntraRefreshTracker:
    """Finds the frames of an H.264 clip at which an intra refresh has removed earlier damage, as a key frame does."""

    def __init__(self, bitstream_parser: BitstreamParser) -> None:
        self._bitstream_parser = bitstream_parser
        # A refresh is keyed by the timestamp of its recovery point. It has a count of reference frames still to be
        # read, and then the timestamp of its last one.
        self._remaining_frame_counts: dict[float, int] = {}
        self._end_timestamps: dict[float, float] = {}
        self._undamaged_refreshes: set[float] = set()

    def add_packet(self, packet: "av.Packet[Any]", timestamp: float | None) -> None:
        """Record the next `packet` in decoding order."""
        if timestamp is None:
            return
        if self._remaining_frame_counts and self._bitstream_parser.is_reference_frame(packet):
            self._end_timestamps |= {
                start: timestamp for start, count in self._remaining_frame_counts.items() if count == 1
            }
            self._remaining_frame_counts = {
                start: count - 1 for start, count in self._remaining_frame_counts.items() if count > 1
            }
            self._end_timestamps = dict(list(self._end_timestamps.items())[-_MAX_TRACKED_REFRESHES:])
        if len(self._remaining_frame_counts) < _MAX_TRACKED_REFRESHES and (
            frame_count := self._bitstream_parser.get_recovery_frame_count(packet)
        ):
            self._remaining_frame_counts[timestamp] = frame_count

    def add_frame(self, timestamp: float | None, corruption: CorruptionLevel) -> bool:
        """Record the next frame in display order, and return whether it completes an undamaged refresh."""
        if corruption:
            self._undamaged_refreshes.clear()
        if (
            timestamp is not None
            and corruption < CorruptionLevel.CORRUPT
            and (timestamp in self._remaining_frame_counts or timestamp in self._end_timestamps)
        ):
            self._undamaged_refreshes.add(timestamp)
        completed_refreshes = {
            start
            for start in self._undamaged_refreshes
            if start in self._end_timestamps and self._end_timestamps[start] == timestamp
        }
        self._undamaged_refreshes -= completed_refreshes
        return bool(completed_refreshes)
