"""Partial files that contain faces. They are private, are beside their target, and are deleted even after SIGKILL."""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DIRECTORY_INFIX = ".partial-"
_RANDOM_SUFFIX_GLOB = "[a-z0-9_]" * 8  # Matches the random suffix that `tempfile` generates.
# The cleanup process reaches EOF on stdin when its parent exits, even on SIGKILL.
_CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"

log = logging.getLogger(__name__)


@contextmanager
def create_staging_path(target: Path, name: str) -> Iterator[Path]:
    """Yield a path called `name` in a new directory beside `target`. The file is deleted on exit unless it is moved."""
    remove_stale_directories(target.parent, name)
    with ExitStack() as stack:
        directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix=target.name + _DIRECTORY_INFIX, dir=target.parent)
        )
        stack.enter_context(lock_directory(Path(directory)))
        command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, directory]
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        yield Path(directory, name)


def commit_staged_file(staging_path: Path, target: Path) -> None:
    """Replace `target` with `staging_path` atomically. The fsync prevents a truncated `target` after a power loss."""
    with staging_path.open("rb") as file:
        os.fsync(file.fileno())
    staging_path.replace(target)


def open_anonymous_file(directory: Path) -> BinaryIO:
    """Open a private, unnamed file in `directory`. The kernel frees it even if the process is killed."""
    try:  # `tempfile` adds O_EXCL, which would prevent `link_anonymous_file` from linking the file.
        return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b")
    except (OSError, AttributeError):  # The file system or the platform does not support O_TMPFILE.
        return tempfile.TemporaryFile(dir=directory)


def link_anonymous_file(file: BinaryIO, staging_path: Path) -> None:
    """Create `staging_path` from the anonymous `file`, by a hard link if possible and otherwise by copying."""
    file.flush()
    try:
        # Passing src_dir_fd makes Python call linkat, which can follow the symbolic link in /proc.
        os.link(f"/proc/self/fd/{file.fileno()}", staging_path, src_dir_fd=file.fileno())
    except OSError:
        staging_path.touch(mode=0o600)
        file.seek(0)
        with staging_path.open("wb") as staging_file:
            shutil.copyfileobj(file, staging_file)


def remove_stale_directories(parent: Path, name: str) -> None:
    """Delete staging directories in `parent` whose cleanup process also died, for example in a power failure.

    A directory that contains anything but the file `name` and its journal is preserved.
    """
    for directory in parent.glob(f"*{_DIRECTORY_INFIX}{_RANDOM_SUFFIX_GLOB}"):
        with suppress(OSError):  # `rmtree` raises it for a symbolic link.
            # An empty directory may belong to another process that has not locked it yet.
            if (file_names := {file.name for file in directory.iterdir()}) and file_names <= {name, f"{name}-journal"}:
                with lock_directory(directory, blocking=False) as is_locked:
                    if is_locked:
                        shutil.rmtree(directory)
                        log.warning("Removed %s, an unfinished file from a run that was killed.", directory / name)


@contextmanager
def lock_directory(directory: Path, blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on `directory`, and yield whether it was acquired.

    Locking fails on a file system without locks or, unless `blocking` is set, if another process holds the lock.
    """
    descriptor, is_locked = os.open(directory, os.O_RDONLY | os.O_DIRECTORY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
