"""Tests that on-demand decoding gives exactly the same pixels and times as decoding every frame."""

import random
from contextlib import closing

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clip_encoding import capture_decoded_packets, encode_clip

from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.sampling import MAX_SCAN_INTERVAL_SECONDS, FrameSampler, prefetch_frames

STEP_SECONDS = 0.115
TEXTURE = np.random.default_rng(0).integers(0, 255, (32, 200, 3), np.uint8).repeat(2, 0).repeat(2, 1)
PAN_IMAGES = [TEXTURE[:, 2 * index : 2 * index + 128] for index in range(110)]


def build_x264_options(settings):
    return {"codec": "libx264", "tuning": {"x264-params": f"scenecut=0:b-adapt=0:{settings}"}}


def build_x265_options(settings):
    return {"codec": "libx265", "tuning": {"x265-params": f"log-level=none:keyint=25:b-adapt=0:{settings}"}}


OPTIONS_BY_FILE_NAME = {
    "plain.mp4": build_x264_options("bframes=0"),
    "plain.avi": build_x264_options("bframes=0"),
    "reordered.mp4": build_x264_options("bframes=3"),
    "reordered.ts": build_x264_options("bframes=2:b-pyramid=none"),
    "reordered.avi": build_x264_options("bframes=2"),
    "open.mkv": build_x264_options("bframes=3:open-gop=1"),
    "refreshed.ts": build_x264_options("bframes=0:intra-refresh=1"),
    "interlaced.ts": build_x264_options("tff=1"),
    "closed.mp4": build_x265_options("open-gop=0"),
    "open.ts": build_x265_options("open-gop=1"),
    "layered.mkv": build_x265_options("open-gop=0:temporal-layers=3"),
    "stills.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "paused.mkv": {"times": [index + 60 * (index > 60) for index in range(110)]},
}


def read_clip(path, step_seconds, threads=1):
    """Return (time, RGB bytes) by frame index, and the clip's (frame count, duration, damage message)."""
    with closing(Clip(path, threads)) as clip:
        frames = {frame.index: (frame.time, clip.to_rgb(frame).tobytes()) for frame in clip.iter_frames(step_seconds)}
        return frames, (clip.frame_count, pytest.approx(clip.elapsed_seconds), clip.damage_message)


def assert_sampling_matches_full_decode(path):
    """Assert that the sampled frames are an evenly spaced subset of all frames, and return both sets."""
    all_frames, totals = read_clip(path, 0)
    sampled_frames, sampled_totals = read_clip(path, STEP_SECONDS)
    assert sampled_totals[::2] == totals[::2]
    assert all(frame == all_frames[index] for index, frame in sampled_frames.items())
    assert set(np.diff([*sampled_frames, len(all_frames)])) <= {*range(1, 8)}
    assert 0.3 < len(sampled_frames) / len(all_frames) < 0.42
    assert min(sampled_frames) == 0
    return all_frames, sampled_frames


@pytest.mark.parametrize("name", OPTIONS_BY_FILE_NAME)
def test_pixels_times_and_indices_are_independent_of_decoding_order(tmp_path, name):
    path = encode_clip(tmp_path / name, PAN_IMAGES, **OPTIONS_BY_FILE_NAME[name])
    all_frames, sampled_frames = assert_sampling_matches_full_decode(path)
    assert read_clip(path, STEP_SECONDS, threads=4)[0] == sampled_frames
    with closing(Clip(path)) as clip:
        frames = list(clip.iter_pending_frames(STEP_SECONDS))
        for frame in (pending_frame.decode() for pending_frame in random.Random(0).sample(frames, len(frames) // 2)):
            assert (frame.time, clip.to_rgb(frame).tobytes()) == all_frames[frame.index]
        assert clip.damage_message is None
    with closing(Clip(path)) as clip:
        frames = (
            pending_frame.decode()
            for pending_frame in prefetch_frames(clip.iter_pending_frames(STEP_SECONDS), lambda _: True)
        )
        assert {frame.index: (frame.time, clip.to_rgb(frame).tobytes()) for frame in frames} == sampled_frames


def test_sampling_matches_full_decode_after_splice_or_mid_gop_start(tmp_path):
    data = encode_clip(tmp_path / "a.ts", PAN_IMAGES).read_bytes()
    (tmp_path / "joined.ts").write_bytes(data + data)
    (tmp_path / "late.ts").write_bytes(data[len(data) // 188 // 7 * 188 :])
    assert (
        len(assert_sampling_matches_full_decode(tmp_path / "joined.ts")[1])
        > len(assert_sampling_matches_full_decode(tmp_path / "late.ts")[1])
        > 20
    )


def test_sampling_reports_same_damage_as_full_decode(tmp_path):
    data = bytearray(encode_clip(tmp_path / "a.mp4", PAN_IMAGES).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    (tmp_path / "a.mp4").write_bytes(data)
    assert (
        "damaged between" in read_clip(tmp_path / "a.mp4", 0)[1][2] == read_clip(tmp_path / "a.mp4", STEP_SECONDS)[1][2]
    )


@pytest.mark.parametrize("name", ["plain.mp4", "reordered.mp4", "open.mkv", "closed.mp4", "open.ts", "stills.avi"])
def test_each_scan_point_decodes_one_packet(tmp_path, name):
    with closing(Clip(encode_clip(tmp_path / name, PAN_IMAGES, **OPTIONS_BY_FILE_NAME[name]))) as clip:
        pending_frames = clip.iter_pending_frames(STEP_SECONDS)  # This decodes a few frames to detect a time-lapse.
        with capture_decoded_packets() as decoded_packets:
            frames = [frame.decode() for frame in pending_frames if frame.scan_point_index is not None]
    assert [frame.index for frame in frames][:5] == [0, 25, 50, 75, 100]
    assert len(decoded_packets) == len(frames) + 1  # The first key frame is also decoded once to probe the stream.
    assert (clip.frame_count, clip.damage_message) == (len(PAN_IMAGES), None)


def test_returning_to_previous_gop_decodes_no_packet_twice(tmp_path):
    with closing(Clip(encode_clip(tmp_path / "a.mp4", PAN_IMAGES))) as clip:
        frames = {pending_frame.index: pending_frame for pending_frame in clip.iter_pending_frames(STEP_SECONDS)}
        with capture_decoded_packets() as decoded_packets:
            assert all(frames[index].decode() for index in (25, 50, 28, 31, 53))
    assert len(decoded_packets) == 7 + 4


def test_deferred_decoding_resumes_after_damaged_gop(tmp_path):
    data = bytearray(encode_clip(tmp_path / "a.mp4", PAN_IMAGES, **OPTIONS_BY_FILE_NAME["plain.mp4"]).read_bytes())
    with av.open(str(tmp_path / "a.mp4")) as container:
        offset = [packet.pos for packet in container.demux(video=0)][30]
    data[offset : offset + 4] = bytes(4)
    (tmp_path / "a.mp4").write_bytes(data)
    with closing(Clip(tmp_path / "a.mp4")) as clip:
        deferred_indices = [
            pending_frame.index for pending_frame in clip.iter_pending_frames(STEP_SECONDS) if pending_frame.prefetch
        ]
    assert ({index // 24 for index in deferred_indices if index != 24}, clip.damage_message[:17]) == (
        {0, 2, 3, 4},
        "damaged between 1",
    )


@given(
    st.sampled_from([5, 12.5, 25, 29.97, 30, 60]), st.lists(st.integers(1, 300), min_size=1, max_size=9), st.booleans()
)
def test_scan_interval_is_bounded_for_any_gop_lengths(frame_rate, gop_lengths, are_keyframes_known):
    sampler, scan_times, index = FrameSampler(STEP_SECONDS, wait_for_keyframe=True), [], 0
    for gop_length in gop_lengths:
        for index_in_gop in range(gop_length):
            selection = sampler.select_frame(
                index / frame_rate,
                1 / frame_rate,
                *((not index_in_gop, (gop_length - index_in_gop) / frame_rate) if are_keyframes_known else ()),
            )
            scan_times = scan_times + [index / frame_rate] * bool(selection and selection.scan_point_index is not None)
            index = index + 1
    assert scan_times[0] == 0
    assert np.diff([*scan_times, index / frame_rate]).max() <= MAX_SCAN_INTERVAL_SECONDS
    assert len(scan_times) <= index / frame_rate + len(gop_lengths) + 1
