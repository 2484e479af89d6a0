"""Tests of removing people and photos, and of what remains in sightings, entries and the database file."""

import sqlite3
from contextlib import closing

import pytest
from support.console_clients import create_synthetic_gallery, generate_noise_jpeg, record_sighting, submit_review
from support.database import execute_sql, find_residual_images
from support.galleries import (
    enroll_portraits,
    insert_sighting,
    list_searchable_names,
    list_stored_sightings,
    make_portrait,
)
from support.galleries import three_person_gallery as three_person_gallery
from support.review_queue import ANN, BOB, count_stored_images, summarize_queue
from support.review_queue import store as store

import edgeface
from edgeface.gallery import person_updates
from edgeface.recognition.events import GalleryState
from edgeface.review import removal, retention
from edgeface.storage.validation import contains_name


def test_rename_and_removal_update_stored_sightings(three_person_gallery):
    for seq, names in enumerate([["Zoë"], ["Ann", "Zoë"], ["Ann"]]):
        insert_sighting(three_person_gallery, seq, *names)
    edgeface.rename_person("Zoë", 'Zoë "Z" O\'Hara', three_person_gallery)
    assert list_stored_sightings(three_person_gallery)[1] == ("candidate", ["Ann", 'Zoë "Z" O\'Hara'], True)
    edgeface.remove_people('Zoë "Z" O\'Hara', three_person_gallery)
    assert list_stored_sightings(three_person_gallery) == [
        ("withdrawn", [], False),
        ("candidate", ["Ann"], False),
        ("candidate", ["Ann"], True),
    ]


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_removal_leaves_no_residual_bytes_in_any_file(tmp_path, journal_mode):
    all_photos = [make_portrait(f"person-{index:03}-of-interest", str(index)) for index in range(150)]
    path, removed_photos = enroll_portraits(tmp_path / "g.db", *all_photos), all_photos[::10]
    # This connection simulates another program that leaves copies of rows in free pages and stays connected.
    with closing(sqlite3.connect(path)) as external_db:
        external_db.executescript(
            f"PRAGMA journal_mode = {journal_mode}; PRAGMA secure_delete = OFF;"
            " CREATE TABLE copy AS SELECT * FROM photos JOIN templates ON photo = id; DROP TABLE copy"
        )
        byte_patterns = [insert_sighting(path, 1, removed_photos[0].person)[2000:2032]]
        for photo in removed_photos:
            byte_patterns += [
                photo.person.encode(),
                photo.sha256.encode(),
                photo.region_jpeg[700:732],
                photo.template.to_columns()[1][:32],
            ]
        edgeface.remove_people([photo.person for photo in removed_photos], path)
        disk_bytes = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert [pattern for pattern in byte_patterns if pattern in disk_bytes] == []
    assert all_photos[1].template.to_columns()[1][:32] in disk_bytes
    assert len(list_searchable_names(path)) == 135


def test_removing_last_photo_removes_the_person(three_person_gallery):
    first_photo, second_photo = edgeface.show_person("Ann", three_person_gallery).photos
    edgeface.remove_photos("Ann", first_photo.id, three_person_gallery)
    assert list_searchable_names(three_person_gallery).count("Ann") == 1
    edgeface.remove_photos("Ann", second_photo.id, three_person_gallery)
    assert execute_sql(three_person_gallery, "SELECT name FROM people ORDER BY name") == [("Bob",), ("Zoë",)]


def test_sightings_from_outdated_gallery_revision_reflect_removals_and_renames(store, tmp_path):
    old_state = GalleryState(2, store.get_revision())
    removal.remove_people(store, [ANN])
    ann_event, ann_bob_event = (
        record_sighting(store, 1, ANN, gallery=old_state),
        record_sighting(store, 2, ANN, BOB, gallery=old_state),
    )
    assert (ann_event.decision, ann_event.candidates, [candidate.person for candidate in ann_bob_event.candidates]) == (
        "withdrawn",
        (),
        [BOB],
    )
    assert (ANN.encode() in store.path.read_bytes(), count_stored_images(store)) == (False, 0)
    create_synthetic_gallery(store.path, [ANN])  # This enrols a different person under the removed name.
    person_updates.rename_person(store, BOB, "Rob")
    assert record_sighting(store, 3, ANN, gallery=old_state).candidates == ()
    assert [candidate.person for candidate in record_sighting(store, 4, BOB, gallery=old_state).candidates] == ["Rob"]
    assert [candidate.person for candidate in record_sighting(store, 5, ANN).candidates] == [ANN]


def test_removal_erases_name_notes_and_crops_and_audit_log_still_verifies(store, tmp_path):
    for encounter_id, names in enumerate([(ANN,), (BOB, ANN), (BOB, ANN), (ANN,)], 1):
        record_sighting(store, encounter_id, *names)
    for reviewer in ("ada", "ben"):
        submit_review(store, reviewer, "same", entry_id=1, note="her scar")
        submit_review(store, reviewer, "same", entry_id=3, note=f"not {ANN}" if reviewer == "ada" else "his chin")
    retention.place_legal_hold(store, 4, f"{ANN}'s case")
    retention.place_legal_hold(store, 2, "case 7, ANN-EXAMPLE")
    person_updates.rename_person(store, ANN, "Ann Married")
    removal.remove_people(store, ["Ann Married"])
    assert summarize_queue(store) == [
        (None, "confirmed", 0),
        (BOB, "new", 2),
        (BOB, "confirmed", 2),
        (None, "withdrawn", 0),
    ]
    assert find_residual_images(
        [generate_noise_jpeg((encounter_id, 1)) for encounter_id in (1, 2, 3, 4)], tmp_path
    ) == [
        generate_noise_jpeg((2, 1)),
        generate_noise_jpeg((3, 1)),
    ]
    disk_bytes = store.path.read_bytes()
    assert [
        pattern for pattern in (b"Example", b"EXAMPLE", b"Married", b"her scar", b"his chin") if pattern in disk_bytes
    ] == [b"his chin"]
    audit_records = edgeface.audit_log(store.path, person=ANN)
    assert [record.action for record in audit_records] == ["enrol", "review", "review", "rename", "release", "remove"]
    assert edgeface.verify_audit(store.path).problems == []
    assert record_sighting(store, 5, BOB).seq == 5


def test_name_in_note_is_matched_only_as_whole_words():
    assert all(contains_name(text, "Ann O'Hara") for text in ("not ann ohara", "ANN O\u2019HARA's chin", "Ánn-O'Hara"))
    assert (
        contains_name("also the jaw", "Al"),
        contains_name("joanna", "Anna"),
        contains_name("不是王伟的", "王伟"),
    ) == (
        False,
        False,
        True,
    )
