"""Helpers that encode test clips in any codec and container, and that record which packets are decoded."""

from contextlib import contextmanager
from fractions import Fraction
from unittest.mock import patch

import av
import numpy as np

from edgeface.media.decoding.decoders import PacketDecoder


@contextmanager
def capture_decoded_packets():
    """Yield a list that collects every packet passed to a `PacketDecoder` within the context."""
    packets, original_decode = [], PacketDecoder.decode

    def record_and_decode(decoder, packet, **options):
        packets.extend(filter(None, [packet]))
        return original_decode(decoder, packet, **options)

    with patch.object(PacketDecoder, "decode", record_and_decode):
        yield packets


def encode_clip(path, images, times=None, codec="libx264", pixels="yuv420p", prepare=None, **options):
    """Encode RGB `images` to `path`, and return `path`.

    `times` are presentation timestamps in units of 1/25 s, `pixels` is the pixel format, and `prepare` is called with
    the video stream before encoding. `options` go to the muxer, except for `tuning` (encoder options), `rate` (the
    declared frame rate), `sound` (the duration of a silent audio track, in frames) and `tags` (container metadata).
    """
    encoder_options = options.pop("tuning", {})
    frame_rate = options.pop("rate", 25)
    audio_frame_count = options.pop("sound", 0)
    tags = options.pop("tags", {})
    presets = {
        "libx264": {"bf": "0", "preset": "veryfast"},
        "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:keyint=25:open-gop=0:scenecut=0"},
    }
    with av.open(f"file:{path}", "w", options=options) as container:
        container.metadata.update(tags)
        audio_stream = container.add_stream("mp2", 48000, layout="mono") if audio_frame_count else None
        stream = container.add_stream(
            codec, frame_rate, {"g": "25", "threads": "1", **presets.get(codec, {}), **encoder_options}
        )
        stream.codec_context.time_base = Fraction(1, 25)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = pixels
        if prepare:
            prepare(stream)
        for frame_index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, frame.time_base = times[frame_index] if times else frame_index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            samples = av.AudioFrame.from_ndarray(
                np.zeros((1, 1920 * audio_frame_count), np.int16), format="s16", layout="mono"
            )
            samples.sample_rate, samples.pts = 48000, 0
            container.mux(audio_stream.encode(samples) + audio_stream.encode())
    return path
