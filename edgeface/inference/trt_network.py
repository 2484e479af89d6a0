"""The TensorRT backend, for versions 10 and 11."""

import math
from collections.abc import Sequence
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.inference.cuda_stream import CudaStream
from edgeface.inference.gpu import DeviceError, find_gpu
from edgeface.inference.gpu_graphs import INPUT_NAME, get_output_names
from edgeface.inference.gpu_libraries import import_tensorrt
from edgeface.inference.onnx_model import BatchShape, OnnxModel, ShapeProfile
from edgeface.inference.trt_engine_cache import EngineCache

_TENSOR_ALIGNMENT_BYTES = 256  # TensorRT requires this alignment of every tensor address.
_FLOAT32_BYTES = 4


class TensorRtNetwork:
    """A model on TensorRT, with one engine per shape profile. All engines share the process's CUDA context."""

    def __init__(self, model: OnnxModel) -> None:
        tensorrt, cudart = import_tensorrt(gpu := find_gpu())
        # The streams are created first, because CUDA reports driver problems more clearly than TensorRT does.
        streams = {profile: CudaStream(cudart) for profile in model.profiles}
        engine_cache = EngineCache(tensorrt, gpu)
        self._model = model
        self._runners = {
            profile: _EngineRunner(model, profile, engine_cache, stream) for profile, stream in streams.items()
        }

    def run(self, images: Sequence[Image]) -> list[Array]:
        return self._model.run_in_batches(images, lambda profile, batch: self._runners[profile].run_batch(batch))


class _EngineRunner:
    """One engine, with a dedicated stream and buffers for its maximum input shape. A lock serialises calls."""

    def __init__(self, model: OnnxModel, profile: ShapeProfile, engine_cache: EngineCache, stream: CudaStream) -> None:
        engine = engine_cache.load_or_build(model, profile)
        # Attributes are freed in assignment order, and TensorRT requires the order context, engine, runtime.
        self._context: Any = engine.create_execution_context()
        self._engine, self._engine_cache, self._stream = engine, engine_cache, stream
        self._model, self._output_names, self._lock = model, get_output_names(model), Lock()
        if self._context is None:
            raise engine_cache.create_error(f"TensorRT has too little memory to run {model.path.name}")
        self._input_buffer = stream.allocate_buffer(math.prod(profile.max_shape) * 3)
        self._output_buffer = stream.allocate_buffer(_compute_offsets(self._set_input_shape(profile.max_shape))[-1])
        self._bind_tensor(INPUT_NAME, self._input_buffer.device_address)
        self._current_shape: BatchShape | None = None

    def run_batch(self, images: Sequence[Image]) -> list[Array]:
        """Run inference on `images`, which must fit the engine's profile, and return one array per head."""
        shape = (len(images), images[0].shape[0], images[0].shape[1])
        with self._lock:
            if shape != self._current_shape:
                self._configure_buffers(shape)
            np.stack(images, out=self._input_view)
            self._stream.copy_to_device(self._input_buffer, self._input_view.nbytes)
            try:
                if not self._context.execute_async_v3(self._stream.handle):
                    raise self._engine_cache.create_error(f"TensorRT failed to run {self._model.path.name}")
                self._stream.copy_to_host(self._output_buffer, self._output_byte_count)
            finally:
                # Synchronise after a failure too, or the next call would overwrite a copy that is in progress.
                self._stream.synchronize()
            return self._model.gather_heads(self._output_views, len(images))

    def _configure_buffers(self, shape: BatchShape) -> None:
        """Bind the outputs for `shape` consecutively at the start of their buffer, so that one copy fetches them."""
        self._current_shape = None
        sizes = self._set_input_shape(shape)
        *offsets, self._output_byte_count = _compute_offsets(sizes)
        if self._output_byte_count > len(self._output_buffer.host_array):
            raise DeviceError(f"{self._model.path.name} has a larger output at shape {shape} than at its maximum shape")
        for name, offset in zip(self._output_names, offsets, strict=True):
            self._bind_tensor(name, self._output_buffer.device_address + offset)
        self._input_view = self._input_buffer.host_array[: math.prod(shape) * 3].reshape(*shape, 3)
        self._output_views = [
            self._output_buffer.host_array[offset : offset + size].view(np.float32)
            for offset, size in zip(offsets, sizes, strict=True)
        ]
        self._current_shape = shape

    def _set_input_shape(self, shape: BatchShape) -> list[int]:
        """Set the input's shape, and return each output's size in bytes."""
        if self._context.set_input_shape(INPUT_NAME, (*shape, 3)):
            output_shapes = [
                _convert_dims_to_tuple(self._context.get_tensor_shape(name)) for name in self._output_names
            ]
            if all(min(output_shape, default=0) > 0 for output_shape in output_shapes):
                return [_FLOAT32_BYTES * math.prod(output_shape) for output_shape in output_shapes]
        raise self._engine_cache.create_error(f"TensorRT cannot run {self._model.path.name} at shape {shape}")

    def _bind_tensor(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            raise self._engine_cache.create_error(f"TensorRT rejects the buffer for {name} of {self._model.path.name}")


def _convert_dims_to_tuple(dims: Any) -> tuple[int, ...]:
    """Return `dims` as a tuple, which is empty if TensorRT could not infer the shape and reports a negative rank."""
    return tuple(dims) if dims.__len__() > 0 else ()


def _compute_offsets(sizes: Sequence[int]) -> list[int]:
    """Return the aligned byte offsets of consecutive tensors of `sizes` bytes, followed by the total size."""
    return [0, *accumulate(size + -size % _TENSOR_ALIGNMENT_BYTES for size in sizes)]
