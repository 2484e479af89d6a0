"""Array type aliases and L2 normalisation."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Image: TypeAlias = NDArray[Any]  # An image is RGB, uint8, of shape (height, width, 3).
Array: TypeAlias = NDArray[Any]


def normalize_vectors(vectors: Array) -> Array:
    """Return `vectors` scaled to unit L2 norm along the last axis."""
    unit_vectors: Array = vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors))[..., None], 1e-12)
    return unit_vectors
