"""Conversion of recognitions and source states to the messages that a search publishes."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from edgeface.bus.events import Status, StatusState
from edgeface.common.datetimes import format_utc
from edgeface.media.decoding.video_streams import StreamSelection
from edgeface.media.images import encode_jpeg
from edgeface.media.metadata.recording import Recording
from edgeface.recognition.events import Event, Mode
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.results import Recognition


@dataclass(frozen=True)
class SourceMetadata:
    """Metadata of the file or camera that a recognition comes from."""

    name: str
    sha256: str | None  # This is None for a camera.
    start_time: datetime | None = None  # Wall-clock time of the first frame.
    id_prefix: str = ""  # If set, event IDs start with this prefix instead of the checksum.
    camera_name: str | None = None
    video_stream: StreamSelection = field(default_factory=StreamSelection)


@dataclass(frozen=True)
class Sighting:
    """An event to be sent, with the face crops that are stored if it has a candidate."""

    event: Event
    crops: tuple[bytes, ...]  # JPEG images, best first.
    clip_sha256: str | None
    names_revision: int | None = None  # The gallery revision of the candidates' names, if it is newer than the event's.
    recording: Recording | None = None  # This is set when a live run reads a file.


@dataclass(frozen=True)
class EventBuilder:
    """Builds the events and status messages of one stream, for one gallery index."""

    stream: str
    mode: Mode
    pack_name: str
    index: GalleryIndex

    def create_status(
        self, state: StatusState, detail: str | None, source_name: str = "", frame_count: int = 0, shed_count: int = 0
    ) -> Status:
        """Return a status message for a source, or for the service if `source_name` is empty."""
        return Status(
            stream=self.stream,
            mode=self.mode,
            source=source_name,
            state=state,
            detail=detail,
            frames=frame_count,
            shed=shed_count,
        )

    def create_sighting(self, recognition: Recognition, source: SourceMetadata) -> Sighting:
        """Return the event for a redacted `recognition`, with its face crops as JPEGs if it has a candidate."""
        return Sighting(
            self.create_event(recognition, source), tuple(map(encode_jpeg, recognition.crops)), source.sha256
        )

    def create_event(self, recognition: Recognition, source: SourceMetadata) -> Event:
        """Return the publishable event for `recognition`. It names only people who passed the threshold."""
        observation, quality = recognition.best_sample.observation, recognition.best_sample.quality
        timestamp = source.start_time and source.start_time + timedelta(seconds=round(observation.time, 3))
        id_prefix = (source.id_prefix or source.sha256 or "")[:16]
        return Event(
            id=f"{id_prefix}-{recognition.encounter_id}{source.video_stream.suffix}",
            stream=self.stream,
            seq=None,
            mode=self.mode,
            final=recognition.final,
            source=source.name,
            start=round(recognition.start, 3),
            end=round(recognition.end, 3),
            time=round(observation.time, 3),
            frame=observation.frame_index,
            utc=format_utc(timestamp) if timestamp else None,
            box=observation.box,
            decision=recognition.decision,
            quality=round(quality.score, 3),
            reasons=quality.reasons,
            looks=recognition.fused_sample_count,
            candidates=recognition.candidates,
            pack=self.pack_name,
            gallery=recognition.gallery,
            measured_fpir=self.index.get_measured_fpir(quality.occlusion),
            camera=source.camera_name,
            video_stream=source.video_stream.index,
        )
