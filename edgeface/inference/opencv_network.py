"""The fallback CPU backend, which uses OpenCV on machines where ONNX Runtime would abort."""

from collections.abc import Sequence
from threading import Lock

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import EdgefaceError
from edgeface.inference.graph_optimization import simplify_graph
from edgeface.inference.jetson import OFFLINE_CORES_REMEDY
from edgeface.inference.onnx_model import OnnxModel
from edgeface.inference.tuning import read_graph


class OpenCvNetwork:
    """A model on OpenCV's DNN module, run one image at a time under a lock.

    `fallback_reason` says why ONNX Runtime is not used, and is included in error messages.
    """

    def __init__(self, model: OnnxModel, fallback_reason: str) -> None:
        self._model, self._fallback_reason, self._lock = model, fallback_reason, Lock()
        try:
            simplify_graph(proto := read_graph(model))
            self._output_names = [output.name for output in proto.graph.output]
            self._network = cv2.dnn.readNetFromONNX(np.frombuffer(proto.SerializeToString(), np.uint8))
        except Exception as error:  # The exceptions of protobuf and OpenCV have no narrower common base class.
            raise self._create_error(error) from error

    def run(self, images: Sequence[Image]) -> list[Array]:
        heads_per_image = [self._run_image(image) for image in images]
        return [np.concatenate(head) for head in zip(*heads_per_image, strict=True)]

    def _run_image(self, image: Image) -> list[Array]:
        model = self._model
        batch = cv2.dnn.blobFromImage(image, 1 / model.std, mean=(model.mean,) * 3, swapRB=model.channel_order == "bgr")
        try:
            with self._lock:
                self._network.setInput(batch)
                return model.gather_heads(self._network.forward(self._output_names), 1)
        except cv2.error as error:
            raise self._create_error(error) from error

    def _create_error(self, error: Exception) -> EdgefaceError:
        cause = " ".join(str(error).split())
        return EdgefaceError(
            f"{self._model.path}: {self._fallback_reason}, and OpenCV cannot run it either ({cause}). "
            f"{OFFLINE_CORES_REMEDY}"
        )
