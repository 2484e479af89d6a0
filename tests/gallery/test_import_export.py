"""Tests of exporting and importing people, including cleanup after a killed export."""

import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support.database import execute_sql
from support.galleries import enroll_portraits, insert_sighting, list_stored_sightings, make_portrait
from support.galleries import three_person_gallery as three_person_gallery

import edgeface
from edgeface import EdgefaceError
from edgeface.api import gallery as api
from edgeface.common.staging import create_staging_path

KILLED_EXPORT_SCRIPT = """
import os, signal, sys
import edgeface
from edgeface.gallery import import_export

def kill_process_group(output_gallery):  # This is called after the photos have been written.
    print(output_gallery.path.stat().st_size, flush=True)
    os.killpg(0, signal.SIGKILL)

import_export.get_photo_owners = kill_process_group
edgeface.export_people(sys.argv[1], sys.argv[2])
"""


@pytest.fixture
def export_path(tmp_path, three_person_gallery):
    """The path of an export of `three_person_gallery`."""
    api.export_people(tmp_path / "export.db", three_person_gallery)
    return tmp_path / "export.db"


def count_photos_by_name(gallery):
    return {person.name: len(person.photos) for person in api.list_people(gallery)}


def test_import_preserves_person_ids(tmp_path, three_person_gallery, export_path):
    api.import_people(export_path, tmp_path / "new.db")
    query = "SELECT name, uid FROM people ORDER BY name"
    assert execute_sql(tmp_path / "new.db", query) == execute_sql(three_person_gallery, query)


@pytest.mark.parametrize("has_same_uid", [True, False])
@pytest.mark.parametrize("last_name", ["Ann", "Anna"])
def test_import_does_not_restore_erased_person(three_person_gallery, export_path, has_same_uid, last_name):
    if not has_same_uid:
        execute_sql(export_path, "UPDATE people SET uid = printf('%016x', id)")
    api.rename_person("Ann", last_name, three_person_gallery)
    api.remove_people(last_name, three_person_gallery)
    (problem,) = api.import_people(export_path, three_person_gallery).problems
    assert problem.startswith("Ann was erased from this gallery")
    assert count_photos_by_name(three_person_gallery) == {"Bob": 2, "Zoë": 2}


def test_import_does_not_restore_erased_photo(three_person_gallery, export_path):
    photo = api.list_people(three_person_gallery)[0].photos[0]
    api.remove_photos("Ann", [photo.id], three_person_gallery)
    (problem,) = api.import_people(export_path, three_person_gallery).problems
    assert problem.startswith(f"Ann, photo {photo.id} was erased from this gallery")
    assert count_photos_by_name(three_person_gallery) == {"Ann": 1, "Bob": 2, "Zoë": 2}


def test_import_warns_if_erasure_record_does_not_identify_photo(three_person_gallery, export_path, caplog):
    photo = api.list_people(three_person_gallery)[0].photos[0]
    api.remove_photos("Ann", [photo.id], three_person_gallery)
    execute_sql(three_person_gallery, "UPDATE audit SET details = json_remove(details, '$.erased')")
    api.import_people(export_path, three_person_gallery)
    assert f"photo {photo.id} of Ann, which may be one that was erased" in caplog.text


def test_import_adds_later_enrollment_under_erased_name(tmp_path, three_person_gallery):
    api.remove_people("Ann", three_person_gallery)
    portrait = replace(make_portrait("Ann", "another Ann"), enrolled_at="2999-01-01T00:00:00Z")
    assert api.import_people(enroll_portraits(tmp_path / "other.db", portrait), three_person_gallery).names == ["Ann"]


@pytest.mark.parametrize("has_same_uid", [True, False])
def test_import_adds_photos_to_renamed_person(three_person_gallery, export_path, has_same_uid):
    if not has_same_uid:
        execute_sql(export_path, "UPDATE people SET uid = printf('%016x', id)")
    enroll_portraits(export_path, make_portrait("Ann", "Ann", 2))
    api.rename_person("Ann", "Anna", three_person_gallery)
    api.rename_person("Bob", "Ann", three_person_gallery)
    assert api.import_people(export_path, three_person_gallery).problems == []
    assert count_photos_by_name(three_person_gallery) == {"Anna": 3, "Ann": 2, "Zoë": 2}


def test_import_keeps_local_name_of_person_renamed_in_source(three_person_gallery, export_path):
    api.rename_person("Ann", "Anna", export_path)
    assert api.import_people(export_path, three_person_gallery).problems == []
    assert count_photos_by_name(three_person_gallery) == {"Ann": 2, "Bob": 2, "Zoë": 2}


def test_sigkill_leaves_no_partial_export(gallery, tmp_path):
    command = [sys.executable, "-c", KILLED_EXPORT_SCRIPT, tmp_path / "out" / "export.db", gallery]
    result = subprocess.run(command, stdout=subprocess.PIPE, start_new_session=True, check=False)
    assert (result.returncode, int(result.stdout) > 0) == (-signal.SIGKILL, True)
    deadline = time.monotonic() + 20
    while list((tmp_path / "out").iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list((tmp_path / "out").iterdir()) == []


def test_export_removes_only_stale_staging_directories(gallery, tmp_path):
    output_directory = tmp_path / "out"
    stale_file = output_directory / "old.db.partial-a1b2c3_d" / "export"
    user_file = output_directory / "my.partial-20240105" / "notes.txt"
    for file in (stale_file, user_file):
        file.parent.mkdir(parents=True)
        file.touch()
    with (
        create_staging_path(output_directory / "busy.db", "other") as unrelated_path,
        create_staging_path(output_directory / "busy.db", "export") as active_path,
    ):
        assert not stale_file.parent.exists()
        active_path.touch()
        edgeface.export_people(output_directory / "new.db", gallery)
        assert (active_path.exists(), unrelated_path.parent.exists()) == (True, True)
    assert sorted(path.name for path in output_directory.iterdir()) == ["my.partial-20240105", "new.db"]


def test_export_round_trip_preserves_people_and_omits_sightings(tmp_path, three_person_gallery):
    enroll_portraits(three_person_gallery, make_portrait("Ann's twin", "Ann"), make_portrait("Bob's twin", "Bob"))
    api.accept_photos("Ann's twin", three_person_gallery)
    api.set_terms("Bob", three_person_gallery, reason="missing", expires="2020-01-01")
    insert_sighting(three_person_gallery, 1, "Ann")
    export_path = tmp_path / "out" / "export.db"
    assert api.export_people(export_path, three_person_gallery) == 5
    assert (
        list(export_path.parent.iterdir()),
        export_path.stat().st_mode & 0o777,
        list_stored_sightings(export_path),
    ) == (
        [export_path],
        0o600,
        [],
    )
    result = api.import_people(export_path, tmp_path / "new.db")
    assert (result.added, result.held) == (7, 1)
    assert api.list_people(tmp_path / "new.db") == api.list_people(three_person_gallery)
    assert api.import_people(export_path, tmp_path / "new.db").unchanged == 7


def test_import_screens_photos_against_existing_people(tmp_path, three_person_gallery):
    source_gallery = enroll_portraits(
        tmp_path / "other.db",
        make_portrait("A. Lee", "Ann"),
        make_portrait("Bob", "another Bob"),
        make_portrait("Di", "Di"),
    )
    result = api.import_people(source_gallery, three_person_gallery)
    assert (result.added, result.held) == (1, 2)
    assert "matches Ann" in result.problems[0]
    assert "does not match this person's other photos" in result.problems[1]


@pytest.mark.parametrize(
    ("corrupting_statement", "message"),
    [
        ("UPDATE templates SET embedding = substr(embedding, 9) WHERE photo = 1", "template is damaged"),
        ("UPDATE photos SET region = substr(region, 1, 900) WHERE id = 1", "damaged or cut off"),
        ("UPDATE people SET expires = 'soon' WHERE id = 1", "expires"),
        ("DELETE FROM people WHERE id = 1", "that is gone"),
    ],
)
def test_corruption_is_reported_by_check_and_rejected_by_import(
    tmp_path, three_person_gallery, corrupting_statement, message
):
    assert api.check_gallery(three_person_gallery).problems == []
    execute_sql(three_person_gallery, corrupting_statement)
    assert message in api.check_gallery(three_person_gallery).problems[0]
    with pytest.raises(EdgefaceError, match="is damaged, so nothing was imported"):
        api.import_people(three_person_gallery, tmp_path / "new.db")
