"""Tests that gallery data is never written to the system's temporary directory, and that memory use stays bounded."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from support.database import execute_sql
from support.file_events import assert_no_file_written
from support.galleries import list_searchable_names
from support.galleries import three_person_gallery as three_person_gallery
from support.legacy_schemas import copy_to_schema_v1

from edgeface import EdgefaceError
from edgeface.storage import connections
from edgeface.storage.database import Gallery

SCRIPT_PREAMBLE = """
import sys
from pathlib import Path
from edgeface.review.removal import remove_people
from edgeface.storage.database import Gallery
gallery = Gallery(Path(sys.argv[1]))
"""
PEAK_MEMORY_SCRIPT = """
def get_peak_kib():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
initial_peak_kib = get_peak_kib()
remove_people(Gallery(Path(sys.argv[1])), ["Ann"])
assert get_peak_kib() - initial_peak_kib < 20_000
"""


@pytest.fixture
def large_gallery(three_person_gallery):
    """A gallery of 60 MB. SQLite creates a temporary file only for data that exceeds its 2 MB cache."""
    execute_sql(three_person_gallery, "UPDATE photos SET region = zeroblob(10000000)")
    return three_person_gallery


def assert_no_temporary_file(gallery_path, script):
    """Run `script` with `gallery` open, and assert that it creates no file in the temporary directory."""
    (temporary_directory := gallery_path.parent / "system-tmp").mkdir()
    environment = os.environ | dict.fromkeys(("TMPDIR", "SQLITE_TMPDIR"), str(temporary_directory))
    with assert_no_file_written(temporary_directory):
        subprocess.run([sys.executable, "-c", SCRIPT_PREAMBLE + script, gallery_path], env=environment, check=True)


@pytest.mark.parametrize(
    "script",
    [
        "remove_people(gallery, ['Ann'])",
        "gallery.select('SELECT region FROM photos ORDER BY box, enrolled')",
        "with gallery.transaction() as db:\n"
        "    db.execute('UPDATE photos SET region = randomblob(1000000)')\n"
        "    db.execute('UPDATE photos SET region = randomblob(1000000), sha256 = sha256 || 1')",
    ],
    ids=["removal", "sorter", "statement journal"],
)
def test_operation_creates_no_temporary_file(large_gallery, script):
    assert_no_temporary_file(large_gallery, script)


@pytest.mark.parametrize("file_mode", [0o600, 0o400])
def test_migration_creates_no_temporary_file(large_gallery, tmp_path, file_mode):
    (old_path := copy_to_schema_v1(large_gallery, tmp_path / "old.db")).chmod(file_mode)
    assert_no_temporary_file(old_path, "assert len(gallery.load_templates().person_names) == 6")


def test_removal_does_not_hold_the_gallery_in_memory(large_gallery):
    execute_sql(large_gallery, "UPDATE photos SET region = x'00' WHERE person = 1")
    subprocess.run([sys.executable, "-c", SCRIPT_PREAMBLE + PEAK_MEMORY_SCRIPT, large_gallery], check=True)


@pytest.fixture
def read_only_gallery(three_person_gallery, tmp_path):
    """A read-only gallery of format 1, alone in its directory."""
    (tmp_path / "archive").mkdir()
    (path := copy_to_schema_v1(three_person_gallery, tmp_path / "archive/old.db")).chmod(0o400)
    return path


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_copy_of_read_only_gallery_has_no_path(read_only_gallery, journal_mode):
    read_only_gallery.chmod(0o600)
    execute_sql(read_only_gallery, f"PRAGMA journal_mode = {journal_mode}")
    read_only_gallery.chmod(0o400)
    with closing(Gallery(read_only_gallery)) as gallery:
        assert len(gallery.load_templates().person_names) == 6
        assert list(read_only_gallery.parent.iterdir()) == [read_only_gallery]


def test_compaction_leaves_read_only_gallery_unchanged(read_only_gallery):
    original_bytes = read_only_gallery.read_bytes()
    with closing(Gallery(read_only_gallery)) as gallery, pytest.raises(EdgefaceError, match="readonly"):
        gallery.compact()
    assert read_only_gallery.read_bytes() == original_bytes


def test_gallery_in_read_only_directory_is_copied_to_memory(read_only_gallery, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes do not restrict root.
    os.utime(read_only_gallery.parent, (0, 0))
    assert len(list_searchable_names(read_only_gallery)) == 6
    assert read_only_gallery.parent.stat().st_mtime == 0


def test_gallery_in_read_only_directory_is_rejected_above_memory_limit(read_only_gallery, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(connections, "MAX_IN_MEMORY_COPY_BYTES", 1000)
    with pytest.raises(EdgefaceError, match="copy it to a writable directory"):
        Gallery(read_only_gallery)
