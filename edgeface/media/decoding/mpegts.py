"""Distinguishing a splice of two MPEG transport streams from packet loss. FFmpeg flags a packet as corrupt at both.

Each elementary stream's TS packets carry a continuity counter, which jumps in both cases.
"""

import re
from collections.abc import Iterator

TS_PACKET_SIZES = (188, 192, 204)
TS_SYNC_BYTE = 0x47
_PAT_PID = 0  # This PID carries the program association table (PAT).
_LOOKAHEAD_FRAMES = 2  # FFmpeg's parser may set the corrupt flag this many frames before the counter jumps.
# Each layout is (packet size, offset of the sync byte).
_LAYOUTS = [(packet_size, sync_offset) for packet_size in TS_PACKET_SIZES for sync_offset in (0, packet_size - 188)]
_MAX_PREFIX_BYTES = 4  # In a 192-byte packet, a timestamp precedes the sync byte.
_GPS_TRAILER_PATTERN = re.compile(rb".{0,32}(GPS|\$G[PN])", re.DOTALL)


def has_trailer(data: bytes) -> bool:
    """Return whether `data`, from a file's last frame to its end, is a complete frame followed by foreign bytes.

    Dash cameras append a GPS log. A recovered file may instead be cut in mid-frame and followed by unrelated bytes.
    """
    packets, packet_size = max(
        ((_split_packets(data, packet_size, sync_offset), packet_size) for packet_size, sync_offset in _LAYOUTS),
        key=lambda candidate: len(candidate[0]),
    )
    trailer = data[len(packets) * packet_size :]
    if not packets or len(trailer) <= _MAX_PREFIX_BYTES:  # The file ends in a packet, which may be incomplete.
        return False
    pid = _parse_pid(packets[0])
    last_packet = next((packet for packet in reversed(packets) if _parse_pid(packet) == pid and packet[3] & 0x10), b"")
    # An adaptation field pads a frame's last packet, unless the frame happens to fill it.
    is_frame_complete = bool(last_packet and last_packet[3] & 0x20 and (not last_packet[4] or not last_packet[5]))
    return is_frame_complete or bool(_GPS_TRAILER_PATTERN.match(trailer))


def _split_packets(data: bytes, packet_size: int, sync_offset: int) -> list[bytes]:
    """Return the 188-byte packets at the start of `data`. The last one is incomplete if `data` ends within it."""
    packets = []
    for offset in range(sync_offset, len(data), packet_size):
        # The letter G is also the sync byte.
        if data[offset] != TS_SYNC_BYTE or data.startswith(b"GPS", offset):
            break
        packets.append(data[offset : offset + 188])
    return packets


def find_splice_offset(data: bytes, flagged_offset: int) -> int | None:
    """Return the offset at which a second recording starts, if that explains the corrupt flag at `flagged_offset`.

    `data` must start with an earlier frame of the same stream.
    """
    jumps = list(_iter_counter_jumps(data, flagged_offset, _LOOKAHEAD_FRAMES))
    return jumps[-1][0] if jumps and all(is_splice for _, is_splice in jumps) else None


def has_loss_in_first_frame(data: bytes) -> bool:
    """Return whether the first frame in `data` lacks TS packets. FFmpeg does not flag that in a file's first frame."""
    return not all(is_splice for _, is_splice in _iter_counter_jumps(data, 0, 1))


def _iter_counter_jumps(data: bytes, flagged_offset: int, max_frame_count: int) -> Iterator[tuple[int, bool]]:
    """Yield (offset, is_splice) for each continuity error in the stream of the first packet in `data`.

    The search stops once `max_frame_count` frames have started after `flagged_offset`.
    """
    layout = next(
        (
            (packet_size, sync_offset)
            for packet_size, sync_offset in _LAYOUTS
            if set(data[sync_offset::packet_size][:8]) == {TS_SYNC_BYTE}
        ),
        None,
    )
    if not layout:
        return
    packet_size, sync_offset = layout
    pid, frame_count = _parse_pid(data[sync_offset:]), 0
    counter: int | None = None
    dts, is_pat_counter_zero = -1, False
    for offset in range(0, len(data) - sync_offset - 187, packet_size):
        packet = data[offset + sync_offset : offset + sync_offset + 188]
        if packet[0] != TS_SYNC_BYTE or packet[1] & 0x80:  # Bit 0x80 is transport_error_indicator.
            yield offset, False
            return
        if _parse_pid(packet) == _PAT_PID:
            is_pat_counter_zero = not packet[3] & 15
        if _parse_pid(packet) != pid or not packet[3] & 0x10:  # A packet with no payload does not advance the counter.
            continue
        starts_frame, previous_dts = packet[1] & 0x40, dts
        dts = _parse_dts(packet) if starts_frame else dts
        discontinuity_indicator = packet[3] & 0x20 and packet[4] and packet[5] & 0x80
        if counter is not None and packet[3] & 15 != (counter + 1) % 16 and not discontinuity_indicator:
            # A loss cannot decrease the DTS, and rarely ends exactly at a frame's start with both counters at zero.
            yield (
                offset,
                bool(starts_frame) and (0 <= dts < previous_dts or (is_pat_counter_zero and not packet[3] & 15)),
            )
        counter, frame_count = packet[3] & 15, frame_count + bool(starts_frame and offset > flagged_offset)
        if frame_count >= max_frame_count:
            return


def _parse_pid(packet: bytes) -> int:
    return int.from_bytes(packet[1:3], "big") & 0x1FFF


def _parse_dts(packet: bytes) -> int:
    """Return the PES header's DTS, or else its PTS, or -1. The marker bits remain, which does not affect ordering."""
    header = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
    if len(header) < 19 or not header.startswith(b"\0\0\1") or not header[7] & 0x80:
        return -1
    offset = 14 if header[7] & 0x40 else 9
    return int.from_bytes(header[offset : offset + 5], "big") & (2**36 - 1)
