"""The parser for truth.csv, which lists who appears in which clip, and when."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from edgeface.common.csv_reader import LabelNormalizer, list_path_variants, read_rows
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.storage.validation import make_comparison_key, normalize_name

_COLUMNS = ("clip", "person", "start", "end", "condition")
_TIME_PATTERN = re.compile(
    r"(?:(?:(\d+):)?(\d+):(?=[0-5]?\d(?!\d)))?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)? ?(?:s|secs?|seconds)?", re.I
)
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
_ENCODINGS = (
    "utf-8",
    *(f"cp{code_page}" for code_page in (*range(1250, 1259), 437, 850, 932, 936, 949, 950)),
    "mac_roman",
)


@dataclass(frozen=True)
class Appearance:
    """A row of the truth file: the interval, in seconds, during which a person is in a clip."""

    clip: Path  # The path is resolved.
    person: str
    enrolled: bool
    start: float = 0
    end: float = math.inf
    condition: str = ""


def read_truth(path: Path, enrolled_people: Collection[str]) -> list[Appearance]:
    """Parse the truth file at `path`. An invalid row or a likely typo raises EdgefaceError with its line number."""
    rows = read_rows(path, _COLUMNS[:2])
    enrolled_names = set(enrolled_people)
    name_variants = _build_name_variants(enrolled_people)
    _validate_columns(path, rows[0][1] if rows else {})
    time_texts = [row.get(column, "") for _, row in rows for column in ("start", "end")]
    uses_decimal_comma = any("," in text and not _THOUSANDS_SEPARATOR_PATTERN.match(text) for text in time_texts)
    resolve_clip = cache(lambda name: _resolve_clip(path.parent, name))
    appearances, condition_spellings = [], LabelNormalizer()
    for line_number, row in rows:
        clip_name, person, start_text, end_text, condition = (row.get(column, "") for column in _COLUMNS)
        person = normalize_name(person)
        try:
            if not clip_name or not person:
                raise ValueError("clip and person are both needed")
            clip_path = resolve_clip(clip_name)
            if person not in enrolled_names and (
                similar_name := name_variants.get(make_comparison_key(person)) or name_variants.get(person)
            ):
                raise ValueError(
                    f"{person!r} is not enrolled but {similar_name!r} is; {_suggest_fix(person, similar_name)}"
                )
            start_seconds = _parse_seconds(start_text, uses_decimal_comma) if start_text else 0
            end_seconds = _parse_seconds(end_text, uses_decimal_comma) if end_text else math.inf
            if not 0 <= start_seconds <= end_seconds:
                raise ValueError(f"start {start_text} and end {end_text} are not a stretch of time")
        except (ValueError, OSError) as error:
            raise EdgefaceError(f"{path}, line {line_number}: {describe_error(error)}") from error
        appearances.append(
            Appearance(
                clip_path, person, person in enrolled_names, start_seconds, end_seconds, condition_spellings(condition)
            )
        )
    return appearances


def _validate_columns(path: Path, columns: Collection[str]) -> None:
    """Reject a misnamed optional column. Ignoring `start time`, for example, would make each row span its clip."""
    for column in columns:
        for expected_column in set(_COLUMNS[2:]) - set(columns):
            if re.match(rf"{expected_column}(s|time|sec\w*)?(\W|_|$)", column):
                raise EdgefaceError(
                    f"{path}: there is a column {column!r} but no {expected_column!r}; give it that name"
                )


def _resolve_clip(directory: Path, name: str) -> Path:
    """Return the resolved path of the clip `name`, which may be stored in another Unicode normalisation form."""
    for spelling in (spellings := list_path_variants(name)):
        if (directory / spelling).is_file():
            return (directory / spelling).resolve()
    raise ValueError(f"there is no clip {directory / spellings[0]}; paths are relative to the truth file")


def _build_name_variants(enrolled_people: Collection[str]) -> dict[str, str]:
    """Map each enrolled name's normalised form, and its forms when decoded with a wrong code page, to that name."""
    variants = {make_comparison_key(name): name for name in enrolled_people}
    for name in (name for name in enrolled_people if not name.isascii()):
        for name_bytes in {name.encode(write_encoding, "replace") for write_encoding in _ENCODINGS}:
            variants |= {
                normalize_name(name_bytes.decode(read_encoding, "replace")): name
                for read_encoding in ("cp1252", "cp1251")
            }
    return variants


def _suggest_fix(person: str, similar_name: str) -> str:
    return (
        "use that spelling, or a distinct name"
        if make_comparison_key(person) == make_comparison_key(similar_name)
        else "save the file as UTF-8"
    )


def _parse_seconds(text: str, uses_decimal_comma: bool) -> float:
    """Parse seconds or h:mm:ss. An ambiguous value such as 1,500 raises ValueError unless `uses_decimal_comma`."""
    if _THOUSANDS_SEPARATOR_PATTERN.match(text) and not uses_decimal_comma:
        raise ValueError(f"{text!r} could be {text.replace(',', '.')} or {text.replace(',', '')}; write one of those")
    if not (match := _TIME_PATTERN.fullmatch(text.removeprefix("+"))):
        if text.lower() in ("nan", "inf") or re.fullmatch(r"-[\d.]+", text):
            return float(text)
        raise ValueError(f"{text!r} is not a time; write seconds (75.5) or h:mm:ss (0:01:15.5)")
    hours, minutes, seconds, exponent = match.groups("")
    return int(hours or 0) * 3600 + int(minutes or 0) * 60 + float(seconds.replace(",", ".") + exponent)
