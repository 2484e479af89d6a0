"""Excerpt rendering. It fails safe: a face is unblurred only in frames where it is verified as the candidate's."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import InputError
from edgeface.common.options import EXCERPT_MARGIN_SECONDS
from edgeface.common.parallel import map_in_order
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import Pack
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.sampling import prefetch_frames
from edgeface.media.encoding import write_mp4
from edgeface.media.images import decode_photo, encode_jpeg
from edgeface.media.streams.packet_buffer import EncodedVideo
from edgeface.recognition.events import Event
from edgeface.recognition.face_verifier import FaceVerifier
from edgeface.redaction.blurring import BLUR_PADDING_FRAMES, detect_large_faces, make_thumbnail, render_blurred_frame
from edgeface.redaction.candidate_tracking import CandidateObservation, track_candidate
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.drawing import blur_region, box_to_slices, draw_outline, expand_box
from edgeface.vision.embedder import Embedder
from edgeface.vision.quality import Quality
from edgeface.vision.transforms import resize_image

_FRAME_INTERVAL_SECONDS = 0.1
_TIME_TOLERANCE_SECONDS = 0.002  # Rounding can make an event's time differ from its frame's by this much.
_MAX_ANALYSIS_SIDE, _MAX_OUTPUT_SIDE = 1920, 1280  # These limit the longer side of a frame, in pixels.
_UNBLURRED_MARGIN = 0.08  # This margin around the candidate's face, in face sizes, is left unblurred.
# Between two verified frames that are at most this far apart, the face is outlined but stays blurred.
_MAX_OUTLINE_GAP_FRAMES = 6
_JPEG_QUALITY = 85
_MP4_COMMENT = "An excerpt by edgeface. The box is a candidate for review, not an identification."


class Excerpt(NamedTuple):
    """An excerpt as an MP4 `video`, and the `frame` of its best shot as a JPEG."""

    video: bytes
    frame: bytes


@dataclass(frozen=True)
class ExcerptSubject:
    """A candidate's event, with the JPEG face crops against which faces are verified."""

    event: Event
    crops: Sequence[bytes]


class _Timestamped(Protocol):
    """Any frame that has a time in seconds."""

    @property
    def time(self) -> float: ...


_T = TypeVar("_T", bound=_Timestamped)


class _PreparedFrame(NamedTuple):
    """A frame at analysis resolution, with the inputs for blurring it."""

    time: float
    image: Image
    scale: float  # This is the size of `image` relative to the source frame.
    thumbnail: Image
    large_face_boxes: list[Array]  # The boxes are in the coordinates of `thumbnail`.


class ExcerptRenderer:
    """Renders excerpts with a pack's models, on the CPU."""

    def __init__(self, pack: Pack) -> None:
        pack = replace(pack, device="cpu")
        self._cropper, self._crop_size = FaceCropper(pack), pack.manifest.embedder.size
        self._verifier = FaceVerifier(self._cropper, Embedder(pack), load_calibration(pack))

    def render_from_file(self, path: Path, upside_down: bool, subject: ExcerptSubject) -> Excerpt:
        """Render the excerpt of `subject` from the clip at `path`."""
        with closing(Clip(path, upside_down=upside_down, stream_index=subject.event.video_stream)) as clip:
            clip.seek(subject.event.time - EXCERPT_MARGIN_SECONDS)
            selected_frames = _sample_frames_around(
                clip.iter_pending_frames(_TIME_TOLERANCE_SECONDS), subject.event.time
            )
            frames = filter(
                None, (pending_frame.decode() for pending_frame in prefetch_frames(selected_frames, lambda _: True))
            )
            return self._render_excerpt(((frame.time, clip.to_rgb(frame)) for frame in frames), subject)

    def render_from_buffer(self, footage: EncodedVideo, subject: ExcerptSubject) -> Excerpt:
        """Render the excerpt of `subject` from a live camera's buffered packets."""
        frames, converter = footage.decode()
        return self._render_excerpt(
            ((frame.time, converter.to_rgb(frame)) for frame in _sample_frames_around(frames, subject.event.time)),
            subject,
        )

    def _render_excerpt(self, timed_images: Iterable[tuple[float, Image]], subject: ExcerptSubject) -> Excerpt:
        event = subject.event
        frames = [self._prepare_frame(index, *timed_image) for index, timed_image in enumerate(timed_images)]
        time_error, best_shot_index = min(
            ((abs(frame.time - event.time), index) for index, frame in enumerate(frames)), default=(math.inf, 0)
        )
        if time_error > _FRAME_INTERVAL_SECONDS:
            raise InputError("the frames of this sighting could not be decoded")
        box = np.array(event.box, float) * frames[best_shot_index].scale
        observations = self._locate_candidate([frame.image for frame in frames], best_shot_index, box, subject)
        verified_indices = [
            index for index, observation in enumerate(observations) if observation and observation.is_verified
        ]

        def render_frame(index: int) -> tuple[float, Image]:
            observation, frame = observations[index], frames[index]
            face_boxes = [
                face_box
                for nearby_frame in frames[max(index - BLUR_PADDING_FRAMES, 0) : index + BLUR_PADDING_FRAMES + 1]
                for face_box in nearby_frame.large_face_boxes
            ]
            is_between_verified = any(
                start <= index <= end <= start + _MAX_OUTLINE_GAP_FRAMES
                for start in verified_indices
                for end in verified_indices
            )
            return frame.time - frames[0].time, _compose_frame(
                frame, face_boxes, observation if is_between_verified or index == best_shot_index else None
            )

        write_mp4(
            map_in_order(render_frame, range(len(frames)), 2),
            1 / _FRAME_INTERVAL_SECONDS,
            video_buffer := io.BytesIO(),
            _MP4_COMMENT,
        )
        return Excerpt(video_buffer.getvalue(), encode_jpeg(render_frame(best_shot_index)[1], _JPEG_QUALITY))

    def _prepare_frame(self, frame_index: int, time: float, image: Image) -> _PreparedFrame:
        scale, thumbnail = min(_MAX_ANALYSIS_SIDE / max(image.shape), 1), make_thumbnail(image)
        face_boxes = detect_large_faces(self._cropper.finder, thumbnail, frame_index)
        return _PreparedFrame(time, resize_image(image, scale) if scale < 1 else image, scale, thumbnail, face_boxes)

    def _locate_candidate(
        self, images: list[Image], best_shot_index: int, box: Array, subject: ExcerptSubject
    ) -> list[CandidateObservation | None]:
        """Return the candidate's observation in each of `images`, tracking from `box` in `images[best_shot_index]`."""
        finder, event = self._cropper.finder, subject.event
        if not (faces := finder.detect_in_box(images[best_shot_index], box)):
            return [
                CandidateObservation(box, False, []) if index == best_shot_index else None
                for index in range(len(images))
            ]
        crops = [cv2.resize(decode_photo(crop), (self._crop_size, self._crop_size)) for crop in subject.crops]
        reference = self._verifier.compute_reference_embedding(crops, Quality(event.quality, event.reasons))
        initial_face = min(faces, key=lambda face: np.abs(face.box - box).sum())
        backward_pass, forward_pass = map_in_order(
            lambda image_sequence: list(
                track_candidate(
                    finder, self._verifier, reference, initial_face, image_sequence, _FRAME_INTERVAL_SECONDS
                )
            ),
            [images[:best_shot_index][::-1], images[best_shot_index:]],
            1,
        )
        return [
            *backward_pass[::-1],
            forward_pass[0]
            if forward_pass[0] and forward_pass[0].is_verified
            else CandidateObservation(box, False, []),
            *forward_pass[1:],
        ]


def _sample_frames_around(frames: Iterable[_T], center_time: float) -> Iterator[_T]:
    """Yield one of `frames` per frame interval of the excerpt around `center_time`, including the one at that time."""
    next_step = -round(EXCERPT_MARGIN_SECONDS / _FRAME_INTERVAL_SECONDS)
    for frame in frames:
        if frame.time > center_time + EXCERPT_MARGIN_SECONDS + _TIME_TOLERANCE_SECONDS:
            return
        if (
            step := math.floor((frame.time - center_time + _TIME_TOLERANCE_SECONDS) / _FRAME_INTERVAL_SECONDS)
        ) >= next_step:
            next_step = step + 1
            yield frame


def _compose_frame(frame: _PreparedFrame, face_boxes: list[Array], observation: CandidateObservation | None) -> Image:
    """Return the blurred `frame` with `observation` outlined and, if it is verified, unblurred."""
    scale = min(_MAX_OUTPUT_SIDE / max(frame.image.shape), 1)
    result = render_blurred_frame(
        frame.thumbnail, face_boxes, (round(frame.image.shape[1] * scale), round(frame.image.shape[0] * scale))
    )
    if not observation:
        return result
    box = expand_box(observation.box, _UNBLURRED_MARGIN)
    if observation.is_verified and (patch := result[box_to_slices(box * scale)]).size:
        patch[:] = cv2.resize(frame.image[box_to_slices(box)], patch.shape[1::-1], interpolation=cv2.INTER_AREA)
        for neighbor_box in observation.neighbor_boxes:
            blur_region(result, neighbor_box * scale, neighbor_box * scale)
    draw_outline(result, box * scale)
    return result
