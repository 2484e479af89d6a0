"""Migrations from each older gallery format to the next. schema.py has the current format.

A released migration never changes. A schema change increments FORMAT_VERSION and adds a migration here.
"""

import hashlib
import sqlite3

from edgeface.storage.schema import ADD_CANDIDATES, ERASABLE, FORMAT_VERSION, NOW, SPACER

_FORMAT_2 = (
    "ALTER TABLE gallery ADD COLUMN erasing INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE people ADD COLUMN reason TEXT",
    "ALTER TABLE people ADD COLUMN source TEXT",
    "ALTER TABLE people ADD COLUMN expires TEXT",
    # These columns are separate from `photos`, where a query would have to read past every image blob.
    """CREATE TABLE intake (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, file TEXT, held TEXT,
        rival INTEGER REFERENCES people ON DELETE SET NULL, accepted TEXT)""",
    "INSERT INTO intake (photo) SELECT id FROM photos",
    "ALTER TABLE templates ADD COLUMN disguised BLOB",
    "CREATE INDEX people_by_expiry ON people (expires)",
    "CREATE INDEX photos_by_person ON photos (person)",
    "CREATE INDEX templates_by_photo ON templates (photo)",
    "CREATE INDEX templates_by_person ON templates (person)",
    "CREATE INDEX intake_by_rival ON intake (rival)",
    # `since` and `until` bound the revisions in which a person had a name, for searches of an earlier revision.
    "ALTER TABLE people ADD COLUMN since INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE former_names (name TEXT NOT NULL, person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
        since INTEGER NOT NULL, until INTEGER NOT NULL)""",
    "CREATE INDEX former_names_by_name ON former_names (name)",
    "CREATE INDEX former_names_by_person ON former_names (person)",
    "ALTER TABLE sightings RENAME TO old_sightings",
    f"""CREATE TABLE sightings (stream TEXT NOT NULL, seq INTEGER NOT NULL, track TEXT NOT NULL,
        stored TEXT NOT NULL DEFAULT {NOW}, event TEXT NOT NULL, clip_sha256 TEXT, version TEXT NOT NULL,
        checksums TEXT NOT NULL, threshold REAL NOT NULL, spacer BLOB, picture BLOB, PRIMARY KEY (stream, seq))""",
    f"""INSERT INTO sightings SELECT stream, seq, track, stored, event, clip_sha256, version, checksums, threshold,
        CASE WHEN picture IS NOT NULL THEN {SPACER} END, picture FROM old_sightings ORDER BY rowid""",
    "DROP TABLE old_sightings",
    "CREATE INDEX sightings_by_track ON sightings (track)",
    """CREATE TABLE looks (stream TEXT NOT NULL, seq INTEGER NOT NULL, number INTEGER NOT NULL, spacer BLOB,
        picture BLOB NOT NULL, PRIMARY KEY (stream, seq, number), FOREIGN KEY (stream, seq) REFERENCES sightings)""",
    # `leader` is the top match. `person` equals it, unless the reviewers confirmed another candidate.
    f"""CREATE TABLE entries (id INTEGER PRIMARY KEY, track TEXT NOT NULL, began REAL, ended REAL,
        leader INTEGER REFERENCES people ON DELETE SET NULL, person INTEGER REFERENCES people ON DELETE SET NULL,
        stream TEXT NOT NULL, seq INTEGER NOT NULL, source TEXT, mode TEXT, seen TEXT NOT NULL, standing TEXT NOT NULL,
        state TEXT NOT NULL, pictures INTEGER NOT NULL, kept_since TEXT NOT NULL DEFAULT {NOW}, hold TEXT,
        FOREIGN KEY (stream, seq) REFERENCES sightings)""",
    # The retention period of migrated entries starts now, so that an upgrade erases nothing before it can be reviewed.
    """INSERT INTO entries
            (track, began, ended, leader, person, stream, seq, source, mode, seen, standing, state, pictures)
        SELECT track, json_extract(event, '$.start'), json_extract(event, '$.end'), leader, leader, stream, seq,
            json_extract(event, '$.source'), json_extract(event, '$.mode'),
            coalesce(json_extract(event, '$.utc'), stored), CASE WHEN final THEN 'final' ELSE 'early' END, 'new', 1
        FROM (SELECT sightings.rowid AS number, track, stream, seq, stored, event, people.id AS leader,
                max(coalesce(json_extract(event, '$.final'), 0)) AS final
            FROM sightings JOIN people ON name = json_extract(event, '$.candidates[0].person')
            WHERE picture IS NOT NULL AND json_valid(event) GROUP BY track, people.id) ORDER BY number""",
    "CREATE INDEX entries_by_track ON entries (track)",
    "CREATE INDEX entries_by_state ON entries (state)",
    "CREATE INDEX entries_by_leader ON entries (leader)",
    "CREATE INDEX entries_by_person ON entries (person)",
    f"CREATE INDEX entries_to_erase ON entries (kept_since) WHERE {ERASABLE}",
    "CREATE INDEX entries_on_hold ON entries (id) WHERE hold IS NOT NULL",
    "ALTER TABLE gallery ADD COLUMN retention_days INTEGER NOT NULL DEFAULT 30",
    "CREATE TABLE operators (name TEXT PRIMARY KEY, role TEXT NOT NULL, password_hash TEXT NOT NULL)",
    """CREATE TABLE audit (id INTEGER PRIMARY KEY, at TEXT NOT NULL, actor TEXT NOT NULL, via TEXT NOT NULL,
        action TEXT NOT NULL, person TEXT, details TEXT NOT NULL, hash TEXT NOT NULL)""",
    "CREATE INDEX audit_by_action ON audit (action)",
    "CREATE INDEX audit_by_actor ON audit (actor)",
    "CREATE INDEX audit_by_person ON audit (person)",
    "ALTER TABLE gallery ADD COLUMN audit_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE gallery ADD COLUMN audit_head TEXT",
    """CREATE TABLE reviews (entry INTEGER NOT NULL REFERENCES entries, reviewer TEXT NOT NULL, at TEXT NOT NULL,
        verdict TEXT NOT NULL, rank INTEGER, note TEXT, salt TEXT NOT NULL, record INTEGER NOT NULL UNIQUE,
        PRIMARY KEY (entry, reviewer))""",
    f"""CREATE TABLE finished_clips (clip TEXT NOT NULL, search TEXT NOT NULL, at TEXT NOT NULL DEFAULT {NOW},
        stream TEXT NOT NULL, events BLOB NOT NULL, PRIMARY KEY (clip, search))""",
)
_FORMAT_3 = (
    # SQLite reuses a removed person's `id`. `uid` is never reused, and is stable across renames.
    "ALTER TABLE people ADD COLUMN uid TEXT",
    "UPDATE people SET uid = derived_uid((SELECT live_stream FROM gallery), id)",
    "CREATE UNIQUE INDEX people_by_uid ON people (uid)",
    "ALTER TABLE people ADD COLUMN case_name TEXT",
    "CREATE INDEX people_by_case ON people (case_name)",
    # `terms` holds a photo's pending terms as JSON. They are applied to the person when the photo is accepted.
    "ALTER TABLE intake ADD COLUMN terms TEXT",
    # `recordings` holds clip metadata by the clip's SHA-256. `started` is UTC, and `time_source` gives its origin.
    """CREATE TABLE recordings (sha256 TEXT PRIMARY KEY, path TEXT NOT NULL, camera TEXT, started TEXT,
        time_source TEXT, duration REAL, latitude REAL, longitude REAL)""",
    # `open_alerts` lists the live stream's early alerts that lack a final event, with the `run` that must send it.
    """CREATE TABLE open_alerts (track TEXT NOT NULL, run INTEGER NOT NULL, stream TEXT NOT NULL, seq INTEGER NOT NULL,
        PRIMARY KEY (track, run), FOREIGN KEY (stream, seq) REFERENCES sightings)""",
    """INSERT INTO open_alerts SELECT track, 0, stream, seq FROM sightings WHERE rowid IN (
            SELECT max(sightings.rowid) FROM sightings, gallery WHERE stream IN (live_stream, live_stream || '-late')
            GROUP BY track
        ) AND json_valid(event) AND NOT json_extract(event, '$.final')""",
    # `latest_time` and `clock_readings` reveal later whether the clock was behind when `kept_since` was set.
    "ALTER TABLE gallery ADD COLUMN latest_time TEXT NOT NULL DEFAULT ''",
    "UPDATE gallery SET latest_time = (SELECT coalesce(max(at), '') FROM audit)",
    """CREATE TABLE clock_readings (entry INTEGER PRIMARY KEY REFERENCES entries, behind TEXT, boot TEXT NOT NULL,
        booted REAL NOT NULL)""",
    # `entry_candidates` lists each entry's candidates at every rank.
    """CREATE TABLE entry_candidates (person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
        entry INTEGER NOT NULL REFERENCES entries, PRIMARY KEY (person, entry)) WITHOUT ROWID""",
    "CREATE INDEX entry_candidates_by_entry ON entry_candidates (entry)",
    f"{ADD_CANDIDATES} WHERE json_valid(event)",
    # A retracted verdict keeps its row, and `retracted` holds the id of the retraction's audit record.
    "ALTER TABLE reviews RENAME TO old_reviews",
    """CREATE TABLE reviews (entry INTEGER NOT NULL REFERENCES entries, reviewer TEXT NOT NULL, at TEXT NOT NULL,
        verdict TEXT NOT NULL, rank INTEGER, note TEXT, salt TEXT NOT NULL, record INTEGER NOT NULL UNIQUE,
        retracted INTEGER)""",
    "INSERT INTO reviews SELECT *, NULL FROM old_reviews",
    "DROP TABLE old_reviews",
    "CREATE UNIQUE INDEX reviews_by_entry ON reviews (entry, reviewer, coalesce(retracted, 0))",
    # `person_id` is a `uid`. Earlier records cannot be backfilled, because their hashes do not cover the column.
    "ALTER TABLE audit ADD COLUMN person_id TEXT",
    "CREATE INDEX audit_by_person_id ON audit (person_id)",
)
_FORMAT_4 = (
    "DROP TABLE recordings",  # The table is always empty in format 3.
    # `stamp` is the file's stamp at the time that it was hashed. `folder` distinguishes unnamed cameras.
    """CREATE TABLE recordings (sha256 TEXT PRIMARY KEY, path BLOB NOT NULL, folder BLOB NOT NULL, camera TEXT,
        started TEXT, time_source TEXT, time_note TEXT, duration REAL, latitude REAL, longitude REAL,
        upside_down INTEGER NOT NULL, stamp TEXT)""",
    "CREATE INDEX recordings_by_start ON recordings (camera, started)",
    "ALTER TABLE entries ADD COLUMN clip TEXT",
    "ALTER TABLE entries ADD COLUMN camera TEXT",
    # `recorded` equals `seen` if the recording time is known, and is null if `seen` is only the time of the search.
    "ALTER TABLE entries ADD COLUMN recorded TEXT",
    "ALTER TABLE entries ADD COLUMN grouping INTEGER",  # Entries that are reviewed together share this value.
    """UPDATE entries SET grouping = id, (clip, camera, recorded) = (SELECT clip_sha256,
            CASE WHEN entries.mode = 'live' AND clip_sha256 IS NULL THEN entries.source END,
            CASE WHEN json_valid(event) THEN json_extract(event, '$.utc') END
        FROM sightings WHERE stream = entries.stream AND seq = entries.seq)""",
    "CREATE INDEX entries_by_clip ON entries (clip)",
    "CREATE INDEX entries_by_camera ON entries (camera, recorded)",
    "CREATE INDEX entries_by_grouping ON entries (grouping, state, seen)",
    # `continuations` holds the parts of an entry's sighting that lie in the preceding or following segments.
    """CREATE TABLE continuations (entry INTEGER NOT NULL REFERENCES entries, clip TEXT NOT NULL, track TEXT NOT NULL,
        began REAL NOT NULL, ended REAL NOT NULL, early INTEGER NOT NULL, PRIMARY KEY (entry, track))""",
    "CREATE INDEX continuations_by_track ON continuations (track)",
    "CREATE INDEX continuations_by_clip ON continuations (clip)",
    """CREATE VIEW parts AS SELECT id AS entry, clip, track, began, ended FROM entries
        UNION ALL SELECT entry, clip, track, began, ended FROM continuations""",
    # `outcomes` lists the entries that have both reviews, in order of completion.
    "CREATE TABLE outcomes (seq INTEGER PRIMARY KEY, entry INTEGER NOT NULL UNIQUE REFERENCES entries)",
    """INSERT INTO outcomes (entry) SELECT id FROM entries WHERE state IN ('confirmed', 'rejected', 'unresolved')
        ORDER BY (SELECT max(record) FROM reviews WHERE entry = entries.id)""",
    # `settings` is JSON, and includes any password.
    "CREATE TABLE cameras (name TEXT PRIMARY KEY, settings TEXT NOT NULL)",
    # Only excerpts from live cameras are stored. A clip's excerpt is generated on request.
    "CREATE TABLE excerpts (track TEXT PRIMARY KEY, spacer BLOB, video BLOB NOT NULL, frame BLOB NOT NULL)",
)
_STATEMENTS_BY_TARGET_VERSION = {2: _FORMAT_2, 3: _FORMAT_3, 4: _FORMAT_4}


def migrate_schema(db: sqlite3.Connection, version: int, target_version: int = FORMAT_VERSION) -> None:
    """Migrate `db` from format `version` to `target_version`. The caller's transaction makes this atomic."""
    db.create_function("derived_uid", 2, _derive_uid, deterministic=True)
    for next_version in range(version + 1, target_version + 1):
        for statement in _STATEMENTS_BY_TARGET_VERSION[next_version]:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {next_version}")


def _derive_uid(stream: str, person_row_id: int) -> str:
    """Return a deterministic uid, which is the same each time that a read-only gallery is migrated into a copy."""
    return hashlib.sha256(f"{stream}#{person_row_id}".encode()).hexdigest()[:16]
