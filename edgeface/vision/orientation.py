"""Orientation detection for photos that are sideways or upside down and have no EXIF orientation tag."""

import math
from dataclasses import dataclass

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.face import Face
from edgeface.vision.face_finder import MAX_CONFIDENCE_DROP, FaceFinder
from edgeface.vision.quality import assess_quality
from edgeface.vision.transforms import resize_image

# The next three thresholds apply to `_compute_upright_score`, in log odds.
# benchmarks/photo_orientation.py measures them.
CLEARLY_UPRIGHT_SCORE = 5.0  # No rotation is tried for a photo with at least this score.
MIN_ROTATION_MARGIN = 5.0  # A rotation must exceed the original orientation's score by this margin.
MIN_ROTATION_SCORE = -3.0  # A rotation with a lower score probably shows no face.
_CONFIDENCE_WEIGHT = 5.0  # Weight of the detector's log odds, relative to the aligner's.
_NEUTRAL_CONFIDENCE_LOGIT = 2.0  # A detector confidence with these log odds contributes 0 to the score.
_PROBABILITY_EPSILON = 1e-4  # This bounds the log odds of probabilities near 0 or 1.
_MAX_UPRIGHT_ROLL = 50  # A face with a roll of up to this many degrees counts as upright in the photo.
_MAX_TRIAL_SIDE = 2560  # Rotations are tried at no more than this many pixels a side, because each makes a copy.


@dataclass(frozen=True)
class OrientedPhoto:
    """A photo rotated by a multiple of 90 degrees, with the faces detected in it."""

    image: Image
    faces: list[Face]  # The coordinates are those of `image`.
    exceeds_face_limit: bool  # Whether smaller faces were dropped because there were too many.
    quarter_turns: int  # Number of anticlockwise quarter turns from the original photo to `image`.


def orient_photo(photo: Image, finder: FaceFinder) -> OrientedPhoto:
    """Return `photo` with its faces, rotated only if they are clearly more upright at another quarter turn."""
    original = _detect_at_rotation(photo, 0, finder)
    if (original_score := _compute_upright_score(original, finder)) >= CLEARLY_UPRIGHT_SCORE:
        return original
    trial_image = resize_image(photo, min(_MAX_TRIAL_SIDE / max(photo.shape), 1))
    rotations = (_detect_at_rotation(trial_image, quarter_turns, finder) for quarter_turns in (1, 2, 3))
    best_score, best_rotation = max(
        ((_compute_upright_score(rotation, finder), rotation) for rotation in rotations), key=lambda pair: pair[0]
    )
    if (
        best_score < max(original_score + MIN_ROTATION_MARGIN, MIN_ROTATION_SCORE)
        or _get_max_confidence(best_rotation) < _get_max_confidence(original) - MAX_CONFIDENCE_DROP
    ):
        return original
    if not _has_usable_face(best_rotation, finder) and not _has_usable_face(original, finder):
        return original
    return (
        best_rotation
        if trial_image.shape == photo.shape
        else _detect_at_rotation(photo, best_rotation.quarter_turns, finder)
    )


def rotate_box(box: Array, image: Image, quarter_turns: int) -> Array:
    """Return the position of `box` after `image` is rotated anticlockwise. Negative `quarter_turns` are clockwise."""
    height, width = image.shape[:2]
    for _ in range(quarter_turns % 4):
        box = np.array([box[1], width - box[2], box[3], width - box[0]])
        height, width = width, height
    return box


def _detect_at_rotation(photo: Image, quarter_turns: int, finder: FaceFinder) -> OrientedPhoto:
    image = np.ascontiguousarray(np.rot90(photo, quarter_turns)) if quarter_turns else photo
    return OrientedPhoto(image, *finder.detect_in_photo_with_overflow(image), quarter_turns)


def _get_max_confidence(photo: OrientedPhoto) -> float:
    return max((face.confidence for face in photo.faces), default=0)


def _has_usable_face(photo: OrientedPhoto, finder: FaceFinder) -> bool:
    return any(assess_quality(photo.image, face, finder.detector.layout)[0].is_usable for face in photo.faces)


def _compute_upright_score(photo: OrientedPhoto, finder: FaceFinder) -> float:
    """Return the area-weighted mean log odds that the photo's faces are upright, or -inf if it has none."""
    scores = []
    for face in photo.faces:
        upright_probability = (
            face.upright_probability if abs(finder.compute_region(face).roll) <= _MAX_UPRIGHT_ROLL else 0
        )
        scores.append(
            _compute_logit(upright_probability)
            + _CONFIDENCE_WEIGHT * (_compute_logit(min(face.confidence, 0.99)) - _NEUTRAL_CONFIDENCE_LOGIT)
        )
    return float(np.average(scores, weights=[face.size**2 for face in photo.faces])) if scores else -math.inf


def _compute_logit(probability: float) -> float:
    return math.log((probability + _PROBABILITY_EPSILON) / (1 - probability + _PROBABILITY_EPSILON))
