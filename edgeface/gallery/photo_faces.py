"""Selection of the face to enrol from a photo that may show several."""

from itertools import combinations
from pathlib import Path

import numpy as np

from edgeface.common.errors import InputError
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import Pack
from edgeface.recognition.calibration import fuse_embeddings
from edgeface.recognition.identity_splitter import SplittingSettings, is_verified_match, prepare_embedding
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.orientation import OrientedPhoto
from edgeface.vision.photo_subject import PhotoSubject, create_subject, load_photo_faces, select_prominent_faces
from edgeface.vision.quality import assess_quality

# The error message for a photo with an ambiguous subject ends with this text.
CHOOSE_FACE_HINT = "crop the photo to the one person, or choose a face with --face N"
_MIN_LARGER_FACE_CONFIDENCE = 0.8  # A detection with a lower confidence may be a hand or an object.
_MAX_REPEATED_FACES = 12  # A photo with more prominent faces is a group photo, so they are not compared.


def select_photo_face(
    path: Path, face_number: int | None, pack: Pack, cropper: FaceCropper, embedder: Embedder
) -> PhotoSubject:
    """Return the subject of the photo at `path`, or face `face_number`, which counts from the left, from 1.

    Raise InputError if the face is unusable, or if several people could be the subject.
    """
    photo = load_photo_faces(path, cropper.finder)
    if face_number is not None:
        if face_number > len(photo.faces):
            raise InputError(f"{path}: there is no face {face_number}; the number of faces is {len(photo.faces)}")
        return create_subject(path, photo, photo.faces[face_number - 1], cropper.finder)
    faces = _select_possible_subjects(photo)
    if face := faces[0] if len(faces) == 1 else _select_repeated_face(photo, faces, pack, cropper, embedder):
        return create_subject(path, photo, face, cropper.finder)
    face_numbers = ", ".join(str(photo.faces.index(face) + 1) for face in faces)
    raise InputError(
        f"{path}: {len(faces)} faces could be the subject (numbers {face_numbers} of {len(photo.faces)},"
        f" from the left); {CHOOSE_FACE_HINT}"
    )


def _select_possible_subjects(photo: OrientedPhoto) -> list[Face]:
    """Return the prominent faces in `photo`, and any larger face, which may be a subject that the border truncates."""
    prominent_faces = select_prominent_faces(photo)
    max_size = max(face.size for face in prominent_faces)
    return [
        face
        for face in photo.faces
        if face in prominent_faces or (face.size > max_size and face.confidence >= _MIN_LARGER_FACE_CONFIDENCE)
    ]


def _select_repeated_face(
    photo: OrientedPhoto, faces: list[Face], pack: Pack, cropper: FaceCropper, embedder: Embedder
) -> Face | None:
    """Return the best of `faces` if every pair is verified to be one person, as on a poster, or else None."""
    if len(faces) > _MAX_REPEATED_FACES or not pack.manifest.calibration:
        return None
    calibration, samples = load_calibration(pack), []
    for face in faces:
        initial_quality = assess_quality(photo.image, face, cropper.finder.detector.layout)[0]
        quality, crop = cropper.crop_and_check_occlusion(photo.image, face, initial_quality)
        if not quality.is_usable:
            return None
        samples.append(prepare_embedding(calibration, quality, embedder.extract_features([crop])[0]))
    for (quality, vector), other_sample in combinations(samples, 2):
        reference = fuse_embeddings(vector[None], np.array([quality.score]))
        if not is_verified_match(calibration, reference, *other_sample, SplittingSettings()):
            return None
    return faces[int(np.argmax([quality.score for quality, _ in samples]))]
