"""Tests of migrating the sightings, reviews and audit log of galleries in older formats."""

import re
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest
from support.console_clients import PASSWORD, generate_noise_jpeg, record_sighting, submit_review
from support.database import execute_sql
from support.legacy_schemas import copy_to_schema_v1
from support.review_queue import ANN, backdate_entries, count_stored_images, summarize_queue
from support.review_queue import store as store

from edgeface.api import console as api
from edgeface.gallery import person_updates
from edgeface.gallery.people import list_people
from edgeface.review import entries, operators, outcomes, removal, retention
from edgeface.storage.database import Gallery
from edgeface.storage.migrations import migrate_schema
from edgeface.storage.schema import FORMAT_VERSION


def describe_schema(path):
    """Return the format, and the columns, foreign keys, indexes and SQL of each object, in a comparable form."""
    objects = {}
    for kind, name, sql in execute_sql(path, "SELECT type, name, sql FROM sqlite_master"):
        # ALTER TABLE changes a table's text but not its meaning, so the text is compared as a multiset of tokens.
        tokens = re.findall(r"\w+|'[^']*'|[<>!=]+", re.sub(r"--.*", "", sql or ""))
        pragmas = ("table_xinfo", "foreign_key_list", "index_xinfo")
        objects[kind, name] = (
            sorted(tokens) if kind == "table" else tokens,
            [execute_sql(path, f"PRAGMA {pragma}({name})") for pragma in pragmas],
        )
    return execute_sql(path, "SELECT * FROM pragma_application_id, pragma_user_version"), objects


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_migrated_gallery_has_the_same_schema_as_a_new_one(store, tmp_path, version):
    path = tmp_path / "old.db"
    if version == 1:
        copy_to_schema_v1(store.path, path)
    else:
        with closing(sqlite3.connect(path)) as db, db:
            db.executescript(Path(__file__).with_name("format_2.sql").read_text())
            migrate_schema(db, 2, target_version=version)
    assert execute_sql(path, "PRAGMA user_version") == [(version,)]
    Gallery(path).close()
    assert describe_schema(path) == describe_schema(store.path)


def test_format_1_sightings_become_entries_with_a_full_retention_period(store, tmp_path):
    for stream in ("first", "second"):
        record_sighting(store, 1, ANN, final=False, stream=stream)
        record_sighting(store, 1, ANN, stream=stream, source="caf\udce9")
    old_path = copy_to_schema_v1(store.path, tmp_path / "old.db")
    execute_sql(
        old_path,
        "UPDATE sightings SET stored = '2020-01-01T00:00:00Z', picture = CASE seq WHEN 2 THEN ? END",
        generate_noise_jpeg(1),
    )
    assert (api.purge(old_path), api.verify_audit(old_path).problems, api.audit_log(old_path)) == (0, [], [])
    api.retention_days(old_path, days=20)
    with closing(Gallery(old_path)) as migrated_store:
        assert (
            retention.purge_expired_images(migrated_store),
            summarize_queue(migrated_store),
            count_stored_images(migrated_store),
        ) == (
            0,
            [(ANN, "new", 1)],
            2,
        )
        record_sighting(migrated_store, 1, ANN, stream="third")
        backdate_entries(migrated_store, 20)
        assert (
            retention.purge_expired_images(migrated_store),
            summarize_queue(migrated_store),
            count_stored_images(migrated_store),
        ) == (
            1,
            [(ANN, "lapsed", 0)],
            0,
        )
    with closing(sqlite3.connect(old_path)) as db:
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.mark.parametrize("file_mode", [0o600, 0o400])
def test_format_2_gallery_opens_without_data_loss_and_verifies(tmp_path, file_mode):
    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_2.sql").read_text())
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = {name: ", ".join(row[1] for row in db.execute(f"PRAGMA table_info({name})")) for name in tables}
        original_rows = {name: db.execute(f"SELECT {columns[name]} FROM {name}").fetchall() for name in tables}
    path.chmod(file_mode)
    with closing(Gallery(path, operator="ben")) as store:
        assert {name: store.select(f"SELECT {columns[name]} FROM {name}") for name in tables} == original_rows
        assert store.select("PRAGMA foreign_key_check") == []
        assert summarize_queue(store) == [
            ("Ann Married", "confirmed", 2),
            ("Bob", "second", 2),
            (None, "rejected", 0),
            ("Cy", "new", 2),
        ]
        assert operators.verify_password(operators.find_operator(store, "ada"), PASSWORD)
        (ann,) = list_people(store, "Ann Married")
        assert entries.select_entry_ids(store, entries.EntryFilter("all", person_id=ann.id), "")[0] == [2, 1]
        if file_mode == 0o600:
            submit_review(store, "ada", "same", entry_id=2, rank=2)
            person_updates.rename_person(store, "Ann Married", "Ann Again")
            removal.remove_people(store, ["Bob"])
    assert api.verify_audit(path, expect=original_rows["audit"][-1][-1]).problems == []

    def get_logged_actions(**filters):
        return [(record.action, record.name) for record in api.audit_log(path, **filters)]

    assert [action for action, _ in get_logged_actions(person="Ann")][:4] == ["enrol", "review", "review", "rename"]
    assert get_logged_actions(person="Cy") == [("enrol", "Cy")]
    assert get_logged_actions(person="Cy", removed=True) == [
        (action, None) for action in ("enrol", "review", "review", "remove")
    ]
    assert [action for action, _ in get_logged_actions(person="Bob")][:2] == ["enrol", "review"]


def test_format_3_migration_backfills_recording_times_and_outcomes(tmp_path):
    path = tmp_path / "old.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(Path(__file__).with_name("format_2.sql").read_text())
        db.execute("UPDATE sightings SET event = json_set(event, '$.utc', '2026-01-02T03:04:05.000Z')")
        migrate_schema(db, 2, target_version=3)
    assert execute_sql(path, "PRAGMA user_version") == [(3,)]
    with closing(Gallery(path)) as store:
        assert [(outcome.seq, outcome.state) for outcome in outcomes.load_outcomes(store, 0, 9)] == [
            (1, "confirmed"),
            (2, "rejected"),
        ]
        assert entries.select_entry_groups(store, entries.EntryFilter("all", since=date(2026, 1, 2)), "", 9)[1] == 4
