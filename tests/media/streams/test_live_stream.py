"""Tests of a live stream's damage warnings."""

import av
import numpy as np
import pytest
from support.clip_encoding import encode_clip
from support.file_camera import open_file_as_live_stream

from edgeface.media.decoding.sampling import PendingFrame
from edgeface.media.streams.live_stream import DAMAGED_FRAMES_WARNING


@pytest.mark.parametrize("delay_item_count", [0, 1])
def test_damage_in_deferred_frame_is_reported_whenever_it_is_decoded(tmp_path, monkeypatch, delay_item_count):
    images = list(np.random.default_rng(0).integers(0, 255, (40, 64, 64, 3), np.uint8))
    path = encode_clip(tmp_path / "a.mp4", images, tuning={"sc_threshold": "0"})
    with av.open(str(path)) as container:
        offset = [packet.pos for packet in container.demux()][30]
    data = bytearray(path.read_bytes())
    data[offset : offset + 4] = b"\xff" * 4
    path.write_bytes(data)
    items = []
    with open_file_as_live_stream(monkeypatch, path) as stream:
        for item in stream.iter_frames(lambda *_: True, should_defer=lambda: True):
            items.append(item)
            earlier_item = items[max(len(items) - 1 - delay_item_count, 0)]
            if isinstance(earlier_item, PendingFrame) and earlier_item.index == 30:
                assert earlier_item.prefetch
                earlier_item.decode()
    assert items.count(DAMAGED_FRAMES_WARNING) == 1
