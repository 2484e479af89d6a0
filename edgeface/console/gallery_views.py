"""Views for the list of people and their photos."""

from dataclasses import dataclass

from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgeface.console.context import PAGE_SIZE, RequestContext
from edgeface.console.enrollment_views import MAX_PHOTOS_PER_UPLOAD, MAX_UPLOAD_BYTES
from edgeface.gallery.people import PeopleScope, list_people, search_people
from edgeface.gallery.stored_photos import StoredPhoto, iter_stored_photos, render_face_crop
from edgeface.storage.validation import escape_invalid_bytes


@dataclass(frozen=True)
class _PeopleFilter:
    """The query parameters of the gallery page. `q` is the search text."""

    q: str = ""
    among: PeopleScope = "all"


_PEOPLE_FILTER_ADAPTER = TypeAdapter(_PeopleFilter)


def render_gallery_page(context: RequestContext) -> Response:
    """List the enrolled people who match the request's filters."""
    people_filter = context.parse_fields(_PEOPLE_FILTER_ADAPTER)
    with context.gallery.transaction():
        names = list(
            search_people(context.gallery, escape_invalid_bytes(people_filter.q), people_filter.among).values()
        )
        people = [
            person
            for name in names[context.row_offset : context.row_offset + PAGE_SIZE]
            for person in list_people(context.gallery, name)
        ]
    return context.render_page(
        "gallery.html",
        "/gallery" if context.error else None,
        selection=people_filter,
        people=people,
        pager=context.make_pagination(len(names)),
        most=(MAX_PHOTOS_PER_UPLOAD, MAX_UPLOAD_BYTES),
    )


def serve_photo(context: RequestContext) -> Response:
    """Return the stored region of an enrolled photo as a JPEG."""
    return Response(_load_requested_portrait(context).region_jpeg, media_type="image/jpeg")


def serve_face(context: RequestContext) -> Response:
    """Return the face crop of an enrolled photo as a JPEG."""
    return Response(render_face_crop(_load_requested_portrait(context)), media_type="image/jpeg")


def _load_requested_portrait(context: RequestContext) -> StoredPhoto:
    """Load the photo whose SHA-256 is in the URL. Raise HTTP 404 if it does not exist."""
    if not (portrait := next(iter_stored_photos(context.gallery, [context.request.path_params["sha256"]]), None)):
        raise HTTPException(404, "there is no such photo")
    return portrait
