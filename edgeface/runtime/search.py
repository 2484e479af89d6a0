"""A search of one gallery: its current snapshot, its match criteria and its event stream."""

import logging
import uuid
from collections.abc import Sequence

from edgeface.common.errors import EdgefaceError
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.people import find_person
from edgeface.gallery.snapshot import reload_snapshot, take_snapshot
from edgeface.inference.packs import Pack
from edgeface.recognition.events import Mode
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.results import MatchCriteria
from edgeface.runtime.event_builder import EventBuilder
from edgeface.storage.database import Gallery

log = logging.getLogger(__name__)


class GallerySearch:
    """The state that all sources of one job share: the gallery snapshot, the match criteria and the stream ID."""

    def __init__(
        self,
        gallery: Gallery,
        pack: Pack,
        fpir: float,
        mode: Mode,
        allow_empty: bool = False,
        people: Sequence[str] = (),
        keep_rankings: bool = False,
        use_shared_memory: bool = False,
    ) -> None:
        """Take a snapshot of `gallery`. With `use_shared_memory`, worker processes can map its index.

        If `people` is given, nobody else becomes a candidate. Everyone is still scored, so the threshold is unchanged.
        """
        self.gallery, self.pack, self.fpir = gallery, pack, fpir
        self.mode: Mode = mode
        self._job_stream = uuid.uuid4().hex
        self.snapshot = take_snapshot(gallery, pack, load_calibration(pack), use_shared_memory)
        person_id_by_name = {person.name: person.id for person in (find_person(gallery, name) for name in people)}
        self.person_ids = list(person_id_by_name.values())
        self.criteria = MatchCriteria(fpir, frozenset(self.person_ids) or None, keep_rankings)
        if excluded_names := sorted(person_id_by_name.keys() & self.snapshot.excluded_people.keys()):
            raise EdgefaceError(
                f"{excluded_names[0]} cannot be searched for: {self.snapshot.excluded_people[excluded_names[0]]}"
            )
        self.snapshot.log_excluded_people()
        if not self.index.person_names and not allow_empty:
            if self.snapshot.excluded_people:
                raise EdgefaceError(f"{gallery.path}: everyone in it has expired or has no photo in use")
            raise EdgefaceError(f"{gallery.path}: nobody is enrolled; add people with `edgeface enroll`")
        if warning := self.index.get_extrapolation_warning(fpir):
            log.warning(warning)

    @property
    def index(self) -> GalleryIndex:
        return self.snapshot.index

    @property
    def stream(self) -> str:
        """The events' stream ID. Only live runs share one, so that archived footage is never taken for a live alert."""
        return self.snapshot.stream if self.mode == "live" else self._job_stream

    @property
    def event_builder(self) -> EventBuilder:
        """The builder for the current snapshot. Do not retain it, because a reload changes the index and the stream."""
        return EventBuilder(self.stream, self.mode, self.pack.name, self.index)

    def refresh_snapshot(self) -> None:
        """Take a new snapshot if the gallery has changed."""
        self.snapshot = reload_snapshot(self.gallery, self.pack, self.snapshot)
