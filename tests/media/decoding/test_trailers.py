"""Tests of MPEG-TS files that end in bytes that are not TS packets."""

from contextlib import closing

import numpy as np
import pytest
from support.clip_encoding import encode_clip

from edgeface.media.decoding.clip import Clip

IMAGES = list(np.random.default_rng(0).integers(0, 255, (10, 64, 64, 3), np.uint8))
TRAILERS = {
    "ligo": b"\0\0\x03\xe8SKIPLIGOGPSINFO".ljust(992, b"\0") + b"####\0\0\x03\xe8",
    "nmea": b"$GPRMC,120000,A,5130.0,N,00007.0,W,0.0,0.0,010127,,*00\r\n" * 41,
    "starts_with_sync_byte": b"GPS 51.5 -0.1\n",
    "binary": np.random.default_rng(1).bytes(5001),
}


@pytest.fixture(params=["0", "1"], ids=["188", "192"])
def clip_path(request, tmp_path):
    return encode_clip(tmp_path / "a.ts", IMAGES, sound=10, mpegts_m2ts_mode=request.param)


def read_clip(path):
    """Return the clip's frame count and damage message."""
    with closing(Clip(path)) as clip:
        list(clip.iter_frames(0.14))
        return clip.frame_count, clip.damage_message


@pytest.mark.parametrize("trailer_name", TRAILERS)
def test_trailer_is_not_damage(clip_path, trailer_name):
    clip_path.write_bytes(clip_path.read_bytes() + TRAILERS[trailer_name])
    assert read_clip(clip_path) == (len(IMAGES), None)


@pytest.mark.parametrize(
    "filler", [b"", bytes(4096), TRAILERS["binary"], TRAILERS["ligo"]], ids=["none", "zeros", "binary", "ligo"]
)
def test_cut_within_frame_is_reported_whatever_follows(tmp_path, filler):
    path = encode_clip(tmp_path / "a.ts", IMAGES)
    path.write_bytes(path.read_bytes()[:-1100] + filler)
    assert "cut off" in read_clip(path)[1]
