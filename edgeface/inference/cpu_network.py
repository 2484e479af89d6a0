"""The CPU backend, and the ONNX Runtime options that the CUDA backend shares with it."""

import platform
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import onnxruntime

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import EdgefaceError
from edgeface.inference.graph_optimization import expand_prelu, make_shapes_dynamic
from edgeface.inference.onnx_model import OnnxModel
from edgeface.inference.tuning import read_graph

# The calling program may have imported ONNX Runtime before ORT_DISABLE_TELEMETRY was set.
onnxruntime.disable_telemetry_events()


class CpuNetwork:
    """A model on ONNX Runtime's CPU provider. Each call uses one core."""

    def __init__(self, model: OnnxModel) -> None:
        self._model, self._channel_step = model, -1 if model.channel_order == "bgr" else 1
        options = create_session_options()
        # This setting dequantises int8 weights once at load time, instead of on every call.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        try:
            proto = read_graph(model)
            make_shapes_dynamic(proto)
            if platform.machine() == "x86_64":
                expand_prelu(proto)
            self._input_name, serialized_graph = proto.graph.input[0].name, proto.SerializeToString()
            del proto
            self._session = onnxruntime.InferenceSession(serialized_graph, options, ["CPUExecutionProvider"])
            self._session._model_bytes = None  # The session needs this copy of the graph only to change providers.
        except Exception as error:  # The exceptions of protobuf and ONNX Runtime have no narrower common base class.
            raise EdgefaceError(f"{model.path}: not a usable ONNX model: {error}") from error

    def run(self, images: Sequence[Image]) -> list[Array]:
        model = self._model
        batch = np.empty((len(images), 3, *images[0].shape[:2]), np.float32)
        for planes, image in zip(batch, images, strict=True):
            for plane, channel in zip(planes, cv2.split(image)[:: self._channel_step], strict=True):
                plane[:] = channel  # This is several times faster than blobFromImages or a transposed copy.
        if (model.mean, model.std) != (0, 1):
            batch = (batch - model.mean) / model.std
        try:
            return model.gather_heads(self._session.run(None, {self._input_name: batch}), len(images))
        except Exception as error:
            raise EdgefaceError(f"{model.path}: fails on float input of shape {batch.shape}: {error}") from error


def create_session_options() -> Any:
    """Return options for a single-threaded ONNX Runtime session that logs only fatal errors."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # Memory patterns would retain a block for every batch size.
    options.log_severity_level = 4
    return options
