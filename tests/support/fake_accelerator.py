"""A fake accelerator whose calls take a fixed time, whatever their batch size."""

import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from edgeface.inference.loader import create_remote_loader
from edgeface.inference.onnx_model import create_yunet_model
from edgeface.vision.detectors import YuNet


class FixedLatencyNetwork:
    """A network that returns `compute(image)` for each image after `latency` seconds, and records batch sizes."""

    def __init__(self, compute, latency=0.003):
        self.latency, self._compute = latency, compute
        self.batch_sizes = defaultdict(list)  # The key is the images' (height, width).

    def run(self, images):
        deadline = time.perf_counter() + self.latency
        self.batch_sizes[images[0].shape[:2]].append(len(images))
        heads = [np.concatenate(rows) for rows in zip(*map(self._compute, images), strict=True)]
        time.sleep(max(deadline - time.perf_counter(), 0))
        return heads


def send_region_requests(connection, inference):
    """Send single region-detection requests to the server from a child process, until the deadline it receives."""
    network = create_remote_loader(inference)(create_yunet_model(Path()), "cuda")
    images = [np.zeros((YuNet.region_input_side, YuNet.region_input_side, 3), np.uint8)]
    connection.send("ready")
    deadline = connection.recv()
    while time.monotonic() < deadline:
        network.run(images)
    connection.send("finished")
