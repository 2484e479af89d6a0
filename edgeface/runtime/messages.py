"""Messages between the supervisor and its workers.

The only images sent are a candidate's crops, and the encoded video around a live candidate. That video stays in memory
until it has been redacted.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Decoder
from edgeface.media.decoding.timeline import DamageReport
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.packet_buffer import EncodedVideo
from edgeface.recognition.results import MatchCriteria, Recognition


@dataclass(frozen=True)
class SourceCounters:
    """A source's cumulative counters, which persist across worker restarts."""

    epoch: float | None = None  # Monotonic capture time of a live source's first frame.
    frame_count: int = 0
    shed_count: int = 0  # Frames that were due for analysis and were dropped by load shedding.
    video_seconds: float = 0
    dark_seconds: float = 0  # Duration of video that was too dark to show a face.
    blurred_seconds: float = 0  # Duration of video that was too blurred to show a face.

    def __add__(self, other: "SourceCounters") -> "SourceCounters":
        return SourceCounters(
            self.epoch,
            self.frame_count + other.frame_count,
            self.shed_count + other.shed_count,
            self.video_seconds + other.video_seconds,
            self.dark_seconds + other.dark_seconds,
            self.blurred_seconds + other.blurred_seconds,
        )


class ClipChunk(NamedTuple):
    """One of `chunk_count` equal time ranges of a clip."""

    chunk_index: int = 0
    chunk_count: int = 1


@dataclass(frozen=True)
class Assignment:
    """The source that a worker must read, and the options for reading it."""

    camera: Camera
    decoder: Decoder
    criteria: MatchCriteria
    is_live: bool  # If true, the worker runs in real time and sheds frames when it falls behind.
    decoder_thread_count: int = 1  # Only files are decoded on several threads.
    counters: SourceCounters = SourceCounters()
    thorough: bool = False  # If true, every analysis step of a file is scanned, regardless of what is in view.
    chunk: ClipChunk = field(default_factory=ClipChunk)
    stream_index: int | None = None  # The video stream of a file. None selects the primary stream.


@dataclass(frozen=True)
class SourceStarted:
    """The source is open and is delivering video."""

    sha256: str | None = None  # Only a file has a checksum.
    duration_seconds: float | None = None


@dataclass(frozen=True)
class FramesProcessed:
    """The decisions since the previous message of this type. An empty message serves as a keepalive."""

    counters: SourceCounters
    recognitions: list[Recognition] = field(default_factory=list)
    previews: dict[str, Recognition | None] = field(default_factory=dict)  # See `PipelineOutput.previews`.
    arrival_time: float | None = None  # Monotonic arrival time of a live source's latest frame.
    stage_seconds: dict[str, float] = field(default_factory=dict)
    on_demand: bool = False  # If true, an overloaded live source decodes only the frames that a decision needs.


@dataclass(frozen=True)
class ExcerptFootage:
    """Unredacted packets for a live candidate's excerpt. They follow those of any earlier message for that excerpt."""

    encounter_id: str  # This equals the recognition's `encounter_id`.
    best_shot_time: float  # The excerpt is centred on this time, in seconds since the source's first frame.
    video: EncodedVideo
    is_complete: bool  # If true, this is the excerpt's last message.


@dataclass(frozen=True)
class ExcerptReady:
    """A redacted excerpt that is ready to be stored."""

    encounter_id: str  # This equals the event's `id`.
    video: bytes
    frame: bytes


@dataclass(frozen=True)
class SourceDegraded:
    """A fault that does not stop the analysis."""

    detail: str


@dataclass(frozen=True)
class SourceLost:
    """The source has stopped delivering video, and will be retried."""

    detail: str
    is_suspended: bool = False  # If true, the retry is postponed because the restart limit was reached.
    is_absent: bool = False  # If true, the camera is not sending, and there is no other fault.


@dataclass(frozen=True)
class SourceEnded:
    """The last message for an assignment."""

    problem: str | None = None
    damage: DamageReport | None = None  # Details of the file corruption that `problem` describes.
    is_handover: bool = False  # If true, only this chunk has ended, and the next chunk continues the clip.


WorkerMessage = SourceStarted | FramesProcessed | ExcerptFootage | SourceDegraded | SourceLost | SourceEnded


@dataclass(frozen=True)
class WorkerDied:
    """The worker process has exited or hung. The policy decides how that affects its source."""

    cause: str
    error: EdgefaceError | None = None  # Set if every other worker would fail too, as on a GPU error. It ends the job.
