"""Tests of device selection, TensorRT's engines and buffers, and their error handling. The GPU is a fake."""

import gc
import hashlib
import logging
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from conftest import HOPPER, compose_frame, run_cli, save_jpeg
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from support import fake_nvidia
from support.packs import write_custom_pack
from typer.testing import CliRunner

import edgeface
from edgeface.cli.app import app
from edgeface.common.errors import InputError, UsageError
from edgeface.demo import write_clip
from edgeface.inference.devices import use_device
from edgeface.inference.gpu import DeviceError
from edgeface.inference.gpu_graphs import build_gpu_graph, convert_to_fp16
from edgeface.inference.loader import load_network, unload_backend
from edgeface.inference.onnx_model import OnnxModel, ShapeProfile, create_yunet_model, fetch_onnx_models
from edgeface.inference.packs import load_pack
from edgeface.inference.trt_engine_cache import get_engine_cache_directory
from edgeface.inference.trt_network import TensorRtNetwork
from edgeface.media.decoding.decoders import create_hwaccel
from edgeface.media.images import read_photo
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

CROP = np.ascontiguousarray(HOPPER[:112, :112])


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path, caplog):
    """The state of a fake GPU with TensorRT and the CUDA provider. Teardown asserts that no API misuse was recorded."""
    caplog.set_level(logging.INFO, "edgeface")
    state = fake_nvidia.install(monkeypatch, tmp_path / "cache", cuda_provider=True)
    yield state
    assert state.faults == []


@pytest.fixture
def pack(tmp_path):
    return load_pack(write_custom_pack(tmp_path, "mean = 127.5\nstd = 127.5\nbatch = 4"))


def reload_on_tensorrt(pack):
    """Load `pack` on TensorRT with an empty in-memory cache, as a new process would."""
    unload_backend("tensorrt")
    return use_device(pack, "tensorrt")


def raise_missing_driver():
    raise OSError("libcuda.so.1: cannot open shared object file")


def test_auto_prefers_tensorrt_then_cuda_then_cpu_and_logs_the_reason(fake_gpu, pack, caplog, monkeypatch):
    assert use_device(pack, "auto").device == "tensorrt"
    assert "Using tensorrt on Fake GPU for the embedder" in caplog.messages[-1]
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert use_device(pack, "auto").device == "cuda"
    assert "TensorRT is not installed" in caplog.messages[-1]
    unload_backend("cuda")
    fake_gpu.provider_starts = False
    assert use_device(pack, "auto").device == "cpu"
    assert all(substring in caplog.messages[-1] for substring in ("not Fake GPU", "TensorRT is not", "libcudnn.so.9"))
    fake_gpu.init_status = 100
    assert use_device(pack, "auto").device == "cpu"
    assert "no CUDA-capable device" in caplog.messages[-1]


@pytest.mark.parametrize("device", ["tensorrt", "cuda"])
def test_explicit_device_never_falls_back(pack, device, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path, tensorrt=None)
    error_pattern = {"tensorrt": r"TensorRT is not installed.*\[tensorrt\]", "cuda": "onnxruntime-gpu is not.*--cuda"}[
        device
    ]
    with pytest.raises(DeviceError, match=f"--device {device}: {error_pattern}"):
        use_device(pack, device)


@pytest.mark.parametrize("device", ["tensorrt", "cuda"])
def test_gpu_is_rejected_for_dlib_pack(fake_gpu, device):
    with pytest.raises(DeviceError, match="dlib pack has no model that runs on a GPU"):
        use_device(load_pack("dlib"), device)


@pytest.mark.parametrize("device", ["tensorrt", "cuda"])
def test_missing_driver_raises_picklable_error(pack, device, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path, tensorrt=None)
    monkeypatch.setattr(fake_nvidia, "FakeDriver", raise_missing_driver)
    with pytest.raises(DeviceError, match="no NVIDIA driver") as exception_info:
        use_device(pack, device)
    assert str(pickle.loads(pickle.dumps(exception_info.value))) == str(exception_info.value)


def test_enroll_fails_without_the_requested_gpu_and_creates_no_gallery(pack, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = ["--gallery", tmp_path / "g.db", "--pack", pack.reference, "--device", "tensorrt"]
    result = run_cli("enroll", save_jpeg(tmp_path / "a.jpg", HOPPER), *arguments)
    assert (result.returncode, (tmp_path / "g.db").exists()) == (1, False)
    assert "--device tensorrt" in result.stderr
    assert "NVIDIA" in result.stderr


def test_unknown_device_is_rejected(pack):
    with pytest.raises(UsageError, match="not 'gpu'"):
        use_device(pack, "gpu")


def test_unsupported_tensorrt_version_is_reported(pack, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path, tensorrt="8.6.2")
    with pytest.raises(DeviceError, match=r"8\.6\.2, and edgeface needs 10 or 11"):
        use_device(pack, "tensorrt")


def test_tensorrt_import_failure_is_not_reported_as_not_installed(fake_gpu, pack, monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(DeviceError, match="installed but does not load: libnvdla"):
        use_device(pack, "tensorrt")


def test_cuda_provider_startup_failure_prints_nothing_to_stdout(fake_gpu, pack, capsys):
    fake_gpu.provider_starts = False
    with pytest.raises(DeviceError, match="could not start its CUDA provider: Failed to load libcudnn"):
        use_device(pack, "cuda")
    assert not capsys.readouterr().out


def test_cuda_graph_is_captured_once_per_padded_shape(fake_gpu, shared_directory):
    network = load_network(fetch_onnx_models(load_pack("sface", shared_directory / "models"))[0], "cuda")
    initial_capture_count = fake_gpu.graph_capture_count
    for batch_size, height, width in [(1, 128, 128), (3, 128, 128), (1, 288, 512), (2, 128, 128), (1, 512, 288)] * 2:
        assert len(network.run([np.zeros((height, width, 3), np.uint8)] * batch_size)[0]) == batch_size
    # The CPU parity check has already captured two of the four padded shapes.
    assert fake_gpu.graph_capture_count - initial_capture_count == 2


def test_nvdec_shares_the_primary_context_with_the_flags_that_ffmpeg_requires(fake_gpu):
    assert create_hwaccel("nvdec").options["primary_ctx"] == "1"
    assert fake_gpu.context_flags == 4


def test_onnx_runtime_packages_conflict_only_in_the_same_directory(fake_gpu, pack, monkeypatch, tmp_path):
    def install_distribution(name, directory_name):
        (dist_info := tmp_path / directory_name / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True)
        (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        monkeypatch.syspath_prepend(dist_info.parent)

    install_distribution("onnxruntime-gpu", "system")
    assert use_device(pack, "cuda").device == "cuda"
    install_distribution("onnxruntime", "both")
    install_distribution("onnxruntime-gpu", "both")
    with pytest.raises(DeviceError, match=r"both installed.*Uninstall both"):
        use_device(pack, "cuda")


@pytest.mark.parametrize("device", ["tensorrt", "cuda"])
@pytest.mark.parametrize(
    ("corrupt_output", "error_pattern"),
    [
        (lambda rows: np.where(np.arange(rows.shape[1]) == 3, np.nan, rows), "not finite"),
        (lambda rows: rows + 0.07 * np.roll(rows, 1, axis=1), r"cosine 0\.99\d+ to the CPU's"),
        # This case corrupts only the last row of a full batch.
        (lambda rows: rows * (np.arange(len(rows)) < 15)[:, None], r"cosine 0\.0"),
    ],
)
def test_gpu_that_fails_the_cpu_parity_check_is_never_used(fake_gpu, pack, device, corrupt_output, error_pattern):
    fake_gpu.corrupt_output = corrupt_output
    with pytest.raises(DeviceError, match=f"refused on {device}: .*{error_pattern}"):
        Embedder(replace(pack, device=device))
    assert use_device(pack, "auto").device == "cpu"
    gc.collect()
    assert fake_gpu.device_memory == fake_gpu.pinned_memory == fake_gpu.streams == {}


def test_buffers_are_allocated_once_and_later_calls_do_not_overwrite_results(fake_gpu, pack):
    pack = use_device(pack, "tensorrt")
    allocation_count, first_embeddings = fake_gpu.allocation_count, Embedder(pack).embed([CROP])
    fake_gpu.batch_shapes.clear()
    Embedder(pickle.loads(pickle.dumps(pack))).embed([CROP[::-1]] * 20)
    assert [shape[0] for shape in fake_gpu.batch_shapes] == [16, 4]
    assert fake_gpu.allocation_count == allocation_count
    assert first_embeddings[0] @ Embedder(replace(pack, device="cpu")).embed([CROP])[0] > 0.9999


def test_model_with_batch_size_1_is_never_batched(fake_gpu, tmp_path):
    embedder = Embedder(use_device(load_pack(write_custom_pack(tmp_path)), "tensorrt"))
    assert len(embedder.embed([CROP] * 3)) == 3
    assert {embedder.batch_size, *(shape[0] for shape in fake_gpu.batch_shapes)} == {1}


def test_engine_is_rebuilt_only_when_its_cache_key_changes(fake_gpu, pack, tmp_path, monkeypatch):
    def replace_embedder_fields(**overrides):
        embedder = pack.manifest.embedder.model_copy(update=overrides)
        return replace(pack, manifest=pack.manifest.model_copy(update={"embedder": embedder}))

    def count_builds(pack):
        initial_build_count = fake_gpu.build_count
        reload_on_tensorrt(pack)
        return fake_gpu.build_count - initial_build_count

    assert [count_builds(pack), count_builds(pack)] == [1, 0]
    assert [
        count_builds(replace_embedder_fields(**overrides))
        for overrides in ({"mean": 0}, {"std": 9}, {"colour": "bgr"}, {"batch": 20})
    ] == [1] * 4
    fake_gpu.name = "Another GPU"
    assert count_builds(pack) == 1
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "10.3.0")
    assert [count_builds(pack), count_builds(pack)] == [1, 0]
    model = onnx.load(path := tmp_path / "mine.onnx")
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.ones((8, 1, 1), np.float32), "slope"))
    onnx.save(model, path)
    assert count_builds(replace_embedder_fields(sha256=hashlib.sha256(path.read_bytes()).hexdigest())) == 1


@pytest.mark.parametrize("failure_mode", ["empty", "truncated", "bit flip", "refused"])
def test_cached_engine_that_fails_to_load_is_rebuilt(fake_gpu, pack, failure_mode):
    reload_on_tensorrt(pack)
    (path,) = get_engine_cache_directory().glob("*.engine")
    valid_content = path.read_bytes()
    flipped_content = valid_content[:9000] + bytes([valid_content[9000] ^ 1]) + valid_content[9001:]
    path.write_bytes(
        {"empty": b"", "truncated": valid_content[:-1], "bit flip": flipped_content, "refused": valid_content}[
            failure_mode
        ]
    )
    fake_gpu.failing_call = "deserialize_cuda_engine" if failure_mode == "refused" else None
    reload_on_tensorrt(reload_on_tensorrt(pack))
    assert (fake_gpu.build_count, path.read_bytes()) == (2, valid_content)


def test_concurrent_loads_share_one_engine_build(fake_gpu, pack):
    (model,) = fetch_onnx_models(pack)
    with ThreadPoolExecutor(3) as pool:
        networks = list(pool.map(TensorRtNetwork, [model] * 3))
    assert fake_gpu.build_count == 1
    assert len({network.run([CROP])[0].tobytes() for network in networks}) == 1


def test_full_disk_leaves_no_partial_engine_file(fake_gpu, pack, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(DeviceError, match=r"No space left.*XDG_CACHE_HOME"):
        reload_on_tensorrt(pack)
    assert [path.name for path in get_engine_cache_directory().iterdir()] == ["lock"]


def test_unwritable_cache_is_reported_before_building(fake_gpu, pack, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(DeviceError, match="cannot cache TensorRT engines in"):
        reload_on_tensorrt(pack)
    assert fake_gpu.build_count == 0


@pytest.mark.parametrize(
    "failing_call", ["parse", "build_serialized_network", "create_execution_context", "execute_async_v3"]
)
def test_device_error_includes_the_tensorrt_error_message(fake_gpu, pack, failing_call):
    fake_gpu.failing_call = failing_call
    with pytest.raises(
        DeviceError, match=r"mine\.onnx: " + ("No importer" if failing_call == "parse" else f"{failing_call} ran out")
    ):
        reload_on_tensorrt(pack)
    gc.collect()
    assert fake_gpu.device_memory == fake_gpu.pinned_memory == fake_gpu.streams == {}


def test_gpu_out_of_memory_is_reported_with_a_remedy(fake_gpu, pack):
    fake_gpu.free_memory_bytes = 1000
    with pytest.raises(DeviceError, match=r"out of memory.*Close other programs"):
        reload_on_tensorrt(pack)


def test_failed_call_does_not_corrupt_the_next_result(fake_gpu, pack):
    embedder = Embedder(reload_on_tensorrt(pack))
    expected, fake_gpu.failing_call = embedder.embed([CROP]), "execute_async_v3"
    with pytest.raises(DeviceError):
        embedder.embed([CROP[::-1]] * 2)
    fake_gpu.failing_call = None
    np.testing.assert_array_equal(embedder.embed([CROP]), expected)


def test_image_larger_than_every_shape_profile_is_rejected(tmp_path):
    with pytest.raises(InputError, match="at most 1920 x 1920 pixels, and this input needs 2560 x 1440"):
        create_yunet_model(tmp_path).run_in_batches([np.zeros((1440, 2560, 3), np.uint8)], None)


def test_models_build_populates_the_engine_cache(fake_gpu, pack):
    result = CliRunner().invoke(app, ["models", "build", "--pack", pack.reference])
    assert result.exit_code == 0
    assert all(substring in result.stdout for substring in ("Fake GPU", "embedder", str(get_engine_cache_directory())))
    reload_on_tensorrt(pack)
    assert fake_gpu.build_count == 1


def test_worker_modules_and_auto_without_a_gpu_import_no_backend(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """import sys, edgeface.vision.embedder, edgeface.tracking.processor
from edgeface.inference import devices, packs
print(devices.use_device(packs.load_pack("sface"), "auto").device, *sys.modules)"""
    device, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert device == "cpu"
    assert {"onnxruntime", "onnx", "dlib", "tensorrt", "cuda"}.isdisjoint(modules)


# Each layer is an operator and the index of the earlier tensor that an Add takes as its second input.
LAYER_SEQUENCES = st.lists(
    st.tuples(st.sampled_from(["Conv", "Relu", "PRelu", "Add", "Mul", "Tanh"]), st.integers(0, 9)), max_size=7
)


@given(LAYER_SEQUENCES, st.sampled_from(["rgb", "bgr"]))
def test_fp16_conversion_preserves_the_output_of_any_layer_sequence(tmp_path_factory, layers, channel_order):
    rng, tensor_names, nodes = np.random.default_rng(0), ["x"], []
    weights = {"kernel": rng.normal(size=(3, 3, 1, 1)) / 2, "slope": rng.normal(size=(3, 1, 1))}
    for operator, skip_index in [("Conv", 0), *layers]:
        skip_input = tensor_names[skip_index % len(tensor_names)]
        extra_inputs = {"Conv": ["kernel"], "PRelu": ["slope"], "Add": [skip_input], "Mul": ["slope"]}.get(operator, [])
        nodes.append(helper.make_node(operator, [tensor_names[-1], *extra_inputs], [f"t{len(tensor_names)}"]))
        tensor_names.append(f"t{len(tensor_names)}")
    inputs_and_outputs = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, 8, 8])] for name in ("x", tensor_names[-1])
    ]
    initializers = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "g", *inputs_and_outputs, initializers)
    path = tmp_path_factory.mktemp("graph") / "g.onnx"
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    model = OnnxModel("embedder", path, (ShapeProfile((1, 8, 8), (1, 8, 8), (2, 8, 8)),), channel_order, 100, 80)
    convert_to_fp16(proto := build_gpu_graph(model))
    value_infos = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True).graph.value_info
    fp16_names = {value.name for value in value_infos if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    assert all(node.output[0] in fp16_names for node in proto.graph.node if node.op_type == "Conv")
    images = rng.integers(0, 256, (2, 8, 8, 3), np.uint8)
    (actual,) = fake_nvidia.create_fp16_rounding_session(proto).run(None, {"pictures": images})
    (expected,) = load_network(model, "cpu").run(images)
    np.testing.assert_allclose(actual.reshape(2, -1), expected, atol=0.01 * np.abs(expected).max() + 1e-3)


@pytest.mark.parametrize("pack_name", ["sface", "arcface"])
def test_fp16_embeddings_match_fp32_on_real_faces(pack_name, shared_directory, tmp_path, monkeypatch):
    fake_nvidia.install(monkeypatch, tmp_path)
    cropper = FaceCropper(pack := load_pack(pack_name, shared_directory / "models"))
    photos = map(read_photo, sorted((shared_directory / "data/lfw/fit").glob("*/*.jpg"))[:400:50])
    crops = [cropper.crop_face(photo, cropper.finder.detect_in_photo(photo)[0]) for photo in photos]
    fp32_embeddings = Embedder(pack).embed(crops)
    fp16_embeddings = Embedder(replace(pack, device="tensorrt")).embed(crops)
    assert (fp32_embeddings * fp16_embeddings).sum(axis=1).min() >= 0.999
    assert np.abs(fp32_embeddings - fp16_embeddings).max() > 1e-5, "FP16 was not in effect"


@pytest.mark.parametrize("job", ["replay", "run"])
def test_gpu_error_stops_the_job_and_finalizes_open_encounters(fake_gpu, gallery_factory, tmp_path, job):
    gallery, events = gallery_factory("sface"), []
    write_clip(tmp_path / "a.mp4", [compose_frame((HOPPER, 10, 10), size=(240, 240))] * 600, frame_rate=5)

    def inject_gpu_failure(event):
        events.append(event)
        fake_gpu.failing_call = "execute_async_v3"

    with pytest.raises(DeviceError, match="execute_async_v3 ran out"):
        getattr(edgeface, job)(tmp_path / "a.mp4", gallery, device="tensorrt", on_event=inject_gpu_failure)
    assert [(event.final, event.decision) for event in events] == [(False, "candidate"), (True, "candidate")]
