"""An embedding cache for studies. Embeddings are biometric data, so it is private, expires, and stores no names."""

import hashlib
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from edgeface import __version__
from edgeface.common.arrays import Array, Image
from edgeface.common.errors import EdgefaceError
from edgeface.inference.packs import Pack
from edgeface.vision.embedder import Embedder

CACHE_TTL_SECONDS = 24 * 3600
_APPLICATION_ID = int.from_bytes(b"EDGC", "big")


class CachingEmbedder(Embedder):
    """An embedder that caches its results in SQLite, so that each crop is embedded once.

    The key is a hash of the crop's pixels, so a change to a photo, the detector or the alignment causes no stale hit.
    """

    def __init__(self, pack: Pack, path: Path | None) -> None:
        """Open the cache at `path` and delete its expired rows. If `path` is None, the cache is in memory only."""
        super().__init__(pack)
        self._path, self._lock = path, Lock()
        self._key_prefix = f"{__version__} {pack.device} {pack.fingerprint} {pack.manifest.embedder!r}".encode()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            if not stat.S_ISREG(path.stat().st_mode):
                raise EdgefaceError(f"{path}: the cache must be a file")
        self._db = sqlite3.connect(path.absolute() if path else ":memory:", timeout=30, check_same_thread=False)
        with self._open_transaction() as db:
            application_id = db.execute("PRAGMA application_id").fetchone()[0]
            if application_id != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise sqlite3.DatabaseError("it is some other database")
            if path:
                path.chmod(0o600)
            db.executescript(
                f"""PRAGMA application_id = {_APPLICATION_ID}; PRAGMA secure_delete = ON; PRAGMA synchronous = OFF;
                CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, made REAL, vector BLOB)"""
            )
            db.execute("DELETE FROM embeddings WHERE made < ?", [time.time() - CACHE_TTL_SECONDS])

    def extract_features(self, crops: Sequence[Image]) -> Array:
        keys = [hashlib.sha256(self._key_prefix + crop.tobytes()).digest() for crop in crops]
        with self._open_transaction() as db:
            query = "SELECT key, vector FROM embeddings WHERE key = ?"
            blob_by_key = dict(row for key in keys for row in db.execute(query, [key]))
        if uncached_crops := {key: crop for key, crop in zip(keys, crops, strict=True) if key not in blob_by_key}:
            vectors = super().extract_features(list(uncached_crops.values())).astype("<f4")
            blob_by_key |= {key: vector.tobytes() for key, vector in zip(uncached_crops, vectors, strict=True)}
            with self._open_transaction() as db:
                rows = [(key, time.time(), blob_by_key[key]) for key in uncached_crops]
                db.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?, ?)", rows)
        return np.array([np.frombuffer(blob_by_key[key], "<f4") for key in keys])

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection under the lock, commit on success, and convert SQLite errors to EdgefaceError."""
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise EdgefaceError(f"{self._path}: not usable as a cache: {error}") from error
