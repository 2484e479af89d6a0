"""The margin-based classification losses of the BWCFace study, for autograd arrays or PyTorch tensors."""

import math
from types import ModuleType
from typing import Any

from edgeface.common.options import Loss

# ArcFace adds its margin to the angle in radians, CosFace subtracts from the cosine, and SphereFace scales the angle.
_ARCFACE_MARGIN, _COSFACE_MARGIN, _SPHEREFACE_MARGIN = 0.5, 0.35, 1.35


def apply_margin(target_cosines: Any, loss: Loss, array_module: ModuleType) -> Any:
    """Return `target_cosines` reduced by the margin of `loss`. `softmax` and `adacos` have no margin."""
    if loss == "cosface":
        return target_cosines - _COSFACE_MARGIN
    if loss not in ("arcface", "sphereface"):
        return target_cosines
    angles = array_module.arccos(array_module.clip(target_cosines, -0.9999, 0.9999))
    return array_module.cos(angles + _ARCFACE_MARGIN if loss == "arcface" else _SPHEREFACE_MARGIN * angles)


def compute_adacos_scale(mean_negative_sum: float, median_cosine: float) -> float:
    """Return the AdaCos logit scale for the current scores.

    `mean_negative_sum` is the sum of exp(scale * cosine) over the non-target classes, averaged over the probes.
    """
    return max(math.log(mean_negative_sum) / max(math.sqrt(0.5), median_cosine), 1)
