"""File change detection, by SHA-256 digest or by file system metadata."""

import hashlib
from collections.abc import Callable
from pathlib import Path


def compute_sha256(path: Path, on_block: Callable[[], None] = lambda: None) -> str:
    """Return the file's SHA-256 digest in hexadecimal, calling `on_block` after each 1 MiB block."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            on_block()
    return digest.hexdigest()


def get_stat_signature(path: Path) -> str | None:
    """Return the file's size, mtime and ctime as a string, or None if `stat` fails.

    The signature changes whenever the file does, because ctime cannot be set back.
    """
    try:
        stat_result = path.stat()
    except OSError:
        return None
    return f"{stat_result.st_size}:{stat_result.st_mtime_ns}:{stat_result.st_ctime_ns}"
