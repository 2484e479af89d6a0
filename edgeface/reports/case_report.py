"""Reports of a person's or a case's sightings: a printable page with excerpts, which shows and names nobody else."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone, tzinfo
from functools import partial
from pathlib import Path

from edgeface import __version__
from edgeface.common import display_text
from edgeface.common.datetimes import format_in_zone, format_utc
from edgeface.common.errors import UsageError
from edgeface.common.parallel import ProgressCallback
from edgeface.common.staging import commit_staged_file, create_staging_path
from edgeface.common.templating import create_template_environment
from edgeface.gallery.people import Person
from edgeface.gallery.stored_photos import iter_stored_photos, render_face_crop
from edgeface.media.metadata.recording import Recording
from edgeface.reports.excerpt_provider import ExcerptProvider, NoExcerptError
from edgeface.review import entries, images, recordings
from edgeface.review.entries import Entry
from edgeface.storage import audit
from edgeface.storage.database import Gallery

PAGE_FILENAME, EXCERPTS_DIRNAME = "report.html", "excerpts"
MAX_EXCERPTS_PER_REPORT = 200  # Each excerpt takes seconds to render.
_MAX_PHOTOS_PER_PERSON, _MAX_CROPS_PER_SIGHTING = 3, 5
_JINJA_ENVIRONMENT = create_template_environment("edgeface.reports")
_JINJA_ENVIRONMENT.filters |= {
    "clock": display_text.format_clip_time,
    "inline": lambda jpeg: f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}",
}


@dataclass(frozen=True)
class _ReportSighting:
    """One entry in a report, with its recording and face crops."""

    entry: Entry
    recording: Recording | None
    crops: tuple[bytes, ...]  # This is empty if the sighting shows someone else, or its images were erased.

    @property
    def clip_filename(self) -> str | None:
        """The clip's file name, without its directories, whose names may identify other people."""
        return Path(self.entry.event.source).name if self.entry.clip_sha256 else None


@dataclass
class _SightingGroup:
    """The sightings of one entry group in chronological order, with the excerpt of the best one."""

    sightings: list[_ReportSighting]
    video_path: str | None = None  # The path is relative to the report's directory.
    frame_jpeg: bytes | None = None
    excerpt_error: str | None = None

    @property
    def best_sighting(self) -> _ReportSighting:
        """The sighting that ranks highest by having crops, then by being confirmed, then by quality."""
        return max(
            self.sightings,
            key=lambda sighting: (
                bool(sighting.crops),
                sighting.entry.state == "confirmed",
                sighting.entry.event.quality,
            ),
        )


@dataclass
class Report:
    """A snapshot of the sightings of `people`, from which `iter_files` renders the excerpts and the HTML page."""

    gallery: Gallery
    people: Sequence[Person]
    case: str | None
    time_zone: tzinfo
    single_entry: Entry | None = None  # If this is set, the report omits the people's other entries.
    problems: list[str] = field(default_factory=list)  # Each clip excerpt that cannot be rendered adds a message.

    def __post_init__(self) -> None:
        gallery, report_entries = self.gallery, [self.single_entry] if self.single_entry else self._load_entries()
        sightings_by_group: dict[tuple[int, str | None], list[_ReportSighting]] = {}
        for entry in sorted(
            report_entries,
            key=lambda entry: (not entry.event.utc, entry.event.utc, entry.event.source, entry.event.time),
        ):
            event = entry.event
            face_crops = () if entry.shows_other_person else images.load_crops(gallery, event.stream, event.seq or 0)
            group_sightings = sightings_by_group.setdefault((entry.entry_group_id, entry.person_id), [])
            group_sightings.append(
                _ReportSighting(
                    entry, recordings.find_recording(gallery, entry.clip_sha256), face_crops[:_MAX_CROPS_PER_SIGHTING]
                )
            )
        self.sighting_count = len(report_entries)
        self._groups = [_SightingGroup(group_sightings) for group_sightings in sightings_by_group.values()]

    @property
    def subject_digest(self) -> str:
        """A digest of the report's case or people, which identifies an earlier report on the same subject."""
        return audit.hash_name(
            self.gallery, f"case {self.case}" if self.case else " ".join(person.id for person in self.people)
        )

    def iter_files(
        self, excerpt_provider: ExcerptProvider, progress: ProgressCallback | None = None
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and content of each file in the report. The HTML page is yielded last."""
        groups_with_crops = [group for group in self._groups if group.best_sighting.crops]
        for index, group in enumerate(groups_with_crops):
            entry = group.best_sighting.entry
            try:
                if index >= MAX_EXCERPTS_PER_REPORT:
                    raise NoExcerptError(f"a report has {MAX_EXCERPTS_PER_REPORT} at most")
                video, group.frame_jpeg = excerpt_provider.get_excerpt(self.gallery, entry)
                group.video_path = f"{EXCERPTS_DIRNAME}/entry-{entry.id}.mp4"
                yield group.video_path, video
            except NoExcerptError as error:
                group.excerpt_error = str(error)
                self.problems += [f"entry {entry.id} has no excerpt: {error}"] * bool(entry.clip_sha256)
            if progress:
                progress((index + 1) / len(groups_with_crops))
        yield PAGE_FILENAME, self._render_page().encode(errors="replace")

    def log_export(self, page_html: bytes, **details: object) -> None:
        """Add an audit record with the SHA-256 of `page_html` for each person. In the console, a failure raises."""
        write_audit_record = audit.append_record if self.gallery.operator else audit.try_append_record
        for person in self.people:
            write_audit_record(
                self.gallery,
                "export",
                person=person.name,
                kind="report",
                sha256=hashlib.sha256(page_html).hexdigest(),
                **details,
            )

    def _load_entries(self) -> list[Entry]:
        """Load the people's entries, except those that were withdrawn."""
        entry_ids = [
            entry_id for person in self.people for entry_id in entries.list_person_entry_ids(self.gallery, person.id)
        ]
        return entries.load_entries(self.gallery, entry_ids, for_export=True)

    def _render_page(self) -> str:
        def load_enrolled_faces(person: Person) -> list[bytes]:
            accepted_photos = sorted(
                (photo for photo in person.photos if not photo.held), key=lambda photo: -(photo.quality or 0)
            )
            return [
                render_face_crop(portrait)
                for portrait in iter_stored_photos(
                    self.gallery, [photo.sha256 for photo in accepted_photos[:_MAX_PHOTOS_PER_PERSON]]
                )
            ]

        return _JINJA_ENVIRONMENT.get_template(PAGE_FILENAME).render(
            report=self,
            groups=self._groups,
            photos=load_enrolled_faces,
            local=partial(format_in_zone, zone=self.time_zone),
            made=format_utc(datetime.now(timezone.utc)),
            version=__version__,
            wording=display_text,
        )


def save_report(
    report: Report, output_directory: Path, excerpt_provider: ExcerptProvider, progress: ProgressCallback | None
) -> Path:
    """Write `report` to `output_directory`, and return the page's path.

    An existing report is replaced only if it is about the same person or case.
    """
    page_path, excerpts_directory = output_directory / PAGE_FILENAME, output_directory / EXCERPTS_DIRNAME
    has_same_subject = page_path.is_file() and f'content="{report.subject_digest}"'.encode() in page_path.read_bytes()
    if not has_same_subject and (page_path.exists() or excerpts_directory.exists()):
        raise UsageError(
            f"{output_directory} already has a {PAGE_FILENAME} or {EXCERPTS_DIRNAME} for a different subject;"
            " choose another directory"
        )
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with create_staging_path(page_path, "report") as staging_directory:
        (staging_directory / EXCERPTS_DIRNAME).mkdir(mode=0o700, parents=True)
        for name, content in report.iter_files(excerpt_provider, progress):
            (staging_directory / name).touch(mode=0o600)
            (staging_directory / name).write_bytes(content)
        report.log_export(content, to=str(output_directory.absolute()))  # The last file is the HTML page.
        # The earlier report's excerpts are deleted, because their entries may have been rejected since.
        for old_excerpt in excerpts_directory.glob("entry-*.mp4"):
            old_excerpt.unlink()
        excerpts_directory.mkdir(mode=0o700, exist_ok=True)
        for staged_file in (*(staging_directory / EXCERPTS_DIRNAME).iterdir(), staging_directory / PAGE_FILENAME):
            commit_staged_file(staged_file, output_directory / staged_file.relative_to(staging_directory))
    return page_path
