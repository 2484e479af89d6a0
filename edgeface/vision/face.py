"""The face detection type, box overlap and non-maximum suppression."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgeface.common.arrays import Array

_NMS_OVERLAP_THRESHOLD = 0.6  # Two boxes with at least this intersection over minimum are of the same face.


@dataclass(frozen=True, eq=False)
class Face:
    """A detection: a box and five landmarks, in pixels."""

    box: Array  # The coordinates are (x0, y0, x1, y1).
    # The landmarks (5 x 2) are the eye on the image's left, the other eye, the nose, and two detector-specific points.
    points: Array
    confidence: float
    upright_probability: float = 1  # The probability that aligning by `points` makes the face upright.

    @cached_property
    def center(self) -> Array:
        center: Array = (self.box[:2] + self.box[2:]) / 2
        return center

    @cached_property
    def size(self) -> float:
        """The square root of the box's area, which changes little with yaw."""
        x0, y0, x1, y1 = self.box.tolist()
        return float(((x1 - x0) * (y1 - y0)) ** 0.5)

    @property
    def certainty(self) -> float:
        """The probability that this is a face and that its landmarks have the correct orientation."""
        return self.confidence * self.upright_probability

    def apply_transform(self, matrix: Array) -> "Face":
        """Return this face under a 2 x 3 similarity transform. The box stays axis-aligned around the face's ellipse."""
        linear, translation = matrix[:, :2], matrix[:, 2]
        center = linear @ self.center + translation
        half_size = np.hypot(*(linear * (self.box[2:] - self.box[:2]) / 2).T)
        box = np.concatenate([center - half_size, center + half_size])
        return Face(box, self.points @ linear.T + translation, self.confidence, self.upright_probability)


def compute_intersection_over_minimum(box: Array, other_boxes: Array) -> Array:
    """Return, for each of `other_boxes` (n x 4), its intersection area with `box` divided by the smaller box's area."""
    intersection_sides = np.maximum(
        np.minimum(box[2:], other_boxes[:, 2:]) - np.maximum(box[:2], other_boxes[:, :2]), 0
    )
    min_areas = np.minimum((box[2:] - box[:2]).prod(), (other_boxes[:, 2:] - other_boxes[:, :2]).prod(axis=1))
    overlaps: Array = intersection_sides.prod(axis=1) / min_areas
    return overlaps


def non_maximum_suppression(faces: list[Face]) -> list[Face]:
    """Drop each face that mostly overlaps a retained earlier one. `faces` must be in order of preference."""
    boxes, retained_indices = np.array([face.box for face in faces]), list[int]()
    for index, box in enumerate(boxes):
        if (
            not retained_indices
            or compute_intersection_over_minimum(box, boxes[retained_indices]).max() < _NMS_OVERLAP_THRESHOLD
        ):
            retained_indices.append(index)
    return [faces[index] for index in retained_indices]


def select_distinct_faces(faces: Iterable[Face]) -> list[Face]:
    """Return the most confident of each set of overlapping `faces`, in order of decreasing confidence."""
    return non_maximum_suppression(sorted(faces, key=lambda face: -face.confidence))
