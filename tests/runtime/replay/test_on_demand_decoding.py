"""Tests of on-demand decoding in a replay, and of splitting a long clip into chunks without changing its events."""

import threading
from contextlib import closing
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, get_final_events, parse_json_lines, run_cli
from support.clip_encoding import capture_decoded_packets, encode_clip

import edgeface
from edgeface.media.streams.camera import Camera
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.runtime.messages import Assignment, ClipChunk, FramesProcessed
from edgeface.runtime.replay.chunking_pool import compute_chunk_counts
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.workers.control_block import FixedControl
from edgeface.runtime.workers.worker import Worker
from edgeface.storage.database import Gallery

FRAME_RATE = 25
BACKGROUND = cv2.resize(np.random.default_rng(0).integers(60, 200, (12, 32, 3), np.uint8), (384, 144), None, 0, 0, 0)
PORTRAITS = {name: cv2.resize(portrait, (144, 144)) for name, portrait in (("hopper", HOPPER), (None, COLLINS))}


def write_encounter_clip(path, seconds, *encounters, gop_size=FRAME_RATE, dark_frame_indexes=()):
    """Write a clip with a portrait for each (name, start frame, frame count) in `encounters`, and return its path.

    A name of None is a stranger, who is drawn at a different position from the enrolled person.
    """
    frames = []
    for frame_index in range(round(seconds * FRAME_RATE)):
        frames.append(BACKGROUND * (frame_index not in dark_frame_indexes))
        for name, start_frame, frame_count in encounters:
            if start_frame <= frame_index < start_frame + frame_count:
                left = frame_index % 8 + (0 if name else 220)
                frames[-1][:, left : left + 144] = PORTRAITS[name]
    return encode_clip(path, frames, tuning={"g": str(gop_size), "sc_threshold": "0", "preset": "ultrafast"})


@pytest.fixture
def clip_searcher(gallery):
    """A function that returns a clip's final recognitions and the number of packets that were decoded."""
    with closing(Gallery(gallery)) as store:
        search = GallerySearch(store, pack := store.resolve_pack(None, None), 0.001, "replay")

    def search_clip(path, **options):
        messages, assignment = [], Assignment(Camera(source=str(path)), "cpu", search.criteria, False, **options)
        with capture_decoded_packets() as packets:
            Worker(assignment, PipelineModels.load(pack), FixedControl(search.index), messages.append).run()
        progress_messages = [message for message in messages if isinstance(message, FramesProcessed)]
        return [
            recognition for message in progress_messages for recognition in message.recognitions if recognition.final
        ], len(packets)

    return search_clip


def test_only_key_frames_are_decoded_without_faces(clip_searcher, tmp_path):
    assert clip_searcher(write_encounter_clip(tmp_path / "a.mp4", 6)) == ([], 1 + 6)


@pytest.mark.parametrize(("gop_size", "start_frame"), [(25, 26), (25, 38), (25, 50), (30, 37), (250, 27), (1, 44)])
def test_one_second_encounter_is_detected_from_start_for_any_gop_size(clip_searcher, tmp_path, gop_size, start_frame):
    (recognition,), _ = clip_searcher(
        write_encounter_clip(tmp_path / "a.mp4", 4, ("hopper", start_frame, FRAME_RATE), gop_size=gop_size)
    )
    assert recognition.candidates[0].person == "hopper"
    assert start_frame <= round(recognition.start * FRAME_RATE) <= start_frame + 12


@pytest.mark.parametrize("name", PORTRAITS)
def test_settled_track_needs_only_key_frames_and_remains_one_encounter(clip_searcher, tmp_path, name):
    (recognition,), packet_count = clip_searcher(write_encounter_clip(tmp_path / "a.mp4", 12, (name, 0, 265)))
    assert recognition.decision == ("candidate" if name else "unknown")
    assert recognition.start < 0.2
    assert recognition.end > (10.3 if name else 9.9)
    assert packet_count < 80


def test_new_face_beside_settled_track_is_detected_from_start(clip_searcher, tmp_path):
    recognitions, _ = clip_searcher(write_encounter_clip(tmp_path / "a.mp4", 6, (None, 0, 150), ("hopper", 81, 69)))
    assert {recognition.decision: recognition.start for recognition in recognitions} == pytest.approx(
        {"unknown": 0, "candidate": 3.4}, abs=0.16
    )
    assert len(recognitions) == 2


def test_subsecond_encounter_needs_thorough_which_has_separate_checkpoint(gallery, tmp_path):
    clip = write_encounter_clip(tmp_path / "a.mp4", 3, ("hopper", 40, 8))
    assert not edgeface.replay(clip, gallery).events
    result = run_cli("replay", clip, "--gallery", gallery, "--thorough", "--resume", "--jsonl", "-")
    assert parse_json_lines(result.stdout)[-1]["candidates"][0]["person"] == "hopper"


def test_clip_is_split_only_if_other_cores_would_be_idle(tmp_path):
    def count_chunks(core_count, *sizes_mib):
        for index, size_mib in enumerate(sizes_mib):
            with (tmp_path / f"{index}").open("wb") as file:
                file.truncate(int(size_mib * 2**20))
        return list(
            compute_chunk_counts([tmp_path / f"{index}" for index in range(len(sizes_mib))], core_count).values()
        )

    assert (count_chunks(1, 100), count_chunks(2, 100), count_chunks(2, 0.5), count_chunks(1000, 9000)) == (
        [1],
        [4],
        [1],
        [64],
    )
    assert (count_chunks(2, *[60] * 6), count_chunks(2, 100, 2, 2)) == ([1, 1, 1, 1, 4, 4], [4, 1, 1])


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """A clip with encounters across chunk boundaries, one longer than a chunk, dark frames, and corrupt packets."""
    encounters = [("hopper", 10, 30), (None, 230, 60), ("hopper", 470, 310), (None, 940, 40), ("hopper", 1100, 50)]
    path = write_encounter_clip(
        tmp_path_factory.mktemp("shift") / "a.mp4", 50, *encounters, dark_frame_indexes=range(350, 450)
    )
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packet_offsets = [packet.pos for packet in container.demux(video=0)]
    data[packet_offsets[110] : packet_offsets[110] + 8] = bytes(8)  # This corruption is detectable without decoding.
    data[packet_offsets[175] + 5 : packet_offsets[175] + 200] = b"\xff" * 195  # Only decoding detects this corruption.
    data[packet_offsets[1050] : packet_offsets[1050] + 8] = bytes(8)
    path.write_bytes(data)
    return path


def replay_in_chunks(chunk_count, monkeypatch, clip, gallery, **options):
    monkeypatch.setattr("edgeface.api.replay_job.compute_chunk_counts", lambda *_: {str(clip): chunk_count})
    return edgeface.replay(clip, gallery, **options)


def test_chunked_replay_gives_same_events_and_summary_as_unsplit_replay(long_clip, gallery, monkeypatch):
    expected, *chunked_results = (
        replay_in_chunks(chunk_count, monkeypatch, long_clip, gallery) for chunk_count in (1, 2, 5)
    )
    assert [event.decision for event in get_final_events(expected)] == ["candidate", "unknown"] * 2 + ["candidate"]
    assert (expected.problems[0].count("between"), expected.clips[0].dark) == (3, 4)
    for result in chunked_results:
        assert [replace(event, stream="") for event in result.events] == [
            replace(event, stream="") for event in expected.events
        ]
        assert (result.frames, result.problems, result.clips) == (expected.frames, expected.problems, expected.clips)


def test_later_chunk_only_scans_when_faces_are_continuously_present(clip_searcher, tmp_path):
    clip = write_encounter_clip(tmp_path / "a.mp4", 21, *((None, start_frame, 40) for start_frame in range(0, 500, 55)))
    recognitions, packet_count = clip_searcher(clip, chunk=ClipChunk(1, 2))
    assert (recognitions, packet_count < 20 + 24) == ([], True)  # Time-lapse detection decodes 24 packets.


def test_alert_in_later_chunk_gets_final_event_when_replay_is_stopped(long_clip, gallery, monkeypatch):
    stop_event = threading.Event()
    result = replay_in_chunks(
        5, monkeypatch, long_clip, gallery, stop=stop_event, on_event=lambda event: event.time > 18 and stop_event.set()
    )
    assert {event.id for event in result.events} == {event.id for event in get_final_events(result)}
    assert len(get_final_events(result)) >= 3
