"""Synthetic occlusion: sunglasses and masks drawn on a face from its landmarks.

Enrolment, fitting and testing use disjoint styles, so that a model cannot pass a test by memorising a drawing.
Lengths and positions are in pixels of the standard aligned face.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.detectors import YuNet
from edgeface.vision.transforms import STANDARD_SIDE, compose_crop_transform, fit_similarity

StylePurpose: TypeAlias = Literal["enrolment", "fitting", "testing"]
_Color: TypeAlias = tuple[int, int, int]

# The canvas covers this square (left, top, side) of the standard aligned face, at this many pixels a side.
_CANVAS_REGION, _CANVAS_SIDE = (-24.0, -8.0, 160.0), 320
_GRID_X, _GRID_Y = np.meshgrid(
    *(
        start + np.arange(_CANVAS_SIDE, dtype=np.float32) * _CANVAS_REGION[2] / _CANVAS_SIDE
        for start in _CANVAS_REGION[:2]
    )
)
_CENTER_X, _EYE_Y, _HALF_EYE_DISTANCE = 56.0, 51.6, 17.6


@dataclass(frozen=True)
class SunglassesStyle:
    """The shape and colours of a pair of sunglasses."""

    half_width: float  # Half the width of one lens.
    half_height: float
    squareness: float  # The superellipse exponent of a lens. 2 is an ellipse.
    droop: float  # Downward skew of a lens's outer edge. A negative value skews it upwards.
    rim_width: float
    lens_color: _Color
    frame_color: _Color


@dataclass(frozen=True)
class MaskStyle:
    """The shape, pattern and colours of a face mask."""

    peak_height: float  # Height of the top edge above the nose tip.
    cheek_y: float  # The y coordinate at which the top edge meets the cheeks.
    half_width: float
    chin_y: float
    squareness: float  # The superellipse exponent of the lower outline. 2 is an ellipse, and less is pointed.
    pattern: Literal["plain", "pleats", "seam", "stripes", "dots", "checks", "blotches"]
    colors: tuple[_Color, ...]


SUNGLASSES_STYLES: dict[StylePurpose, dict[str, SunglassesStyle]] = {
    "enrolment": {
        "wayfarer": SunglassesStyle(15.5, 11.5, 3.2, -0.15, 2.2, (14, 14, 16), (10, 10, 10)),
        "oval": SunglassesStyle(15.0, 10.5, 2.0, 0.0, 1.2, (38, 26, 18), (70, 45, 25)),
    },
    "fitting": {
        "round": SunglassesStyle(13.5, 13.0, 2.0, 0.0, 1.0, (16, 30, 22), (150, 150, 155)),
        "rectangle": SunglassesStyle(15.5, 10.0, 5.0, 0.0, 1.8, (24, 24, 30), (35, 35, 45)),
        "cat-eye": SunglassesStyle(16.0, 11.5, 2.4, -0.4, 2.4, (34, 18, 30), (110, 25, 35)),
        "shield": SunglassesStyle(19.5, 13.0, 4.0, 0.1, 0.8, (70, 75, 85), (20, 20, 20)),
    },
    "testing": {
        "aviator": SunglassesStyle(15.5, 12.5, 2.5, 0.35, 0.8, (26, 32, 26), (175, 150, 90)),
        "oversized": SunglassesStyle(16.5, 15.0, 3.0, 0.1, 2.6, (30, 18, 14), (28, 18, 14)),
        "wraparound": SunglassesStyle(18.0, 10.0, 2.8, -0.25, 1.6, (10, 12, 14), (25, 25, 28)),
        "mirrored": SunglassesStyle(15.0, 12.0, 3.8, 0.15, 1.8, (30, 70, 120), (190, 190, 190)),
    },
}
MASK_STYLES: dict[StylePurpose, dict[str, MaskStyle]] = {
    "enrolment": {
        "surgical": MaskStyle(10, 68, 38, 120, 2.6, "pleats", ((150, 195, 225),)),
        "cloth": MaskStyle(9, 70, 37, 118, 2.2, "plain", ((25, 25, 28), (225, 225, 225))),
    },
    "fitting": {
        "cup": MaskStyle(12, 76, 33, 118, 2.0, "plain", ((235, 232, 220), (120, 120, 125))),
        "pleated": MaskStyle(8, 66, 39, 121, 3.0, "pleats", ((160, 210, 195), (230, 235, 240), (130, 170, 215))),
        "striped": MaskStyle(10, 69, 38, 119, 2.3, "stripes", ((40, 55, 110), (170, 50, 50))),
        "dotted": MaskStyle(11, 71, 37, 120, 2.4, "dots", ((45, 45, 50), (215, 150, 170))),
    },
    "testing": {
        "folded": MaskStyle(13, 73, 36, 122, 1.7, "seam", ((240, 240, 238), (35, 35, 40), (175, 205, 230))),
        "checked": MaskStyle(9, 67, 38, 119, 2.5, "checks", ((70, 90, 80), (150, 60, 55))),
        "printed": MaskStyle(10, 70, 38, 120, 2.1, "blotches", ((190, 200, 225), (95, 100, 65))),
        "bandana": MaskStyle(8, 65, 41, 140, 1.3, "blotches", ((160, 30, 35), (30, 40, 85))),
    },
}


def add_sunglasses(image: Image, points: Array, purpose: StylePurpose, rng: np.random.Generator) -> tuple[Image, Array]:
    """Return a copy of `image` with sunglasses of a random style, and each pixel's occlusion from 0 to 1."""
    style = list(SUNGLASSES_STYLES[purpose].values())[rng.integers(len(SUNGLASSES_STYLES[purpose]))]
    canvas, scale, y_offset = _Canvas(), rng.uniform(0.95, 1.08), rng.uniform(0.5, 2.5)
    outline = _compute_superellipse(np.linspace(0, 2 * np.pi, 64), style.squareness)
    lower_edge: Array = np.maximum(outline[:, 1], 0.3)
    droop: Array = style.droop * outline[:, 0] * lower_edge
    outline[:, 1] += droop
    lens = outline * scale * [style.half_width, style.half_height] + [_HALF_EYE_DISTANCE + 1, _EYE_Y + y_offset]
    # The top of a lens reflects the sky, and the lens is slightly transparent.
    lens_color = np.array(style.lens_color) * rng.uniform(0.7, 1.4) + rng.uniform(0, 30) * _make_vertical_gradient(
        58, 38
    )
    opacity, hinge_y = rng.uniform(0.92, 1), _EYE_Y + y_offset - 0.45 * style.half_height
    canvas.draw_polyline(
        np.array([[_CENTER_X - 6, hinge_y], [_CENTER_X + 6, hinge_y]]), style.rim_width + 0.6, style.frame_color
    )
    for side in (-1, 1):
        arm = np.array([[lens[:, 0].max(), hinge_y], [lens[:, 0].max() + 6, hinge_y - 1]])
        canvas.fill_polygon(lens * [side, 1] + [_CENTER_X, 0], lens_color, opacity)
        for polyline in (lens, arm):
            canvas.draw_polyline(polyline * [side, 1] + [_CENTER_X, 0], style.rim_width, style.frame_color)
    eye_layout = np.array([[_CENTER_X - _HALF_EYE_DISTANCE, _EYE_Y], [_CENTER_X + _HALF_EYE_DISTANCE, _EYE_Y]])
    return canvas.composite_onto(image, fit_similarity(points[:2], eye_layout))


def add_mask(
    image: Image, points: Array, layout: Array, purpose: StylePurpose, rng: np.random.Generator
) -> tuple[Image, Array]:
    """Return a copy of `image` with a mask of a random style, and each pixel's occlusion from 0 to 1.

    `layout` is that of the detector that produced `points`.
    """
    style = list(MASK_STYLES[purpose].values())[rng.integers(len(MASK_STYLES[purpose]))]
    canvas, alignment = _Canvas(), fit_similarity(points, layout)
    nose_x = float(np.clip((alignment @ [*points[2], 1])[0], 40, 72))
    center_x = _CENTER_X - 0.6 * (nose_x - _CENTER_X)  # A yawed head shows more of the cheek opposite the nose.
    half_width, cheek_y = style.half_width * rng.uniform(0.97, 1.06), style.cheek_y + rng.uniform(-2, 2)
    bottom_edge = _compute_superellipse(np.linspace(0, np.pi, 40), style.squareness) * [
        half_width,
        style.chin_y - cheek_y,
    ] + [center_x, cheek_y]
    top_x = np.linspace(center_x - half_width, center_x + half_width, 30)
    height_profile = np.interp(top_x, [top_x[0], nose_x - 5, nose_x + 5, top_x[-1]], [0, 1, 1, 0]) ** 1.3
    top_edge = np.column_stack(
        [top_x, cheek_y - height_profile * (cheek_y - 71.7 + style.peak_height + rng.uniform(-2, 2))]
    )
    color = np.array(style.colors[rng.integers(len(style.colors))]) + rng.uniform(-15, 15, 3)
    for side in (-1, 1):
        strap = [[center_x + side * (half_width - 1), cheek_y + 1], [center_x + side * (half_width + 6), cheek_y - 9]]
        canvas.draw_polyline(np.array(strap), 1, color)
    fold_noise = cv2.resize(rng.normal(1, 0.05, (14, 9)), (_CANVAS_SIDE, _CANVAS_SIDE), interpolation=cv2.INTER_CUBIC)
    shading = (1 - 0.3 * ((_GRID_X - nose_x) / 40) ** 2).clip(0.5) * fold_noise
    texture = (
        _render_mask_texture(style, color, nose_x, rng)
        * shading[..., None]
        * (0.75 + 0.25 * _make_vertical_gradient(125, 75))
    )
    canvas.fill_polygon(np.vstack([bottom_edge, top_edge]), texture)
    return canvas.composite_onto(image, alignment)


@dataclass(frozen=True, eq=False)
class Occluder:
    """A pre-rendered overlay for the standard aligned face. Applying it is many times faster than drawing it again."""

    premultiplied_color: Array
    opacity: Array

    @classmethod
    def from_region(cls, region: str, layout: Array, purpose: StylePurpose, rng: np.random.Generator) -> "Occluder":
        """Render sunglasses if `region` is "eyes", and otherwise a mask."""
        background = np.full((STANDARD_SIDE, STANDARD_SIDE, 3), (230, 220, 210), np.uint8)
        if region == "eyes":
            composite, occlusion = add_sunglasses(background, layout, purpose, rng)
        else:
            composite, occlusion = add_mask(background, layout, layout, purpose, rng)
        return cls(composite - background * (1 - occlusion[..., None]), occlusion[..., None])

    def apply_to_crop(self, crop: Image) -> Image:
        """Return a copy of the aligned `crop` with this overlay, matched to the crop's illumination."""
        color, opacity = (cv2.resize(layer, crop.shape[:2]) for layer in (self.premultiplied_color, self.opacity))
        illumination = min(float(np.sort(crop[::4, ::4], axis=None)[-crop.size // 320]) / 220, 1)
        composite: Image = (crop * (1 - opacity[..., None]) + illumination * color).clip(0, 255).astype(np.uint8)
        return composite


@cache
def get_enrollment_occluder(region: str) -> Occluder:
    """Return the fixed overlay from which every photo's occluded template for `region` is made."""
    return Occluder.from_region(region, YuNet.layout, "enrolment", np.random.default_rng(1))


def _make_vertical_gradient(start_y: float, end_y: float) -> Array:
    """Return a linear gradient over the canvas rows, from 0 at `start_y` to 1 at `end_y`."""
    gradient: Array = ((_GRID_Y[:, :1, None] - start_y) / (end_y - start_y)).clip(0, 1)
    return gradient


def _compute_superellipse(angles: Array, squareness: float) -> Array:
    """Return the points (n x 2) at `angles`, in radians, on the unit superellipse with the exponent `squareness`."""
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outline: Array = np.sign(circle) * np.abs(circle) ** (2 / squareness)
    return outline


def _render_mask_texture(style: MaskStyle, color: Array, nose_x: float, rng: np.random.Generator) -> Array:
    """Return a canvas-sized RGB texture of `style.pattern` on the base `color`."""
    period = rng.uniform(6, 11)
    # The quadratic term curves the pattern over the face.
    x, y = (_GRID_X - nose_x) / period, (_GRID_Y + 0.006 * (_GRID_X - nose_x) ** 2) / period
    pattern_color = np.where(color.mean() < 128, 0.4 * color + 130, 0.45 * color)
    patterns: dict[str, Callable[[], Array]] = {
        "plain": lambda: 0 * x,
        "pleats": lambda: 0.35 * (y % 1) ** 3,
        "seam": lambda: 0.3 * np.exp(-((8 * x) ** 2)) + 0.08 * (x > 0),
        "stripes": lambda: (x + y) % 1 < 0.35,
        "dots": lambda: np.hypot(x % 1 - 0.5, y % 1 - 0.5) < 0.22,
        "checks": lambda: 0.4 * (x % 1 < 0.3) + 0.4 * (y % 1 < 0.3),
        "blotches": lambda: cv2.resize(rng.normal(size=(40, 40)), x.shape, interpolation=cv2.INTER_CUBIC) > 0.6,
    }
    texture: Array = color + patterns[style.pattern]()[..., None] * (pattern_color - color)
    return texture


class _Canvas:
    """A transparent layer over the standard aligned face, with premultiplied alpha."""

    def __init__(self) -> None:
        self._color = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE, 3), np.float32)
        self._opacity = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE), np.float32)

    def fill_polygon(self, outline: Array, color: Array | _Color, opacity: float = 1) -> None:
        stencil = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE), np.uint8)
        cv2.fillPoly(stencil, [self._to_fixed_point(outline)], 255, cv2.LINE_AA, 4)
        self._blend_stencil(stencil, color, opacity)

    def draw_polyline(self, points: Array, width: float, color: Array | _Color) -> None:
        stencil = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE), np.uint8)
        cv2.polylines(
            stencil,
            [self._to_fixed_point(points)],
            False,
            255,
            round(width * _CANVAS_SIDE / _CANVAS_REGION[2]),
            cv2.LINE_AA,
            4,
        )
        self._blend_stencil(stencil, color, 1)

    def composite_onto(self, image: Image, alignment: Array) -> tuple[Image, Array]:
        """Return a copy of `image` with this layer over the face that `alignment` aligns, and each pixel's occlusion.

        The layer is matched to the face's illumination.
        """
        to_image = cv2.invertAffineTransform(compose_crop_transform(alignment, _CANVAS_REGION, _CANVAS_SIDE))
        corners = to_image @ [[0, _CANVAS_SIDE, 0, _CANVAS_SIDE], [0, 0, _CANVAS_SIDE, _CANVAS_SIDE], [1, 1, 1, 1]]
        left, top = corners.min(axis=1).clip(0).astype(int)
        right, bottom = corners.max(axis=1).clip(0).astype(int)
        composite, occlusion_map = image.copy(), np.zeros(image.shape[:2], np.float32)
        if not (region := composite[top:bottom, left:right]).size:
            return composite, occlusion_map
        to_image[:, 2] -= left, top
        sigma = 0.6 / min(math.hypot(*to_image[0, :2]), 1)  # The layer must be no sharper than the image's pixels.
        color, opacity = (
            cv2.warpAffine(cv2.GaussianBlur(layer, (0, 0), sigma), to_image, region.shape[1::-1])
            for layer in (self._color, self._opacity)
        )
        skin_color = cv2.mean(region, (opacity > 0.5).astype(np.uint8))[:3]
        if max(skin_color) - min(skin_color) < 1:  # The image is greyscale.
            color[:] = color.mean(axis=2, keepdims=True)
        illumination = min(float(np.percentile(region[::4, ::4], 95)) / 220, 1)
        region[:] = (region * (1 - opacity[..., None]) + illumination * color).round().clip(0, 255)
        occlusion_map[top:bottom, left:right] = opacity.clip(0, 1)
        return composite, occlusion_map

    def _to_fixed_point(self, points: Array) -> Array:
        """Convert aligned-face `points` to integer canvas coordinates, in sixteenths of a pixel."""
        canvas_points: Array = (
            ((points - _CANVAS_REGION[:2]) * 16 * _CANVAS_SIDE / _CANVAS_REGION[2]).round().astype(np.int32)
        )
        return canvas_points

    def _blend_stencil(self, stencil: Array, color: Array | _Color, opacity: float) -> None:
        """Alpha-blend `color` into the layer, with the coverage (0 to 255) in `stencil`."""
        left, top, width, height = cv2.boundingRect(stencil)
        box = np.s_[top : top + height, left : left + width]
        alpha = stencil[box] * np.float32(opacity / 255)
        self._color[box] += alpha[..., None] * (np.broadcast_to(color, self._color.shape)[box] - self._color[box])
        self._opacity[box] += alpha * (1 - self._opacity[box])
