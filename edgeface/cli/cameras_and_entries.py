"""The commands that manage cameras and list review queue entries."""

import json
import sys
from dataclasses import asdict, astuple
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

import edgeface
from edgeface.cli.gallery import JsonOption, print_message, print_table
from edgeface.cli.options import GalleryOption, TimeZoneOption, UpsideDownOption, resolve_time_zone
from edgeface.common.datetimes import format_in_zone
from edgeface.common.display_text import append_video_stream, format_clip_time

app = typer.Typer()
cameras_app = typer.Typer(no_args_is_help=True, help="Add, remove and list cameras, without stopping `run`.")
app.add_typer(cameras_app, name="cameras")

CameraNameArgument = Annotated[str, typer.Argument(help="The camera's name.")]
OptionalGalleryOption = Annotated[Path | None, typer.Option("--gallery", help="The gallery file.")]
ConfigOption = Annotated[Path | None, typer.Option(help="The settings file of `run`, which may name the gallery.")]
_DATE_FORMATS = ["%Y-%m-%d"]


@cameras_app.command()
def add(
    name: CameraNameArgument,
    source: Annotated[str, typer.Argument(help="Its address; - reads it from standard input, to hide a password.")],
    gallery: OptionalGalleryOption = None,
    config: ConfigOption = None,
    upside_down: UpsideDownOption = False,
    always_on: Annotated[bool, typer.Option("--always-on", help="Treat missing video as a fault.")] = False,
    timeout: Annotated[float | None, typer.Option(help="Seconds without video before it is reconnected.")] = None,
    transport: Annotated[Literal["tcp", "udp"] | None, typer.Option(help="The RTSP transport.")] = None,
    ca_file: Annotated[Path | None, typer.Option(help="The certificate to trust, for rtsps and https.")] = None,
) -> None:
    """Add a camera."""
    edgeface.add_camera(
        name,
        sys.stdin.readline().strip() if source == "-" else source,
        gallery,
        config=config,
        upside_down=upside_down,
        always_on=always_on,
        timeout=timeout,
        transport=transport,
        ca_file=ca_file and ca_file.absolute(),
    )
    print_message(f"Added {name}. A `run` on this gallery starts using it, unless it was given sources as arguments.")


@cameras_app.command()
def remove(name: CameraNameArgument, gallery: OptionalGalleryOption = None, config: ConfigOption = None) -> None:
    """Remove a camera that was added."""
    edgeface.remove_camera(name, gallery, config=config)
    print_message(f"Removed {name}.")


@cameras_app.command("list")
def list_cameras(
    gallery: OptionalGalleryOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """List the cameras, without their passwords."""
    listed_cameras = edgeface.list_cameras(gallery, config=config)
    if as_json:
        print(json.dumps([asdict(camera) for camera in listed_cameras]))
    else:
        print_table(("Name", "Address", "Listed in"), map(astuple, listed_cameras))


@app.command()
def entries(
    gallery: GalleryOption,
    state: Annotated[str | None, typer.Option(help="Such as new, confirmed, rejected or unresolved.")] = None,
    person: Annotated[str | None, typer.Option(metavar="NAME", help="Only this person's.")] = None,
    case: Annotated[str | None, typer.Option(metavar="TEXT", help="Only this case's.")] = None,
    since: Annotated[datetime | None, typer.Option(formats=_DATE_FORMATS, help="Recorded from this day on.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DATE_FORMATS, help="Up to the end of this day.")] = None,
    time_zone: TimeZoneOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the review queue's entries and their review states."""
    since_date, until_date = (day.date() if day else None for day in (since, until))
    entry_states = edgeface.list_entries(
        gallery, state=state, person=person, case=case, since=since_date, until=until_date, time_zone=time_zone
    )
    if as_json:
        print(json.dumps([asdict(entry) for entry in entry_states]))
        return
    zone = resolve_time_zone(time_zone)
    rows = (
        (
            entry.entry,
            entry.state,
            entry.person,
            entry.case,
            entry.utc and format_in_zone(entry.utc, zone),
            entry.camera,
            _format_clip_position(entry),
        )
        for entry in entry_states
    )
    print_table(("Entry", "State", "Person", "Case", "Recorded", "Camera", "Clip"), rows)


def _format_clip_position(entry: "edgeface.EntryState") -> str:
    """Return the entry's clip and its time offset, or an empty string for a live camera."""
    source = append_video_stream(entry.source, entry.video_stream)
    return "" if source == entry.camera else f"{source} at {format_clip_time(entry.time)}"
