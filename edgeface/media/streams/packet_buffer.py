"""An in-memory buffer of a live source's last 30 seconds of packets, from which a candidate's excerpt is cut."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

import av

from edgeface.media.decoding.decoders import PacketDecoder, create_codec_context, get_codec_parameters
from edgeface.media.decoding.frames import MAX_FRAME_PIXELS, Frame, FrameConverter
from edgeface.media.decoding.parameter_sets import attach_extradata, get_extradata

_MAX_BUFFER_SECONDS, _MAX_BUFFER_BYTES = 30, 64 << 20
# Any frame of an intra-only codec can be dropped, and its frames are so large that most must be.
_INTRA_ONLY_CODECS = ("rawvideo", "mjpeg")
_MIN_INTRA_ONLY_INTERVAL_SECONDS = 0.09
_TICKS_PER_SECOND = 1_000_000


class BufferedPacket(NamedTuple):
    """A copy of one packet. `time` is in seconds on the monotonic clock."""

    sequence_number: int
    time: float
    is_keyframe: bool
    data: bytes
    extradata: bytes = b""  # These are the parameter sets that a key frame needs and does not contain.


@dataclass(frozen=True)
class EncodedVideo:
    """Packets, with the codec parameters that another process needs to decode them."""

    codec_name: str
    codec_parameters: dict[str, Any]
    pixel_aspect_ratio: float | None
    upside_down: bool
    packets: tuple[BufferedPacket, ...] = ()
    time_origin: float = 0  # The times of decoded frames are relative to this.

    def decode(self) -> tuple[Iterator[Frame], FrameConverter]:
        """Return a lazy iterator of the decoded frames, and the converter that makes RGB images of them."""
        codec = create_codec_context(self.codec_name, self.codec_parameters, {"max_pixels": str(MAX_FRAME_PIXELS)})

        def iter_frames() -> Iterator[Frame]:
            decoder = PacketDecoder(codec, None)
            for packet in (*map(self._to_av_packet, self.packets), None):
                frames, _ = decoder.decode(packet)  # The live stream reports any damage itself.
                yield from (Frame(0, (frame.pts or 0) / _TICKS_PER_SECOND, frame) for frame in frames)

        return iter_frames(), FrameConverter(codec, self.pixel_aspect_ratio, self.upside_down)

    def _to_av_packet(self, buffered_packet: BufferedPacket) -> "av.Packet[Any]":
        # A packet that is allocated by size has the input padding that a decoder may read.
        packet: av.Packet[Any] = av.Packet(len(buffered_packet.data))
        packet.update(buffered_packet.data)
        if buffered_packet.extradata:
            attach_extradata(packet, buffered_packet.extradata)
        packet.pts = round((buffered_packet.time - self.time_origin) * _TICKS_PER_SECOND)
        return packet


class PacketBuffer:
    """The latest packets of one connection. One thread adds packets, and other threads read them."""

    def __init__(self, stream: av.VideoStream, upside_down: bool) -> None:
        codec, aspect_ratio = stream.codec_context, stream.sample_aspect_ratio
        self.empty_video = EncodedVideo(
            codec.name, get_codec_parameters(codec), float(aspect_ratio) if aspect_ratio else None, upside_down
        )
        self._packets, self._total_bytes, self._lock = deque[BufferedPacket](), 0, Lock()

    def add_packet(self, packet: "av.Packet[Any]", time: float) -> None:
        """Append `packet`, which was captured at `time`, and evict packets that exceed the age or size limit."""
        if (
            self.empty_video.codec_name in _INTRA_ONLY_CODECS
            and self._packets
            and time - self._packets[-1].time < _MIN_INTRA_ONLY_INTERVAL_SECONDS
        ):
            return
        sequence_number = self._packets[-1].sequence_number + 1 if self._packets else 0
        with self._lock:
            self._packets.append(
                BufferedPacket(sequence_number, time, packet.is_keyframe, bytes(packet), get_extradata(packet))
            )
            self._total_bytes += packet.size
            while len(self._packets) > 1 and (
                self._total_bytes > _MAX_BUFFER_BYTES or time - self._packets[0].time > _MAX_BUFFER_SECONDS
            ):
                self._total_bytes -= len(self._packets.popleft().data)

    def get_packets_since(self, time: float) -> list[BufferedPacket]:
        """Return the packets from the last key frame at or before `time`, or all packets if there is no such frame."""
        with self._lock:
            packets = list(self._packets)
        return packets[
            max(
                (index for index, packet in enumerate(packets) if packet.is_keyframe and packet.time <= time), default=0
            ) :
        ]
