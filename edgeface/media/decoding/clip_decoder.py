"""A clip's frames in display order. Decoding is deferred for regular, undamaged GOPs, and sequential for the rest."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import av

from edgeface.media.decoding.container import Container, CorruptionLevel
from edgeface.media.decoding.decoders import PacketDecoder
from edgeface.media.decoding.frames import FrameConverter
from edgeface.media.decoding.gop import (
    DEFERRABLE_CODECS,
    CheckedPacket,
    DecoderPool,
    GroupOfPictures,
    split_at_keyframes,
)
from edgeface.media.decoding.intra_refresh import IntraRefreshTracker
from edgeface.media.decoding.timeline import LeadIn, TimestampNormalizer

_MAX_DECODER_DELAY_PACKETS = 32  # A decoder and its threads may buffer this many packets.
_MAX_START_DELAY_SECONDS = 0.3  # Frames were lost if the first decoded frame is this far after the first key frame.
_MAX_FRAME_GAP_SECONDS = 1.0  # A longer gap may be an outlier timestamp.
# Leading frames are stored after a key frame and displayed before it. This duration of them may be skipped.
_MAX_LEADING_SECONDS = 0.2


@dataclass(frozen=True)
class DeferredFrame:
    """The position of a frame that has not been decoded."""

    gop: GroupOfPictures
    pts: int
    seconds_to_gop_end: float
    seconds_to_keyframe: float  # This is infinity if no key frame follows.
    is_last_in_gop: bool


@dataclass
class StoredFrame:
    """A frame with the container's timestamp, before that is normalised to a time in the clip."""

    content: av.VideoFrame | DeferredFrame | None  # The content is None for a skipped leading frame.
    timestamp: float | None
    is_keyframe: bool  # Earlier damage does not propagate past a key frame or the end of an intra refresh.
    corruption: CorruptionLevel = CorruptionLevel.NONE  # The corruption is at this frame or just before it.


class ClipDecoder:
    """Reads a container's packets in one pass. It sets the origin of `normalizer` if the first frames are missing."""

    def __init__(
        self, container: Container, decoder: PacketDecoder, converter: FrameConverter, normalizer: TimestampNormalizer
    ) -> None:
        self.lead_in = LeadIn()
        self.is_end_corrupt = False
        self._container = container
        self._decoder = decoder
        self._converter = converter
        self._normalizer = normalizer
        time_base = container.stream.time_base or Fraction(0)
        self._time_base = time_base.numerator, time_base.denominator  # Fraction arithmetic is slow.
        self._pool = DecoderPool(lambda: converter.register_decoder(decoder.clone()))
        self._refresh_tracker = IntraRefreshTracker(decoder.bitstream_parser)
        # This is false until a decoded frame confirms it. Interlaced video may have one packet for each field.
        self._is_progressive = False
        self._has_output = False
        # If the clip starts with a key frame, its timestamp is held here until the first frame is output.
        self._start_timestamp: float | None = None
        self._decoded_packet_count = 0  # Only sequentially decoded packets are counted.
        self._next_corruption = CorruptionLevel.NONE
        # Each item is the (packet index, timestamp, corruption) of a frame that the decoder has not yet output.
        self._pending_corruptions = deque[tuple[int, float | None, CorruptionLevel]]()
        self._reference_only_pts: set[int | None] = set()  # These frames are decoded again only as references.

    def iter_frames(self, defer: bool) -> Iterator[StoredFrame]:
        """Yield every frame with its packet's corruption level. With `defer`, leave deferrable GOPs undecoded."""
        codec, packets = self._container.stream.codec_context, self._container.iter_packets()
        lacks_display_order = self._container.format in ("avi", "dhav") and codec.has_b_frames
        if not defer or codec.name not in DEFERRABLE_CODECS or lacks_display_order:
            yield from self._decode_sequentially(packets)
            return
        deferred_gop: GroupOfPictures | None = None
        for checked_packets, (next_packet, _) in split_at_keyframes(packets):
            if timestamps := self._get_timestamps_if_deferrable(checked_packets, next_packet):
                if self._decoded_packet_count and not deferred_gop:
                    yield from self._decode_sequentially([(None, CorruptionLevel.NONE)])
                deferred_gop = GroupOfPictures(self._pool, [packet for packet, _ in checked_packets if packet])
                yield from self._iter_deferred_frames(deferred_gop, timestamps, is_last_gop=not next_packet)
                continue
            if deferred_gop:  # The next packets may reference the deferred GOP, or use it for error concealment.
                self._decoder.reset()
                self._reference_only_pts = {packet.pts for packet in deferred_gop.packets}
                for packet in deferred_gop.packets:
                    self._reference_only_pts -= {frame.pts for frame in self._decoder.decode(packet)[0]}
                self._reference_only_pts = {
                    pts for pts in self._reference_only_pts if (pts or 0) >= (deferred_gop.packets[0].pts or 0)
                }
                deferred_gop = None
            yield from self._decode_sequentially(checked_packets)
        if not deferred_gop:
            yield from self._decode_sequentially([(None, CorruptionLevel.NONE)])

    def convert_to_seconds(self, ticks: int | None) -> float | None:
        """Convert `ticks` of the stream's time base to seconds. Return None if either is unknown."""
        return None if ticks is None or not self._time_base[0] else ticks * self._time_base[0] / self._time_base[1]

    def _get_timestamps_if_deferrable(
        self, checked_packets: list[CheckedPacket], next_packet: "av.Packet[Any] | None"
    ) -> list[float]:
        """Return the timestamps of a GOP's packets and then of its end, or [] if it must be decoded sequentially."""
        packets = [
            packet for packet, corruption in checked_packets if packet and not corruption and not packet.is_discard
        ]
        timestamps = [timestamp for packet in packets if (timestamp := self._get_timestamp(packet)) is not None]
        parser = self._decoder.bitstream_parser
        if len(timestamps) < len(checked_packets) or not all(map(parser.has_valid_nal_lengths, packets)):
            return []
        end_timestamp = (
            self._get_timestamp(next_packet) if next_packet else max(timestamps) + self._normalizer.frame_period
        )
        if (
            end_timestamp is None
            or not parser.is_random_access_point(packets[0])
            or (next_packet and not next_packet.is_keyframe)
        ):
            return []
        leading_seconds = timestamps[0] - min(timestamps)
        if leading_seconds > _MAX_LEADING_SECONDS or not all(
            0 < end - start <= _MAX_FRAME_GAP_SECONDS for start, end in pairwise([*sorted(timestamps), end_timestamp])
        ):
            return []
        if not self._has_output and not self._decoded_packet_count and not leading_seconds:
            self._probe_keyframe(packets[0])
        return [*timestamps, end_timestamp] if self._is_progressive else []

    def _probe_keyframe(self, keyframe_packet: "av.Packet[Any]") -> None:
        """Decode one key frame for the interlacing flag and the display matrix, which packets do not expose."""
        results = [self._decoder.decode(packet) for packet in (keyframe_packet, None)]
        self._decoder.reset()
        if len(frames := results[0][0] + results[1][0]) == 1 and not any(has_error for _, has_error in results):
            self._update_stream_properties(frames[0])

    def _update_stream_properties(self, frame: av.VideoFrame) -> None:
        self._is_progressive = not frame.interlaced_frame
        self._converter.update_display_matrix(frame)

    def _iter_deferred_frames(
        self, gop: GroupOfPictures, timestamps: list[float], is_last_gop: bool
    ) -> Iterator[StoredFrame]:
        """Yield the frames of `gop` in display order, without decoding them."""
        if self._container.format == "avi":
            for packet in gop.packets:
                packet.pts = packet.dts
        display_order = sorted(zip(timestamps, (packet.pts or 0 for packet in gop.packets), strict=False))
        corruption = max([self._next_corruption, *(entry[2] for entry in self._pending_corruptions)])
        self._has_output = True
        self._start_timestamp = None
        self._next_corruption = CorruptionLevel.NONE
        self.is_end_corrupt = False
        self._pending_corruptions.clear()
        for timestamp, pts in display_order:
            seconds_to_end = timestamps[-1] - timestamp
            content = DeferredFrame(
                gop,
                pts,
                seconds_to_end,
                math.inf if is_last_gop else seconds_to_end,
                is_last_in_gop=pts == display_order[-1][1],
            )
            yield StoredFrame(
                content if timestamp >= timestamps[0] else None, timestamp, timestamp == timestamps[0], corruption
            )
            corruption = CorruptionLevel.NONE

    def _decode_sequentially(self, packets: Iterable[CheckedPacket]) -> Iterator[StoredFrame]:
        """Decode `packets` in order. Each frame gets the corruption level of its packet, despite the decoder delay."""
        for packet, corruption in packets:
            if packet and corruption:
                # The DTS is used for a gap, because its first frame may be displayed before this packet's frame.
                ticks = packet.pts if corruption == CorruptionLevel.CORRUPT else packet.dts
                self._pending_corruptions.append(
                    (self._decoded_packet_count, self.convert_to_seconds(ticks), corruption)
                )
            if packet and not packet.is_discard:
                self._refresh_tracker.add_packet(packet, self._get_timestamp(packet))
                if not self._has_output:
                    self._update_lead_in(packet)
            frames, has_error = self._decoder.decode(packet)
            self._next_corruption = max(
                self._next_corruption, CorruptionLevel.LOSS if has_error else CorruptionLevel.NONE
            )
            for frame in frames:
                if frame.pts in self._reference_only_pts:
                    self._reference_only_pts.remove(frame.pts)
                else:
                    self._reference_only_pts.clear()
                    yield self._create_stored_frame(frame)
            self._decoded_packet_count += 1
        self.is_end_corrupt = (
            max([self._next_corruption, *(entry[2] for entry in self._pending_corruptions)]) >= CorruptionLevel.LOSS
        )

    def _update_lead_in(self, packet: "av.Packet[Any]") -> None:
        """Record a `packet` that was read before the decoder's first output."""
        display_timestamp = None if self._container.format == "avi" else self._get_timestamp(packet)
        self.lead_in.add_packet(
            display_timestamp, packet.is_keyframe, self._decoder.bitstream_parser.get_recovery_frame_count(packet)
        )
        if not self._decoded_packet_count and packet.is_keyframe:
            self._start_timestamp = self._get_timestamp(packet)

    def _create_stored_frame(self, frame: av.VideoFrame) -> StoredFrame:
        """Wrap a decoded `frame` with its timestamp and corruption level, and end the lead-in if it is the first."""
        timestamp = self._get_timestamp(frame)
        corruption = self._next_corruption
        start_timestamp = self._start_timestamp
        pending_corruptions = self._pending_corruptions
        while pending_corruptions and (
            self._decoded_packet_count - pending_corruptions[0][0] > _MAX_DECODER_DELAY_PACKETS
            or _has_reached(pending_corruptions[0][1], timestamp)
        ):
            corruption = max(corruption, pending_corruptions.popleft()[2])
        if (
            start_timestamp is not None
            and timestamp is not None
            and timestamp - start_timestamp > (0 if corruption else _MAX_START_DELAY_SECONDS)
        ):
            self._normalizer.origin = start_timestamp  # Times are measured from the first missing frame.
            if corruption or not self.lead_in.starts_at_recovery_point:
                corruption = max(corruption, CorruptionLevel.LOSS)
        # Frames that are lost after an initial key frame are reported as damage, and not as a lead-in.
        if not self._has_output and (start_timestamp is None or corruption < CorruptionLevel.LOSS):
            self.lead_in.finish(timestamp)
            if (
                start_timestamp is None
                and frame.key_frame
                and self.lead_in.compute_duration(self._normalizer.frame_period)
            ):
                corruption = CorruptionLevel.NONE  # The decoding errors belong to the lead-in.
        corruption = CorruptionLevel.CORRUPT if frame.is_corrupt else corruption
        self._has_output, self._start_timestamp, self._next_corruption = True, None, CorruptionLevel.NONE
        self._update_stream_properties(frame)
        is_fully_refreshed = self._refresh_tracker.add_frame(timestamp, corruption) or frame.key_frame
        return StoredFrame(frame, timestamp, is_fully_refreshed, corruption)

    def _get_timestamp(self, frame_or_packet: "av.VideoFrame | av.Packet[av.VideoStream]") -> float | None:
        """Return the PTS in seconds, or the DTS for AVI, which only counts frames in decoding order."""
        return self.convert_to_seconds(frame_or_packet.dts if self._container.format == "avi" else frame_or_packet.pts)


def _has_reached(target_timestamp: float | None, timestamp: float | None) -> bool:
    """Return whether `timestamp` is at or after `target_timestamp`, or either is unknown."""
    return target_timestamp is None or timestamp is None or timestamp >= target_timestamp
