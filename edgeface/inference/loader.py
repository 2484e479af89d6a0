"""Loading of a model on any backend, behind the `Network` interface.

Backends are imported lazily, so a process that loads no model imports none of their libraries.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from multiprocessing.connection import Connection
from threading import Lock
from typing import TypeAlias

from edgeface.common.checksum import compute_sha256
from edgeface.inference.client import InferenceClient
from edgeface.inference.cpu_parity import check_cpu_parity
from edgeface.inference.gpu_libraries import check_onnx_runtime
from edgeface.inference.jetson import get_onnx_runtime_abort_reason
from edgeface.inference.onnx_model import Network, OnnxModel, fetch_onnx_models
from edgeface.inference.packs import Backend, Pack
from edgeface.inference.server import InferenceServer
from edgeface.inference.transport import ArrayChannel

NetworkLoader: TypeAlias = Callable[[OnnxModel, Backend], Network]

_CPU_CACHE_SIZE = 4  # The cache holds the detectors and embedders of two packs.
_gpu_network_cache: dict[tuple[OnnxModel, Backend, object], tuple[Network, float]] = {}
_load_lock = Lock()


@cache
def get_server() -> InferenceServer:
    """Return this process's inference server, which is started on first use."""
    return InferenceServer()


def load_network(model: OnnxModel, backend: Backend) -> Network:
    """Load `model` on `backend`. On a GPU, its calls are batched with those of other threads and worker processes."""
    if backend == "cpu":
        return _load_on_cpu(
            model,
            compute_sha256(model.path),
            model.tuning_path and compute_sha256(model.tuning_path),
            get_onnx_runtime_abort_reason(),
        )
    networks = [(model, load_on_gpu(model, backend)[0])]
    with _load_lock:
        server = get_server()
    return InferenceClient(model, lambda: ArrayChannel(server.connect(networks)))


def create_connector(pack: Pack) -> Callable[[], Connection]:
    """Return a function that opens one worker's connection to the GPU models of `pack` in this process."""
    networks = [(model, load_on_gpu(model, pack.device)[0]) for model in fetch_onnx_models(pack)]
    with _load_lock:
        return partial(get_server().connect, networks)


def create_remote_loader(connection: Connection) -> NetworkLoader:
    """Return a loader of networks that run through a connection from `create_connector`, for use by one thread."""
    channel = ArrayChannel(connection)
    return lambda model, _: InferenceClient(model, lambda: channel)


def load_on_gpu(model: OnnxModel, backend: Backend) -> tuple[Network, float]:
    """Return a validated GPU network and its minimum cosine similarity to the CPU. The result is cached."""
    with _load_lock:
        checksums = compute_sha256(model.path), model.tuning_path and compute_sha256(model.tuning_path)
        if (key := (model, backend, checksums)) not in _gpu_network_cache:
            cpu_network, network = _create_network(model, "cpu"), _create_network(model, backend)
            _gpu_network_cache[key] = network, check_cpu_parity(model, backend, network.run, cpu_network.run)
        return _gpu_network_cache[key]


def unload_backend(backend: Backend) -> None:
    """Evict the cached networks of `backend`. Their GPU memory is freed once nothing else references them."""
    with _load_lock:
        for key in [key for key in _gpu_network_cache if key[1] == backend]:
            del _gpu_network_cache[key]


@lru_cache(maxsize=_CPU_CACHE_SIZE)
def _load_on_cpu(model: OnnxModel, *cache_key: object) -> Network:
    """Load `model` once for a program's successive jobs. `cache_key` has the result's other dependencies."""
    return _create_network(model, "cpu")


def _create_network(model: OnnxModel, backend: Backend) -> Network:
    if backend == "tensorrt":
        from edgeface.inference.trt_network import TensorRtNetwork

        return TensorRtNetwork(model)
    if backend == "cpu" and (abort_reason := get_onnx_runtime_abort_reason()):
        from edgeface.inference.opencv_network import OpenCvNetwork

        return OpenCvNetwork(model, abort_reason)
    check_onnx_runtime()
    if backend == "cpu":
        from edgeface.inference.cpu_network import CpuNetwork

        return CpuNetwork(model)
    from edgeface.inference.cuda_network import CudaNetwork

    return CudaNetwork(model)
