"""The supervisor's state for one clip or camera."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from edgeface.bus.events import Status
from edgeface.media.decoding.video_streams import StreamSelection
from edgeface.recognition.encounters import MAX_WINDOWS
from edgeface.recognition.results import Recognition
from edgeface.runtime.alert_tracker import AlertTracker
from edgeface.runtime.event_builder import Sighting, SourceMetadata
from edgeface.runtime.messages import (
    ExcerptFootage,
    FramesProcessed,
    SourceCounters,
    SourceDegraded,
    SourceEnded,
    SourceLost,
    SourceStarted,
    WorkerMessage,
)
from edgeface.runtime.search import GallerySearch

_ReportedState = Literal["started", "lost", "idle", "finished", "failed"]


@dataclass(eq=False)
class SourceState:
    """Holds one source's status and open encounters, and converts worker messages to items to publish."""

    name: str
    search: GallerySearch
    state: Literal["starting", _ReportedState] = "starting"
    detail: str | None = None  # The cause of the current `state`.
    counters: SourceCounters = field(default_factory=SourceCounters)
    start_message: SourceStarted = field(default_factory=SourceStarted)
    has_ended: bool = False
    id_prefix: str = ""  # If set, event IDs start with this prefix instead of the file's checksum.
    video_stream: StreamSelection = field(default_factory=StreamSelection)  # The stream that is being read.
    event_source: str = ""  # If set, this is the `source` of events instead of `name`.
    _alerts: AlertTracker = field(default_factory=AlertTracker)
    _previews: dict[str, Recognition] = field(default_factory=dict)  # Final decisions to publish if the worker dies.

    def handle_message(self, message: WorkerMessage) -> list[Recognition | Status]:
        """Update the state from `message`, and return the recognitions and status messages to publish."""
        match message:
            case SourceStarted():
                self.start_message = message
                return [*self.set_state("started", None)]
            case FramesProcessed():
                self.counters = message.counters
                recognitions = list(self._validate_recognitions(message.recognitions))
                self._update_previews(message.previews)
                return [*recognitions]
            case ExcerptFootage():
                return []
            case SourceDegraded():
                return [self.create_degraded_status(message.detail)]
            case SourceLost(detail, is_suspended, _):
                return [*self.close_encounters(), *self.set_state("failed" if is_suspended else "lost", detail)]
            case SourceEnded(problem):
                self.has_ended = True
                return [*self.close_encounters(), *self.set_state("failed" if problem else "finished", problem)]

    def create_sighting(
        self, recognition: Recognition, start_time: datetime | None, camera_name: str | None
    ) -> Sighting:
        """Return `recognition` as a sighting. `start_time` is the wall-clock time of the source's first frame."""
        name, sha256 = self.event_source or self.name, self.start_message.sha256
        return self.search.event_builder.create_sighting(
            recognition, SourceMetadata(name, sha256, start_time, self.id_prefix, camera_name, self.video_stream)
        )

    def create_degraded_status(self, detail: str) -> Status:
        """Return the status message for a fault that does not change `state`."""
        counters = self.counters
        return self.search.event_builder.create_status(
            "degraded", detail, self.name, counters.frame_count, counters.shed_count
        )

    def set_state(self, state: _ReportedState, detail: str | None) -> list[Status]:
        """Set `state` and `detail`. Return one status message if either has changed, and otherwise none."""
        if (state, detail) == (self.state, self.detail):
            return []
        self.state, self.detail = state, detail
        return [
            self.search.event_builder.create_status(
                state, detail, self.name, self.counters.frame_count, self.counters.shed_count
            )
        ]

    def _validate_recognitions(self, recognitions: Iterable[Recognition]) -> Iterator[Recognition]:
        """Yield the recognitions to publish. One that was made against an outdated index is searched again first."""
        for recognition in recognitions:
            recognition = recognition.revise_candidates(self.search.index, self.search.criteria)
            if decision := self._alerts.resolve_decision(
                recognition.encounter_id, recognition.decision, recognition.final
            ):
                yield replace(recognition, decision=decision)

    def _update_previews(self, changed_previews: dict[str, Recognition | None]) -> None:
        """Apply `changed_previews`. Each has only its new windows, which are appended to the earlier ones."""
        for encounter_id, preview in changed_previews.items():
            if not preview:
                self._previews.pop(encounter_id, None)
                continue
            earlier_windows = self._previews[encounter_id].windows if encounter_id in self._previews else ()
            self._previews[encounter_id] = replace(preview, windows=(earlier_windows + preview.windows)[-MAX_WINDOWS:])

    def close_encounters(self) -> list[Recognition]:
        """Return the final decisions that the worker can no longer send."""
        previews, self._previews = self._previews, {}
        return list(self._validate_recognitions(previews.values()))
