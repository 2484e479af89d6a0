"""A long-lived handle to a gallery whose file may be replaced while it is in use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeface.storage.database import Gallery


class GalleryHandle:
    """Reopens the gallery whenever its file has changed. It is not thread-safe.

    A persistent connection would continue to read a file that was moved away, and can miss one that was copied over it.
    """

    def __init__(self, path: Path, operator: str | None = None) -> None:
        self._path, self._operator = path, operator
        self._gallery: Gallery | None = None
        self._file_signature: tuple[int, ...] | None = None

    @contextmanager
    def acquire(self) -> Iterator[Gallery]:
        """Yield the open gallery. It remains open after the block, until its file changes or `close` is called."""
        if (signature := self._read_file_signature()) != self._file_signature or not self._gallery:
            self.close()
            self._gallery, self._file_signature = Gallery(self._path, operator=self._operator), signature
        yield self._gallery

    def close(self) -> None:
        if self._gallery:
            self._gallery.close()
        self._gallery = None

    def _read_file_signature(self) -> tuple[int, ...] | None:
        with suppress(OSError):  # Opening the gallery reports the error.
            file_stat = self._path.stat()
            return file_stat.st_dev, file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns
        return None
