"""Polling of the gallery for changed people and cameras, new review outcomes, and replacement of the file."""

import logging
import threading
from collections import deque
from contextlib import closing

from edgeface.bus.catch_up import PAGE_SIZE
from edgeface.common.errors import EdgefaceError
from edgeface.common.shared_memory import SharedMemoryError
from edgeface.gallery import cameras
from edgeface.gallery.snapshot import GallerySnapshot, reload_snapshot
from edgeface.recognition.events import Outcome
from edgeface.review import outcomes
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery, IncompatiblePackError
from edgeface.storage.handle import GalleryHandle

_POLL_INTERVAL_SECONDS = 0.2

log = logging.getLogger(__name__)


class GalleryReloader:
    """Keeps a gallery snapshot current on a background thread, because loading a large gallery would delay alerts."""

    def __init__(self, search: GallerySearch) -> None:
        self._path, self._pack, self._snapshot = search.gallery.path, search.pack, search.snapshot
        self._fatal_error = ""  # Set once the changed gallery cannot be searched; the old one must not be either.
        self.cameras, self._cameras_version = (
            cameras.load_cameras(search.gallery),
            cameras.get_cameras_version(search.gallery),
        )
        self._pending_outcomes, self._review_seq = (
            deque[Outcome](maxlen=PAGE_SIZE),
            outcomes.get_last_seq(search.gallery),
        )
        self._close_event = threading.Event()
        threading.Thread(target=self._poll_gallery, daemon=True).start()

    @property
    def snapshot(self) -> GallerySnapshot:
        """The latest snapshot. Access raises `EdgefaceError` if the changed gallery cannot be searched."""
        if self._fatal_error:
            raise EdgefaceError(self._fatal_error)
        return self._snapshot

    def drain_outcomes(self) -> tuple[list[Outcome], int]:
        """Return the outcomes since the previous call, and the sequence number of the latest outcome."""
        last_seq = self._review_seq
        return [self._pending_outcomes.popleft() for _ in range(len(self._pending_outcomes))], last_seq

    def close(self) -> None:
        self._close_event.set()

    def _poll_gallery(self) -> None:
        """Load changes until `close` is called or a fatal error occurs. Other errors are logged and retried."""
        last_error = None
        with closing(GalleryHandle(self._path)) as handle:
            while not self._fatal_error and not self._close_event.wait(_POLL_INTERVAL_SECONDS):
                try:
                    with handle.acquire() as gallery:
                        self._reload_snapshot(gallery)
                        self._load_new_outcomes(gallery)
                        if (version := cameras.get_cameras_version(gallery)) != self._cameras_version:
                            self.cameras, self._cameras_version = cameras.load_cameras(gallery), version
                    last_error = None
                except EdgefaceError as error:
                    if str(error) != last_error:
                        log.error("%s; changes to the gallery are not being loaded", last_error := str(error))

    def _load_new_outcomes(self, gallery: Gallery) -> None:
        """Queue at most the latest `PAGE_SIZE` outcomes. Subscribers fetch older ones with catch-up requests."""
        if (last_seq := outcomes.get_last_seq(gallery)) > self._review_seq:
            self._pending_outcomes += outcomes.load_outcomes(
                gallery, max(self._review_seq, last_seq - PAGE_SIZE), last_seq
            )
        self._review_seq = last_seq

    def _reload_snapshot(self, gallery: Gallery) -> None:
        """Replace the snapshot if `gallery` has changed, or set `_fatal_error` if it can no longer be searched."""
        old_snapshot = self._snapshot
        try:
            self._snapshot = reload_snapshot(gallery, self._pack, old_snapshot)
        except IncompatiblePackError:
            pack_name = gallery.get_pack_record().name
            self._fatal_error = f"{self._path} is now for another pack, {pack_name}; start `run` again to use it"
        except (SharedMemoryError, MemoryError) as error:
            self._fatal_error = f"{self._path} has changed, and cannot be loaded again: {str(error) or 'out of memory'}"
        if self._snapshot.stream != old_snapshot.stream:
            log.warning("%s was replaced by another gallery, whose stream is %s", self._path, self._snapshot.stream)
        if self._snapshot is not old_snapshot:
            state = self._snapshot.index.state
            log.info("Now searching for %d people", state.people, extra={"revision": state.revision})
