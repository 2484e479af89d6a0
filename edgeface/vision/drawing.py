"""Blurring and outlining of boxes in an image. A box is (x0, y0, x1, y1) in pixels."""

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image

AMBER = (255, 190, 40)
_BLUR_CELLS_PER_FACE = 2.5  # This many cells across a face are too few to distinguish an eye from a cheek.


def box_to_slices(box: Array) -> tuple[slice, slice]:
    """Return the row and column slices of the image region that `box` covers."""
    left, top, right, bottom = np.maximum(box.round(), 0).astype(int).tolist()
    return slice(top, bottom), slice(left, right)


def expand_box(box: Array, margin: float) -> Array:
    """Return `box` expanded on every side by `margin` times its longer side."""
    expanded_box: Array = box + margin * np.max(box[2:] - box[:2]) * np.array([-1, -1, 1, 1])
    return expanded_box


def blur_region(image: Image, face_box: Array, blur_box: Array) -> None:
    """Blur `blur_box` in place, strongly enough that a face the size of `face_box` is unrecognisable."""
    if (region := image[box_to_slices(blur_box)]).size:
        cell_size = max(np.max(face_box[2:] - face_box[:2]) / _BLUR_CELLS_PER_FACE, 1)
        grid_size = [max(round(side / cell_size), 1) for side in region.shape[1::-1]]
        region[:] = cv2.resize(cv2.resize(region, grid_size, interpolation=cv2.INTER_AREA), region.shape[1::-1])


def draw_outline(image: Image, box: Array) -> None:
    """Draw `box` on `image` in place, as an amber rectangle."""
    left, top, right, bottom = box.round().astype(int).tolist()
    cv2.rectangle(image, (left, top), (right, bottom), AMBER, max(image.shape[0] // 360, 2))
