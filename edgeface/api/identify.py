"""The API for searching photos."""

from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from edgeface.api.common import EventCallback, PathLike, Paths, Result, to_path_list
from edgeface.common.options import DEFAULT_FPIR, Device, check_fpir
from edgeface.common.parallel import ProcessPoolFunction, ProgressCallback, map_inputs, should_use_processes
from edgeface.inference.devices import use_device
from edgeface.media.file_discovery import PHOTO_SUFFIXES, expand_paths
from edgeface.runtime.output.search_audit import log_search
from edgeface.runtime.photo_search import create_file_inspector, search_photo
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery
from edgeface.vision.embedder import Embedder


def identify(
    photos: Paths,
    gallery: PathLike,
    *,
    fpir: float = DEFAULT_FPIR,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    on_event: EventCallback | None = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Search `gallery` for every face in `photos`. Only an audit record is stored."""
    check_fpir(fpir)
    photo_paths, problems = expand_paths(to_path_list(photos), PHOTO_SUFFIXES)
    with closing(Gallery(Path(gallery))) as store:
        search = GallerySearch(store, use_device(store.resolve_pack(pack, models), device), fpir, "photo")
        log_search(search, photo_paths)
    events, create_inspector, embedder = [], partial(create_file_inspector, search.pack), Embedder(search.pack)
    use_processes = search.pack.holds_gil and should_use_processes(len(photo_paths))
    with (
        closing(ProcessPoolFunction(create_inspector))
        if use_processes
        else nullcontext(create_inspector()) as inspect_photo
    ):
        for photo_events in map_inputs(
            lambda path: search_photo(inspect_photo(path), search, embedder), photo_paths, problems, progress
        ):
            for event in photo_events:
                events.append(event)
                if on_event:
                    on_event(event)
    return Result(events, problems, not_searched=dict(search.snapshot.excluded_people))
