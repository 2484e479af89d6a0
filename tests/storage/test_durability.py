"""Tests of the gallery file's durability under migration, concurrent writers and SIGKILL."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from conftest import COLLINS, HOPPER, save_jpeg
from support.database import execute_sql
from support.galleries import (
    PACK,
    enroll_portraits,
    identify_names,
    insert_sighting,
    list_searchable_names,
    list_stored_sightings,
    make_portrait,
)
from support.galleries import three_person_gallery as three_person_gallery
from support.legacy_schemas import copy_to_schema_v1

import edgeface
from edgeface import EdgefaceError
from edgeface.api import gallery as api
from edgeface.storage.database import Gallery


def test_format_1_is_unmodified_if_read_only_and_migrated_if_writable(tmp_path, gallery):
    insert_sighting(gallery, 1, "hopper")
    old_gallery, tables = copy_to_schema_v1(gallery, tmp_path / "old.db"), ("photos", "templates", "sightings")
    original_bytes = old_gallery.read_bytes()
    expected_rows = [execute_sql(old_gallery, f"SELECT * FROM {table}") for table in tables]
    expected_rows[1] = [(*row, None) for row in expected_rows[1]]  # Migration adds a null occluded template.
    # Migration inserts a spacer before each sighting's image.
    expected_rows[2] = [(*row[:-1], bytes(4096), row[-1]) for row in expected_rows[2]]
    old_gallery.chmod(0o400)
    assert identify_names(save_jpeg(tmp_path / "probe.jpg", HOPPER), old_gallery) == ["hopper"]
    assert (api.check_gallery(old_gallery).format, api.export_people(tmp_path / "export.db", old_gallery)) == (4, 1)
    with pytest.raises(EdgefaceError, match="readonly"):
        api.rename_person("hopper", "somebody", old_gallery)
    assert old_gallery.read_bytes() == original_bytes
    old_gallery.chmod(0o600)
    with closing(Gallery(old_gallery)) as service_gallery:
        stream = service_gallery.live_stream
        assert edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), old_gallery).added == 1
        assert service_gallery.load_templates().person_names == ["hopper", "collins"]
    assert [execute_sql(old_gallery, f"SELECT * FROM {table}")[:1] for table in tables] == expected_rows
    assert (
        execute_sql(old_gallery, "PRAGMA user_version"),
        execute_sql(old_gallery, "SELECT live_stream FROM gallery"),
    ) == (
        [(4,)],
        [(stream,)],
    )
    assert execute_sql(old_gallery, "SELECT name FROM sqlite_master ORDER BY 1") == execute_sql(
        gallery, "SELECT name FROM sqlite_master ORDER BY 1"
    )


def test_concurrent_writers_store_all_photos_and_detect_duplicate_faces(tmp_path):
    def enroll_people(writer):
        for index in range(6):
            enroll_portraits(
                tmp_path / "g.db",
                make_portrait(f"{writer}-{index}", f"{writer}-{index}"),
                make_portrait(f"{writer}={index}", f"same {index}"),
            )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(enroll_people, "abc"))
    people = list_searchable_names(tmp_path / "g.db")
    assert (len(api.list_people(tmp_path / "g.db")), sum("-" in name for name in people)) == (36, 18)
    duplicate_face_ids = [name[-1] for name in people if "=" in name]
    assert len(duplicate_face_ids) == len(set(duplicate_face_ids))


CRASH_INJECTION_SCRIPT = """
import os, pickle, shutil, signal, sqlite3, sys
from pathlib import Path
from edgeface.api import gallery as api
from edgeface.gallery.admission import admit_photos
from edgeface.gallery.stored_photos import store_photos
from edgeface.storage.database import Gallery

directory, connect = Path(sys.argv[1]), sqlite3.connect
pack, photos = pickle.loads((directory / "job").read_bytes())

def enroll_photos(path):
    gallery = Gallery(path, create_for=pack)
    store_photos(gallery, pack, photos)
    admit_photos(gallery, pack, None, {photo.sha256 for photo in photos})

def connect_with_crash(*arguments, **options):
    def count_step():
        global remaining_steps
        remaining_steps -= 1
        if not remaining_steps:
            os.kill(os.getpid(), signal.SIGKILL)
    db = connect(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")  # A minimal cache forces uncommitted changes into the file.
    db.set_progress_handler(count_step, 1)
    return db

for name, job in (
    ("make", enroll_photos), ("add", enroll_photos), ("remove", lambda path: api.remove_people("Ann", path))
):
    for remaining_steps in (int(1.3**exponent) for exponent in range(10, 99)):
        path = directory / f"{name}-{remaining_steps}.db"
        if name != "make":
            shutil.copy(directory / "old.db", path)
        if not os.fork():
            sqlite3.connect = connect_with_crash
            job(path)
            os._exit(0)
        if (status := os.wait()[1]) != signal.SIGKILL:
            assert status == 0
            break
"""


def test_sigkill_during_creation_migration_enrollment_or_removal_leaves_gallery_consistent(
    tmp_path, three_person_gallery
):
    insert_sighting(three_person_gallery, 1, "Ann")
    copy_to_schema_v1(three_person_gallery, tmp_path / "old.db")
    new_photos = [make_portrait(name, name) for name in ("Di", "Ed")]
    (tmp_path / "job").write_bytes(pickle.dumps((PACK, new_photos)))
    subprocess.run([sys.executable, "-c", CRASH_INJECTION_SCRIPT, tmp_path], check=True)
    assert len(list(tmp_path.glob("*-journal"))) > 5
    for path in tmp_path.glob("make-*.db"):
        assert list_searchable_names(enroll_portraits(path, *new_photos)) == ["Di", "Ed"]
    for path in tmp_path.glob("add-*.db"):
        assert len(list_searchable_names(path)) in (6, 8)
        assert (len(list_searchable_names(enroll_portraits(path, *new_photos))), api.check_gallery(path).problems) == (
            8,
            [],
        )
    for path in tmp_path.glob("remove-*.db"):
        assert (len(list_searchable_names(path)), list_stored_sightings(path)[0][1]) in [(6, ["Ann"]), (4, [])]
        api.compact_gallery(path)
        assert api.check_gallery(path).problems == []
