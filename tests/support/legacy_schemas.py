"""Gallery databases in earlier schema versions, for migration tests."""

import sqlite3
from contextlib import closing

SCHEMA_V1 = """
CREATE TABLE gallery (pack TEXT NOT NULL, manifest TEXT NOT NULL, fingerprint TEXT NOT NULL,
    revision INTEGER NOT NULL, live_stream TEXT NOT NULL);
CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE photos (id INTEGER PRIMARY KEY, person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    sha256 TEXT NOT NULL UNIQUE, enrolled TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')), box TEXT NOT NULL,
    region BLOB NOT NULL);
CREATE TABLE templates (photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE, quality REAL NOT NULL, embedding BLOB NOT NULL);
CREATE TABLE sightings (stream TEXT NOT NULL, seq INTEGER NOT NULL, track TEXT NOT NULL,
    stored TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ')), event TEXT NOT NULL, clip_sha256 TEXT,
    version TEXT NOT NULL, checksums TEXT NOT NULL, threshold REAL NOT NULL, picture BLOB, PRIMARY KEY (stream, seq));
CREATE INDEX sightings_by_track ON sightings (track);
PRAGMA application_id = 1162102598;
PRAGMA user_version = 1;
"""


def copy_to_schema_v1(source_path, target_path):
    """Copy a gallery into a new database with schema version 1, and return `target_path`."""
    with closing(sqlite3.connect(target_path)) as db:
        db.executescript(SCHEMA_V1)
        db.execute("ATTACH ? AS new", [str(source_path)])
        for table in ("gallery", "people", "photos", "templates", "sightings"):
            columns = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})").fetchall())
            db.execute(f"INSERT INTO main.{table} SELECT {columns} FROM new.{table}")
        db.commit()
    return target_path
