"""Extraction of the face data that scoring methods use, with edgeface's own alignment, quality and embedding stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality, assess_quality
from edgeface.vision.transforms import compose_crop_transform, fit_similarity, warp_crop

# This region of the standard aligned face spans forehead to chin, with the eyes in the second of five patch rows.
_GRAY_CROP_REGION, _GRAY_CROP_SIDE = (11.0, 25.0, 90.0), 120


@dataclass(frozen=True, eq=False)
class EmbeddedFace:
    """A labelled face from one image, with all the data that any scoring method needs."""

    person: str
    quality: Quality
    embedding: Array
    gray_crop: Array  # The baselines use this aligned greyscale face.
    landmarks: Array  # These are in the coordinates of `gray_crop`.
    embedding_norm: float = 1  # This is the L2 norm of the model's output, before normalisation.
    occluded_templates: Array | None = None  # Only an enrolled photo has these.


@dataclass(frozen=True)
class FaceExtractor:
    """Aligns, assesses and embeds faces for a study."""

    cropper: FaceCropper
    embedder: Embedder
    include_occluded: bool = False  # This adds occluded templates, which only edgeface's own search uses.

    def extract_template(self, person: str, image: Image, face: Face) -> EmbeddedFace:
        """Process `face` in the same way as `enroll`."""
        quality, crop = self._assess_and_crop(image, face)
        embedding = self.embedder.embed_photo(crop)
        occluded_templates = self.embedder.embed_occluded(crop, embedding) if self.include_occluded else None
        return EmbeddedFace(
            person, quality, embedding, *self.extract_gray_crop(image, face), occluded_templates=occluded_templates
        )

    def extract_probe(self, person: str, image: Image, face: Face) -> EmbeddedFace:
        """Process `face` in the same way as `identify`."""
        quality, crop = self._assess_and_crop(image, face)
        return self._build_probe(person, image, face, quality, self.embedder.extract_photo_features(crop))

    def extract_probe_batch(self, person: str, images_and_faces: Sequence[tuple[Image, Face]]) -> list[EmbeddedFace]:
        """Embed several faces in one batch, without their mirror images."""
        qualities, crops = zip(
            *(self._assess_and_crop(*image_and_face) for image_and_face in images_and_faces), strict=True
        )
        return [
            self._build_probe(person, *image_and_face, quality, features)
            for image_and_face, quality, features in zip(
                images_and_faces, qualities, self.embedder.extract_features(crops), strict=True
            )
        ]

    def extract_gray_crop(self, image: Image, face: Face) -> tuple[Array, Array]:
        """Return the aligned greyscale crop that the baselines use, and the landmarks in it."""
        matrix = compose_crop_transform(
            fit_similarity(face.points, self.cropper.finder.detector.layout), _GRAY_CROP_REGION, _GRAY_CROP_SIDE
        )
        return cv2.cvtColor(warp_crop(image, matrix, _GRAY_CROP_SIDE), cv2.COLOR_RGB2GRAY), face.apply_transform(
            matrix
        ).points

    def _build_probe(self, person: str, image: Image, face: Face, quality: Quality, features: Array) -> EmbeddedFace:
        return EmbeddedFace(
            person,
            quality,
            normalize_vectors(features),
            *self.extract_gray_crop(image, face),
            float(np.linalg.norm(features)),
        )

    def _assess_and_crop(self, image: Image, face: Face) -> tuple[Quality, Image]:
        return self.cropper.crop_and_check_occlusion(
            image, face, assess_quality(image, face, self.cropper.finder.detector.layout)[0]
        )
