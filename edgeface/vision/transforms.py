"""Face alignment: 2 x 3 similarity transforms, and the cropping, resizing and exposure correction that use them."""

import math

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image

# Side, in pixels, of the standard aligned face. Landmark layouts and crop regions are given in its coordinates.
STANDARD_SIDE = 112
_MIN_BILINEAR_SCALE = 0.6  # Bilinear sampling aliases below this scale.
# Normalisation raises a face's mean and standard deviation to these grey levels. 2% of photos have less.
_MIN_BRIGHTNESS, _MIN_CONTRAST = 110, 22
_MAX_GAIN = 8  # Maximum gain applied to brightness or contrast.


def fit_similarity(points: Array, layout: Array) -> Array:
    """Return the least-squares similarity transform (2 x 3) that maps `points` (n x 2) to `layout` (n x 2)."""
    source, target = points @ [1, 1j], layout @ [1, 1j]
    source_mean, target_mean = source.sum() / len(source), target.sum() / len(target)
    centered_source = source - source_mean
    rotation = np.vdot(centered_source, target - target_mean) / max(
        np.vdot(centered_source, centered_source).real, 1e-9
    )
    translation = target_mean - rotation * source_mean
    return np.array(
        [[rotation.real, -rotation.imag, translation.real], [rotation.imag, rotation.real, translation.imag]]
    )


def compose_crop_transform(matrix: Array, region: tuple[float, float, float], side: int) -> Array:
    """Return `matrix` followed by a transform that maps the square `region` (left, top, side) to `side` pixels."""
    translated_matrix = matrix.copy()
    translated_matrix[:, 2] -= region[:2]
    return translated_matrix * (side / region[2])


def build_square_transform(center: Array, extent: float, side: int, roll: float = 0) -> Array:
    """Return the transform that maps the square of `extent` pixels around `center` to `side` pixels.

    A face with the given `roll` (degrees anticlockwise) is upright in the result.
    """
    matrix = cv2.getRotationMatrix2D((0, 0), -roll, side / extent)
    matrix[:, 2] = side / 2 - matrix[:, :2] @ center
    return matrix


def compute_roll(alignment: Array) -> float:
    """Return the roll of the face that `alignment` makes upright, in degrees anticlockwise from -180 to 180."""
    return math.degrees(math.atan2(alignment[1, 0], alignment[0, 0]))


def compose_transforms(*transforms: Array) -> Array:
    """Return the 2 x 3 transform that is equivalent to applying `transforms` in order."""
    result = transforms[0]
    for transform in transforms[1:]:
        result = transform[:, :2] @ result
        result[:, 2] += transform[:, 2]
    return result


def resize_image(image: Image, scale: float) -> Image:
    """Resize `image` by `scale` without aliasing. Halving is many times faster than an area filter at other ratios."""
    size = (max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = _downsample_by_two(image)
    return image if image.shape[1::-1] == size else cv2.resize(image, size)


def warp_crop(image: Image, matrix: Array, side: int) -> Image:
    """Return the `side` x `side` crop under the similarity transform `matrix`, without aliasing.

    Pixels outside `image` are black.
    """
    scale = math.hypot(matrix[0, 0], matrix[0, 1])
    if scale < _MIN_BILINEAR_SCALE:
        corners = cv2.invertAffineTransform(matrix) @ [[0, side, 0, side], [0, 0, side, side], [1, 1, 1, 1]]
        left, top = np.maximum(corners.min(axis=1) - 1 / scale, 0).astype(int)
        right, bottom = np.maximum(corners.max(axis=1) + 1 / scale, 0).astype(int)
        image = image[top:bottom, left:right]
        linear, translation = matrix[:, :2], matrix @ [left, top, 1]
        while scale < _MIN_BILINEAR_SCALE and min(image.shape[:2]) >= 2:
            image, scale = _downsample_by_two(image), scale * 2
            linear, translation = linear * 2, translation + linear @ [0.5, 0.5]
        if not image.size:
            return np.zeros((side, side, 3), np.uint8)
        matrix = np.column_stack([linear, translation])
    return cv2.warpAffine(image, matrix, (side, side))


def rotate_image(image: Image, roll: float) -> tuple[Image, Array]:
    """Return `image` rotated so that a face with `roll` is upright, and the transform.

    The result is not cropped. It is scaled down so that it has about the same number of pixels as `image`.
    """
    matrix, size = cv2.getRotationMatrix2D((0, 0), -roll, 1), np.array(image.shape[1::-1])
    extent = np.abs(matrix[:, :2]) @ size
    scale = math.sqrt(size.prod() / extent.prod())
    matrix, extent = scale * matrix, np.maximum(scale * extent, 1).round()
    matrix[:, 2] = (extent - 1) / 2 - matrix[:, :2] @ (size - 1) / 2
    return cv2.warpAffine(image, matrix, extent.astype(int).tolist(), borderValue=cv2.mean(image[::8, ::8])), matrix


def normalize_exposure(image: Image, sample: Image | None = None) -> Image:
    """Return `image` with its brightness and contrast raised if they are low, and otherwise unchanged.

    Both are measured on `sample`, or by default in the centre, where a crop has its face. A floating-point image is
    rounded only after the gain is applied.
    """
    brightness_sample, contrast_sample = (
        (_crop_center(image, 3), _crop_center(image, 4)) if sample is None else (sample, sample)
    )
    brightness = max(sum(cv2.mean(brightness_sample)[:3]) / 3, 1)
    contrast = max(float(cv2.meanStdDev(contrast_sample)[1].mean()), 1)
    brightness_gain = min(max(_MIN_BRIGHTNESS / brightness, 1), _MAX_GAIN)
    gain = max(brightness_gain, min(_MIN_CONTRAST / contrast, _MAX_GAIN))
    if gain == 1 and image.dtype == np.uint8:
        return image
    return cv2.addWeighted(image, gain, image, 0, brightness * (brightness_gain - gain), dtype=cv2.CV_8U)


def brighten_shadows(image: Image) -> Image:
    """Return `image` under a square-root tone curve, which brightens dark pixels most."""
    return cv2.LUT(image, np.sqrt(255 * np.arange(256)).astype(np.uint8))


def _crop_center(image: Image, margin_divisor: int) -> Image:
    """Return `image` without a margin of 1 / `margin_divisor` of its size on every side."""
    height, width = image.shape[:2]
    return image[
        height // margin_divisor : -height // margin_divisor, width // margin_divisor : -width // margin_divisor
    ]


def _downsample_by_two(image: Image) -> Image:
    height, width = image.shape[0] // 2, image.shape[1] // 2
    return cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
