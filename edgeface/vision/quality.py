"""Face quality assessment: how reliably one observation of a face can distinguish between people."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.vision.face import Face
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS, FaceRegion
from edgeface.vision.transforms import STANDARD_SIDE, compose_crop_transform, fit_similarity, warp_crop

MIN_USABLE_QUALITY = 0.15  # Below this quality, a person scores no higher against their own photo than strangers do.
GOOD_QUALITY = 0.6  # An observation of at least this quality has little noise.
_OCCLUSION_FACTORS = {"eyes": 0.65, "mouth": 0.7, "forehead": 0.95}  # Quality is multiplied by these if occluded.
_INNER_FACE_REGION = (
    20.0,
    28.0,
    72.0,
)  # The square (left, top, side) from brows to mouth in the standard aligned face.
_PATCH_SIDE = 48  # Side of the measured patch, in pixels.


class SigmoidCurve(NamedTuple):
    """A log-logistic curve from 0 to 1 that is 0.5 at `midpoint`. It decreases if `steepness` is negative."""

    midpoint: float
    steepness: float

    def evaluate(self, value: float) -> float:
        return float(1 / (1 + (self.midpoint / max(value, 1e-6)) ** self.steepness))


class QualityMeasures(NamedTuple):
    """The raw measurements of one observation. The field names are the keys of `QUALITY_CURVES`."""

    size: float  # Number of source image pixels across the aligned face.
    sharpness: float  # Ratio of fine detail to coarse shading.
    pose: float  # RMS distance of the landmarks from a frontal face's, in aligned pixels. 8 is about 60 degrees.
    contrast: float  # Contrast of the facial features, in grey levels.
    signal_to_noise: float  # Ratio of `contrast` to pixel noise.
    confidence: float  # The detector's confidence, as odds.
    upright: float  # Probability that the aligned face is upright.


# These curves map each measure to a score. They are fitted to same-person scores on degraded and yawed photos
# (training/quality.py), except for "upright" and "sharpness". Those photos have little defocus, so the sharpness curve
# is set where recognition is known to fail.
QUALITY_CURVES = {
    "size": SigmoidCurve(37, 2.1),
    "sharpness": SigmoidCurve(0.19, 8),
    "pose": SigmoidCurve(12.7, -4),
    "contrast": SigmoidCurve(0.85, 2.35),
    "signal_to_noise": SigmoidCurve(0.4, 4.5),
    "confidence": SigmoidCurve(4.8, 2.25),
    "upright": SigmoidCurve(0.4, 4),
}
# Each reason maps to (measures, threshold), and is reported when the product of those measures' scores is below the
# threshold. Yaw has the highest threshold because it is noticeable before it reduces accuracy.
_REASON_RULES = {
    "small": (["size"], 0.7),
    "blurred": (["sharpness"], 0.7),
    "turned": (["pose"], 0.9),
    "exposure": (["contrast", "signal_to_noise"], 0.85),
    "landmarks": (["confidence", "upright"], 0.7),
}


@dataclass(frozen=True)
class Quality:
    """An observation's quality score, and the defects that lowered it."""

    score: float  # The range is 0 to 1.
    reasons: tuple[str, ...]  # Names of the defects, most severe first.

    @property
    def is_usable(self) -> bool:
        return self.score >= MIN_USABLE_QUALITY

    @property
    def occlusion(self) -> FaceRegion | None:
        """The first of `MAJOR_OCCLUSIONS` that `reasons` reports, if any."""
        return next((region for region in MAJOR_OCCLUSIONS if f"{region}_covered" in self.reasons), None)

    def apply_occlusions(self, regions: tuple[FaceRegion, ...]) -> "Quality":
        """Return this quality adjusted for the occluded `regions`. A face that shows only a forehead is unusable."""
        score = self.score * math.prod(_OCCLUSION_FACTORS[region] for region in regions)
        score = min(score, MIN_USABLE_QUALITY / 2) if set(MAJOR_OCCLUSIONS) <= set(regions) else score
        major_reasons, minor_reasons = (
            [f"{region}_covered" for region in regions if (region in MAJOR_OCCLUSIONS) == is_major]
            for is_major in (True, False)
        )
        return Quality(score, (*major_reasons, *self.reasons, *minor_reasons))


def assess_quality(image: Image, face: Face, layout: Array) -> tuple[Quality, Array]:
    """Return the quality of `face`, and a unit vector of its coarse appearance for detecting a sudden change."""
    measures, appearance = measure_face(image, face, layout)
    scores = {name: QUALITY_CURVES[name].evaluate(value) for name, value in measures._asdict().items()}
    factors = {reason: math.prod(scores[name] for name in names) for reason, (names, _) in _REASON_RULES.items()}
    reasons = [name for name in sorted(factors, key=factors.__getitem__) if factors[name] < _REASON_RULES[name][1]]
    return Quality(math.prod(factors.values()), tuple(reasons)), appearance


def measure_face(image: Image, face: Face, layout: Array) -> tuple[QualityMeasures, Array]:
    """Return the quality measures of `face`, and its coarse appearance vector. `layout` is the detector's."""
    alignment = fit_similarity(face.points, layout)
    patch = warp_crop(image, compose_crop_transform(alignment, _INNER_FACE_REGION, _PATCH_SIDE), _PATCH_SIDE)
    gray = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY).astype(np.float32)
    scale_space = [gray, *(cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (0.7, 1.4, 2.8, 5.6))]
    bands = [finer - coarser for finer, coarser in pairwise(scale_space)]
    noise, feature_contrast = (cv2.norm(band) / _PATCH_SIDE + 1e-3 for band in bands[::2])
    # The border is excluded because blurring reflects the patch there, and that artefact would count as detail.
    detail, shading = (cv2.norm(band[5:-5, 5:-5]) + 1e-3 for band in bands[1::2])

    aligned_points = face.points @ alignment[:, :2].T + alignment[:, 2]
    measures = QualityMeasures(
        size=STANDARD_SIDE / max(math.hypot(*alignment[0, :2]), 1e-3),
        sharpness=detail / shading,
        pose=float(np.linalg.norm(aligned_points - layout)) / math.sqrt(len(layout)),
        contrast=feature_contrast,
        signal_to_noise=feature_contrast / noise,
        confidence=face.confidence / max(1 - face.confidence, 0.01),
        upright=face.upright_probability,
    )
    return measures, normalize_vectors((scale_space[2] - scale_space[4])[::2, ::2].ravel())


def estimate_yaw(points: Array) -> float:
    """Estimate yaw from landmarks (5 x 2) as the nose's offset along the eye line, in interocular distances."""
    eye_line, nose_offset = points[1] - points[0], points[2] - (points[0] + points[1]) / 2
    return float(nose_offset @ eye_line / max(eye_line @ eye_line, 1))
