"""Classification of the occluded regions of an aligned face, from the intensity and texture of its patches.

The use of patches comes from Anavrta (Dhamecha et al.). A small network, which training/occlusion.py trains, classifies
all the patches jointly in a fraction of a millisecond.
"""

from typing import Literal, TypeAlias

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.inference.weights import load_built_in_arrays

FaceRegion: TypeAlias = Literal["eyes", "mouth", "forehead"]
FACE_REGIONS: tuple[FaceRegion, ...] = ("eyes", "mouth", "forehead")
# Occlusion of these regions hides enough of the face to need separate templates and statistics.
MAJOR_OCCLUSIONS: tuple[FaceRegion, ...] = ("eyes", "mouth")
_MIN_DOUBLE_OCCLUSION_LOGIT = 6.0  # Both major occlusions need this logit to be reported together, as that is unusable.
_FACE_SLICE = np.s_[16:112, 20:92]  # The rows and columns of the standard aligned face that are classified.
_SKIN_PATCH_SLICE = np.s_[2:8, 2:7]  # The rows and columns of the patch grid that give the face's reference values.
_PATCH_GRID_SIZE = (9, 12)  # The order is (columns, rows).


def compute_patch_features(crop: Image) -> Array:
    """Return the network's input: each patch's intensity, colour and edge strength, relative to the face's mean."""
    face = cv2.resize(cv2.resize(crop, (112, 112))[_FACE_SLICE], (36, 48), interpolation=cv2.INTER_AREA).astype(
        np.float32
    )
    red, green, blue = cv2.split(cv2.log(face + 12))
    intensity = (red + green + blue) / 3
    edges = [np.abs(cv2.Sobel(intensity, -1, *direction)) for direction in ((1, 0), (0, 1))]
    channels = cv2.merge([intensity, 2 * (red - blue), 4 * (red - green), *edges])
    patches = channels.reshape(_PATCH_GRID_SIZE[1], 4, _PATCH_GRID_SIZE[0], 4, -1).sum(axis=1).sum(axis=2) / 16
    patches[..., 3:] = np.log(patches[..., 3:] + 0.1)
    skin_mean = patches[_SKIN_PATCH_SLICE].mean(axis=(0, 1))
    return np.concatenate([(patches - skin_mean).ravel(), skin_mean[1:]])


def detect_occlusions(crop: Image) -> tuple[FaceRegion, ...]:
    """Return the regions of the aligned face `crop` that sunglasses, a mask or a hat occlude."""
    weights = load_built_in_arrays("occlusion.npz")
    hidden = np.maximum(np.einsum("f,fh->h", compute_patch_features(crop), weights["first"]) + weights["first_bias"], 0)
    logits = hidden @ weights["second"] + weights["second_bias"]
    if logits[weaker_index := logits[: len(MAJOR_OCCLUSIONS)].argmin()] < _MIN_DOUBLE_OCCLUSION_LOGIT:
        logits[weaker_index] = 0
    return tuple(region for region, logit in zip(FACE_REGIONS, logits, strict=True) if logit > 0)
