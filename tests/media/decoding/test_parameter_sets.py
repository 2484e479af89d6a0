"""Tests of streams whose parameter sets change in mid-stream, and are sent only once."""

from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from support.clip_encoding import encode_clip
from support.file_camera import open_file_as_live_stream

from edgeface.media.decoding.bitstream import get_nal_type, iter_nal_units
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.sampling import PendingFrame

GOP_FRAMES, FRAME_COUNT = 5, 40
TEXTURE = np.random.default_rng(0).integers(0, 255, (16, 32, 3), np.uint8).repeat(8, 0).repeat(8, 1)
# The second encoding has another SPS (the frame size), or only another PPS (the entropy or sign coding).
CHANGES = {
    ("h264", "sps"): (96, ""),
    ("h264", "pps"): (64, ":cabac=0"),
    ("hevc", "sps"): (96, ""),
    ("hevc", "pps"): (64, ":signhide=1"),
}
PARAMETER_SET_TYPES = {"h264": (7, 8), "hevc": (32, 33, 34)}


def encode_segment(path, codec_name, frame_count, height=64, parameters=""):
    images = [TEXTURE[:height, index : index + 128] for index in range(frame_count)]
    parameters = f"keyint={GOP_FRAMES}:scenecut=0:bframes=0:open-gop=0{parameters}"
    if codec_name == "h264":
        return encode_clip(path, images, tuning={"x264-params": parameters})
    return encode_clip(path, images, codec="libx265", tuning={"x265-params": f"log-level=none:pools=none:{parameters}"})


def write_changing_clip(directory, codec_name, change, suffix):
    """Write a clip in which no parameter set is repeated. Return its path, and the YUV image of each frame."""
    segment_paths = [
        encode_segment(directory / "first.ts", codec_name, 2 * GOP_FRAMES),
        encode_segment(directory / "second.ts", codec_name, FRAME_COUNT - 2 * GOP_FRAMES, *CHANGES[codec_name, change]),
    ]
    images, payloads, parameter_sets = [], [], set()
    for segment_path in segment_paths:
        with av.open(str(segment_path)) as segment:
            for packet in segment.demux():
                images += [frame.to_ndarray() for frame in packet.decode()]
                nal_units = [bytes(nal_unit).rstrip(b"\0") for nal_unit in iter_nal_units(bytes(packet), 0)]
                payloads.append(b"".join(b"\0\0\0\1" + data for data in nal_units if data not in parameter_sets))
                parameter_sets |= {
                    data for data in nal_units if get_nal_type(codec_name, data) in PARAMETER_SET_TYPES[codec_name]
                }
    path = directory / f"changing.{suffix}"
    with av.open(str(segment_paths[0])) as template, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        if suffix == "ts":  # The MPEG-TS muxer would insert the extradata before each key frame.
            stream.codec_context.extradata = None
        for index, payload in enumerate(filter(None, payloads)):
            packet = av.Packet(payload)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), not index % GOP_FRAMES
            packet.pts, packet.dts, packet.duration = index, index, 1
            output.mux(packet)
    return path, images


def assert_frames_match(frames, images):
    assert frames
    for frame in frames:
        np.testing.assert_array_equal(frame.av_frame.to_ndarray(), images[round(frame.time * 25)])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(("codec_name", "change"), CHANGES)
def test_gops_decode_in_any_order(tmp_path, codec_name, change, suffix):
    path, images = write_changing_clip(tmp_path, codec_name, change, suffix)
    with closing(Clip(path)) as clip:
        pending_frames = list(clip.iter_pending_frames(0.01))
        assert all(frame.prefetch for frame in pending_frames)
        # A later chunk starts past the change, and deferred frames are decoded after a later scan point.
        frames = [pending_frames[index].decode() for index in (37, 12, 22, 7, 2, 32)]
        assert clip.damage_message is None
    assert_frames_match(frames, images)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(("codec_name", "change"), CHANGES)
def test_seek_past_change_decodes_same_frames(tmp_path, codec_name, change, suffix):
    path, images = write_changing_clip(tmp_path, codec_name, change, suffix)
    with closing(Clip(path)) as clip:
        clip.seek(1.1)
        frames = list(clip.iter_frames(0.01))
    assert frames[0].time == pytest.approx(1)
    assert_frames_match(frames, images)


@pytest.mark.parametrize("seek_time", [0, 6])
def test_second_sample_description_applies_to_every_later_gop(shared_directory, seek_time):
    path = shared_directory / "data/faults/two-sample-descriptions.mp4"
    with av.open(str(path)) as container:
        images = [frame.to_ndarray() for frame in container.decode()]
    with closing(Clip(path)) as clip:
        clip.seek(seek_time)
        assert_frames_match(list(clip.iter_frames(0.5)), images)


def read_live_stream(monkeypatch, path, is_decoded, is_deferred):
    """Return the decoded frames and the packet buffer of a live stream of `path`, whose frame indices are filtered."""
    frames = []
    with open_file_as_live_stream(monkeypatch, path) as stream:
        for item in stream.iter_frames(lambda *_: is_decoded(stream.received_frame_count - 1), 0, lambda: is_deferred):
            if isinstance(item, PendingFrame):
                frames.append(item.decode())
    return frames, stream.buffer


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize(("codec_name", "change"), CHANGES)
def test_live_stream_decodes_after_change_was_shed(tmp_path, monkeypatch, codec_name, change, is_deferred):
    path, images = write_changing_clip(tmp_path, codec_name, change, "ts")
    frames, _ = read_live_stream(monkeypatch, path, lambda index: not 8 <= index < 20, is_deferred)
    np.testing.assert_array_equal([frame.av_frame.to_ndarray() for frame in frames[8:]], images[20:])


@pytest.mark.parametrize(("codec_name", "change"), CHANGES)
def test_buffered_packets_after_change_decode_alone(tmp_path, monkeypatch, codec_name, change):
    path, images = write_changing_clip(tmp_path, codec_name, change, "ts")
    _, buffer = read_live_stream(monkeypatch, path, lambda _: False, is_deferred=False)
    frames, _ = replace(buffer.empty_video, packets=tuple(buffer.get_packets_since(np.inf))).decode()
    np.testing.assert_array_equal([frame.av_frame.to_ndarray() for frame in frames], images[-GOP_FRAMES:])
