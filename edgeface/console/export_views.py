"""Exports of the queue as CSV and of one entry as an evidence bundle. Each is audit-logged before it is sent."""

import csv
import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from datetime import datetime, timezone, tzinfo
from pathlib import Path

from starlette.responses import Response, StreamingResponse

from edgeface import __version__
from edgeface.common.datetimes import parse_utc
from edgeface.common.display_text import describe_time_source
from edgeface.console import labels
from edgeface.console.context import RequestContext
from edgeface.console.queue_views import QUEUE_FILTER_ADAPTER, list_accepted_photos, load_requested_entry
from edgeface.gallery.people import list_people
from edgeface.gallery.stored_photos import iter_stored_photos
from edgeface.media.metadata.recording import Recording
from edgeface.recognition.events import Event
from edgeface.reports.case_report import Report
from edgeface.review import entries, images, recordings
from edgeface.review.entries import Entry, Review
from edgeface.storage import audit
from edgeface.storage.database import Gallery

_BATCH_SIZE = 500  # Entries are read in batches so that a slow download does not block database writers.
_REVIEW_COLUMNS = ("reviewer", "time", "verdict", "person", "note")
_CSV_COLUMNS = (
    *("entry", "state", "person", "score", "stranger_rate", "other_candidates", "mode", "source", "utc", "seconds"),
    *("frame", "quality", "warnings", "stored", "track", "clip_sha256", "pack", "threshold", "pictures", "hold"),
    *(f"{ordinal}_{column}" for ordinal in ("first", "second") for column in _REVIEW_COLUMNS),
    *("person_id", "conflicts_with", "case", "camera", "local_time", "time_source", "latitude", "longitude", "group"),
    "video_stream",
)
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # The last four are the full-width forms of the first four.
_BUNDLE_README = f"""This is a candidate that edgeface offered for review. It is a lead, not an identification.

report.html    The sighting as a page to read or print.
excerpts/      A few seconds around it, with everything softened but the candidate.
evidence.json  The scores, the reviews, and what it takes to repeat the search.
looks/         The face from the footage, best first: straightened, scaled, and with more brightness and contrast
               if it was dark or flat. Each is of one frame; the search may have averaged it with its neighbours.
enrolled/      The faces now enrolled for each candidate, by rank.
SHA256SUMS     The other files' checksums. The gallery's audit log has the checksum of the whole bundle.

In evidence.json, "fpir" is the stranger odds as a fraction.
{labels.ODDS_EXPLANATION}
A verdict is left out for as long as it could sway another reviewer.
Scores and odds are null if whoever exported this had yet to give a verdict on this track.
"""


def export_csv(context: RequestContext) -> Response:
    """Stream the entries that match the request's filters as a CSV download."""
    selection = context.parse_fields(QUEUE_FILTER_ADAPTER)
    entry_ids, _ = entries.select_entry_ids(context.gallery, selection, context.operator.name, zone=context.time_zone)
    # The value of the `person` filter is a name, so the audit log records only that the filter was used.
    filters = [
        f"{name}={value}" for name, value in asdict(selection).items() if value and name not in ("person", "within")
    ]
    filters += ["person"] * bool(selection.person)
    audit.append_record(context.gallery, "export", kind="csv", rows=len(entry_ids), filters=filters)
    csv_batches = _iter_csv_batches(context.gallery.path, entry_ids, context.operator.name, context.time_zone)
    return StreamingResponse(csv_batches, 200, make_attachment_headers("queue.csv"), "text/csv; charset=utf-8")


def export_bundle(context: RequestContext) -> Response:
    """Return one entry's images, reviews and provenance as a ZIP download."""
    gallery = context.gallery
    with gallery.transaction():
        entry = load_requested_entry(context, for_export=True)
        face_crops = images.load_crops(gallery, entry.event.stream, entry.event.seq or 0)
        files = {f"looks/{crop_number}.jpg": crop for crop_number, crop in enumerate(face_crops, 1)}
        for candidate in entry.event.candidates:
            for portrait in iter_stored_photos(
                gallery, [photo.sha256 for photo in list_accepted_photos(gallery, candidate.person)]
            ):
                files[f"enrolled/{candidate.rank}/{Path(portrait.sha256).name}.jpg"] = portrait.region_jpeg
        files["evidence.json"] = json.dumps(_build_evidence(gallery, entry, context.time_zone), indent=1).encode()
        report = Report(
            gallery, list_people(gallery, entry.person) if entry.person else [], None, context.time_zone, entry
        )
    # Making the excerpt takes seconds, so it is done outside the transaction, where it blocks no writer.
    files |= report.iter_files(context.console.excerpt_provider)
    files["README.txt"] = _BUNDLE_README.encode()
    files["SHA256SUMS"] = "".join(
        f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items()
    ).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    checksum = hashlib.sha256(zip_bytes := buffer.getvalue()).hexdigest()
    audit.append_record(gallery, "export", entry.person, kind="evidence", entry=entry.id, sha256=checksum)
    return Response(zip_bytes, 200, make_attachment_headers(f"evidence-{entry.id}.zip"), "application/zip")


def escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_PREFIXES) or cell.startswith(("\t", "\r", "\n"))):
        return f"'{cell}"
    return cell


def _iter_csv_batches(
    gallery_path: Path, entry_ids: Sequence[int], operator_name: str, time_zone: tzinfo
) -> Iterator[bytes]:
    """Yield the encoded header, and then the rows of `entry_ids` in batches, as `operator_name` may see them."""
    yield "\ufeff".encode() + _encode_csv([_CSV_COLUMNS])  # Excel needs the byte-order mark to detect UTF-8.
    for offset in range(0, len(entry_ids), _BATCH_SIZE):
        # Each batch opens its own connection, because it may be read on a different thread.
        with closing(Gallery(gallery_path)) as gallery:
            batch = entries.load_entries(
                gallery, entry_ids[offset : offset + _BATCH_SIZE], operator_name, for_export=True
            )
            recording_by_sha256 = {
                sha256: recordings.find_recording(gallery, sha256) for sha256 in {entry.clip_sha256 for entry in batch}
            }
        yield _encode_csv(
            [
                *_build_row(entry),
                *_build_recording_fields(entry, recording_by_sha256[entry.clip_sha256], time_zone).values(),
            ]
            for entry in batch
        )


def _encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    # All text is quoted, because some spreadsheets split unquoted text at semicolons.
    csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(escape_formula, row) for row in rows
    )
    return buffer.getvalue().encode(errors="replace")


def _build_row(entry: Entry) -> list[object]:
    """Return the CSV cells of `entry`, up to and including the `conflicts_with` column."""
    event, candidate = entry.event, entry.candidate
    other_names = " | ".join(
        other_candidate.person for other_candidate in event.candidates if other_candidate is not candidate
    )
    scores = (candidate.score, candidate.fpir) if candidate and not entry.scores_hidden else (None, None)
    row: list[object] = [entry.id, entry.state, entry.person, *scores, other_names]
    row += [event.mode, event.source, event.utc, event.time, event.frame, event.quality, " ".join(event.reasons)]
    row += [
        entry.stored_at,
        event.id,
        entry.clip_sha256,
        event.pack,
        entry.threshold,
        entry.image_count,
        entry.legal_hold,
    ]
    for review in entry.reviews:
        row += _serialize_review(entry, review).values()
    row += [None] * (_CSV_COLUMNS.index("person_id") - len(row))
    return [*row, entry.person_id, " ".join(str(conflict.id) for conflict in entry.conflicts)]


def _build_recording_fields(entry: Entry, recording: Recording | None, time_zone: tzinfo) -> dict[str, object]:
    """Return the case, camera, time, location, group and video stream of `entry`, in the CSV's column order."""
    event, (latitude, longitude) = entry.event, (recording and recording.location) or (None, None)
    return {
        "case": entry.case,
        "camera": event.camera,
        "local_time": event.utc and parse_utc(event.utc).astimezone(time_zone).isoformat(timespec="seconds"),
        "time_source": describe_time_source(event.mode, event.utc, recording.start if recording else None),
        "latitude": latitude,
        "longitude": longitude,
        "group": entry.entry_group_id,
        "video_stream": event.video_stream,
    }


def _serialize_review(entry: Entry, review: Review) -> dict[str, str | None]:
    cells = (
        review.reviewer,
        review.reviewed_at,
        review.verdict or "hidden",
        entry.get_candidate_name(review.rank),
        review.note,
    )
    return dict(zip(_REVIEW_COLUMNS, cells, strict=True))


def _serialize_event(event: Event, scores_hidden: bool) -> dict[str, object]:
    fields = asdict(event)
    if scores_hidden:
        fields["candidates"] = [{**candidate, "score": None, "fpir": None} for candidate in fields["candidates"]]
    return fields


def _build_evidence(gallery: Gallery, entry: Entry, time_zone: tzinfo) -> dict[str, object]:
    """Return the content of a bundle's evidence.json."""
    audit_record_count, audit_head_hash = audit.get_chain_head(gallery)
    return {
        "entry": entry.id,
        "state": entry.state,
        "person": entry.person,
        "person_id": entry.person_id,
        **_build_recording_fields(entry, recordings.find_recording(gallery, entry.clip_sha256), time_zone),
        "hold": entry.legal_hold,
        "warnings": labels.get_event_warnings(entry.event),
        "reviews": [_serialize_review(entry, review) for review in entry.reviews],
        "retracted_reviews": [_serialize_review(entry, review) for review in entry.retracted_reviews],
        "other_entries": [asdict(sibling) for sibling in entry.siblings],
        "conflicts_with": [conflict.id for conflict in entry.conflicts],
        "scores_hidden": entry.scores_hidden,
        "event": _serialize_event(entry.event, entry.scores_hidden),
        "track_events": [
            _serialize_event(event, entry.scores_hidden) for event in entries.list_encounter_events(gallery, entry)
        ],
        "search": {
            "stored": entry.stored_at,
            "clip_sha256": entry.clip_sha256,
            "edgeface": entry.version,
            "pack": entry.event.pack,
            "pack_checksums": entry.checksums,
            "threshold": entry.threshold,
        },
        "export": {
            "by": gallery.operator,
            "time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "edgeface": __version__,
            "audit_records": audit_record_count,
            "audit_hash": audit_head_hash,
        },
    }


def make_attachment_headers(filename: str) -> dict[str, str]:
    """Return the HTTP headers that make a browser save the response as `filename`."""
    return {"Content-Disposition": f'attachment; filename="{filename}"'}
