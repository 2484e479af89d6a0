"""Storage of each searched clip's metadata: its path, start time, camera and location."""

import json
import os
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from edgeface.common.datetimes import format_utc, parse_utc
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.media.metadata.recording import MAX_CAMERA_NAME_LENGTH, Recording
from edgeface.media.metadata.start_time import RecordingStart
from edgeface.review import grouping
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import escape_invalid_bytes

_COLUMNS = "path, camera, started, time_source, time_note, duration, latitude, longitude, upside_down, stamp"
_FROM_REPLAY_SIGHTINGS = (
    "FROM sightings WHERE track BETWEEN substr(?1, 1, 16) || '-' AND substr(?1, 1, 16) || '.'\n"
    "    AND clip_sha256 = ?1 AND json_valid(event) AND json_extract(event, '$.mode') = 'replay'"
)
_MIN_SHA256_PREFIX_LENGTH = 8  # Minimum number of hex digits that may identify a clip.


def find_recording(gallery: Gallery, sha256: str | None) -> Recording | None:
    rows = gallery.select(f"SELECT {_COLUMNS} FROM recordings WHERE sha256 = ?", sha256)
    return _from_row(*rows[0]) if rows else None


def list_recordings(gallery: Gallery) -> dict[str, Recording]:
    """Return all recordings keyed by SHA-256, in order of start time. Those with no start time come last."""
    rows = gallery.select(f"SELECT sha256, {_COLUMNS} FROM recordings ORDER BY started IS NULL, started, path")
    return {sha256: _from_row(*columns) for sha256, *columns in rows}


def has_recordings(gallery: Gallery) -> bool:
    """Return whether any clip's recording is stored."""
    return bool(gallery.select("SELECT 1 FROM recordings LIMIT 1"))


def merge_recording(gallery: Gallery, sha256: str, recording: Recording, has_time_options: bool) -> Recording:
    """Merge the newly read `recording` with the stored metadata of the same clip.

    Only a user-supplied start time overrides a user-supplied one, and a missing start time or camera erases nothing.
    `has_time_options` means that the user specified how to read the time from the file's name and tags, so the new
    start time overrides an inferred one.
    """
    stored_recording = find_recording(gallery, sha256) or Recording(
        recording.path, start=_recover_start_from_events(gallery, sha256)
    )
    overrides_start = recording.start.source == "given" or (
        has_time_options and recording.start.time and stored_recording.start.source != "given"
    )
    start = recording.start if overrides_start or not stored_recording.start.time else stored_recording.start
    return replace(recording, start=start, camera=stored_recording.camera or recording.camera)


def store_recording(gallery: Gallery, sha256: str, recording: Recording) -> None:
    """Store `recording`. A change of its start time or camera is propagated to its sightings, and is audited."""
    start, (latitude, longitude) = recording.start, recording.location or (None, None)
    start_utc, camera = (
        start.time and format_utc(start.time),
        recording.camera and escape_invalid_bytes(recording.camera),
    )
    path = recording.path.absolute()
    row = [os.fsencode(path.parent), os.fsencode(path), camera, start_utc, start.source, start.note, recording.duration]
    with gallery.write_transaction(revision_increment=0) as db:
        previous_rows = gallery.select("SELECT started, camera FROM recordings WHERE sha256 = ?", sha256)
        db.execute(
            f"INSERT OR REPLACE INTO recordings (sha256, folder, {_COLUMNS}) VALUES ({', '.join('?' * 12)})",
            [sha256, *row, latitude, longitude, recording.upside_down, recording.stamp],
        )
        if previous_rows != [(start_utc, camera)] and (
            _update_sightings(gallery, sha256, start.time, camera) or previous_rows
        ):
            ((previous_start_utc, previous_camera),) = previous_rows or [(None, None)]
            changes = (
                {"started": start_utc, "was": previous_start_utc, "source": start.source}
                if previous_start_utc != start_utc
                else {}
            )
            changes |= {"camera": camera, "was_camera": previous_camera} if previous_camera != camera else {}
            audit.append_record(gallery, "recording", None, clip=sha256, **changes)


def correct_recording(gallery: Gallery, sha256: str, start_time: datetime | None, camera: str | None) -> Recording:
    """Override a clip's `start_time` or `camera` with user-supplied values, and return the updated recording."""
    with gallery.transaction("IMMEDIATE"):
        if not (recording := find_recording(gallery, sha256)):
            raise EdgefaceError("the gallery has no record of this clip; replay it, with --start-time if need be")
        start = RecordingStart(start_time, "given") if start_time else recording.start
        store_recording(
            gallery,
            sha256,
            corrected_recording := replace(
                recording, start=start, camera=_validate_camera_name(camera) or recording.camera
            ),
        )
    return corrected_recording


def resolve_clip_sha256(gallery: Gallery, clip: str) -> str:
    """Return the SHA-256 of the single recording whose path, file name or SHA-256 prefix is `clip`."""
    prefix = clip.lower() if len(clip) >= _MIN_SHA256_PREFIX_LENGTH else "-"
    matches = [
        sha256
        for sha256, recording in list_recordings(gallery).items()
        if sha256.startswith(prefix) or clip == recording.path.name or recording.path.resolve() == Path(clip).resolve()
    ]
    if len(matches) != 1:
        quantifier = "more than one" if matches else "no"
        raise EdgefaceError(
            f"{quantifier} searched clip is called {clip!r}; `edgeface clips list` gives their checksums"
        )
    return matches[0]


def _validate_camera_name(camera: str | None) -> str:
    if len(camera := " ".join((camera or "").split())) > MAX_CAMERA_NAME_LENGTH:
        raise UsageError(f"a camera's name may have up to {MAX_CAMERA_NAME_LENGTH} characters")
    return camera


def _recover_start_from_events(gallery: Gallery, sha256: str) -> RecordingStart:
    """Recover a --start-time from the clip's events, which are its only record in a gallery format before 4."""
    query = (
        "SELECT json_extract(event, '$.utc') AS utc, json_extract(event, '$.time')"
        f" {_FROM_REPLAY_SIGHTINGS} AND utc NOT NULL"
    )
    starts = [
        RecordingStart(parse_utc(utc) - timedelta(seconds=time), "given") for utc, time in gallery.select(query, sha256)
    ]
    return starts[-1] if starts else RecordingStart()


def _update_sightings(gallery: Gallery, sha256: str, start_time: datetime | None, camera: str | None) -> bool:
    """Apply `start_time` and `camera` to the clip's replay sightings and their entries. Return whether it has any."""
    with gallery.transaction() as db:
        rows = db.execute(f"SELECT rowid, stream, seq, event {_FROM_REPLAY_SIGHTINGS}", [sha256]).fetchall()
        for row_id, stream, seq, event_json in rows:
            event = json.loads(event_json)
            utc = start_time and format_utc(start_time + timedelta(seconds=event["time"]))
            db.execute(
                "UPDATE sightings SET event = ? WHERE rowid = ?",
                [json.dumps({**event, "utc": utc, "camera": camera}), row_id],
            )
            db.execute(
                "UPDATE entries SET recorded = ?1, seen = coalesce(?1, seen), camera = ?2"
                " WHERE track = ?3 AND stream = ?4 AND seq = ?5",
                [utc, camera, event["id"], stream, seq],
            )
        grouping.regroup_clip_entries(gallery, sha256)
    return bool(rows)


def _from_row(
    path: bytes, camera: str | None, start_utc: str | None, source: Any, note: str | None, *columns: Any
) -> Recording:
    duration, latitude, longitude, upside_down, stamp = columns
    start, location = RecordingStart(parse_utc(start_utc) if start_utc else None, source, note), (latitude, longitude)
    return Recording(
        Path(os.fsdecode(path)),
        camera,
        start,
        duration,
        None if latitude is None else location,
        bool(upside_down),
        stamp,
    )
