"""The `Network` implementation that forwards calls to an `InferenceServer`."""

import threading
from collections.abc import Callable, Sequence

from edgeface.common.arrays import Array, Image
from edgeface.inference.onnx_model import OnnxModel, ShapeProfile
from edgeface.inference.transport import ArrayChannel


class InferenceClient:
    """A proxy for a model in an `InferenceServer`. Each calling thread gets its own channel from `open_channel`."""

    def __init__(self, model: OnnxModel, open_channel: Callable[[], ArrayChannel]) -> None:
        self._model, self._open_channel = model, open_channel
        self._thread_state = threading.local()

    def run(self, images: Sequence[Image]) -> list[Array]:
        return self._model.run_in_batches(images, self._run_batch)

    def _run_batch(self, _: ShapeProfile, images: Sequence[Image]) -> list[Array]:
        # The channel is reused only after a reply, so that no call receives the reply to an interrupted call.
        channel: ArrayChannel = vars(self._thread_state).pop("channel", None) or self._open_channel()
        channel.send(self._model.role, [images])
        error, heads = channel.receive()
        self._thread_state.channel = channel
        if error:
            raise error
        return [head.copy() for head in heads]
