"""A CUDA stream, and the buffers that it copies between the host and the device."""

import ctypes
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeface.common.arrays import Array
from edgeface.inference.gpu import DeviceError

_OLD_DRIVER_REMEDY = (
    "Upgrade the driver, or install the cuda-bindings of its CUDA version, which `edgeface doctor` shows"
)
_REMEDIES = {
    "cudaErrorInsufficientDriver": _OLD_DRIVER_REMEDY,
    "cudaErrorCallRequiresNewerDriver": _OLD_DRIVER_REMEDY,
    "cudaErrorMemoryAllocation": "Close other programs that use the GPU",
}


@dataclass(frozen=True)
class HostDeviceBuffer:
    """A block of host memory, paired with a block of GPU memory of the same size."""

    host_array: Array  # The array is uint8, in pinned memory, so that the GPU copies it by DMA.
    device_address: int


class CudaStream:
    """A CUDA stream. It frees its buffers when it is garbage-collected, so they must not outlive it."""

    def __init__(self, cudart: Any) -> None:
        self._cudart, self._resources = cudart, ExitStack()
        # The finaliser does not run at exit, when another thread may still be using the stream.
        weakref.finalize(self, self._resources.close).atexit = False
        (self._stream,) = self._check_result(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self._resources.callback(cudart.cudaStreamDestroy, self._stream)
        # A blocking event is used, because synchronising the stream itself would spin on a core that decoders need.
        flags = cudart.cudaEventBlockingSync | cudart.cudaEventDisableTiming
        (self._completion_event,) = self._check_result(cudart.cudaEventCreateWithFlags(flags))
        self._resources.callback(cudart.cudaEventDestroy, self._completion_event)
        self.handle = int(self._stream)

    def allocate_buffer(self, byte_count: int) -> HostDeviceBuffer:
        (host_address,) = self._check_result(self._cudart.cudaMallocHost(byte_count))
        self._resources.callback(self._cudart.cudaFreeHost, host_address)
        (device_address,) = self._check_result(self._cudart.cudaMalloc(byte_count))
        self._resources.callback(self._cudart.cudaFree, device_address)
        return HostDeviceBuffer(
            np.ctypeslib.as_array((ctypes.c_uint8 * byte_count).from_address(host_address)), device_address
        )

    def copy_to_device(self, buffer: HostDeviceBuffer, byte_count: int) -> None:
        """Enqueue an asynchronous copy of the first `byte_count` bytes of `buffer` to the GPU."""
        direction = self._cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._check_result(
            self._cudart.cudaMemcpyAsync(
                buffer.device_address, buffer.host_array.ctypes.data, byte_count, direction, self._stream
            )
        )

    def copy_to_host(self, buffer: HostDeviceBuffer, byte_count: int) -> None:
        """Enqueue an asynchronous copy of the first `byte_count` bytes of `buffer` to the host."""
        direction = self._cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._check_result(
            self._cudart.cudaMemcpyAsync(
                buffer.host_array.ctypes.data, buffer.device_address, byte_count, direction, self._stream
            )
        )

    def synchronize(self) -> None:
        """Block until all enqueued work has completed."""
        self._check_result(self._cudart.cudaEventRecord(self._completion_event, self._stream))
        self._check_result(self._cudart.cudaEventSynchronize(self._completion_event))

    def _check_result(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the values that follow the status in a binding's `result`, or raise `DeviceError` on failure."""
        if (status := result[0]) != self._cudart.cudaError_t.cudaSuccess:
            message = self._cudart.cudaGetErrorString(status)[1].decode()
            raise DeviceError(f"CUDA failed: {message} ({status.name})", _REMEDIES.get(status.name, ""))
        return result[1:]
