"""Tests that hardware decoding never falls back to the CPU."""

import ctypes
from contextlib import closing

import av
import numpy as np
import pytest
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.reformatter import ColorRange, Colorspace

import edgeface
from edgeface.common.errors import InputError
from edgeface.media.decoding import decoders
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.frames import Frame, FrameConverter


def has_nvdec():
    """Query the driver directly, so that the result does not depend on the code under test."""
    try:
        ctypes.CDLL("libnvcuvid.so.1")
        return "cuda" in hwdevices_available() and ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def test_nvdec_decodes_on_gpu_or_raises(gallery, clips):
    if not has_nvdec():
        with pytest.raises(edgeface.EdgefaceError, match="--decoder nvdec"):
            edgeface.replay(clips / "both.mp4", gallery, decoder="nvdec")
        return
    assert edgeface.replay(clips / "both.mp4", gallery, decoder="nvdec").frames == 30
    with closing(Clip(clips / "both.mp4", hwaccel=decoders.create_hwaccel("nvdec"))) as clip:
        assert {frame.av_frame.format.name for frame in clip.iter_frames()} == {"nv12"}  # The CPU outputs yuv420p.


@pytest.mark.parametrize("allow_fallback", [False, True])
def test_codec_without_hardware_support_is_rejected(clips, monkeypatch, allow_fallback):
    # DRM has no H.264 decoder, so PyAV would use the CPU's.
    drm_hwaccel = HWAccel("drm", allow_software_fallback=allow_fallback)
    with pytest.raises(InputError, match=r"both\.mp4: --decoder nvdec cannot decode this video"):
        Clip(clips / "both.mp4", hwaccel=drm_hwaccel)
    monkeypatch.setattr(decoders, "create_hwaccel", lambda _: drm_hwaccel)
    with pytest.raises(edgeface.EdgefaceError, match="--decoder nvdec"):
        decoders.check_decoder("nvdec")


def test_software_fallback_after_opening_gpu_is_rejected(clips):
    class SoftwareFallbackCodec:
        """A CPU codec context that reports hardware acceleration, as PyAV's does after a fallback."""

        is_hwaccel = True

        def __getattr__(self, name):
            return getattr(container.streams.video[0].codec_context, name)

    with av.open(clips / "both.mp4") as container:
        decoder = decoders.PacketDecoder(SoftwareFallbackCodec(), decoders.create_hwaccel("nvdec"))
        with pytest.raises(InputError, match="does not fall back"):
            [decoder.decode(packet) for packet in container.demux(video=0)]


def test_pyav_version_that_drops_frame_metadata_is_rejected(monkeypatch):
    monkeypatch.setattr(decoders, "_PYAV_MAJOR_VERSION", 17)
    with pytest.raises(edgeface.EdgefaceError, match="rotation"):
        decoders.check_decoder("nvdec")


@pytest.mark.parametrize("color_range", [ColorRange.MPEG, ColorRange.JPEG])
def test_nv12_and_yuv420p_convert_to_same_rgb(color_range):
    planar_pixels = np.random.default_rng(0).integers(0, 256, (96, 64), np.uint8)
    nv12_pixels = np.vstack([planar_pixels[:64], planar_pixels[64:].reshape(2, -1).T.reshape(32, 64)])
    converter, images = FrameConverter(av.CodecContext.create("h264", "r"), None, upside_down=False), []
    for pixels, pixel_format in ((planar_pixels, "yuv420p"), (nv12_pixels, "nv12")):
        av_frame = av.VideoFrame.from_ndarray(pixels, format=pixel_format)
        av_frame.color_range, av_frame.colorspace = color_range, Colorspace.ITU709
        images.append(converter.to_rgb(Frame(0, 0, av_frame)))
    np.testing.assert_array_equal(*images)
