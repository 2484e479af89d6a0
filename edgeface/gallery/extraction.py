"""Template extraction from new photos and from the face regions that a gallery has stored."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np

from edgeface.common.display_text import format_clip_time
from edgeface.common.errors import InputError
from edgeface.common.parallel import ProcessPoolFunction, ProgressCallback, map_inputs, should_use_processes
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.photo_faces import select_photo_face
from edgeface.gallery.stored_photos import StoredPhoto, Template
from edgeface.gallery.video_faces import VideoFace, select_video_faces
from edgeface.inference.packs import Pack
from edgeface.media.images import decode_photo, encode_jpeg
from edgeface.storage.validation import escape_invalid_bytes
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face_finder import FaceFinder
from edgeface.vision.photo_subject import PhotoSubject, find_subject_in_box
from edgeface.vision.transforms import resize_image

_REGION_MARGIN = 0.6  # Margin stored around a face, as a fraction of the face size.
_MAX_STORED_FACE_PIXELS = 256


@dataclass(frozen=True)
class NewPhoto:
    """A photo file or one face from a video to enrol, with the name of the person whom it shows."""

    person: str
    path: Path
    sha256: str
    video_face: VideoFace | None = None
    face_number: int | None = None  # The face that the user chose in the photo, counted from the left, from 1.

    @property
    def file_name(self) -> str:
        """The file's name, followed by the face's time in a video or its number in a photo."""
        if self.video_face:
            return f"{self.path.name} at {format_clip_time(self.video_face.time)}"
        return f"{self.path.name}, face {self.face_number}" if self.face_number else self.path.name


def derive_sha256(file_sha256: str, part: int | str) -> str:
    """Return the SHA-256 that identifies `part` of a file: a video's frame or a photo's chosen face."""
    return sha256(f"{file_sha256}#{part}".encode()).hexdigest()


class TemplateExtractor:
    """Detects, aligns and embeds the face in an enrolment photo with a pack's models."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self._cropper, self._embedder = FaceCropper(pack), Embedder(pack)

    def __call__(self, job: NewPhoto | StoredPhoto) -> StoredPhoto:
        """Convert a NewPhoto for storage, or rotate a StoredPhoto upright and compute its template if it has none."""
        if isinstance(job, NewPhoto):
            subject = (
                job.video_face.subject
                if job.video_face
                else select_photo_face(job.path, job.face_number, self.pack, self._cropper, self._embedder)
            )
            if not (template := self._compute_template(subject)):
                raise InputError(f"{job.path}: too much of the face is covered to recognise it")
            return StoredPhoto(
                job.person, job.sha256, *_crop_face_region(subject), template, escape_invalid_bytes(job.file_name)
            )
        if not (stored_subject := detect_stored_subject(job, self._cropper.finder)):
            return job
        if stored_subject.quarter_turns:  # Any existing template was computed from a rotated crop, and is invalid.
            box = stored_subject.face.box.round().astype(int).tolist()
            return replace(
                job,
                region_jpeg=encode_jpeg(stored_subject.image),
                box=box,
                template=self._compute_template(stored_subject),
                rotated=True,
            )
        return replace(job, template=job.template or self._compute_template(stored_subject))

    def extract_video_faces(self, video: NewPhoto) -> list[NewPhoto]:
        """Return the best distinct faces in `video`, each with a SHA-256 derived from the video's hash and frame."""
        if not self.pack.manifest.calibration:
            raise InputError(f"{video.path}: the {self.pack.name} pack has no calibration, which a video needs")
        faces = select_video_faces(video.path, self._cropper, self._embedder, load_calibration(self.pack))
        return [replace(video, sha256=derive_sha256(video.sha256, face.frame_index), video_face=face) for face in faces]

    def extract_all(
        self,
        jobs: Iterable[NewPhoto | StoredPhoto],
        job_count: int,
        problems: list[str],
        progress: ProgressCallback | None,
    ) -> Iterator[StoredPhoto]:
        """Process `jobs` on all cores, yield the results in order, and append input errors to `problems`."""
        if self.pack.holds_gil and should_use_processes(job_count):
            with closing(ProcessPoolFunction(partial(TemplateExtractor, self.pack))) as process_pool:
                yield from map_inputs(process_pool, jobs, problems, progress, job_count)
        else:
            yield from map_inputs(self, jobs, problems, progress, job_count)

    def _compute_template(self, subject: PhotoSubject) -> Template | None:
        """Return the template of `subject`, or None if its quality is unusable after the occlusion check."""
        quality, crop = self._cropper.crop_and_check_occlusion(subject.image, subject.face, subject.quality)
        if not quality.is_usable:
            return None
        embedding = self._embedder.embed_photo(crop)
        return Template(quality.score, embedding, self._embedder.embed_occluded(crop, embedding))


def detect_stored_subject(photo: StoredPhoto, finder: FaceFinder) -> PhotoSubject | None:
    """Return the usable face in the stored region of `photo`, or None if there is none."""
    try:
        return find_subject_in_box(decode_photo(photo.region_jpeg), photo.box, finder) if photo.box else None
    except InputError:
        return None


def _crop_face_region(subject: PhotoSubject) -> tuple[bytes, list[int]]:
    """Return a JPEG of the face with a margin, and the face's box in that image's coordinates."""
    box, size = subject.face.box, subject.face.size
    left, top, right, bottom = np.maximum(box + _REGION_MARGIN * size * np.array([-1, -1, 1, 1]), 0).astype(int)
    scale = min(1, _MAX_STORED_FACE_PIXELS / size)
    region = resize_image(subject.image[top:bottom, left:right], scale)
    return encode_jpeg(region), ((box - np.array([left, top, left, top])) * scale).round().astype(int).tolist()
