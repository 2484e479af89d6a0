"""Retrieval of an entry's excerpt: the one that a live run stored, or one made on demand from the unchanged clip."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from edgeface.common.checksum import compute_sha256, get_stat_signature
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.inference.packs import load_pack
from edgeface.media.metadata.recording import Recording
from edgeface.recognition.events import Event
from edgeface.review import images, recordings
from edgeface.review.entries import Entry
from edgeface.storage.database import Gallery

if TYPE_CHECKING:
    from edgeface.redaction.excerpt_renderer import ExcerptRenderer

_EXCERPT_CACHE_SIZE = 24  # Excerpts are cached in memory because a browser requests each one several times.
_REPLAY_HINT = "replay it where it is now, and the excerpt will be back"


class NoExcerptError(EdgefaceError):
    """An entry has no excerpt. The message gives the reason, and contains no directory name."""


class ExcerptProvider:
    """Provides entries' excerpts as (MP4, JPEG) pairs. It is thread-safe, and loads the models on first use."""

    def __init__(self, pack: str | Path | None, models_directory: str | Path | None) -> None:
        self._pack, self._models_directory, self._lock = pack, models_directory, threading.Lock()
        self._get_renderer = lru_cache(1)(self._load_renderer)
        self._render_cached: Callable[..., tuple[bytes, bytes]] = lru_cache(_EXCERPT_CACHE_SIZE)(self._render_excerpt)

    def get_unavailable_reason(self, gallery: Gallery, entry: Entry) -> str | None:
        """Return the reason that `entry` has no excerpt, or None if it should have one."""
        try:
            _resolve_recording(gallery, entry)
        except NoExcerptError as error:
            return str(error)
        return None

    def get_excerpt(self, gallery: Gallery, entry: Entry) -> tuple[bytes, bytes]:
        """Return the MP4 video and the JPEG frame of the excerpt of `entry`, or raise `NoExcerptError`."""
        event, recording = entry.event, _resolve_recording(gallery, entry)
        if not recording:
            return images.load_excerpt(gallery, event.id) or _raise_erased()
        face_crops = images.load_crops(gallery, event.stream, event.seq or 0) or _raise_erased()
        try:
            pack_reference = self._pack or gallery.get_pack_record().reference
            with self._lock:  # Rendering is serialised because one excerpt uses every core.
                return self._render_cached(pack_reference, recording.path, recording.upside_down, event, face_crops)
        except EdgefaceError as error:
            raise NoExcerptError(f"it could not be made: {str(error).replace(f'{recording.path}: ', '')}") from error

    def preload_models(self, gallery: Gallery) -> None:
        """Load the models on a background thread before the first request, if `gallery` has any recording."""

        def load_models(pack_reference: str | Path) -> None:
            with self._lock, suppress(EdgefaceError):  # The first request for an excerpt reports a load error.
                self._get_renderer(pack_reference)

        if recordings.has_recordings(gallery):
            threading.Thread(target=load_models, args=[self._pack or gallery.get_pack_record().reference]).start()

    def _load_renderer(self, pack_reference: str | Path) -> "ExcerptRenderer":
        # This import is deferred because it loads the inference libraries.
        from edgeface.redaction.excerpt_renderer import ExcerptRenderer

        return ExcerptRenderer(load_pack(pack_reference, self._models_directory))

    def _render_excerpt(
        self,
        pack_reference: str | Path,
        clip_path: Path,
        upside_down: bool,
        event: Event,
        face_crops: tuple[bytes, ...],
    ) -> tuple[bytes, bytes]:
        from edgeface.redaction.excerpt_renderer import ExcerptSubject

        return self._get_renderer(pack_reference).render_from_file(
            clip_path, upside_down, ExcerptSubject(event, face_crops)
        )


def _resolve_recording(gallery: Gallery, entry: Entry) -> Recording | None:
    """Return the recording from which to render the excerpt of `entry`, or None if the gallery stores the excerpt.

    Raise `NoExcerptError` if there is neither a stored excerpt nor an unchanged clip.
    """
    if not entry.image_count:
        _raise_erased()
    if not entry.clip_sha256:
        if not images.has_excerpt(gallery, entry.event.id):
            raise NoExcerptError("none has been stored; a live camera's comes some seconds after the alert, if it can")
        return None
    recording = recordings.find_recording(gallery, entry.clip_sha256) or Recording(Path(entry.event.source))
    filename, file_stamp = recording.path.name, get_stat_signature(recording.path)
    if not file_stamp or not recording.path.is_file():
        raise NoExcerptError(f"the clip {filename} has been moved or deleted; {_REPLAY_HINT}")
    try:
        # A matching stamp shows that the file is unmodified since it was hashed, so it need not be hashed again.
        is_unchanged = (
            file_stamp == recording.stamp or _compute_checksum(recording.path, file_stamp) == entry.clip_sha256
        )
    except OSError as error:
        raise NoExcerptError(f"the clip {filename} cannot be read: {describe_error(error)}") from error
    if not is_unchanged:
        raise NoExcerptError(
            f"{filename} is no longer the file that was searched, as its SHA-256 differs; {_REPLAY_HINT}"
        )
    return recording


@lru_cache(1024)
def _compute_checksum(path: Path, file_stamp: str) -> str:
    """Return the SHA-256 of `path`. `file_stamp` is part of the cache key, so a modified file is hashed again."""
    return compute_sha256(path)


def _raise_erased() -> NoReturn:
    raise NoExcerptError("it was erased with the pictures")
