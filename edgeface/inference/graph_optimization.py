"""In-place optimisations of an ONNX graph that do not change its output."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeface.common.arrays import Array


def make_shapes_dynamic(proto: onnx.ModelProto) -> None:
    """Make the batch size, height and width dynamic, and make the weights constants instead of inputs."""
    graph = proto.graph
    del graph.input[1:]  # Some exporters list the weights as inputs after the image.
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")
    for axis in ("batch", "channels", "height", "width"):
        graph.input[0].type.tensor_type.shape.dim.add().dim_param = axis
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    del graph.value_info[:]
    proto.ir_version = max(proto.ir_version, 4)  # IR versions below 4 require the weights to be inputs.


def simplify_graph(proto: onnx.ModelProto) -> None:
    """Fold constants such as dequantised int8 weights, fuse batch norms into convolutions, and remove dropout."""
    from onnx.reference import (
        ReferenceEvaluator,
    )  # The import is slow, and the ONNX Runtime CPU backend never needs it.

    graph, opsets = proto.graph, {opset.domain: opset.version for opset in proto.opset_import}
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = list[onnx.NodeProto]()
    use_counts = Counter(
        [*(name for node in graph.node for name in node.input), *(output.name for output in graph.output)]
    )
    convolutions = {
        node.output[0]: node for node in graph.node if node.op_type == "Conv" and use_counts[node.output[0]] == 1
    }
    for node in graph.node:
        inputs = [name for name in node.input if name]
        convolution = convolutions.get(inputs[0]) if node.op_type == "BatchNormalization" else None
        if all(name in constants for name in inputs):
            results = ReferenceEvaluator(node, opsets=opsets).run(None, {name: constants[name] for name in inputs})
            constants.update(zip(node.output, list[Any](results), strict=False))
        elif convolution and all(name in constants for name in (*inputs[1:], *convolution.input[1:])):
            _fuse_batch_norm(convolution, node, constants)
        elif node.op_type == "Dropout" and len(node.output) == 1:
            nodes.append(helper.make_node("Identity", node.input[:1], node.output))
        else:
            nodes.append(node)
    used_names = dict.fromkeys(name for node in nodes for name in node.input if name in constants)
    weights = [numpy_helper.from_array(np.asarray(constants[name]), name) for name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input[:1], graph.output, weights))
    proto.ir_version = max(proto.ir_version, 4)


def _fuse_batch_norm(convolution: onnx.NodeProto, batch_norm: onnx.NodeProto, constants: dict[str, Any]) -> None:
    """Fold `batch_norm` into the kernel and bias of the preceding `convolution`, and add those to `constants`."""
    scale, shift, mean, variance = (constants[name] for name in batch_norm.input[1:])
    factor = scale / np.sqrt(
        variance + next((attribute.f for attribute in batch_norm.attribute if attribute.name == "epsilon"), 1e-5)
    )
    kernel, *bias = (constants[name] for name in convolution.input[1:])
    fused_names = [f"{batch_norm.output[0]}/{suffix}" for suffix in ("kernel", "bias")]
    constants[fused_names[0]] = kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1))
    constants[fused_names[1]] = (sum(bias) - mean) * factor + shift
    convolution.input[1:], convolution.output[0] = fused_names, batch_norm.output[0]


def densify_depthwise(proto: onnx.ModelProto, max_channels: int = 64) -> None:
    """Rewrite each depthwise convolution of up to `max_channels` as a dense one with a diagonal kernel.

    cuDNN compiles a kernel at run time for each new shape of a depthwise convolution, which takes 1.5 s for YuNet.
    """
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        group = next((attribute for attribute in node.attribute if attribute.name == "group"), None)
        if node.op_type == "Conv" and group and 1 < group.i <= max_channels and node.input[1] in weights:
            kernel = numpy_helper.to_array(weights[node.input[1]])
            if kernel.shape[:2] == (group.i, 1) and kernel.ndim == 4:
                dense_kernel = kernel * np.eye(group.i, dtype=kernel.dtype)[..., None, None]
                node.input[1], group.i = f"{node.output[0]}/dense", 1
                proto.graph.initializer.append(numpy_helper.from_array(dense_kernel, node.input[1]))


def expand_prelu(proto: onnx.ModelProto) -> None:
    """Rewrite each per-channel PRelu(x) as `slope * x + (1 - slope) * Relu(x)`, with depthwise convolutions.

    On x86, ONNX Runtime convolves in a blocked memory layout that its PRelu does not support, so it converts every
    feature map in both directions. That takes longer than the convolutions themselves.
    """
    graph = proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "PRelu" or node.input[1] not in weights:
            continue
        slope = numpy_helper.to_array(weights[node.input[1]])
        if slope.size == 1 or slope.shape not in [(slope.size, 1, 1), (1, slope.size, 1, 1)]:
            continue
        slope, input_name, output_name = slope.reshape(-1, 1, 1, 1), node.input[0], node.output[0]
        linear_term, intermediate, relu_term = (f"{output_name}/{suffix}" for suffix in ("flat", "inner", "bent"))
        if (slope <= 1).all():  # A non-negative factor lets the Relu come last, where it fuses with the convolution.
            new_nodes = [
                _create_scale_node(graph, input_name, 1 - slope, intermediate),
                helper.make_node("Relu", [intermediate], [relu_term]),
            ]
        else:
            new_nodes = [
                helper.make_node("Relu", [input_name], [intermediate]),
                _create_scale_node(graph, intermediate, 1 - slope, relu_term),
            ]
        new_nodes += [
            _create_scale_node(graph, input_name, slope, linear_term),
            helper.make_node("Add", [relu_term, linear_term], [output_name]),
        ]
        del graph.node[index]
        for new_node in reversed(new_nodes):
            graph.node.insert(index, new_node)


def _create_scale_node(graph: onnx.GraphProto, input_name: str, factors: Array, output_name: str) -> onnx.NodeProto:
    """Return a depthwise convolution that multiplies each channel by its factor, and add `factors` to `graph`."""
    graph.initializer.append(numpy_helper.from_array(factors, f"{output_name}/factor"))
    return helper.make_node(
        "Conv", [input_name, f"{output_name}/factor"], [output_name], group=factors.size, kernel_shape=[1, 1]
    )
