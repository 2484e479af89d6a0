"""Tracking of H.264 and H.265 parameter sets (VPS, SPS and PPS), so that decoding can start at any key frame.

An encoder may send a new parameter set only once, and a decoder that skipped that packet would output garbage.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from edgeface.media.decoding.bitstream import (
    SLICE_NAL_TYPES,
    BitReader,
    get_nal_prefix_size,
    get_nal_type,
    iter_nal_units,
)

_H264_SPS, _H264_PPS = 7, 8
_H265_VPS, _H265_SPS, _H265_PPS = 32, 33, 34
# These map each NAL unit type to its number of valid ids, in the order in which a decoder needs the types.
_ID_COUNTS = {"h264": {_H264_SPS: 32, _H264_PPS: 256}, "hevc": {_H265_VPS: 16, _H265_SPS: 16, _H265_PPS: 64}}
# An avcC or hvcC configuration record has this many bytes before its parameter sets.
_RECORD_HEADER_BYTES = {"h264": 5, "hevc": 22}
_MAX_PARAMETER_SET_BYTES = 2**16 - 1  # A configuration record stores each length in two bytes.
_MAX_ID_OFFSET_BYTES = 256  # Every id is within this many bytes of the start of its NAL unit.


class ParameterSetTracker:
    """Records the parameter sets of one stream, and attaches the current ones to its key frames as side data."""

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self._codec_name = codec.name
        self._id_counts = _ID_COUNTS.get(codec.name, {})
        self._parameter_sets: dict[tuple[int, int], bytes] = {}  # The keys are (NAL unit type, id).
        self._extradata, self._prefix_size = b"", 0
        if self._id_counts:
            self._load_extradata(codec.extradata or b"")

    def update_packet(self, packet: "av.Packet[Any]") -> bool:
        """Record the parameter sets in `packet`, and attach all current ones if it is a key frame that lacks any.

        Return whether it is such a key frame. Call this for every packet, in decoding order.
        """
        if not self._id_counts:
            return False
        if packet.has_sidedata("new_extradata"):  # An MP4 has switched to another sample description.
            self._load_extradata(get_extradata(packet))
        nal_units = list(iter_nal_units(packet, self._prefix_size, stop_before=self._is_slice))
        if nal_units and not packet.is_corrupt and self._store_parameter_sets(nal_units):
            self._extradata = self._build_extradata()
        if not packet.is_keyframe or self._id_counts.keys() <= {
            get_nal_type(self._codec_name, nal_unit) for nal_unit in nal_units
        }:
            return False
        if self._parameter_sets:
            attach_extradata(packet, self._extradata)
        return True

    def _is_slice(self, nal_unit: memoryview) -> bool:
        return get_nal_type(self._codec_name, nal_unit) in SLICE_NAL_TYPES[self._codec_name]

    def _load_extradata(self, extradata: bytes) -> None:
        """Replace the recorded parameter sets with those in `extradata`."""
        self._extradata, self._prefix_size = extradata, get_nal_prefix_size(self._codec_name, extradata)
        self._parameter_sets = {}
        self._store_parameter_sets(self._iter_record_nal_units() if self._prefix_size else iter_nal_units(extradata, 0))

    def _store_parameter_sets(self, nal_units: Iterable[memoryview]) -> bool:
        """Record the valid parameter sets among `nal_units`, and return whether any is new or has changed."""
        has_changed = False
        for nal_unit in nal_units:
            nal_type = get_nal_type(self._codec_name, nal_unit)
            if nal_type not in self._id_counts or len(nal_unit) > _MAX_PARAMETER_SET_BYTES:
                continue
            parameter_set = bytes(nal_unit).rstrip(b"\0")
            if parameter_set in self._parameter_sets.values():
                continue
            set_id = _parse_parameter_set_id(nal_type, parameter_set)
            if set_id is not None and set_id < self._id_counts[nal_type]:
                self._parameter_sets[nal_type, set_id], has_changed = parameter_set, True
        return has_changed

    def _iter_record_nal_units(self) -> Iterator[memoryview]:
        """Yield the NAL units of the current extradata, which is an avcC or hvcC record (ISO/IEC 14496-15)."""
        reader = BitReader(self._extradata[_RECORD_HEADER_BYTES[self._codec_name] :])
        is_h264 = self._codec_name == "h264"
        try:
            for array_index in range(2 if is_h264 else reader.read_bits(8)):
                if is_h264:
                    nal_unit_count = reader.read_bits(8) & (255 if array_index else 31)
                else:
                    nal_unit_count = reader.read_bits(24) & 0xFFFF  # The first byte is the NAL unit type.
                for _ in range(nal_unit_count):
                    if length := reader.read_bits(16):
                        yield memoryview(reader.read_bits(8 * length).to_bytes(length, "big"))
        except EOFError:
            return

    def _build_extradata(self) -> bytes:
        """Return the recorded parameter sets in the format of the stream's own extradata."""
        arrays = {
            nal_type: [data for key, data in self._parameter_sets.items() if key[0] == nal_type]
            for nal_type in self._id_counts
        }
        if not self._prefix_size:
            return b"".join(b"\0\0\0\1" + data for array in arrays.values() for data in array)
        record = self._extradata[: _RECORD_HEADER_BYTES[self._codec_name]]
        if self._codec_name == "hevc":
            record += bytes([len(arrays)])
        for nal_type, array in arrays.items():
            if self._codec_name == "hevc":
                record += bytes([nal_type, 0, len(array)])
            else:  # The count fields of avcC are one short of the number of ids.
                array = array[-31:] if nal_type == _H264_SPS else array[-255:]
                record += bytes([len(array) | (0xE0 if nal_type == _H264_SPS else 0)])
            record += b"".join(len(data).to_bytes(2, "big") + data for data in array)
        return record


def get_extradata(packet: "av.Packet[Any]") -> bytes:
    """Return the extradata that is attached to `packet`, or no bytes."""
    return bytes(packet.get_sidedata("new_extradata")) if packet.has_sidedata("new_extradata") else b""


def attach_extradata(packet: "av.Packet[Any]", extradata: bytes) -> None:
    """Make a decoder load `extradata` before it decodes `packet`."""
    # FFmpeg reads a few bytes past the end, and PyAV adds no padding. At this size they are in one 64-byte block.
    padded_extradata = extradata + bytes(-len(extradata) % 64 + 32)
    side_data_type = packet_sidedata_type_from_literal("new_extradata")
    side_data = PacketSideData(side_data_type, len(padded_extradata))  # type: ignore[call-arg]
    side_data.update(padded_extradata)
    packet.set_sidedata(side_data)


def _parse_parameter_set_id(nal_type: int, nal_unit: bytes) -> int | None:
    """Return the id of a parameter set, or None if it is truncated or belongs to an H.265 enhancement layer."""
    reader = BitReader(nal_unit[:_MAX_ID_OFFSET_BYTES].replace(b"\0\0\3", b"\0\0"))
    try:
        if nal_type in (_H264_SPS, _H264_PPS):
            reader.read_bits(32 if nal_type == _H264_SPS else 8)  # An SPS starts with its profile and level.
            return reader.read_exp_golomb()
        if reader.read_bits(16) & 0x1F8:  # These bits are nuh_layer_id.
            return None
        if nal_type == _H265_VPS:
            return reader.read_bits(4)
        if nal_type == _H265_SPS:  # The id follows profile_tier_level (H.265, 7.3.3).
            sub_layer_count = reader.read_bits(8) >> 1 & 7
            reader.read_bits(96)
            flags = [reader.read_bits(2) for _ in range(8 if sub_layer_count else 0)][:sub_layer_count]
            reader.read_bits(sum(88 * (flag >> 1) + 8 * (flag & 1) for flag in flags))
        return reader.read_exp_golomb()
    except EOFError:
        return None
