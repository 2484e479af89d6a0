"""Selection of a photo's subject: the one face that the photo was taken of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import InputError
from edgeface.media.images import read_photo
from edgeface.vision.face import Face, compute_intersection_over_minimum
from edgeface.vision.face_finder import FaceFinder, compute_visible_fraction
from edgeface.vision.orientation import OrientedPhoto, orient_photo, rotate_box
from edgeface.vision.quality import Quality, assess_quality

_AMBIGUOUS_PROMINENCE_RATIO = 0.6  # A second face with this fraction of the top prominence makes the subject ambiguous.
_FULL_WEIGHT_CONFIDENCE = 0.85  # Below this detector confidence, a face's prominence is discounted.
_MIN_BOX_OVERLAP = 0.6  # Minimum intersection over minimum between a face and its stored box.
_MAX_SIZE_RATIO = 2  # Maximum size ratio, in either direction, between a face and its stored box.


@dataclass(frozen=True)
class PhotoSubject:
    """The face that a photo was taken of."""

    image: Image  # The photo, rotated upright.
    face: Face
    quality: Quality
    quarter_turns: int = 0  # Number of anticlockwise quarter turns from the original photo to `image`.


def load_subject(path: Path, finder: FaceFinder) -> PhotoSubject:
    """Read the photo at `path` and return its subject.

    Raise `InputError` if there is no usable face, or if the subject is ambiguous: a wrong choice names a bystander.
    """
    photo = load_photo_faces(path, finder)
    if len(faces := select_prominent_faces(photo)) > 1:
        raise InputError(f"{path}: {len(faces)} faces of similar size; crop the photo to the one person")
    return create_subject(path, photo, faces[0], finder)


def load_photo_faces(path: Path, finder: FaceFinder) -> OrientedPhoto:
    """Return the upright photo at `path` with its faces from left to right. Raise `InputError` if it has none."""
    photo = orient_photo(read_photo(path), finder)
    if not photo.faces:
        raise InputError(f"{path}: no face found")
    return replace(photo, faces=sorted(photo.faces, key=lambda face: tuple(face.center)))


def select_prominent_faces(photo: OrientedPhoto) -> list[Face]:
    """Return the faces in `photo` that may be its subject. The subject is ambiguous if there are several."""
    # A face that has a low confidence, or that the image border truncates, is less likely to be the subject.
    weighted_areas = np.array(
        [face.size**2 * min(face.confidence / _FULL_WEIGHT_CONFIDENCE, 1) ** 4 for face in photo.faces]
    )
    prominences = weighted_areas * np.array([compute_visible_fraction(face, photo.image) for face in photo.faces]) ** 3
    is_prominent = prominences >= _AMBIGUOUS_PROMINENCE_RATIO * prominences.max()
    # The border also truncates the subject of a close-up, so a much larger face is never discarded.
    is_much_larger = _AMBIGUOUS_PROMINENCE_RATIO * weighted_areas > weighted_areas[prominences.argmax()]
    return list(compress(photo.faces, is_prominent | is_much_larger))


def create_subject(path: Path, photo: OrientedPhoto, face: Face, finder: FaceFinder) -> PhotoSubject:
    """Return `face` as the subject of `photo`, which was read from `path`. Raise `InputError` if it is unusable."""
    quality, _ = assess_quality(photo.image, face, finder.detector.layout)
    if not quality.is_usable:
        raise InputError(f"{path}: the face is too poor to recognise ({', '.join(quality.reasons)})")
    return PhotoSubject(photo.image, face, quality, photo.quarter_turns)


def find_subject_in_box(image: Image, box: Sequence[int], finder: FaceFinder) -> PhotoSubject | None:
    """Return the usable face in `box`, which may come from another detector. A neighbouring face is never returned."""
    photo = orient_photo(image, finder)
    subject = _match_face_to_box(photo, rotate_box(np.array(box, float), image, photo.quarter_turns), finder)
    if photo.quarter_turns and not subject:  # The rotation was chosen for a neighbouring face.
        return _match_face_to_box(
            OrientedPhoto(image, *finder.detect_in_photo_with_overflow(image), 0), np.array(box, float), finder
        )
    return subject


def _match_face_to_box(photo: OrientedPhoto, box: Array, finder: FaceFinder) -> PhotoSubject | None:
    """Return the face nearest to `box`, if it is usable and has about the same position and size."""
    stored_face = Face(box, np.empty((0, 2)), 1)
    for face in sorted(photo.faces, key=lambda face: np.hypot(*(face.center - stored_face.center)))[:1]:
        quality, _ = assess_quality(photo.image, face, finder.detector.layout)
        overlaps_box = compute_intersection_over_minimum(stored_face.box, face.box[None])[0] > _MIN_BOX_OVERLAP
        if overlaps_box and 1 / _MAX_SIZE_RATIO < face.size / stored_face.size < _MAX_SIZE_RATIO and quality.is_usable:
            return PhotoSubject(photo.image, face, quality, photo.quarter_turns)
    return None
