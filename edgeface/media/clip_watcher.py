"""Polling directories for clips that a camera dock has finished writing."""

import fcntl
import math
import signal
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from edgeface.common.checksum import get_stat_signature
from edgeface.common.errors import InputError
from edgeface.media.decoding.container import Container
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths

MIN_UNCHANGED_SECONDS = 5.0  # A clip must be unchanged for this long to count as finished.
INCOMPLETE_CLIP_TIMEOUT_SECONDS = 120.0  # A clip that is truncated or open for writing must be unchanged for this long.


class ClipWatcher:
    """Reports each clip in `directories` once it is finished, and again whenever it changes afterwards."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        # Each clip maps to its stat signature and the time of its last change, which is infinity once it is reported.
        self._file_states: dict[Path, tuple[str | None, float]] = {}
        # Each problem maps to the time of its first occurrence, which is infinity once it is reported.
        self._problem_times: dict[str, float] = {}

    def poll(self) -> tuple[list[Path], list[str]]:
        """Return the newly finished clips, and the problems that have lasted too long to be transient."""
        now, (files, problems) = time.monotonic(), expand_paths(self._directories, CLIP_SUFFIXES, allow_empty=True)
        previous_states, self._file_states, finished_clips = self._file_states, {}, []
        for file in files:
            signature = get_stat_signature(file)
            (previous_signature, change_time) = previous_states.get(file, (None, now))
            change_time = change_time if signature == previous_signature else now
            if now - change_time >= INCOMPLETE_CLIP_TIMEOUT_SECONDS or (
                now - change_time >= MIN_UNCHANGED_SECONDS
                and not _is_open_for_writing(file)
                and _is_complete_clip(file)
            ):
                finished_clips.append(file)
                change_time = math.inf
            self._file_states[file] = signature, change_time
        self._problem_times = {problem: self._problem_times.get(problem, now) for problem in problems}
        persistent_problems = [
            problem
            for problem, first_time in self._problem_times.items()
            if now - first_time >= INCOMPLETE_CLIP_TIMEOUT_SECONDS
        ]
        self._problem_times |= dict.fromkeys(persistent_problems, math.inf)
        return finished_clips, persistent_problems


def _is_complete_clip(path: Path) -> bool:
    """Return whether the clip can be opened and contains every packet that its index lists."""
    with suppress(InputError), closing(Container(path, None)) as container:
        return not container.is_index_past_eof
    return False


def _is_open_for_writing(path: Path) -> bool:
    """Return whether Linux denies a read lease on the file, as it does while the file is open for writing.

    This does not work for another user's file, or on a network file system.
    """
    try:
        with path.open("rb") as file:
            # SIGURG is ignored by default, so a writer that breaks the lease cannot terminate this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
