"""Checkpoints of the clips that replays have finished, so that `--resume` can skip them."""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from edgeface import __version__
from edgeface.common.checksum import get_stat_signature
from edgeface.common.errors import EdgefaceError
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import Pack
from edgeface.recognition.events import Event
from edgeface.review import sightings
from edgeface.storage.database import Gallery
from edgeface.storage.finished_clips import load_checkpoint, save_checkpoint


@dataclass(frozen=True)
class ClipSummary:
    """The duration of one clip that a replay could search, and the number of encounters in it."""

    source: str
    searched: float  # Seconds of video that were searched.
    faces: int  # Number of encounters, with or without a candidate.
    dark: float  # Seconds of video that were too dark to search.
    blurred: float  # Seconds of video that were too blurred to search.
    notice: str  # Non-fatal faults, separated by semicolons, or an empty string.


class CheckpointStore:
    """The gallery's checkpoints. Each is valid while the file, the enrolled people and `settings` are unchanged."""

    def __init__(self, gallery: Gallery, pack: Pack, clips: list[Path], *settings: object) -> None:
        self._gallery = gallery
        calibration_json = load_calibration(pack).model_dump_json()
        self._search_digest = _compute_digest(
            __version__, pack.manifest, calibration_json, gallery.get_templates_version(), *settings
        )
        # Versions are computed before the clips are read, because a camera may still be appending to a file.
        self._clip_versions = {clip: _compute_clip_version(clip) for clip in clips}

    def load_finished_clips(self) -> dict[Path, tuple[list[Event], ClipSummary]]:
        """Return the events and the summary of each clip that has a valid checkpoint."""
        results = {}
        for clip, version in self._clip_versions.items():
            if checkpoint := load_checkpoint(self._gallery, version, self._search_digest):
                stream, compressed_json = checkpoint
                items, summary_fields = json.loads(zlib.decompress(compressed_json))
                with suppress(KeyError):  # A checkpoint is invalid if one of its sightings has been erased.
                    events = [replace(event, source=str(clip)) for event in self._load_events(stream, items)]
                    results[clip] = events, ClipSummary(str(clip), *summary_fields)
        return results

    def save_clip(self, clip: Path, stream: str, events: list[Event], summary: ClipSummary) -> None:
        """Save a checkpoint. Candidate events are saved by `seq`, so that removing a person leaves no name here."""
        if any(event.topic == "candidate" and event.seq is None for event in events):
            return
        items = [event.seq or event.to_json() for event in events]
        compressed_json = zlib.compress(json.dumps([items, astuple(summary)[1:]]).encode())
        # If the gallery cannot be written, the only consequence is that the clip is searched again.
        with suppress(EdgefaceError):
            save_checkpoint(self._gallery, self._clip_versions[clip], self._search_digest, stream, compressed_json)

    def _load_events(self, stream: str, items: list[int | str]) -> list[Event]:
        """Return the event for each of `items`, which is either a stored sighting's `seq` or an event's JSON."""
        seqs = [item for item in items if isinstance(item, int)] or [0]
        event_by_seq = {
            event.seq: event for event in sightings.load_events(self._gallery, stream, seqs[0] - 1, seqs[-1])
        }
        return [event_by_seq[item] if isinstance(item, int) else sightings.parse_event(item) for item in items]


def _compute_clip_version(clip: Path) -> str:
    """Return a digest of the file's path and metadata. The content is not read, because archives are large."""
    return _compute_digest(os.fsencode(clip.resolve()), get_stat_signature(clip))


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
