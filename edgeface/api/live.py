"""The API for live recognition on cameras."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from edgeface.api.common import MAX_RETAINED_EVENTS, EventCallback, PathLike, Paths, Result, to_path_list
from edgeface.bus.endpoints import get_default_endpoint
from edgeface.bus.publisher import Publisher
from edgeface.common.options import Decoder, Device
from edgeface.common.parallel import ProgressCallback
from edgeface.inference.devices import use_device
from edgeface.media.decoding.decoders import check_decoder
from edgeface.media.streams import srt
from edgeface.media.streams.camera import Camera
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.review.retention import run_periodic_purge
from edgeface.runtime.live.camera_registry import CameraRegistry
from edgeface.runtime.live.monitor import ServiceMonitor
from edgeface.runtime.live.policy import MAX_UNPROBED_CAMERAS, LiveComponents, LivePolicy
from edgeface.runtime.live.prober import CameraProber
from edgeface.runtime.live.reloader import GalleryReloader
from edgeface.runtime.live.settings import LiveSettings, read_settings, resolve_cameras
from edgeface.runtime.live.systemd import notify_systemd
from edgeface.runtime.output.callback import BackgroundCallbackDispatcher
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.supervisor import run_supervisor
from edgeface.runtime.workers.local_pool import LocalWorkerPool
from edgeface.storage.database import Gallery

_GALLERY_LOCK_TIMEOUT_SECONDS = 1.0  # Startup waits this long for another writer to unlock the gallery.

log = logging.getLogger(__name__)


def run(
    sources: Paths | Mapping[str, PathLike] = (),
    gallery: PathLike | None = None,
    *,
    config: PathLike | None = None,
    fpir: float | None = None,
    publish: str | None = None,
    keys: PathLike | None = None,
    metrics: int | None = None,
    upside_down: bool = False,
    decoder: Decoder | None = None,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device | None = None,
    on_event: EventCallback | None = None,
    progress: ProgressCallback | None = None,
    stop: threading.Event | None = None,
    reload: threading.Event | None = None,
) -> Result:
    """Monitor cameras, or play files in real time, and publish events as they occur.

    `sources` may be a dict keyed by name. If it is empty, the cameras from `add_camera` are also monitored. Setting
    `reload` reloads the cameras of `config`. The function returns when `stop` is set or, if every source is a file,
    when all have ended.
    """
    setting_overrides = {"gallery": gallery, "fpir": fpir, "publish": publish, "keys": keys, "metrics": metrics}
    setting_overrides |= {"decoder": decoder, "pack": pack, "models": models, "device": device}
    explicit_sources = sources if isinstance(sources, Mapping) else to_path_list(sources)
    config_path = Path(config) if config else None
    settings = read_settings(config_path, setting_overrides)
    gallery_path, (cameras, problems) = settings.gallery_path, _resolve_cameras(settings, explicit_sources, upside_down)
    check_decoder(settings.decoder)
    runs_until_stopped = any(camera.kind != "file" for camera in cameras) or not (explicit_sources or settings.camera)
    endpoint = settings.publish or get_default_endpoint()

    def reload_cameras() -> list[Camera]:
        new_settings = read_settings(config_path, setting_overrides)
        if changed_keys := [key for key, value in new_settings if key != "camera" and value != getattr(settings, key)]:
            log.warning("Only cameras are reloaded; start `run` again for %s", ", ".join(changed_keys))
        new_cameras, reload_problems = _resolve_cameras(new_settings, explicit_sources, upside_down)
        for problem in reload_problems:
            log.error(problem)
        return new_cameras

    # An indefinite run logs its problems now, because it may not return its result for a long time.
    for problem in problems if runs_until_stopped else []:
        log.error(problem)

    stop = stop or threading.Event()
    with ExitStack() as stack:
        callback = on_event and stack.enter_context(closing(BackgroundCallbackDispatcher(on_event, problems, stop)))
        publisher = stack.enter_context(closing(Publisher(endpoint, settings.keys)))
        monitor = stack.enter_context(closing(ServiceMonitor(settings.metrics)))
        store = stack.enter_context(closing(Gallery(gallery_path)))
        selected_pack = use_device(store.resolve_pack(settings.pack, settings.models), settings.device)
        workers = stack.enter_context(
            closing(LocalWorkerPool(selected_pack, len(cameras) * (len(cameras) <= MAX_UNPROBED_CAMERAS)))
        )
        if not workers.capacity:  # No worker loads the models until a camera sends, so report a load error now.
            PipelineModels.load(selected_pack)
        search = GallerySearch(
            store, selected_pack, settings.fpir, "live", allow_empty=runs_until_stopped, use_shared_memory=True
        )
        if not search.index.person_names and not search.snapshot.excluded_people:
            log.warning("Nobody is enrolled yet")
        store.set_lock_timeout(_GALLERY_LOCK_TIMEOUT_SECONDS)
        stack.enter_context(run_periodic_purge(store))
        writer = stack.enter_context(closing(SightingWriter(search, problems)))
        sink = EventSink(search, writer, publisher, callback, MAX_RETAINED_EVENTS if runs_until_stopped else None)
        reloader = stack.enter_context(closing(GalleryReloader(search)))
        prober = stack.enter_context(closing(CameraProber()))

        def get_gallery_cameras() -> Sequence[Camera]:
            """Return the cameras from `add_camera`, if this run is the one that monitors them."""
            return (
                reloader.cameras
                if reloader.cameras and runs_until_stopped and not explicit_sources and writer.try_claim_cameras()
                else ()
            )

        roster = CameraRegistry(cameras, reload_cameras, reload or threading.Event(), get_gallery_cameras, sink)
        components = LiveComponents(search, sink, workers, prober, roster, reloader, monitor)
        policy = LivePolicy(components, settings.decoder, runs_until_stopped, progress)
        log.info("Publishing on %s", endpoint, extra={"endpoint": endpoint, "stream": search.stream})
        sink.begin_search(source.name for source in policy.sources.values())
        notify_systemd("READY=1")
        run_supervisor(policy, workers, stop)
        notify_systemd("STOPPING=1")
    problems += [source.detail for source in policy.sources.values() if source.state == "failed" and source.detail]
    return Result(list(sink.events), problems, *policy.frame_totals, not_searched=dict(search.snapshot.excluded_people))


def _resolve_cameras(
    settings: LiveSettings, sources: Sequence[PathLike] | Mapping[str, PathLike], upside_down: bool
) -> tuple[list[Camera], list[str]]:
    """Return the cameras of `settings` and `sources`, and any problems. Load libsrt early if a camera needs it."""
    cameras, problems = resolve_cameras(settings, sources, upside_down)
    if any(camera.kind == "srt" for camera in cameras):
        srt.load_libsrt()
    return cameras, problems
