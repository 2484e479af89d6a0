"""Two-stage face detection: a low-resolution full-frame scan for proposals, then region detection for landmarks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.aligner import Misalignment, estimate_misalignment
from edgeface.vision.detectors import DEFAULT_MIN_CONFIDENCE, Detector
from edgeface.vision.face import Face, compute_intersection_over_minimum, non_maximum_suppression, select_distinct_faces
from edgeface.vision.tone_mapping import has_highlight_in_darkness, tone_map_scene
from edgeface.vision.transforms import (
    brighten_shadows,
    build_square_transform,
    compose_transforms,
    compute_roll,
    fit_similarity,
    normalize_exposure,
    resize_image,
    rotate_image,
    warp_crop,
)

MAX_FACES = 100  # Maximum number of faces in a video frame. If there are more, the largest are kept.
MAX_PHOTO_FACES = 500  # Maximum number of faces in a photo. If there are more, the largest are kept.
# A scan keeps this many proposals for each allowed face, because some proposals are duplicates or false positives.
PROPOSALS_PER_FACE = 3
REGION_EXTENT = 2.2  # Side of the square that region detection examines in a video frame, in face sizes.
MIN_CONFIDENCE = 0.6  # Minimum confidence in region detection, which confirms or rejects a scan's weaker proposals.
_MIN_PROPOSAL_CONFIDENCE = 0.3  # Default minimum confidence of a scan's proposal.
# Minimum confidence of a proposal in a scan that may be the only one to include the face. In 1080p, a fifth of the
# faces of 28 to 41 pixels have a confidence between this value and `_MIN_PROPOSAL_CONFIDENCE`.
LOW_CONFIDENCE_THRESHOLD = 0.1
HIGH_CERTAINTY = 0.8  # A face with at least this `Face.certainty` is not detected again at other rolls.
# Interpolation points (degrees of roll, minimum confidences). Most objects resemble a face at some roll.
_MIN_CONFIDENCE_BY_ROLL = ((20, 45), (MIN_CONFIDENCE, 0.8))
# A frame of up to this many pixels a side is cheap enough to scan at the detector's maximum scale.
_SMALL_FRAME_SIDE = 480
_MAX_PHOTO_SIDE = 1920  # A photo is scaled to at most this many pixels a side for detection.
# The shorter side of a long screenshot or a panorama keeps this many pixels, even if the longer exceeds that limit.
_MIN_PHOTO_SHORT_SIDE = 480
_PADDED_SIDES = (320, 704, _MAX_PHOTO_SIDE)
_MAX_PORTRAIT_SIDE = 256  # A photo up to this size is mostly face, so one gain suits all of it.
_PYRAMID_SCALE_FACTOR = 3  # Ratio between successive scales of a photo's image pyramid.
_FULL_PHOTO_EXTENT = 1.4  # Side of the padded square around an entire photo, as a multiple of its longer side.
_PHOTO_REGION_EXTENT = 1.6  # Side of the square that region detection examines in a photo, in face sizes.
# Rolls in degrees. Any face is detectable upright or at one of these, and each is far from the previous one.
NON_UPRIGHT_ROLLS = (90, -45, 180, 45, -90, 135, -135)
# At this fraction of the scan's scale, a face of 100 pixels in 1080p at any roll is detected at one quarter turn.
_QUARTER_TURNS, _ALL_ROLLS_SCALE = (90, 180, -90), 0.75
_ALL_ROLLS_MIN_CONFIDENCE = 0.12  # A face midway between two quarter turns has a low confidence.
_PROBABILITY_THRESHOLD = 0.5  # A face whose upright probability is below this is detected again at another roll.
# A face whose landmarks have a larger roll error, in degrees, is also detected again, because their shape is wrong too.
_MAX_ROLL_ERROR = 15
# A detection at another roll may lose at most this much detector confidence, because the aligner alone can be wrong.
MAX_CONFIDENCE_DROP = 0.05
_MAX_BATCH_SIZE = 32  # Maximum number of regions in one detector call, which bounds its memory use in a crowd.


class RegionOfInterest(NamedTuple):
    """The expected centre, size (both in pixels) and roll of a face."""

    center: Array
    size: float
    roll: float = 0  # The unit is degrees anticlockwise.


class FaceFinder:
    """Finds faces in frames and photos by choosing the regions, rolls and scales at which the detector runs."""

    def __init__(self, detector: Detector, pads_photos: bool = False) -> None:
        """With `pads_photos`, photos are padded to a few shapes, for a backend on which each new shape is slow."""
        self.detector = detector
        self._pads_photos = pads_photos
        self._photo_input_side = 3 * detector.region_input_side // 2

    def scan(
        self,
        image: Image,
        rolls: Sequence[float] = (),
        zoom: float = 1,
        min_confidence: float = _MIN_PROPOSAL_CONFIDENCE,
        all_rolls: bool = False,
    ) -> list[Face]:
        """Return proposals for a video frame's roughly upright faces, followed by those for faces at `rolls`.

        A `zoom` above 1 also finds faces that are too small to recognise. `min_confidence` applies to upright faces.
        With `all_rolls`, large faces are proposed at any roll.
        """
        scale = max(
            zoom * self.detector.scan_scale, self.detector.max_scale * min(_SMALL_FRAME_SIDE / max(image.shape), 1)
        )
        scaled_image = resize_image(image, scale)
        scene = tone_map_scene(scaled_image)
        # A face very near the camera is too large to detect at `scale`.
        coarse_proposals = self._detect_at_scale(scene, self.detector.region_input_side / min(scene.shape[:2]))
        proposals = self._detect_at_scale(scene, 1, min_confidence)
        if has_highlight_in_darkness(scaled_image):
            proposals += self._detect_at_scale(
                normalize_exposure(scaled_image, scaled_image[::8, ::8]), 1, min_confidence
            )
            proposals = select_distinct_faces(proposals)
        proposals += coarse_proposals
        proposals += self._detect_at_rolls(scene, rolls, 1, _MIN_PROPOSAL_CONFIDENCE)
        if all_rolls:
            proposals += self._detect_at_rolls(scene, _QUARTER_TURNS, _ALL_ROLLS_SCALE, _ALL_ROLLS_MIN_CONFIDENCE)
        return [face.apply_transform(np.eye(2, 3) / scale) for face in proposals]

    def compute_region(self, face: Face, center: Array | None = None) -> RegionOfInterest:
        """Return a region with the size and roll of `face`, at `center` or by default at the face's own centre."""
        roll = compute_roll(fit_similarity(face.points, self.detector.layout))
        return RegionOfInterest(face.center if center is None else center, face.size, roll)

    def detect_in_regions(
        self, image: Image, regions: Sequence[RegionOfInterest], is_photo: bool = False
    ) -> list[Face]:
        """Return the distinct faces in `regions`. A photo needs no margin for motion, and gets a larger input size."""
        return _deduplicate_detections(self._detect_aligned_faces(image, regions, is_photo))

    def detect_in_box(self, image: Image, box: Array) -> list[Face]:
        """Return the faces, at any roll, around a `box` in which a face was previously detected."""
        previous_face = Face(box, np.empty((0, 2)), 1)
        detections = self._detect_aligned_faces(image, [RegionOfInterest(previous_face.center, previous_face.size)])
        if all(face.certainty < HIGH_CERTAINTY for face, _ in detections):
            detections += self._detect_aligned_faces(
                image, [RegionOfInterest(previous_face.center, previous_face.size, roll) for roll in NON_UPRIGHT_ROLLS]
            )
        return _deduplicate_detections(detections)

    def detect_in_photo(self, image: Image) -> list[Face]:
        """Return the faces of any size in a photo, up to `MAX_PHOTO_FACES`."""
        return self.detect_in_photo_with_overflow(image)[0]

    def detect_in_photo_with_overflow(self, image: Image, is_brightened: bool = False) -> tuple[list[Face], bool]:
        """Return the faces in a photo, and whether smaller ones were dropped because of `MAX_PHOTO_FACES`."""
        proposals = self._propose_in_pyramid(image)
        # The last pyramid level is the entire photo with a margin, for a face that fills the photo.
        full_photo_transform = build_square_transform(
            np.array(image.shape[1::-1]) / 2, _FULL_PHOTO_EXTENT * max(image.shape), self._photo_input_side
        )
        proposals += self._detect_in_crops(image, [full_photo_transform], self._photo_input_side)[0]
        # A face is proposed at several scales, and must count only once towards the limit.
        proposals = select_distinct_faces(proposals)
        selected_proposals = select_largest_faces(proposals, PROPOSALS_PER_FACE * MAX_PHOTO_FACES)
        faces = self.detect_in_regions(
            image, [RegionOfInterest(proposal.center, proposal.size) for proposal in selected_proposals], is_photo=True
        )
        if not faces and not is_brightened:  # Half of the face may be in shadow.
            return self.detect_in_photo_with_overflow(brighten_shadows(image), is_brightened=True)
        exceeds_face_limit = len(selected_proposals) < len(proposals) or len(faces) > MAX_PHOTO_FACES
        return select_largest_faces(faces, MAX_PHOTO_FACES), exceeds_face_limit

    def _detect_aligned_faces(
        self, image: Image, regions: Sequence[RegionOfInterest], is_photo: bool = False
    ) -> list[tuple[Face, RegionOfInterest]]:
        """Return each confident detection with its region. Overlapping regions may give the same face twice."""
        region_faces = zip(regions, self._detect_per_region(image, regions, is_photo), strict=True)
        detections = {face: region for region, faces in region_faces for face in non_maximum_suppression(faces)}
        aligned_detections = zip(self._align_faces(image, list(detections), is_photo), detections.values(), strict=True)
        return [
            (face, region)
            for face, region in aligned_detections
            if face.confidence >= self._compute_min_confidence(face)
        ]

    def _compute_min_confidence(self, face: Face) -> float:
        return float(np.interp(abs(self.compute_region(face).roll), *_MIN_CONFIDENCE_BY_ROLL))

    def _align_faces(self, image: Image, faces: list[Face], is_photo: bool) -> list[Face]:
        """Correct each face's alignment. Faces whose roll the detector mistook are detected again, in one batch."""
        corrections = [self._correct_alignment(image, face) for face in faces]
        retries = {
            face: region
            for face, misalignment in corrections
            if (region := self._select_retry_region(face, misalignment))
        }
        alternatives = dict(zip(retries, self._detect_per_region(image, list(retries.values()), is_photo), strict=True))
        return [self._select_alignment(image, face, alternatives.get(face, [])) for face, _ in corrections]

    def _select_retry_region(self, face: Face, misalignment: Misalignment) -> RegionOfInterest | None:
        """Return the region in which to detect `face` again if the detector has probably mistaken its roll."""
        is_rotated = face.upright_probability < _PROBABILITY_THRESHOLD
        if misalignment.class_probabilities[-1] >= _PROBABILITY_THRESHOLD or not (
            is_rotated or abs(compute_roll(misalignment.error_transform)) > _MAX_ROLL_ERROR
        ):
            return None
        region = self.compute_region(face)
        return region._replace(roll=region.roll + is_rotated * misalignment.roll)

    def _select_alignment(self, image: Image, face: Face, alternatives: list[Face]) -> Face:
        """Return the face's second detection among `alternatives` if that is upright and confident, or else `face`."""
        for alternative in [
            alternative for alternative in alternatives if np.hypot(*(alternative.center - face.center)) < face.size / 2
        ][:1]:
            alternative = self._correct_alignment(image, alternative)[0]
            if (
                alternative.upright_probability >= _PROBABILITY_THRESHOLD
                and alternative.confidence >= face.confidence - MAX_CONFIDENCE_DROP
            ):
                return replace(alternative, confidence=max(alternative.confidence, face.confidence))
        return face

    def _correct_alignment(self, image: Image, face: Face) -> tuple[Face, Misalignment]:
        """Return `face` with the aligner's upright probability and landmark correction, and the aligner's output."""
        alignment = fit_similarity(face.points, self.detector.layout)
        misalignment, points = estimate_misalignment(image, alignment), face.points
        if self.detector.needs_landmark_correction and misalignment.upright_probability >= _PROBABILITY_THRESHOLD:
            points = face.apply_transform(
                compose_transforms(alignment, misalignment.error_transform, cv2.invertAffineTransform(alignment))
            ).points
        return replace(face, points=points, upright_probability=misalignment.upright_probability), misalignment

    def _detect_per_region(self, image: Image, regions: Sequence[RegionOfInterest], is_photo: bool) -> list[list[Face]]:
        """Return the uncorrected detections in each of `regions`."""
        side, extent = (
            (self._photo_input_side, _PHOTO_REGION_EXTENT)
            if is_photo
            else (self.detector.region_input_side, REGION_EXTENT)
        )
        transforms = [build_square_transform(center, size * extent, side, roll) for center, size, roll in regions]
        return self._detect_in_crops(image, transforms, side)

    def _detect_at_scale(
        self, scene: Image, scale: float, min_confidence: float = DEFAULT_MIN_CONFIDENCE
    ) -> list[Face]:
        """Return the faces detected in the tone-mapped `scene` resized by `scale`, in the coordinates of `scene`."""
        faces = self.detector.detect([resize_image(scene, scale)], min_confidence)[0]
        return [face.apply_transform(np.eye(2, 3) / scale) for face in faces]

    def _detect_at_rolls(self, scene: Image, rolls: Sequence[float], scale: float, min_confidence: float) -> list[Face]:
        """Return the faces at about each of `rolls`, as `_detect_at_scale` returns the upright ones."""
        scaled_scene = resize_image(scene, scale)
        return [
            face.apply_transform(cv2.invertAffineTransform(matrix) / scale)
            for rotated_scene, matrix in (rotate_image(scaled_scene, roll) for roll in rolls)
            for face in self.detector.detect([rotated_scene], min_confidence)[0]
        ]

    def _propose_in_pyramid(self, image: Image) -> list[Face]:
        """Return the proposals from a photo's image pyramid, down to twice the size of a region."""
        scale = max(_MAX_PHOTO_SIDE / max(image.shape), min(_MIN_PHOTO_SHORT_SIDE / min(image.shape[:2]), 1))
        scale, proposals = min(self.detector.max_scale, scale), []
        while scale * max(image.shape) > 2 * self.detector.region_input_side:
            level = resize_image(image, scale)
            if max(image.shape) > _MAX_PORTRAIT_SIDE:
                level = tone_map_scene(level)
            else:
                level = normalize_exposure(level, level[::8, ::8])
            proposals += [face.apply_transform(np.eye(2, 3) / scale) for face in self._detect_in_tiles(level)]
            scale /= _PYRAMID_SCALE_FACTOR
        return proposals

    def _detect_in_tiles(self, level: Image) -> Iterator[Face]:
        """Yield the faces in a pyramid `level`, from tiles that a GPU accepts. A face may be in two tiles."""
        row_offsets, column_offsets = (
            range(0, max(side - _MIN_PHOTO_SHORT_SIDE, 1), _MAX_PHOTO_SIDE - _MIN_PHOTO_SHORT_SIDE)
            for side in level.shape[:2]
        )
        for top, left in product(row_offsets, column_offsets):
            tile = level[top : top + _MAX_PHOTO_SIDE, left : left + _MAX_PHOTO_SIDE]
            if self._pads_photos:
                bottom, right = (min(size for size in _PADDED_SIDES if size >= side) - side for side in tile.shape[:2])
                tile = cv2.copyMakeBorder(tile, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
            for face in self.detector.detect([np.ascontiguousarray(tile)])[0]:
                yield face.apply_transform(np.array([[1.0, 0, left], [0, 1, top]]))

    def _detect_in_crops(self, image: Image, transforms: Sequence[Array], side: int) -> list[list[Face]]:
        """Return the faces in the `side` x `side` crop under each of `transforms`, in the coordinates of `image`."""
        detections = []
        for offset in range(0, len(transforms), _MAX_BATCH_SIZE):
            crops = [warp_crop(image, transform, side) for transform in transforms[offset : offset + _MAX_BATCH_SIZE]]
            detections += self.detector.detect([normalize_exposure(crop) for crop in crops])
        inverses = map(cv2.invertAffineTransform, transforms)
        return [
            [face.apply_transform(inverse) for face in faces]
            for inverse, faces in zip(inverses, detections, strict=True)
        ]


def _deduplicate_detections(detections: list[tuple[Face, RegionOfInterest]]) -> list[Face]:
    """Return each face once, preferring a detection with high certainty and then the most central in its region."""

    def get_sort_key(detection: tuple[Face, RegionOfInterest]) -> tuple[bool, float]:
        face, region = detection
        return face.certainty < HIGH_CERTAINTY, np.abs(face.center - region.center).max() / region.size

    return non_maximum_suppression([face for face, _ in sorted(detections, key=get_sort_key)])


def select_rolls(offset: int, roll_count: int = 1) -> list[float]:
    """Return `roll_count` rolls from position `offset` in the repeating sequence of `NON_UPRIGHT_ROLLS`."""
    return [NON_UPRIGHT_ROLLS[index % len(NON_UPRIGHT_ROLLS)] for index in range(offset, offset + roll_count)]


def select_largest_faces(faces: list[Face], max_count: int) -> list[Face]:
    """Return the `max_count` largest faces, or `faces` in its original order if it is within that limit."""
    return faces if len(faces) <= max_count else sorted(faces, key=lambda face: -face.size)[:max_count]


def compute_visible_fraction(face: Face, image: Image) -> float:
    """Return the fraction of the face's box that is inside `image`."""
    return float(compute_intersection_over_minimum(face.box, np.array([[0, 0, *image.shape[1::-1]]]))[0])
