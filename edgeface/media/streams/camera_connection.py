"""Opening each type of live source as an FFmpeg input container."""

import os
import select
import ssl
import warnings
from contextlib import ExitStack, closing

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer

from edgeface.media.decoding.decoders import LENIENT_METADATA_OPTIONS
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.srt import SrtInput

# Each source type has (format, protocol) whitelists. Without them, a playlist could open other files and hosts.
_WHITELISTS = {
    "rtsp": ("rtsp,mpegts", "tcp,udp,rtp"),
    "rtsps": ("rtsp,mpegts", "tls,tcp"),
    "http": ("mpjpeg,mjpeg,jpeg_pipe,mpegts", "http,https,tls,tcp"),
    "https": ("mpjpeg,mjpeg,jpeg_pipe,mpegts", "https,tls,tcp"),
    "udp": ("mpegts", "udp"),
    "srt": ("mpegts", "none"),
    "pipe": ("yuv4mpegpipe,nut,matroska,mpegts,h264,hevc", "none"),
    "v4l2": ("v4l2", "none"),
}
_FORCED_FORMATS = {"udp": "mpegts", "srt": "mpegts", "v4l2": "v4l2"}
# By default FFmpeg probes a stream for five seconds, and buffers packets to generate missing timestamps.
_LOW_LATENCY_OPTIONS = {"analyzeduration": "100000", "fpsprobesize": "0", "fflags": "-genpts"}

# Every source type gets the same options, so some are always unused.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


class _PipeInput:
    """A named pipe reader that returns end of file when the writer closes it or sends nothing for `timeout` seconds."""

    def __init__(self, path: str, timeout: float) -> None:
        self._descriptor, self._timeout = os.open(path, os.O_RDONLY | os.O_NONBLOCK), timeout

    def read(self, size: int) -> bytes:
        return os.read(self._descriptor, size) if select.select([self._descriptor], [], [], self._timeout)[0] else b""

    def close(self) -> None:
        os.close(self._descriptor)


def open_camera(camera: Camera, hwaccel: HWAccel | None, exit_stack: ExitStack) -> InputContainer:
    """Open `camera`, and return its container, which `exit_stack` will close."""
    source_type = camera.kind
    source: str | SrtInput | _PipeInput = camera.source
    if source_type == "srt":
        source = exit_stack.enter_context(closing(SrtInput(camera.source, camera.timeout)))
    elif source_type == "pipe":
        source = exit_stack.enter_context(closing(_PipeInput(camera.source, camera.timeout)))
    container: InputContainer = av.open(
        source,
        "r",
        _FORCED_FORMATS.get(source_type),
        container_options={
            key: str(value) for key, value in _build_container_options(camera).items() if value is not None
        },
        timeout=camera.timeout,
        hwaccel=hwaccel,
        **LENIENT_METADATA_OPTIONS,
    )
    exit_stack.callback(container.close)
    return container


def _build_container_options(camera: Camera) -> dict[str, object]:
    formats, protocols = _WHITELISTS[camera.kind]
    return {
        **_LOW_LATENCY_OPTIONS,
        "format_whitelist": formats,
        "protocol_whitelist": protocols,
        "rtsp_transport": camera.transport,
        "allowed_media_types": "video",
        "buffer_size": 4 << 20,  # One key frame overflows the default UDP receive buffer.
        "overrun_nonfatal": 1,
        "tls_verify": int(camera.verify),
        "ca_file": camera.ca_file or ssl.get_default_verify_paths().cafile,
        "video_size": camera.size,
        "framerate": camera.rate,
        "input_format": camera.format,
    }
