"""Direct access to a gallery's tables and files, for tests of what is stored."""

import sqlite3
from contextlib import closing


def execute_sql(path, sql, *parameters):
    """Execute and commit `sql` on the database at `path`, and return all result rows."""
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql, parameters).fetchall()


def dump_without_audit_log(gallery):
    """Return an SQL dump without the `audit` and `gallery` rows, the only ones that a non-storing search changes."""
    with closing(sqlite3.connect(gallery)) as db:
        return [line for line in db.iterdump() if not line.startswith(('INSERT INTO "audit"', 'INSERT INTO "gallery"'))]


def find_residual_images(jpegs, directory):
    """Return those of `jpegs` of which a sampled 24-byte fragment occurs in a file under `directory`."""
    contents = b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())
    # The first 640 bytes are skipped because they hold the JPEG tables, which are the same in every image.
    return [
        jpeg
        for jpeg in jpegs
        if any(jpeg[offset : offset + 24] in contents for offset in range(640, len(jpeg) - 24, 400))
    ]
