"""Recovery from damage in a fragmented MP4. FFmpeg alone stops at the first fragment that it cannot parse."""

import io
import struct
from bisect import bisect_right
from pathlib import Path
from typing import BinaryIO

_FRAGMENT_SIGNATURE = b"moof\0\0\0\x10mfhd"
# These (parent type, type) boxes contain the tables that locate a fragment's frames.
_FRAGMENT_TABLE_BOXES = ((b"", b"moof"), (b"moof", b"traf"))
_SEARCH_BLOCK_BYTES = 2**20
# This limits a box between a fragment's tables and its data. Text that is misread as a box size is far larger.
_MAX_INTERVENING_BOX_BYTES = 2**26
_BOX_HEADER = struct.Struct(">I4sQ")  # The fields are the size, the type, and the 64-bit size used if the first is 1.


class PatchedFile(io.FileIO):
    """A view of a file in which each damaged range reads as a `free` box, so that all offsets are preserved."""

    def __init__(self, path: Path, damaged_ranges: dict[int, int]) -> None:
        super().__init__(path)
        self._damaged_ranges, self._range_starts = damaged_ranges, sorted(damaged_ranges)

    def read(self, size: int | None = -1, /) -> bytes:
        offset, data = self.tell(), bytearray(super().read(size))
        start_index, end_index = (
            bisect_right(self._range_starts, bound) for bound in (offset - _BOX_HEADER.size, offset + len(data))
        )
        for start in self._range_starts[start_index:end_index]:
            for index, byte in enumerate(
                _BOX_HEADER.pack(1, b"free", self._damaged_ranges[start] - start), start - offset
            ):
                if 0 <= index < len(data):
                    data[index] = byte
        return bytes(data)


def find_damaged_ranges(path: Path) -> dict[int, int]:
    """Return a map from each damaged range's start offset to the offset of the next fragment."""
    ranges, offset, file_size = {}, 0, path.stat().st_size
    with path.open("rb") as file:
        while (invalid_offset := _find_invalid_box(file, offset, file_size)) is not None:
            offset = _find_next_fragment(file, invalid_offset + _BOX_HEADER.size) or file_size
            file.seek(invalid_offset + 4)
            # A truncated last fragment's data is not patched, so that its available frames are read.
            if offset < file_size or file.read(4) == b"moof":
                ranges[invalid_offset] = offset
    return ranges


def _find_invalid_box(file: BinaryIO, offset: int, end_offset: int, parent_type: bytes = b"") -> int | None:
    """Return the offset of the first invalid box between `offset` and `end_offset`, or None."""
    while offset < end_offset:
        box_size, box_type = _read_box_header(file, offset)
        if not box_type.isalnum() or not 8 <= box_size <= end_offset - offset:
            return offset
        if (parent_type, box_type) in _FRAGMENT_TABLE_BOXES and _find_invalid_box(
            file, offset + 8, offset + box_size, box_type
        ) is not None:
            return offset
        # Damage to the box after a `moof` may have started inside the `moof`.
        if box_type == b"moof" and not _is_mdat_next(file, offset + box_size):
            return offset
        offset += box_size
    return None


def _is_mdat_next(file: BinaryIO, offset: int) -> bool:
    """Return whether an `mdat` box or the end of the file is at `offset`, skipping other boxes such as padding."""
    box_size, box_type = _read_box_header(file, offset)
    while box_type.isalnum() and box_type not in (b"moof", b"mdat") and 8 <= box_size <= _MAX_INTERVENING_BOX_BYTES:
        box_size, box_type = _read_box_header(file, offset := offset + box_size)
    return b"mdat".startswith(box_type.rstrip(b" "))


def _read_box_header(file: BinaryIO, offset: int) -> tuple[int, bytes]:
    """Return the size and type of the box at `offset`. Bytes past the end of the file read as spaces."""
    file.seek(offset)
    box_size, box_type, large_size = _BOX_HEADER.unpack(file.read(_BOX_HEADER.size).ljust(_BOX_HEADER.size))
    return large_size if box_size == 1 else box_size, box_type


def _find_next_fragment(file: BinaryIO, offset: int) -> int | None:
    """Return the offset of the first `moof` box at or after `offset`, or None."""
    while True:
        file.seek(offset + 4)  # The signature follows the box's 4-byte size.
        if not (block := file.read(_SEARCH_BLOCK_BYTES + len(_FRAGMENT_SIGNATURE))):
            return None
        if (match_index := block.find(_FRAGMENT_SIGNATURE)) >= 0:
            return offset + match_index
        offset += _SEARCH_BLOCK_BYTES
