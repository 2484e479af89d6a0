"""The security checks that run before a view: same origin, authentication, CSRF token and role."""

import re
import secrets
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import quote, unquote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgeface.common.errors import EdgefaceError, InputError, UsageError, describe_error
from edgeface.console import labels
from edgeface.console.context import ConsoleState, RequestContext, render_template
from edgeface.console.sessions import LOCKOUT_WINDOW_SECONDS, LockedOutError, Session
from edgeface.review import operators
from edgeface.storage.database import Gallery

ViewFunction = Callable[[RequestContext], Response]
Endpoint = Callable[[Request], Awaitable[Response]]

_NEXT_COOKIE_MAX_AGE_SECONDS = 600  # A login within this time redirects to the page that required it.
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " media-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # An erased face must not remain in the reviewer's disk cache.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


@dataclass
class SameOriginMiddleware:
    """ASGI middleware that adds security headers and rejects cross-origin requests, except GET navigations."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        forbidden_response = PlainTextResponse("Requests from other sites are refused.", 403)
        await (forbidden_response if _is_forbidden_cross_origin(Request(scope)) else self.app)(
            scope, receive, send_with_headers
        )


def make_protected_endpoint(
    console: ConsoleState, view: ViewFunction, admin_only: bool = False, form_view: ViewFunction | None = None
) -> Endpoint:
    """Return an endpoint that checks the session, the CSRF token and the role, and then calls `view`.

    `form_view` renders the page whose form `view` handles. It is rendered again, with the error, if `view` fails.
    """

    def dispatch_view(request: Request, form: FormData, session: Session, view: ViewFunction) -> Response:
        with closing(Gallery(console.gallery_path, operator=session.operator.name)) as gallery:
            if not (operator := session.load_current_operator(gallery)):
                console.session_store.end_session(session.token)
                return _reject_unauthenticated(request)
            context = RequestContext(console, request, form, gallery, session, operator)
            if admin_only and not operator.is_administrator:
                return _render_error_page(context, 403, "only an administrator can do that")
            return _run_view(context, view, form_view)

    async def handle_request(request: Request) -> Response:
        if not (session := console.session_store.get_session(request.cookies.get(_get_cookie_name(request)))):
            return _reject_unauthenticated(request)  # This happens before any of the request body is read.
        form = await _parse_form(request)
        try:
            csrf_token = str(form.get("token", "")).encode(errors="replace")
            if request.method == "POST" and not secrets.compare_digest(csrf_token, session.csrf_token.encode()):
                return PlainTextResponse("This form is from another login. Go back and reload the page.", 403)
            return await run_in_threadpool(dispatch_view, request, form, session, view)
        finally:
            await form.close()

    return handle_request


def make_login_endpoint(console: ConsoleState) -> Endpoint:
    """Return the endpoint that renders the login page and handles its form."""

    def handle_login(request: Request, form: FormData) -> Response:
        name, status_code, error_message = str(form.get("name", "")), 200, None
        with closing(Gallery(console.gallery_path)) as gallery:
            if request.method == "POST":
                client_address = request.client.host if request.client else ""
                try:
                    if session := console.session_store.start_session(
                        gallery, name, str(form.get("password", "")), client_address
                    ):
                        console.session_store.end_session(request.cookies.get(_get_cookie_name(request)))
                        return _redirect_after_login(request, session)
                    status_code, error_message = 401, "The name or the password is wrong."
                except LockedOutError as error:
                    status_code, error_message = 429, labels.format_sentence(str(error))
            response = render_template(
                "login.html",
                status_code,
                name=name,
                error=error_message,
                anyone=bool(operators.list_operators(gallery)),
            )
        if status_code == 429:
            response.headers["Retry-After"] = str(LOCKOUT_WINDOW_SECONDS)
        return response

    async def handle_request(request: Request) -> Response:
        async with request.form(max_files=0, max_fields=10) as form:
            return await run_in_threadpool(handle_login, request, form)

    return handle_request


def handle_logout(context: RequestContext) -> Response:
    context.console.session_store.end_session(context.session.token)
    response = RedirectResponse("/login", 303)
    _set_cookie(context.request, response, "session", "", max_age_seconds=0)
    return response


def _run_view(context: RequestContext, view: ViewFunction, form_view: ViewFunction | None) -> Response:
    """Call `view`. If it raises, display the error on the page of `form_view`, or else on the error page."""
    try:
        return view(context)
    except HTTPException as error:
        return _render_error_page(context, error.status_code, error.detail)
    except (EdgefaceError, OSError) as error:
        status_code = 400 if isinstance(error, UsageError | InputError) else 409
        # Only a command-line user needs the gallery's path in the message.
        context.error = describe_error(error).replace(f"{context.gallery.path}: ", "")
        if not form_view:
            return _render_error_page(context, status_code, context.error)
    response = _run_view(context, form_view, None)
    response.status_code = max(response.status_code, status_code)
    return response


class _InMemoryMultiPartParser(MultiPartParser):
    """A parser that never spools an upload to the system's temporary directory. Each route limits its body size."""

    spool_max_size = sys.maxsize


async def _parse_form(request: Request) -> FormData:
    """Return the form of `request`, with any uploaded files in memory."""
    if not request.headers.get("Content-Type", "").lower().startswith("multipart/form-data"):
        return await request.form(max_files=0)
    try:
        return await _InMemoryMultiPartParser(request.headers, request.stream(), max_files=100).parse()
    except MultiPartException as error:
        raise HTTPException(400, error.message) from error


def _render_error_page(context: RequestContext, status_code: int, message: str) -> Response:
    context.error = message
    response = context.render_page("failure.html")
    response.status_code = status_code
    return response


def _redirect_after_login(request: Request, session: Session) -> Response:
    """Set the session cookie, and redirect to the URL in the `next` cookie if it is a local path, or else to `/`."""
    next_url = unquote(request.cookies.get(_get_cookie_name(request, "next"), ""))
    response = RedirectResponse(next_url if re.fullmatch(r"/(\w[\w/]*)?(\?[ -~]*)?", next_url) else "/", 303)
    _set_cookie(request, response, "session", session.token)
    _set_cookie(request, response, "next", "", max_age_seconds=0)
    return response


def _reject_unauthenticated(request: Request) -> Response:
    """Redirect a request for HTML to the login page, and answer any other request with status 401."""
    if "text/html" not in request.headers.get("accept", ""):
        return PlainTextResponse("Log in at /login.", 401)
    response = RedirectResponse("/login", 303)
    # After the login, a GET request returns to its own URL, and a form submission returns to the form's page.
    next_url = str(request.url) if request.method == "GET" else request.headers.get("referer", "")
    _set_cookie(
        request,
        response,
        "next",
        quote(next_url.removeprefix(_get_origin(request)), safe=""),
        max_age_seconds=_NEXT_COOKIE_MAX_AGE_SECONDS,
    )
    return response


def _set_cookie(
    request: Request, response: Response, kind: str, value: str, max_age_seconds: int | None = None
) -> None:
    name = _get_cookie_name(request, kind)
    response.set_cookie(name, value, max_age_seconds, httponly=True, secure=request.url.is_secure, samesite="lax")


def _get_cookie_name(request: Request, kind: str = "session") -> str:
    """Return the name of the `kind` cookie. It includes the port, because browsers share cookies between ports."""
    return f"{'__Secure-' if request.url.is_secure else ''}edgeface-{kind}-{request.scope['server'][1]}"


def _get_origin(request: Request) -> str:
    """Return the console's own origin, as `request` addresses it."""
    return f"{request.scope['scheme']}://{request.headers.get('host')}"


def _is_forbidden_cross_origin(request: Request) -> bool:
    """Return whether `request` comes from another origin and is not a top-level GET navigation."""
    headers = request.headers
    if request.method == "GET" and headers.get("sec-fetch-dest") == "document":
        return False
    console_origin = _get_origin(request)
    return headers.get("origin", console_origin) != console_origin or headers.get("sec-fetch-site", "none") not in (
        "same-origin",
        "none",
    )
