"""Tests of time-lapse detection, and of the frames that are then selected."""

from contextlib import closing

import numpy as np
import pytest
from conftest import HOPPER, compose_frame
from support.clip_encoding import encode_clip

from edgeface.media.decoding.clip import Clip

FRAME_COUNT = 30
BACKGROUND = compose_frame((HOPPER, 20, 20), size=(320, 256))
JUMP_POSITIONS = np.random.default_rng(0).integers(0, 250, FRAME_COUNT)


def draw_object(x):
    image = BACKGROUND.copy()
    image[100:180, x : x + 60] = 255
    return image


def is_every_frame_scanned(path):
    with closing(Clip(path)) as clip:
        scan_count = sum(frame.scan_point_index is not None for frame in clip.iter_pending_frames(0.14))
        assert ("time-lapse" in (clip.notice or "")) == (scan_count == FRAME_COUNT)
    return scan_count == FRAME_COUNT


def test_every_frame_of_time_lapse_is_scanned(tmp_path):
    assert is_every_frame_scanned(encode_clip(tmp_path / "a.mp4", list(map(draw_object, JUMP_POSITIONS))))


@pytest.mark.parametrize(
    "get_image",
    [
        pytest.param(lambda _: BACKGROUND, id="static"),
        pytest.param(lambda index: draw_object(8 * index), id="continuous_motion"),
        pytest.param(lambda index: draw_object(24 * (index // 3)), id="repeated_frames"),
        pytest.param(lambda index: draw_object(200 * (index > 10)), id="cut"),
        pytest.param(lambda index: BACKGROUND // (1 + index % 2), id="flashing_light"),
        pytest.param(lambda index: np.roll(HOPPER[:256, :256], JUMP_POSITIONS[index], (0, 1)), id="shaking"),
    ],
)
def test_real_time_video_is_not_time_lapse(tmp_path, get_image):
    assert not is_every_frame_scanned(encode_clip(tmp_path / "a.mp4", list(map(get_image, range(FRAME_COUNT)))))


@pytest.mark.parametrize(("capture_rate", "expected"), [("1.0", True), ("25.0", False), ("240", False), ("?", False)])
def test_capture_rate_tag_identifies_time_lapse(tmp_path, capture_rate, expected):
    tags = {"com.android.capture.fps": capture_rate}
    path = encode_clip(tmp_path / "a.mp4", [BACKGROUND] * FRAME_COUNT, tags=tags, movflags="use_metadata_tags")
    assert is_every_frame_scanned(path) == expected


def test_variable_frame_rate_at_tagged_capture_rate_is_not_time_lapse(tmp_path):
    times = [3 * index + index // 7 for index in range(FRAME_COUNT)]  # The mean rate is 8 fps, in ticks of 1/25 s.
    tags = {"com.android.capture.fps": "8.0"}
    path = encode_clip(tmp_path / "a.mp4", [BACKGROUND] * FRAME_COUNT, times, tags=tags, movflags="use_metadata_tags")
    assert not is_every_frame_scanned(path)
