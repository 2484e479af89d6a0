"""ONNX graph transformations for the GPU backends. This file's checksum is part of every engine's cache key."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from edgeface.common.errors import EdgefaceError
from edgeface.inference.graph_optimization import make_shapes_dynamic, simplify_graph
from edgeface.inference.onnx_model import OnnxModel
from edgeface.inference.tuning import read_graph

INPUT_NAME = "pictures"
# ONNX Runtime 1.23 runs a Flatten of opset 21 on the CPU, which adds a copy in each direction.
_MAX_CUDA_OPSET = 20
# These operators stay in FP16 after a convolution. Each value is the number of leading inputs that are converted,
# because Resize's scales must remain FP32.
_FP16_INPUT_COUNTS = {"Relu": 1, "LeakyRelu": 1, "PRelu": 2, "Add": 2, "MaxPool": 1, "Resize": 1}


def get_output_names(model: OnnxModel) -> list[str]:
    return [f"output_{index}" for index in range(model.output_count)]


def build_gpu_graph(model: OnnxModel) -> onnx.ModelProto:
    """Return `model` as a graph of basic FP32 operators, with its preprocessing included.

    The input is uint8 RGB of shape (batch, height, width, 3), and `get_output_names` names the outputs.
    """
    try:
        proto = read_graph(model)
        make_shapes_dynamic(proto)
        simplify_graph(proto)  # TensorRT cannot read int8 weights with zero points.
        proto = _downgrade_opset(proto)
    except Exception as error:  # The exceptions of protobuf and ONNX have no narrower common base class.
        raise EdgefaceError(f"{model.path}: not a usable ONNX model: {error}") from error
    _prepend_preprocessing(proto.graph, model)
    original_names = [output.name for output in proto.graph.output[: model.output_count]]
    del proto.graph.output[:]
    for original_name, name in zip(original_names, get_output_names(model), strict=True):
        proto.graph.node.append(helper.make_node("Cast", [original_name], [name], to=TensorProto.FLOAT))
        proto.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return proto


def convert_to_fp16(proto: onnx.ModelProto) -> None:
    """Convert the convolutions, which dominate the run time, to FP16 in place. TensorRT 11 has no flag for this.

    Operators outside `_FP16_INPUT_COUNTS` stay in FP32. An embedder's last layer sums tens of thousands of terms,
    which is too many for FP16.
    """
    graph = proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    fp16_names: dict[str, str] = {}  # This maps a tensor's name to the name of its FP16 version, if it has one.
    fp16_only_tensors: set[str] = set()

    def cast_to_fp16(name: str) -> str:
        if name not in fp16_names:
            fp16_names[name] = f"{name}/half"
            if name in weights:
                values = numpy_helper.to_array(weights[name]).astype(np.float16)
                weights[fp16_names[name]] = numpy_helper.from_array(values, fp16_names[name])
            else:
                nodes.append(helper.make_node("Cast", [name], [fp16_names[name]], to=TensorProto.FLOAT16))
        return fp16_names[name]

    for node in graph.node:
        input_count = len(node.input) if node.op_type == "Conv" else _FP16_INPUT_COUNTS.get(node.op_type, 0)
        if node.op_type == "Conv" or fp16_only_tensors.intersection(node.input[:input_count]):
            node.input[:input_count] = [name and cast_to_fp16(name) for name in node.input[:input_count]]
            fp16_only_tensors.add(output_name := node.output[0])
            node.output[0] = fp16_names[output_name] = f"{output_name}/half"
        else:
            for name in sorted(fp16_only_tensors.intersection(node.input)):
                nodes.append(helper.make_node("Cast", [fp16_names[name]], [name], to=TensorProto.FLOAT))
                fp16_only_tensors.remove(name)
        nodes.append(node)
    used_names = {name for node in nodes for name in node.input}
    used_weights = [tensor for name, tensor in weights.items() if name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, used_weights))


def _downgrade_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return `proto` in an opset for which the CUDA provider has every kernel, or unchanged if conversion fails."""
    if any(not opset.domain and opset.version > _MAX_CUDA_OPSET for opset in proto.opset_import):
        with suppress(RuntimeError, version_converter.ConvertError):
            proto = version_converter.convert_version(proto, _MAX_CUDA_OPSET)
            del proto.graph.value_info[:]
    return proto


def _prepend_preprocessing(graph: onnx.GraphProto, model: OnnxModel) -> None:
    """Make `graph` take uint8 images, so that a quarter as many bytes are uploaded and the CPU only copies them."""
    preprocessing_nodes: list[onnx.NodeProto] = []

    def append_node(operator: str, *constants: object, **attributes: Any) -> None:
        name = f"{INPUT_NAME}/{operator}"
        tensors = [numpy_helper.from_array(np.asarray(value), f"{name}/by") for value in constants]
        graph.initializer.extend(tensors)
        inputs = [
            preprocessing_nodes[-1].output[0] if preprocessing_nodes else INPUT_NAME,
            *(tensor.name for tensor in tensors),
        ]
        preprocessing_nodes.append(helper.make_node(operator, inputs, [name], **attributes))

    append_node("Cast", to=TensorProto.FLOAT)  # Cast is first, because TensorRT has no other operator for uint8.
    append_node("Transpose", perm=[0, 3, 1, 2])
    if model.channel_order == "bgr":
        append_node("Gather", np.array([2, 1, 0], np.int32), axis=1)
    if (model.mean, model.std) != (0, 1):
        append_node("Sub", np.float32(model.mean))
        append_node("Div", np.float32(model.std))
    for node in graph.node:
        node.input[:] = [
            preprocessing_nodes[-1].output[0] if name == graph.input[0].name else name for name in node.input
        ]
    for preprocessing_node in reversed(preprocessing_nodes):
        graph.node.insert(0, preprocessing_node)
    # A constant height and width are declared, so that the layers' shapes can be inferred statically.
    has_fixed_size = len(model.profiles) == 1 and model.profiles[0].min_shape[1:] == model.profiles[0].max_shape[1:]
    spatial_dims = model.profiles[0].max_shape[1:] if has_fixed_size else ("height", "width")
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, ["batch", *spatial_dims, 3]))
