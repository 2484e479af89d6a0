"""Demuxing of a video file, with detection of the corruption that FFmpeg's demuxers do not report."""

import re
import struct
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import closing, suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import av.stream
from av.codec.hwaccel import HWAccel

from edgeface.common.errors import InputError, describe_error
from edgeface.media.decoding.bitstream import BitstreamParser
from edgeface.media.decoding.decoders import LENIENT_METADATA_OPTIONS, NVDEC_UNSUPPORTED_MESSAGE
from edgeface.media.decoding.fragmented_mp4 import PatchedFile, find_damaged_ranges
from edgeface.media.decoding.frames import MAX_FRAME_PIXELS, get_frame_size_error
from edgeface.media.decoding.mpegts import (
    TS_PACKET_SIZES,
    TS_SYNC_BYTE,
    find_splice_offset,
    has_loss_in_first_frame,
    has_trailer,
)
from edgeface.media.decoding.parameter_sets import ParameterSetTracker, attach_extradata, get_extradata

# Without whitelists, a playlist with a clip's extension could open other files and URLs.
_CONTAINER_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,h264,hevc,m4v,dhav",
}
# Frames of up to twice the limit are still decoded, so that the error message can state their size.
DECODER_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
_PLAYLIST_SIGNATURES = (b"#EXTM3U", b"ffconcat", b"[playlist]", b"<?xml", b"<MPD", b"v=0")
_DURATION_TOLERANCE_SECONDS = 0.3  # A file is truncated if it falls short of its declared duration by more than this.
_MAX_DTS_STEP_FRAMES = 1.5  # Two packets that are more frame durations apart than this have a gap between them.
_MAX_FRAMING_BYTES = 128  # Matroska and AVI may put this many bytes between two packets.
_MATROSKA_BLOCK_HEADER_BYTES = 8  # A packet's position and size do not cover these bytes of its block.
_AVI_CHUNK_ID_PATTERN = re.compile(rb"JUNK|LIST|RIFF|idx1|ix\d\d|\d\d[a-z]{2}")
_MP4_TRAILER_BOX_TYPES = (b"mfra", b"free", b"skip", b"sidx", b"udta", b"uuid", b"meta")
_MATROSKA_CUES_ID = bytes.fromhex("1c53bb6b")
_ZERO_SECTOR = bytes(512)
_MAX_TS_SCAN_BYTES = 2**22  # This much of a transport stream is read to classify a gap or a corrupt packet.
_MAX_TS_TAIL_BYTES = 2**24  # More than this after the last frame is lost video, and not a trailer.
_DAHUA_CHUNK_HEADER = struct.Struct("<4s8xI")  # The fields are the chunk's magic number and length.
_THUMBNAIL_DISPOSITIONS = av.stream.Disposition.timed_thumbnails | av.stream.Disposition.still_image


def is_thumbnail(stream: av.VideoStream) -> bool:
    return stream.frames == 1 or bool(stream.disposition & _THUMBNAIL_DISPOSITIONS)


class CorruptionLevel(IntEnum):
    """The strength of the evidence of damage at a packet, in increasing order."""

    NONE = 0
    SUSPECTED = 1  # Bytes before the packet were skipped, or another stream's packet was corrupt.
    LOSS = 2  # Video data before the packet is missing.
    CORRUPT = 3  # Part of the packet itself is missing.


class Container:
    """An open video file. It yields the packets of one video stream, each with a `CorruptionLevel`."""

    def __init__(self, path: Path, hwaccel: HWAccel | None, stream_index: int | None = None) -> None:
        """Open the file at `path`. `stream_index` counts streams of all types; None selects the largest video."""
        self._path = path
        try:
            file_status = path.stat()
            self._file_size, self._modification_time = file_status.st_size, file_status.st_mtime
            if not self._file_size:
                raise InputError(f"{path}: the file is empty")
            header = self._read_bytes(0)
            self._is_fragmented = header[4:8] == b"ftyp" and b"mvex" in header
            damaged_ranges = find_damaged_ranges(path) if self._is_fragmented else {}
            self._patched_file = PatchedFile(path, damaged_ranges) if damaged_ranges else None
            self._damage_offsets = deque(damaged_ranges)  # These start the ranges that demuxing has not yet passed.
            self._demuxer = av.open(
                self._patched_file or f"file:{path}",
                "r",
                options=DECODER_OPTIONS,
                container_options=_CONTAINER_OPTIONS,
                hwaccel=hwaccel,
                **LENIENT_METADATA_OPTIONS,
            )
        except OSError as error:
            raise InputError(f"{path}: {describe_error(error)}") from error
        except av.FFmpegError as error:
            raise InputError(f"{path}: {self._describe_open_error(error)}") from error
        except RuntimeError as error:  # PyAV raises this if the hardware supports none of the file's codecs.
            raise InputError(f"{path}: {NVDEC_UNSUPPORTED_MESSAGE if hwaccel else error}") from error
        cover_art = av.stream.Disposition.attached_pic
        # The largest stream is first, and thumbnails are last. Streams of equal size are in the file's order.
        self.video_streams = sorted(
            (
                stream
                for stream in self._demuxer.streams.video
                if stream.codec_context and not stream.disposition & cover_art
            ),
            key=lambda stream: (is_thumbnail(stream), -stream.codec_context.width * stream.codec_context.height),
        )
        streams = [stream for stream in self.video_streams if stream_index in (None, stream.index)]
        if not streams:
            self.close()
            subject = "the file" if stream_index is None else f"stream {stream_index}"
            raise InputError(f"{path}: {subject} has no video that can be decoded")
        self.stream = streams[0]
        codec = self.stream.codec_context
        if codec.width and (size_error := get_frame_size_error(codec.width, codec.height)):
            self.close()
            raise InputError(f"{path}: {size_error}")
        self.format = self._demuxer.format.name.partition(",")[0]
        self._has_emulation_prevention = codec.name in ("h264", "hevc") and self.format in ("mov", "matroska", "dhav")
        self.duration = self._get_declared_duration()
        self.has_uncounted_loss = False  # This is set if an unknown number of frames was lost.
        self._parameter_set_tracker = ParameterSetTracker(codec)
        self._has_skipped_packets = False  # This is true from a seek until the next video packet.
        self._previous_offset = -1
        self._video_packet_count = 0
        # These are the byte offset and the timestamp at which the packets read so far, of any stream, end.
        self._end_offset = 0
        self._end_timestamp = 0.0
        self._time_bases: dict[int, float] = {}  # Each stream's is cached as a float, as Fraction arithmetic is slow.
        self._ended_with_error = False
        self._recent_offsets = defaultdict[int, deque[int]](lambda: deque(maxlen=3))  # The keys are stream indices.
        self._splice_offset: int | None = None  # The video of a concatenated recording starts at this upcoming byte.

    @property
    def tags(self) -> dict[str, str]:
        """The metadata tags of the file and of its video stream, by lower-case name."""
        return {name.lower(): text for name, text in (self.stream.metadata | self._demuxer.metadata).items()}

    @property
    def has_audio(self) -> bool:
        return bool(self._demuxer.streams.audio)

    @property
    def is_index_past_eof(self) -> bool:
        """Whether the index lists packets past the end of the file, as it does while the file is being copied."""
        index = self.stream.index_entries
        return bool(len(index)) and index[len(index) - 1].pos + index[len(index) - 1].size > self._file_size

    def seek(self, timestamp: float) -> None:
        """Make `iter_packets` start at the last key frame before `timestamp`, which is in seconds."""
        with suppress(av.FFmpegError):  # If seeking fails, demuxing starts at the beginning.
            self._demuxer.seek(int(timestamp / (self.stream.time_base or 1)), stream=self.stream)
            self._has_skipped_packets = True

    def iter_packets(self) -> Iterator[tuple["av.Packet[Any] | None", CorruptionLevel]]:
        """Yield each video packet with its corruption level, and then None to flush the decoder."""
        corruption, previous_packet = CorruptionLevel.NONE, None
        # An AVI timestamp is a frame count, so a loss would make all later frames early. The index has the true values.
        dts_by_offset = (
            {entry.pos + 8: entry.timestamp for entry in self.stream.index_entries} if self.format == "avi" else {}
        )
        try:
            for packet in self._demuxer.demux():
                if not packet.size:  # An empty packet would flush the decoder.
                    continue
                is_corrupt = self._is_corrupt(packet)
                corruption = max(
                    corruption,
                    self._advance_position(packet),
                    CorruptionLevel.SUSPECTED if is_corrupt else CorruptionLevel.NONE,
                )
                self._ended_with_error = is_corrupt
                if packet.stream_index != self.stream.index:
                    continue
                self._attach_parameter_sets(packet)
                if self.format == "avi":
                    packet.dts = dts_by_offset.get(packet.pos or 0, packet.dts)
                    self.has_uncounted_loss |= corruption >= CorruptionLevel.LOSS and packet.pos not in dts_by_offset
                elif (
                    self.format == "mpegts"
                    and previous_packet
                    and (
                        self._is_broken_splice(previous_packet, packet) or self._has_lost_sync(previous_packet, packet)
                    )
                ):
                    corruption = CorruptionLevel.LOSS
                self._video_packet_count += 1
                yield packet, CorruptionLevel.CORRUPT if is_corrupt or self._has_zero_sector(packet) else corruption
                corruption, previous_packet = CorruptionLevel.NONE, packet
        except av.FFmpegError:
            self._ended_with_error = True
        yield None, CorruptionLevel.NONE

    def is_truncated(self, elapsed_seconds: float) -> bool:
        """Return whether the file ends early. Call it after the last packet, `elapsed_seconds` into the clip."""
        if self._ended_with_error:
            return True
        if self.format == "mpegts":
            return all(self._file_size % packet_size for packet_size in TS_PACKET_SIZES) and not self._has_ts_trailer()
        trailer = self._read_bytes(self._end_offset)
        if self._is_fragmented and trailer and trailer[4:8] not in _MP4_TRAILER_BOX_TYPES:
            return True  # The next fragment is unreadable.
        if self.duration is None:  # The recorder never finalised the header.
            return (
                self.format == "matroska"
                and len(trailer) > _MATROSKA_BLOCK_HEADER_BYTES
                and _MATROSKA_CUES_ID not in trailer
            )
        if self.format in ("mov", "avi"):
            return (
                self._video_packet_count != self.stream.frames
                and elapsed_seconds < self.duration - _DURATION_TOLERANCE_SECONDS
            )
        # In other formats the duration is that of the longest stream, and may be measured from timestamp zero.
        return self.format != "mpeg" and self._end_timestamp < self.duration - _DURATION_TOLERANCE_SECONDS

    def close(self) -> None:
        self._demuxer.close()
        if self._patched_file:
            self._patched_file.close()

    def _attach_parameter_sets(self, packet: "av.Packet[Any]") -> None:
        """Attach the parameter sets that a key frame lacks, including any in the packets that a seek skipped."""
        if self._parameter_set_tracker.update_packet(packet) and self._has_skipped_packets:
            file_version = self._file_size, self._modification_time
            if extradata := self._index_extradata(self._path, self.stream.index, file_version).get(packet.pos):
                attach_extradata(packet, extradata)
                self._parameter_set_tracker.update_packet(packet)
        self._has_skipped_packets = False

    @staticmethod
    @lru_cache(maxsize=4)
    def _index_extradata(path: Path, stream_index: int, file_version: tuple[int, float]) -> dict[int | None, bytes]:
        """Return the extradata that each key frame needs, by byte offset. `file_version` is only a cache key.

        This reads the whole file, because wrong parameter sets often decode to garbage without any error.
        """
        extradata_by_offset: dict[int | None, bytes] = {}
        with closing(Container(path, None, stream_index)) as container, suppress(av.FFmpegError):
            for packet in container._demuxer.demux(container.stream):
                if packet.size and container._parameter_set_tracker.update_packet(packet):
                    extradata_by_offset[packet.pos] = get_extradata(packet)
        return extradata_by_offset

    def _advance_position(self, packet: "av.Packet[Any]") -> CorruptionLevel:
        """Advance the end offset and end timestamp past `packet`, and classify any byte gap before it."""
        if packet.pts is not None:
            time_base = self._time_bases.get(packet.stream_index) or self._time_bases.setdefault(
                packet.stream_index, float(packet.time_base)
            )
            self._end_timestamp = max(self._end_timestamp, (packet.pts + (packet.duration or 0)) * time_base)
        expected_offset, offset = self._end_offset, packet.pos or 0
        self._end_offset = max(expected_offset, offset + packet.size)
        if self.format == "matroska" and offset == self._previous_offset:  # One block can hold several packets.
            self._end_offset = expected_offset + packet.size
        previous_offset, self._previous_offset = self._previous_offset, offset
        if self._damage_offsets and self._damage_offsets[0] < offset:
            self._damage_offsets.popleft()
            return CorruptionLevel.LOSS
        if self.format == "dhav" and previous_offset >= 0:
            return (
                CorruptionLevel.NONE
                if self._has_contiguous_chunks(previous_offset, offset)
                else CorruptionLevel.SUSPECTED
            )
        if (
            self.format not in ("matroska", "avi")
            or not expected_offset
            or offset - expected_offset <= _MAX_FRAMING_BYTES
        ):
            return CorruptionLevel.NONE
        if self.format == "avi" and not _AVI_CHUNK_ID_PATTERN.match(
            self._read_bytes(expected_offset + expected_offset % 2)
        ):
            return CorruptionLevel.LOSS
        return CorruptionLevel.SUSPECTED

    def _is_corrupt(self, packet: "av.Packet[Any]") -> bool:
        """Return FFmpeg's corrupt flag. For MPEG-TS, clear it at a splice, and set it for a loss in the first frame."""
        if self.format != "mpegts":
            return packet.is_corrupt
        offsets = self._recent_offsets[packet.stream_index]
        if packet.pos is not None:  # Of several audio frames in one PES packet, only the first has a position.
            offsets.append(packet.pos)
        if (
            offsets
            and not self._video_packet_count
            and packet.stream_index == self.stream.index
            and not packet.is_corrupt
        ):
            return has_loss_in_first_frame(self._read_bytes(offsets[0], _MAX_TS_SCAN_BYTES))
        if not packet.is_corrupt or not offsets:
            return packet.is_corrupt
        splice_offset = find_splice_offset(self._read_bytes(offsets[0], _MAX_TS_SCAN_BYTES), offsets[-1] - offsets[0])
        if splice_offset is not None and packet.stream_index == self.stream.index:
            self._splice_offset = offsets[0] + splice_offset
        return splice_offset is None

    def _is_broken_splice(self, previous_packet: "av.Packet[Any]", packet: "av.Packet[Any]") -> bool:
        """Return whether a concatenated recording starts at `packet` and references frames that the file lacks."""
        if self._splice_offset is None or (packet.pos or 0) < self._splice_offset:
            return False
        self._splice_offset = None
        is_continuous = (
            0 < (packet.dts or 0) - (previous_packet.dts or 0) <= _MAX_DTS_STEP_FRAMES * (previous_packet.duration or 0)
        )
        return not is_continuous and (
            not packet.is_keyframe or BitstreamParser(self.stream.codec_context).get_recovery_frame_count(packet) > 0
        )

    def _has_ts_trailer(self) -> bool:
        """Return whether the last video frame of an MPEG-TS file is complete, and is followed by a short trailer."""
        offsets = self._recent_offsets[self.stream.index]
        return (
            bool(offsets)
            and self._file_size - offsets[-1] <= _MAX_TS_TAIL_BYTES
            and has_trailer(self._read_bytes(offsets[-1], _MAX_TS_TAIL_BYTES))
        )

    def _has_contiguous_chunks(self, offset: int, end_offset: int) -> bool:
        """Return whether the bytes of a Dahua file from `offset` to `end_offset` consist of complete chunks."""
        while offset < end_offset:
            magic, length = _DAHUA_CHUNK_HEADER.unpack(
                self._read_bytes(offset, _DAHUA_CHUNK_HEADER.size).ljust(_DAHUA_CHUNK_HEADER.size)
            )
            if magic != b"DHAV" or length < _DAHUA_CHUNK_HEADER.size:
                return False
            offset += length
        return offset == end_offset

    def _has_zero_sector(self, packet: "av.Packet[Any]") -> bool:
        """Return whether `packet` contains a sector of zeros, as a failing memory card produces.

        H.264 and H.265 never encode one, except as trailing padding.
        """
        return self._has_emulation_prevention and _ZERO_SECTOR in bytes(packet).rstrip(b"\0")

    def _has_lost_sync(self, previous_packet: "av.Packet[Any]", packet: "av.Packet[Any]") -> bool:
        """Return whether two MPEG-TS packets have a timestamp gap, and bytes between them that are not TS packets."""
        if previous_packet.pos is None or packet.pos is None or previous_packet.dts is None or packet.dts is None:
            return False
        if (
            packet.dts - previous_packet.dts <= _MAX_DTS_STEP_FRAMES * (previous_packet.duration or 0)
            or packet.pos <= previous_packet.pos
        ):
            return False
        data = self._read_bytes(previous_packet.pos, min(packet.pos - previous_packet.pos, _MAX_TS_SCAN_BYTES))
        return not any(
            set(data[offset::packet_size]) <= {TS_SYNC_BYTE} for packet_size in TS_PACKET_SIZES for offset in (0, 4)
        )

    def _get_declared_duration(self) -> float | None:
        """Return the header's duration in seconds, or None. FFmpeg's estimate from the file size is misleading."""
        stream = self.stream
        if self.format == "dhav":  # FFmpeg derives this duration from the first and last frame dates, in whole seconds.
            return None
        if self.format == "avi":
            return float(stream.frames * stream.time_base) if stream.time_base and 0 < stream.frames < 2**30 else None
        if stream.duration and stream.time_base:
            return None if self.format == "matroska" else float(stream.duration * stream.time_base)
        return self._demuxer.duration / av.time_base if self._demuxer.duration else None

    def _describe_open_error(self, error: av.FFmpegError) -> str:
        """Return the likely reason why FFmpeg could not open the file."""
        header = self._read_bytes(0)
        if header.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(_PLAYLIST_SIGNATURES):
            return "not a video but a playlist or other text; give the video files themselves"
        if header[4:8] == b"ftyp" and b"mdat" in header and b"moov" not in header:
            return (
                "not a playable video: it was cut off before its header was written, so nothing says how to decode it; "
                "a repair tool such as untrunc can take a header from another clip of that camera"
            )
        return f"not a video, or its header is damaged or cut off ({describe_error(error)})"

    def _read_bytes(self, offset: int, size: int = 4096) -> bytes:
        """Return up to `size` bytes of the file from `offset`, or no bytes if reading fails."""
        try:
            with self._path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError:
            return b""
