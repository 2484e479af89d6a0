"""The API for searching recorded clips."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

from edgeface.api.common import EventCallback, PathLike, Paths, Result, to_path_list, to_string_list
from edgeface.api.replay_job import ReplayJob, ReplayRequest
from edgeface.common.datetimes import validate_start_time
from edgeface.common.errors import UsageError
from edgeface.common.options import DEFAULT_FPIR, Decoder, Device
from edgeface.common.parallel import ProgressCallback
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths
from edgeface.media.metadata.recording import Conventions


def replay(
    clips: Paths,
    gallery: PathLike,
    *,
    fpir: float = DEFAULT_FPIR,
    person: str | Sequence[str] = (),
    publish: str | None = None,
    keys: PathLike | None = None,
    truth: PathLike | None = None,
    report: PathLike | None = None,
    groups: PathLike | None = None,
    annotate: PathLike | None = None,
    thorough: bool = False,
    resume: bool = False,
    watch: bool = False,
    ray: str | None = None,
    time_zone: str | None = None,
    name_pattern: str | Sequence[str] = (),
    local_tags: bool = False,
    start_time: datetime | None = None,
    upside_down: bool = False,
    decoder: Decoder = "cpu",
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    on_event: EventCallback | None = None,
    on_batch: Callable[[Result], None] | None = None,
    progress: ProgressCallback | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Search recorded `clips` for the people in `gallery`, as fast as the machine allows.

    With `truth`, error rates are measured and no sightings are stored.
    With `person`, only those people are reported as candidates, at the threshold of the whole gallery.
    With `annotate`, each clip is then copied to that directory, with its candidates boxed and other faces blurred.
    With `thorough`, every analysis step is decoded and scanned, which detects faces visible for under a second.
    With `resume`, clips that a previous replay finished are not read again, and their stored events are returned.
    With `watch`, clips are searched as they arrive until `stop` is set, and `on_batch` receives each result.
    """
    input_paths = to_path_list(clips)
    request = ReplayRequest(
        input_paths=[Path(path) for path in input_paths],
        fpir=fpir,
        people=to_string_list(person),
        publish_endpoint=publish,
        keys_directory=Path(keys) if keys else None,
        truth_path=Path(truth) if truth else None,
        report_directory=Path(report) if report else None,
        demographic_groups_path=Path(groups) if groups else None,
        annotation_directory=Path(annotate) if annotate else None,
        thorough=thorough,
        resume=resume or watch,
        ray_address=ray,
        conventions=Conventions.from_options(time_zone, to_string_list(name_pattern), local_tags),
        start_time=start_time and validate_start_time(start_time),
        upside_down=upside_down,
        decoder=decoder,
        pack_reference=pack,
        models_directory=models,
        device=device,
        on_event=on_event,
        progress=progress,
        stop_event=stop or threading.Event(),
    )
    if watch and (start_time or not all(path.is_dir() for path in request.input_paths)):
        raise UsageError("--watch takes directories that exist, and no --start-time")
    with closing(ReplayJob(Path(gallery), request)) as job:
        return job.watch_directories(on_batch) if watch else job.search_clips(*expand_paths(input_paths, CLIP_SUFFIXES))
