"""A clip's start time, location and camera, from its file name, its tags and its directory."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path

from edgeface.common.checksum import get_stat_signature
from edgeface.common.datetimes import parse_zone
from edgeface.common.errors import InputError, UsageError
from edgeface.media.decoding.container import Container
from edgeface.media.decoding.video_streams import StreamSelection, select_video_streams
from edgeface.media.metadata.clip_names import (
    ParsedClipName,
    compile_name_pattern,
    get_previous_segment_path,
    is_later_gopro_chapter,
    parse_clip_name,
)
from edgeface.media.metadata.start_time import TAG_TOLERANCE_SECONDS, RecordingStart, TagTime, resolve_start_time

MAX_CAMERA_NAME_LENGTH = 100
_MAX_CLOCK_LEAD_SECONDS = 2 * 86400  # A camera's clock may be this far ahead of this machine's, including time zones.
_ISO_6709_PATTERN = re.compile(
    r"([+-]\d\d)(\d\d)?(\d\d)?(\.\d+)?([+-]\d{3})(\d\d)?(\d\d)?(\.\d+)?(?:[+-][\d.]+)?(?:CRS.*)?/?"
)
_APPLE_TAG_PREFIX = "com.apple.quicktime."
# GoPro firmware up to the HERO10's has no time zone setting, and so writes local time.
_LOCAL_TIME_FIRMWARE_PATTERN = re.compile(r"(HD\d|H1[89]|H2[01])\.\d\d\.")
_SERIAL_TAGS = ("camera", "camera_id", "device_id", "serial", "serial_number", "camera_serial_number")
_MODEL_TAGS = ("model", f"{_APPLE_TAG_PREFIX}model", "com.android.model")
# Directories with these names group clips by something other than the camera.
_GENERIC_DIRECTORY_PATTERN = re.compile(
    r"dcim|\d{3}[a-z_]{5}|(video|movie|clip|recording|file|export|upload)s?|media|footage|normal|event"
    r"|(19|20)\d\d([-_. ]?\d\d){0,2}([-_ T].*)?|\d\d?([-_.]\d\d?[-_.]\d{2,4})?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Recording:
    """A clip's metadata: its camera, start time, duration in seconds and location."""

    path: Path
    camera: str | None = None
    start: RecordingStart = field(default_factory=RecordingStart)
    duration: float | None = None
    location: tuple[float, float] | None = None  # The location is (latitude, longitude) in degrees.
    upside_down: bool = False
    stamp: str | None = None  # The stamp is the file's `get_stat_signature`.


@dataclass(frozen=True)
class Conventions:
    """The user's options for how their cameras name and tag files: `--time-zone`, `--name-pattern`, `--local-tags`."""

    zone: tzinfo | None = None
    patterns: tuple[str, ...] = ()
    local_tags: bool = False

    @classmethod
    def from_options(cls, zone: str | None, patterns: Sequence[str], local_tags: bool) -> "Conventions":
        """Parse the options, and raise UsageError if they are invalid."""
        if local_tags and not zone:
            raise UsageError("--local-tags needs --time-zone")
        for pattern in patterns:
            compile_name_pattern(pattern)
        return cls(parse_zone(zone) if zone else None, tuple(patterns), local_tags)


@dataclass(frozen=True)
class _ClipMetadata:
    """The metadata in one clip's header and file name."""

    tags: Mapping[str, str]
    duration: float | None
    tag_time: TagTime | None
    parsed_name: ParsedClipName
    max_valid_time: datetime
    video_stream_count: int


class RecordingReader:
    """Reads the metadata of clips under `root_directories`. It opens each clip once, and caches the result."""

    def __init__(self, conventions: Conventions, root_directories: Sequence[Path] = ()) -> None:
        self._conventions, self._root_directories = conventions, set(root_directories)
        self._patterns = [compile_name_pattern(pattern) for pattern in conventions.patterns]
        self._metadata_cache: dict[Path, _ClipMetadata] = {}

    def read(self, path: Path) -> Recording:
        """Return the clip's metadata. The camera is from its name, or else its serial tag, directory or model tag."""
        signature, metadata = get_stat_signature(path), self._get_metadata(path)
        serial, model = (_get_first_tag(metadata.tags, tag_names) for tag_names in (_SERIAL_TAGS, _MODEL_TAGS))
        camera = metadata.parsed_name.camera or serial or self._find_camera_directory(path) or model
        location = _parse_location(
            _get_first_tag(metadata.tags, ("location", f"{_APPLE_TAG_PREFIX}location.iso6709")) or ""
        )
        return Recording(path, camera, self._resolve_start(path), metadata.duration, location, stamp=signature)

    def select_streams(self, path: Path) -> list[StreamSelection]:
        """Return the video streams to search in the clip. A clip with a single stream is not opened again."""
        return select_video_streams(path) if self._get_metadata(path).video_stream_count > 1 else [StreamSelection()]

    def _resolve_start(self, path: Path) -> RecordingStart:
        """Return the clip's start. A segment that has its whole recording's time starts where the previous one ends."""
        first_path, elapsed_seconds = path, 0.0
        while (
            (previous_path := get_previous_segment_path(first_path))
            and previous_path.is_file()
            and self._is_continuation(previous_path, first_path)
        ):
            first_path = previous_path
            elapsed_seconds = elapsed_seconds + (self._get_metadata(previous_path).duration or 0)
        if is_later_gopro_chapter(first_path) and not (previous_path and previous_path.is_file()):
            return RecordingStart(
                note="it is a later chapter, whose tag may be the first one's; put them in one folder"
            )
        metadata = self._get_metadata(first_path)
        start = resolve_start_time(
            metadata.parsed_name,
            metadata.tag_time,
            metadata.duration or 0,
            self._conventions.zone,
            metadata.max_valid_time,
        )
        if elapsed_seconds and start.time:
            return replace(start, time=start.time + timedelta(seconds=elapsed_seconds), source="segment")
        return start

    def _is_continuation(self, previous_path: Path, path: Path) -> bool:
        """Return whether the names and tags confirm that the segment at `path` continues the one at `previous_path`."""
        previous_metadata, metadata = self._get_metadata(previous_path), self._get_metadata(path)
        if (
            not previous_metadata.duration
            or previous_metadata.parsed_name != metadata.parsed_name
            or not (metadata.parsed_name.time or is_later_gopro_chapter(path))
        ):
            return False
        if not previous_metadata.tag_time or not metadata.tag_time:
            return previous_metadata.tag_time == metadata.tag_time
        interval_seconds = (metadata.tag_time.time - previous_metadata.tag_time.time).total_seconds()
        return any(
            abs(interval_seconds - expected_seconds) <= TAG_TOLERANCE_SECONDS
            for expected_seconds in (0, previous_metadata.duration, metadata.duration or 0)
        )

    def _get_metadata(self, path: Path) -> _ClipMetadata:
        if path not in self._metadata_cache:
            tags, duration, now, stream_count = dict[str, str](), None, time.time(), 0
            # If the clip cannot be opened, the search reports the error.
            with suppress(InputError, OSError), closing(Container(path, None)) as container:
                tags, duration, now = container.tags, container.duration, max(now, path.stat().st_mtime)
                stream_count = len(container.video_streams)
            max_valid_time = datetime.fromtimestamp(now + _MAX_CLOCK_LEAD_SECONDS, timezone.utc)
            self._metadata_cache[path] = _ClipMetadata(
                tags,
                duration,
                self._parse_tag_time(tags),
                parse_clip_name(path, self._patterns),
                max_valid_time,
                stream_count,
            )
        return self._metadata_cache[path]

    def _parse_tag_time(self, tags: Mapping[str, str]) -> TagTime | None:
        """Return the creation time in `tags`. Apple's tag is preferred: it has a UTC offset, and survives an export."""
        with suppress(KeyError, ValueError, OverflowError):
            apple_time = datetime.strptime(tags[f"{_APPLE_TAG_PREFIX}creationdate"], "%Y-%m-%dT%H:%M:%S%z")
            return TagTime(apple_time.astimezone(timezone.utc).replace(tzinfo=None), is_local=False)
        with suppress(KeyError, ValueError):
            creation_time = datetime.fromisoformat(tags["creation_time"].removesuffix("Z"))
            is_local = self._conventions.local_tags or bool(
                _LOCAL_TIME_FIRMWARE_PATTERN.match(tags.get("firmware", ""))
            )
            if utc_offset := creation_time.utcoffset():
                return TagTime(creation_time.replace(tzinfo=None) - utc_offset, is_local=False)
            return TagTime(
                creation_time.replace(tzinfo=None), is_local or not tags["creation_time"].endswith(("Z", "+00:00"))
            )
        return None

    def _find_camera_directory(self, path: Path) -> str | None:
        """Return the name of the nearest ancestor of `path` that is below a root directory and is not generic."""
        subdirectories = next(
            (
                path.parents[:depth]
                for depth, directory in [*enumerate(path.parents)][::-1]
                if directory in self._root_directories
            ),
            (),
        )
        return next(
            (
                directory.name
                for directory in subdirectories
                if not _GENERIC_DIRECTORY_PATTERN.fullmatch(directory.name)
            ),
            None,
        )


def sort_by_start_time(recordings: Sequence[Recording]) -> list[Recording]:
    """Sort each camera's `recordings` by start time, among their own indices. Those with no time keep their index."""
    sorted_recordings, indices_by_camera = list(recordings), defaultdict(list)
    for index, recording in enumerate(recordings):
        if recording.start.time:
            indices_by_camera[recording.camera or recording.path.parent].append(index)
    for indices in indices_by_camera.values():
        for index, recording in zip(
            indices, sorted((recordings[index] for index in indices), key=_get_start_time), strict=True
        ):
            sorted_recordings[index] = recording
    return sorted_recordings


def _get_start_time(recording: Recording) -> datetime:
    assert recording.start.time
    return recording.start.time


def _get_first_tag(tags: Mapping[str, str], tag_names: Sequence[str]) -> str | None:
    """Return the first non-blank value of `tag_names`, truncated to `MAX_CAMERA_NAME_LENGTH`."""
    return next((text[:MAX_CAMERA_NAME_LENGTH] for name in tag_names if (text := tags.get(name, "").strip())), None)


def _parse_location(text: str) -> tuple[float, float] | None:
    """Parse ISO 6709 `text` to (latitude, longitude). Return None for (0, 0), which a receiver with no fix writes."""
    if not (match := _ISO_6709_PATTERN.fullmatch(text)):
        return None
    latitude, longitude = _parse_coordinate(*match.groups("")[:4]), _parse_coordinate(*match.groups("")[4:])
    return (latitude, longitude) if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude) else None


def _parse_coordinate(degrees: str, minutes: str, seconds: str, fraction: str) -> float:
    """Return signed decimal degrees. `fraction` belongs to the last component that is not empty."""
    components = [component for component in (degrees[1:], minutes, seconds) if component]
    components[-1] += fraction
    return round(
        sum(float(component) / 60**index for index, component in enumerate(components))
        * (-1 if degrees[0] == "-" else 1),
        6,
    )
