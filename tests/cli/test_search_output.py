"""Tests that search output never destroys an input or previous events, and that it reports each clip's coverage."""

import numpy as np
import pytest
from conftest import HOPPER, compose_frame, parse_json_lines, run_cli, save_jpeg

import edgeface
from edgeface.demo import write_clip

PREVIOUS_EVENT_LINE = '{"schema": 1, "id": "earlier"}\n'


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ("replay", b"clip,person\n"),
        ("run", b'gallery = "g.db"\n'),
        ("identify", b"P3 1 1 255 9 9 9\n"),
        ("replay", None),
    ],
)
def test_jsonl_does_not_overwrite_a_non_event_file(gallery, clips, tmp_path, command, content):
    (path := tmp_path / "precious").write_bytes(content := content or gallery.read_bytes())
    result = run_cli(command, clips, "--gallery", gallery, "--jsonl", path)
    assert (result.returncode, path.read_bytes()) == (2, content)
    assert "not edgeface's events" in result.stderr


def test_missing_input_preserves_previous_events(gallery, clips, tmp_path):
    (output_path := tmp_path / "out.jsonl").write_text(PREVIOUS_EVENT_LINE)
    for command in ("replay", "identify"):
        assert run_cli(command, tmp_path / "clps", "--gallery", gallery, "--jsonl", output_path).returncode == 1
        assert output_path.read_text() == PREVIOUS_EVENT_LINE
    result = run_cli("replay", tmp_path / "clps", clips / "stranger.mp4", "--gallery", gallery, "--jsonl", output_path)
    (backup_path,) = tmp_path.glob("out.earlier-*.jsonl")
    assert (backup_path.read_text(), backup_path.stat().st_mode & 0o777, str(backup_path) in result.stderr) == (
        PREVIOUS_EVENT_LINE,
        0o600,
        True,
    )
    assert [event["decision"] for event in parse_json_lines(output_path.read_text())] == ["unknown"]


def test_complete_search_replaces_previous_events_even_without_new_events(gallery, tmp_path):
    (output_path := tmp_path / "out.jsonl").write_text(PREVIOUS_EVENT_LINE)
    write_clip(tmp_path / "empty.mp4", [compose_frame()] * 3)
    assert run_cli("replay", tmp_path / "empty.mp4", "--gallery", gallery, "--jsonl", output_path).returncode == 0
    assert output_path.read_text() == ""
    output_path.write_text(PREVIOUS_EVENT_LINE)
    assert (
        run_cli(
            "identify", save_jpeg(tmp_path / "a.jpg", HOPPER), "--gallery", gallery, "--jsonl", output_path
        ).returncode
        == 0
    )
    assert [event["mode"] for event in parse_json_lines(output_path.read_text())] == ["photo"]


def test_run_appends_to_jsonl_after_dropping_a_partial_line(gallery, clips, tmp_path):
    (output_path := tmp_path / "out.jsonl").write_text(PREVIOUS_EVENT_LINE + PREVIOUS_EVENT_LINE[:20])
    assert run_cli("run", clips / "stranger.mp4", "--gallery", gallery, "--jsonl", output_path).returncode == 0
    assert [event.get("decision") for event in parse_json_lines(output_path.read_text())] == [None, "unknown"]


def test_dark_clip_is_reported_as_too_dark_and_not_as_searched(gallery, tmp_path):
    (clip_directory := tmp_path / "clips").mkdir()
    daylight_frames = [compose_frame((HOPPER, 200 + frame_index, 50)) for frame_index in range(20)]
    write_clip(clip_directory / "day.mp4", daylight_frames, frame_rate=10)
    write_clip(
        clip_directory / "night.mp4",
        [np.random.default_rng(frame_index).integers(0, 3, (320, 640, 3), np.uint8) for frame_index in range(20)],
        frame_rate=10,
    )
    result = run_cli("replay", "clips", "--gallery", gallery, cwd=tmp_path)
    assert "clips/day.mp4: 2.0 s searched, 1 face, 0.0 s too dark, 0.0 s too blurred." in result.stdout
    assert "clips/night.mp4: 0.0 s searched, 0 faces, 2.0 s too dark, 0.0 s too blurred." in result.stdout
    resumed_result = edgeface.replay(clip_directory, gallery, resume=True)
    assert resumed_result.frames == 0, "resume searched a finished clip again"
    summaries = [(clip.searched, clip.faces, clip.dark) for clip in resumed_result.clips]
    assert summaries == [(2, 1, 0), (0, 0, 2)], "resume did not restore the clip summaries"
