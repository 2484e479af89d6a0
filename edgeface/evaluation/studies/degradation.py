"""Image degradations that simulate the covariates of the sunglasses study (Tian et al.)."""

from collections.abc import Collection

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.face import Face
from edgeface.vision.synthetic_occlusion import add_mask, add_sunglasses
from edgeface.vision.transforms import STANDARD_SIDE, compose_crop_transform, fit_similarity, warp_crop

FACE_SIDE = 224  # The aligned face has this side in the scene, which puts 70 pixels between the eyes.
BLUR_SIGMA = 4.6  # This is in scene pixels.
LOW_RESOLUTION_FACE_SIDE = 37
DARK_GAIN, DARK_NOISE_STD = 0.15, 3  # The noise is in grey levels.
_SCENE_SIDE = 363  # This leaves a border for the detector, and scales to a whole number of pixels at low resolution.


def extract_scene(image: Image, face: Face, layout: Array) -> tuple[Image, Face]:
    """Return a scene in which `face` is upright and of a fixed size, so that blur is comparable across photos."""
    extent = STANDARD_SIDE * _SCENE_SIDE / FACE_SIDE
    origin = (STANDARD_SIDE - extent) / 2
    matrix = compose_crop_transform(fit_similarity(face.points, layout), (origin, origin, extent), _SCENE_SIDE)
    return warp_crop(image, matrix, _SCENE_SIDE), face.apply_transform(matrix)


def degrade_scene(scene: Image, face: Face, layout: Array, covariates: Collection[str], seed: int) -> Image:
    """Return `scene` with `covariates` applied. A given `seed` always produces the same sunglasses and mask."""
    sunglasses_rng, mask_rng, noise_rng = np.random.default_rng(seed).spawn(3)
    if "mask" in covariates:
        scene = add_mask(scene, face.points, layout, "testing", mask_rng)[0]
    if "sunglasses" in covariates:
        scene = add_sunglasses(scene, face.points, "testing", sunglasses_rng)[0]
    if "blur" in covariates:
        scene = cv2.GaussianBlur(scene, (0, 0), BLUR_SIGMA)
    if "lowres" in covariates:
        side = round(_SCENE_SIDE * LOW_RESOLUTION_FACE_SIDE / FACE_SIDE)
        scene = cv2.resize(scene, (side, side), interpolation=cv2.INTER_AREA)
    if "dark" in covariates:
        noise = DARK_NOISE_STD * noise_rng.standard_normal((*scene.shape[:2], 1), np.float32)
        scene = (np.float32(DARK_GAIN) * scene + noise).round().clip(0, 255).astype(np.uint8)
    return scene
