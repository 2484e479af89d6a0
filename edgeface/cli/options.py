"""The option types that several commands share."""

from datetime import datetime, timezone, tzinfo
from pathlib import Path
from typing import Annotated

import typer

from edgeface.common.datetimes import parse_zone, validate_start_time
from edgeface.common.options import Device

GalleryOption = Annotated[Path, typer.Option(help="The gallery file.")]
FpirOption = Annotated[
    float, typer.Option(help="Fraction of strangers who may be named: at most 0.05, or 1 to measure with no threshold.")
]
JsonlOption = Annotated[
    str | None, typer.Option(metavar="OUT", help="Write events as JSON Lines; - is standard output.")
]
PublishOption = Annotated[str | None, typer.Option(metavar="ENDPOINT", help="ipc://PATH or tcp://HOST:PORT.")]
PackOption = Annotated[str | None, typer.Option(help="A built-in pack or a manifest; by default the gallery's own.")]
ModelsOption = Annotated[Path | None, typer.Option(envvar="EDGEFACE_MODELS", help="A directory of model files.")]
DeviceOption = Annotated[Device, typer.Option("--device", help="Where models run.")]
KeysOption = Annotated[Path | None, typer.Option(help="A directory from `edgeface keys new`; needed beyond loopback.")]
UpsideDownOption = Annotated[bool, typer.Option("--upside-down", help="The camera was worn upside down.")]
TimeZoneOption = Annotated[
    str | None,
    typer.Option(metavar="ZONE", help="Such as America/Chicago: the cameras' own zone, and the one to show times in."),
]
NamePatternOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="How cameras name clips, such as {camera}_%d%m%Y_%H%M%S*; may be repeated."),
]
LocalTagsOption = Annotated[
    bool, typer.Option("--local-tags", help="The cameras tag clips with local time, as if UTC.")
]
_TIME_FORMATS = [
    f"%Y-%m-%d{separator}%H:%M:%S{fraction}{zone}"
    for separator in "T "
    for fraction in ("", ".%f")
    for zone in ("", "%z")
]
StartTimeOption = Annotated[
    datetime | None,
    typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="Time of the clip's first frame: 2027-01-02T14:30:00Z."),
]


def resolve_time_zone(time_zone: str | None) -> tzinfo:
    """Return the time zone that --time-zone names, or UTC by default."""
    return parse_zone(time_zone) if time_zone else timezone.utc


def localize_start_time(start_time: datetime | None, time_zone: str | None) -> datetime | None:
    """Return `start_time` as an aware datetime. A naive value is interpreted in `time_zone`."""
    return start_time and validate_start_time(start_time, resolve_time_zone(time_zone))
