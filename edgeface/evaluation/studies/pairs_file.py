"""The parser for pair lists in the format of LFW's pairs.txt."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from edgeface.common.errors import EdgefaceError
from edgeface.common.text_files import read_text
from edgeface.storage.validation import normalize_name

DEFAULT_FOLD_COUNT = 10
PhotoId: TypeAlias = tuple[str, int]  # A photo is identified by its person and its number.


@dataclass(frozen=True)
class PhotoPair:
    """Two photos to compare, and their cross-validation fold."""

    first: PhotoId
    second: PhotoId
    fold: int

    @property
    def is_genuine(self) -> bool:
        """Whether both photos are of the same person."""
        return self.first[0] == self.second[0]


def read_pairs(path: Path) -> list[PhotoPair]:
    """Parse the pairs file at `path`.

    The optional header is `folds size` or `size`, where each fold has `size` genuine and `size` impostor pairs.
    """
    lines = [
        (line_number, fields)
        for line_number, line in enumerate(read_text(path).splitlines(), 1)
        if (fields := _split_fields(line))
    ]
    header = lines.pop(0)[1] if lines and len(lines[0][1]) <= 2 and all(map(_is_number, lines[0][1])) else []
    id_pairs = [_parse_photo_ids(fields, f"{path}, line {line_number}") for line_number, fields in lines]
    fold_count = int(header[0]) if len(header) == 2 else 1
    if header and len(id_pairs) != (expected_count := fold_count * 2 * int(header[-1])):
        raise EdgefaceError(f"{path}: its first line promises {expected_count:,} pairs, but {len(id_pairs):,} follow")
    pairs, pair_counts = [], Counter[bool]()
    for index, (first, second) in enumerate(id_pairs):
        is_genuine = first[0] == second[0]
        pairs.append(
            PhotoPair(
                first,
                second,
                index * fold_count // len(id_pairs) if fold_count > 1 else pair_counts[is_genuine] % DEFAULT_FOLD_COUNT,
            )
        )
        pair_counts[is_genuine] += 1
    if min(pair_counts[True], pair_counts[False]) < 2:
        raise EdgefaceError(f"{path}: at least two pairs of one person and two of different people are needed")
    return pairs


def _split_fields(line: str) -> list[str]:
    """Split `line` on tabs, commas or whitespace. A name can contain spaces only with tab or comma separators."""
    separator = "\t" if "\t" in line.strip() else "," if "," in line else None
    return [field.strip() for field in line.split(separator) if field.strip()]


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _parse_photo_ids(fields: list[str], error_location: str) -> tuple[PhotoId, PhotoId]:
    fields = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    if len(fields) != 4 or not all(map(_is_number, fields[1::2])):
        raise EdgefaceError(f"{error_location}: a pair is `name number number` or `name number name number`")
    return (normalize_name(fields[0]), int(fields[1])), (normalize_name(fields[2]), int(fields[3]))
