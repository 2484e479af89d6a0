"""Tests of the events that a replay reports and stores."""

import json
import os
import shutil
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, get_final_events, parse_json_lines, run_cli
from support.database import dump_without_audit_log

import edgeface
from edgeface.common.checksum import compute_sha256
from edgeface.common.parallel import count_cores
from edgeface.demo import write_clip


def read_sighting_rows(gallery_path):
    with closing(sqlite3.connect(gallery_path)) as db:
        db.row_factory = sqlite3.Row
        return db.execute("SELECT * FROM sightings ORDER BY rowid").fetchall()


def test_events_have_documented_fields(gallery, clips):
    result = run_cli(
        "replay", clips / "both.mp4", "--gallery", gallery, "--jsonl", "-", "--start-time", "2027-01-02T15:30:00+01:00"
    )
    assert result.returncode == 0, result.stderr
    early_event, *final_events = parse_json_lines(result.stdout)
    candidate_event, unknown_event = sorted(final_events, key=lambda event: event["decision"])
    assert " ".join(candidate_event) == (
        "schema id stream seq mode final source start end time frame utc box decision quality reasons looks "
        "candidates pack gallery measured_fpir camera entry video_stream"
    )
    assert (early_event["final"], early_event["seq"], early_event["id"]) == (False, 1, candidate_event["id"])
    assert (candidate_event["final"], candidate_event["seq"], candidate_event["mode"]) == (True, 2, "replay")
    assert [(candidate["rank"], candidate["person"]) for candidate in candidate_event["candidates"]] == [(1, "hopper")]
    assert candidate_event["time"] == pytest.approx(candidate_event["frame"] / 30, abs=1e-3)
    assert candidate_event["utc"] == f"2027-01-02T14:30:{candidate_event['time']:06.3f}Z"
    assert candidate_event["box"][2] < 320 < unknown_event["box"][0]
    assert candidate_event["gallery"] == {"people": 1, "revision": 1}
    assert (unknown_event["decision"], unknown_event["candidates"], unknown_event["seq"]) == ("unknown", [], None)


def test_candidates_are_stored_with_reproducibility_metadata(dlib_gallery, clips):
    result = edgeface.replay(clips / "both.mp4", dlib_gallery)
    early_row, final_row = read_sighting_rows(dlib_gallery)
    assert [early_row["event"], final_row["event"]] == [event.to_json() for event in result.events if event.candidates]
    assert (final_row["clip_sha256"], final_row["threshold"]) == (compute_sha256(clips / "both.mp4"), 0.001)
    assert final_row["version"] == edgeface.__version__
    assert len(json.loads(final_row["checksums"])) == 2
    assert early_row["picture"] is None
    assert cv2.imdecode(np.frombuffer(final_row["picture"], np.uint8), cv2.IMREAD_COLOR).shape == (150, 150, 3)


def test_strangers_and_measurement_replays_store_no_sightings(gallery, clips):
    original_content = dump_without_audit_log(gallery)
    (event,) = edgeface.replay(clips / "stranger.mp4", gallery).events
    assert "hopper" not in event.to_json()
    # Two things are stored: the checkpoint with the event, which `--resume` needs, and the recording's metadata.
    with closing(sqlite3.connect(gallery)) as db, db:
        ((compressed_json,),) = db.execute("DELETE FROM finished_clips RETURNING events").fetchall()
        db.execute("DELETE FROM recordings")
    assert json.loads(zlib.decompress(compressed_json)) == [[event.to_json()], [0.667, 1, 0, 0, ""]]
    assert all(event.candidates for event in edgeface.replay(clips, gallery, fpir=1).events)
    assert dump_without_audit_log(gallery) == original_content


def test_candidate_is_reported_when_storage_fails(gallery, clips):
    with closing(sqlite3.connect(gallery)) as db:
        db.execute("CREATE TRIGGER full BEFORE INSERT ON sightings BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    result = edgeface.replay(clips / "both.mp4", gallery)
    assert [event.seq for event in result.events if event.candidates] == [None, None]
    assert "disk is full" in result.problems[0]


@pytest.mark.skipif(count_cores() < 2, reason="needs two cores")
def test_replay_events_do_not_depend_on_core_count(gallery, clips, tmp_path):
    shutil.copy(clips / "both.mp4", tmp_path / "again.mp4")
    inputs, original_affinity = [clips, tmp_path / "again.mp4"], os.sched_getaffinity(0)
    multi_core_events = edgeface.replay(inputs, gallery).events
    os.sched_setaffinity(0, [min(original_affinity)])
    try:
        single_core_events = edgeface.replay(inputs, gallery).events
    finally:
        os.sched_setaffinity(0, original_affinity)
    assert len(multi_core_events) == 7
    assert multi_core_events[0].stream != single_core_events[0].stream
    assert [replace(event, stream="") for event in multi_core_events] == [
        replace(event, stream="") for event in single_core_events
    ]


def test_track_with_identity_switch_is_split_into_two_encounters(any_gallery, tmp_path):
    write_clip(
        tmp_path / "cut.mp4",
        [compose_frame((HOPPER if index < 45 else COLLINS, 10, 10), size=(240, 240)) for index in range(75)],
    )
    first_event, second_event = sorted(
        get_final_events(edgeface.replay(tmp_path / "cut.mp4", any_gallery)), key=lambda event: event.start
    )
    assert (first_event.decision, second_event.decision) == ("candidate", "unknown")
    assert first_event.end < 1.5 <= second_event.start


def test_crossing_people_remain_separate_encounters_under_camera_shake(any_gallery, tmp_path):
    frames = []
    for index in range(75):
        x, y = round(20 + 20 * np.sin(index / 2)), round(50 + 40 * np.sin(index / 2.7))
        frames.append(compose_frame((HOPPER, x + 5 * index, y), (COLLINS, x + 375 - 5 * index, y)))
    write_clip(tmp_path / "cross.mp4", frames)
    events = get_final_events(edgeface.replay(tmp_path / "cross.mp4", any_gallery))
    assert {"candidate", "unknown"} <= {event.decision for event in events}
    assert len(events) <= 3
    assert sum(bool(event.candidates) for event in events) == 1
    for event in (event for event in events if event.looks):
        hopper_center_x = 130 + 20 * np.sin(event.frame / 2) + 5 * event.frame
        assert (abs((event.box[0] + event.box[2]) / 2 - hopper_center_x) < 40) == bool(event.candidates)


def test_invalid_clips_are_reported_and_valid_clips_are_searched(gallery, clips, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "[bold]text.mp4").write_text("not a video")
    (tmp_path / "half.mp4").write_bytes((clips / "both.mp4").read_bytes()[:3000])
    result = run_cli(
        "replay", tmp_path, tmp_path / "gone.mp4", clips, "--gallery", gallery, "--jsonl", tmp_path / "out"
    )
    assert result.returncode == 1
    for expected_error in (
        "empty.mp4: the file is empty",
        "[bold]text.mp4: not a video",
        "half.mp4: not a",
        "gone.mp4: no such",
    ):
        assert expected_error in result.stderr
    assert "Traceback" not in result.stderr
    assert len(parse_json_lines((tmp_path / "out").read_text())) == 4
    assert "1 candidate, 2 unknown" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_error"),
    [
        ("replay --fpir 0.5", 2, "at most 0.05"),
        ("replay --fpir 0", 2, "above 0"),
        ("replay --fpir nan", 2, "above 0"),
        ("replay --fpir 1 --publish tcp://127.0.0.1:1", 2, "measuring only"),
        ("run --fpir 1", 2, "measuring only"),
        ("replay --report out", 2, "needs --truth"),
        ("replay --start-time 2027-01-02T14:30:00Z", 2, "one clip's"),
        ("replay --device tensorrt", 1, "--device tensorrt: "),
    ],
)
def test_invalid_options_leave_existing_output_file_unchanged(
    gallery, clips, tmp_path, arguments, expected_exit_code, expected_error
):
    (tmp_path / "out.jsonl").write_text(previous_output := '{"schema": 1, "id": "earlier"}\n')
    result = run_cli(*arguments.split(), clips, "--gallery", gallery, "--jsonl", "out.jsonl", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "out.jsonl").read_text()) == (expected_exit_code, previous_output)
    assert expected_error in result.stderr


def test_demo_runs_without_downloaded_models_and_prints_disclaimer():
    result = run_cli("demo")
    assert result.returncode == 0, result.stderr
    assert "uses dlib" in result.stderr
    assert "1 candidate, 1 unknown" in result.stdout
    assert "plumbing, not accuracy" in result.stdout


def test_audit_write_failure_is_logged_once(gallery, clips, caplog):
    with closing(sqlite3.connect(gallery)) as db:
        for table in ("audit", "sightings"):
            db.execute(f"CREATE TRIGGER no_{table} BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'full'); END")
    (problem,) = edgeface.replay(clips / "both.mp4", gallery).problems
    assert "2 candidate events were reported but not stored" in problem
    assert caplog.text.count("not in the audit log") == 1
