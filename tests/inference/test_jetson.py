"""Tests for a Jetson with offline CPU cores, on which importing ONNX Runtime aborts."""

import sys
from types import SimpleNamespace

import pytest
from conftest import HOPPER
from support import fake_nvidia
from support.packs import write_custom_pack

from edgeface.common.errors import EdgefaceError
from edgeface.inference import devices, jetson
from edgeface.inference.devices import use_device
from edgeface.inference.gpu_graphs import build_gpu_graph
from edgeface.inference.onnx_model import fetch_onnx_models
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder


def simulate_jetson(monkeypatch, sysfs_directory, machine="aarch64", online="0-3", version="1.23.2"):
    """Simulate a six-core `machine` with the cores `online` and ONNX Runtime `version`. The defaults would abort."""
    (sysfs_directory / "online").write_text(f"{online}\n")
    (sysfs_directory / "present").write_text("0-5\n")
    monkeypatch.setattr(jetson, "CPU_SYSFS_DIRECTORY", sysfs_directory)
    monkeypatch.setattr(jetson, "platform", SimpleNamespace(machine=lambda: machine))
    monkeypatch.setattr(
        jetson, "metadata", SimpleNamespace(distributions=lambda name: [SimpleNamespace(version=version)])
    )


@pytest.mark.parametrize("overrides", [{"machine": "x86_64"}, {"online": "0-5"}, {"version": "1.27.0"}])
def test_unaffected_machine_has_no_abort_reason(monkeypatch, tmp_path, overrides):
    simulate_jetson(monkeypatch, tmp_path, **overrides)
    assert jetson.get_onnx_runtime_abort_reason() is None


def test_tensorrt_and_cpu_run_without_onnx_runtime_and_warn(shared_directory, monkeypatch, tmp_path, caplog):
    def compute_embedding(pack):
        cropper = FaceCropper(pack)
        return Embedder(pack).embed([cropper.crop_face(HOPPER, cropper.finder.detect_in_photo(HOPPER)[0])])[0]

    expected_embedding = compute_embedding(pack := load_pack("sface", shared_directory / "models"))
    fake_nvidia.install(monkeypatch, tmp_path)
    simulate_jetson(monkeypatch, tmp_path)
    # fake_nvidia keeps its own reference to ONNX Runtime, so blocking these imports does not affect it.
    for module in ("onnxruntime", "edgeface.inference.cpu_network"):
        monkeypatch.setitem(sys.modules, module, None)
    devices._log_opencv_fallback.cache_clear()  # The warning is logged once per process.
    for device in ("cpu", "tensorrt"):
        assert compute_embedding(use_device(pack, device)) @ expected_embedding > 0.99
    assert "nvpmodel" in caplog.text


def test_cuda_error_suggests_nvpmodel(monkeypatch, tmp_path):
    pack = load_pack(write_custom_pack(tmp_path))
    fake_nvidia.install(monkeypatch, tmp_path)
    simulate_jetson(monkeypatch, tmp_path)
    with pytest.raises(EdgefaceError, match=r"only cores 0-3 of 0-5.*nvpmodel"):
        use_device(pack, "cuda")


@pytest.fixture(scope="module")
def gpu_graphs(shared_directory):
    """The GPU graphs of the `sface` pack's detector and embedder."""
    detector, embedder = fetch_onnx_models(load_pack("sface", shared_directory / "models"))
    return build_gpu_graph(detector), build_gpu_graph(embedder)


def test_gpu_graphs_use_an_opset_that_the_cuda_provider_supports(gpu_graphs):
    assert max(opset.version for proto in gpu_graphs for opset in proto.opset_import) <= 20


def test_gpu_graphs_have_fused_batch_normalization(gpu_graphs):
    for proto in gpu_graphs:
        assert [node.op_type for node in proto.graph.node].count("BatchNormalization") <= 2
