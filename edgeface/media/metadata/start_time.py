"""A recording's start time, from the times in its file name and its tags. An ambiguous time is reported as unknown.

File names use local time. A tag is nominally the start in UTC, but may be the end, or may be in local time.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Literal, NamedTuple

from edgeface.common.datetimes import convert_local_to_utc
from edgeface.media.metadata.clip_names import SECONDS_PER_DAY, ParsedClipName

TimeSource = Literal["tag", "end_tag", "local_tag", "name", "segment", "given"]

TAG_TOLERANCE_SECONDS = 5  # A camera may name a file and tag it this far apart.
_MIN_VALID_YEAR = 2005  # Unset clocks start at 1904, 1970, 1980, 2000 or 2001.
_HOUR = timedelta(hours=1)
_FRACTIONAL_OFFSET_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
_ALL_UTC_OFFSETS = [hours * _HOUR for hours in (*sorted(range(-12, 15), key=abs), *_FRACTIONAL_OFFSET_HOURS)]


@dataclass(frozen=True)
class RecordingStart:
    """The time of a recording's first frame, if it is known, and the source of that time."""

    time: datetime | None = None
    source: TimeSource | None = None
    note: str | None = None  # The note explains why the clip's own time was rejected, or why `time` may be wrong.


@dataclass(frozen=True)
class TagTime:
    """The creation time in a file's tags, as a naive datetime."""

    time: datetime
    is_local: bool  # This is true if the camera is known to write local time.


class _TagInterpretation(NamedTuple):
    """An interpretation of the tag's time under which it agrees with the file name's."""

    error_seconds: int  # The two times still differ by this much.
    is_end_time: bool
    is_local: bool
    start_time: datetime  # The start is on the tag's clock.
    utc_offset: timedelta  # The file name's clock is this far ahead of the tag's.


def resolve_start_time(
    name: ParsedClipName, tag: TagTime | None, duration: float, zone: tzinfo | None, max_valid_time: datetime
) -> RecordingStart:
    """Return the start that `name` and `tag` agree on. A time after `max_valid_time` is rejected."""
    if name.time and (reason := _describe_invalid_time(name.time, max_valid_time)):
        return RecordingStart(note=f"its name says {name.time:%Y-%m-%d}, {reason}")
    if tag and (reason := _describe_invalid_time(tag.time, max_valid_time)):
        start = resolve_start_time(name, None, duration, zone, max_valid_time)
        note = f"its tag says {tag.time:%Y-%m-%d}, {reason}"
        return replace(start, note=f"{note}; {start.note}" if start.note else note)
    if tag and name.time:
        return _resolve_from_name_and_tag(name, tag, duration, zone)
    if tag:
        return (
            _resolve_local_time(tag.time, zone, "local_tag")
            if tag.is_local
            else RecordingStart(_assume_utc(tag.time), "tag")
        )
    if name.time and name.precision_seconds < SECONDS_PER_DAY:
        return _resolve_local_time(name.time, zone, "name")
    return RecordingStart()


def _resolve_from_name_and_tag(
    name: ParsedClipName, tag: TagTime, duration: float, zone: tzinfo | None
) -> RecordingStart:
    """Return the start under the best interpretation of `tag`, or only a note if none fits or the fit is ambiguous."""
    if not (interpretations := _list_interpretations(name, tag, duration, zone)):
        zone_text = f"in {zone}" if zone else "in any zone"
        return RecordingStart(
            note=f"its name ({name.time}) and its tag ({tag.time:%Y-%m-%d %H:%M:%S} UTC) disagree {zone_text}"
        )
    first_match = interpretations[0]
    if (
        not zone
        and first_match.utc_offset % _HOUR
        and any(
            interpretation.is_end_time and not interpretation.utc_offset % _HOUR
            for interpretation in interpretations[1:]
        )
    ):
        return RecordingStart(note="its tag may be of its start or of its end; --time-zone tells which")
    best_match = min(
        interpretation for interpretation in interpretations if interpretation.utc_offset == first_match.utc_offset
    )
    if best_match.is_local:
        return _resolve_local_time(best_match.start_time, zone, "local_tag")
    may_be_local = not zone and not best_match.utc_offset and name.precision_seconds < SECONDS_PER_DAY
    note = "its name has the same time, so it may be local time; if so, give --time-zone" if may_be_local else None
    return RecordingStart(_assume_utc(best_match.start_time), "end_tag" if best_match.is_end_time else "tag", note)


def _list_interpretations(
    name: ParsedClipName, tag: TagTime, duration: float, zone: tzinfo | None
) -> list[_TagInterpretation]:
    """Return the interpretations of `tag` that agree with `name`: UTC before local time, and start before end."""
    assert name.time
    interpretations = []
    for is_local in (True,) if tag.is_local else (False, True) if zone else (False,):
        for is_end_time in (False, True):
            start_time = tag.time - timedelta(seconds=duration * is_end_time)
            utc_offsets = (
                [_assume_utc(start_time).astimezone(zone).utcoffset() or timedelta()] if zone else _ALL_UTC_OFFSETS
            )
            for utc_offset in [timedelta()] if is_local else utc_offsets:
                delay_seconds = (start_time + utc_offset - name.time).total_seconds()
                if (
                    error_seconds := max(-delay_seconds, delay_seconds - name.precision_seconds, 0)
                ) <= TAG_TOLERANCE_SECONDS:
                    interpretations.append(
                        _TagInterpretation(round(error_seconds), is_end_time, is_local, start_time, utc_offset)
                    )
    return interpretations


def _resolve_local_time(local_time: datetime, zone: tzinfo | None, source: TimeSource) -> RecordingStart:
    """Return `local_time` in `zone` as a UTC start, or only a note if there is no `zone` or no unique conversion."""
    if not zone:
        return RecordingStart(note=f"its {'name' if source == 'name' else 'tag'} has local time; give --time-zone")
    try:
        return RecordingStart(convert_local_to_utc(local_time, zone), source)
    except ValueError as error:
        return RecordingStart(note=str(error))


def _describe_invalid_time(time: datetime, max_valid_time: datetime) -> str | None:
    """Return a clause that says why `time` is implausible, or None if it is plausible."""
    if time.year < _MIN_VALID_YEAR:
        return "as a clock does that was never set"
    return "which is in the future" if _assume_utc(time) > max_valid_time else None


def _assume_utc(time: datetime) -> datetime:
    return time.replace(tzinfo=timezone.utc)
