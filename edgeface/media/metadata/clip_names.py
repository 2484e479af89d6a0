"""Parsing of a clip's file name for its recording time, its camera and its previous segment."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from edgeface.common.errors import UsageError

SECONDS_PER_MINUTE, SECONDS_PER_DAY = 60, 86400
_DATETIME_REGEX = (
    r"(?<!\d)(?P<Y>(?:19|20)\d\d)[-_.]?(?P<m>[01]\d)[-_.]?(?P<d>[0-3]\d)"
    r"(?:[-_ T]?(?P<H>[0-2]\d)[-_.:]?(?P<M>[0-5]\d)(?:[-_.:]?(?P<S>[0-5]\d))?)?(?!\d)"
)
_BUILT_IN_PATTERNS = (
    re.compile(rf"Axon[_ ].*Video[_ ]{_DATETIME_REGEX}[_ ](?P<camera>[A-Z0-9]+).*", re.IGNORECASE),
    # The camera is a model and a unit number, as in VM780_0451, or a unit alone. VID and IMG identify no camera.
    re.compile(rf"(?P<camera>[A-Za-z]+[-_]?\d\w*?)[-_ ]{_DATETIME_REGEX}.*"),
    re.compile(rf".*?{_DATETIME_REGEX}.*"),
)
_PLACEHOLDER_REGEXES = {"%Y": r"(?P<Y>\d{4})", "{camera}": r"(?P<camera>.+?)", "*": ".*?"}
_PLACEHOLDER_REGEXES |= {f"%{letter}": rf"(?P<{letter}>\d\d)" for letter in "ymdHMS"}
_GOPRO_CHAPTER_PATTERN = re.compile(r"(G[HXSP])(\d\d)(\d{4})", re.IGNORECASE)
_SEGMENT_PATTERN = re.compile(r"(.*[-_ ](?:(?=0\d$|\d{3}$)|(?:part|seg|segment)[-_ ]?))(\d{1,3})", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedClipName:
    """The metadata in a clip's file name. `time` is the camera's local time, with no time zone."""

    time: datetime | None = None
    precision_seconds: int = 1  # The recording started less than this long after `time`.
    camera: str | None = None


def compile_name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a `--name-pattern` such as {camera}_%d-%m-%Y_%H%M* to a regular expression for a whole file stem."""
    tokens = re.split(r"(%.|\{camera\}|\*+)", pattern)
    placeholders = [token for token in tokens[1::2] if "*" not in token]
    if invalid_placeholders := [
        token for token in placeholders if token not in _PLACEHOLDER_REGEXES or placeholders.count(token) > 1
    ]:
        raise UsageError(
            f"--name-pattern takes each of {' '.join(_PLACEHOLDER_REGEXES)}, once; "
            f"not {invalid_placeholders[0]} in {pattern!r}"
        )
    has_date = {"%m", "%d"} <= set(placeholders) and bool({"%Y", "%y"} & set(placeholders))
    if not has_date and placeholders != ["{camera}"]:
        raise UsageError(f"--name-pattern needs %Y (or %y), %m and %d, or else {{camera}} alone; not {pattern!r}")
    return re.compile(
        "".join(
            _PLACEHOLDER_REGEXES.get(token, ".*?") if index % 2 else re.escape(token)
            for index, token in enumerate(tokens)
        ),
        re.IGNORECASE,
    )


def parse_clip_name(path: Path, patterns: Sequence[re.Pattern[str]] = ()) -> ParsedClipName:
    """Parse the stem of `path` with the first pattern that matches, trying `patterns` before the built-in ones."""
    for pattern in (*patterns, *_BUILT_IN_PATTERNS):
        if not (match := pattern.fullmatch(path.stem)):
            continue
        camera = match.groupdict().get("camera")
        if not (fields := {key: int(text) for key, text in match.groupdict().items() if text and key != "camera"}):
            return ParsedClipName(camera=camera)
        with suppress(ValueError):  # The digits may not form a valid date.
            date = fields.get("Y", 2000 + fields.get("y", 0)), fields["m"], fields["d"]
            time = datetime(*date, fields.get("H", 0), fields.get("M", 0), fields.get("S", 0))
            return ParsedClipName(
                time, SECONDS_PER_DAY if "M" not in fields else 1 if "S" in fields else SECONDS_PER_MINUTE, camera
            )
    return ParsedClipName()


def is_later_gopro_chapter(path: Path) -> bool:
    """Return whether `path` is a GoPro chapter other than the first of its recording."""
    return bool(_GOPRO_CHAPTER_PATTERN.fullmatch(path.stem) and get_previous_segment_path(path))


def get_previous_segment_path(path: Path) -> Path | None:
    """Return the path that the previous segment would have, or None if `path` is not numbered as a later segment."""
    if match := _GOPRO_CHAPTER_PATTERN.fullmatch(path.stem):
        prefix, chapter, recording_number = match[1], int(match[2]), match[3]
        if chapter > 1:
            return path.with_stem(f"{prefix}{chapter - 1:02}{recording_number}")
        return path.with_stem(f"GOPR{recording_number}") if prefix == "GP" else None
    if (match := _SEGMENT_PATTERN.fullmatch(path.stem)) and int(match[2]):
        padded_path, unpadded_path = (
            path.with_stem(f"{match[1]}{int(match[2]) - 1:0{width}}") for width in (len(match[2]), 1)
        )
        return padded_path if padded_path.exists() else unpadded_path
    return None
