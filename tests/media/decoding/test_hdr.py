"""Tests of the tone mapping of high dynamic range video."""

from contextlib import closing

import av
import numpy as np
import pytest
from conftest import COLLINS, get_final_events

import edgeface
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.hdr import TRANSFER_HLG, TRANSFER_PQ, convert_to_sdr

BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def encode_luminance(luminance, transfer):
    """Return the signal for `luminance` in cd/m2, by the inverse transfer functions of ITU-R BT.2100."""
    if transfer == TRANSFER_PQ:
        power = (luminance / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    scene_light = (luminance / 1000) ** (1 / 1.2)
    return np.where(
        scene_light <= 1 / 12,
        np.sqrt(3 * scene_light),
        0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073,
    )


@pytest.mark.parametrize("transfer", [TRANSFER_PQ, TRANSFER_HLG])
def test_image_round_trips_through_hdr_video(tmp_path, transfer):
    image = (0.75 * COLLINS[:192, :192]).astype(np.uint8)
    signal = encode_luminance(203 * (image / 255) ** 2.4 @ BT709_TO_BT2020.T, transfer)
    frame = av.VideoFrame.from_ndarray((65535 * signal).astype(np.uint16), format="rgb48le")
    with av.open(str(tmp_path / "hdr.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "4"}, width=192, height=192, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    with closing(Clip(tmp_path / "hdr.mp4")) as clip:
        sdr_image = clip.to_rgb(next(clip.iter_frames()))
    assert np.abs(sdr_image - image.astype(int)).mean() < 4
    assert np.abs(255 * signal - image).mean() > 10


@pytest.mark.parametrize("transfer", [TRANSFER_PQ, TRANSFER_HLG])
def test_tone_curve_is_monotonic_and_sdr_is_unchanged(transfer):
    ramp = np.arange(256, dtype=np.uint8).reshape(1, -1, 1).repeat(3, axis=2)
    sdr_levels = convert_to_sdr(ramp, transfer, 9)[0, :, 1].astype(int)
    assert (np.diff(sdr_levels) >= 0).all()
    assert sdr_levels[0] == 0 < 245 < sdr_levels[-1]
    assert convert_to_sdr(ramp, 1, 1) is ramp


def test_enrolled_person_is_matched_in_pq_video(shared_directory, tmp_path):
    edgeface.enroll(shared_directory / "data/signers/gallery", tmp_path / "g.db", models=shared_directory / "models")
    events = get_final_events(
        edgeface.replay(shared_directory / "data/faults/hdr.mp4", tmp_path / "g.db", models=shared_directory / "models")
    )
    assert [event.candidates[0].person for event in events if event.decision != "inconclusive"] == ["signer-a"]
