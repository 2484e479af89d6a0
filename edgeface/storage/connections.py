"""SQLite connections and whole-file copies that keep gallery data out of the system's temporary directory.

That directory may be on an unencrypted disk. Temporary data is held in memory or in the gallery's own directory.
"""

import os
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.common.staging import create_staging_path

MAX_IN_MEMORY_COPY_BYTES = 1 << 30
_LOCK_TIMEOUT_SECONDS = 120  # An erasure by another process rewrites gigabytes in the largest gallery.
_VACUUM_SCRIPT = f"""
import sqlite3, sys
try:
    db = sqlite3.connect(sys.argv[1], timeout={_LOCK_TIMEOUT_SECONDS}, uri=True)
    db.executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = FILE; VACUUM")
    db.close()
except sqlite3.Error as error:
    sys.exit(str(error))
"""


def open_connection(path: Path | None) -> sqlite3.Connection:
    """Open an autocommit connection to the file at `path`, or to a new in-memory database if `path` is None."""
    db = sqlite3.connect(path.absolute() if path else ":memory:", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)
    db.execute("PRAGMA temp_store = MEMORY")  # This covers sorters, statement journals and transient indexes.
    return db


def open_private_copy(source_db: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """Return a connection to a writable copy of `source_db`, whose file is `path`. Closing it frees the copy.

    The copy is an unlinked file in the directory of `path` or, if that directory is read-only, is in memory.
    """
    staging_path = None
    with ExitStack() as stack:
        if is_directory_writable(path):
            staging_path = stack.enter_context(create_staging_path(path.resolve().with_name(".migration"), "copy"))
        elif path.stat().st_size > MAX_IN_MEMORY_COPY_BYTES:
            raise EdgefaceError(
                f"{path}: it has an older format, and is too large to migrate in memory (over"
                f" {MAX_IN_MEMORY_COPY_BYTES >> 20:,} MiB); copy it to a writable directory on an encrypted disk"
            )
        with ExitStack() as error_stack:
            db = error_stack.enter_context(closing(open_connection(staging_path)))
            db.execute("PRAGMA synchronous = OFF")
            source_db.backup(db)
            db.execute("PRAGMA journal_mode = OFF")  # SQLite cannot create a journal for an unlinked file.
            error_stack.pop_all()
    return db


def vacuum_database(path: Path) -> None:
    """Run VACUUM on the file at `path`, with its temporary copy in the same directory. Raise sqlite3.Error on failure.

    The copy is as large as the gallery, so it cannot be in memory. SQLite's temporary directory is a process-wide
    setting that is unsafe to change while other threads run, so a child process runs the statement.
    """
    if not is_directory_writable(path):  # SQLite would fall back to the system's temporary directory.
        raise sqlite3.OperationalError("its directory is read-only")
    real_path = path.resolve()
    result = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _VACUUM_SCRIPT, f"{real_path.as_uri()}?mode=rw"],
        env=os.environ | {"SQLITE_TMPDIR": str(real_path.parent)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise sqlite3.OperationalError(result.stderr.strip() or f"VACUUM ended with status {result.returncode}")


def is_directory_writable(path: Path) -> bool:
    """Return whether files can be created in the directory that contains the file `path`, following symbolic links."""
    return os.access(path.resolve().parent, os.W_OK)
