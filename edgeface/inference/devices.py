"""Selection of the device that runs a pack's models."""

import logging
from dataclasses import replace
from functools import cache, lru_cache
from typing import get_args

from edgeface.common.errors import UsageError
from edgeface.common.options import Device
from edgeface.inference.gpu import DeviceError, Gpu, NotInstalledError, find_gpu
from edgeface.inference.gpu_libraries import describe_backend
from edgeface.inference.jetson import OFFLINE_CORES_REMEDY, get_onnx_runtime_abort_reason
from edgeface.inference.loader import load_on_gpu, unload_backend
from edgeface.inference.onnx_model import fetch_onnx_models
from edgeface.inference.packs import Backend, Pack

GPU_BACKENDS: tuple[Backend, ...] = ("tensorrt", "cuda")  # The backends are in order of preference.

log = logging.getLogger(__name__)


def use_device(pack: Pack, device: Device) -> Pack:
    """Return a copy of `pack` that runs on `device`. Call this once, in the process that will hold the models.

    For a GPU, this loads the models and compares their output with the CPU's. Only `auto` falls back to the next
    backend after a failure.
    """
    if device not in get_args(Device):
        raise UsageError(f"the device must be one of {', '.join(get_args(Device))}; not {device!r}")
    if abort_reason := get_onnx_runtime_abort_reason():
        _log_opencv_fallback(abort_reason)
    if device == "auto":
        return replace(pack, device=_select_backend(pack))
    if device != "cpu":
        try:
            cosine_by_role = start_backend(pack, device, find_gpu_for_pack(pack))
        except DeviceError as error:
            raise DeviceError(f"--device {device}: {error.cause}", error.remedy) from error
        if len(cosine_by_role) == 1:
            log.info(
                "Using %s for the %s only: the other model is dlib's, which runs on the CPU.", device, *cosine_by_role
            )
    return replace(pack, device=device)


def start_backend(pack: Pack, backend: Backend, gpu: Gpu) -> dict[str, float]:
    """Load the models of `pack` onto the GPU. Return each one's minimum cosine similarity to the CPU, by role."""
    describe_backend(backend, gpu)  # This raises if the backend is not installed, before any model is downloaded.
    try:
        return {model.role: load_on_gpu(model, backend)[1] for model in fetch_onnx_models(pack)}
    except DeviceError:
        unload_backend(backend)
        raise


def find_gpu_for_pack(pack: Pack) -> Gpu:
    """Return the GPU, or raise `DeviceError` if there is none or `pack` has no model that can run on one."""
    if pack.manifest.detector.kind == "hog" and pack.manifest.embedder.kind == "dlib":
        raise NotInstalledError(f"the {pack.name} pack has no model that runs on a GPU", "For a GPU, use another pack")
    return find_gpu()


def _select_backend(pack: Pack) -> Backend:
    """Return the first of `GPU_BACKENDS` that starts, or else "cpu", and log the reason."""
    try:
        gpu = find_gpu_for_pack(pack)
    except DeviceError as error:
        _log_selection(f"Using the CPU: {error.cause}.")
        return "cpu"
    failure_causes: list[str] = []
    for backend in GPU_BACKENDS:
        try:
            roles = " and ".join(start_backend(pack, backend, gpu))
        except DeviceError as error:
            failure_causes.append(error.cause)
        else:
            reasons = "; ".join([*failure_causes, f"{backend} agrees with the CPU"])
            _log_selection(f"Using {backend} on {gpu.name} for the {roles}: {reasons}.")
            return backend
    log.warning("Using the CPU, not %s: %s. `edgeface doctor` says what to do.", gpu.name, "; ".join(failure_causes))
    return "cpu"


@lru_cache(maxsize=1)  # The cache suppresses the message in a program's later jobs unless it has changed.
def _log_selection(message: str) -> None:
    log.info(message)


@cache
def _log_opencv_fallback(abort_reason: str) -> None:
    log.warning("%s, so CPU inference uses OpenCV, which is slower. %s.", abort_reason, OFFLINE_CORES_REMEDY)
