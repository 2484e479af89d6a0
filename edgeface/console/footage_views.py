"""Views for an entry's excerpt and full frame, recording corrections, the display time zone, and reports."""

import io
import re
import zipfile
from datetime import datetime

from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgeface.common.datetimes import parse_zone, validate_start_time
from edgeface.common.errors import UsageError
from edgeface.console import labels
from edgeface.console.context import RequestContext
from edgeface.console.export_views import make_attachment_headers
from edgeface.console.queue_views import build_entry_url, load_requested_entry
from edgeface.gallery.people import find_people_by_case, find_person_by_id
from edgeface.reports.case_report import Report
from edgeface.reports.excerpt_provider import NoExcerptError
from edgeface.review import recordings


def serve_excerpt(context: RequestContext) -> Response:
    """Return the entry's excerpt, or the requested byte range of it. Safari needs range requests to play video."""
    video = _get_requested_excerpt(context)[0]
    range_match = re.fullmatch(r"bytes=(\d{1,12})-(\d{0,12})", context.request.headers.get("range", ""))
    if not range_match or not (
        body := video[(range_start := int(range_match[1])) : int(range_match[2] or len(video)) + 1]
    ):
        return Response(video, 200, {"Accept-Ranges": "bytes"}, "video/mp4")
    return Response(
        body, 206, {"Content-Range": f"bytes {range_start}-{range_start + len(body) - 1}/{len(video)}"}, "video/mp4"
    )


def serve_frame(context: RequestContext) -> Response:
    """Return the full frame of the entry's best shot as a JPEG, blurred except for the candidate."""
    return Response(_get_requested_excerpt(context)[1], media_type="image/jpeg")


def correct_recording(context: RequestContext) -> Response:
    """Correct the start time or the camera of the entry's clip."""
    entry, start_text = load_requested_entry(context), context.get_field("start")
    try:
        start_time = (
            validate_start_time(datetime.fromisoformat(start_text), parse_zone(context.get_field("zone")))
            if start_text
            else None
        )
    except ValueError:
        raise UsageError(labels.FIELD_ERRORS["start"]) from None
    recordings.correct_recording(context.gallery, entry.clip_sha256 or "", start_time, context.get_field("camera"))
    return context.redirect(build_entry_url(context, entry.id), "Corrected, for every sighting in this clip.")


def set_time_zone(context: RequestContext) -> Response:
    """Set the time zone in which this session displays recording times."""
    context.session.time_zone = parse_zone(context.get_field("zone"))
    return context.redirect(f"/?{context.request.url.query}")


def export_report(context: RequestContext) -> Response:
    """Return the report of a person, or of their whole case, as a ZIP download."""
    if not (person := find_person_by_id(context.gallery, context.get_field("id"))):
        raise HTTPException(404, "this person is not enrolled, or has been removed")
    case = person.case if context.get_field("whole_case") else None
    report = Report(
        context.gallery, find_people_by_case(context.gallery, case) if case else [person], case, context.time_zone
    )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in report.iter_files(context.console.excerpt_provider):
            archive.writestr(name, content)
    report.log_export(content)  # The last file is the HTML page.
    return Response(buffer.getvalue(), 200, make_attachment_headers("report.zip"), "application/zip")


def _get_requested_excerpt(context: RequestContext) -> tuple[bytes, bytes]:
    """Return the (MP4, JPEG) excerpt of the entry in the URL. Raise HTTP 404 if it has none."""
    try:
        return context.console.excerpt_provider.get_excerpt(context.gallery, load_requested_entry(context))
    except NoExcerptError as error:
        raise HTTPException(404, f"there is no excerpt: {error}") from error
