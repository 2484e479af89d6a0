"""The commands for reports, and for the start times and cameras of searched clips."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import edgeface
from edgeface.cli.gallery import print_message, print_table
from edgeface.cli.options import (
    GalleryOption,
    ModelsOption,
    PackOption,
    StartTimeOption,
    TimeZoneOption,
    localize_start_time,
    resolve_time_zone,
)
from edgeface.cli.terminal import exit_if_problems, show_progress_bar

if TYPE_CHECKING:
    from edgeface.media.metadata.recording import Recording

app = typer.Typer()
clips_app = typer.Typer(no_args_is_help=True, help="List and correct the times and cameras of searched clips.")
app.add_typer(clips_app, name="clips")


@app.command()
def report(
    gallery: GalleryOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for report.html and its excerpts.")],
    person: Annotated[str | None, typer.Option(metavar="NAME", help="One person, exactly as enrolled.")] = None,
    case: Annotated[str | None, typer.Option(metavar="TEXT", help="Everyone who has this case.")] = None,
    time_zone: TimeZoneOption = None,
    pack: PackOption = None,
    models: ModelsOption = None,
) -> None:
    """Write a person's or a case's sightings as a printable page."""
    with show_progress_bar("Making excerpts") as progress:
        saved_report = edgeface.report(
            out, gallery, person=person, case=case, time_zone=time_zone, pack=pack, models=models, progress=progress
        )
    print_message(f"{saved_report.sightings:,} sighting{'s' * (saved_report.sightings != 1)}: {saved_report.page}")
    exit_if_problems(saved_report.problems)


@clips_app.command("list")
def list_clips(gallery: GalleryOption, time_zone: TimeZoneOption = None) -> None:
    """List the clips that have been searched, with where each one's time came from."""
    recordings = edgeface.list_clips(gallery)
    rows = (
        (sha256[:12], recording.path, *_format_recording_cells(recording, time_zone))
        for sha256, recording in recordings.items()
    )
    print_table(("SHA-256", "Clip", "Camera", "Place", "Starts", "Time"), rows)


@clips_app.command("set")
def correct_clip(
    clip: Annotated[str, typer.Argument(help="Its path, its file's name or the start of its SHA-256.")],
    gallery: GalleryOption,
    start_time: StartTimeOption = None,
    time_zone: TimeZoneOption = None,
    camera: Annotated[str | None, typer.Option(help="The camera that recorded it.")] = None,
) -> None:
    """Correct a clip's start or camera, for its sightings too. The audit log records it."""
    corrected = edgeface.correct_clip(
        clip, gallery, start_time=localize_start_time(start_time, time_zone), camera=camera
    )
    print_table(
        ("Clip", "Camera", "Place", "Starts", "Time"),
        [(corrected.path, *_format_recording_cells(corrected, time_zone))],
    )


def _format_recording_cells(recording: "Recording", time_zone: str | None) -> tuple[str | None, ...]:
    """Return the table cells for the camera, location, start time and start time origin of `recording`."""
    from edgeface.common.datetimes import format_in_zone, format_utc
    from edgeface.common.display_text import describe_time_source, format_location

    utc = format_utc(recording.start.time) if recording.start.time else None
    local_start_time = utc and format_in_zone(utc, resolve_time_zone(time_zone))
    start_time_origin = describe_time_source("replay", utc, recording.start)
    return (
        recording.camera,
        recording.location and format_location(recording.location),
        local_start_time,
        start_time_origin,
    )
