"""Tests of V4L2 capture, with a fake device."""

import threading
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from support.clip_encoding import encode_clip

from edgeface.common.errors import InputError
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.media.streams import live_stream
from edgeface.media.streams.camera import Camera


class FakeV4l2Device:
    """An input container that overwrites each packet's buffer after use, and yields an empty packet for frame 2."""

    def __init__(self, path):
        self._container, self.drained = av.open(str(path)), threading.Event()
        self.streams, self.format = self._container.streams, self._container.format

    def demux(self, video_stream):
        for index, source_packet in enumerate(packet for packet in self._container.demux(video_stream) if packet.size):
            packet = av.Packet(source_packet.size * (index != 2))
            packet.pts, packet.time_base, packet.is_keyframe = index, Fraction(1, 25), True
            if packet.size:
                packet.update(bytes(source_packet))
            yield packet
            if packet.size:
                packet.update(bytes(packet.size))  # The driver reuses its buffer.
        self.drained.set()


def test_frames_survive_buffer_reuse_and_empty_packet_is_one_damaged_frame(tmp_path, monkeypatch):
    images = [np.full((32, 32, 3), level, np.uint8) for level in (40, 80, 120, 160, 200)]
    device = FakeV4l2Device(encode_clip(tmp_path / "a.avi", images, codec="mjpeg", pixels="yuvj420p"))
    monkeypatch.setattr(live_stream, "open_camera", lambda *_: device)
    items = []
    with (
        closing(live_stream.LiveStream(Camera(source="/dev/video0"))) as source,
        pytest.raises(InputError, match="ended"),
    ):
        items.extend(source.iter_frames(lambda *_: device.drained.wait()))
    frames = [item.decode() for item in items if isinstance(item, PendingFrame)]
    assert [source.to_rgb(frame).mean() for frame in frames] == pytest.approx([40, 80, 160, 200], abs=2)
    assert items.count(live_stream.DAMAGED_FRAMES_WARNING) == 1
