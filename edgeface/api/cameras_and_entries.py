"""The API for managing a live run's cameras, and for listing review queue entries with their outcomes."""

from dataclasses import dataclass, replace
from datetime import date, timezone
from pathlib import Path
from typing import Literal, cast, get_args

from edgeface.api.common import PathLike
from edgeface.common.datetimes import parse_zone
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.gallery import cameras
from edgeface.gallery.people import find_people_by_case, find_person
from edgeface.media.streams.camera import Camera
from edgeface.recognition.events import EntryState, ReviewState
from edgeface.review import entries, outcomes
from edgeface.runtime.live.settings import read_settings, resolve_cameras
from edgeface.storage.database import open_gallery

_ENTRY_BATCH_SIZE = 500  # Entries are read in batches, so that a long read does not block writers.


@dataclass(frozen=True)
class ListedCamera:
    """A camera as `list_cameras` returns it."""

    name: str
    address: str  # The address excludes the password.
    listed_in: Literal["gallery", "settings"]


def add_camera(
    name: str, source: str, gallery: PathLike | None = None, *, config: PathLike | None = None, **settings: object
) -> None:
    """Add a camera, which an active `run` starts using at once. `settings` are the keys of a [[camera]] table."""
    gallery_path, configured_cameras = _read_gallery_path_and_cameras(gallery, config)
    source = source if "://" in source or not Path(source).exists() else str(Path(source).absolute())
    new_camera = cameras.parse_camera({**settings, "name": name, "source": source})
    if any(camera.label == name for camera in configured_cameras):
        raise EdgefaceError(f"the settings file has a camera named {name} already")
    with open_gallery(gallery_path) as store:
        cameras.add_camera(store, new_camera)


def remove_camera(name: str, gallery: PathLike | None = None, *, config: PathLike | None = None) -> None:
    """Remove a camera that `add_camera` added. Each of its open encounters gets a final event."""
    with open_gallery(_read_gallery_path_and_cameras(gallery, config)[0]) as store:
        cameras.remove_camera(store, name)


def list_cameras(gallery: PathLike | None = None, *, config: PathLike | None = None) -> list[ListedCamera]:
    """Return the cameras of the settings file `config`, if any, followed by those stored in the gallery."""
    gallery_path, configured_cameras = _read_gallery_path_and_cameras(gallery, config)
    with open_gallery(gallery_path) as store:
        stored_cameras = [
            ListedCamera(camera.label, camera.address, "gallery") for camera in cameras.load_cameras(store)
        ]
    return [ListedCamera(camera.label, camera.address, "settings") for camera in configured_cameras] + stored_cameras


def list_entries(
    gallery: PathLike,
    *,
    state: str | None = None,
    person: str | None = None,
    case: str | None = None,
    since: date | None = None,
    until: date | None = None,
    time_zone: str | None = None,
) -> list[EntryState]:
    """Return the review queue entries that match the filters, in chronological order.

    `since` and `until` are recording dates in `time_zone`.
    """
    if state and state not in get_args(ReviewState):
        raise UsageError(f"--state is one of {', '.join(get_args(ReviewState))}; not {state!r}")
    selection = entries.EntryFilter(cast(ReviewState, state) or "all", since=since, until=until)
    with open_gallery(gallery) as store:
        if person:
            selection = replace(selection, person_id=find_person(store, person).id)
        case_person_ids = {case_person.id for case_person in find_people_by_case(store, case)} if case else None
        entry_ids = entries.select_entry_ids(
            store, selection, "", zone=parse_zone(time_zone) if time_zone else timezone.utc
        )[0][::-1]
        entry_states = [
            entry
            for offset in range(0, len(entry_ids), _ENTRY_BATCH_SIZE)
            for entry in outcomes.load_entry_states(store, entry_ids[offset : offset + _ENTRY_BATCH_SIZE])
        ]
    return [
        entry
        for entry in entry_states
        if selection.person_id in ("", entry.person_id) and (not case_person_ids or entry.person_id in case_person_ids)
    ]


def _read_gallery_path_and_cameras(gallery: PathLike | None, config: PathLike | None) -> tuple[Path, list[Camera]]:
    """Return the gallery's path, from `gallery` or else from `config`, and the cameras that `config` defines."""
    settings = read_settings(Path(config) if config else None, {"gallery": gallery})
    return settings.gallery_path, resolve_cameras(settings, [], False)[0]
