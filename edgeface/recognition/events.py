"""The messages that are stored and published. docs/events.md describes each field."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from edgeface.common.display_text import format_odds

# The lowest measured per-pair false match rate that is assumed for a stored event with no `measured_fpir`.
_DEFAULT_MEASURED_PAIR_RATE = 1e-6

Mode = Literal["live", "replay", "photo"]
Decision = Literal["candidate", "unknown", "inconclusive", "withdrawn"]
ReviewState = Literal["new", "second", "confirmed", "rejected", "unresolved", "withdrawn", "lapsed"]


@dataclass(frozen=True)
class Candidate:
    """An enrolled person in a ranking, with how closely the face matched them."""

    rank: int
    person: str
    score: float  # Cosine similarity between the face and the person.
    fpir: float  # Estimated probability that a stranger scores this high, not that the match is wrong.
    person_id: str | None = None  # This does not change when the person is renamed.
    case: str | None = None


@dataclass(frozen=True)
class GalleryState:
    """The size and revision of the gallery that was searched."""

    people: int
    revision: int


@dataclass(frozen=True, kw_only=True)
class JsonMessage:
    """The base of every published message."""

    schema: Literal[1] = 1

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class Event(JsonMessage):
    """A decision on one person's time in view."""

    id: str
    stream: str
    seq: int | None
    mode: Mode
    final: bool
    source: str
    start: float
    end: float
    time: float
    frame: int
    utc: str | None
    box: tuple[int, int, int, int]
    decision: Decision
    quality: float
    reasons: tuple[str, ...]
    looks: int  # Number of fused face samples.
    candidates: tuple[Candidate, ...]
    pack: str
    gallery: GalleryState
    # A candidate's `fpir` below this value is extrapolated. It is None in an event that was stored without it.
    measured_fpir: float | None = None
    camera: str | None = None
    entry: int | None = None  # The event's entry number in the review queue, once it is stored.
    video_stream: int | None = None  # FFmpeg's index of the stream, if the file has several to search.

    def odds(self, candidate: Candidate) -> str:
        """Format the `fpir` of `candidate` as odds, limited to the lowest rate that the calibration has measured."""
        return format_odds(
            candidate.fpir, self.measured_fpir or min(_DEFAULT_MEASURED_PAIR_RATE * max(self.gallery.people, 1000), 1)
        )

    @property
    def topic(self) -> str:
        """The topic under which it is published. A withdrawal goes to the subscribers who received the candidate."""
        return "candidate" if self.decision == "withdrawn" else self.decision


@dataclass(frozen=True, kw_only=True)
class EntryState:
    """The state of an entry in the review queue, with the sighting that it shows."""

    entry: int
    state: ReviewState
    person: str | None  # The entry's candidate or confirmed person, or None once they are removed.
    person_id: str | None
    case: str | None
    id: str  # This field and the next five are copied from the sighting's event.
    mode: Mode
    source: str
    camera: str | None
    time: float
    utc: str | None
    decided: str | None  # Time of the second review.
    video_stream: int | None = None  # This is copied from the sighting's event.


@dataclass(frozen=True, kw_only=True)
class Outcome(EntryState, JsonMessage):
    """An entry has had both its reviews, and is confirmed, rejected or unresolved."""

    stream: str
    seq: int

    @property
    def topic(self) -> str:
        return "review"


StoredMessage = Event | Outcome  # These messages have a `seq`, so a subscriber can catch up on them.


def get_review_stream(live_stream: str) -> str:
    """Return the stream id of a gallery's outcomes. They are numbered separately, to leave no gaps in its events."""
    return f"{live_stream}-reviews"
