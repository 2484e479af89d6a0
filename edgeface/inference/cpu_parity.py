"""Validation of a GPU backend's output against the CPU's, which galleries and calibrations are based on."""

from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from typing import TypeAlias

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.inference.gpu import DeviceError
from edgeface.inference.onnx_model import OnnxModel

MIN_COSINE_SIMILARITY = 0.999
_InferenceFunction: TypeAlias = Callable[[Sequence[Image]], list[Array]]


def load_sample_portrait() -> Image:
    """Return a 400 x 400 RGB crop of Matplotlib's sample photo of Grace Hopper (US Navy, public domain)."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/sample_data/grace_hopper.jpg")
    photo = cv2.imdecode(np.fromfile(str(path), np.uint8), cv2.IMREAD_COLOR_RGB)
    return np.ascontiguousarray(np.asarray(photo)[10:410, 65:465])


def check_cpu_parity(
    model: OnnxModel, backend: str, run_backend: _InferenceFunction, run_reference: _InferenceFunction
) -> float:
    """Return the minimum cosine similarity between the outputs of `run_backend` and `run_reference`.

    Every head and image is compared, at batch size 1 and at each profile's maximum. A similarity below
    `MIN_COSINE_SIMILARITY`, a non-finite output or a shape mismatch raises `DeviceError`.
    """
    cosines = []
    for profile in model.profiles:
        images = _create_test_images(model, *profile.opt_shape[1:])[: profile.max_shape[0]]
        expected_heads = run_reference(images)
        for batch_size in sorted({1, profile.max_shape[0]}):
            indices = np.arange(batch_size) % len(images)
            for actual, expected in zip(run_backend([images[index] for index in indices]), expected_heads, strict=True):
                if actual.shape != expected[indices].shape or not np.isfinite(actual).all():
                    raise _create_parity_error(
                        model, backend, "its output is not finite, or has another shape than the CPU's"
                    )
                cosines.append(
                    (normalize_vectors(actual.astype(float)) * normalize_vectors(expected[indices].astype(float)))
                    .sum(axis=1)
                    .min()
                )
    min_cosine = float(np.min(cosines))
    if not min_cosine >= MIN_COSINE_SIMILARITY:
        raise _create_parity_error(
            model, backend, f"its output has cosine {min_cosine:.5f} to the CPU's, and needs {MIN_COSINE_SIMILARITY}"
        )
    return min_cosine


def _create_test_images(model: OnnxModel, height: int, width: int) -> list[Image]:
    """Return four variants of the sample face: unchanged, mirrored and dark, grey and blurred, and overexposed."""
    side = min(height, width)
    face = load_sample_portrait() if model.role == "detector" else load_sample_portrait()[80:320, 80:320]
    face = cv2.resize(face, (side, side), interpolation=cv2.INTER_AREA)
    face = cv2.copyMakeBorder(face, 0, height - side, 0, width - side, cv2.BORDER_REFLECT)
    gray_face = cv2.cvtColor(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return [face, cv2.flip(face, 1) // 3, cv2.blur(gray_face, (5, 5)), cv2.convertScaleAbs(face, alpha=1.6)]


def _create_parity_error(model: OnnxModel, backend: str, reason: str) -> DeviceError:
    return DeviceError(
        f"{model.path.name} is refused on {backend}: {reason}",
        "Use another --device, and report this with the output of `edgeface doctor`",
    )
