"""Writing of the hash-chained audit log, which contains no image, template or name of an enrolled person."""

import hashlib
import json
import logging
import os
import pwd
from functools import cache
from typing import Any, Literal

from edgeface.common.errors import EdgefaceError
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import escape_invalid_bytes, normalize_name

AuditAction = Literal[
    "enrol", "accept", "terms", "rename", "remove", "remove-photos", "rebuild", "use-pack", "search", "review",
    "retract", "export", "hold", "release", "purge", "retention", "operator", "login", "lockout", "recording", "camera",
]  # fmt: skip

COLUMNS = "id, at, actor, via, action, person, details, person_id, hash"

log = logging.getLogger(__name__)


def append_record(gallery: Gallery, action: AuditAction, person: str | None = None, **details: object) -> int:
    """Append a record of `action` within the transaction that performs it, and return the record's id."""
    actor, via = (gallery.operator, "console") if gallery.operator else (_get_os_user(), "command")
    with gallery.write_transaction(revision_increment=0) as db:
        # Chain from the stored head, not from the last row, so that a new record cannot conceal a deleted one.
        record_count, head_hash, now = db.execute(f"SELECT audit_count, audit_head, {NOW} FROM gallery").fetchone()
        uid = (
            person
            and db.execute("SELECT max(uid) FROM people WHERE name = ?", [escape_invalid_bytes(person)]).fetchone()[0]
        )
        row = [
            record_count + 1,
            now,
            actor,
            via,
            action,
            person and hash_name(gallery, person),
            json.dumps(details),
            uid,
        ]
        head_hash = compute_chain_hash(head_hash or gallery.live_stream, row)
        db.execute(f"INSERT INTO audit ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", [*row, head_hash])
        db.execute("UPDATE gallery SET audit_count = ?, audit_head = ?", [record_count + 1, head_hash])
    return int(record_count + 1)


def try_append_record(gallery: Gallery, action: AuditAction, **details: Any) -> bool:
    """Record an `action` that proceeds even if it cannot be recorded, such as a search. Return True on success."""
    try:
        if gallery.is_read_only():
            raise EdgefaceError(f"{gallery.path} is read-only")
        append_record(gallery, action, **details)
    except EdgefaceError as error:
        log.warning("This %s is not in the audit log: %s", action, error)
        return False
    return True


def get_chain_head(gallery: Gallery) -> tuple[int, str | None]:
    """Return the number of records and the hash of the last one, which is None if the log is empty."""
    ((record_count, head_hash),) = gallery.select("SELECT audit_count, audit_head FROM gallery")
    return record_count, head_hash


def hash_name(gallery: Gallery, name: str) -> str:
    """Return the salted hash that represents `name` in the log.

    After a person is removed, only a caller who supplies the name can link it to their records.
    """
    return hashlib.sha256(f"{gallery.live_stream}:{escape_invalid_bytes(normalize_name(name))}".encode()).hexdigest()[
        :16
    ]


def hash_photo(gallery: Gallery, photo_sha256: str) -> str:
    """Return the salted hash that represents an erased photo in the log."""
    return hash_name(gallery, f"photo {photo_sha256}")


def compute_chain_hash(previous_hash: str, row: list[Any]) -> str:
    """Return a record's hash, which covers its fields in `row` and `previous_hash`."""
    # A null `person_id` is omitted, so that records of format 2, which lacks that column, still verify.
    hashed_fields = row[:-1] if row[-1] is None else row
    return hashlib.sha256(json.dumps([previous_hash, *hashed_fields], default=repr).encode()).hexdigest()


@cache
def _get_os_user() -> str:
    """Return the name of the operating system user who runs this process, with the sudo caller if there is one."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # The uid may have no passwd entry, for example in a container.
        name = f"uid {os.getuid()}"
    return escape_invalid_bytes(f"{name} (sudo by {sudo_user})" if (sudo_user := os.environ.get("SUDO_USER")) else name)
