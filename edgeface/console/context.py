"""The console's shared state, the per-request context that views receive, and template rendering."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timezone, tzinfo
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response

from edgeface.common import display_text
from edgeface.common.datetimes import format_in_zone, list_zone_names
from edgeface.common.display_text import format_clip_time, format_odds
from edgeface.common.errors import UsageError
from edgeface.common.options import Device
from edgeface.common.templating import create_template_environment
from edgeface.console import labels
from edgeface.console.camera_monitor import CameraMonitor
from edgeface.console.page_state import PageState, compute_digests, describe_changes
from edgeface.console.search_runner import SearchRunner
from edgeface.console.sessions import Notice, Session, SessionStore
from edgeface.media.metadata.recording import Conventions
from edgeface.reports.excerpt_provider import ExcerptProvider
from edgeface.review import entries
from edgeface.review.entries import EntryFilter
from edgeface.review.operators import Operator
from edgeface.storage.database import Gallery
from edgeface.storage.validation import MAX_NAME_LENGTH, MAX_NOTE_LENGTH

PAGE_SIZE = 25
SCRIPT_NAMES = ("vendor/idiomorph-0.8.0.min.js", "console.js", "live.js", "review.js")
_T = TypeVar("_T")
_STATIC_DIR = Path(__file__).with_name("static")
_STATIC_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_STATIC_DIR.rglob("*.*"))))).hexdigest()[:12]

_JINJA_ENVIRONMENT = create_template_environment("edgeface.console")
_JINJA_ENVIRONMENT.filters |= {
    "odds": format_odds,
    "clock": format_clip_time,
    "moment": format_in_zone,
    "number": "{:,}".format,
}
_JINJA_ENVIRONMENT.globals |= {
    "words": labels,
    "wording": display_text,
    "zone_names": list_zone_names,
    "edition": _STATIC_DIGEST,
    "scripts": SCRIPT_NAMES,
    "MAX_NAME": MAX_NAME_LENGTH,
    "MAX_NOTE": MAX_NOTE_LENGTH,
}


@dataclass
class ConsoleState:
    """The application state that all requests share.

    `pack`, `models_directory` and `device` select the models that enrol uploaded photos.
    """

    gallery_path: Path
    camera_monitor: CameraMonitor
    search_runner: SearchRunner
    excerpt_provider: ExcerptProvider
    conventions: Conventions  # The time zone of these camera conventions is also the pages' default time zone.
    pack: str | None
    models_directory: Path | None
    device: Device
    session_store: SessionStore = field(default_factory=SessionStore)
    enrollment_lock: threading.Lock = field(default_factory=threading.Lock)
    shutdown_event: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Pagination:
    """The position of one page in a list of `row_count` rows. Page and row numbers are 1-based."""

    page_number: int
    row_count: int
    query_params: Mapping[str, str]

    @property
    def first_row(self) -> int:
        return (self.page_number - 1) * PAGE_SIZE + 1

    @property
    def last_row(self) -> int:
        return min(self.page_number * PAGE_SIZE, self.row_count)

    def build_link(self, page_offset: int) -> str:
        """Return the query string for page `page_number + page_offset`, clamped to the pages that exist."""
        return "?" + urlencode(
            {**self.query_params, "page": max(min(self.page_number + page_offset, -(-self.row_count // PAGE_SIZE)), 1)}
        )


@dataclass
class RequestContext:
    """An authenticated request, with a gallery connection that attributes changes to its operator."""

    console: ConsoleState
    request: Request
    form: FormData
    gallery: Gallery
    session: Session
    operator: Operator
    error: str | None = None  # This holds the error message if the request or its form was rejected.

    @property
    def time_zone(self) -> tzinfo:
        """The time zone in which recording times are displayed and filtered."""
        return self.session.time_zone or self.console.conventions.zone or timezone.utc

    def get_field(self, name: str, default: str = "") -> str:
        """Return the text field `name` from the form, else from the query string, else `default`."""
        value = self.form.get(name, self.request.query_params.get(name, default))
        return value if isinstance(value, str) else default

    def parse_fields(self, adapter: TypeAdapter[_T]) -> _T:
        """Validate the non-empty form and query fields with `adapter`. Raise `UsageError` if one is invalid."""
        field_values = {name: self.get_field(name).strip() for name in (*self.request.query_params, *self.form)}
        try:
            return adapter.validate_python({name: value for name, value in field_values.items() if value})
        except ValidationError as error:
            raise UsageError(
                labels.FIELD_ERRORS.get(str(error.errors()[0]["loc"][0]), labels.UNKNOWN_FILTER_ERROR)
            ) from None

    @property
    def row_offset(self) -> int:
        """The number of rows before the requested page."""
        page_number = self.get_field("page")
        return max(int(page_number) - 1, 0) * PAGE_SIZE if page_number.isdecimal() and len(page_number) < 10 else 0

    def make_pagination(self, row_count: int) -> Pagination:
        return Pagination(self.row_offset // PAGE_SIZE + 1, row_count, self.request.query_params)

    def render_page(
        self,
        template_name: str,
        refresh_url: str | None = None,
        page_state: PageState | None = None,
        **variables: Any,
    ) -> Response:
        """Render a page with the pending notices and, on a live refresh, the changes to `page_state`.

        The browser fetches live updates from `refresh_url`, which defaults to the request's URL.
        """
        notices = [Notice(labels.format_sentence(self.error), "error")] if self.error else []
        client_digests = self.request.headers.get("x-refresh")
        if client_digests is None:  # A live refresh consumes no notices: its page keeps those that it displays.
            notices, self.session.notices = self.session.notices + notices, []
        return render_template(
            template_name,
            visit=self,
            operator=self.operator,
            notices=notices,
            seen=compute_digests(page_state or {}),
            news=describe_changes(client_digests, page_state) if client_digests and page_state else [],
            address=refresh_url or f"{self.request.url.path}?{self.request.url.query}",
            waiting=entries.select_entry_groups(self.gallery, EntryFilter(), self.operator.name, limit=0)[1],
            live=self.console.camera_monitor.get_status(),
            **variables,
        )

    def add_notice(self, notice: Notice) -> None:
        """Queue `notice` for display on the session's next page."""
        if notice not in self.session.notices:  # A double click submits the same form twice.
            self.session.notices.append(notice)

    def redirect(self, url: str, notice_text: str | None = None) -> Response:
        """Return a 303 redirect to `url`, and queue `notice_text` for that page if it is given."""
        if notice_text:
            self.add_notice(Notice(notice_text))
        return RedirectResponse(url, 303)


def serve_static_file(name: str) -> Response:
    """Return a script, style sheet or icon. It is cacheable because pages put a content digest in its URL."""
    return FileResponse(_STATIC_DIR / name, headers={"Cache-Control": "private, max-age=86400"})


def render_template(template_name: str, status_code: int = 200, **variables: Any) -> Response:
    return HTMLResponse(
        _JINJA_ENVIRONMENT.get_template(template_name).render(variables).encode(errors="replace"), status_code
    )
