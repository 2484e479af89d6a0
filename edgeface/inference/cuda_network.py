"""The backend that runs on ONNX Runtime's CUDA provider."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from threading import Lock
from typing import Any

import numpy as np
import onnxruntime

from edgeface.common.arrays import Array, Image
from edgeface.inference.cpu_network import create_session_options
from edgeface.inference.gpu import DeviceError
from edgeface.inference.gpu_graphs import INPUT_NAME, build_gpu_graph, get_output_names
from edgeface.inference.gpu_libraries import check_cuda_provider
from edgeface.inference.graph_optimization import densify_depthwise
from edgeface.inference.onnx_model import OnnxModel, ShapeProfile

_PROVIDER = "CUDAExecutionProvider"
_PROVIDER_OPTIONS = {
    "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm for each new shape.
    "arena_extend_strategy": "kSameAsRequested",
    "use_tf32": "0",  # TF32 would keep only ten bits of each FP32 mantissa.
    "enable_cuda_graph": "1",  # Launching YuNet's kernels one by one takes five times as long as replaying a graph.
}
_PADDED_BATCH_SIZES = (1, 4)  # A batch is padded to the next of these, or else to its profile's maximum size.
# These limit a model's session cache. Video of one frame size uses up to 15 detector shapes and 3 embedder shapes.
_MAX_SESSIONS, _MAX_TOTAL_PIXELS = 20, 16_000_000


class CudaNetwork:
    """A model on the CUDA provider, in FP32. A lock serialises calls.

    ONNX Runtime plans every convolution again whenever a session's input shape changes, and a CUDA graph has one
    shape. So batches are padded to a few sizes, and each recent shape has its own session.
    """

    def __init__(self, model: OnnxModel) -> None:
        check_cuda_provider()
        densify_depthwise(proto := build_gpu_graph(model))
        self._model, self._lock, self._serialized_graph = model, Lock(), proto.SerializeToString()
        # The runners are keyed by (batch, height, width), with the least recently used first.
        self._runners: dict[tuple[int, ...], _GraphRunner] = {}
        # ONNX Runtime prints its errors to standard output, which may be carrying events.
        with redirect_stdout(io.StringIO()) as captured_stdout:
            try:
                onnxruntime.preload_dlls()  # This finds CUDA and cuDNN in NVIDIA's wheels.
                _create_session(self._serialized_graph)
            except Exception as error:
                print(error)
                reasons = [
                    line for line in captured_stdout.getvalue().splitlines() if line and not line.startswith("*")
                ]
                raise DeviceError(
                    f"ONNX Runtime could not start its CUDA provider: {reasons[0] if reasons else repr(error)}",
                    "Install CUDA and cuDNN with `pip install 'onnxruntime-gpu[cuda,cudnn]'`, "
                    "and a driver that supports that CUDA version",
                ) from error

    def run(self, images: Sequence[Image]) -> list[Array]:
        return self._model.run_in_batches(images, self._run_batch)

    def _run_batch(self, profile: ShapeProfile, images: Sequence[Image]) -> list[Array]:
        batch_size = min(size for size in (*_PADDED_BATCH_SIZES, profile.max_shape[0]) if size >= len(images))
        batch = np.zeros((batch_size, *images[0].shape), np.uint8)
        np.stack(images, out=batch[: len(images)])
        try:
            with self._lock:
                outputs = self._select_runner(batch.shape[:3]).run_batch(batch)
        except Exception as error:
            raise DeviceError(f"{self._model.path.name} fails on CUDA at shape {batch.shape}: {error}") from error
        return [head[: len(images)] for head in self._model.gather_heads(outputs, batch_size)]

    def _select_runner(self, shape: tuple[int, ...]) -> "_GraphRunner":
        """Return the runner for `shape`, and evict the least recently used ones that exceed the cache's limits."""
        runner = self._runners.pop(shape, None) or _GraphRunner(
            self._serialized_graph, shape, get_output_names(self._model)
        )
        self._runners[shape] = runner
        while len(self._runners) > _MAX_SESSIONS or sum(map(math.prod, self._runners)) > _MAX_TOTAL_PIXELS:
            del self._runners[next(iter(self._runners))]
        return runner


class _GraphRunner:
    """A session for one input shape. Its first call captures a CUDA graph, whose buffers later calls reuse."""

    def __init__(self, serialized_graph: bytes, shape: tuple[int, ...], output_names: Sequence[str]) -> None:
        self._input_tensor = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((*shape, 3), np.uint8), "cuda", 0)
        self._session = _create_session(serialized_graph)
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(INPUT_NAME, self._input_tensor)
        for name in output_names:
            self._binding.bind_output(name, "cuda")

    def run_batch(self, batch: Array) -> list[Array]:
        self._input_tensor.update_inplace(batch)
        self._binding.synchronize_inputs()  # The copy and the graph are on different streams.
        self._session.run_with_iobinding(self._binding)
        outputs: list[Array] = self._binding.copy_outputs_to_cpu()
        return outputs

    def __del__(self) -> None:
        vars(self).pop("_binding", None)  # The binding is freed first, as its outputs are in the session's arena.


def _create_session(serialized_graph: bytes) -> Any:
    """Create a session that never falls back to the CPU, at creation or in a later call."""
    providers = [(_PROVIDER, _PROVIDER_OPTIONS)]
    session = onnxruntime.InferenceSession(serialized_graph, create_session_options(), providers, enable_fallback=0)
    if _PROVIDER not in session.get_providers():  # If the provider's library does not load, no error is raised.
        raise DeviceError("the session has no CUDA provider")
    return session
