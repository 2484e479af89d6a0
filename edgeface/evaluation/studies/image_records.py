"""Location of the labelled person's face in photos and clips, and the split of their images into gallery and probes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from edgeface.common.arrays import Image
from edgeface.common.errors import EdgefaceError, InputError
from edgeface.evaluation.fitting.clip_encounters import find_longest_encounter
from edgeface.evaluation.fitting.labeled_samples import create_keyed_rng
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.media.decoding.clip import Clip
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES
from edgeface.media.images import read_photo
from edgeface.recognition.calibration import Calibration
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.face_finder import FaceFinder

FilesByPerson: TypeAlias = dict[str, list[Path]]


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """A reference to a labelled photo or video frame. It holds no pixels, so that any study fits in memory."""

    person: str
    path: Path
    face: Face | None  # For a video frame, only the box is valid.
    frame_index: int | None = None
    quality: float = 0  # This is set only for a video frame.
    face_count: int = 1  # This is set only for a photo.

    @property
    def key(self) -> str:
        return f"{self.person}/{self.path.name}/{self.frame_index}"


def list_files_by_person(directory: Path, problems: list[str]) -> FilesByPerson:
    """Return the photos and clips in each <person>/ subdirectory of `directory`, and append errors to `problems`."""
    if directory.is_file():
        raise EdgefaceError(f"{directory}: expected a directory with a subdirectory for each person, not a file")
    files, listing_problems = list_labeled_files(directory, PHOTO_SUFFIXES | CLIP_SUFFIXES)
    problems += listing_problems
    files_by_person = defaultdict(list)
    for person, path in files:
        files_by_person[person].append(path)
    return dict(files_by_person)


def sample_files(files_by_person: FilesByPerson, max_per_person: int, seed: int) -> list[tuple[str, Path]]:
    """Return up to `max_per_person` (person, path) pairs for each person, in random order."""
    return [
        (person, paths[index])
        for person, paths in files_by_person.items()
        for index in create_keyed_rng(seed, person).permutation(len(paths))[:max_per_person]
    ]


def select_central_face(faces: Sequence[Face], image: Image) -> Face | None:
    """Return the face nearest the centre of `image`, with the distance measured in that face's size.

    Unlike enrolment, a study must not reject a difficult photo.
    """
    image_center = np.array(image.shape[1::-1]) / 2
    return min(faces, key=lambda face: np.hypot(*(face.center - image_center)) / face.size, default=None)


def locate_person(
    person: str, path: Path, cropper: FaceCropper, embedder: Embedder, calibration: Calibration | None, seed: int
) -> tuple[list[ImageRecord], str | None]:
    """Return one record for a photo, or several in random order for a clip, and any problem message for the clip."""
    if path.suffix.lower() not in CLIP_SUFFIXES:
        image = read_photo(path)
        faces = cropper.finder.detect_in_photo(image)
        return [ImageRecord(person, path, select_central_face(faces, image), face_count=len(faces))], None
    samples, problem = find_longest_encounter(path, cropper, embedder, calibration)
    if problem and not samples:
        raise InputError(problem)
    records = []
    for sample in samples:
        face = Face(np.array(sample.observation.box, float), np.zeros((5, 2)), 0)
        records.append(ImageRecord(person, path, face, sample.observation.frame_index, sample.quality.score))
    permutation = create_keyed_rng(seed, f"{person}/{path.name}").permutation(len(records))
    return [records[index] for index in permutation] or [ImageRecord(person, path, None)], problem


def iter_face_images(records: Sequence[ImageRecord], finder: FaceFinder) -> Iterator[tuple[ImageRecord, Image, Face]]:
    """Yield each of one file's `records` that has a face, with its decoded image and its face with landmarks."""
    pending_by_frame = {record.frame_index: (record, record.face) for record in records if record.face}
    if None in pending_by_frame:
        record, face = pending_by_frame[None]
        yield record, read_photo(record.path), face
    elif pending_by_frame:
        with closing(Clip(records[0].path)) as clip:
            for frame in clip.iter_frames():
                if frame.index in pending_by_frame:
                    (record, approximate_face), image = pending_by_frame.pop(frame.index), clip.to_rgb(frame)
                    for face in finder.detect_in_box(image, approximate_face.box)[:1]:
                        yield record, image, face
                if not pending_by_frame:
                    return


def group_records_by_person(records: Iterable[ImageRecord]) -> dict[str, list[ImageRecord]]:
    records_by_person = defaultdict(list)
    for record in records:
        records_by_person[record.person].append(record)
    return dict(records_by_person)


def split_records(records: list[ImageRecord], count: int) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Split one person's `records` into up to `count` records and the records from their other files.

    Frames of one clip are too similar to test against each other. A clip is therefore on both sides only if it is the
    person's only file, in which case it is split by time.
    """
    if len({record.path for record in records}) == 1:
        chronological_records = sorted(records, key=lambda record: record.frame_index or 0)
        later_records = set(chronological_records[count:])
        return chronological_records[:count], [record for record in records if record in later_records]
    last_record = records[-1]
    selected_records = [
        record for record in records if last_record.frame_index is None or record.path != last_record.path
    ][:count]
    selected_paths = {record.path for record in selected_records}
    return selected_records, [record for record in records if record.path not in selected_paths]
