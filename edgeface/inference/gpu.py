"""GPU discovery through NVIDIA's driver API. It needs no Python package, and activates no CUDA context."""

import ctypes
from dataclasses import dataclass
from functools import partial
from typing import Any

from edgeface.common.errors import EdgefaceError

# These are values of CUdevice_attribute in cuda.h.
_MULTIPROCESSOR_COUNT = 16
_INTEGRATED = 18
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_BLOCKING_SYNC = 4  # This is CU_CTX_SCHED_BLOCKING_SYNC in cuda.h.


class DeviceError(EdgefaceError):
    """A GPU backend cannot be used on this machine. `cause` says why, and `remedy` says what the user can do."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}" if self.remedy else self.cause


class NotInstalledError(DeviceError):
    """A backend's dependency is missing, as opposed to installed but failing."""


@dataclass(frozen=True)
class Gpu:
    """A GPU's properties, as its driver reports them."""

    name: str
    compute_capability: tuple[int, int]
    multiprocessor_count: int
    memory_bytes: int
    is_integrated: bool  # An integrated GPU, such as a Jetson's, shares the system memory.
    cuda_version: tuple[int, int]  # This is the newest CUDA version that the driver supports.


def find_gpu() -> Gpu:
    """Return the first GPU that is visible under CUDA_VISIBLE_DEVICES, or raise `DeviceError`."""
    call_driver = partial(_call_driver, _load_driver())

    def query_int(function_name: str, *arguments: object) -> int:
        call_driver(function_name, ctypes.pointer(result := ctypes.c_int()), *arguments)
        return result.value

    call_driver("cuInit", 0)
    device, version = query_int("cuDeviceGet", 0), query_int("cuDriverGetVersion")
    call_driver("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
    call_driver("cuDeviceTotalMem_v2", ctypes.pointer(memory_bytes := ctypes.c_size_t()), device)
    major, minor, multiprocessor_count, is_integrated = (
        query_int("cuDeviceGetAttribute", attribute, device)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT, _INTEGRATED)
    )
    cuda_version = (version // 1000, version % 1000 // 10)
    return Gpu(
        name.value.decode(), (major, minor), multiprocessor_count, memory_bytes.value, bool(is_integrated), cuda_version
    )


def request_blocking_sync() -> None:
    """Make this process's primary CUDA context block, and not spin, when it waits for the first GPU.

    FFmpeg rejects a primary context that is already active with other flags, as it is once a model has been loaded.
    """
    call_driver = partial(_call_driver, _load_driver())
    call_driver("cuInit", 0)
    call_driver("cuDeviceGet", ctypes.pointer(device := ctypes.c_int()), 0)
    call_driver("cuDevicePrimaryCtxSetFlags_v2", device.value, _BLOCKING_SYNC)


def _call_driver(driver: Any, function_name: str, *arguments: object) -> None:
    """Call a driver API function, and raise `DeviceError` if it returns a non-zero status."""
    if status := getattr(driver, function_name)(*arguments):
        message = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.pointer(message))
        raise DeviceError(
            f"NVIDIA's driver offers no GPU: {(message.value or b'unknown').decode()} "
            f"({function_name}, error {status})",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and reboot if the driver was just upgraded. "
            "On a Jetson, the user must be in the groups video and render",
        )


def _load_driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NotInstalledError(
            "there is no NVIDIA driver (libcuda.so.1)",
            "Install one, or start the container with `--gpus all` (on a Jetson, `--runtime nvidia`)",
        ) from error
