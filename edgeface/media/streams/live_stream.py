"""Receiving and decoding the video of one connection to a live source."""

import errno
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import av
from av.codec.hwaccel import HWAccel

from edgeface.common.errors import InputError, SourceOfflineError, describe_error
from edgeface.media.decoding.decoders import NVDEC_UNSUPPORTED_MESSAGE, PacketDecoder
from edgeface.media.decoding.frames import MAX_FRAME_PIXELS, Frame, FrameConverter
from edgeface.media.decoding.gop import DEFERRABLE_CODECS, DecoderPool, FrameRequest, GroupOfPictures
from edgeface.media.decoding.parameter_sets import ParameterSetTracker
from edgeface.media.decoding.sampling import FrameSampler, FrameTimingEstimator, PendingFrame
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.camera_clock import CameraClock
from edgeface.media.streams.camera_connection import open_camera
from edgeface.media.streams.packet_buffer import PacketBuffer

DAMAGED_FRAMES_WARNING, TIMESTAMP_JUMP_WARNING = "damaged frames", "timestamps jumped"
# FFmpeg synthesises timestamps at 25 fps for these formats.
_FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
_DECODE_TIMEOUT_SECONDS = 15.0  # The time allowed without a valid frame is longer than cameras' key frame intervals.
_UNMARKED_REFRESH_SECONDS = 5.0  # An intra refresh with no marked start is assumed to complete within this time.
_MAX_BACKLOG_SECONDS = 2.5  # The receiver thread drops packet data once the consumer is this far behind.
_OFFLINE_ERRNOS = (
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTUNREACH,
    errno.ETIMEDOUT,
    errno.ENOENT,
    errno.ENODEV,
)
_TIME_BASE = Fraction(1, 1_000_000)


@dataclass(frozen=True)
class _ReceivedPacket:
    """A packet, with its arrival time and its frame's capture time on the monotonic clock."""

    arrival_time: float
    capture_time: float
    packet: "av.Packet[av.VideoStream] | None"  # The packet is None if the receiver thread dropped it.
    warnings: list[str]  # These describe recoverable errors just before the packet.


class LiveStream:
    """An open live source. A thread receives packets as they arrive, so that each one's queueing delay is known.

    Times are on the monotonic clock. Error messages never include the address.
    """

    def __init__(self, camera: Camera, hwaccel: HWAccel | None = None) -> None:
        self.arrival_time = time.monotonic()  # This is the arrival time of the packet that is being decoded.
        self.received_frame_count = 0
        self._timeout, self._exit_stack, self._is_open = camera.timeout, ExitStack(), True
        self._is_v4l2 = camera.kind == "v4l2"
        self._queue: SimpleQueue[_ReceivedPacket | InputError] = SimpleQueue()
        try:
            self._container = open_camera(camera, hwaccel, self._exit_stack)
            video_streams = [stream for stream in self._container.streams.video if stream.codec_context]
            if not video_streams:
                raise InputError("the source sends no video that can be decoded")
            self._video_stream = max(
                video_streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height
            )
            self._video_stream.codec_context.thread_count = 1
            self._video_stream.codec_context.options["max_pixels"] = str(MAX_FRAME_PIXELS)
            self._decoder = PacketDecoder(self._video_stream.codec_context, hwaccel)
        except (av.FFmpegError, OSError, UnicodeError, RuntimeError, InputError) as error:
            self._exit_stack.close()
            # PyAV raises RuntimeError if the hardware does not support the codec.
            is_codec_unsupported = hwaccel and isinstance(error, RuntimeError)
            raise self._to_input_error(
                InputError(NVDEC_UNSUPPORTED_MESSAGE)
                if is_codec_unsupported
                else _clarify_connection_error(error, camera),
                last_activity_time=self.arrival_time,
            ) from None
        converter = FrameConverter(self._decoder.codec, self._video_stream.sample_aspect_ratio, camera.upside_down)
        self._parameter_set_tracker = ParameterSetTracker(self._decoder.codec)
        self.buffer = PacketBuffer(self._video_stream, camera.upside_down)
        self.to_rgb, self._pool = (
            converter.to_rgb,
            DecoderPool(lambda: converter.register_decoder(self._decoder.clone())),
        )
        self._last_valid_frame_time = self.arrival_time = time.monotonic()
        self._has_seen_keyframe = False  # Decoding errors before the first key frame do not count as damage.
        self._has_unreported_damage = False
        self._has_zero_delay = False  # This is true if each packet outputs its own frame at once, as without B-frames.
        # This is the capture time of the last packet that the sequential decoder missed. A key frame resets it.
        self._last_skipped_time: float | None = None
        self._receiver_thread = Thread(target=self._receive_packets, daemon=True)
        self._receiver_thread.start()

    def iter_frames(
        self,
        should_decode: Callable[[float, float, bool], bool],
        step_seconds: float = 0,
        should_defer: Callable[[], bool] = bool,
    ) -> Iterator[PendingFrame | str | None]:
        """For each packet, yield any warnings or None, and then its frame if one is due. End by raising InputError.

        `should_decode` receives a packet's capture time, queueing delay and key frame flag, and returns whether to use
        it. After packets are dropped, frames are also dropped until the image is fully refreshed.
        `should_defer` is called at each key frame, and returns whether to decode that GOP only on demand.
        """
        sampler, timing = FrameSampler(step_seconds, wait_for_keyframe=True), FrameTimingEstimator()
        gop: GroupOfPictures | None = None
        while isinstance(item := self._queue.get(), _ReceivedPacket):
            self.received_frame_count = self.received_frame_count + 1
            self.arrival_time = item.arrival_time
            packet = item.packet
            yield from item.warnings
            # The flag is cleared before the yield, during which the caller may decode a damaged deferred frame.
            has_damage, self._has_unreported_damage = self._has_unreported_damage, False
            yield DAMAGED_FRAMES_WARNING if has_damage else None
            index = self.received_frame_count - 1
            is_keyframe = bool(packet and packet.is_keyframe)
            timing.add_frame(item.capture_time, is_keyframe)
            if (
                not should_decode(
                    item.capture_time, time.monotonic() - item.arrival_time if packet else math.inf, is_keyframe
                )
                or packet is None
            ):
                self._last_valid_frame_time, self._last_skipped_time, gop = item.arrival_time, item.capture_time, None
                continue
            if is_keyframe or (gop and gop.is_full):
                gop = GroupOfPictures(self._pool, []) if should_defer() and self._can_defer(packet) else None
            if gop:
                gop.append(packet)
                self._last_skipped_time = item.capture_time
                self._has_unreported_damage |= packet.is_corrupt
                if selection := sampler.select_frame(
                    item.capture_time, timing.frame_period, is_keyframe, timing.seconds_to_keyframe
                ):
                    request = gop.request_frame(packet.pts or 0)
                    decode = partial(self._decode_deferred_frame, request)
                    yield PendingFrame(
                        index, item.capture_time, selection.scan_point_index, decode, request.fetch, is_keyframe
                    )
            else:
                for frame in self._decode_packet(packet, item.capture_time):
                    if selection := sampler.select_frame(frame.time, timing.frame_period):
                        yield PendingFrame(index, frame.time, selection.scan_point_index, frame.av_frame)
            if item.arrival_time - self._last_valid_frame_time > _DECODE_TIMEOUT_SECONDS:
                raise InputError(
                    f"no frame could be decoded for {_DECODE_TIMEOUT_SECONDS:.0f} s: damaged, or larger than 8K"
                )
        raise item

    def close(self) -> None:
        self._is_open = False
        self._receiver_thread.join()
        self._exit_stack.close()

    def _can_defer(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Return whether a GOP that starts at `packet` can be decoded on demand."""
        return (
            self._has_zero_delay
            and self._decoder.codec.name in DEFERRABLE_CODECS
            and self._decoder.bitstream_parser.is_random_access_point(packet)
        )

    def _decode_packet(self, packet: "av.Packet[av.VideoStream]", capture_time: float) -> list[Frame]:
        """Decode `packet`, and return the valid frames that the decoder outputs."""
        # The decoder is reset, because a packet with the key frame flag may only start an intra refresh.
        if self._last_skipped_time is not None and packet.is_keyframe:
            self._decoder.reset()
            self._last_skipped_time = None
        self._has_seen_keyframe |= packet.is_keyframe
        frames, has_error = self._decoder.decode(packet)
        if self._last_skipped_time is not None and capture_time - self._last_skipped_time < _UNMARKED_REFRESH_SECONDS:
            self._last_valid_frame_time = self.arrival_time
            return []
        self._has_zero_delay = [(frame.pts, frame.interlaced_frame) for frame in frames] == [(packet.pts, False)]
        valid_frames = [frame for frame in frames if not frame.is_corrupt and not packet.is_corrupt]
        self._has_unreported_damage |= self._has_seen_keyframe and (has_error or len(valid_frames) < len(frames))
        self._last_valid_frame_time = self.arrival_time if valid_frames else self._last_valid_frame_time
        return [
            Frame(
                self.received_frame_count - 1,
                capture_time if frame.pts is None else float(frame.pts * _TIME_BASE),
                frame,
            )
            for frame in valid_frames
        ]

    def _decode_deferred_frame(self, request: FrameRequest) -> av.VideoFrame | None:
        """Return the frame for `request`, or None if it is lost or corrupt."""
        request.fetch()
        self._has_unreported_damage |= request.first_corrupt_pts is not None
        if not request.frame or request.frame.is_corrupt:
            return None
        self._last_valid_frame_time = self.arrival_time
        return request.frame

    def _receive_packets(self) -> None:
        """Run the receiver thread: queue each packet, and finally the error that ended the stream."""
        camera_clock = CameraClock()
        has_timestamps = self._container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS
        arrival_time = self.arrival_time
        final_error: Exception = EOFError()
        warnings: list[str] = []
        try:
            for packet in self._container.demux(self._video_stream):
                packet = _copy_packet(packet) if self._is_v4l2 else packet
                # The only sign of a timeout may be that the parser flushes its last packet.
                if (
                    not self._is_open
                    or not (packet.size or self._is_v4l2)
                    or time.monotonic() - arrival_time >= self._timeout
                ):
                    break
                if not packet.size:  # A V4L2 device reports a corrupt frame as an empty packet.
                    warnings = [DAMAGED_FRAMES_WARNING]
                    continue
                arrival_time, previous_jump_count = time.monotonic(), camera_clock.jump_count
                timestamp = float(packet.pts * packet.time_base) if has_timestamps and packet.pts is not None else None
                capture_time = camera_clock.estimate_capture_time(timestamp, arrival_time)
                packet.pts, packet.dts = round(capture_time / _TIME_BASE), None  # The decoder copies PTS to the frame.
                self._parameter_set_tracker.update_packet(packet)
                self.buffer.add_packet(packet, capture_time)
                should_keep = self._queue.empty() or arrival_time - self.arrival_time < _MAX_BACKLOG_SECONDS
                self._queue.put(
                    _ReceivedPacket(
                        arrival_time,
                        capture_time,
                        packet if should_keep else None,
                        warnings + [TIMESTAMP_JUMP_WARNING] * (camera_clock.jump_count > previous_jump_count),
                    )
                )
                warnings = []
        except Exception as error:
            final_error = error
        self._queue.put(self._to_input_error(final_error, last_activity_time=arrival_time))

    def _to_input_error(self, error: Exception, last_activity_time: float) -> InputError:
        """Convert `error` to an InputError, which is a SourceOfflineError if the camera is simply not sending."""
        if isinstance(error, InputError):
            return error
        if time.monotonic() - last_activity_time >= self._timeout - 0.1:
            return SourceOfflineError(f"no video for {self._timeout:g} s")
        if isinstance(error, EOFError):
            return SourceOfflineError("the stream ended")
        is_offline = isinstance(error, av.HTTPNotFoundError) or getattr(error, "errno", None) in _OFFLINE_ERRNOS
        return (SourceOfflineError if is_offline else InputError)(describe_error(error))


def _copy_packet(packet: "av.Packet[av.VideoStream]") -> "av.Packet[av.VideoStream]":
    """Return a copy of a V4L2 `packet`. The driver has only a few buffers, and frees them when it is closed."""
    packet_copy: av.Packet[Any] = av.Packet(packet.size)
    if packet.size:
        packet_copy.update(bytes(packet))
        packet_copy.pts, packet_copy.time_base = packet.pts, packet.time_base
        packet_copy.is_keyframe, packet_copy.is_corrupt = packet.is_keyframe, packet.is_corrupt
    return packet_copy


def _clarify_connection_error(error: Exception, camera: Camera) -> Exception:
    """Return an error that names the likely cause if FFmpeg's `error` does not, and otherwise `error` itself."""
    error_code = getattr(error, "errno", None)
    if error_code == errno.EIO and camera.kind in ("rtsps", "https"):
        hint = "; its certificate must name this host, and needs `ca_file` if self-signed" if camera.verify else ""
        return InputError(f"no secure connection could be made{hint}")
    if camera.kind in ("http", "https") and (
        error_code in (errno.EINVAL, errno.EIO) or isinstance(error, av.InvalidDataError)
    ):
        return InputError("what the address serves is not MJPEG or MPEG-TS")
    return error
