"""The enrolled people's embeddings, from which the gallery index is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgeface.common.arrays import Array


@dataclass(frozen=True)
class TemplateSet:
    """The gallery's templates, with one row for each photo that may be matched. A person's rows are contiguous."""

    person_names: list[str]  # The name of each row's person.
    qualities: Array  # The shape is (photos,).
    embeddings: Array  # The shape is (photos, dimensions).
    revision: int  # The gallery's revision.
    # The result of `quantize_to_int8`, with shape (photos, MAJOR_OCCLUSIONS, dimensions). A photo with none has zeros.
    occluded_embeddings: Array | None = None
    person_ids: Sequence[str] = ()  # The id of each row's person, if the templates come from a gallery.
    cases: Mapping[str, str] = field(default_factory=dict)  # Maps a person's name to their case.

    @classmethod
    def from_embeddings(
        cls, person_names: list[str], qualities: Array, embeddings: Array, occluded_embeddings: Sequence[Array | None]
    ) -> "TemplateSet":
        """Build templates for photos that are in no gallery. `occluded_embeddings` is used only if it has no None."""
        available_embeddings = [embedding for embedding in occluded_embeddings if embedding is not None]
        quantized_embeddings = (
            quantize_to_int8(np.array(available_embeddings))
            if available_embeddings and len(available_embeddings) == len(person_names)
            else None
        )
        return cls(person_names, qualities, embeddings, 0, quantized_embeddings)


def quantize_to_int8(vectors: Array) -> Array:
    """Scale and round each of `vectors` to int8, which changes a cosine similarity by less than 0.001."""
    quantized_vectors: Array = (vectors * (127 / np.abs(vectors).max(axis=-1, keepdims=True))).round().astype(np.int8)
    return quantized_vectors
