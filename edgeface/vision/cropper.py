"""Extraction of the embedder's aligned face crop from an image."""

from collections.abc import Sequence

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.inference.packs import Pack
from edgeface.vision.detectors import Detector, load_detector
from edgeface.vision.face import Face
from edgeface.vision.face_finder import FaceFinder
from edgeface.vision.occlusion import detect_occlusions
from edgeface.vision.quality import Quality
from edgeface.vision.transforms import (
    compose_crop_transform,
    compose_transforms,
    fit_similarity,
    normalize_exposure,
    warp_crop,
)


class FaceCropper:
    """Makes aligned crops in the format of a pack's embedder. `finder` holds the pack's detector."""

    def __init__(self, pack: Pack, detector: Detector | None = None) -> None:
        self.finder = FaceFinder(detector or load_detector(pack), pads_photos=pack.device == "cuda")
        self._spec = pack.manifest.embedder

    def crop_face(self, image: Image, face: Face) -> Image:
        """Return the aligned face at the embedder's input size, with low brightness or contrast corrected."""
        return normalize_exposure(self.warp_face(image, face.points))

    def warp_face(self, image: Image, points: Array, *to_landmark_space: Array) -> Image:
        """Return the aligned face without exposure correction.

        If `points` are in another image's coordinates, `to_landmark_space` is the transform from `image` to that image.
        """
        alignment = compose_crop_transform(
            fit_similarity(points, self.finder.detector.layout), self._spec.region, self._spec.size
        )
        return warp_crop(image, compose_transforms(*to_landmark_space, alignment), self._spec.size)

    @staticmethod
    def average_crops(raw_crops: Sequence[Image], weights: Array) -> Image:
        """Return the weighted mean of several results of `warp_face`, with its exposure corrected."""
        normalized_weights = (weights / weights.sum()).astype(np.float32)
        return normalize_exposure(np.einsum("n,nhwc->hwc", normalized_weights, np.array(raw_crops, np.float32)))

    def crop_and_check_occlusion(self, image: Image, face: Face, quality: Quality) -> tuple[Quality, Image]:
        """Return `quality` adjusted for any sunglasses, mask or hat, and the aligned crop."""
        crop = self.crop_face(image, face)
        return quality.apply_occlusions(detect_occlusions(crop)) if self._spec.occlusion else quality, crop
