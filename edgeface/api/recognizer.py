"""The API for searching frames and photos that the calling program supplies, with the models loaded once."""

import hashlib
import math
import threading
import uuid
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from numbers import Real
from pathlib import Path

import numpy as np

from edgeface.api.common import PathLike
from edgeface.common.arrays import Image
from edgeface.common.datetimes import validate_start_time
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.common.options import DEFAULT_FPIR, MEASUREMENT_FPIR, Device, check_fpir
from edgeface.inference.devices import use_device
from edgeface.media.decoding.frames import get_frame_size_error
from edgeface.media.images import MAX_PHOTO_PIXELS, MAX_PHOTO_SIDE
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.recognition.events import Event
from edgeface.review.retention import run_periodic_purge
from edgeface.runtime.event_builder import SourceMetadata
from edgeface.runtime.frame_sequence import FrameSequence
from edgeface.runtime.live.reloader import GalleryReloader
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.photo_search import inspect_file, inspect_image, search_photo
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery


class Recognizer:
    """A face recogniser for RGB arrays of shape (height, width, 3). It reloads the gallery when that changes.

    `source` is the source name in events, and `start_time` is the wall-clock time at which `seconds` is 0. With
    `store`, candidates from frames are added to the review queue. It is thread-safe: a lock serialises calls.
    """

    def __init__(
        self,
        gallery: PathLike,
        *,
        fpir: float = DEFAULT_FPIR,
        pack: PathLike | None = None,
        models: PathLike | None = None,
        device: Device = "auto",
        source: str = "frames",
        start_time: datetime | None = None,
        thorough: bool = False,
        store: bool = False,
    ) -> None:
        check_fpir(fpir)
        if store and fpir == MEASUREMENT_FPIR:
            raise UsageError("fpir=1 makes everyone a candidate, so it cannot go with store=True")
        # This lists errors such as candidates that could not be stored. It is complete after `close`.
        self.problems: list[str] = []
        self._source, self._start_time, self._thorough = (
            source,
            start_time and validate_start_time(start_time),
            thorough,
        )
        self._lock, self._is_closed = threading.Lock(), False
        with ExitStack() as stack, closing(Gallery(Path(gallery))) as opened_gallery:
            self._search = search = GallerySearch(
                opened_gallery, use_device(opened_gallery.resolve_pack(pack, models), device), fpir, "replay"
            )
            self._models = PipelineModels.load(search.pack)
            if store:
                stack.enter_context(run_periodic_purge(opened_gallery))
            writer = stack.enter_context(closing(SightingWriter(search, self.problems))) if store else None
            self._sink = EventSink(search, writer, None)
            self._sink.begin_search([source])
            self._reloader = stack.enter_context(closing(GalleryReloader(search)))
            self._exit_stack = stack.pop_all()
        self._sequence: FrameSequence | None = None

    def process(self, frame: Image, seconds: float) -> list[Event]:
        """Process the next `frame`, whose timestamp is `seconds`, and return the resulting events.

        Pass every frame; those that need no analysis are skipped.
        """
        if size_error := get_frame_size_error(*_validate_image(frame).shape[1::-1]):
            raise UsageError(size_error)
        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise UsageError(f"seconds must be a finite number, not {seconds!r}")
        with self._lock:
            self._refresh_snapshot()
            if not self._sequence:
                origin = SourceMetadata(self._source, None, self._start_time, uuid.uuid4().hex)
                self._sequence = FrameSequence(self._search, self._models, self._sink, origin, self._thorough)
            self._sequence.process_frame(frame, float(seconds))
            return self._drain_events()

    def finish(self) -> list[Event]:
        """Return the final events of all open encounters. A later frame starts a new sequence, at any timestamp."""
        with self._lock:
            if sequence := self._sequence:
                with suppress(EdgefaceError):  # Open encounters must end even if the gallery can no longer be loaded.
                    self._refresh_snapshot()
                self._sequence = None
                sequence.finish()
            return self._drain_events()

    def identify(self, photo: Image | PathLike) -> list[Event]:
        """Return an event for each face in `photo`, an RGB array or a path, largest first. No event is stored."""
        with self._lock:
            self._refresh_snapshot()
            cropper, embedder = self._models
            if isinstance(photo, str | Path):
                return search_photo(inspect_file(Path(photo), cropper), self._search, embedder)
            image = np.ascontiguousarray(_validate_image(photo))
            if image.size > 3 * MAX_PHOTO_PIXELS or max(image.shape) > MAX_PHOTO_SIDE:
                raise UsageError(f"a photo may have at most {MAX_PHOTO_PIXELS:,} pixels, and {MAX_PHOTO_SIDE:,} a side")
            origin = SourceMetadata(self._source, hashlib.sha256(image.data).hexdigest())
            return search_photo(inspect_image(image, origin, cropper), self._search, embedder)

    def close(self) -> None:
        """Release the gallery. With `store`, the final events of open encounters are stored first."""
        with self._exit_stack:
            self.finish()
            self._is_closed = True

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refresh_snapshot(self) -> None:
        """Switch to the latest gallery snapshot. Raise `EdgefaceError` if this recogniser is closed."""
        if self._is_closed:
            raise EdgefaceError("this Recognizer has been closed")
        if (snapshot := self._reloader.snapshot) is not self._search.snapshot:
            self._search.snapshot = snapshot
            if self._sequence:
                self._sequence.update_index()

    def _drain_events(self) -> list[Event]:
        return [self._sink.events.popleft() for _ in range(len(self._sink.events))]


def _validate_image(image: object) -> Image:
    """Return `image`, or raise `UsageError` unless it is a non-empty uint8 array of shape (height, width, 3)."""
    requirement = "an image must be a numpy array of uint8, in RGB order and of shape (height, width, 3)"
    if not isinstance(image, np.ndarray):
        raise UsageError(f"{requirement}; not {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise UsageError(f"{requirement}; not {image.dtype} of shape {image.shape}")
    return image
