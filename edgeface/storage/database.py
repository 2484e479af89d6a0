"""The gallery's SQLite database: opening, migration, transactions and loading of templates."""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.inference.packs import BUILT_IN_PACKS, Pack, load_pack
from edgeface.recognition.templates import TemplateSet
from edgeface.storage.connections import is_directory_writable, open_connection, open_private_copy, vacuum_database
from edgeface.storage.migrations import migrate_schema
from edgeface.storage.schema import APPLICATION_ID, FORMAT_VERSION, NOW, create_schema
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS

_FETCH_BATCH_SIZE = 512


class IncompatiblePackError(EdgefaceError):
    """A pack's embeddings cannot be compared with the gallery's templates."""


@dataclass(frozen=True)
class PackRecord:
    """The stored identity of the pack that produced a gallery's templates."""

    name: str
    reference: str
    fingerprint: str


class Gallery:
    """An open gallery: the SQLite file of people, templates, sightings and the audit log. It is not thread-safe."""

    def __init__(self, path: Path, create_for: Pack | PackRecord | None = None, operator: str | None = None) -> None:
        """Open the gallery at `path`, migrating an older format. If it is missing, create it for `create_for`.

        The audit log attributes changes to the console's `operator`, or else to the user who runs this process.
        """
        self.path, self.operator = path, operator
        self._in_write_transaction = False
        create_for = create_for if create_for and is_missing_or_empty(path) else None
        try:
            if create_for:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode=0o600)
                path.chmod(0o600)
            elif not path.exists():
                raise EdgefaceError(f"{path}: no such gallery; make one with `edgeface enroll`")
            elif not path.is_file():
                raise EdgefaceError(f"{path}: cannot open the gallery: not a regular file")
            self._db = open_connection(path)
        except (OSError, sqlite3.Error) as error:
            raise EdgefaceError(f"{path}: cannot open the gallery: {describe_error(error)}") from error
        try:
            self._initialize_database(create_for)
            self.live_stream = str(self._read_metadata("live_stream")[0])
        except EdgefaceError:
            self.close()
            raise

    def get_pack_record(self) -> PackRecord:
        """Return the stored record of the gallery's default pack."""
        return PackRecord(*map(str, self._read_metadata("pack, manifest, fingerprint")))

    def resolve_pack(self, requested_pack: str | Path | None, models: str | Path | None) -> Pack:
        """Load `requested_pack`, or the gallery's default if it is None, and check that it is compatible."""
        manifest = self.get_pack_record().reference
        if requested_pack is None and manifest not in BUILT_IN_PACKS and not Path(manifest).exists():
            raise EdgefaceError(
                f"{self.path}: its pack's manifest {manifest} is gone; name it with --pack, "
                "or permanently with `edgeface gallery use`"
            )
        pack = load_pack(requested_pack or manifest, models)
        self.require_compatible_pack(pack)
        return pack

    def require_compatible_pack(self, pack: Pack | PackRecord) -> None:
        """Raise IncompatiblePackError if the embeddings of `pack` cannot be compared with those in the gallery.

        A gallery that has never had a photo accepts any pack, and adopts that of the transaction that stores its first.
        """
        if not self._read_metadata("revision OR EXISTS (SELECT 1 FROM photos)")[0]:
            if self._in_write_transaction:
                self.record_pack(pack)
        elif pack.fingerprint != (stored_pack := self.get_pack_record()).fingerprint:
            raise IncompatiblePackError(
                f"{self.path} was made with the {stored_pack.name} pack, and {pack.reference} makes different "
                "embeddings; change packs with `edgeface gallery rebuild --pack`"
            )

    def record_pack(self, pack: Pack | PackRecord) -> None:
        """Store `pack` as the gallery's default. Call this within a `write_transaction`."""
        parameters = [pack.name, pack.reference, pack.fingerprint]
        self._db.execute("UPDATE gallery SET pack = ?, manifest = ?, fingerprint = ?", parameters)

    def load_templates(self) -> TemplateSet:
        """Return the templates of all unexpired people in enrolment order, excluding held photos."""
        people, person_ids, qualities = list[str](), list[str](), list[float]()
        # These buffers grow in place, so that no template is held in memory twice.
        embedding_buffer, occluded_buffer = bytearray(), bytearray()
        with self.transaction() as db:
            revision = self.get_revision()
            cases = dict(db.execute("SELECT name, case_name FROM people WHERE case_name > ''"))
            cursor = db.execute(  # CROSS JOIN fixes the join order, and avoids a sort that would copy every template.
                "SELECT name, uid, quality, embedding, disguised FROM people"
                " CROSS JOIN templates ON people.id = person JOIN intake USING (photo)"
                f" WHERE held IS NULL AND (expires IS NULL OR expires > {NOW}) ORDER BY people.id"
            )
            reference_blobs: tuple[bytes, ...] = ()
            while rows := cursor.fetchmany(_FETCH_BATCH_SIZE):
                names, uids, row_qualities, embedding_blobs, occluded_blobs = zip(*rows, strict=True)
                reference_blobs = reference_blobs or embedding_blobs[:1]
                # Decoding the first embedding with every batch checks that all embeddings have the same size.
                matrix = self.decode_embeddings(reference_blobs + embedding_blobs)[1:]
                if any(occluded_blobs):
                    zero_blob = bytes(len(MAJOR_OCCLUSIONS) * matrix.shape[1])
                    occluded_buffer += bytes(len(people) * len(zero_blob) - len(occluded_buffer))
                    occluded_buffer += b"".join(
                        blob if isinstance(blob, bytes) and len(blob) == len(zero_blob) else zero_blob
                        for blob in occluded_blobs
                    )
                embedding_buffer += matrix.data
                people += names
                person_ids += uids
                qualities += row_qualities
        if not people:
            return TemplateSet([], np.empty(0), self.decode_embeddings(()), revision)
        matrix, occluded_rows = np.frombuffer(embedding_buffer, "<f4").reshape(len(people), -1), None
        if occluded_buffer:
            occluded_buffer += bytes(len(MAJOR_OCCLUSIONS) * matrix.size - len(occluded_buffer))
            occluded_rows = np.frombuffer(occluded_buffer, np.int8).reshape(len(people), len(MAJOR_OCCLUSIONS), -1)
        return TemplateSet(people, np.array(qualities), matrix, revision, occluded_rows, person_ids, cases)

    def decode_embeddings(self, blobs: tuple[bytes, ...]) -> Array:
        """Decode `blobs` into a float32 array of shape (count, dimensions). Raise EdgefaceError if any is corrupt."""
        if not blobs:
            return np.empty((0, 0), np.float32)
        with suppress(TypeError, ValueError):
            matrix = np.frombuffer(b"".join(blobs), "<f4").reshape(len(blobs), -1)
            if len(set(map(len, blobs))) == 1 and np.isfinite(matrix).all():
                return matrix
        raise EdgefaceError(f"{self.path}: some templates are damaged; see `edgeface gallery check`")

    def get_revision(self) -> int:
        """Return the counter that increases with each change to the searchable people or to the pack."""
        return int(self._read_metadata("revision")[0])

    def get_templates_version(self) -> object:
        """Return a cheap token that changes whenever the result of `load_templates` does."""
        return self._read_metadata(f"revision, (SELECT max(expires) FROM people WHERE expires <= {NOW})")

    def select(self, query: str, *parameters: object) -> list[Any]:
        """Execute `query` with `parameters` in a transaction, and return all rows."""
        with self.transaction():
            return self._db.execute(query, parameters).fetchall()

    def select_untrusted(self, query: str, *parameters: object) -> list[Any]:
        """Run `select` on rows that may have been tampered with. Invalid UTF-8 is escaped instead of raising."""
        self._db.text_factory = lambda data: data.decode(errors="backslashreplace")
        try:
            return self.select(query, *parameters)
        finally:
            self._db.text_factory = str

    def set_lock_timeout(self, seconds: float) -> None:
        """Set how long later statements wait for another connection's lock."""
        self._db.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    @contextmanager
    def transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        """Open a transaction that commits unless the block raises. A nested call joins the outer transaction."""
        if self._db.in_transaction:
            yield self._db
            return
        with self._translate_sqlite_errors(), self._db:
            self._db.execute(f"BEGIN {mode}")
            yield self._db

    @contextmanager
    def write_transaction(self, revision_increment: int = 1) -> Iterator[sqlite3.Connection]:
        """Open a write transaction that adds `revision_increment` to the revision. Pass 0 if no search is affected."""
        with self.transaction("IMMEDIATE") as db:
            self.get_format_version()  # This raises if a newer release has migrated the file since it was opened.
            was_in_write_transaction, self._in_write_transaction = self._in_write_transaction, True
            try:
                yield db
            finally:
                self._in_write_transaction = was_in_write_transaction
            db.execute(
                f"UPDATE gallery SET revision = revision + ?, latest_time = max(latest_time, {NOW})",
                [revision_increment],
            )

    def compact(self) -> None:
        """Rewrite the file with VACUUM. DELETE zeroes a row, but not the copies left when SQLite moved that row."""
        with self._translate_sqlite_errors():
            with self.transaction("IMMEDIATE"):  # This raises if the connection is read-only.
                (erasure_revision,) = self._read_metadata("erasing")
            vacuum_database(self.path)
            self.truncate_wal()
            if erasure_revision:  # The marker stays set if another removal has changed it in the meantime.
                self._db.execute("UPDATE gallery SET erasing = 0 WHERE erasing = ?", [erasure_revision])

    def truncate_wal(self) -> None:
        """Truncate SQLite's write-ahead log, which retains deleted data.

        edgeface never enables WAL mode, but another program may have done so.
        """
        with self._translate_sqlite_errors():
            if self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise EdgefaceError(f"{self.path}: its write-ahead log is in use; run `edgeface gallery compact` later")

    def is_read_only(self) -> bool:
        """Return whether the file or its directory is unwritable. No write bit means read-only, even for root."""
        # SQLite writes a journal in the file's directory.
        return not (
            is_directory_writable(self.path) and os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o222
        )

    def get_format_version(self) -> int:
        """Return the file's format version. Raise EdgefaceError if it is not a gallery or is unsupported."""
        with self.transaction() as db:
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise EdgefaceError(f"{self.path}: not an edgeface gallery")
            version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if not 1 <= version <= FORMAT_VERSION:
            raise EdgefaceError(
                f"{self.path}: gallery format {version}, but this edgeface reads 1 to {FORMAT_VERSION}; upgrade it"
            )
        return version

    def close(self) -> None:
        self._db.close()

    def _initialize_database(self, create_for: Pack | PackRecord | None) -> None:
        """Set the connection's pragmas, create the schema if `create_for` is given, and migrate an older format."""
        with self._translate_sqlite_errors():
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA secure_delete = ON")
        if create_for:
            with self.transaction("IMMEDIATE") as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    create_schema(db)
                    parameters = [create_for.name, create_for.reference, create_for.fingerprint, uuid.uuid4().hex]
                    columns = "pack, manifest, fingerprint, live_stream, revision"
                    db.execute(f"INSERT INTO gallery ({columns}) VALUES (?, ?, ?, ?, 0)", parameters)
        if self.get_format_version() < FORMAT_VERSION:
            self._migrate()

    def _migrate(self) -> None:
        """Migrate to FORMAT_VERSION. A read-only file is not modified: a private copy is migrated instead."""
        if read_only := self.is_read_only():
            with self._translate_sqlite_errors(), closing(self._db) as original_db:
                self._db = open_private_copy(original_db, self.path)
        with self.transaction("IMMEDIATE") as db:
            migrate_schema(db, self.get_format_version())
        if read_only:
            self._db.execute("PRAGMA query_only = ON")

    def _read_metadata(self, columns: str) -> tuple[Any, ...]:
        """Return the SQL expressions `columns` from the single row of the `gallery` table."""
        if not (rows := self.select(f"SELECT {columns} FROM gallery")):
            raise EdgefaceError(f"{self.path}: damaged: it does not say which pack made it")
        return tuple(rows[0])

    @contextmanager
    def _translate_sqlite_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise EdgefaceError(f"{self.path}: cannot use the gallery: {error}") from error


def open_gallery(path: str | Path) -> "closing[Gallery]":
    """Open the existing gallery at `path`, as a context manager that closes it."""
    return closing(Gallery(Path(path)))


def is_missing_or_empty(path: Path) -> bool:
    """Return whether a gallery can be created at `path` without overwriting data."""
    if path.is_file() and Path(f"{path}-journal").exists():
        # A read rolls back a killed process's transaction, which may be the one that was creating the gallery.
        with suppress(sqlite3.Error), closing(open_connection(path)) as db:
            db.execute("PRAGMA user_version")
    return not path.exists() or (path.is_file() and not path.stat().st_size)
