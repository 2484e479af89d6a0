"""Tests of entry groups, sightings that span segments, corrections of a clip's start time, and stored excerpts."""

from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from support.console_clients import record_sighting, submit_review
from support.review_queue import ANN, BOB, backdate_entries, count_stored_images, summarize_queue
from support.review_queue import store as store

import edgeface
from edgeface.common.datetimes import format_utc
from edgeface.media.metadata.recording import Recording
from edgeface.media.metadata.start_time import RecordingStart
from edgeface.review import entries, images, queueing, recordings, removal, retention, reviews
from edgeface.review.grouping import MAX_ENTRY_GROUP_SIZE
from edgeface.storage.database import Gallery

BASE_TIME = datetime(2026, 3, 8, 12, tzinfo=timezone.utc)
SHA256_A, SHA256_B, SHA256_C = "a" * 64, "b" * 64, "c" * 64


def make_time(offset_seconds):
    return BASE_TIME + timedelta(seconds=offset_seconds)


def add_live_sighting(store, encounter_id, names, offset_seconds, camera="door", **fields):
    """Store a sighting `offset_seconds` after `BASE_TIME`. `names` has the candidates' names, joined by `+`."""
    return record_sighting(
        store, encounter_id, *names.split("+"), camera=camera, utc=format_utc(make_time(offset_seconds)), **fields
    )


def add_segment(store, clip_sha256, offset_seconds, camera="unit"):
    """Store a 600-second recording that starts `offset_seconds` after `BASE_TIME`."""
    recordings.store_recording(
        store,
        clip_sha256,
        Recording(Path(f"/{clip_sha256[0]}.mp4"), camera, RecordingStart(make_time(offset_seconds), "tag"), 600),
    )


def add_replay_sighting(store, clip_sha256, start, end, name=ANN, **fields):
    """Store a sighting from `start` to `end` seconds of a stored recording."""
    recording = recordings.find_recording(store, clip_sha256)
    event_fields = {"start": start, "end": end, "time": start, "camera": recording.camera}
    utc = format_utc(recording.start.time + timedelta(seconds=start))
    return record_sighting(
        store, f"{clip_sha256[:16]}-{start}", name, clip=clip_sha256, mode="replay", utc=utc, **event_fields, **fields
    )


def get_group_sizes(store):
    """Map the id of the entry that represents each entry group to the group's size, in queue order."""
    return entries.select_entry_groups(store, entries.EntryFilter("all"), "", 100)[0]


def test_entries_are_grouped_by_person_camera_and_time_and_sorted_by_time(store):
    for encounter_id, (name, offset_seconds, camera) in enumerate(
        [
            (ANN, 900, "door"),
            (ANN, 0, "door"),
            (ANN, 170, "door"),
            (ANN, 340, "door"),
            (BOB, 5, "door"),
            (ANN, 9, "van"),
        ]
    ):
        add_live_sighting(store, encounter_id, name, offset_seconds, camera)
    assert list(get_group_sizes(store).items()) == [(1, 1), (4, 3), (6, 1), (5, 1)]
    assert [entries.find_next_entry(store, entries.EntryFilter(), "", entry_id) for entry_id in (1, 2, 6, 5)] == [
        4,
        6,
        5,
        1,
    ]


def test_new_entry_group_starts_at_maximum_group_size(store):
    for encounter_id in range(MAX_ENTRY_GROUP_SIZE + 2):
        add_live_sighting(store, encounter_id, ANN, 6 * encounter_id)
    assert list(get_group_sizes(store).values()) == [2, MAX_ENTRY_GROUP_SIZE]


def test_group_verdict_applies_only_to_selected_unchanged_members(store):
    for encounter_id, names in enumerate([f"{ANN}+{BOB}", f"{ANN}+{BOB}", ANN, f"{ANN}+{BOB}", f"{ANN}+{BOB}"]):
        add_live_sighting(store, encounter_id, names, encounter_id, final=encounter_id != 3)
    add_live_sighting(store, "far", f"{ANN}+{BOB}", 9999)
    evidence_by_id = {
        entry.id: reviews.get_evidence_id(entry) for entry in entries.load_entries(store, [1, 2, 3, 4, 6])
    }
    add_live_sighting(store, 3, f"{ANN}+{BOB}", 3)
    for reviewer in ("ada", "ben"):
        with closing(Gallery(store.path, operator=reviewer)) as reviewer_store:
            member_evidence = {entry_id: evidence for entry_id, evidence in evidence_by_id.items() if entry_id != 1}
            assert list(
                reviews.submit_group_review(reviewer_store, 1, evidence_by_id[1], member_evidence, "same", 2, "")[1]
            ) == [3, 4, 6]
    assert [row[:2] for row in summarize_queue(store)] == [(BOB, "confirmed")] * 2 + [(ANN, "new")] * 4
    assert edgeface.verify_audit(store.path).problems == []


@pytest.mark.parametrize("replay_order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("best_index", range(3))
def test_sighting_across_segments_is_one_entry_with_the_best_quality_segment(store, replay_order, best_index):
    intervals = [(SHA256_A, 590, 599.5), (SHA256_B, 0.2, 599), (SHA256_C, 0, 7)]
    for index, (clip_sha256, *_) in enumerate(intervals):
        add_segment(store, clip_sha256, 600.4 * index)
    for _ in range(2):  # The second iteration checks that replaying is idempotent.
        last_entry_id, events = queueing.get_last_entry_id(store), []
        for index in replay_order:
            add_replay_sighting(store, *intervals[index], final=False)
            events.append(add_replay_sighting(store, *intervals[index], quality=0.9 if index == best_index else 0.5))
        assert len(queueing.find_new_event_ids(store, last_entry_id, events)) == (0 if last_entry_id else 3)
        (entry,) = entries.load_entries(store, entries.select_entry_ids(store, entries.EntryFilter("all"), "")[0])
        assert (entry.clip_sha256, count_stored_images(store)) == (intervals[best_index][0], 2)
        assert len(entries.list_continuations(store, entry)) == 2


@pytest.mark.parametrize(
    ("gap_seconds", "camera", "start", "name", "is_reviewed"),
    [
        (30, "unit", 0, ANN, 0),
        (0, "van", 0, ANN, 0),
        (0, "unit", 9, ANN, 0),
        (0, "unit", 0, BOB, 0),
        (0, "unit", 0, ANN, 1),
    ],
)
def test_non_continuing_sighting_in_next_segment_is_a_separate_entry(
    store, gap_seconds, camera, start, name, is_reviewed
):
    add_segment(store, SHA256_A, 0)
    add_segment(store, SHA256_B, 600 + gap_seconds, camera)
    add_replay_sighting(store, SHA256_A, 590, 600)
    if is_reviewed:
        submit_review(store, "ada", "same")
    add_replay_sighting(store, SHA256_B, start, 20, name)
    assert len(summarize_queue(store)) == 2


def test_corrected_start_time_shifts_sightings_is_audited_and_survives_replay(store):
    add_segment(store, SHA256_A, 0)
    add_segment(store, SHA256_B, 100)
    for clip_sha256 in (SHA256_A, SHA256_B):
        add_replay_sighting(store, clip_sha256, 10, 12)
    assert list(get_group_sizes(store).values()) == [2]
    edgeface.correct_clip("a.mp4", store.path, start_time=make_time(86400))
    assert (list(get_group_sizes(store)), entries.load_entries(store, [1])[0].event.utc) == (
        [1, 2],
        "2026-03-09T12:00:10.000Z",
    )
    (record,) = edgeface.audit_log(store.path, action="recording")
    assert (record.details["was"], record.details["started"]) == (
        format_utc(make_time(0)),
        format_utc(make_time(86400)),
    )
    new_recording = Recording(Path("/moved.mp4"), None, RecordingStart(make_time(0), "name"))
    assert recordings.merge_recording(store, SHA256_A, new_recording, has_time_options=True) == Recording(
        new_recording.path, "unit", RecordingStart(make_time(86400), "given")
    )
    assert [
        recordings.merge_recording(store, SHA256_B, new_recording, is_explicit).start.time
        for is_explicit in (False, True)
    ] == [make_time(100), make_time(0)]
    with pytest.raises(edgeface.EdgefaceError, match="no searched clip"):
        edgeface.correct_clip("z.mp4", store.path, camera="van")


def test_start_time_implied_by_sighting_without_recording_row_is_preserved(store):
    record_sighting(store, f"{SHA256_A[:16]}-1", ANN, clip=SHA256_A, mode="replay", utc=format_utc(make_time(1)))
    recording = Recording(Path("/a.mp4"), None, RecordingStart(make_time(5000), "tag"))
    assert recordings.merge_recording(store, SHA256_A, recording, has_time_options=False).start == RecordingStart(
        BASE_TIME, "given"
    )


@pytest.mark.parametrize("cause", ["purge", "withdrawal", "removal"])
def test_stored_excerpt_is_securely_erased_with_the_crops(store, cause):
    video = bytes(range(1, 250)) * 40
    record_sighting(store, 1, ANN, final=False)
    images.store_excerpt(store, "1", video, b"frame")
    assert images.load_excerpt(store, "1") == (video, b"frame")
    if cause == "purge":
        backdate_entries(store, 31)
        retention.purge_expired_images(store)
    elif cause == "withdrawal":
        record_sighting(store, 1)
    else:
        removal.remove_people(store, [ANN])
    images.store_excerpt(store, "1", video, b"frame")  # This simulates an excerpt that finishes after the erasure.
    assert (images.load_excerpt(store, "1"), video[:100] in store.path.read_bytes()) == (None, False)
