"""The argument types and the result type that the API functions share."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from edgeface.common.errors import UsageError
from edgeface.recognition.events import Event

if TYPE_CHECKING:
    from edgeface.evaluation.scoring.metrics import ReplayMetrics
    from edgeface.media.metadata.recording import Recording
    from edgeface.runtime.replay.checkpoints import ClipSummary

PathLike: TypeAlias = str | Path
Paths: TypeAlias = PathLike | Iterable[PathLike]
EventCallback: TypeAlias = Callable[[Event], None]

MAX_RETAINED_EVENTS = 1000  # This bounds `Result.events` for a job that may run for months.


@dataclass(frozen=True)
class Result:
    """The result of a search: its events, and the problems with its inputs."""

    events: list[Event]  # Early and final events are listed in publication order.
    problems: list[str]  # There is one message for each input that could not be fully processed.
    frames: int = 0
    shed: int = 0  # This counts the frames that load shedding dropped.
    metrics: "ReplayMetrics | None" = field(default=None, repr=False)
    clips: "list[ClipSummary]" = field(default_factory=list)  # A replay summarises each clip, in order.
    # This maps the name of each enrolled person who was excluded from the search to the reason.
    not_searched: dict[str, str] = field(default_factory=dict)
    # This maps each source to its clip's start time, camera and location.
    recordings: "dict[str, Recording]" = field(default_factory=dict)
    # These are the IDs of a replay's candidate events that no previous search had found.
    new: set[str] = field(default_factory=set)


def to_path_list(paths: Paths) -> list[PathLike]:
    """Return a path or an iterable of paths as a list. Raise `UsageError` for any other type."""
    path_list = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if invalid_paths := [path for path in path_list if not isinstance(path, str | os.PathLike)]:
        raise UsageError(
            f"this function takes paths, not {type(invalid_paths[0]).__name__}; `edgeface.Recognizer` takes arrays"
        )
    return path_list


def to_string_list(values: str | Sequence[str]) -> list[str]:
    """Return a string or a sequence of strings as a list."""
    return [values] if isinstance(values, str) else list(values)
