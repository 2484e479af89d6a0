"""Detection of writes to a directory with inotify, which also reports files that are created with O_TMPFILE."""

import ctypes
import os
from contextlib import contextmanager

_IN_MODIFY = 0x2


@contextmanager
def assert_no_file_written(directory):
    """Fail if any process writes to a file directly in `directory` during the block."""
    libc = ctypes.CDLL(None)
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), os.fsencode(directory), _IN_MODIFY) >= 0
        yield
        assert not events.read(4096), f"a file was written in {directory}"
