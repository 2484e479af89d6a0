"""Server-sent events that notify open pages of changes. They carry no content: a notified page refetches itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from edgeface.common.errors import EdgefaceError
from edgeface.console.context import RequestContext
from edgeface.review import entries
from edgeface.storage.database import Gallery

_POLL_INTERVAL_SECONDS = 0.15


def stream_changes(context: RequestContext) -> Response:
    """Send `gallery`, `cameras` and `search` events on connection and on each change, until the session ends."""
    console, session = context.console, context.session

    def poll_change_markers() -> dict[str, object] | None:
        """Return a comparable value for each event type, or None if the session has ended."""
        with closing(Gallery(console.gallery_path)) as gallery:
            if not session.load_current_operator(gallery):
                return None
            camera_status = console.camera_monitor.get_status()
            return {
                "gallery": (entries.get_change_token(gallery), camera_status.warning),
                "cameras": camera_status,
                "search": console.search_runner.change_marker,
            }

    async def iter_events() -> AsyncIterator[str]:
        yield "retry: 1000\n\n"
        previous_markers: dict[str, object] = {}
        with suppress(EdgefaceError):  # An error ends the stream. The page then reports that it is offline and retries.
            while not console.shutdown_event.is_set() and (markers := await run_in_threadpool(poll_change_markers)):
                for event_type in markers:
                    if markers[event_type] != previous_markers.get(event_type):
                        yield f"event: {event_type}\ndata: changed\n\n"
                previous_markers = markers
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    return StreamingResponse(iter_events(), media_type="text/event-stream")
