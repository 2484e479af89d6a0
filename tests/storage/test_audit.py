"""Tests of the audit log: what it records, how records are attributed to people, and tamper detection."""

import json
import random

import pytest
from conftest import HOPPER, run_cli, save_jpeg
from support.console_clients import add_photo, record_sighting, submit_review
from support.database import execute_sql
from support.review_queue import ANN, BOB
from support.review_queue import store as store

import edgeface
from edgeface import EdgefaceError
from edgeface.api import console as api
from edgeface.gallery import person_updates
from edgeface.gallery.people import list_people
from edgeface.review import audit_queries, audit_verification, removal, retention


@pytest.mark.parametrize(
    ("tampering_sql", "expected_message"),
    [
        ("UPDATE audit SET actor = 'eve' WHERE id = 2", "record 2 has been altered"),
        ("DELETE FROM audit WHERE id = 1", "record 1 is missing"),
        ("DELETE FROM audit WHERE id >= 5", "record 5 is missing"),
        (
            "INSERT INTO audit SELECT 9, at, actor, via, action, person, details, hash, NULL FROM audit LIMIT 1",
            "7 to 8",
        ),
        ("UPDATE reviews SET verdict = 'same', rank = 1", "not the one that was logged"),
        ("UPDATE reviews SET note = 'sure'", "not the one that was logged"),
        ("UPDATE reviews SET note = NULL", "a note on entry 1 has been deleted"),
        ("UPDATE reviews SET retracted = 5", "whether it was taken back"),
        ("UPDATE audit SET person_id = NULL WHERE id = 2", "record 2 has been altered"),
        ("DELETE FROM reviews", "review of record 3 has been deleted"),
        ("UPDATE entries SET state = 'confirmed'", "do not bear out"),
        ("UPDATE entries SET person = 2", "about someone else"),
    ],
)
def test_verification_detects_tampering_after_more_records_are_appended(store, tampering_sql, expected_message):
    record_sighting(store, 1, ANN)
    submit_review(store, "ada", "same")
    submit_review(store, "ben", "different", note="ears")
    retention.set_retention_days(store, 9)
    execute_sql(store.path, tampering_sql)
    retention.set_retention_days(store, 10)
    assert expected_message in " ".join(api.verify_audit(store.path).problems)


def test_expected_hash_detects_rolled_back_log(store):
    backup = store.path.read_bytes()
    retention.set_retention_days(store, 9)
    result = run_cli("audit", "verify", "--gallery", store.path)
    head_hash = result.stdout.partition("Last hash: ")[2].split()[0]
    retention.set_retention_days(store, 10)
    assert (result.returncode, api.verify_audit(store.path, expect=head_hash).problems) == (0, [])
    store.path.write_bytes(backup)
    result = run_cli("audit", "verify", "--gallery", store.path, "--expect", head_hash)
    assert (result.returncode, "no record has the hash" in result.stderr) == (1, True)


def test_change_is_rolled_back_if_audit_write_fails(store):
    execute_sql(store.path, "CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    with pytest.raises(EdgefaceError, match="disk is full"):
        removal.remove_people(store, [ANN])
    assert store.load_templates().person_names == [ANN, BOB]


def test_searches_are_logged_unless_gallery_is_read_only(dlib_gallery, tmp_path, caplog):
    gallery, photo = dlib_gallery, save_jpeg(tmp_path / "probe.jpg", HOPPER[30:200, 20:200])
    edgeface.identify(photo, gallery, fpir=1)
    (record,) = json.loads(run_cli("audit", "show", "--action", "search", "--json", "--gallery", gallery).stdout)
    expected_details = {"sources": [str(photo)], "pack": "dlib", "threshold": 1, "revision": 1}
    assert (expected_details.items() <= record["details"].items(), record["via"]) == (True, "command")
    gallery.chmod(0o400)
    initial_bytes, result = gallery.read_bytes(), edgeface.identify(photo, gallery)
    assert (result.problems, len(result.events[0].candidates), gallery.read_bytes() == initial_bytes) == ([], 1, True)
    assert "not in the audit log" in caplog.text


@pytest.mark.parametrize("column", ["at", "actor", "via", "action", "person", "person_id", "details", "hash"])
def test_corrupt_record_is_reported_as_altered_and_remains_readable(store, column):
    record_sighting(store, 1, ANN)
    submit_review(store, "ada", "same")
    person_updates.rename_person(store, ANN, "Ann Married")
    removal.remove_people(store, ["Ann Married"])
    corrupt_texts = [
        '{"entries": null}',
        '{"entries": [[1], {}]}',
        '{"entries": 1e999, "was": []}',
        "[[1, 2]]",
        "null",
        "[" * 9999,
    ]
    for sql_value in (*(f"'{text}'" for text in corrupt_texts), "7", "x'ff'", "CAST(x'ff' AS TEXT)"):
        for record_id in (3, 4, 5):
            with store.transaction() as db:
                db.execute(f"UPDATE audit SET {column} = {sql_value} WHERE id = ?", [record_id])
                assert f"record {record_id} has been altered" in " ".join(
                    audit_verification.verify_audit_log(store).problems
                )
                for selection in (audit_queries.AuditFilter(), audit_queries.AuditFilter(person=ANN, actor="ada")):
                    json.dumps(
                        [
                            (vars(record), record.about, record.in_full)
                            for record in audit_queries.select_audit_records(store, selection)[0]
                        ]
                    )
                db.rollback()


def test_records_are_attributed_to_the_right_person_across_renames_and_name_reuse(store):
    rng, names, person_id_by_record = random.Random(3), [ANN, BOB, "Cy"], {}
    with store.transaction("IMMEDIATE"):
        for _ in range(60):
            id_by_name, name = {person.name: person.id for person in list_people(store)}, rng.choice(names)
            available_names = [new_name for new_name in names if new_name not in id_by_name or new_name == name]
            if name not in id_by_name:
                add_photo(store, name, str(rng.random()))
            elif rng.random() < 0.85:
                person_updates.rename_person(store, name, rng.choice(available_names))
            else:
                removal.remove_people(store, [name])
            person_id_by_record[audit_queries.select_audit_records(store, audit_queries.AuditFilter(), 1)[0][0].id] = (
                id_by_name.get(name) or list_people(store, name)[0].id
            )
    assert max(list(person_id_by_record.values()).count(person.id) for person in list_people(store)) > 2
    for _ in ("as written", "as format 2 wrote them"):
        for person in list_people(store):
            person_records = [
                record for record in api.audit_log(store.path, person=person.name) if record.id in person_id_by_record
            ]
            assert [(record.id, record.name) for record in person_records] == [
                (record_id, person.name)
                for record_id, person_id in person_id_by_record.items()
                if person_id == person.id
            ]
        execute_sql(store.path, "UPDATE audit SET person_id = NULL")
