"""The `--jsonl` option, which writes events to a file or standard output. It only ever overwrites an event file."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from edgeface.common.errors import UsageError

if TYPE_CHECKING:
    from edgeface.bus.journal import Journal
    from edgeface.recognition.events import Event

log = logging.getLogger(__name__)


@contextmanager
def open_appending_writer(target: str | None) -> Iterator["Callable[[Event], None] | None"]:
    """Yield a function that appends an event to `target`, or None if there is no target."""
    with _open_journal(target) as journal:
        if journal and target != "-":
            journal.drop_partial_line()
        yield journal.write if journal else None


class ReplacingEventWriter:
    """An event writer that truncates a previous run's events only on its first write, or after a complete search."""

    def __init__(
        self, journal: "Journal | None", previous_events_path: Path | None, input_paths: Sequence[str]
    ) -> None:
        self._journal, self._previous_events_path, self._input_paths = journal, previous_events_path, input_paths

    def write_event(self, event: "Event") -> None:
        if self._journal:
            self._truncate_previous_events()
            self._journal.write(event)

    def finish_search(self, is_complete: bool) -> None:
        """If the search `is_complete`, truncate the previous events even though no new event may have been written."""
        if is_complete:
            self._truncate_previous_events()

    def _truncate_previous_events(self) -> None:
        if self._journal and (previous_events_path := self._previous_events_path):
            # A missing input may be a mistyped path, whose previous results would be lost without a backup.
            if not all(map(os.path.exists, self._input_paths)):
                log.warning(
                    "Some input is missing, so the earlier events are kept in %s", _create_backup(previous_events_path)
                )
            self._journal.truncate(0)
        self._previous_events_path = None


@contextmanager
def open_replacing_writer(target: str | None, input_paths: Sequence[str]) -> Iterator[ReplacingEventWriter]:
    """Yield a `ReplacingEventWriter` that writes the events of a search of `input_paths` to `target`."""
    with _open_journal(target) as journal:
        path = Path(target) if target and target != "-" else None
        yield ReplacingEventWriter(
            journal, path if path and path.is_file() and path.stat().st_size else None, input_paths
        )


@contextmanager
def _open_journal(target: str | None) -> Iterator["Journal | None"]:
    """Yield a journal for `target`, which is a path or "-" for standard output. Yield None if `target` is None."""
    from edgeface.bus.journal import Journal, is_journal_file

    if target is None:
        yield None
        return
    if target != "-" and Path(target).is_file() and not is_journal_file(Path(target)):
        raise UsageError(f"--jsonl {target} would overwrite a file that is not edgeface's events; name another")
    # The file descriptor is used directly, because a stalled reader would keep sys.stdout locked and block the exit.
    with closing(Journal(sys.stdout.fileno() if target == "-" else Path(target))) as journal:
        yield journal


def _create_backup(path: Path) -> Path:
    """Copy `path` to a uniquely named file in the same directory, and return the copy's path."""
    import shutil
    import tempfile

    descriptor, backup_path = tempfile.mkstemp(path.suffix, f"{path.stem}.earlier-", path.parent)
    os.close(descriptor)
    return Path(shutil.copyfile(path, backup_path))
