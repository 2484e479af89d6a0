"""Packet decoding on the CPU or on NVIDIA's hardware decoder (NVDEC)."""

from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from av.codec.hwaccel import HWAccel, hwdevices_available

from edgeface.common.errors import EdgefaceError, InputError, describe_error
from edgeface.common.options import Decoder
from edgeface.inference.gpu import DeviceError, request_blocking_sync
from edgeface.media.decoding.bitstream import BitstreamParser

NVDEC_UNSUPPORTED_MESSAGE = "--decoder nvdec cannot decode this video, and does not fall back; use --decoder cpu"
_PYAV_MAJOR_VERSION = int(av.__version__.partition(".")[0])
# Before PyAV 19, which JetPack 6's Python cannot install, `av.open` needs this to accept tags that are not UTF-8.
LENIENT_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_MAJOR_VERSION < 19 else {}
# A container may set these attributes of a codec context.
_CODEC_PARAMETER_NAMES = ("extradata", "width", "height", "colorspace", "color_range", "color_primaries", "color_trc")
# These are ITU-T H.273 matrix codes. FFmpeg cannot convert a frame with any other code to RGB.
_SUPPORTED_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_MATRIX_UNSPECIFIED, _MATRIX_BT2020 = 2, 9
_BT2020_MATRIX_VARIANTS = (10, 14)  # These are constant luminance and ICtCp.
_TEST_FRAME_SIDE_PIXELS = 256  # NVDEC rejects very small frames.


class PacketDecoder:
    """One stream's decoder. It outputs every frame, and raises InputError if `hwaccel` falls back to the CPU."""

    def __init__(self, codec: av.VideoCodecContext, hwaccel: HWAccel | None) -> None:
        self.codec, self._hwaccel, self.bitstream_parser = codec, hwaccel, BitstreamParser(codec)
        self._options = dict(codec.options)  # Opening the codec consumes its options.
        self._previous_packet: av.Packet[Any] | None = None
        # PyAV raises no error if any stream in the file is accelerated, even if that is only a thumbnail.
        if hwaccel and not codec.is_hwaccel:
            raise InputError(NVDEC_UNSUPPORTED_MESSAGE)

    def clone(self) -> "PacketDecoder":
        """Return a new single-threaded decoder for the same stream."""
        codec = create_codec_context(self.codec.name, get_codec_parameters(self.codec), self._options, self._hwaccel)
        return PacketDecoder(codec, self._hwaccel)

    def decode(self, packet: "av.Packet[Any] | None", is_frame_needed: bool = True) -> tuple[list[av.VideoFrame], bool]:
        """Decode `packet`, or flush if it is None. Return the frames that are ready, and whether an error occurred.

        If `is_frame_needed` is false, the packet is skipped unless it is a reference frame. A reserved or unsupported
        colour matrix tag is replaced, so that every frame can be converted to RGB.
        """
        self.codec.skip_frame = "DEFAULT" if is_frame_needed else "NONREF"
        frames, has_error = list[av.VideoFrame](), False
        if (
            packet
            and self._previous_packet
            and self.bitstream_parser.discards_prior_pictures(packet, self._previous_packet)
        ):
            frames, has_error = self.decode(None)  # A player may drop the buffered frames, but a search must not.
            self.reset()
        self._previous_packet = packet
        try:
            frames += self.codec.decode(packet)
        except av.FFmpegError:
            has_error = True
        # PyAV has already copied the frames from the GPU, so only the codec context shows where they were decoded.
        if frames and self._hwaccel and self.codec.pix_fmt != "cuda":
            raise InputError(NVDEC_UNSUPPORTED_MESSAGE)
        for frame in frames:
            if frame.colorspace not in _SUPPORTED_MATRICES:
                is_bt2020 = frame.colorspace in _BT2020_MATRIX_VARIANTS
                frame.colorspace = _MATRIX_BT2020 if is_bt2020 else _MATRIX_UNSPECIFIED
        return frames, has_error

    def reset(self) -> None:
        """Discard the decoder's state. FFmpeg then outputs no frame until the image is fully refreshed."""
        self.codec.flush_buffers()
        self._previous_packet = None


def get_codec_parameters(codec: av.VideoCodecContext) -> dict[str, Any]:
    """Return the `parameters` that `create_codec_context` needs to decode the same stream as `codec`."""
    names = (*_CODEC_PARAMETER_NAMES, "pix_fmt") if codec.name == "rawvideo" else _CODEC_PARAMETER_NAMES
    return {name: getattr(codec, name) for name in names}


def create_codec_context(
    codec_name: str, parameters: dict[str, Any], options: dict[str, Any], hwaccel: HWAccel | None = None
) -> av.VideoCodecContext:
    """Return a single-threaded decoding context for `codec_name`."""
    try:
        codec = av.CodecContext.create(codec_name, "r", hwaccel=hwaccel)
    except RuntimeError as error:  # PyAV raises this if the hardware does not support the codec.
        raise InputError(NVDEC_UNSUPPORTED_MESSAGE) from error
    assert isinstance(codec, av.VideoCodecContext)
    for parameter, value in parameters.items():
        setattr(codec, parameter, value)
    codec.options, codec.thread_count = dict(options), 1
    return codec


def create_hwaccel(decoder: Decoder) -> HWAccel | None:
    """Return PyAV's hardware acceleration setting for `decoder`, or None for the CPU.

    Without FFmpeg's `primary_ctx` option, each of a source's three decoders would create a CUDA context of its own.
    """
    if decoder == "cpu":
        return None
    with suppress(DeviceError):  # If this fails, opening the decoder also fails, and that error is reported.
        request_blocking_sync()
    return HWAccel("cuda", allow_software_fallback=False, options={"primary_ctx": "1"})


def check_decoder(decoder: Decoder) -> None:
    """Raise EdgefaceError with the cause if `decoder` cannot decode a test frame, so that no source is tried."""
    if decoder == "cpu":
        return
    if _PYAV_MAJOR_VERSION < 18:  # These versions copy only the timestamp when they download a frame from the GPU.
        raise EdgefaceError(
            f"--decoder nvdec needs PyAV 18.1 or later, and so Python 3.11: PyAV {_PYAV_MAJOR_VERSION} would lose the "
            "video's rotation, interlacing and damage. On a Jetson, use a named pipe (docs/live.md)"
        )
    if "cuda" not in hwdevices_available():
        raise EdgefaceError("--decoder nvdec: this PyAV has no NVDEC; on a Jetson, use a named pipe (docs/live.md)")
    try:
        codec = av.CodecContext.create("h264", "r", hwaccel=create_hwaccel(decoder))
    except (av.FFmpegError, RuntimeError) as error:
        raise EdgefaceError(f"--decoder nvdec needs an NVIDIA GPU and its driver ({describe_error(error)})") from error
    # The GPU opens even if it has no video decoder, and the failure appears only at the first frame.
    try:
        test_decoder = PacketDecoder(codec, create_hwaccel(decoder))
        has_output = any(test_decoder.decode(packet)[0] for packet in [*_encode_test_frame(), None])
    except InputError:
        has_output = False
    if not has_output:
        raise EdgefaceError(
            "--decoder nvdec: the GPU did not decode a test frame; it needs a video decoder and the driver's "
            "libnvcuvid, which a container gets with the `video` capability"
        )


def _encode_test_frame() -> list["av.Packet[Any]"]:
    """Return the packets of a one-frame H.264 stream."""
    encoder = av.CodecContext.create("h264", "w")
    encoder.width = encoder.height = _TEST_FRAME_SIDE_PIXELS
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 25)
    return encoder.encode(av.VideoFrame(_TEST_FRAME_SIDE_PIXELS, _TEST_FRAME_SIDE_PIXELS, "yuv420p")) + encoder.encode(
        None
    )
