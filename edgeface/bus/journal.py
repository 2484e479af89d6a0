"""An append-only JSON Lines file of messages."""

import os
from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError

from edgeface.bus.catch_up import ReorderBuffer
from edgeface.bus.events import MESSAGE_ADAPTER, BusMessage
from edgeface.common.errors import EdgefaceError
from edgeface.recognition.events import StoredMessage

_LINE_PREFIX = b'{"schema": 1, "'
_MAX_LINE_BYTES = 1 << 20


def is_journal_file(path: Path) -> bool:
    """Return whether the file at `path` is empty or starts like an edgeface message."""
    with path.open("rb") as file:
        return _LINE_PREFIX.startswith(file.read(len(_LINE_PREFIX)))


class Journal:
    """A file with one message per line. It appends only complete lines, even if the disk becomes full."""

    def __init__(self, target: Path | int) -> None:
        """Open the path `target` for appending, or duplicate `target` if it is a file descriptor."""
        self._path = target if isinstance(target, Path) else Path("/dev/fd", str(target))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        # A new file is private because messages contain people's names.
        self._fd = os.open(target, flags, 0o600) if isinstance(target, Path) else os.dup(target)

    def write(self, message: BusMessage) -> None:
        line, bytes_written = f"{message.to_json()}\n".encode(), 0
        try:
            while bytes_written < len(line):
                bytes_written += os.write(self._fd, line[bytes_written:])
        except OSError as error:
            if bytes_written and self._path.is_file():
                self.truncate(os.fstat(self._fd).st_size - bytes_written)
            error.filename = self._path
            raise

    def truncate(self, size: int) -> None:
        """Truncate the file to `size` bytes."""
        os.ftruncate(self._fd, size)

    def drop_partial_line(self) -> None:
        """Remove the last message if a crash left it incomplete."""
        if self._path.is_file():
            with self._path.open("rb") as file:
                tail_offset = file.seek(max(self._path.stat().st_size - _MAX_LINE_BYTES, 0))
                partial_line = (tail := file.read()).rpartition(b"\n")[2]
            if partial_line and _LINE_PREFIX.startswith(partial_line[: len(_LINE_PREFIX)]):
                self.truncate(tail_offset + len(tail) - len(partial_line))

    def restore_reorder_buffers(self, skip_history: bool) -> dict[str, ReorderBuffer]:
        """Return a buffer for each stream in the file. With `skip_history`, omit streams whose events have no `seq`."""
        events_by_stream = defaultdict(list)
        self.drop_partial_line()
        with self._path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    message = MESSAGE_ADAPTER.validate_json(line) if line.strip() else None
                except ValidationError:
                    raise EdgefaceError(f"{self._path}, line {line_number}: not an edgeface message") from None
                if isinstance(message, StoredMessage) and message.topic in ("candidate", "review"):
                    events_by_stream[message.stream].append(message)
        first_seq_by_stream = {
            stream: min((event.seq for event in events if event.seq), default=0)
            for stream, events in events_by_stream.items()
        }
        return {
            stream: ReorderBuffer(max(first_seq - 1, 0), events_by_stream[stream])
            for stream, first_seq in first_seq_by_stream.items()
            if first_seq or not skip_history
        }

    def close(self) -> None:
        os.close(self._fd)
