"""Building of TensorRT engines, and their disk cache."""

import fcntl
import hashlib
import logging
import os
import platform
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from platformdirs import user_cache_path

from edgeface.common.checksum import compute_sha256
from edgeface.common.errors import describe_error
from edgeface.inference import gpu_graphs, graph_optimization
from edgeface.inference.gpu import DeviceError, Gpu
from edgeface.inference.onnx_model import OnnxModel, ShapeProfile

# This limits a layer's scratch memory. The default is all GPU memory, which on a Jetson is all system memory.
_WORKSPACE_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size

log = logging.getLogger(__name__)


def get_engine_cache_directory() -> Path:
    return user_cache_path("edgeface") / "engines"


class EngineCache:
    """A builder and disk cache of TensorRT engines. The engines must not outlive this object."""

    def __init__(self, tensorrt: Any, gpu: Gpu) -> None:
        self._trt, self._gpu, self._logger = tensorrt, gpu, _get_tensorrt_logger(tensorrt)
        self._logger.errors.clear()
        try:
            self._runtime = tensorrt.Runtime(self._logger)
        except TypeError as error:  # The bindings raise TypeError when the library returns a null pointer.
            raise self.create_error(f"TensorRT {tensorrt.__version__} does not start on {gpu.name}") from error

    def load_or_build(self, model: OnnxModel, profile: ShapeProfile) -> Any:
        """Return the engine for `model` and `profile`, building and caching it on a cache miss."""
        path = get_engine_cache_directory() / f"{model.role}-{self._compute_cache_key(model, profile)}.engine"
        if (engine := self._read_engine(path)) is not None:
            return engine
        with _acquire_build_lock(path.parent):
            if (engine := self._read_engine(path)) is not None:  # Another process built it during the wait.
                return engine
            action = "Rebuilding the damaged" if path.exists() else "Building a"
            log.info("%s TensorRT engine for %s. This can take minutes; it is cached.", action, model.path.name)
            plan = self._build_plan(model, profile)
            if (engine := self._runtime.deserialize_cuda_engine(plan)) is None:
                raise self.create_error(f"TensorRT cannot load the engine that it built for {model.path.name}")
            _write_plan(path, plan)
        return engine

    def create_error(self, message: str) -> DeviceError:
        """Return an error with `message` and TensorRT's logged errors, since failed calls only return None or False."""
        logged_errors = "; ".join(self._logger.errors)
        self._logger.errors.clear()
        return DeviceError(
            f"{message}: {logged_errors}" if logged_errors else message,
            "Check that the GPU has free memory, and that this TensorRT supports it and its driver",
        )

    def _compute_cache_key(self, model: OnnxModel, profile: ShapeProfile) -> str:
        """Return a digest of the weights, the graph-building code, the shapes, the library versions and the GPU."""
        files = [model.path, Path(gpu_graphs.__file__), Path(graph_optimization.__file__), Path(__file__)]
        files += [model.tuning_path] if model.tuning_path else []
        gpu = self._gpu  # The key omits the memory size, which on a Jetson varies slightly between boots.
        key_fields = (
            [compute_sha256(file) for file in files],
            (model.channel_order, float(model.mean), float(model.std), model.output_count, profile),
            (self._trt.__version__, onnx.__version__, platform.machine()),
            (gpu.name, gpu.compute_capability, gpu.multiprocessor_count, gpu.cuda_version),
        )
        return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:32]

    def _read_engine(self, path: Path) -> Any:
        """Return the engine cached at `path`, or None if the file is missing, is corrupt or does not load.

        The checksum is verified first, because TensorRT does not validate its input.
        """
        try:
            content = memoryview(path.read_bytes())
        except OSError:
            return None
        digest, plan = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return self._runtime.deserialize_cuda_engine(plan) if hashlib.sha256(plan).digest() == digest else None

    def _build_plan(self, model: OnnxModel, profile: ShapeProfile) -> bytes:
        """Build and return a serialised engine, with its convolutions in FP16."""
        trt, proto = self._trt, gpu_graphs.build_gpu_graph(model)
        gpu_graphs.convert_to_fp16(proto)
        serialized_graph = proto.SerializeToString()
        self._logger.errors.clear()
        try:
            builder = trt.Builder(self._logger)
        except TypeError as error:
            raise self.create_error(f"TensorRT's builder does not start on {self._gpu.name}") from error
        # STRONGLY_TYPED makes TensorRT 10 use the graph's precisions, as TensorRT 11 always does.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(serialized_graph):
            parse_errors = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise DeviceError(f"TensorRT cannot read {model.path.name}: {parse_errors}", "Use --device cuda or cpu")
        trt_profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        trt_profile.set_shape(
            gpu_graphs.INPUT_NAME,
            *(trt.Dims((*shape, 3)) for shape in (profile.min_shape, profile.opt_shape, profile.max_shape)),
        )
        config.add_optimization_profile(trt_profile)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32, the default, keeps only ten mantissa bits in FP32 layers.
        if (plan := builder.build_serialized_network(network, config)) is None:
            raise self.create_error(f"TensorRT could not build an engine for {model.path.name}")
        return bytes(plan)


@cache
def _get_tensorrt_logger(tensorrt: Any) -> Any:
    """Return the process-wide logger. There is only one, because TensorRT keeps the first that it is given."""

    class Logger(tensorrt.ILogger):  # type: ignore[misc]
        """A logger that forwards TensorRT's messages at debug level and retains the last three errors."""

        def __init__(self) -> None:
            tensorrt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(tensorrt.ILogger.Severity.ERROR):
                self.errors.append(message.strip())

    return Logger()


@contextmanager
def _acquire_build_lock(directory: Path) -> Iterator[None]:
    """Hold an exclusive file lock. Concurrent builds could exhaust a Jetson's memory and distort kernel timings."""
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # Engines are executable code, so it is private.
            fcntl.flock(stack.enter_context((directory / "lock").open("a")), fcntl.LOCK_EX)
        except OSError as error:
            raise _create_cache_error(directory, error) from error
        yield


def _write_plan(path: Path, plan: bytes) -> None:
    """Write the SHA-256 digest of `plan`, followed by `plan`, to `path` atomically."""
    temporary_path = path.with_name("draft")  # A fixed name is safe, because the caller holds the build lock.
    try:
        with temporary_path.open("wb") as file:
            file.writelines([hashlib.sha256(plan).digest(), plan])
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary_path.unlink()
        raise _create_cache_error(path.parent, error) from error


def _create_cache_error(directory: Path, error: OSError) -> DeviceError:
    return DeviceError(
        f"cannot cache TensorRT engines in {directory}: {describe_error(error)}",
        "Set XDG_CACHE_HOME to a writable directory with free space",
    )
