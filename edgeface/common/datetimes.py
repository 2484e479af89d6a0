"""Parsing, formatting and validation of time zones and timestamps."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from edgeface.common.errors import UsageError

_UTC_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([+-])(\d|0\d|1[0-4])(?::?([0-5]\d))?", re.IGNORECASE)


@cache
def list_zone_names() -> list[str]:
    """Return the tz database's zone names, without abbreviations such as EST, which people also use in summer."""
    return ["UTC", "GMT", *sorted(key for key in available_timezones() if "/" in key)]


def parse_zone(name: str) -> tzinfo:
    """Return the time zone for `name`, which is a case-insensitive tz database name or a UTC offset."""
    name = name.strip()
    if offset_match := _UTC_OFFSET_PATTERN.fullmatch(name):
        sign, hours, minutes = offset_match.groups("0")
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    if key := {key.lower(): key for key in list_zone_names()}.get(name.lower().replace(" ", "_")):
        return ZoneInfo(key)
    raise UsageError(f"there is no time zone {name!r}; write it like America/Chicago, Europe/Berlin, UTC or -05:00")


def format_utc(timestamp: datetime) -> str:
    """Format `timestamp` as the ISO 8601 UTC string that events and the gallery use. It sorts chronologically."""
    return timestamp.astimezone(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_utc(utc_text: str) -> datetime:
    """Parse a string that `format_utc` returned."""
    return datetime.fromisoformat(utc_text.replace("Z", "+00:00"))


def format_in_zone(utc_text: str, zone: tzinfo = timezone.utc) -> str:
    """Format a `format_utc` string for display in `zone`, with the zone's abbreviation."""
    return f"{parse_utc(utc_text).astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def convert_local_to_utc(local_time: datetime, zone: tzinfo) -> datetime:
    """Convert the naive `local_time` in `zone` to UTC. Raise ValueError if it is ambiguous or does not exist."""
    first_fold, second_fold = (local_time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first_fold.utcoffset() != second_fold.utcoffset():
        reason = "happened twice" if first_fold.timestamp() < second_fold.timestamp() else "never happened"
        raise ValueError(f"{local_time:%Y-%m-%d %H:%M} {reason} in {zone}, as the clocks were changed")
    return first_fold.astimezone(timezone.utc)


def validate_start_time(start_time: datetime, zone: tzinfo | None = None) -> datetime:
    """Validate a user-supplied `start_time` of a recording and return it in UTC. `zone` applies if it is naive."""
    if not 1970 < start_time.year < 3000:
        raise UsageError(f"{start_time.year} cannot be the year of a recording")
    if start_time.tzinfo:
        return start_time.astimezone(timezone.utc)
    if not zone:
        raise UsageError("start_time needs a time zone")
    try:
        return convert_local_to_utc(start_time, zone)
    except ValueError as error:
        raise UsageError(f"{error}; give the time with its offset, or in UTC") from None
