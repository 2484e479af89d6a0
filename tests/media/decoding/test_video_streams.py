"""Tests of files with several video streams."""

from contextlib import closing

import av
import cv2
import numpy as np
import pytest

from edgeface.common.errors import InputError
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.video_streams import list_video_streams

FRONT, CABIN = np.random.default_rng(0).integers(0, 255, (2, 6, 8, 1), np.uint8).repeat(3, axis=3)
BLACK = np.zeros_like(FRONT)


def write_streams(path, *streams):
    """Write one video stream for each (width, images) pair, at 25 fps with a key frame every 10 frames."""
    with av.open(str(path), "w") as container:
        outputs = [container.add_stream("libx264", 25, {"g": "10", "preset": "ultrafast"}) for _ in streams]
        for output, (width, _) in zip(outputs, streams, strict=True):
            output.codec_context.width, output.codec_context.height = width, width * 3 // 4
        for output, (width, images) in zip(outputs, streams, strict=True):
            for image in images:
                frame = av.VideoFrame.from_ndarray(cv2.resize(image, (width, width * 3 // 4)), format="rgb24")
                container.mux(output.encode(frame))
            container.mux(output.encode())
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(
    ("streams", "expected_indices"),
    [
        pytest.param([(128, [FRONT] * 30)], [0], id="single"),
        pytest.param([(128, [FRONT] * 30), (128, [CABIN] * 30)], [0, 1], id="two_cameras"),
        pytest.param([(64, [CABIN] * 30), (128, [FRONT] * 30)], [1, 0], id="smaller_camera"),
        pytest.param([(64, [FRONT] * 30), (128, [FRONT] * 30)], [1], id="proxy"),
        pytest.param([(128, [BLACK] * 30), (64, [BLACK] * 30)], [0, 1], id="both_dark"),
        pytest.param([(128, [FRONT] * 30), (64, [FRONT] * 20 + [CABIN] * 10)], [0, 1], id="same_start"),
    ],
)
def test_each_distinct_view_is_listed_largest_first(tmp_path, suffix, streams, expected_indices):
    path = write_streams(tmp_path / f"a.{suffix}", *streams)
    assert [stream.index for stream in list_video_streams(path)] == expected_indices


def test_single_frame_stream_is_not_listed(tmp_path):
    path = write_streams(tmp_path / "a.mp4", (256, [CABIN]), (128, [FRONT] * 30))
    assert [stream.index for stream in list_video_streams(path)] == [1]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(("stream_index", "expected_image"), [(None, FRONT), (0, CABIN), (1, FRONT)])
def test_clip_reads_selected_stream_after_seek(tmp_path, suffix, stream_index, expected_image):
    path = write_streams(tmp_path / f"a.{suffix}", (64, [CABIN] * 30), (128, [FRONT] * 30))
    with closing(Clip(path, stream_index=stream_index)) as clip:
        clip.seek(0.9)
        frame = list(clip.iter_frames(0.01))[-1]
        image = clip.to_rgb(frame)
        assert (frame.time, clip.damage_message) == (pytest.approx(29 / 25), None)
    assert np.abs(image.astype(int) - cv2.resize(expected_image, image.shape[1::-1])).mean() < 6


def test_unknown_stream_index_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="stream 3 has no video"):
        Clip(write_streams(tmp_path / "a.mp4", (64, [FRONT] * 2)), stream_index=3)
