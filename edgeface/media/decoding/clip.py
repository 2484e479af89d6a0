"""Reading a recorded clip: its frames, their times, and the ranges that could not be read."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel

from edgeface.common.errors import InputError
from edgeface.media.decoding.clip_decoder import ClipDecoder, DeferredFrame, StoredFrame
from edgeface.media.decoding.container import DECODER_OPTIONS, Container, CorruptionLevel
from edgeface.media.decoding.decoders import PacketDecoder
from edgeface.media.decoding.frames import Frame, FrameConverter, get_frame_size_error
from edgeface.media.decoding.gop import FrameRequest
from edgeface.media.decoding.sampling import FrameSampler, PendingFrame
from edgeface.media.decoding.time_lapse import is_time_lapse
from edgeface.media.decoding.timeline import DamageReport, DamageTracker, TimestampNormalizer

_MAX_STREAM_GAP_SECONDS = 600  # A longer gap in an MPEG or Dahua stream means that two recordings were concatenated.
_SEEKABLE_FORMATS = ("mov", "matroska")  # In these formats, a timestamp identifies one position.
_CORRUPTION_WINDOW_FRAMES = 8  # A gap counts as a loss if it is within this many frames after evidence of corruption.
_MIN_GAP_PERIODS = 0.75  # A frame must be this many frame periods late to count as following a gap.
# The default period is used if the declared frame rate is missing or above the maximum.
_DEFAULT_PERIOD_SECONDS, _MAX_FRAME_RATE = 0.04, 1000
# Frames are stored out of order, so damage within this many frames of a truncated clip's end is due to the truncation.
_TRUNCATION_MARGIN_FRAMES = 5.5


class Clip:
    """An open video file.

    Once its frames are exhausted, `damage_message` describes what could not be read, and `notice` describes what else
    affected the search.
    """

    def __init__(
        self,
        path: Path,
        threads: int = 1,
        upside_down: bool = False,
        hwaccel: HWAccel | None = None,
        stream_index: int | None = None,
    ) -> None:
        """Open the clip at `path`. `threads` applies only to frames that are decoded sequentially.

        `stream_index` is the index of a stream from `list_video_streams`. None selects the largest video stream.
        """
        self.path = path
        self.frame_count, self.elapsed_seconds = 0, 0.0  # These cover every frame read so far, yielded or not.
        self._container, self._uses_hwaccel = Container(path, hwaccel, stream_index), hwaccel is not None
        self.stream_index = self._container.stream.index
        self.duration = self._container.duration  # The duration is in seconds, as the header declares it.
        stream, codec = self._container.stream, self._container.stream.codec_context
        codec.thread_type, codec.thread_count = "FRAME", threads
        codec.options = dict(DECODER_OPTIONS)
        if codec.name in ("hevc", "mjpeg"):  # By default, these decoders conceal errors without reporting them.
            codec.options["err_detect"] = "explode"
        frame_rate = stream.guessed_rate or 0
        max_gap_seconds = _MAX_STREAM_GAP_SECONDS if self._container.format in ("mpegts", "mpeg", "dhav") else math.inf
        self._normalizer = TimestampNormalizer(
            float(1 / frame_rate) if 0 < frame_rate <= _MAX_FRAME_RATE else _DEFAULT_PERIOD_SECONDS, max_gap_seconds
        )
        self._damage_tracker, self._is_truncated = DamageTracker(), False
        self._is_time_lapse = False
        self._no_frames_reason: str | None = None
        # The size error is the message, frame index and time for the first frame of an unsupported size.
        self._size_error: tuple[str, int, float] | None = None
        try:
            decoder = PacketDecoder(codec, hwaccel)
        except InputError as error:
            self.close()
            raise InputError(f"{path}: {error}") from error
        self._converter = converter = FrameConverter(codec, stream.sample_aspect_ratio, upside_down)
        self._decoder = ClipDecoder(self._container, decoder, converter, self._normalizer)
        self.to_rgb = converter.to_rgb

    @property
    def frame_period(self) -> float:
        """The seconds between frames: the declared value at first, and then the measured one."""
        return self._normalizer.frame_period

    def seek(self, time: float) -> None:
        """Seek to a key frame before `time`, if the file has an index. Frame times stay correct, but indices do not."""
        if self._container.format in _SEEKABLE_FORMATS and time > 0:
            with closing(Clip(self.path, stream_index=self.stream_index)) as probe_clip:
                next(probe_clip._sample_frames(1), None)
            if (origin := probe_clip._normalizer.origin) is not None:
                self._normalizer.origin = origin
                self._container.seek(origin + time)

    def iter_frames(self, step_seconds: float = 0) -> Iterator[Frame]:
        """Yield every frame or, with less decoding, one frame about every `step_seconds`."""
        return filter(None, (frame.decode() for frame in self._sample_frames(step_seconds)))

    def iter_pending_frames(self, step_seconds: float, wait_for_keyframe: bool = False) -> Iterator[PendingFrame]:
        """Yield the frames to search. If `step_seconds` > 0, most are decoded only on demand.

        In a time-lapse, `step_seconds` could skip a whole appearance, so every frame is a scan point.
        """
        self._is_time_lapse = step_seconds > self.frame_period and is_time_lapse(self.path, self._container)
        return self._sample_frames(step_seconds, wait_for_keyframe)

    def _sample_frames(self, step_seconds: float, wait_for_keyframe: bool = False) -> Iterator[PendingFrame]:
        """Yield the frames that a `FrameSampler` selects."""
        sampler = FrameSampler(step_seconds, wait_for_keyframe, scan_every_frame=self._is_time_lapse)
        selected_frames = deque[PendingFrame]()
        for index, time, stored_frame in self._iter_timed_frames(defer=step_seconds > 0):
            if isinstance(content := stored_frame.content, DeferredFrame):
                if selection := sampler.select_frame(
                    time, self.frame_period, stored_frame.is_keyframe, content.seconds_to_keyframe
                ):
                    request = content.gop.request_frame(content.pts)
                    decode = partial(self._decode_deferred_frame, request, content, index, time)
                    selected_frames.append(
                        PendingFrame(
                            index, time, selection.scan_point_index, decode, request.fetch, stored_frame.is_keyframe
                        )
                    )
                if not content.is_last_in_gop:  # All of a GOP's frames must be requested before its decoding starts.
                    continue
            elif content and (selection := sampler.select_frame(time, self.frame_period)):
                selected_frames.append(PendingFrame(index, time, selection.scan_point_index, content))
            while selected_frames and not self._size_error:
                yield selected_frames.popleft()
        if self._size_error:
            self.frame_count, self.elapsed_seconds = self._size_error[1:]
        elif not self.frame_count:
            self._no_frames_reason = self._describe_missing_frames()
        elif self._container.is_truncated(self.elapsed_seconds):
            self._is_truncated = True
        elif self._decoder.is_end_corrupt:
            self._damage_tracker.open_span(self.elapsed_seconds)

    @property
    def damage_message(self) -> str | None:
        """A description of what could not be read so far, or None."""
        return self.get_damage_report().describe()

    def get_damage_report(self) -> DamageReport:
        """Return what could not be read so far. Damage within a frame is detected only if that frame was decoded."""
        end_time = self.elapsed_seconds
        lead_in = self._decoder.lead_in
        spans = self._damage_tracker.get_spans(self.elapsed_seconds)
        end_message = None
        if not self.frame_count:
            return DamageReport(self._size_error[0] if self._size_error else self._no_frames_reason)
        if self._size_error:
            end_message = f"not read after {self._size_error[2]:.1f} s, where its {self._size_error[0]}"
        elif self._is_truncated:
            spans = [span for span in spans if span[0] <= end_time - _TRUNCATION_MARGIN_FRAMES * self.frame_period]
            is_shorter_than_declared = self.duration is not None and self.duration > end_time + 0.1
            end_message = f"cut off at {end_time:.1f} s" + (
                f", though its header says {self.duration:.1f} s" if is_shorter_than_declared else ""
            )
        timing_message = (
            "with no index to go by, times after the damage are too early"
            if self._container.has_uncounted_loss
            else None
        )
        start_message = None
        if (lead_in_seconds := lead_in.compute_duration(self.frame_period)) and not lead_in.starts_at_keyframe:
            start_message = (
                f"starts between key frames, so {lead_in_seconds:.1f} s before its first picture could not be searched"
            )
        return DamageReport(start_message, tuple(spans), "; ".join(filter(None, [end_message, timing_message])))

    @property
    def notice(self) -> str | None:
        """A description of what affected the search of an undamaged clip, or None."""
        time_lapse_notice = "it looks like a time-lapse, so every frame was scanned" if self._is_time_lapse else None
        return "; ".join(filter(None, [self._describe_lead_in(), self._converter.notice, time_lapse_notice])) or None

    def close(self) -> None:
        self._container.close()

    def _describe_lead_in(self) -> str | None:
        """Return a description of the initial frames that depend on the previous segment, or None."""
        if (
            lead_in_seconds := self._decoder.lead_in.compute_duration(self.frame_period)
        ) and self._decoder.lead_in.starts_at_keyframe:
            return f"the first {lead_in_seconds:.1f} s rest on the segment before, and could not be searched"
        return None

    def _iter_timed_frames(self, defer: bool) -> Iterator[tuple[int, float, StoredFrame]]:
        """Yield (index, time, frame) for every frame, and record the damaged spans."""
        last_corrupt_index = -math.inf
        with self._prefix_errors_with_path():
            for stored_frame in self._drop_outlier_timestamps(defer):
                index, expected_time = self.frame_count, self.elapsed_seconds
                if stored_frame.content and not isinstance(stored_frame.content, DeferredFrame):
                    self._check_frame_size(Frame(index, expected_time, stored_frame.content))
                if self._size_error:
                    return
                time = self._normalizer.normalize(stored_frame.timestamp)
                if stored_frame.corruption:
                    last_corrupt_index = index
                # The camera itself may have paused, so a gap is a loss only if there is evidence of corruption near it.
                follows_loss = (
                    time > expected_time + _MIN_GAP_PERIODS * self.frame_period
                    and index - last_corrupt_index <= _CORRUPTION_WINDOW_FRAMES
                )
                if stored_frame.corruption >= CorruptionLevel.LOSS or follows_loss:
                    self._damage_tracker.open_span(min(expected_time, time))
                if stored_frame.is_keyframe and stored_frame.corruption < CorruptionLevel.CORRUPT:
                    self._damage_tracker.close_span(time)
                self.frame_count, self.elapsed_seconds = index + 1, time + self.frame_period
                yield index, time, stored_frame

    def _decode_deferred_frame(
        self, request: FrameRequest, deferred_frame: DeferredFrame, index: int, time: float
    ) -> av.VideoFrame | None:
        """Decode a deferred frame. Damage is recorded here, so that the report does not depend on prefetching."""
        with self._prefix_errors_with_path():
            request.fetch()
        if request.first_corrupt_pts is not None:
            seconds_since_corruption = (
                self._decoder.convert_to_seconds(deferred_frame.pts - request.first_corrupt_pts) or 0
            )
            self._damage_tracker.add_span(
                max(time - seconds_since_corruption, 0), time + deferred_frame.seconds_to_gop_end
            )
        if request.frame:
            self._check_frame_size(Frame(index, time, request.frame))
        return None if self._size_error and index >= self._size_error[1] else request.frame

    def _check_frame_size(self, frame: Frame) -> None:
        """Record `frame` if it is the first of an unsupported size. Reading stops there."""
        if not self._size_error and (message := get_frame_size_error(*frame.size)):
            self._size_error = message, frame.index, frame.time

    @contextmanager
    def _prefix_errors_with_path(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error

    def _describe_missing_frames(self) -> str:
        """Return the likely reason why no frame could be decoded."""
        # An intra-refresh segment may lack the codec's header, or end before its first refresh completes.
        if self._decoder.lead_in.starts_at_recovery_point:
            return "no frame could be decoded: this intra-refresh segment rests on those before it; join them in order"
        if self._uses_hwaccel:
            return (
                "--decoder nvdec decoded no frame: the GPU cannot decode this size or profile, or the video is damaged"
            )
        # The decoder reports a width of 0 for frames that are far larger than the limit.
        width = self._container.stream.codec_context.width
        causes = "" if width else ": the video is damaged, or its frames are larger than the limit (8K)"
        return f"no frame could be decoded{causes}"

    def _drop_outlier_timestamps(self, defer: bool) -> Iterator[StoredFrame]:
        """Yield every frame, clearing any timestamp that jumps unless the next frame's timestamp confirms the jump."""
        jump_frame: StoredFrame | None = None
        for stored_frame in self._decoder.iter_frames(defer):
            if jump_frame:
                if stored_frame.timestamp is not None and not self._normalizer.is_jump(stored_frame.timestamp):
                    jump_frame.timestamp = None
                yield jump_frame
            jump_frame = stored_frame if self._normalizer.is_jump(stored_frame.timestamp) else None
            if not jump_frame:
                yield stored_frame
        if jump_frame:
            yield jump_frame
