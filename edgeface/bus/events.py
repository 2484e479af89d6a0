"""The message types that edgeface publishes. docs/events.md describes each field."""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from edgeface.recognition.events import Event, JsonMessage, Mode, Outcome

StatusState = Literal["started", "degraded", "lost", "idle", "finished", "failed", "not_storing", "storing"]


@dataclass(frozen=True, kw_only=True)
class _StatusBase(JsonMessage):
    """The fields that status messages and heartbeats share."""

    stream: str
    mode: Mode
    source: str  # This is empty if the message applies to the service rather than to one source.
    frames: int = 0
    shed: int = 0  # Frames that were due for analysis and were dropped by load shedding.

    @property
    def topic(self) -> str:
        return "status"


@dataclass(frozen=True, kw_only=True)
class Status(_StatusBase):
    """Something has happened to a source, or to the service."""

    state: StatusState
    detail: str | None = None


@dataclass(frozen=True, kw_only=True)
class SourceHealth:
    source: str
    state: Literal["starting", "started", "lost", "idle", "finished", "failed"]
    detail: str | None
    frames: int
    shed: int
    rate: float  # Recent frame rate, in frames per second.
    delay: float  # Latency in seconds from a frame's arrival to the decisions on it.
    restarts: int
    on_demand: bool = False  # If true, the source is too busy to decode every frame, so alerts may be 1 s later.


@dataclass(frozen=True, kw_only=True)
class Heartbeat(_StatusBase):
    """The publisher is alive, and this is how far its stream has got."""

    state: Literal["heartbeat"] = "heartbeat"
    seq: int  # Sequence number of the last stored event.
    catch_up: str  # Endpoint of the catch-up socket.
    storing: bool
    sources: tuple[SourceHealth, ...]
    review_seq: int | None = None  # Sequence number of the last review outcome. Only `run` publishes outcomes.


BusMessage = Event | Outcome | Status | Heartbeat
MESSAGE_ADAPTER: TypeAdapter[BusMessage] = TypeAdapter(BusMessage)


def build_json_schema() -> dict[str, object]:
    """Return the content of docs/events.schema.json."""
    schema = MESSAGE_ADAPTER.json_schema(mode="serialization")
    for definition in schema["$defs"].values():
        definition["required"] = list(definition["properties"])  # Fields with defaults are always sent too.
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "edgeface message", **schema}
