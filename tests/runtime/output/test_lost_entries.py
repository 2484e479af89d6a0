"""Tests of the warning about unreviewed entries that are lost when the gallery is replaced during a search."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from support.alerts import ALERT
from support.console_clients import PACK, create_synthetic_gallery, generate_noise_jpeg, record_sighting, submit_review
from support.loopback_cameras import wait_until
from support.review_queue import ANN, BOB
from support.review_queue import store as store

from edgeface.recognition.events import Candidate
from edgeface.review import removal
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.search import GallerySearch


def open_writer(store):
    return closing(SightingWriter(GallerySearch(store, PACK, 0.001, "live"), []))


@pytest.mark.parametrize("replace_file", [shutil.copyfile, shutil.move])
@pytest.mark.parametrize(("is_backup", "expected_count"), [(True, 2), (False, 3)])
def test_replacement_reports_the_number_of_lost_entries(
    store, tmp_path, caplog, replace_file, is_backup, expected_count
):
    record_sighting(store, 1, ANN)
    replacement_path = tmp_path / "other.db"
    if is_backup:
        shutil.copy(store.path, replacement_path)
    else:
        create_synthetic_gallery(replacement_path, [ANN])
    for encounter_id in (2, 3, 4):
        record_sighting(store, encounter_id, BOB)
    for reviewer in ("ada", "ben"):
        submit_review(store, reviewer, "different", entry_id=4)
    with open_writer(store):
        replace_file(replacement_path, store.path)
        wait_until(lambda: "was replaced" in caplog.text)
    assert caplog.text.count("was replaced") == 1
    assert f"Unreviewed sightings that the new file lacks: {expected_count}." in caplog.text


def test_entry_stored_just_before_replacement_and_shutdown_is_reported(store, tmp_path, caplog):
    backup_path = shutil.copy(store.path, tmp_path / "backup.db")
    event = replace(ALERT, stream=store.live_stream, candidates=(Candidate(1, ANN, 0.6, 0.0002),))
    # A replay's writer has no timeout, so the sighting is stored before the call returns.
    with closing(SightingWriter(GallerySearch(store, PACK, 0.001, "replay"), [])) as writer:
        assert writer.store_sighting(Sighting(event, (generate_noise_jpeg(1),), None, store.get_revision())).entry
        shutil.move(backup_path, store.path)
    assert "the new file lacks: 1." in caplog.text


def test_review_and_removal_are_not_reported_as_losses(store, caplog):
    record_sighting(store, 1, ANN)
    record_sighting(store, 2, BOB)
    with open_writer(store):
        for reviewer in ("ada", "ben"):
            submit_review(store, reviewer, "same")
        removal.remove_people(store, [BOB])
    assert "was replaced" not in caplog.text
