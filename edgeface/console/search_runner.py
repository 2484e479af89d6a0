"""Footage searches that administrators start from the console: one at a time, and only under the --footage roots."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from edgeface.common.errors import EdgefaceError, UsageError, describe_error
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths, list_visible_entries
from edgeface.media.metadata.recording import Conventions

_MAX_DIRECTORIES_PER_ROOT = 300  # This limits the options in the search form's directory list.

log = logging.getLogger(__name__)


@dataclass
class SearchJob:
    """The parameters, progress and results of one footage search."""

    directory: Path
    operator: str
    conventions: Conventions
    people: Sequence[str]
    thorough: bool
    clips: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    start_time_warnings: list[str] = field(default_factory=list)
    roots: Sequence[Path] = ()
    progress: float = 0  # Progress is a fraction from 0 to 1.
    candidate_count: int = 0
    new_candidate_count: int = 0
    is_finished: bool = False
    stop_event: threading.Event = field(default_factory=threading.Event)


class SearchRunner:
    """Runs one search at a time on a background thread. `run_search` executes a job and updates its counters."""

    def __init__(self, roots: Sequence[Path], run_search: Callable[[SearchJob], None]) -> None:
        if missing_roots := [root for root in roots if not root.is_dir()]:
            raise UsageError(f"--footage {missing_roots[0]}: no such directory")
        self.roots, self._run_search, self._lock = [root.resolve() for root in roots], run_search, threading.Lock()
        self.latest_job: SearchJob | None = None
        self._thread: threading.Thread | None = None

    @property
    def change_marker(self) -> object:
        """A value that changes whenever the search page needs to be refreshed."""
        return (job := self.latest_job) and (id(job), round(100 * job.progress), job.candidate_count, job.is_finished)

    def list_directories(self) -> list[Path]:
        """Return the roots and their immediate subdirectories, as options for the search form."""
        directories = list(self.roots)
        for root in self.roots:
            with suppress(OSError):
                directories += [
                    path for path in list_visible_entries(root) if path.is_dir() and self._is_under_roots(path)
                ][-_MAX_DIRECTORIES_PER_ROOT:]
        return directories

    def start_job(self, job: SearchJob) -> None:
        """Start `job`. Raise if its directory is not under a root, or if another job is still running."""
        if not self._is_under_roots(job.directory) or not job.directory.is_dir():
            raise UsageError("that is not a directory under one of the console's footage directories")
        with self._lock:
            if self.latest_job and not self.latest_job.is_finished:
                raise EdgefaceError("a search is under way; wait for it, or stop it")
            self.latest_job, self._thread = job, threading.Thread(target=self._run_job, args=[job], daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self.latest_job and self._thread:
            self.latest_job.stop_event.set()
            self._thread.join()

    def _is_under_roots(self, path: Path) -> bool:
        """Return whether `path` is inside a root after its symbolic links are resolved."""
        with suppress(ValueError):  # A path that contains a NUL byte raises ValueError.
            return any(Path(os.path.realpath(path)).is_relative_to(root) for root in self.roots)
        return False

    def _run_job(self, job: SearchJob) -> None:
        try:
            files, job.problems = expand_paths([job.directory], CLIP_SUFFIXES)
            job.roots, job.clips = self.roots, [file for file in files if self._is_under_roots(file)]
            if excluded_count := len(files) - len(job.clips):
                job.problems.append(
                    f"{excluded_count:,} clips were left out because they link outside the footage directories"
                )
            self._run_search(job)
        except Exception as error:  # Every failure must be reported to the operator who is waiting for the result.
            log.error("The search of %s failed: %s", job.directory, describe_error(error))
            job.problems.append(f"the search failed: {describe_error(error)}")
        finally:
            job.is_finished = True
