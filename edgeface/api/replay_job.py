"""Orchestration of a replay: a single search of clips, or repeated searches of clips that arrive in directories."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeface.api.common import MAX_RETAINED_EVENTS, EventCallback, PathLike, Result
from edgeface.bus.publisher import Publisher
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.common.options import DEFAULT_FPIR, MEASUREMENT_FPIR, Decoder, Device, check_fpir
from edgeface.common.parallel import ProgressCallback, count_cores, map_in_order
from edgeface.inference.devices import use_device
from edgeface.media.clip_watcher import ClipWatcher
from edgeface.media.decoding.decoders import check_decoder
from edgeface.media.decoding.video_streams import StreamSelection
from edgeface.media.metadata.recording import Conventions, Recording, RecordingReader, sort_by_start_time
from edgeface.media.metadata.start_time import RecordingStart
from edgeface.recognition.events import Event
from edgeface.recognition.results import Recognition
from edgeface.reports.copy_writer import exclude_annotated_copies
from edgeface.review import queueing, recordings
from edgeface.review.retention import run_periodic_purge
from edgeface.review.sightings import resolve_current_names
from edgeface.runtime.output.callback import CallbackDispatcher
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.replay.checkpoints import CheckpointStore
from edgeface.runtime.replay.chunking_pool import ChunkingWorkerPool, compute_chunk_counts
from edgeface.runtime.replay.policy import ReplayOptions, ReplayPolicy
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.supervisor import WorkerPool, run_supervisor
from edgeface.runtime.workers.local_pool import LocalWorkerPool
from edgeface.runtime.workers.ray_cluster import connect_to_cluster
from edgeface.runtime.workers.ray_pool import RayWorkerPool
from edgeface.storage.database import Gallery

if TYPE_CHECKING:
    from edgeface.console.search_runner import SearchJob
    from edgeface.evaluation.scoring.scorer import ReplayScorer
    from edgeface.reports.annotator import Annotator

# In watch mode, these are the intervals at which directories are polled and subscribers' requests are served.
_POLL_INTERVAL_SECONDS, _SERVE_INTERVAL_SECONDS = 1.0, 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReplayRequest:
    """The validated options of a replay. `edgeface.replay` documents most of them."""

    input_paths: Sequence[Path]  # These are the files and directories that the caller named.
    fpir: float = DEFAULT_FPIR
    people: Sequence[str] = ()
    publish_endpoint: str | None = None
    keys_directory: Path | None = None
    truth_path: Path | None = None
    report_directory: Path | None = None
    demographic_groups_path: Path | None = None
    annotation_directory: Path | None = None
    thorough: bool = False
    resume: bool = False
    ray_address: str | None = None
    conventions: Conventions = field(default_factory=Conventions)
    start_time: datetime | None = None
    upside_down: bool = False
    decoder: Decoder = "cpu"
    pack_reference: PathLike | None = None
    models_directory: PathLike | None = None
    device: Device = "auto"
    on_event: EventCallback | None = None
    progress: ProgressCallback | None = None
    stop_event: threading.Event = field(default_factory=threading.Event)
    operator: str | None = None  # This names the console operator who started the search.

    def __post_init__(self) -> None:
        check_fpir(self.fpir, is_publishing=self.publish_endpoint is not None)
        for option, value in (("--report", self.report_directory), ("--groups", self.demographic_groups_path)):
            if value and not self.truth_path:
                raise UsageError(f"{option} needs --truth, which says who is in the clips")
        if self.annotation_directory and self.fpir == MEASUREMENT_FPIR:
            raise UsageError("--fpir 1 makes everyone a candidate, so --annotate would blur nobody")
        if self.resume and (self.annotation_directory or not self.stores_sightings):
            raise UsageError(
                "--watch and --resume cannot go with --truth, --fpir 1 or --annotate, "
                "which need data that is never stored"
            )
        if self.people and not self.stores_sightings:
            raise UsageError("--person cannot go with --truth or --fpir 1, which measure the whole gallery")

    @property
    def stores_sightings(self) -> bool:
        """Whether candidates are stored in the gallery. A replay that measures accuracy stores none."""
        return self.fpir != MEASUREMENT_FPIR and not self.truth_path


class ReplayJob:
    """The resources that a replay's searches share: the gallery, the models and the event publisher."""

    def __init__(self, gallery_path: Path, request: ReplayRequest) -> None:
        self._request, self._problems = request, list[str]()
        if request.ray_address is None:
            check_decoder(request.decoder)
        with ExitStack() as stack:
            is_publishing = request.publish_endpoint is not None
            self._publisher = (
                stack.enter_context(closing(Publisher(request.publish_endpoint or "", request.keys_directory)))
                if is_publishing
                else None
            )
            self._gallery = stack.enter_context(closing(Gallery(gallery_path, operator=request.operator)))
            device = request.device if request.ray_address is None else "cpu"
            self._pack = use_device(
                self._gallery.resolve_pack(request.pack_reference, request.models_directory), device
            )
            self._exit_stack = stack.pop_all()

    def search_clips(self, clip_paths: list[Path], problems: list[str]) -> Result:
        """Search `clip_paths`. `problems` are the errors from listing them.

        The result's `problems` are complete only after `close`.
        """
        self._problems += problems
        return self._search_batch(clip_paths, self._problems)

    def watch_directories(self, on_batch: Callable[[Result], None] | None) -> Result:
        """Search clips as they arrive, until the stop event is set. The result has only the most recent events."""
        arrivals = ClipWatcher(self._request.input_paths)
        idle_sink = EventSink(self._search, self._writer, self._publisher)
        events, frame_count, next_poll_time = deque[Event](maxlen=MAX_RETAINED_EVENTS), 0, 0.0
        log.info("Watching for clips. Each is searched once it has been unchanged for a few seconds.")
        while not self._request.stop_event.wait(_SERVE_INTERVAL_SECONDS):
            idle_sink.serve_subscribers()
            if time.monotonic() >= next_poll_time:
                clip_paths, problems = arrivals.poll()
                result = self._search_batch(clip_paths, problems) if clip_paths else Result([], problems)
                events.extend(result.events)
                self._problems += result.problems
                frame_count, next_poll_time = frame_count + result.frames, time.monotonic() + _POLL_INTERVAL_SECONDS
                if on_batch and (clip_paths or problems):
                    on_batch(result)
        return Result(
            list(events), self._problems, frame_count, not_searched=dict(self._search.snapshot.excluded_people)
        )

    def close(self) -> None:
        self._exit_stack.close()

    @cached_property
    def _search(self) -> GallerySearch:
        """The gallery search. It is created lazily, so that the workers load their models in parallel with it."""
        request = self._request
        return GallerySearch(
            self._gallery,
            self._pack,
            request.fpir,
            "replay",
            people=request.people,
            keep_rankings=bool(request.truth_path),
            use_shared_memory=request.ray_address is None,
        )

    @cached_property
    def _writer(self) -> SightingWriter | None:
        """The sighting writer, or None if nothing is stored. The first access also starts the retention purge."""
        self._exit_stack.enter_context(run_periodic_purge(self._gallery))
        stores_sightings = self._request.stores_sightings
        return (
            self._exit_stack.enter_context(closing(SightingWriter(self._search, self._problems)))
            if stores_sightings
            else None
        )

    @cached_property
    def _ray_cluster(self) -> Any:
        return self._exit_stack.enter_context(connect_to_cluster(self._request.ray_address or ""))

    def _search_batch(self, clip_paths: list[Path], problems: list[str]) -> Result:
        """Search `clip_paths`, then annotate and score them if requested. Errors are appended to `problems`."""
        request, gallery, clip_paths = self._request, self._gallery, exclude_annotated_copies(clip_paths, problems)
        if request.start_time and len(clip_paths) > 1:
            raise UsageError("--start-time is one clip's start time; replay the clips one at a time")
        checkpoints = self._create_checkpoints(clip_paths)
        finished_clips = checkpoints.load_finished_clips() if checkpoints and request.resume else {}
        pending_paths = [path for path in clip_paths if path not in finished_clips]
        if request.resume:
            log.info(
                "%d of %d clips are finished, with this gallery and these settings.",
                len(finished_clips),
                len(clip_paths),
            )
        with closing(workers := self._create_workers(pending_paths)):
            search = self._search
            search.refresh_snapshot()
            workers.set_index(search.snapshot)
            reader = RecordingReader(request.conventions, request.input_paths)
            recordings_by_path = {
                recording.path: recording
                for recording in sort_by_start_time(self._load_recordings(reader, clip_paths, set(pending_paths)))
            }
            streams_by_path = {path: reader.select_streams(path) for path in pending_paths}
            scorer, annotator = self._create_scorer(clip_paths), self._create_annotator(clip_paths)

            def collect_recognition(clip_path: Path, stream: StreamSelection, recognition: Recognition) -> None:
                if scorer:
                    scorer.add_recognition(clip_path, recognition)
                if annotator:
                    annotator.add_recognition(clip_path, stream, recognition)

            callback = request.on_event and CallbackDispatcher(request.on_event, problems)
            sink = EventSink(search, self._writer, self._publisher, callback)
            last_entry_id = queueing.get_last_entry_id(gallery)
            sink.begin_search(pending_paths)
            has_explicit_conventions = request.conventions != Conventions()
            options = ReplayOptions(
                request.thorough, request.decoder, has_explicit_conventions, collect_recognition, request.progress
            )
            clips = [(recording, streams_by_path.get(path, [])) for path, recording in recordings_by_path.items()]
            policy = ReplayPolicy(search, sink, clips, finished_clips, checkpoints, options)
            run_supervisor(policy, workers, request.stop_event)
        problems += [source.detail for source in policy.sources.values() if source.detail]
        totals_by_path = {
            path: source.counters for path, source in zip(recordings_by_path, policy.sources.values(), strict=True)
        }
        result = Result(
            list(sink.events),
            problems,
            sum(totals.frame_count for totals in totals_by_path.values()),
            clips=policy.summaries,
            not_searched=dict(search.snapshot.excluded_people),
            recordings={str(recording.path): recording for recording in policy.recordings},
        )
        with suppress(EdgefaceError):  # If the gallery is unreadable, storing failed too, and that is reported.
            result.new.update(
                queueing.find_new_event_ids(gallery, last_entry_id, result.events if request.stores_sightings else ())
            )
        if request.stop_event.is_set():
            return result
        if annotator:
            events = [event for event in sink.events if _has_active_candidate(gallery, event)]
            readable_clips = {path: streams_by_path[path] for path in clip_paths if totals_by_path[path].frame_count}
            annotator.write_copies(search, readable_clips, events, problems, request.stop_event, request.progress)
        seconds_by_path = policy.clip_durations
        return (
            replace(result, metrics=scorer.finish_scoring(seconds_by_path, request.fpir, search.pack.name, problems))
            if scorer
            else result
        )

    def _create_checkpoints(self, clip_paths: list[Path]) -> CheckpointStore | None:
        request = self._request
        settings = request.fpir, request.upside_down, request.start_time, request.thorough, request.conventions
        return (
            CheckpointStore(self._gallery, self._pack, clip_paths, *settings, sorted(request.people))
            if request.stores_sightings
            else None
        )

    def _create_workers(self, clip_paths: list[Path]) -> WorkerPool:
        """Create Ray or local workers, which split long clips into chunks."""
        request = self._request
        if request.ray_address is not None:
            self._search.refresh_snapshot()  # Report a gallery that cannot be searched before the cluster is started.
            chunk_counts = compute_chunk_counts(clip_paths, int(self._ray_cluster.cluster_resources().get("CPU", 1)))
            return ChunkingWorkerPool(
                RayWorkerPool(self._ray_cluster, self._pack, request.decoder, request.device), chunk_counts
            )
        chunk_counts = compute_chunk_counts(clip_paths, count_cores())
        return ChunkingWorkerPool(
            LocalWorkerPool(self._pack, min(sum(chunk_counts.values()), count_cores())), chunk_counts
        )

    def _load_recordings(
        self, reader: RecordingReader, clip_paths: list[Path], pending_paths: set[Path]
    ) -> list[Recording]:
        """Return each clip's metadata.

        Only `pending_paths` are read from disk, because archives are large. The rest comes from the gallery.
        """
        request = self._request
        stored_recordings = (
            {recording.path: recording for recording in recordings.list_recordings(self._gallery).values()}
            if request.resume
            else {}
        )

        def load_recording(path: Path) -> Recording:
            if path not in pending_paths:
                return replace(stored_recordings.get(path.absolute(), Recording(path)), path=path)
            recording = replace(reader.read(path), upside_down=request.upside_down)
            return (
                replace(recording, start=RecordingStart(request.start_time, "given"))
                if request.start_time
                else recording
            )

        return list(map_in_order(load_recording, clip_paths, 2))

    def _create_scorer(self, clip_paths: list[Path]) -> "ReplayScorer | None":
        if not (request := self._request).truth_path:
            return None
        from edgeface.evaluation.scoring.scorer import ReplayScorer  # SciPy's statistics module is slow to import.

        return ReplayScorer(
            request.truth_path,
            clip_paths,
            self._search.snapshot,
            request.report_directory,
            request.demographic_groups_path,
        )

    def _create_annotator(self, clip_paths: list[Path]) -> "Annotator | None":
        if not (request := self._request).annotation_directory:
            return None
        from edgeface.reports.annotator import Annotator  # The annotator's fonts make this import slow.

        return Annotator(request.annotation_directory, clip_paths, request.upside_down, request.input_paths)


def run_console_search(
    search: "SearchJob",
    gallery_path: Path,
    pack_reference: PathLike | None,
    models_directory: PathLike | None,
    device: Device,
) -> None:
    """Run a `search` that an administrator started in the console, and update its progress and counts."""

    def count_candidate(event: Event) -> None:
        search.candidate_count += event.final and bool(event.candidates)

    request = ReplayRequest(
        input_paths=search.roots,
        people=search.people,
        thorough=search.thorough,
        resume=True,
        conventions=search.conventions,
        pack_reference=pack_reference,
        models_directory=models_directory,
        device=device,
        on_event=count_candidate,
        progress=partial(setattr, search, "progress"),
        stop_event=search.stop_event,
        operator=search.operator,
    )
    with closing(ReplayJob(gallery_path, request)) as job:
        result = job.search_clips(search.clips, [])
    start_time_warnings = [
        f"{Path(source).name}: {recording.start.note}"
        for source, recording in result.recordings.items()
        if recording.start.note
    ]
    search.new_candidate_count, search.problems, search.start_time_warnings = (
        len(result.new),
        search.problems + result.problems,
        start_time_warnings,
    )


def _has_active_candidate(gallery: Gallery, event: Event) -> bool:
    """Return whether the top candidate of `event` has neither expired nor been removed since the search."""
    return bool(event.candidates) and event.candidates[0].person in resolve_current_names(
        gallery, event, gallery.get_revision()
    )
