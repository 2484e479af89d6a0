"""The API for sighting reports, and for the start times and cameras of searched clips."""

from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from edgeface.api.common import PathLike
from edgeface.common.datetimes import parse_zone, validate_start_time
from edgeface.common.errors import UsageError
from edgeface.common.parallel import ProgressCallback
from edgeface.gallery.people import find_people_by_case, find_person
from edgeface.media.metadata.recording import Recording
from edgeface.reports.case_report import Report, save_report
from edgeface.reports.excerpt_provider import ExcerptProvider
from edgeface.review import recordings
from edgeface.storage.database import open_gallery
from edgeface.storage.validation import normalize_case_name


@dataclass(frozen=True)
class SavedReport:
    """The result of `report`: the path of the HTML page, the number of sightings, and any problems."""

    page: Path
    sightings: int
    problems: list[str]  # There is one message for each failed excerpt, as when its clip has moved.


def report(
    out: PathLike,
    gallery: PathLike,
    *,
    person: str | None = None,
    case: str | None = None,
    time_zone: str | None = None,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> SavedReport:
    """Write the sightings of `person` or `case` to the directory `out`, as report.html and its video excerpts."""
    if bool(person) == bool(case):
        raise UsageError("give either --person or --case")
    zone = parse_zone(time_zone) if time_zone else timezone.utc
    with open_gallery(gallery) as store:
        people = [find_person(store, person)] if person else find_people_by_case(store, case or "")
        sighting_report = Report(store, people, case and normalize_case_name(case), zone)
        page_path = save_report(sighting_report, Path(out), ExcerptProvider(pack, models), progress)
    return SavedReport(page_path, sighting_report.sighting_count, sighting_report.problems)


def list_clips(gallery: PathLike) -> dict[str, Recording]:
    """Return every searched clip's metadata, keyed by SHA-256, in chronological order."""
    with open_gallery(gallery) as store:
        return recordings.list_recordings(store)


def correct_clip(
    clip: PathLike, gallery: PathLike, *, start_time: datetime | None = None, camera: str | None = None
) -> Recording:
    """Correct the `start_time` or `camera` of a searched clip and of its sightings, and write an audit record.

    `clip` is the clip's path, its file name or a prefix of its SHA-256. `start_time` is the time of its first frame.
    """
    if not start_time and not camera:
        raise UsageError("give --start-time or --camera")
    with open_gallery(gallery) as store:
        validated_start_time = start_time and validate_start_time(start_time)
        return recordings.correct_recording(
            store, recordings.resolve_clip_sha256(store, str(clip)), validated_start_time, camera
        )
