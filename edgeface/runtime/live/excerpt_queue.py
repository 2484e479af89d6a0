"""The queue of a live run's excerpts. It is in the main process, so an excerpt outlasts its camera and its worker."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from edgeface.common.child_process import lower_priority, release_free_memory
from edgeface.common.errors import InputError, describe_error
from edgeface.common.parallel import ProcessPoolFunction, count_cores
from edgeface.inference.packs import Pack
from edgeface.media.streams.packet_buffer import BufferedPacket, EncodedVideo
from edgeface.recognition.events import Event
from edgeface.recognition.results import Recognition
from edgeface.runtime.messages import ExcerptFootage, ExcerptReady
from edgeface.runtime.source_state import SourceState

if TYPE_CHECKING:
    from edgeface.redaction.excerpt_renderer import Excerpt

MAX_PENDING_BYTES = 256 << 20  # Limit on the footage of all cameras that waits to be rendered.
SHUTDOWN_TIMEOUT_SECONDS = 60.0  # A run that is stopped spends at most this long on its remaining excerpts.
RENDER_TIMEOUT_SECONDS = 600.0  # A renderer that takes longer than this for one excerpt is considered hung.
_MAX_RENDER_ATTEMPTS = 3
_SHUTDOWN_POLL_SECONDS = 0.05
_NICENESS = 3  # A renderer gets half a camera's CPU time, so cameras have priority and an excerpt cannot starve.
_CORES_PER_RENDERER = 4  # Concurrent renderers are limited, because each uses as much memory as two cameras.

_RenderInput = tuple[EncodedVideo, Event, tuple[bytes, ...]]  # The footage, the event and its JPEG crops.


@dataclass(eq=False)
class _ExcerptJob:
    """One excerpt, from its request until it is stored or reported as missing."""

    source: SourceState
    cut_key: tuple[str, float]  # The `encounter_id` and `best_shot_time` of its `ExcerptFootage` messages.
    event: Event
    crops: tuple[bytes, ...]
    video: EncodedVideo | None = None
    is_collecting: bool = True  # True while the worker may send more footage.
    attempt_count: int = 0
    future: "Future[Excerpt] | None" = None  # Set while a renderer has the job.
    render_deadline: float = 0


class ExcerptQueue:
    """Collects each excerpt's footage, and has low-priority child processes redact it in the order of the requests.

    Every request ends in one call of `on_ready` or `on_missing`, on the caller's thread. `on_missing` receives the
    source, and a message that gives the reason.
    """

    def __init__(
        self, pack: Pack, on_ready: Callable[[ExcerptReady], None], on_missing: Callable[[SourceState, str], None]
    ) -> None:
        self._on_ready, self._on_missing = on_ready, on_missing
        self._jobs: list[_ExcerptJob] = []
        # The packets that `_jobs` hold. Overlapping excerpts of a source share them, so each is counted once.
        self._packets: dict[tuple[SourceState, int, float], BufferedPacket] = {}
        self._pending_bytes = 0
        self._max_renderer_count = max(count_cores() // _CORES_PER_RENDERER, 1)
        self._executor = ThreadPoolExecutor(self._max_renderer_count)
        self._render = ProcessPoolFunction(partial(_create_render_function, pack))

    @property
    def pending_count(self) -> int:
        return len(self._jobs)

    def request_excerpt(
        self, source: SourceState, recognition: Recognition, event: Event, crops: tuple[bytes, ...]
    ) -> None:
        """Queue the excerpt of `event`. The worker sends the footage directly after `recognition`."""
        cut_key = recognition.encounter_id, recognition.best_sample.observation.time
        self._jobs.append(_ExcerptJob(source, cut_key, event, crops))

    def add_footage(self, source: SourceState, footage: ExcerptFootage) -> None:
        """Append `footage` to its job. It is discarded if there is none, as when the candidate has been removed."""
        for job in self._get_collecting_jobs(source):
            if job.cut_key != (footage.encounter_id, footage.best_shot_time):
                continue
            packets = {_get_packet_key(source, packet): packet for packet in footage.video.packets}
            added_bytes = sum(len(packet.data) for key, packet in packets.items() if key not in self._packets)
            if self._pending_bytes + added_bytes > MAX_PENDING_BYTES:
                self._end_collection(job, f"more than {MAX_PENDING_BYTES >> 20} MiB of video would be waiting")
                continue
            self._pending_bytes += added_bytes
            shared_packets = tuple(self._packets.setdefault(key, packet) for key, packet in packets.items())
            if shared_packets:
                job.video = replace(footage.video, packets=(job.video.packets if job.video else ()) + shared_packets)
            if footage.is_complete:
                self._end_collection(job, "its video had already left the camera's buffer")

    def end_footage(self, source: SourceState) -> None:
        """Make the excerpts of `source` from the footage received so far. Call it when its connection ends."""
        for job in self._get_collecting_jobs(source):
            self._end_collection(job, "its worker ended before it sent any video")

    def expire_requests(self, source: SourceState) -> None:
        """Report the requests of `source` that have no footage. Call it when the worker has sent later progress."""
        for job in self._get_collecting_jobs(source):
            if not job.video:
                self._drop_job(job, "its worker sent no video for it")

    def poll_renderers(self) -> None:
        """Deliver the finished excerpts, and start rendering the next ones. Call it frequently."""
        for job in list(self._jobs):
            if job.future and job.future.done():
                self._finish_attempt(job, job.future)
            elif job.future and time.monotonic() > job.render_deadline:
                self._render.close()  # The attempt then fails, and is retried.
        ready_jobs = [job for job in self._jobs if not job.is_collecting]
        free_renderer_count = self._max_renderer_count - sum(bool(job.future) for job in ready_jobs)
        for job in [job for job in ready_jobs if not job.future][:free_renderer_count]:
            assert job.video
            job.future = self._executor.submit(self._render, (job.video, job.event, job.crops))
            job.attempt_count, job.render_deadline = job.attempt_count + 1, time.monotonic() + RENDER_TIMEOUT_SECONDS
        if not ready_jobs:  # Renderers exist only while there is work, because candidates are rare and models large.
            self._render.close()

    def close(self, on_wait: Callable[[], None]) -> None:
        """Render the remaining excerpts until the timeout, and report the rest. `on_wait` is called frequently."""
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        try:
            for source in {job.source for job in self._jobs}:
                self.end_footage(source)
            while self._jobs and time.monotonic() < deadline:
                on_wait()
                self.poll_renderers()
                time.sleep(_SHUTDOWN_POLL_SECONDS)
        finally:
            self._render.close()
            self._executor.shutdown(wait=False, cancel_futures=True)
            for job in list(self._jobs):
                self._drop_job(job, "the run stopped before it was made")

    def _get_collecting_jobs(self, source: SourceState) -> list[_ExcerptJob]:
        return [job for job in self._jobs if job.source is source and job.is_collecting]

    def _end_collection(self, job: _ExcerptJob, reason: str) -> None:
        """Make `job` ready with the footage that it has. If it has none, report it as missing because of `reason`."""
        job.is_collecting = False
        if not job.video:
            self._drop_job(job, reason)

    def _finish_attempt(self, job: _ExcerptJob, future: "Future[Excerpt]") -> None:
        """Deliver the result of `future`. If the renderer failed and the footage is not at fault, requeue `job`."""
        job.future = None
        if not (error := future.exception()):
            self._remove_job(job)
            self._on_ready(ExcerptReady(job.event.id, *future.result()))
        elif isinstance(error, InputError) or job.attempt_count >= _MAX_RENDER_ATTEMPTS:
            self._drop_job(job, describe_error(error))

    def _drop_job(self, job: _ExcerptJob, reason: str) -> None:
        self._remove_job(job)
        self._on_missing(job.source, f"candidate {job.event.id} has no excerpt, because {reason}")

    def _remove_job(self, removed_job: _ExcerptJob) -> None:
        """Remove `removed_job`, and release the packets that no other job holds."""
        self._jobs.remove(removed_job)
        self._packets = {
            _get_packet_key(job.source, packet): packet
            for job in self._jobs
            if job.video
            for packet in job.video.packets
        }
        self._pending_bytes = sum(len(packet.data) for packet in self._packets.values())


def _get_packet_key(source: SourceState, packet: BufferedPacket) -> tuple[SourceState, int, float]:
    """Return a unique key for `packet`. Its time is included because sequence numbers restart at a reconnection."""
    return source, packet.sequence_number, packet.time


def _create_render_function(pack: Pack) -> Callable[[_RenderInput], "Excerpt"]:
    """Initialise a renderer process, and return the function that makes one excerpt."""
    lower_priority(_NICENESS)
    from edgeface.redaction.excerpt_renderer import ExcerptRenderer, ExcerptSubject

    renderer = ExcerptRenderer(pack)
    release_free_memory()

    def render_excerpt(render_input: _RenderInput) -> "Excerpt":
        video, event, crops = render_input
        return renderer.render_from_buffer(video, ExcerptSubject(event, crops))

    return render_excerpt
