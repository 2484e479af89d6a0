"""The console's URL routes. Only the login page, the style sheet and the icon are served without authentication."""

import logging
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.convertors import IntegerConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from edgeface.common.errors import EdgefaceError
from edgeface.console import (
    camera_views,
    enrollment_views,
    event_stream,
    export_views,
    footage_views,
    gallery_views,
    person_views,
    queue_views,
    retention_and_audit_views,
    search_views,
)
from edgeface.console.auth import (
    SameOriginMiddleware,
    ViewFunction,
    handle_logout,
    make_login_endpoint,
    make_protected_endpoint,
)
from edgeface.console.context import SCRIPT_NAMES, ConsoleState, RequestContext, serve_static_file

_MAX_FORM_BYTES = 64 * 1024

log = logging.getLogger(__name__)


class _IdConvertor(IntegerConvertor):
    """Parses an integer path parameter that is short enough to fit in an SQLite integer."""

    regex = "[0-9]{1,15}"


register_url_convertor("id", _IdConvertor())


def make_app(console: ConsoleState, allowed_hosts: Sequence[str]) -> Starlette:
    """Build the web application. It serves only requests whose Host header is in `allowed_hosts`."""

    def route_get(path: str, view: ViewFunction, admin_only: bool = False) -> Route:
        return Route(path, make_protected_endpoint(console, view, admin_only))

    def route_post(
        path: str,
        view: ViewFunction,
        form_view: ViewFunction | None = None,
        admin_only: bool = True,
        max_body_bytes: int | None = None,
    ) -> Route:
        return Route(
            path,
            make_protected_endpoint(console, view, admin_only, form_view),
            methods=["POST"],
            max_body_size=max_body_bytes,
        )

    def route_public_file(name: str) -> Route:
        return Route(f"/static/{name}", lambda _: serve_static_file(name))

    def route_script(name: str) -> Route:
        return route_get(f"/static/{name}", lambda _: serve_static_file(name))

    routes = [
        Route("/login", make_login_endpoint(console), methods=["GET", "POST"]),
        route_public_file("console.css"),
        route_public_file("icon.svg"),
        *map(route_script, SCRIPT_NAMES),
        route_post("/logout", handle_logout, admin_only=False),
        route_get("/stream", event_stream.stream_changes),
        route_get("/", queue_views.render_queue_page),
        route_post("/queue.csv", export_views.export_csv, admin_only=False),
        route_get("/entries/{id:id}", queue_views.render_entry_page),
        route_get("/entries/{id:id}/next", queue_views.redirect_to_next_entry),
        route_get("/entries/{id:id}/looks/{number:id}", queue_views.serve_crop),
        route_get("/entries/{id:id}/excerpt.mp4", footage_views.serve_excerpt),
        route_get("/entries/{id:id}/frame.jpg", footage_views.serve_frame),
        route_post("/entries/{id:id}/clip", footage_views.correct_recording, queue_views.render_entry_page),
        route_post(
            "/entries/{id:id}/review", queue_views.submit_verdict, queue_views.render_entry_page, admin_only=False
        ),
        route_post(
            "/entries/{id:id}/retract", queue_views.retract_verdict, queue_views.render_entry_page, admin_only=False
        ),
        route_post(
            "/entries/{id:id}/evidence.zip", export_views.export_bundle, queue_views.render_entry_page, admin_only=False
        ),
        route_post("/entries/{id:id}/hold", queue_views.add_legal_hold, queue_views.render_entry_page),
        route_post("/entries/{id:id}/release", queue_views.release_legal_hold, queue_views.render_entry_page),
        route_post("/zone", footage_views.set_time_zone, queue_views.render_queue_page, admin_only=False),
        route_post("/report.zip", footage_views.export_report, admin_only=False),
        route_get("/search", search_views.render_search_page, admin_only=True),
        route_post("/search", search_views.start_search, search_views.render_search_page),
        route_post("/search/stop", search_views.stop_search),
        route_get("/cameras", camera_views.render_cameras_page),
        route_post("/cameras/add", camera_views.add_camera, camera_views.render_cameras_page),
        route_post("/cameras/remove", camera_views.remove_camera, camera_views.render_cameras_page),
        route_get("/gallery", gallery_views.render_gallery_page),
        route_get("/gallery/person", person_views.render_person_page),
        route_get("/photos/{sha256}", gallery_views.serve_photo),
        route_get("/photos/{sha256}/face", gallery_views.serve_face),
        route_post(
            "/gallery/enrol",
            enrollment_views.enroll_uploads,
            gallery_views.render_gallery_page,
            max_body_bytes=enrollment_views.MAX_UPLOAD_BYTES,
        ),
        route_get("/gallery/choose-face", enrollment_views.render_face_choice_page, admin_only=True),
        route_get("/gallery/choose-face/crop", enrollment_views.serve_face_choice_crop, admin_only=True),
        route_post("/gallery/choose-face", enrollment_views.enroll_selected_face),
        route_post("/gallery/terms", person_views.set_terms, person_views.render_person_page),
        route_post("/gallery/accept", person_views.accept_photo, person_views.render_person_page),
        route_post("/gallery/remove-photo", person_views.remove_photo, person_views.render_person_page),
        route_post("/gallery/remove", person_views.remove_person, person_views.render_person_page),
        route_get("/retention", retention_and_audit_views.render_retention_page),
        route_post(
            "/retention", retention_and_audit_views.set_retention_days, retention_and_audit_views.render_retention_page
        ),
        route_get("/audit", retention_and_audit_views.render_audit_page, admin_only=True),
        route_post("/audit/verify", retention_and_audit_views.verify_audit_log),
        Route(
            "/{path:path}",
            make_protected_endpoint(console, _raise_not_found),
            methods=["GET", "POST", "PUT", "PATCH", "DELETE"],
        ),
    ]
    return Starlette(
        routes=routes,
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts, www_redirect=False),
            Middleware(SameOriginMiddleware),
        ],
        exception_handlers={
            EdgefaceError: _handle_gallery_error,
            ClientDisconnect: lambda *_: Response(status_code=400),
        },
        max_body_size=_MAX_FORM_BYTES,
    )


def _raise_not_found(context: RequestContext) -> Response:
    raise HTTPException(404, "there is no such page")


def _handle_gallery_error(request: Request, error: Exception) -> Response:
    """Return status 503 when the gallery cannot be opened. No login can be checked, so `error` is only logged."""
    log.error("%s", error)
    return PlainTextResponse("The gallery cannot be read just now. The console's log says why.", 503)
