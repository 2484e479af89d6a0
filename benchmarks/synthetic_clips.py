"""Clips for timing benchmarks: 30 fps, with a key frame each second unless the codec's name says otherwise."""

from fractions import Fraction
from itertools import cycle, islice

import av
import cv2
import numpy as np

from edgeface.demo import load_portraits

ENCODERS = {
    "h264": ("libx264", {"preset": "superfast", "x264-params": "keyint=30:bframes=0:scenecut=0"}),
    "h264, B-frames": ("libx264", {"preset": "superfast", "x264-params": "keyint=30:bframes=3:b-adapt=0:scenecut=0"}),
    "h264, 10 s interval": ("libx264", {"preset": "superfast", "x264-params": "keyint=300:bframes=0:scenecut=0"}),
    "h265": ("libx265", {"preset": "ultrafast", "x265-params": "keyint=30:bframes=0:open-gop=0:log-level=none"}),
}


def encode_clip(path, images, size, codec="h264"):
    """Encode `images` at `size` (width, height), and return `path`. The bit rate is 8 Mbit/s per 1080p of area."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(ENCODERS[codec][0], 30, ENCODERS[codec][1])
        (stream.codec_context.width, stream.codec_context.height) = size
        stream.codec_context.bit_rate = round(8e6 * size[0] * size[1] / (1920 * 1080))
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.resize(image, size), format="rgb24")))
        container.mux(stream.encode())
    return path


def iter_first_frames(clip, frame_count):
    """Yield the first `frame_count` frames of `clip` as RGB arrays."""
    with av.open(str(clip)) as container:
        for frame in islice(container.decode(video=0), frame_count):
            yield frame.to_ndarray(format="rgb24")


def generate_frames(face_count, frame_count):
    """Yield synthetic 1080p frames with camera sway, sensor noise and `face_count` faces that are 80 pixels wide."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.integers(50, 190, (40, 70, 3), np.uint8), (2000, 1160), interpolation=cv2.INTER_CUBIC)
    for index, portrait in zip(range(face_count), cycle(load_portraits())):
        left, top = 100 + index % 8 * 225, 100 + index // 8 * 240
        scene[top : top + 180, left : left + 180] = cv2.resize(portrait, (180, 180))
    for index, noise in zip(range(frame_count), cycle(rng.integers(0, 12, (7, 1080, 1920, 3), np.uint8))):
        left, top = (round(40 + 35 * np.sin(2 * np.pi * index / period)) for period in (60, 30))
        yield cv2.add(scene[top : top + 1080, left : left + 1920], noise)


def repeat_clip(path, clip, repeat_count, *extra_clips):
    """Remux `repeat_count` copies of a 30 fps `clip` into `path`, then each (clip, count) of `extra_clips`."""
    runs = [(_read_packets(clip_path), count) for clip_path, count in ((clip, repeat_count), *extra_clips)]
    with av.open(str(clip)) as source, av.open(str(path), "w") as target:
        stream, initial_delay = target.add_stream_from_template(source.streams.video[0]), runs[0][0][0][2]
        for index, (payload, is_keyframe, delay) in enumerate(
            record for packets, count in runs for record in packets * count
        ):
            packet = av.Packet(payload)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 30), is_keyframe
            packet.dts, packet.pts = index - initial_delay, index - initial_delay + delay
            target.mux(packet)
    return path


def _read_packets(clip):
    """Return (payload, is a key frame, PTS minus DTS in frames) for each video packet of `clip`."""
    with av.open(str(clip)) as source:
        return [
            (bytes(packet), packet.is_keyframe, round(30 * (packet.pts - packet.dts) * packet.time_base))
            for packet in source.demux(video=0)
            if packet.size
        ]
