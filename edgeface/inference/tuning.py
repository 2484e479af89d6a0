"""Application of a pack's low-rank weight corrections to a pretrained model's convolutions (see training/tune.py)."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeface.inference.onnx_model import OnnxModel


def read_graph(model: OnnxModel) -> onnx.ModelProto:
    """Read the ONNX graph of `model`, and apply its tuning if it has one."""
    proto = onnx.load_model_from_string(model.path.read_bytes())
    if model.tuning_path:
        apply_tuning(proto, model.tuning_path)
    return proto


def apply_tuning(proto: onnx.ModelProto, tuning_path: Path) -> None:
    """Add the corrections in `tuning_path` to the weights of `proto`, as Add nodes that backends fold at load time."""
    graph = proto.graph
    with np.load(tuning_path) as arrays:
        pending_layers = {key.rpartition("/")[0] for key in arrays}
        for index, node in reversed(list(enumerate(graph.node))):
            if (layer_name := node.output[0]) not in pending_layers:
                continue
            pending_layers.remove(layer_name)
            up_projection, down_projection, bias = (
                arrays[f"{layer_name}/{suffix}"].astype(float) for suffix in ("up", "down", "bias")
            )
            # The product is in float64, so that rounding to float32 hides the thread-dependent summation order.
            for input_index, delta in enumerate([(up_projection @ down_projection)[..., None, None], bias], 1):
                delta_name = f"{layer_name}/change{input_index}"
                graph.initializer.append(numpy_helper.from_array(delta.astype(np.float32), delta_name))
                if input_index < len(node.input):
                    graph.node.insert(
                        index, helper.make_node("Add", [node.input[input_index], delta_name], [f"{delta_name}/sum"])
                    )
                    node.input[input_index] = f"{delta_name}/sum"
                else:
                    node.input.append(delta_name)
    if pending_layers:
        raise ValueError(f"{tuning_path.name} corrects the layer {min(pending_layers)}, which this model lacks")
