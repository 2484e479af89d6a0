"""The `finished_clips` table, which holds opaque replay checkpoints by clip version and search digest."""

from edgeface.storage.database import Gallery


def load_checkpoint(gallery: Gallery, clip_version: str, search_digest: str) -> tuple[str, bytes] | None:
    """Return the stream ID and the payload that `save_checkpoint` stored, or None if there is no checkpoint."""
    query = "SELECT stream, events FROM finished_clips WHERE clip = ? AND search = ?"
    return next(iter(gallery.select(query, clip_version, search_digest)), None)


def save_checkpoint(gallery: Gallery, clip_version: str, search_digest: str, stream: str, payload: bytes) -> None:
    """Store or replace a checkpoint. A read-only gallery is left unchanged."""
    with gallery.transaction("IMMEDIATE") as db:
        if not gallery.is_read_only():
            db.execute(
                "INSERT OR REPLACE INTO finished_clips (clip, search, stream, events) VALUES (?, ?, ?, ?)",
                [clip_version, search_digest, stream, payload],
            )
