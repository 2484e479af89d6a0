"""Searches of a file with several video streams, as a dash camera records."""

import json
import shutil
import threading
from contextlib import closing
from datetime import datetime, timedelta, timezone

import av
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, get_final_events, run_cli
from support.database import execute_sql

import edgeface
from edgeface.media.decoding.clip import Clip
from edgeface.review.sightings import parse_event

FRAME_COUNT, FRAME_RATE = 30, 25
FRONT = [compose_frame((COLLINS, 200 + offset, 50)) for offset in range(FRAME_COUNT)]
CABIN = [compose_frame((HOPPER, 40 + offset, 50), (COLLINS, 380 - offset, 50)) for offset in range(FRAME_COUNT)]
EMPTY = [compose_frame()] * FRAME_COUNT


def write_streams(path, *streams):
    """Write one video stream for each list of images in `streams`, and return `path`."""
    with av.open(str(path), "w") as container:
        outputs = [container.add_stream("libx264", FRAME_RATE, {"g": "10", "crf": "18"}) for _ in streams]
        for output, images in zip(outputs, streams, strict=True):
            output.codec_context.height, output.codec_context.width = images[0].shape[:2]
        for output, images in zip(outputs, streams, strict=True):
            for image in images:
                container.mux(output.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            container.mux(output.encode())
    return path


@pytest.fixture(scope="module")
def dash_clip(tmp_path_factory):
    """A clip with the stranger in both streams, and Hopper only in the second."""
    return write_streams(tmp_path_factory.mktemp("dash") / "dash.mp4", FRONT, CABIN)


@pytest.fixture(scope="module")
def twin_clip(tmp_path_factory):
    """A clip whose two streams show Hopper at the same time and position."""
    return write_streams(tmp_path_factory.mktemp("twin") / "twin.mp4", CABIN, CABIN)


def list_decisions(result):
    return sorted((event.video_stream, event.decision) for event in get_final_events(result))


def test_replay_searches_each_stream(gallery, dash_clip):
    result = edgeface.replay(dash_clip, gallery)
    assert (list_decisions(result), result.problems) == ([(0, "unknown"), (1, "candidate"), (1, "unknown")], [])
    (summary,) = result.clips
    assert (result.frames, summary.faces) == (2 * FRAME_COUNT, 3)
    assert summary.searched == pytest.approx(2 * FRAME_COUNT / FRAME_RATE, abs=0.1)


def test_run_reads_each_stream(gallery, tmp_path):
    result = edgeface.run(write_streams(tmp_path / "a.mp4", FRONT, CABIN[:20]), gallery)
    assert (result.frames, result.problems) == (FRAME_COUNT + 20, [])


def test_chunks_give_the_same_events(gallery, tmp_path, monkeypatch):
    clip = write_streams(tmp_path / "a.mp4", EMPTY * 4 + FRONT, CABIN + EMPTY * 3 + CABIN)

    def replay_in_chunks(chunk_count):
        monkeypatch.setattr("edgeface.api.replay_job.compute_chunk_counts", lambda *_: {str(clip): chunk_count})
        result = edgeface.replay(clip, gallery)
        return [(event.id, event.video_stream, event.time, event.box) for event in result.events], result.clips

    assert replay_in_chunks(3) == replay_in_chunks(1)


def test_resume_returns_the_events_of_every_stream(gallery, dash_clip):
    result = edgeface.replay(dash_clip, gallery)
    resumed_result = edgeface.replay(dash_clip, gallery, resume=True)
    assert (resumed_result.frames, resumed_result.events, resumed_result.clips) == (0, result.events, result.clips)


def test_clip_interrupted_in_its_first_stream_is_searched_again(gallery, twin_clip):
    stop = threading.Event()
    edgeface.replay(twin_clip, gallery, stop=stop, on_event=lambda _: stop.set())
    assert edgeface.replay(twin_clip, gallery, resume=True).frames == 2 * FRAME_COUNT


def test_unreadable_stream_is_named_and_the_next_is_searched(gallery, dash_clip, tmp_path):
    content = bytearray(dash_clip.read_bytes())
    with av.open(str(dash_clip)) as container:
        for packet in container.demux(video=0):
            if packet.size:
                content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    (clip := tmp_path / "damaged.mp4").write_bytes(content)
    result = edgeface.replay(clip, gallery)
    assert [problem.endswith("(video stream 0)") for problem in result.problems] == [True]
    assert (1, "candidate") in list_decisions(result)


def test_simultaneous_sightings_have_separate_entries_and_groups(gallery, twin_clip):
    result = edgeface.replay(twin_clip, gallery)
    assert len({event.id for event in get_final_events(result)}) == 4
    assert sorted(entry.video_stream for entry in edgeface.list_entries(gallery)) == [0, 1]
    assert execute_sql(gallery, "SELECT count(DISTINCT grouping) FROM entries") == [(2,)]
    assert len(result.new) == 2


def test_sighting_continues_only_in_the_same_stream_of_the_next_segment(gallery, twin_clip, tmp_path):
    start_time = datetime(2020, 1, 1, tzinfo=timezone.utc)
    edgeface.replay(shutil.copy(twin_clip, tmp_path), gallery, start_time=start_time)
    next_segment = write_streams(tmp_path / "next.mp4", CABIN[::-1], CABIN[::-1])
    result = edgeface.replay(next_segment, gallery, start_time=start_time + timedelta(seconds=FRAME_COUNT / FRAME_RATE))
    entry_by_stream = {event.video_stream: event.entry for event in get_final_events(result) if event.candidates}
    assert entry_by_stream == {0: 1, 1: 2}


def test_truth_row_covers_every_stream(gallery, dash_clip, tmp_path):
    (truth_path := tmp_path / "truth.csv").write_text(f"clip,person\n{dash_clip},hopper\n{dash_clip},collins\n")
    rates = edgeface.replay(dash_clip, gallery, truth=truth_path).metrics.overall
    assert (rates.fnir.count, rates.fnir.of) == (0, 1)
    assert rates.false_alerts_per_hour.of * 3600 == pytest.approx(FRAME_COUNT / FRAME_RATE, abs=0.1)


def test_result_table_names_the_stream(gallery, dash_clip, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert "dash.mp4 (video stream 1)" in run_cli("replay", dash_clip, "--gallery", gallery).stdout


def test_annotate_copies_each_stream_with_bystanders_blurred(gallery, dash_clip, tmp_path):
    assert edgeface.replay(dash_clip, gallery, annotate=tmp_path / "out").problems == []
    copy_paths = sorted((tmp_path / "out").iterdir())
    assert [path.name for path in copy_paths] == ["dash-v1.mp4", "dash.mp4"]
    cabin_result, front_result = (
        edgeface.replay(write_streams(tmp_path / path.name, read_images(path)), gallery) for path in copy_paths
    )
    assert [event.decision for event in get_final_events(cabin_result) if event.decision != "inconclusive"] == [
        "candidate"
    ]
    assert {event.decision for event in front_result.events} <= {"inconclusive"}


def read_images(path):
    with closing(Clip(path)) as clip:
        return [np.array(clip.to_rgb(frame)) for frame in clip.iter_frames()]


def test_enrollment_names_the_stream_that_it_uses(gallery, dash_clip, caplog):
    edgeface.enroll(dash_clip, gallery, name="collins")
    assert "has 2 video streams, and only stream 0 is used" in caplog.text


def test_event_stored_without_video_stream_is_parsed(gallery, clips):
    event = edgeface.replay(clips / "both.mp4", gallery).events[0]
    fields = json.loads(event.to_json())
    assert fields.pop("video_stream") is None
    assert parse_event(json.dumps(fields)) == event


def test_report_excerpt_is_from_the_stream_of_the_event(gallery, tmp_path):
    dark_images = [np.zeros_like(image) for image in CABIN]
    edgeface.replay(write_streams(tmp_path / "a.mp4", dark_images, CABIN), gallery)
    report = edgeface.report(tmp_path / "report", gallery, person="hopper")
    assert "<dt>Video stream</dt><dd>1</dd>" in report.page.read_text()
    (excerpt_path,) = (tmp_path / "report").rglob("*.mp4")
    assert min(image.mean() for image in read_images(excerpt_path)) > 80
