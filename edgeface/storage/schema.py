"""The current schema of a gallery, and SQL fragments that depend on it. migrations.py converts older formats."""

import sqlite3

FORMAT_VERSION = 4
APPLICATION_ID = int.from_bytes(b"EDGF", "big")
NOW = "(strftime('%Y-%m-%dT%H:%M:%SZ'))"
NEW_UID = "lower(hex(randomblob(8)))"
# A page-sized blob stored before an image pushes the whole image into overflow pages. SQLite never moves those pages
# and zeroes them on deletion, so the image is erased without a rewrite of the file, which would block a live service.
SPACER = "zeroblob((SELECT page_size FROM pragma_page_size))"
# This condition selects the entries whose images are erased when their retention period ends.
ERASABLE = "pictures > 0 AND state != 'confirmed' AND hold IS NULL"
# This statement fills `entry_candidates` from the sighting that each entry shows.
ADD_CANDIDATES = """INSERT OR IGNORE INTO entry_candidates SELECT people.id, entries.id
    FROM entries JOIN sightings USING (stream, seq) JOIN json_each(event, '$.candidates') AS named
    JOIN people ON name = json_extract(named.value, '$.person')"""

# TEXT timestamps are UTC in ISO 8601. A `track` column holds an encounter ID, which is the `id` of its events.
# Column order matches that of a migrated gallery. Statements are split at semicolons, so comments contain none.
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};

-- Settings and counters of the whole gallery, in a single row.
CREATE TABLE gallery (
    pack TEXT NOT NULL,                          -- Name of the default model pack.
    manifest TEXT NOT NULL,                      -- Built-in name or manifest path of that pack.
    fingerprint TEXT NOT NULL,                   -- Packs with equal fingerprints make comparable embeddings.
    revision INTEGER NOT NULL,                   -- Incremented by each change that affects a search.
    live_stream TEXT NOT NULL,                   -- Stream ID of live runs, and the salt of the audit log.
    erasing INTEGER NOT NULL DEFAULT 0,          -- Revision of a removal that awaits compaction, or 0.
    retention_days INTEGER NOT NULL DEFAULT 30,
    audit_count INTEGER NOT NULL DEFAULT 0,
    audit_head TEXT,                             -- Hash of the last audit record.
    latest_time TEXT NOT NULL DEFAULT ''         -- Latest time of any write, to detect a clock that is behind.
);

---------------------------------------------------- The watchlist ----------------------------------------------------

CREATE TABLE people (
    id INTEGER PRIMARY KEY,                      -- SQLite may reuse it after a removal.
    name TEXT NOT NULL UNIQUE,
    reason TEXT,
    source TEXT,
    expires TEXT,
    since INTEGER NOT NULL DEFAULT 0,            -- First revision in which the person had this name.
    uid TEXT,                                    -- The public ID. It is never reused, and survives renames.
    case_name TEXT
);
CREATE INDEX people_by_expiry ON people (expires);
CREATE UNIQUE INDEX people_by_uid ON people (uid);
CREATE INDEX people_by_case ON people (case_name);

-- Resolves the names in a search of an earlier revision. A name applied while since <= revision < until.
CREATE TABLE former_names (
    name TEXT NOT NULL,
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    since INTEGER NOT NULL,
    until INTEGER NOT NULL
);
CREATE INDEX former_names_by_name ON former_names (name);
CREATE INDEX former_names_by_person ON former_names (person);

CREATE TABLE photos (
    id INTEGER PRIMARY KEY,
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    sha256 TEXT NOT NULL UNIQUE,
    enrolled TEXT NOT NULL DEFAULT {NOW},
    box TEXT NOT NULL,                           -- Bounding box of the face within the region.
    region BLOB NOT NULL                         -- Image of the face and its surroundings, for rebuilding templates.
);
CREATE INDEX photos_by_person ON photos (person);

-- Admission state of each photo. In the photos table, a query would have to read past every image blob.
CREATE TABLE intake (
    photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE,
    file TEXT,
    held TEXT,                                   -- Why the photo is excluded from searches, or null.
    rival INTEGER REFERENCES people ON DELETE SET NULL,  -- Another person whom the photo matches.
    accepted TEXT,
    terms TEXT                                   -- JSON terms that apply to the person once the photo is accepted.
);
CREATE INDEX intake_by_rival ON intake (rival);

CREATE TABLE templates (
    photo INTEGER NOT NULL REFERENCES photos ON DELETE CASCADE,
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    quality REAL NOT NULL,
    embedding BLOB NOT NULL,                     -- Little-endian float32 vector.
    disguised BLOB                               -- One int8 vector for each of MAJOR_OCCLUSIONS.
);
CREATE INDEX templates_by_photo ON templates (photo);
CREATE INDEX templates_by_person ON templates (person);

---------------------------------------------------- Search results ---------------------------------------------------

-- Candidate and withdrawal events. Rows are never deleted, so that a stream has no gaps.
CREATE TABLE sightings (
    stream TEXT NOT NULL,
    seq INTEGER NOT NULL,
    track TEXT NOT NULL,
    stored TEXT NOT NULL DEFAULT {NOW},
    event TEXT NOT NULL,                         -- The event as JSON.
    clip_sha256 TEXT,
    version TEXT NOT NULL,                       -- Release of edgeface that ran the search.
    checksums TEXT NOT NULL,                     -- Checksums of the models, as JSON.
    threshold REAL NOT NULL,                     -- The search's fpir.
    spacer BLOB,                                 -- Padding that moves the image to overflow pages.
    picture BLOB,                                -- The best face crop, as a JPEG.
    PRIMARY KEY (stream, seq)
);
CREATE INDEX sightings_by_track ON sightings (track);

-- The remaining face crops of a sighting.
CREATE TABLE looks (
    stream TEXT NOT NULL,
    seq INTEGER NOT NULL,
    number INTEGER NOT NULL,
    spacer BLOB,
    picture BLOB NOT NULL,
    PRIMARY KEY (stream, seq, number),
    FOREIGN KEY (stream, seq) REFERENCES sightings
);

-- Redacted video from live cameras. A clip's excerpt is generated on request, and is not stored.
CREATE TABLE excerpts (track TEXT PRIMARY KEY, spacer BLOB, video BLOB NOT NULL, frame BLOB NOT NULL);

-- Early alerts of the live stream that lack a final event, with the run that must send it.
CREATE TABLE open_alerts (
    track TEXT NOT NULL,
    run INTEGER NOT NULL,
    stream TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (track, run),
    FOREIGN KEY (stream, seq) REFERENCES sightings
);

-- Checkpoints for replay --resume.
CREATE TABLE finished_clips (
    clip TEXT NOT NULL,                          -- Digest of the file's path and metadata.
    search TEXT NOT NULL,                        -- Digest of the release, pack, templates and options.
    at TEXT NOT NULL DEFAULT {NOW},
    stream TEXT NOT NULL,
    events BLOB NOT NULL,                        -- Compressed JSON, in which a candidate event is only its seq.
    PRIMARY KEY (clip, search)
);

-- Metadata of the clips that were searched.
CREATE TABLE recordings (
    sha256 TEXT PRIMARY KEY,
    path BLOB NOT NULL,
    folder BLOB NOT NULL,                        -- Distinguishes unnamed cameras.
    camera TEXT,
    started TEXT,
    time_source TEXT,                            -- Origin of the start time, such as a tag or the file's name.
    time_note TEXT,
    duration REAL,
    latitude REAL,
    longitude REAL,
    upside_down INTEGER NOT NULL,
    stamp TEXT                                   -- The file's stat signature at the time that it was hashed.
);
CREATE INDEX recordings_by_start ON recordings (camera, started);

-- Cameras that live runs monitor. The settings are JSON, and include any password.
CREATE TABLE cameras (name TEXT PRIMARY KEY, settings TEXT NOT NULL);

--------------------------------------------------- The review queue --------------------------------------------------

CREATE TABLE entries (
    id INTEGER PRIMARY KEY,
    track TEXT NOT NULL,
    began REAL,                                  -- Start and end of the encounter, in seconds of the source.
    ended REAL,
    leader INTEGER REFERENCES people ON DELETE SET NULL,  -- The top match.
    person INTEGER REFERENCES people ON DELETE SET NULL,  -- The top match, unless another candidate was confirmed.
    stream TEXT NOT NULL,                        -- With seq, the sighting that the entry shows.
    seq INTEGER NOT NULL,
    source TEXT,
    mode TEXT,
    seen TEXT NOT NULL,                          -- Recording time if it is known, or else the time of the search.
    standing TEXT NOT NULL,                      -- early, final or withdrawn.
    state TEXT NOT NULL,                         -- A ReviewState.
    pictures INTEGER NOT NULL,                   -- Number of stored face crops.
    kept_since TEXT NOT NULL DEFAULT {NOW},  -- Start of the retention period.
    hold TEXT,                                   -- Reason for a legal hold, or null.
    clip TEXT,                                   -- SHA-256 of the clip.
    camera TEXT,
    recorded TEXT,                               -- Recording time, or null if it is unknown.
    grouping INTEGER,                            -- Entries that are reviewed together share this value.
    FOREIGN KEY (stream, seq) REFERENCES sightings
);
CREATE INDEX entries_by_track ON entries (track);
CREATE INDEX entries_by_state ON entries (state);
CREATE INDEX entries_by_leader ON entries (leader);
CREATE INDEX entries_by_person ON entries (person);
CREATE INDEX entries_to_erase ON entries (kept_since) WHERE {ERASABLE};
CREATE INDEX entries_on_hold ON entries (id) WHERE hold IS NOT NULL;
CREATE INDEX entries_by_clip ON entries (clip);
CREATE INDEX entries_by_camera ON entries (camera, recorded);
CREATE INDEX entries_by_grouping ON entries (grouping, state, seen);

-- Each entry's candidates, at every rank.
CREATE TABLE entry_candidates (
    person INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    entry INTEGER NOT NULL REFERENCES entries,
    PRIMARY KEY (person, entry)
) WITHOUT ROWID;
CREATE INDEX entry_candidates_by_entry ON entry_candidates (entry);

-- The parts of an entry's sighting that lie in the preceding or following segments of a recording.
CREATE TABLE continuations (
    entry INTEGER NOT NULL REFERENCES entries,
    clip TEXT NOT NULL,
    track TEXT NOT NULL,
    began REAL NOT NULL,
    ended REAL NOT NULL,
    early INTEGER NOT NULL,
    PRIMARY KEY (entry, track)
);
CREATE INDEX continuations_by_track ON continuations (track);
CREATE INDEX continuations_by_clip ON continuations (clip);
CREATE VIEW parts AS SELECT id AS entry, clip, track, began, ended FROM entries
    UNION ALL SELECT entry, clip, track, began, ended FROM continuations;

-- The clock's state when an entry's kept_since was set, so that the time can be corrected if the clock was behind.
CREATE TABLE clock_readings (
    entry INTEGER PRIMARY KEY REFERENCES entries,
    behind TEXT,
    boot TEXT NOT NULL,
    booted REAL NOT NULL
);

CREATE TABLE reviews (
    entry INTEGER NOT NULL REFERENCES entries,
    reviewer TEXT NOT NULL,
    at TEXT NOT NULL,
    verdict TEXT NOT NULL,                       -- same, different or unsure.
    rank INTEGER,                                -- Rank of the candidate that the reviewer chose.
    note TEXT,
    salt TEXT NOT NULL,                          -- Salt of the audit log's commitment to the note.
    record INTEGER NOT NULL UNIQUE,              -- ID of the review's audit record.
    retracted INTEGER                            -- ID of the retraction's audit record, or null.
);
CREATE UNIQUE INDEX reviews_by_entry ON reviews (entry, reviewer, coalesce(retracted, 0));

-- The entries that have both reviews, in order of completion.
CREATE TABLE outcomes (seq INTEGER PRIMARY KEY, entry INTEGER NOT NULL UNIQUE REFERENCES entries);

CREATE TABLE operators (name TEXT PRIMARY KEY, role TEXT NOT NULL, password_hash TEXT NOT NULL);

---------------------------------------------------- The audit log ----------------------------------------------------

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    at TEXT NOT NULL,
    actor TEXT NOT NULL,
    via TEXT NOT NULL,                           -- console or command.
    action TEXT NOT NULL,
    person TEXT,                                 -- Salted hash of the person's name.
    details TEXT NOT NULL,                       -- JSON.
    hash TEXT NOT NULL,                          -- Covers this record and the previous record's hash.
    person_id TEXT                               -- The person's uid. It is null in records from format 2.
);
CREATE INDEX audit_by_action ON audit (action);
CREATE INDEX audit_by_actor ON audit (actor);
CREATE INDEX audit_by_person ON audit (person);
CREATE INDEX audit_by_person_id ON audit (person_id)
"""


def create_schema(db: sqlite3.Connection) -> None:
    """Create the current schema in the empty database `db`, within the caller's transaction."""
    for statement in _SCHEMA.split(";"):  # `executescript` would commit the transaction.
        db.execute(statement)
