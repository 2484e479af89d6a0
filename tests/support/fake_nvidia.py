"""Fakes of NVIDIA's driver, CUDA runtime and TensorRT, which compute with ONNX Runtime on the CPU.

They are stricter than the real ones: work queued on a stream runs only on synchronisation, uninitialised memory reads
as NaN, and a wrong call order, shape, size or address fails an assertion. They have no public name or parameter that
the real bindings lack; .ci/check-bindings verifies that.
"""

import ctypes
import enum
import itertools
import math
import pickle
import sys
import types
import weakref

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_RealSession = onnxruntime.InferenceSession


class FakeGpuState:
    """The fake GPU's state, which tests set to inject faults and read to check usage."""

    def __init__(self):
        self.name, self.init_status, self.free_memory_bytes = "Fake GPU", 0, 1 << 30
        self.pinned_memory, self.device_memory, self.streams = {}, {}, {}  # These are keyed by address or handle.
        self.allocation_count = self.build_count = self.graph_capture_count = self.context_flags = 0
        # `faults` collects errors that occur where no exception can be raised, such as in a finaliser.
        self.batch_shapes, self.faults = [], []
        self.corrupt_output = lambda output: output
        self.failing_call = None  # The TensorRT method with this name fails.
        self.provider_starts = True


gpu_state = FakeGpuState()
_handles = itertools.count(1 << 60, 1 << 32)  # No real pointer is this large.


class FakeDriver:
    """A fake of libcuda.so.1, as loaded through ctypes."""

    def cuInit(self, flags):
        assert flags == 0
        self._is_initialized = True
        return gpu_state.init_status

    def cuGetErrorString(self, error, text):
        text.contents.value = b"no CUDA-capable device is detected"

    def cuDriverGetVersion(self, version):
        return self._write_result(version, 13020)

    def cuDeviceGet(self, device, ordinal):
        return self._write_result(device, ordinal)

    def cuDeviceGetName(self, name, length, device):
        name.value = gpu_state.name.encode()[: length - 1]

    def cuDeviceTotalMem_v2(self, size, device):
        return self._write_result(size, 8 << 30)

    def cuDeviceGetAttribute(self, value, attribute, device):
        return self._write_result(value, {16: 8, 18: 0, 75: 8, 76: 7}[attribute])

    def cuDevicePrimaryCtxSetFlags_v2(self, device, flags):
        assert self._is_initialized
        gpu_state.context_flags = flags

    def _write_result(self, pointer, value):
        assert self._is_initialized
        pointer.contents.value = value
        return 0


def _resolve_address(blocks, address, size):
    """Return a view of the `size` bytes at `address`, which must lie within one of `blocks`."""
    for start, block in blocks.items():
        if start <= address and address + size <= start + len(block):
            return block[address - start : address - start + size]
    raise AssertionError(f"{size} bytes at {address:#x} are not within one allocation of the expected memory kind")


class Cudart:
    """A fake of the `cuda.bindings.runtime` module."""

    cudaError_t = enum.IntEnum("cudaError_t", {"cudaSuccess": 0, "cudaErrorMemoryAllocation": 2})
    cudaMemcpyKind = enum.IntEnum("cudaMemcpyKind", {"cudaMemcpyHostToDevice": 1, "cudaMemcpyDeviceToHost": 2})
    cudaStreamNonBlocking, cudaEventBlockingSync, cudaEventDisableTiming = 1, 1, 2
    _OK = (cudaError_t.cudaSuccess,)

    def __init__(self):
        self._gpu_state, self._events = gpu_state, {}  # Memory may be freed after the next test has begun.

    def cudaGetErrorString(self, error):
        return *self._OK, b"out of memory"

    def cudaStreamCreateWithFlags(self, flags):
        gpu_state.streams[stream := next(_handles)] = []
        return *self._OK, stream

    def cudaStreamDestroy(self, stream):
        if self._gpu_state.streams.pop(stream):
            self._gpu_state.faults.append("a stream was destroyed with work queued")
        return self._OK

    def cudaEventCreateWithFlags(self, flags):
        self._events[event := next(_handles)] = None
        return *self._OK, event

    def cudaEventDestroy(self, event):
        del self._events[event]
        return self._OK

    def cudaEventRecord(self, event, stream):
        self._events[event] = (gpu_state.streams[stream], len(gpu_state.streams[stream]))
        return self._OK

    def cudaEventSynchronize(self, event):
        queue, count = self._events[event]
        for _ in range(count):
            queue.pop(0)()
        return self._OK

    def cudaMallocHost(self, size):
        block = np.full(size, 255, np.uint8)
        gpu_state.pinned_memory[block.ctypes.data] = block
        gpu_state.allocation_count += 1
        return *self._OK, block.ctypes.data

    def cudaMalloc(self, size):
        if size > gpu_state.free_memory_bytes:
            return self.cudaError_t.cudaErrorMemoryAllocation, None
        gpu_state.device_memory[address := next(_handles)] = np.full(size, 255, np.uint8)
        gpu_state.allocation_count += 1
        return *self._OK, address

    def cudaFreeHost(self, ptr):
        del self._gpu_state.pinned_memory[ptr]
        return self._OK

    def cudaFree(self, devPtr):
        del self._gpu_state.device_memory[devPtr]
        return self._OK

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        is_upload = kind == self.cudaMemcpyKind.cudaMemcpyHostToDevice
        target = _resolve_address(gpu_state.device_memory if is_upload else gpu_state.pinned_memory, dst, count)
        source = _resolve_address(gpu_state.pinned_memory if is_upload else gpu_state.device_memory, src, count)
        gpu_state.streams[stream].append(lambda: np.copyto(target, source))
        return self._OK


class _Enum(enum.Enum):
    """An enum that, like TensorRT's, converts to `int` without being one. Real values vary between versions."""

    def __int__(self):
        return self.value


class ILogger:
    """A fake of `tensorrt.ILogger` that records whether a subclass called its constructor."""

    Severity = _Enum("Severity", ["ERROR", "INFO"])

    def __init__(self):
        self._is_initialized = True


def _should_fail(call, logger):
    """Log the TensorRT method named `call`, and return whether the test has configured it to fail."""
    assert logger._is_initialized
    logger.log(ILogger.Severity.INFO, f"{call} begins")
    if gpu_state.failing_call == call:
        logger.log(ILogger.Severity.ERROR, f"{call} ran out of luck")
    return gpu_state.failing_call == call


class Dims:
    """A fake of `tensorrt.Dims`, which supports only `len` and indexing."""

    def __init__(self, shape):
        self._dimensions = tuple(shape)
        assert all(type(size) is int for size in self._dimensions)

    def __len__(self):
        return len(self._dimensions)

    def __getitem__(self, index):
        return self._dimensions[index]


NetworkDefinitionCreationFlag = _Enum("NetworkDefinitionCreationFlag", ["STRONGLY_TYPED"])
MemoryPoolType = _Enum("MemoryPoolType", ["WORKSPACE"])
BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])


class ParserError:
    """A fake of `tensorrt.ParserError`."""

    def desc(self):
        return "No importer registered for op"


class OnnxParser:
    """A fake of `tensorrt.OnnxParser` that asserts TensorRT's constraints on the graph."""

    num_errors = 0

    def __init__(self, network, logger):
        self._network, self._logger = network, logger

    def parse(self, model):
        if _should_fail("parse", self._logger):
            self.num_errors = 1
            return False
        proto = onnx.load_model_from_string(model)
        # A strongly typed network requires consistent tensor types.
        onnx.shape_inference.infer_shapes(_build_skeleton(proto), check_type=True, strict_mode=True)
        (graph_input,) = proto.graph.input
        defined_names = {"", graph_input.name, *(tensor.name for tensor in proto.graph.initializer)}
        for node in proto.graph.node:
            assert not node.domain
            assert node.op_type != "DequantizeLinear", "TensorRT does not support zero points"
            assert graph_input.name not in node.input or node.op_type == "Cast", "uint8 may only be cast"
            assert defined_names.issuperset(node.input), "nodes are not in topological order"
            assert defined_names.isdisjoint(node.output), "a tensor is defined twice"
            defined_names.update(node.output)
        self._network.graph, self._network.input = model, graph_input
        self._network.parser = weakref.ref(self)
        return True

    def get_error(self, index):
        assert index < self.num_errors
        return ParserError()


class IOptimizationProfile:
    """A fake of `tensorrt.IOptimizationProfile` for a single input."""

    def set_shape(self, input, min, opt, max):
        self._input, self._shapes = input, np.array([tuple(min), tuple(opt), tuple(max)])
        assert (np.diff(self._shapes, axis=0) >= 0).all()


class IBuilderConfig:
    """A fake of `tensorrt.IBuilderConfig`."""

    _tf32 = True

    def clear_flag(self, flag):
        self._tf32 &= flag != BuilderFlag.TF32

    def add_optimization_profile(self, profile):
        self._input, self._shapes = profile._input, profile._shapes

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size


class Builder:
    """A fake of `tensorrt.Builder`, whose serialised engine is a pickle of the platform, profile and graph."""

    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        assert flags == 1 << int(NetworkDefinitionCreationFlag.STRONGLY_TYPED), "version 10 would choose its own types"
        return types.SimpleNamespace()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        assert network.parser(), "the parser, which owns the weights, was freed"
        assert config._input == network.input.name
        assert not config._tf32, "TF32 is enabled, so FP32 layers would round to ten mantissa bits"
        assert config._workspace <= 1 << 30
        for axis, sizes in zip(network.input.type.tensor_type.shape.dim, config._shapes.T, strict=True):
            assert axis.dim_param or (sizes == axis.dim_value).all()
        if _should_fail("build_serialized_network", self._logger):
            return None
        gpu_state.build_count += 1
        if gpu_state.failing_call == "deserialize_cuda_engine":
            gpu_state.failing_call = None  # Only the previously cached engine fails to load.
        return memoryview(pickle.dumps((_get_platform(), config._shapes, network.graph)))


def _get_platform():
    return sys.modules["tensorrt"].__version__, gpu_state.name


class Runtime:
    """A fake of `tensorrt.Runtime`."""

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        platform, shapes, graph = pickle.loads(serialized_engine)
        assert platform == _get_platform(), "the cache returned an engine for another GPU or TensorRT version"
        if _should_fail("deserialize_cuda_engine", self._logger):
            return None
        return ICudaEngine(self, shapes, onnx.load_model_from_string(graph))


class _OwnedObject:
    """An object that records a fault if it is freed after its parent."""

    def _set_parent(self, parent):
        parent, faults, fault = weakref.ref(parent), gpu_state.faults, f"{type(self).__name__} outlived its parent"
        weakref.finalize(self, lambda: parent() or faults.append(fault)).atexit = False


class ICudaEngine(_OwnedObject):
    """A fake of `tensorrt.ICudaEngine`."""

    def __init__(self, runtime, shapes, proto):
        self._set_parent(runtime)
        self._logger, self._shapes, self._skeleton = runtime._logger, shapes, _build_skeleton(proto)
        self._session = create_fp16_rounding_session(proto)

    def create_execution_context(self):
        return None if _should_fail("create_execution_context", self._logger) else IExecutionContext(self)


class IExecutionContext(_OwnedObject):
    """A fake of `tensorrt.IExecutionContext` that queues each inference on a fake stream."""

    def __init__(self, engine):
        self._set_parent(engine)
        self._engine, self._addresses, self._shapes = weakref.proxy(engine), {}, None
        self._input = engine._skeleton.graph.input[0].name
        self._is_busy = False

    def set_input_shape(self, name, shape):
        min_shape, _, max_shape = self._engine._shapes
        assert name == self._input
        assert isinstance(shape, tuple)
        assert not self._is_busy
        assert ((min_shape <= shape) & (shape <= max_shape)).all(), "the shape is outside the optimisation profile"
        skeleton = self._engine._skeleton
        skeleton.graph.input[0].CopyFrom(helper.make_tensor_value_info(name, TensorProto.UINT8, shape))
        outputs = onnx.shape_inference.infer_shapes(skeleton, strict_mode=True, data_prop=True).graph.output
        assert all(output.type.tensor_type.elem_type == TensorProto.FLOAT for output in outputs)
        self._shapes = {
            output.name: [axis.dim_value for axis in output.type.tensor_type.shape.dim] for output in outputs
        }
        self._shape = shape
        return True

    def get_tensor_shape(self, name):
        return Dims(self._shapes[name])

    def set_tensor_address(self, name, memory):
        assert memory % 256 == 0
        assert not self._is_busy
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        assert not self._is_busy, "a context runs one batch at a time"
        if _should_fail("execute_async_v3", self._engine._logger):
            return False
        sizes = {self._input: math.prod(self._shape)} | {
            name: 4 * math.prod(shape) for name, shape in self._shapes.items()
        }
        extents = sorted((self._addresses[name], self._addresses[name] + size) for name, size in sizes.items())
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(extents)), "tensors overlap"
        source, *targets = (
            _resolve_address(gpu_state.device_memory, self._addresses[name], size) for name, size in sizes.items()
        )

        def run_inference():
            gpu_state.batch_shapes.append(self._shape)
            outputs = self._engine._session.run(list(self._shapes), {self._input: source.reshape(self._shape)})
            for target, output in zip(targets, outputs, strict=True):
                target.view(np.float32)[:] = gpu_state.corrupt_output(output).ravel()
            self._is_busy = False

        self._is_busy = True
        gpu_state.streams[stream_handle].append(run_inference)
        return True


def _build_skeleton(proto):
    """Return a copy of `proto` with its large weights declared as inputs, which makes shape inference fast."""
    graph = proto.graph
    small_weights = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= 8]
    weight_inputs = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if math.prod(tensor.dims) > 8
    ]
    skeleton = helper.make_graph(graph.node, "skeleton", [*graph.input, *weight_inputs], graph.output, small_weights)
    return helper.make_model(skeleton, ir_version=proto.ir_version, opset_imports=proto.opset_import)


def create_fp16_rounding_session(proto):
    """Return a session that rounds every FP16 weight and tensor of `proto` to FP16. Sums within a layer stay FP32.

    By default, ONNX Runtime on a CPU keeps FP32 between FP16 layers, which would hide overflow and loss of precision.
    """
    graph, nodes = proto.graph, []
    value_infos = onnx.shape_inference.infer_shapes(_build_skeleton(proto)).graph.value_info
    fp16_names = {value.name for value in value_infos if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in fp16_names:
            if node.op_type == "Cast":
                node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            node.output[0] = f"{name}/exact"
            nodes.append(helper.make_node("Cast", node.output[:1], [f"{name}/rounded"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=TensorProto.FLOAT))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _RealSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


class _CudaSession(_RealSession):
    """A fake CUDA session that, like the real one, falls back to the CPU if the CUDA provider does not start."""

    def __init__(self, graph, options, providers, **kwargs):
        super().__init__(graph, options, ["CPUExecutionProvider"], **kwargs)
        self._shape = None
        self._uses_cuda = providers[0][0] == "CUDAExecutionProvider" and gpu_state.provider_starts

    def get_providers(self):
        return ["CUDAExecutionProvider"] * self._uses_cuda + super().get_providers()

    def io_binding(self):
        return _IoBinding()

    def run_with_iobinding(self, binding):
        assert not self._enable_fallback
        feed = {name: value.numpy() for name, value in binding.inputs.items()}
        gpu_state.batch_shapes.append(shape := next(iter(feed.values())).shape)
        assert self._shape in (None, shape), "a CUDA graph has one input shape"
        gpu_state.graph_capture_count += self._shape is None
        self._shape, binding.outputs = (
            shape,
            [gpu_state.corrupt_output(output) for output in self.run(binding.names, feed)],
        )


class _IoBinding:
    """A fake of `onnxruntime.IOBinding`."""

    def __init__(self):
        self.inputs, self.names, self.outputs = {}, [], []

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = value

    def bind_output(self, name, device):
        self.names.append(name)

    def synchronize_inputs(self):
        pass

    def copy_outputs_to_cpu(self):
        return self.outputs


TENSORRT_CLASSES = [
    Builder,
    BuilderFlag,
    Dims,
    ILogger,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParser,
    Runtime,
]
TENSORRT_RETURN_TYPES = [IBuilderConfig, ICudaEngine, IExecutionContext, IOptimizationProfile, ParserError]


def install(patch, cache_directory, tensorrt="11.4.0", cuda_provider=False):
    """Install the fakes until `patch` is undone, and return the new state. `tensorrt` is a version, or None."""
    global gpu_state
    gpu_state, load_library = FakeGpuState(), ctypes.CDLL
    patch.setenv("XDG_CACHE_HOME", str(cache_directory))
    patch.setattr("edgeface.inference.loader._gpu_network_cache", {})
    patch.setattr(
        ctypes,
        "CDLL",
        lambda name, *args, **kwargs: FakeDriver() if name == "libcuda.so.1" else load_library(name, *args, **kwargs),
    )
    module = types.ModuleType("tensorrt")
    vars(module).update({cls.__name__: cls for cls in TENSORRT_CLASSES}, __version__=tensorrt)
    patch.setitem(sys.modules, "tensorrt", module if tensorrt else None)
    patch.setitem(sys.modules, "cuda.bindings.runtime", Cudart())
    providers = ["CUDAExecutionProvider"] * cuda_provider + ["CPUExecutionProvider"]
    patch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    patch.setattr(
        onnxruntime, "preload_dlls", lambda: gpu_state.provider_starts or print("Failed to load libcudnn.so.9")
    )
    create_value = onnxruntime.OrtValue.ortvalue_from_numpy
    patch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", lambda array, *_: create_value(array))
    patch.setattr(onnxruntime, "InferenceSession", _CudaSession)
    return gpu_state
