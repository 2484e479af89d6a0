"""Per-frame verification that a face is the candidate's, before an annotated copy or excerpt leaves it unblurred."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.recognition.calibration import Calibration, FusedEmbedding, fuse_embeddings
from edgeface.recognition.identity_splitter import SplittingSettings, is_verified_match, prepare_embedding
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face, compute_intersection_over_minimum
from edgeface.vision.quality import Quality, assess_quality

_MIN_BOX_OVERLAP = 0.7  # Minimum intersection over minimum between a face and the box that is verified.
_TIME_TOLERANCE_SECONDS = 1e-3  # A frame's time may differ by this much from its time in the search, due to rounding.


@dataclass(frozen=True, eq=False)
class CandidateReference:
    """A candidate's name, time range and fused embedding in one encounter."""

    name: str
    start: float
    end: float
    fused_embedding: FusedEmbedding


class FaceVerifier:
    """Verifies a face against a candidate's embedding, with the identity splitter's verification threshold.

    The search embeds only a few observations, so someone else may have been at the candidate's position between two.
    """

    def __init__(self, cropper: FaceCropper, embedder: Embedder, calibration: Calibration) -> None:
        self._cropper, self._embedder, self._calibration = cropper, embedder, calibration

    def verify_box(self, reference: CandidateReference, image: Image, time: float, box: Array) -> bool:
        """Return whether `time` is in the range of `reference`, and `box` has exactly one face, which is verified."""
        if not reference.start - _TIME_TOLERANCE_SECONDS <= time <= reference.end + _TIME_TOLERANCE_SECONDS:
            return False
        finder = self._cropper.finder
        faces = [
            face
            for face in finder.detect_in_box(image, box)
            if compute_intersection_over_minimum(face.box, box[None])[0] >= _MIN_BOX_OVERLAP
        ]
        return len(faces) == 1 and self.verify_face(reference.fused_embedding, image, faces[0])

    def compute_reference_embedding(self, crops: Sequence[Image], quality: Quality) -> FusedEmbedding:
        """Return the fused embedding of a sighting's stored `crops`, which all have approximately `quality`."""
        vectors = [
            prepare_embedding(self._calibration, quality, features)[1]
            for features in self._embedder.extract_features(crops)
        ]
        return fuse_embeddings(
            np.array(vectors), np.full(len(vectors), quality.score), [quality.occlusion] * len(vectors)
        )

    def verify_face(self, reference_embedding: FusedEmbedding, image: Image, face: Face) -> bool:
        """Return whether `face` is usable and is verified to be of the person in `reference_embedding`."""
        quality = assess_quality(image, face, self._cropper.finder.detector.layout)[0]
        quality, crop = self._cropper.crop_and_check_occlusion(image, face, quality)
        if not quality.is_usable:
            return False
        quality, vector = prepare_embedding(self._calibration, quality, self._embedder.extract_features([crop])[0])
        return is_verified_match(self._calibration, reference_embedding, quality, vector, SplittingSettings())
