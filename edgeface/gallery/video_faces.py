"""Selection of the best distinct faces of one person from an enrolment video."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.display_text import format_clip_time
from edgeface.common.errors import InputError
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.video_streams import select_video_streams
from edgeface.recognition.calibration import Calibration, fuse_embeddings
from edgeface.recognition.identity_splitter import SplittingSettings, compute_similarity, prepare_embedding
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.drawing import box_to_slices, expand_box
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.face_finder import compute_visible_fraction, select_largest_faces, select_rolls
from edgeface.vision.photo_subject import PhotoSubject
from edgeface.vision.quality import Quality, assess_quality, estimate_yaw
from edgeface.vision.transforms import resize_image

MAX_DURATION_SECONDS = 600
MAX_FACES_PER_VIDEO = 5
# The interval between sampled frames is increased if there would be more than _MAX_SAMPLED_FRAMES.
_SAMPLE_INTERVAL_SECONDS, _MAX_SAMPLED_FRAMES = 0.25, 240
_MIN_VISIBLE_FRACTION = 0.9  # A face with less of its box inside the frame is truncated.
_MIN_UNUSABLE_FACE_CONFIDENCE = 0.8  # An unusable detection with a lower confidence is probably a hand or an object.
_MAX_FACES_PER_FRAME = 8  # Only this many of a frame's largest faces are embedded.
_MIN_RELATIVE_FACE_SIZE = 0.4  # A face under this fraction of the size of the frame's largest face is background.
_MIN_CLEAR_QUALITY = 0.35  # Minimum quality at which a face can distinguish two people.
_MIN_RELATIVE_QUALITY = 0.7  # Each additional face needs this fraction of the best face's quality.
# Two faces are distinct if their yaw differs by more than the first value, or their cosine is under the second.
_MIN_YAW_DIFFERENCE, _MAX_DISTINCT_COSINE = 0.15, 0.8
_CROP_MARGIN = 0.7  # Margin kept around a face, as a fraction of the face size.
_MAX_FACE_PIXELS = 256
# A clear face with a lower similarity is of another person. Different people on one camera come close to this value.
_DIFFERENT_PERSON_SIMILARITY = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VideoFace:
    """A usable face in one frame of an enrolment video."""

    frame_index: int
    time: float
    subject: PhotoSubject
    quality: Quality  # The quality after refinement by the embedding's norm.
    vector: Array  # The centred embedding, of shape (dimensions,).
    relative_size: float  # The size as a fraction of that of the frame's largest face, whether usable or not.
    is_truncated: bool  # Whether the frame's edge truncates the face.

    @property
    def is_largest(self) -> bool:
        return self.relative_size == 1

    @property
    def is_foreground(self) -> bool:
        """Whether the face may be the subject's: the frame's largest, or a whole face of comparable size."""
        return self.is_largest or (self.relative_size >= _MIN_RELATIVE_FACE_SIZE and not self.is_truncated)


def select_video_faces(
    path: Path, cropper: FaceCropper, embedder: Embedder, calibration: Calibration
) -> list[VideoFace]:
    """Return up to MAX_FACES_PER_VIDEO distinct faces of the only person in the video at `path`.

    The subject is the largest face, even if the frame's edge truncates it. Raise InputError if the video shows
    several people in the foreground, because choosing between them could enrol a bystander.
    """
    if len(streams := select_video_streams(path)) > 1:
        log.warning(
            "%s has %d video streams, and only stream %d is used for enrolment. To use stream %d, extract it with"
            " `ffmpeg -i FILE -map 0:%d -c copy OUTPUT.mp4`.",
            path,
            len(streams),
            streams[0].index,
            streams[1].index,
            streams[1].index,
        )
    all_faces = list(_iter_video_faces(path, cropper, embedder, calibration))
    faces = [face for face in all_faces if face.is_foreground]
    if all(face.quality.score < _MIN_CLEAR_QUALITY for face in faces):
        raise InputError(f"{path}: no face in it is clear enough to tell whether it shows one person or several")
    hint = "cut the video to the one person, or enrol a cropped photo"
    multi_face_times = [face.time for face, next_face in pairwise(faces) if face.frame_index == next_face.frame_index]
    if len(multi_face_times) > 1:
        raise InputError(
            f"{path}: several people are in view, first at {format_clip_time(multi_face_times[0])}; {hint}"
        )
    faces.sort(key=lambda face: -face.quality.score)
    subject_faces, other_faces = _partition_by_identity(faces, calibration)
    clear_other_faces = [
        face
        for face in other_faces
        if face.quality.score >= min(_MIN_CLEAR_QUALITY, _MIN_RELATIVE_QUALITY * faces[0].quality.score)
    ]
    if clear_other_faces and len(second_person_faces := _partition_by_identity(clear_other_faces, calibration)[0]) > 1:
        times = " and ".join(
            format_clip_time(time) for time in sorted((subject_faces[0].time, second_person_faces[0].time))
        )
        raise InputError(f"{path}: it seems to show several people, as at {times}; {hint}")
    if (bystander_time := _find_bystander_time(subject_faces, all_faces, calibration)) is not None:
        raise InputError(
            f"{path}: the clearest face is behind a larger one at {format_clip_time(bystander_time)}; {hint}"
        )
    clear_whole_faces = [
        face for face in subject_faces if not face.is_truncated and face.quality.score >= _MIN_CLEAR_QUALITY
    ]
    return _select_distinct_faces(clear_whole_faces or subject_faces)


def _find_bystander_time(
    subject_faces: list[VideoFace], all_faces: list[VideoFace], calibration: Calibration
) -> float | None:
    """Return the first time at which the person in `subject_faces` is behind another person's larger face, or None.

    A bystander is the largest face in each frame in which the real subject is too close or too yawed to be detected.
    """
    subject_frame_indices = {face.frame_index for face in subject_faces if face.is_largest}
    smaller_faces = [
        face for face in all_faces if not face.is_largest and face.frame_index not in subject_frame_indices
    ]
    verified_faces = _partition_by_identity([*subject_faces, *smaller_faces], calibration)[0]
    return next((face.time for face in smaller_faces if face in verified_faces), None)


def _select_distinct_faces(faces: list[VideoFace]) -> list[VideoFace]:
    """Return the first of `faces`, which are sorted best first, and those nearly as good that are distinct."""
    selected_faces = faces[:1]
    for face in faces[1:]:
        if face.quality.score >= _MIN_RELATIVE_QUALITY * faces[0].quality.score and all(
            _are_distinct(face, selected_face) for selected_face in selected_faces
        ):
            selected_faces.append(face)
    return selected_faces[:MAX_FACES_PER_VIDEO]


def _iter_video_faces(
    path: Path, cropper: FaceCropper, embedder: Embedder, calibration: Calibration
) -> Iterator[VideoFace]:
    """Yield the usable faces in the sampled frames of the video at `path`."""
    finder = cropper.finder
    with closing(Clip(path)) as clip:
        for sample_index, frame in enumerate(
            clip.iter_frames(max(_SAMPLE_INTERVAL_SECONDS, (clip.duration or 0) / _MAX_SAMPLED_FRAMES))
        ):
            if max(frame.time, clip.duration or 0) > MAX_DURATION_SECONDS:
                raise InputError(
                    f"{path}: a video to enrol from may last up to {MAX_DURATION_SECONDS // 60} minutes; cut it shorter"
                )
            image = clip.to_rgb(frame)
            proposals = finder.scan(image, select_rolls(sample_index))
            faces = finder.detect_in_regions(
                image, [finder.compute_region(proposal) for proposal in proposals], is_photo=True
            )
            initial_qualities = {
                face: initial_quality
                for face in select_largest_faces(faces, _MAX_FACES_PER_FRAME)
                if (initial_quality := assess_quality(image, face, finder.detector.layout)[0]).is_usable
                or face.confidence >= _MIN_UNUSABLE_FACE_CONFIDENCE
            }
            for face, initial_quality in initial_qualities.items():
                quality, crop = cropper.crop_and_check_occlusion(image, face, initial_quality)
                if quality.is_usable:
                    yield VideoFace(
                        frame.index,
                        frame.time,
                        _crop_subject(image, face, initial_quality),
                        *prepare_embedding(calibration, quality, embedder.extract_features([crop])[0]),
                        relative_size=face.size / max(other_face.size for other_face in initial_qualities),
                        is_truncated=compute_visible_fraction(face, image) < _MIN_VISIBLE_FRACTION,
                    )
        if not clip.frame_count:
            raise InputError(f"{path}: {clip.damage_message}")


def _crop_subject(image: Image, face: Face, quality: Quality) -> PhotoSubject:
    """Copy `face` with a margin out of `image`, so that hundreds of whole frames are not retained in memory."""
    rows, columns = box_to_slices(expand_box(face.box, _CROP_MARGIN))
    scale = min(_MAX_FACE_PIXELS / face.size, 1)
    translation = np.array([[1, 0, -columns.start], [0, 1, -rows.start]], float)
    return PhotoSubject(
        resize_image(image[rows, columns], scale).copy(), face.apply_transform(scale * translation), quality
    )


def _partition_by_identity(faces: list[VideoFace], calibration: Calibration) -> tuple[list[VideoFace], list[VideoFace]]:
    """Return the faces verified to be the same person as `faces[0]`, and those that are clearly someone else."""
    settings, verified_faces = SplittingSettings(), faces[:1]
    for _ in range(3):  # Each iteration fuses more faces, which can verify further ones.
        fused_embedding = fuse_embeddings(
            np.array([face.vector for face in verified_faces]),
            np.array([face.quality.score for face in verified_faces]),
        )
        similarities = [compute_similarity(calibration, fused_embedding, face.quality, face.vector) for face in faces]
        verified_faces = [
            face
            for face, similarity in zip(faces, similarities, strict=True)
            if similarity >= settings.verification_similarity or face is faces[0]
        ]
    return verified_faces, [
        face
        for face, similarity in zip(faces, similarities, strict=True)
        if similarity < _DIFFERENT_PERSON_SIMILARITY and face not in verified_faces
    ]


def _are_distinct(face: VideoFace, other_face: VideoFace) -> bool:
    """Return whether two faces differ enough in yaw or appearance for both to be enrolled."""
    yaw_difference = abs(estimate_yaw(face.subject.face.points) - estimate_yaw(other_face.subject.face.points))
    return yaw_difference > _MIN_YAW_DIFFERENCE or float(face.vector @ other_face.vector) < _MAX_DISTINCT_COSINE
