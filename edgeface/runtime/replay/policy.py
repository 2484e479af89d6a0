"""The replay policy, which distributes clips across workers and emits their events in clip order."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from edgeface.bus.events import Status
from edgeface.common.display_text import append_video_stream
from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Decoder
from edgeface.common.parallel import ProgressCallback, count_cores
from edgeface.media.decoding.video_streams import StreamSelection
from edgeface.media.metadata.recording import Recording
from edgeface.media.streams.camera import Camera
from edgeface.recognition.events import Event
from edgeface.recognition.results import Recognition
from edgeface.review import recordings
from edgeface.review.sightings import resolve_current_names
from edgeface.runtime.alert_tracker import AlertTracker
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.messages import (
    Assignment,
    FramesProcessed,
    SourceCounters,
    SourceDegraded,
    SourceEnded,
    SourceStarted,
    WorkerDied,
    WorkerMessage,
)
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.replay.checkpoints import CheckpointStore, ClipSummary
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.source_state import SourceState
from edgeface.runtime.supervisor import WorkerPool
from edgeface.runtime.workers.worker import TOO_MANY_FACES_NOTICE

_DECODER_THREAD_COUNT = 4  # Four threads help even on two cores, because each thread often waits for another.
_INTERRUPTED_NOTICE = "interrupted before its end"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayOptions:
    """The decoding options and callbacks of a replay."""

    thorough: bool
    decoder: Decoder
    override_stored_times: bool  # True if the user specified how to read clip times, which replaces stored values.
    on_recognition: Callable[[Path, StreamSelection, Recognition], None]  # This is called with each final decision.
    progress: ProgressCallback | None


@dataclass
class _ClipState:
    """The state of one clip. Its video streams are searched one after another, as a single source."""

    recording: Recording
    streams: Sequence[StreamSelection]
    checkpoint: tuple[list[Event], ClipSummary] | None  # The result of a previous replay that finished this clip.
    pending_items: deque[Sighting | Status] = field(default_factory=deque)  # These wait for the preceding clips.
    sent_events: list[Event] = field(default_factory=list)
    alerts: AlertTracker = field(default_factory=AlertTracker)
    notices: dict[str, None] = field(default_factory=dict)  # An ordered set of the non-fatal faults.
    ended_stream_count: int = 0
    # These three fields cover the streams that have ended.
    stream_totals: SourceCounters = field(default_factory=SourceCounters)
    stream_problems: list[str] = field(default_factory=list)
    max_stream_seconds: float = 0

    @property
    def path(self) -> Path:
        return self.recording.path


class ReplayPolicy:
    """The policy of `replay`. It gives the same event order for any worker count, and a summary of each clip."""

    def __init__(
        self,
        search: GallerySearch,
        sink: EventSink,
        clips: Sequence[tuple[Recording, Sequence[StreamSelection]]],
        finished_clips: Mapping[Path, tuple[list[Event], ClipSummary]],
        checkpoints: CheckpointStore | None,
        options: ReplayOptions,
    ) -> None:
        self._search = search
        self._sink = sink
        self._checkpoints = checkpoints
        self._options = options
        self._clips = [_ClipState(clip, streams, finished_clips.get(clip.path)) for clip, streams in clips]
        self.sources = {
            source_id: SourceState(str(clip.path), search, has_ended=bool(clip.checkpoint))
            for source_id, clip in enumerate(self._clips)
        }
        self.summaries: list[ClipSummary] = []
        self._unassigned_ids = deque(source_id for source_id, source in self.sources.items() if not source.has_ended)
        # `_active_progress` maps each source that is being read to the fraction that has been read.
        self._assignment_count, self._active_progress = len(self._unassigned_ids), dict[int, float]()
        self._continuing_ids = deque[int]()  # Active sources whose next video stream is not assigned yet.
        self._removed_names: set[str] = set()  # People who expired or were removed after the replay started.
        self._deliver_pending_items()

    @property
    def is_finished(self) -> bool:
        return not self._unassigned_ids and not self._active_progress

    @property
    def recordings(self) -> list[Recording]:
        return [clip.recording for clip in self._clips]

    @property
    def clip_durations(self) -> dict[Path, float]:
        """The seconds that were read of each clip's longest video stream."""
        return {clip.path: clip.max_stream_seconds for clip in self._clips}

    def schedule_work(self, pool: WorkerPool) -> None:
        while self._continuing_ids:
            self._assign_next_stream(pool, self._continuing_ids.popleft())
        while self._unassigned_ids and len(self._active_progress) < pool.capacity:
            self._active_progress[source_id := self._unassigned_ids.popleft()] = 0
            self._assign_next_stream(pool, source_id)
        self._sink.serve_subscribers()
        if self._options.progress:
            finished_count = self._assignment_count - len(self._unassigned_ids) - len(self._active_progress)
            self._options.progress((finished_count + sum(self._active_progress.values())) / self._assignment_count)

    def handle_message(self, source_id: int, message: WorkerMessage | WorkerDied) -> None:
        state, clip = self.sources[source_id], self._clips[source_id]
        if isinstance(message, WorkerDied):
            message = SourceEnded(f"{clip.path}: the process that read it {message.cause}")
        if isinstance(message, SourceStarted) and message.sha256:
            self._merge_recording_metadata(clip, message.sha256)
        elif isinstance(message, SourceDegraded):
            clip.notices[message.detail] = None
        elif isinstance(message, FramesProcessed):
            message = replace(message, counters=clip.stream_totals + message.counters)
        items = (
            self._end_stream(source_id, message.problem)
            if isinstance(message, SourceEnded)
            else state.handle_message(message)
        )
        for item in items:
            start_time, camera_name = clip.recording.start.time, clip.recording.camera
            clip.pending_items.append(
                item if isinstance(item, Status) else state.create_sighting(item, start_time, camera_name)
            )
            if isinstance(item, Recognition) and item.final:
                self._options.on_recognition(clip.path, state.video_stream, item)
        total_seconds = (state.start_message.duration_seconds or float("inf")) * len(clip.streams)
        self._active_progress[source_id] = min(state.counters.video_seconds / total_seconds, 1)
        if state.has_ended:
            del self._active_progress[source_id]
        self._deliver_pending_items()

    def handle_stop(self, source_id: int) -> None:
        self._clips[source_id].notices[_INTERRUPTED_NOTICE] = None
        if self.sources[source_id].state == "started":
            self.handle_message(source_id, SourceEnded())
        self.sources[source_id].has_ended = True
        self._deliver_pending_items()

    def finish_output(self) -> None:
        """Do nothing, because a clip's events are delivered by the time that it ends."""

    def _assign_next_stream(self, pool: WorkerPool, source_id: int) -> None:
        state, clip, options = self.sources[source_id], self._clips[source_id], self._options
        state.video_stream = clip.streams[clip.ended_stream_count]
        # Threaded decoding costs 20% more CPU time, so it is used only when cores would otherwise be idle.
        last_batch_size = self._assignment_count % pool.capacity or pool.capacity
        concurrent_clip_count = last_batch_size if len(self._unassigned_ids) < last_batch_size else pool.capacity
        assignment = Assignment(
            # Validation is skipped because a file name may look like a malformed URL.
            Camera.model_construct(source=state.name, upside_down=clip.recording.upside_down),
            options.decoder,
            self._search.criteria,
            is_live=False,
            decoder_thread_count=_DECODER_THREAD_COUNT if count_cores() >= 2 * concurrent_clip_count else 1,
            thorough=options.thorough,
            stream_index=state.video_stream.index,
        )
        pool.assign_source(source_id, assignment)

    def _end_stream(self, source_id: int, problem: str | None) -> Iterable[Recognition | Status]:
        """End the current video stream, and the source if no stream remains. Return the items to publish."""
        state, clip = self.sources[source_id], self._clips[source_id]
        stream_seconds = state.counters.video_seconds - clip.stream_totals.video_seconds
        clip.max_stream_seconds, clip.stream_totals = max(clip.max_stream_seconds, stream_seconds), state.counters
        clip.ended_stream_count += 1
        if problem:
            clip.stream_problems.append(append_video_stream(problem, state.video_stream.index))
        if clip.ended_stream_count < len(clip.streams) and _INTERRUPTED_NOTICE not in clip.notices:
            self._continuing_ids.append(source_id)
            return state.close_encounters()
        problem = "; ".join(clip.stream_problems)
        if TOO_MANY_FACES_NOTICE in clip.notices:
            problem = f"{problem}; {TOO_MANY_FACES_NOTICE}" if problem else f"{clip.path}: {TOO_MANY_FACES_NOTICE}"
        return state.handle_message(SourceEnded(problem or None))

    def _merge_recording_metadata(self, clip: _ClipState, sha256: str) -> None:
        """Merge the gallery's metadata for `clip` with the file's, and store the result if sightings are stored."""
        gallery = self._search.gallery
        with suppress(EdgefaceError):  # Storing the clip's sightings fails too, and that error is reported.
            clip.recording = recordings.merge_recording(
                gallery, sha256, clip.recording, self._options.override_stored_times
            )
            if self._checkpoints and not gallery.is_read_only():
                recordings.store_recording(gallery, sha256, clip.recording)

    def _deliver_pending_items(self) -> None:
        """Send the pending items in clip order, so that event order and `seq` do not depend on worker timing."""
        while (source_id := len(self.summaries)) < len(self._clips):
            clip, source = self._clips[source_id], self.sources[source_id]
            while clip.pending_items:
                item = self._filter_removed_people(clip, clip.pending_items.popleft())
                if item and isinstance(sent_message := self._sink.send(item), Event):
                    clip.sent_events.append(sent_message)
            if not source.has_ended:
                return
            self.summaries.append(clip.checkpoint[1] if clip.checkpoint else _summarize_clip(source, clip))
            for event in clip.checkpoint[0] if clip.checkpoint else ():
                self._sink.deliver_to_caller(event)
            if self._checkpoints and source.state == "finished" and _INTERRUPTED_NOTICE not in clip.notices:
                self._checkpoints.save_clip(clip.path, self._search.stream, clip.sent_events, self.summaries[-1])

    def _filter_removed_people(self, clip: _ClipState, item: Sighting | Status) -> Sighting | Status | None:
        """Return `item` without candidates who expired or were removed, or None for an early alert with none left."""
        if isinstance(item, Status) or (event := item.event).topic != "candidate":
            return item
        candidates = event.candidates
        with suppress(EdgefaceError):  # Storing the event fails too, and that error is reported.
            names = resolve_current_names(self._search.gallery, event, event.gallery.revision)
            candidates = tuple(candidate for candidate in candidates if candidate.person in names)
        for name in {
            candidate.person for candidate in event.candidates if candidate not in candidates
        } - self._removed_names:
            self._removed_names.add(name)
            log.warning("%s has expired or been removed, and is not searched for in the rest of this replay.", name)
        decision = clip.alerts.resolve_decision(event.id, "candidate" if candidates else "withdrawn", event.final)
        if candidates:
            crops = item.crops if candidates[0] == event.candidates[0] else ()
            return replace(item, event=replace(event, candidates=candidates), crops=crops)
        return Sighting(replace(event, candidates=(), decision=decision), (), item.clip_sha256) if decision else None


def _summarize_clip(source: SourceState, clip: _ClipState) -> ClipSummary:
    video_seconds = source.counters.video_seconds
    dark_seconds = source.counters.dark_seconds
    blurred_seconds = source.counters.blurred_seconds
    searched_seconds = round(max(video_seconds - dark_seconds - blurred_seconds, 0), 3)
    encounter_count = sum(event.final for event in clip.sent_events)
    stream_notices = [f"these are the totals of {len(clip.streams)} video streams"] if len(clip.streams) > 1 else []
    return ClipSummary(
        source.name,
        searched_seconds,
        encounter_count,
        round(dark_seconds, 3),
        round(blurred_seconds, 3),
        "; ".join([*stream_notices, *clip.notices]),
    )
