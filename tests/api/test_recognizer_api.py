"""Tests of `edgeface.Recognizer`, which searches frames and photos that the caller supplies."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timezone

import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg
from support.clip_encoding import encode_clip
from support.database import execute_sql
from support.loopback_cameras import wait_until

import edgeface

FRAME_SIZE = (480, 240)
FRAMES = [
    compose_frame(
        *[(HOPPER, 10 + index % 9, 10)] * (9 < index < 70), *[(COLLINS, 250, 10)] * (index > 40), size=FRAME_SIZE
    )
    for index in range(90)
]


def normalize_events(events):
    """Return `events` without the fields that depend on the source or on storage."""
    return [
        replace(event, id=event.id.partition("-")[2], stream="", source="", seq=None, entry=None) for event in events
    ]


@pytest.mark.parametrize("thorough", [False, True])
def test_frames_in_reused_buffer_give_same_events_as_replay(gallery, tmp_path, thorough):
    frames = FRAMES[::3] if thorough else FRAMES
    clip = encode_clip(tmp_path / "a.mkv", frames, codec="ffv1", pixels="bgr0")
    buffer, events = np.empty_like(frames[0]), []
    with edgeface.Recognizer(gallery, thorough=thorough) as recognizer:
        for frame_index, frame in enumerate(frames):
            buffer[:] = frame
            events += recognizer.process(buffer, frame_index / 25)
        events += recognizer.finish()
    assert execute_sql(gallery, "SELECT count(*) FROM sightings") == [(0,)]
    assert sorted(event.decision for event in events if event.final) == ["candidate", "unknown"]
    assert normalize_events(events) == normalize_events(edgeface.replay(clip, gallery, thorough=thorough).events)


def test_identify_method_matches_function_on_any_thread_and_reloads_gallery(gallery, tmp_path):
    photo_path = save_jpeg(tmp_path / "a.jpg", FRAMES[50])
    with edgeface.Recognizer(gallery) as recognizer, ThreadPoolExecutor() as pool:
        assert normalize_events(pool.submit(recognizer.identify, photo_path).result()) == normalize_events(
            edgeface.identify(photo_path, gallery).events
        )
        mirrored_image = FRAMES[50][:, ::-1]
        assert sorted(event.decision for event in recognizer.identify(mirrored_image)) == ["candidate", "unknown"]
        edgeface.remove_people("hopper", gallery)
        wait_until(lambda: not any(event.candidates for event in recognizer.identify(mirrored_image)))
    with pytest.raises(edgeface.EdgefaceError, match="closed"):
        recognizer.identify(mirrored_image)


def test_finish_withdraws_alert_for_person_removed_after_last_frame(gallery):
    with edgeface.Recognizer(gallery) as recognizer:
        (alert,) = (event for frame_index in range(4) for event in recognizer.process(FRAMES[20], frame_index / 5))
        edgeface.remove_people("hopper", gallery)
        wait_until(lambda: not recognizer._reloader.snapshot.index.person_names)
        assert [(event.id, event.decision) for event in recognizer.finish()] == [(alert.id, "withdrawn")]


def test_recognizer_rejects_invalid_frames_and_timestamps(gallery):
    frame = FRAMES[20]
    invalid_frames = (
        frame[..., 0],
        frame / 255,
        frame[:0],
        frame[None],
        frame.transpose(2, 0, 1),
        frame.tolist(),
        None,
    )
    with edgeface.Recognizer(gallery) as recognizer:
        for invalid_frame in invalid_frames:
            for search_image in (recognizer.identify, lambda image: recognizer.process(image, 0)):
                with pytest.raises(edgeface.EdgefaceError, match=r"\(height, width, 3\); not"):
                    search_image(invalid_frame)
        recognizer.process(frame, 61)
        for seconds, expected_error in ((60, "must increase"), (float("nan"), "finite"), ("1", "finite")):
            with pytest.raises(edgeface.EdgefaceError, match=expected_error):
                recognizer.process(frame, seconds)


def test_recognizer_stores_candidates_with_source_and_start_time(gallery):
    start_time = datetime(2026, 3, 8, 12, tzinfo=timezone.utc)
    with edgeface.Recognizer(gallery, store=True, source="kiosk", start_time=start_time) as recognizer:
        for frame_index in range(4):
            recognizer.process(FRAMES[20], np.float32(60 + frame_index / 5))
    (entry,) = edgeface.list_entries(gallery)
    assert (entry.person, entry.source, entry.utc[:19]) == ("hopper", "kiosk", "2026-03-08T12:01:00")


def test_identify_rejects_array_and_suggests_recognizer(gallery):
    with pytest.raises(edgeface.EdgefaceError, match="Recognizer"):
        edgeface.identify(FRAMES[20], gallery)
