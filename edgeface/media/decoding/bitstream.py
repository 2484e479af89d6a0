"""Parsing of the H.264 and H.265 NAL unit header fields that FFmpeg does not expose."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import av

# These are NAL unit types.
SLICE_NAL_TYPES = {"h264": range(1, 6), "hevc": range(32)}
_H264_IDR, _H264_SEI = 5, 6
_H265_BLA_TYPES = (16, 17, 18)
_H265_IDR_TYPES = (19, 20)
_H265_CRA = 21
_H265_END_TYPES = (36, 37)
_SEI_RECOVERY_POINT = 6  # This is an SEI payload type.
_START_CODE = b"\0\0\1"


class BitstreamParser:
    """Parses the NAL unit headers in one stream's packets. Packets of other codecs have none."""

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self._codec_name = codec.name
        self._prefix_size = get_nal_prefix_size(codec.name, codec.extradata or b"")

    def is_random_access_point(self, packet: "av.Packet[Any]") -> bool:
        """Return whether every frame that is displayed from `packet` onwards is decodable without earlier packets."""
        if not packet.is_keyframe or self._codec_name != "h264":
            return packet.is_keyframe
        return (
            self._get_nal_type(self._get_slice_header(packet)) == _H264_IDR or self._parse_recovery_point(packet) == 0
        )

    def has_valid_nal_lengths(self, packet: "av.Packet[Any]") -> bool:
        """Return whether any length prefixes add up to the size of `packet`. This detects damage without decoding."""
        data, offset = memoryview(packet), 0
        while self._prefix_size and (length := int.from_bytes(data[offset : offset + self._prefix_size], "big")):
            offset += self._prefix_size + length
        # Trailing zeros are padding.
        return not self._prefix_size or (0 < offset <= len(data) and not any(data[offset:]))

    def is_in_higher_temporal_layer(self, packet: "av.Packet[Any]") -> bool:
        """Return whether `packet` is an H.265 picture above the lowest temporal layer."""
        return self._codec_name == "hevc" and self._get_slice_header(packet)[1] & 7 != 1

    def is_reference_frame(self, packet: "av.Packet[Any]") -> bool:
        """Return whether later frames may reference the H.264 picture in `packet`."""
        return bool(self._get_slice_header(packet)[0] & 0x60)

    def discards_prior_pictures(self, packet: "av.Packet[Any]", previous_packet: "av.Packet[Any]") -> bool:
        """Return whether `packet` makes an H.265 decoder drop the pictures it has not yet output (H.265, C.5.2.2)."""
        if self._codec_name != "hevc" or not packet.is_keyframe:
            return False
        header = self._get_slice_header(packet)
        # For a CRA picture, no_output_of_prior_pics_flag is inferred to be set after an end of sequence.
        if self._get_nal_type(header) == _H265_CRA:
            return any(
                self._get_nal_type(nal_unit) in _H265_END_TYPES
                for adjacent_packet in (previous_packet, packet)
                for nal_unit in iter_nal_units(adjacent_packet, self._prefix_size)
            )
        # Bit 0x40 is no_output_of_prior_pics_flag.
        return self._get_nal_type(header) in _H265_BLA_TYPES + _H265_IDR_TYPES and bool(header[2] & 0x40)

    def get_recovery_frame_count(self, packet: "av.Packet[Any]") -> int:
        """Return the number of reference frames in the intra refresh that an H.264 recovery point starts, or 0."""
        return (self._codec_name == "h264" and packet.is_keyframe and self._parse_recovery_point(packet)) or 0

    def _parse_recovery_point(self, packet: "av.Packet[Any]") -> int | None:
        """Return recovery_frame_cnt from the packet's recovery point SEI message, or None if it has none."""
        for nal_unit in iter_nal_units(packet, self._prefix_size):
            if self._get_nal_type(nal_unit) == _H264_SEI and (
                payload := _find_sei_payload(bytes(nal_unit), _SEI_RECOVERY_POINT)
            ):
                try:
                    return BitReader(payload[:5]).read_exp_golomb()
                except EOFError:
                    return None
        return None

    def _get_nal_type(self, nal_unit: bytes | memoryview) -> int:
        return get_nal_type(self._codec_name, nal_unit)

    def _get_slice_header(self, packet: "av.Packet[Any]") -> bytes:
        """Return the first three bytes of the first slice NAL unit in `packet`, padded with zeros."""
        slice_types = SLICE_NAL_TYPES.get(self._codec_name, ())
        for nal_unit in iter_nal_units(packet, self._prefix_size):
            if self._get_nal_type(nal_unit) in slice_types:
                return bytes(nal_unit[:3]).ljust(3, b"\0")
        return bytes(3)


class BitReader:
    """Reads big-endian bit fields. Reading past the end raises EOFError."""

    def __init__(self, data: bytes) -> None:
        self._value, self._remaining_bit_count = int.from_bytes(data, "big"), 8 * len(data)

    def read_bits(self, bit_count: int) -> int:
        if bit_count > self._remaining_bit_count:
            raise EOFError
        self._remaining_bit_count -= bit_count
        field, self._value = divmod(self._value, 1 << self._remaining_bit_count)
        return field

    def read_exp_golomb(self) -> int:
        """Read an unsigned Exp-Golomb code."""
        return self.read_bits(2 * (self._remaining_bit_count - self._value.bit_length()) + 1) - 1


def get_nal_prefix_size(codec_name: str, extradata: bytes) -> int:
    """Return the size of the length that precedes each NAL unit in MP4 and Matroska, or 0 for start codes (Annex B)."""
    field_offset = 4 if codec_name == "h264" else 21
    is_length_prefixed = codec_name in SLICE_NAL_TYPES and len(extradata) > field_offset and extradata[0] == 1
    return (extradata[field_offset] & 3) + 1 if is_length_prefixed else 0


def get_nal_type(codec_name: str, nal_unit: bytes | memoryview) -> int:
    return nal_unit[0] & 31 if codec_name == "h264" else nal_unit[0] >> 1


def iter_nal_units(
    packet: "av.Packet[Any] | bytes", prefix_size: int, stop_before: Callable[[memoryview], bool] | None = None
) -> Iterator[memoryview]:
    """Yield the non-empty NAL units of `packet`. `prefix_size` is the result of `get_nal_prefix_size`.

    Iteration ends at the first NAL unit whose first byte satisfies `stop_before`, without searching for its end.
    """
    if not prefix_size:
        data = bytes(packet)
        offset = data.find(_START_CODE)
        while offset >= 0:
            start = offset + len(_START_CODE)
            if start == len(data) or (stop_before and stop_before(memoryview(data)[start:])):
                return
            offset = data.find(_START_CODE, start)
            if nal_unit := memoryview(data)[start : offset if offset >= 0 else None]:
                yield nal_unit
        return
    view, offset = memoryview(packet), 0
    while (start := offset + prefix_size) < len(view):
        offset = start + int.from_bytes(view[offset:start], "big")
        if offset > start:
            if stop_before and stop_before(view[start:]):
                return
            yield view[start:offset]


def _find_sei_payload(nal_unit: bytes, payload_type: int) -> bytes | None:
    """Return the payload of the message of `payload_type` in an H.264 SEI NAL unit, or None.

    Each message starts with its type and its size, and each of those is coded as a sum of bytes.
    """
    data, offset = nal_unit.replace(b"\0\0\3", b"\0\0"), 1
    with suppress(IndexError):
        while True:
            fields = [0, 0]
            for field_index in range(2):
                while data[offset] == 255:
                    fields[field_index], offset = fields[field_index] + 255, offset + 1
                fields[field_index], offset = fields[field_index] + data[offset], offset + 1
            if fields[0] == payload_type:
                return data[offset : offset + fields[1]]
            offset += fields[1]
    return None
