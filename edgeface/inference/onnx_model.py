"""The backend-independent description of an ONNX model: its preprocessing, input shapes and output layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import InputError
from edgeface.inference.packs import EmbedderSpec, Pack
from edgeface.inference.weights import fetch_tuning, fetch_weights

BatchShape: TypeAlias = tuple[int, int, int]  # The axes are (batch size, height, width).
_GPU_BATCH_SIZE = 16


class Network(Protocol):
    """A model that is loaded on a backend."""

    def run(self, images: Sequence[Image]) -> list[Array]:
        """Run inference on equally sized `images`, from any thread. Return one array per head, one row per image."""


@dataclass(frozen=True)
class ShapeProfile:
    """A range of input shapes. A GPU reserves memory for `max_shape`, and tunes its kernels for `opt_shape`."""

    min_shape: BatchShape
    opt_shape: BatchShape
    max_shape: BatchShape


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX file, with its input preprocessing and the layout of its outputs."""

    role: Literal["detector", "embedder"]
    path: Path
    profiles: tuple[ShapeProfile, ...]  # The first profile that fits an input is used.
    channel_order: Literal["rgb", "bgr"]
    mean: float = 0
    std: float = 1
    head_count: int = 1  # A head is one kind of output, such as scores or boxes.
    level_count: int = 1  # Each head has this many consecutive graph outputs.
    tuning_path: Path | None = None

    @property
    def output_count(self) -> int:
        return self.head_count * self.level_count

    def select_profile(self, image: Image) -> ShapeProfile:
        """Return the first shape profile that fits the size of `image`."""
        height, width = image.shape[:2]
        for profile in self.profiles:
            if (
                profile.min_shape[1] <= height <= profile.max_shape[1]
                and profile.min_shape[2] <= width <= profile.max_shape[2]
            ):
                return profile
        raise InputError(
            f"on a GPU the {self.role} takes at most {self.profiles[-1].max_shape[2]} x "
            f"{self.profiles[-1].max_shape[1]} pixels, and this input needs {width} x {height}; use --device cpu"
        )

    def run_in_batches(
        self, images: Sequence[Image], run_batch: Callable[[ShapeProfile, Sequence[Image]], list[Array]]
    ) -> list[Array]:
        """Pass `images` to `run_batch` in batches that fit their shape profile, and concatenate each head's rows."""
        profile = self.select_profile(images[0])
        batch_results = [
            run_batch(profile, images[start : start + profile.max_shape[0]])
            for start in range(0, len(images), profile.max_shape[0])
        ]
        return (
            batch_results[0]
            if len(batch_results) == 1
            else [np.concatenate(rows) for rows in zip(*batch_results, strict=True)]
        )

    def gather_heads(self, outputs: Sequence[Array], image_count: int) -> list[Array]:
        """Concatenate the graph's `outputs` into a new array of shape (`image_count`, N) for each head."""
        flat_outputs = [output.reshape(image_count, -1) for output in outputs[: self.output_count]]
        return [
            np.concatenate(flat_outputs[start : start + self.level_count], axis=1)
            for start in range(0, self.output_count, self.level_count)
        ]


def create_yunet_model(path: Path) -> OnnxModel:
    """Describe the YuNet detector, with shape profiles for regions, for scans of video up to 1440p, and for photos."""
    # A single profile for all three would reserve memory for a full batch of the largest photos.
    region_profile = ShapeProfile((1, 32, 32), (4, 128, 128), (_GPU_BATCH_SIZE, 256, 256))
    scan_profile = ShapeProfile((1, 32, 32), (2, 288, 512), (8, 704, 704))
    photo_profile = ShapeProfile((1, 32, 32), (1, 384, 640), (1, 1920, 1920))
    return OnnxModel(
        "detector", path, (region_profile, scan_profile, photo_profile), "bgr", head_count=4, level_count=3
    )


def create_embedder_model(path: Path, spec: EmbedderSpec, tuning_path: Path | None = None) -> OnnxModel:
    """Describe an embedder with the input size and preprocessing of `spec`."""
    max_batch_size = get_gpu_batch_size(spec)
    profile = ShapeProfile(
        (1, spec.size, spec.size),
        (min(4, max_batch_size), spec.size, spec.size),
        (max_batch_size, spec.size, spec.size),
    )
    return OnnxModel("embedder", path, (profile,), spec.colour, spec.mean, spec.std, tuning_path=tuning_path)


def get_gpu_batch_size(spec: EmbedderSpec) -> int:
    """Return the embedder's maximum batch size on a GPU. A graph with `spec.batch` > 1 accepts any batch size."""
    return max(spec.batch, _GPU_BATCH_SIZE) if spec.batch > 1 else 1


def fetch_onnx_models(pack: Pack) -> list[OnnxModel]:
    """Return the ONNX models of `pack`, which are the ones that a GPU can run. Missing files are downloaded."""
    detector, embedder = pack.manifest.detector, pack.manifest.embedder
    return [
        *([create_yunet_model(fetch_weights(pack, detector))] if detector.kind == "yunet" else []),
        *(
            [create_embedder_model(fetch_weights(pack, embedder), embedder, fetch_tuning(pack))]
            if embedder.kind == "onnx"
            else []
        ),
    ]
