"""The interfaces that recognition requires of an embedder and of a gallery index."""

from collections.abc import Sequence
from typing import Protocol

from edgeface.common.arrays import Array, Image
from edgeface.recognition.calibration import Calibration, FusedEmbedding
from edgeface.recognition.events import Candidate, GalleryState


class FaceEmbedder(Protocol):
    """Converts aligned face crops to raw embeddings."""

    on_accelerator: bool  # If true, one call for several crops takes little longer than a call for one.

    def extract_features(self, crops: Sequence[Image]) -> Array:
        """Return the raw embeddings of video crops, with shape (crops, dimensions)."""

    def extract_photo_features(self, crop: Image) -> Array:
        """Return the raw embedding of a photo's crop, with shape (dimensions,)."""


class SearchIndex(Protocol):
    """A search index over one immutable version of the gallery."""

    calibration: Calibration
    state: GalleryState
    version: int  # This differs between any two indexes that one process builds.

    def search(self, probe: FusedEmbedding) -> list[Candidate]:
        """Return the closest people, best first, with the false-alert rates of an undivided budget."""
