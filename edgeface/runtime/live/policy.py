"""The live policy, which keeps a worker on every source that sends video and emits each event immediately."""

import logging
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import count
from pathlib import Path

from edgeface.bus.events import SourceHealth, Status
from edgeface.common.display_text import append_video_stream
from edgeface.common.options import Decoder
from edgeface.common.parallel import ProgressCallback
from edgeface.media.decoding.video_streams import StreamSelection, select_video_streams
from edgeface.media.metadata.recording import Recording
from edgeface.media.streams.camera import Camera
from edgeface.recognition.results import Recognition
from edgeface.runtime.live.camera_registry import CameraRegistry
from edgeface.runtime.live.excerpt_queue import ExcerptQueue
from edgeface.runtime.live.live_source import LiveSource
from edgeface.runtime.live.monitor import ServiceMonitor
from edgeface.runtime.live.prober import CameraProber
from edgeface.runtime.live.reloader import GalleryReloader
from edgeface.runtime.live.settings import MAX_ACTIVE_SOURCES
from edgeface.runtime.live.systemd import notify_systemd
from edgeface.runtime.messages import (
    Assignment,
    ExcerptFootage,
    FramesProcessed,
    SourceEnded,
    SourceLost,
    SourceStarted,
    WorkerDied,
    WorkerMessage,
)
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.source_state import SourceState
from edgeface.runtime.supervisor import WorkerPool
from edgeface.runtime.workers.local_pool import LocalWorkerPool
from edgeface.storage.validation import escape_invalid_bytes

MAX_UNPROBED_CAMERAS = 8  # Up to this many new cameras get workers immediately, which is faster than probing first.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveComponents:
    """The components that `LivePolicy` depends on."""

    search: GallerySearch
    sink: EventSink
    pool: LocalWorkerPool
    prober: CameraProber
    camera_registry: CameraRegistry
    reloader: GalleryReloader
    monitor: ServiceMonitor


class LivePolicy:
    """The policy of `run`. When a source exceeds the restart limit, a camera is suspended and a file is abandoned."""

    def __init__(
        self, components: LiveComponents, decoder: Decoder, runs_indefinitely: bool, progress: ProgressCallback | None
    ) -> None:
        self._components = components
        self._search = components.search
        self._sink = components.sink
        self._pool = components.pool
        self._decoder: Decoder = decoder
        self._runs_indefinitely, self._progress = runs_indefinitely, progress
        self.sources: dict[int, SourceState] = {}
        self._live_sources, self._source_ids = dict[int, LiveSource](), count()
        self._started_streams: set[tuple[str, StreamSelection]] = set()  # Started video streams, by file checksum.
        self._removed_frame_count = self._removed_shed_count = 0  # Totals of the sources that have been removed.
        self._excerpts = ExcerptQueue(self._search.pack, self._sink.store_excerpt, self._report_missing_excerpt)
        self._pool.set_index(self._search.snapshot)
        self._sync_cameras()

    @property
    def is_finished(self) -> bool:
        return not self._runs_indefinitely and all(source.has_ended for source in self.sources.values())

    @property
    def frame_totals(self) -> tuple[int, int]:
        """The numbers of frames received and shed since the run started."""
        source_counters = [source.counters for source in self.sources.values()]
        return self._removed_frame_count + sum(
            counters.frame_count for counters in source_counters
        ), self._removed_shed_count + sum(counters.shed_count for counters in source_counters)

    def schedule_work(self, pool: WorkerPool) -> None:
        self._sync_cameras()
        for source_id, probe_result in self._components.prober.poll_results():
            if (live_source := self._live_sources[source_id]).phase == "probed" and probe_result == "sending":
                live_source.phase, live_source.lost_since = "waiting", time.monotonic()
            elif live_source.phase == "probed" and isinstance(probe_result, SourceLost):
                self._handle_no_video(source_id, probe_result)
        self._assign_workers()
        self._sync_gallery()
        self._excerpts.poll_renderers()
        self._sink.serve_subscribers(self._report_health)
        if (
            self._progress
            and not self._runs_indefinitely
            and all(source.start_message.duration_seconds for source in self.sources.values())
        ):
            fractions = (
                live_source.elapsed_seconds / (live_source.state.start_message.duration_seconds or 1)
                for live_source in self._live_sources.values()
            )
            self._progress(min([1.0, *fractions]))

    def handle_message(self, source_id: int, message: WorkerMessage | WorkerDied) -> None:
        live_source = self._live_sources[source_id]
        if isinstance(message, WorkerDied) and live_source.phase == "releasing":
            self._start_probing(source_id)
        elif isinstance(message, WorkerDied | SourceEnded) and live_source.phase == "leaving":
            self._remove_source(source_id)
        elif isinstance(message, WorkerDied):
            self._apply_message(source_id, live_source.schedule_restart(f"its worker {message.cause}"))
        elif isinstance(message, SourceLost) and live_source.check_idle_timeout():
            self._handle_no_video(source_id, message)
            if live_source.phase == "working":
                live_source.phase = "releasing"
                self._pool.release_worker(source_id)
        else:
            self._apply_message(source_id, message)
        if isinstance(message, WorkerDied | SourceLost | SourceEnded):
            self._excerpts.end_footage(live_source.state)

    def handle_stop(self, source_id: int) -> None:
        if self.sources[source_id].state not in ("failed", "idle"):
            self._apply_message(source_id, SourceEnded())

    def finish_output(self) -> None:
        """Make the excerpts that are still pending. Heartbeats and catch-up requests are served meanwhile."""
        if pending_count := self._excerpts.pending_count:
            log.info("Making %d remaining excerpts before stopping", pending_count)
        self._excerpts.close(lambda: self._sink.serve_subscribers(self._report_health))

    def _sync_cameras(self) -> None:
        """Add and remove sources to match the camera registry."""
        if (cameras := self._components.camera_registry.poll_cameras()) is None:
            return
        listed_cameras = set(cameras)
        for source_id, live_source in list(self._live_sources.items()):
            if live_source.phase != "leaving" and live_source.camera not in listed_cameras:
                if not live_source.has_worker:
                    self._remove_source(source_id)
                    continue
                live_source.phase = "leaving"
                self._pool.release_worker(source_id)
        existing_cameras = {source.camera for source in self._live_sources.values() if source.phase != "leaving"}
        new_cameras = [camera for camera in dict.fromkeys(cameras) if camera not in existing_cameras]
        for camera in new_cameras:
            if camera.kind == "file":  # Each video stream is a source, so that they all play concurrently.
                for stream in select_video_streams(Path(camera.source)):
                    self._add_source(camera, stream)
                continue
            source_id = self._add_source(camera, StreamSelection())
            self._runs_indefinitely = True
            if len(new_cameras) > MAX_UNPROBED_CAMERAS:
                self._start_probing(source_id)

    def _add_source(self, camera: Camera, stream: StreamSelection) -> int:
        """Add a source that waits for a worker, and return its ID."""
        source_id, name = next(self._source_ids), append_video_stream(camera.label, stream.index)
        self.sources[source_id] = SourceState(name, self._search, video_stream=stream, event_source=camera.label)
        self._live_sources[source_id] = LiveSource(camera, self.sources[source_id])
        return source_id

    def _assign_workers(self) -> None:
        """Assign a worker to each waiting source that is due, up to `MAX_ACTIVE_SOURCES`."""
        now = time.monotonic()
        for source_id, live_source in [
            item
            for item in self._live_sources.items()
            if item[1].phase == "waiting" and item[1].next_assignment_time <= now
        ]:
            active_sources = [source for source in self._live_sources.values() if source.has_worker]
            if any(
                source.phase == "leaving" and source.camera.label == live_source.camera.label
                for source in active_sources
            ):
                continue  # The worker with this camera's previous settings may still have its port bound.
            if len(active_sources) < MAX_ACTIVE_SOURCES:
                live_source.phase = "working"
                assignment = Assignment(
                    live_source.camera,
                    self._decoder,
                    self._search.criteria,
                    True,
                    counters=live_source.state.counters,
                    stream_index=live_source.state.video_stream.index,
                )
                self._pool.assign_source(source_id, assignment)
            else:
                live_source.next_assignment_time = now + 1
                self._apply_message(
                    source_id,
                    SourceLost(f"not searched, because {MAX_ACTIVE_SOURCES} other cameras are, which is the limit"),
                )

    def _start_probing(self, source_id: int) -> None:
        self._live_sources[source_id].phase = "probed"
        self._components.prober.add_camera(source_id, self._live_sources[source_id].camera)

    def _handle_no_video(self, source_id: int, message: SourceLost) -> None:
        """Report a camera without video as lost, and then as idle if it has no other fault and is not `always_on`."""
        live_source = self._live_sources[source_id]
        is_idle = message.is_absent and not live_source.camera.always_on
        if not is_idle or live_source.state.state != "idle":
            self._apply_message(source_id, message)
        if is_idle:
            self._send_items(source_id, live_source.state.set_state("idle", None))

    def _remove_source(self, source_id: int) -> None:
        """Send the final events of a source's open encounters, and remove the source."""
        if not (source := self.sources[source_id]).has_ended:
            self._apply_message(source_id, SourceEnded())
        self._components.prober.remove_camera(source_id)
        self._components.monitor.remove_source(source.name)
        self._removed_frame_count = self._removed_frame_count + source.counters.frame_count
        self._removed_shed_count = self._removed_shed_count + source.counters.shed_count
        del self.sources[source_id], self._live_sources[source_id]

    def _sync_gallery(self) -> None:
        """Switch to the reloader's latest snapshot, and publish new review outcomes."""
        if (snapshot := self._components.reloader.snapshot) is not self._search.snapshot:
            is_new_gallery, self._search.snapshot = snapshot.stream != self._search.stream, snapshot
            if is_new_gallery:
                self._sink.begin_search(source.name for source in self.sources.values())
            self._pool.set_index(snapshot)
        self._sink.send_outcomes(*self._components.reloader.drain_outcomes())

    def _apply_message(self, source_id: int, message: WorkerMessage) -> None:
        """Update the source's state and metrics from `message`, and send the resulting events."""
        live_source, monitor = self._live_sources[source_id], self._components.monitor
        state = live_source.state
        if isinstance(message, SourceStarted):
            # A file's event IDs derive from its checksum, so a new worker or a copy of the file needs a random prefix.
            stream_key = (message.sha256, state.video_stream) if message.sha256 else None
            state.id_prefix = "" if stream_key and stream_key not in self._started_streams else uuid.uuid4().hex
            self._started_streams.update([stream_key] if stream_key else [])
            live_source.lost_since = None
            self._components.prober.remove_camera(source_id)
        elif isinstance(message, ExcerptFootage):
            self._excerpts.add_footage(state, message)
        elif isinstance(message, FramesProcessed):
            self._excerpts.expire_requests(state)
        elif isinstance(message, SourceEnded):
            live_source.phase = "over"
        self._send_items(source_id, state.handle_message(message))
        if isinstance(message, FramesProcessed):
            for stage, seconds in message.stage_seconds.items():
                monitor.stage_histogram.labels(stage).observe(seconds)
            live_source.on_demand = message.on_demand
            if message.arrival_time:
                live_source.delay_seconds = time.monotonic() - message.arrival_time
                monitor.delay_histogram.labels(escape_invalid_bytes(state.name)).observe(live_source.delay_seconds)

    def _send_items(self, source_id: int, items: Iterable[Recognition | Status]) -> None:
        for item in items:
            if isinstance(item, Status):
                self._send_status(item)
            else:
                self._send_recognition(source_id, item)

    def _send_status(self, status: Status) -> None:
        log_fields = {"source": status.source, "state": status.state, "detail": status.detail}
        text = ": ".join(filter(None, log_fields.values()))
        log.log(logging.WARNING if status.detail else logging.INFO, "%s", text, extra=log_fields)
        self._sink.send(status)

    def _report_missing_excerpt(self, source: SourceState, detail: str) -> None:
        """Log and publish why an excerpt was not made. `source` may have been removed since the request."""
        self._send_status(source.create_degraded_status(detail))

    def _send_recognition(self, source_id: int, recognition: Recognition) -> None:
        """Send the event for `recognition`, and request an excerpt if a camera's alert has a new top candidate."""
        live_source = self._live_sources[source_id]
        camera, is_file = live_source.camera, live_source.camera.kind == "file"
        # The start time is recomputed each time, because a device with no RTC battery sets its clock after startup.
        start_time = datetime.now(timezone.utc) - timedelta(seconds=live_source.elapsed_seconds)
        sighting = live_source.state.create_sighting(
            recognition, start_time, None if _is_unnamed_file(camera) else camera.label
        )
        recording = Recording(Path(camera.source), upside_down=camera.upside_down) if is_file else None
        self._sink.send(replace(sighting, recording=recording))
        event, excerpt_person = sighting.event, live_source.excerpt_person_by_alert.pop(sighting.event.id, "")
        if sighting.crops and not is_file and excerpt_person != event.candidates[0].person_id:
            self._excerpts.request_excerpt(live_source.state, recognition, event, sighting.crops)
        if not event.final:
            live_source.excerpt_person_by_alert[event.id] = event.candidates[0].person_id

    def _report_health(self) -> Sequence[SourceHealth]:
        """Report the sources' health to the monitor and to systemd, and return it for the heartbeat."""
        sources = [
            live_source.sample_health() for live_source in self._live_sources.values() if live_source.phase != "leaving"
        ]
        self._components.monitor.update_state(sources, self._sink.is_storing, len(self._search.index.person_names))
        notify_systemd(
            f"WATCHDOG=1\nSTATUS={sum(source.state == 'started' for source in sources)} of {len(sources)} sources"
        )
        return sources


def _is_unnamed_file(camera: Camera) -> bool:
    return camera.kind == "file" and camera.label == camera.source
