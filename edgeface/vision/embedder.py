"""The embedder, which converts aligned face crops to embedding vectors."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock

import numpy as np

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.common.errors import EdgefaceError
from edgeface.inference.loader import NetworkLoader, load_network
from edgeface.inference.onnx_model import create_embedder_model, get_gpu_batch_size
from edgeface.inference.packs import Pack
from edgeface.inference.weights import fetch_tuning, fetch_weights
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS
from edgeface.vision.synthetic_occlusion import get_enrollment_occluder

_EmbeddingFunction = Callable[[Sequence[Image]], Array]


class Embedder:
    """A pack's embedding model. Its raw outputs are called features, and an embedding is their L2-normalised form."""

    def __init__(self, pack: Pack, network_loader: NetworkLoader = load_network) -> None:
        self._spec = pack.manifest.embedder
        self.on_accelerator = on_gpu = pack.device != "cpu" and self._spec.kind == "onnx"
        self.batch_size = (
            get_gpu_batch_size(self._spec) if on_gpu else self._spec.batch
        )  # Number of crops in one model call.
        self._model = (
            _load_onnx(pack, network_loader)
            if self._spec.kind == "onnx"
            else _load_dlib(fetch_weights(pack, self._spec), self._spec.sha256)
        )

    def extract_features(self, crops: Sequence[Image]) -> Array:
        """Return the raw embeddings (crops x dimensions) of one or more crops. A clearer face has a larger norm."""
        batch_size = self.batch_size
        vectors = np.vstack(
            [self._model(crops[offset : offset + batch_size]) for offset in range(0, len(crops), batch_size)]
        )
        if not np.isfinite(vectors).all():
            raise EdgefaceError(f"{self._spec.file}: the embedder's output is not finite")
        return vectors.astype(np.float32)

    def embed(self, crops: Sequence[Image]) -> Array:
        """Return the unit-length embeddings (crops x dimensions) of `crops`."""
        return normalize_vectors(self.extract_features(crops))

    def extract_photo_features(self, crop: Image) -> Array:
        """Return a photo's raw embedding. A photo has only one crop, so it is averaged with its horizontal flip."""
        feature_pair: Array = self.extract_features([crop, np.ascontiguousarray(crop[:, ::-1])])
        return normalize_vectors(normalize_vectors(feature_pair).sum(axis=0)) * float(np.linalg.norm(feature_pair[0]))

    def embed_photo(self, crop: Image) -> Array:
        """Return the unit-length embedding of a photo's `crop`."""
        return normalize_vectors(self.extract_photo_features(crop))

    def embed_occluded(self, crop: Image, unoccluded_embedding: Array) -> Array | None:
        """Return a photo's occluded templates (MAJOR_OCCLUSIONS x dimensions), or None if the pack does not use them.

        Each is the mean of `unoccluded_embedding` and the embedding of `crop` with a synthetic occluder, which matches
        better than either alone.
        """
        if not self._spec.occlusion:
            return None
        return normalize_vectors(
            unoccluded_embedding
            + self.embed([get_enrollment_occluder(occlusion).apply_to_crop(crop) for occlusion in MAJOR_OCCLUSIONS])
        )


def _load_onnx(pack: Pack, network_loader: NetworkLoader) -> _EmbeddingFunction:
    spec = pack.manifest.embedder
    network = network_loader(create_embedder_model(fetch_weights(pack, spec), spec, fetch_tuning(pack)), pack.device)
    return lambda crops: network.run(crops)[0]


@lru_cache(maxsize=1)
def _load_dlib(path: Path, sha256: str) -> _EmbeddingFunction:
    """Load dlib's embedder once for successive jobs. `sha256` is part of the cache key."""
    import dlib  # Imported here, so that a process that holds no model does not load it.

    network, lock = dlib.face_recognition_model_v1(str(path)), Lock()

    def compute_descriptors(crops: Sequence[Image]) -> Array:
        with lock:  # The network stores its activations, so it is not thread-safe.
            return np.array(network.compute_face_descriptor(list(crops)))

    return compute_descriptors
