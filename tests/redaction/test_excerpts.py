"""Tests that excerpts from files and from live cameras show the candidate and nobody else."""

import io
import shutil
from contextlib import closing, suppress
from functools import partial

import av
import cv2
import numpy as np
import psutil
import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg
from support.clip_encoding import encode_clip
from support.loopback_cameras import wait_until, write_camera_clip
from support.service import list_renderer_processes, start_service, start_udp_camera

import edgeface
from edgeface.common.parallel import count_cores
from edgeface.reports.excerpt_provider import ExcerptProvider, NoExcerptError
from edgeface.review import entries, images
from edgeface.storage.database import Gallery

FRAME_SIZE = (480, 240)
TWO_FACE_FRAME = compose_frame((HOPPER, 10, 10), (COLLINS, 250, 10), size=FRAME_SIZE)
SMALL_FRAME = cv2.resize(compose_frame((HOPPER, 10, 10), size=(256, 240)), None, fx=0.5, fy=0.5)


def decode_frames(video):
    with av.open(io.BytesIO(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def identify_people(video, gallery, temp_directory):
    """Enrol the bystander, and return the candidates' names from searching every third frame of `video`."""
    edgeface.enroll(save_jpeg(temp_directory / "collins.jpg", COLLINS), gallery)
    photos = [
        save_jpeg(temp_directory / f"frames/{index}.jpg", frame)
        for index, frame in enumerate(decode_frames(video)[::3])
    ]
    events = edgeface.identify(photos, gallery, fpir=0.05).events
    return [candidate.person for event in events for candidate in event.candidates]


def get_first_excerpt(gallery):
    """Return the (MP4, JPEG) excerpt of entry 1, bypassing any cache."""
    with closing(Gallery(gallery)) as store:
        return ExcerptProvider(None, None).get_excerpt(store, *entries.load_entries(store, [1]))


def test_bystander_is_unidentifiable_even_at_the_candidates_position(gallery, tmp_path):
    rotated_face_frame = compose_frame((np.rot90(COLLINS), 250, 10), size=FRAME_SIZE)
    frames = [rotated_face_frame] * 4 + [TWO_FACE_FRAME] * 10 + [compose_frame((COLLINS, 10, 10), size=FRAME_SIZE)] * 6
    edgeface.replay(write_camera_clip(tmp_path / "a.ts", frames, frame_rate=10), gallery)
    video, _ = get_first_excerpt(gallery)
    names = identify_people(video, gallery, tmp_path)
    assert (set(names), len(names) >= 3, len(decode_frames(video))) == ({"hopper"}, True, 20)


@pytest.mark.parametrize(("filename", "codec_options"), [("a.mp4", {"bf": "2"}), ("a.mkv", {})])
def test_excerpt_is_centered_on_the_event_time(gallery, tmp_path, filename, codec_options):
    frames = [SMALL_FRAME if 150 <= index < 180 else np.full_like(SMALL_FRAME, index) for index in range(250)]
    clip = encode_clip(tmp_path / filename, frames, [index + 77 for index in range(250)], tuning=codec_options)
    event = edgeface.replay(clip, gallery).events[-1]
    excerpt_frames = decode_frames(get_first_excerpt(gallery)[0])
    assert (len(excerpt_frames), excerpt_frames[0].mean()) == pytest.approx((41, 25 * (event.time - 2)), abs=3)


def test_excerpt_requires_an_unmodified_clip_at_its_original_path(gallery, tmp_path):
    edgeface.replay(clip := encode_clip(tmp_path / "a.mp4", [SMALL_FRAME] * 5), gallery)
    clip.rename(moved_path := tmp_path / "moved.mp4")
    with pytest.raises(NoExcerptError, match="moved or deleted"):
        get_first_excerpt(gallery)
    clip.write_bytes(moved_path.read_bytes()[:-1] + b"!")
    with pytest.raises(NoExcerptError, match="SHA-256 differs"):
        get_first_excerpt(gallery)
    shutil.copy(moved_path, clip)
    assert decode_frames(get_first_excerpt(gallery)[0])


def test_live_excerpts_are_rendered_serially_and_stored_blurred(gallery, tmp_path):
    clip, renderer_counts = write_camera_clip(tmp_path / "a.ts", [TWO_FACE_FRAME] * 4, frame_rate=4, gop_size=2), set()

    def poll_stored_excerpt(alert):
        """Record how many child processes have the models loaded, and return the excerpt of `alert` if it is stored."""
        with suppress(psutil.Error):
            renderer_counts.add(sum(child.memory_info().rss > 1e8 for child in list_renderer_processes()))
        return images.load_excerpt(store, alert.id)

    with (
        start_udp_camera(clip) as first_url,
        start_udp_camera(clip) as second_url,
        start_service([first_url, second_url], gallery) as event_collector,
    ):
        alerts = sorted(
            (event_collector.wait_for_message(0, decision="candidate", camera=url) for url in (first_url, second_url)),
            key=lambda alert: alert.seq,
        )
        with closing(Gallery(gallery)) as store:
            (video, _), _ = (wait_until(partial(poll_stored_excerpt, alert)) for alert in alerts)
    assert get_first_excerpt(gallery)[0] == video
    assert 1 in renderer_counts
    assert 2 not in renderer_counts or count_cores() >= 8
    assert (set(identify_people(video, gallery, tmp_path)), len(decode_frames(video)) >= 8) == ({"hopper"}, True)
