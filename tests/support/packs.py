"""A custom pack with a tiny embedder, like one that a user might supply."""

import hashlib

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeface.inference.packs import load_pack

HOG_DETECTOR = load_pack("dlib").manifest.detector


def build_tiny_model(rng, channels=8):
    """Return an ONNX embedder of one convolution and a PReLU with random weights, for inputs of (1, 3, 112, 112)."""
    weights = {
        "kernel": rng.normal(size=(channels, 3, 28, 28)),
        "slope": rng.uniform(-1.5, 1.5, (channels, 1, 1)),
    }
    nodes = [
        helper.make_node("Conv", ["picture", "kernel"], ["map"], strides=[28, 28]),
        helper.make_node("PRelu", ["map", "slope"], ["bent"]),
        helper.make_node("Flatten", ["bent"], ["embedding"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("picture", TensorProto.FLOAT, [1, 3, 112, 112])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


def write_custom_pack(directory, extra_toml="mean = 127.5\nstd = 127.5", detector=HOG_DETECTOR):
    """Write a tiny embedder and a manifest, whose [embedder] table ends with `extra_toml`. Return the latter's path."""
    onnx.save(build_tiny_model(np.random.default_rng(0)), directory / "mine.onnx")
    (directory / "mine.toml").write_text(f"""name = "mine"
[detector]
kind = "{detector.kind}"
file = "{detector.file}"
sha256 = "{detector.sha256}"
package = "{HOG_DETECTOR.package}"
[embedder]
file = "mine.onnx"
sha256 = "{hashlib.sha256((directory / "mine.onnx").read_bytes()).hexdigest()}"
{extra_toml}
""")
    return directory / "mine.toml"
