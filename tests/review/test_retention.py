"""Tests of erasing unconfirmed candidates' crops when their retention period expires."""

import random
import re

import pytest
from support.console_clients import generate_noise_jpeg, record_sighting, submit_review
from support.database import execute_sql, find_residual_images
from support.loopback_cameras import wait_until
from support.review_queue import ANN, backdate_entries, count_stored_images, summarize_queue
from support.review_queue import store as store

from edgeface.review import entries, images, retention


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_purge_leaves_no_residual_bytes_of_expired_crops(store, tmp_path, journal_mode):
    execute_sql(store.path, f"PRAGMA journal_mode = {journal_mode}")
    rng, retained_crops, expired_crops = random.Random(1), [], []
    with store.transaction("IMMEDIATE"):
        for encounter_id in range(1, 121):
            early_crops = [generate_noise_jpeg(-encounter_id, 24)]
            final_crops = [generate_noise_jpeg((encounter_id, index), rng.randrange(16, 70)) for index in range(3)]
            record_sighting(store, encounter_id, ANN, crops=early_crops, final=False)
            record_sighting(store, encounter_id, ANN, crops=final_crops)
            if encounter_id % 10 == 0:
                retention.place_legal_hold(store, encounter_id, "case 7")
            (expired_crops if encounter_id % 10 and encounter_id != 1 else retained_crops).extend(final_crops)
    for reviewer in ("ada", "ben"):
        submit_review(store, reviewer, "same", entry_id=1)
        submit_review(store, reviewer, "different", entry_id=2, note="ears")
    backdate_entries(store, 29)
    assert (
        retention.purge_expired_images(store),
        entries.select_entry_ids(store, entries.EntryFilter("due"), "")[1],
    ) == (0, 107)
    retention.set_retention_days(store, 29)
    assert retention.purge_expired_images(store) == 107
    assert (
        find_residual_images(expired_crops + retained_crops, tmp_path)
        == find_residual_images(retained_crops, tmp_path)
        != []
    )
    assert count_stored_images(store) == len(retained_crops)
    (rejected_entry,) = entries.load_entries(store, [2])
    assert (rejected_entry.state, [entry_review.note for entry_review in rejected_entry.reviews]) == (
        "rejected",
        ["ears", "ears"],
    )
    for encounter_id in (2, 3):  # A repeated search reopens only the entries that were never decided.
        record_sighting(store, encounter_id, ANN, stream="again")
    assert summarize_queue(store)[1:4] == [(ANN, "rejected", 0), (ANN, "new", 2), (ANN, "lapsed", 0)]


def test_erased_crop_leaves_no_copy_after_sqlite_moves_rows(store):
    """Check the padding that precedes each stored crop. Without it, SQLite leaves a copy of one of these crops."""
    rng, encounter_ids = random.Random(2), range(1, 401)
    with store.transaction("IMMEDIATE"):
        for encounter_id in encounter_ids:
            face_crops = [b"<%05d>" % encounter_id * (rng.randrange(30, 600) // 7) for _ in range(rng.randrange(1, 6))]
            record_sighting(store, encounter_id, ANN, crops=face_crops)
        for encounter_id in (erased_ids := rng.sample(encounter_ids, 320)):
            images.erase_entry_images(store, encounter_id)
    assert set(map(int, re.findall(rb"<(\d{5})>", store.path.read_bytes()))) == set(encounter_ids) - set(erased_ids)


def test_background_purge_runs_at_startup_and_periodically(store, monkeypatch):
    monkeypatch.setattr(retention, "_PURGE_INTERVAL_SECONDS", 0.02)
    record_sighting(store, 1, ANN)
    backdate_entries(store, 31)
    with retention.run_periodic_purge(store):
        assert count_stored_images(store) == 0
        record_sighting(store, 2, ANN)
        backdate_entries(store, 31)
        wait_until(lambda: not count_stored_images(store))
