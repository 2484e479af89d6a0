"""On-demand decoding. A group of pictures (GOP), from one key frame to the next, is decoded only as far as needed."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any, TypeAlias

import av

from edgeface.media.decoding.container import CorruptionLevel
from edgeface.media.decoding.decoders import PacketDecoder

DEFERRABLE_CODECS = ("h264", "hevc", "mjpeg")  # Frames of these codecs can be selected before they are decoded.
_MAX_GOP_PACKETS, _MAX_GOP_BYTES = 1000, 32 << 20  # These limit a GOP that is held in memory.
CheckedPacket: TypeAlias = "tuple[av.Packet[Any] | None, CorruptionLevel]"  # `Container.iter_packets` yields these.


@dataclass
class FrameRequest:
    """A request for a frame that may be needed. `fetch` decodes it and sets the other fields, and is thread-safe."""

    fetch: Callable[[], None]
    frame: av.VideoFrame | None = None  # This remains None if the frame is lost.
    first_corrupt_pts: int | None = None  # This locates the first corruption in the GOP up to the frame.


class DecoderPool:
    """An LRU pool of two decoders, so that decoding the next key frame does not discard the current GOP's state."""

    def __init__(self, decoder_factory: Callable[[], PacketDecoder]) -> None:
        self.lock, self._decoder_factory = Lock(), decoder_factory
        self._entries = deque[tuple[PacketDecoder, object]]()  # Each is (decoder, owner). The most recent is last.

    def acquire(self, owner: object) -> tuple[PacketDecoder, bool]:
        """Return a decoder, and whether it still has the state in which `owner` left it."""
        if self._entries and self._entries[0][1] is owner:
            self._entries.rotate(-1)
        if self._entries and self._entries[-1][1] is owner:
            return self._entries[-1][0], True
        self._entries.append(
            (self._entries.popleft()[0] if len(self._entries) == 2 else self._decoder_factory(), owner)
        )
        return self._entries[-1][0], False


class GroupOfPictures:
    """A sequence of packets that is decodable without earlier ones, and the pending requests for its frames."""

    def __init__(self, pool: DecoderPool, packets: list["av.Packet[Any]"]) -> None:
        self.packets, self._pool = packets, pool
        self._requests_by_pts: dict[int, FrameRequest] = {}
        self._total_bytes = sum(packet.size for packet in packets)
        self._next_packet_index = 0
        self._first_corrupt_pts: int | None = None
        self._has_temporal_layers: bool | None = None

    @property
    def is_full(self) -> bool:
        return _is_gop_full(len(self.packets), self._total_bytes)

    def append(self, packet: "av.Packet[Any]") -> None:
        """Append a `packet` that has just been received from a live source."""
        self.packets.append(packet)
        self._total_bytes += packet.size

    def request_frame(self, pts: int) -> FrameRequest:
        """Register that the frame at `pts` may be needed, so that it is retained if decoding passes it."""
        self._requests_by_pts[pts] = FrameRequest(partial(self._decode_until, pts))
        return self._requests_by_pts[pts]

    def _decode_until(self, pts: int) -> None:
        """Decode packets until the request for `pts` is fulfilled or its frame is known to be lost."""
        # This check precedes the lock, so that it does not wait for the prefetch of a later frame.
        if pts not in self._requests_by_pts:
            return
        with self._pool.lock:
            if pts not in self._requests_by_pts:
                return
            decoder, can_resume = self._pool.acquire(self)
            if not can_resume or not self._next_packet_index:
                decoder.reset()
                self._next_packet_index, self._first_corrupt_pts = 0, None
            while pts in self._requests_by_pts and self._next_packet_index < len(self.packets):
                self._decode_packet(decoder, packet := self.packets[self._next_packet_index])
                self._next_packet_index += 1
                if pts == packet.pts and self._next_packet_index == 1:  # Often only the key frame is needed.
                    break
            if pts in self._requests_by_pts:  # With B-frames, a decoder buffers frames until it is flushed.
                self._decode_packet(decoder, None)
                self._next_packet_index = 0
                self._fail_requests_before(pts + 1)

    def _decode_packet(self, decoder: PacketDecoder, packet: "av.Packet[Any] | None") -> None:
        """Decode `packet`, or flush if it is None, and fulfil the requests for the frames that are output."""
        keyframe_pts = self.packets[0].pts or 0
        pts = (packet.pts or 0) if packet else keyframe_pts
        if self._has_temporal_layers is None and self._next_packet_index:
            # A picture that is not a reference in its own temporal layer may still be one for a higher layer.
            self._has_temporal_layers = any(map(decoder.bitstream_parser.is_in_higher_temporal_layer, self.packets))
        frames, has_error = decoder.decode(
            packet, is_frame_needed=not packet or pts in self._requests_by_pts or bool(self._has_temporal_layers)
        )
        # Frames that are displayed before the key frame depend on the previous GOP, so their errors are ignored.
        for corrupt_pts in [pts] * has_error + [frame.pts or 0 for frame in frames if frame.is_corrupt]:
            if corrupt_pts >= keyframe_pts and self._first_corrupt_pts is None:
                self._first_corrupt_pts = corrupt_pts
        for frame in frames:
            self._fail_requests_before(frame.pts or 0)
            if request := self._requests_by_pts.get(frame.pts or 0):
                request.frame, request.first_corrupt_pts = frame, self._first_corrupt_pts
                del self._requests_by_pts[frame.pts or 0]

    def _fail_requests_before(self, pts: int) -> None:
        """Mark the requested frames before `pts` as lost, because the decoder should have output them already."""
        for lost_pts in [request_pts for request_pts in self._requests_by_pts if request_pts < pts]:
            self._requests_by_pts[lost_pts].first_corrupt_pts = (
                lost_pts if self._first_corrupt_pts is None else self._first_corrupt_pts
            )
            del self._requests_by_pts[lost_pts]


def split_at_keyframes(packets: Iterator[CheckedPacket]) -> Iterator[tuple[list[CheckedPacket], CheckedPacket]]:
    """Yield each GOP's packets together with the next packet. A GOP that exceeds the size limits is split."""
    gop_packets: list[CheckedPacket] = []
    total_bytes = 0
    for checked_packet in packets:
        packet = checked_packet[0]
        if gop_packets and (not packet or packet.is_keyframe or _is_gop_full(len(gop_packets), total_bytes)):
            yield gop_packets, checked_packet
            gop_packets, total_bytes = [], 0
        gop_packets.append(checked_packet)
        total_bytes += packet.size if packet else 0


def _is_gop_full(packet_count: int, total_bytes: int) -> bool:
    return packet_count >= _MAX_GOP_PACKETS or total_bytes >= _MAX_GOP_BYTES
