"""Tests of manifests, and of the lookup, download and verification of model files."""

import http.server
import os
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import HOPPER, run_cli, save_jpeg
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support.packs import HOG_DETECTOR, build_tiny_model, write_custom_pack

import edgeface
from edgeface.common.checksum import compute_sha256
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.graph_optimization import expand_prelu
from edgeface.inference.packs import BUILT_IN_PACKS, load_pack
from edgeface.vision.embedder import Embedder


def run_onnx(model, batch):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"picture": batch})[0]


@given(st.integers(0, 1000), st.integers(2, 20))
def test_expand_prelu_preserves_the_output(seed, channel_count):
    rng = np.random.default_rng(seed)
    model, batch = build_tiny_model(rng, channel_count), rng.normal(size=(1, 3, 112, 112)).astype(np.float32)
    expected = run_onnx(model, batch)
    expand_prelu(model)
    assert "PRelu" not in {node.op_type for node in model.graph.node}
    np.testing.assert_allclose(run_onnx(model, batch), expected, atol=1e-3)


@pytest.mark.parametrize("channel_order", ["rgb", "bgr"])
def test_custom_embedder_uses_the_preprocessing_in_its_manifest(tmp_path, channel_order):
    pack = load_pack(write_custom_pack(tmp_path, f'mean = 100\nstd = 50\ncolour = "{channel_order}"'))
    crop = np.ascontiguousarray(HOPPER[:112, :112])
    normalized_crop = ((crop if channel_order == "rgb" else crop[..., ::-1]).astype(np.float32) - 100) / 50
    expected = run_onnx(onnx.load(tmp_path / "mine.onnx"), normalized_crop.transpose(2, 0, 1)[None])[0]
    np.testing.assert_allclose(Embedder(pack).embed([crop] * 3)[2], expected / np.linalg.norm(expected), atol=1e-5)


@pytest.fixture
def tuning_case(tmp_path):
    """A `base_pack`, its `tuned_pack`, and a `merged_model` to whose weights the tuning is applied by hand."""
    rng, base_pack = np.random.default_rng(1), load_pack(write_custom_pack(tmp_path))
    model = build_tiny_model(rng)
    model.graph.node.insert(1, helper.make_node("Conv", ["map", "mix"], ["mixed"]))
    model.graph.node[2].input[0] = "mixed"
    kernel, up_projection, down_projection, bias = (
        rng.normal(size=shape).astype(np.float32) for shape in [(8, 8, 1, 1), (8, 2), (2, 8), 8]
    )
    model.graph.initializer.append(numpy_helper.from_array(kernel, "mix"))
    onnx.save(model, tmp_path / "mine.onnx")
    np.savez(tmp_path / "tuning.npz", **{"mixed/up": up_projection, "mixed/down": down_projection, "mixed/bias": bias})
    manifest_text = (tmp_path / "mine.toml").read_text()
    manifest_text = manifest_text.replace(base_pack.manifest.embedder.sha256, compute_sha256(tmp_path / "mine.onnx"))
    (tmp_path / "mine.toml").write_text(manifest_text)
    tuning_table = f'[embedder.tuning]\nfile = "tuning.npz"\nsha256 = "{compute_sha256(tmp_path / "tuning.npz")}"'
    (tmp_path / "tuned.toml").write_text(f'calibration = "c.json"\n{manifest_text}\n{tuning_table}')
    base_pack, tuned_pack = load_pack(tmp_path / "mine.toml"), load_pack(tmp_path / "tuned.toml")

    model.graph.initializer[-1].CopyFrom(
        numpy_helper.from_array(kernel + (up_projection @ down_projection)[..., None, None], "mix")
    )
    model.graph.initializer.append(numpy_helper.from_array(bias, "bias"))
    model.graph.node[1].input.append("bias")
    return SimpleNamespace(base_pack=base_pack, tuned_pack=tuned_pack, merged_model=model)


def test_tuning_changes_the_weights(tuning_case):
    crop = np.ascontiguousarray(HOPPER[:112, :112])
    expected = run_onnx(tuning_case.merged_model, (crop.astype(np.float32).transpose(2, 0, 1)[None] - 127.5) / 127.5)
    np.testing.assert_allclose(Embedder(tuning_case.tuned_pack).extract_features([crop]), expected, atol=0.02)


def test_tuning_preserves_the_fingerprint(tuning_case):
    assert tuning_case.tuned_pack.fingerprint == tuning_case.base_pack.fingerprint


def test_tuning_invalidates_the_calibration(tuning_case, tmp_path):
    untuned_calibration = load_calibration(load_pack("dlib")).replace_fields(
        fingerprint=tuning_case.base_pack.fingerprint
    )
    (tmp_path / "c.json").write_text(untuned_calibration.model_dump_json())
    with pytest.raises(edgeface.EdgefaceError, match="made for other models"):
        load_calibration(tuning_case.tuned_pack)


def test_modified_tuning_file_fails_the_checksum(tuning_case, tmp_path):
    np.savez(tmp_path / "tuning.npz")
    with pytest.raises(edgeface.EdgefaceError, match=r"tuning\.npz: SHA-256 is"):
        Embedder(tuning_case.tuned_pack)


def test_uncalibrated_pack_can_enroll_but_cannot_search(tmp_path):
    photo = save_jpeg(tmp_path / "hopper.jpg", HOPPER)
    assert edgeface.enroll(photo, tmp_path / "g.db", pack=write_custom_pack(tmp_path)).pack == "mine"
    with pytest.raises(edgeface.EdgefaceError, match=r"no calibration.*edgeface calibrate"):
        edgeface.identify(photo, tmp_path / "g.db")


def test_weights_with_a_checksum_mismatch_are_rejected(tmp_path):
    pack = load_pack(write_custom_pack(tmp_path))
    onnx.save(build_tiny_model(np.random.default_rng(1)), tmp_path / "mine.onnx")
    with pytest.raises(edgeface.EdgefaceError, match=r"mine\.onnx: SHA-256 is"):
        Embedder(pack)
    assert run_cli("models", "--pack", tmp_path / "mine.toml").returncode == 1


def test_unknown_manifest_key_is_named_in_the_error(tmp_path):
    with pytest.raises(edgeface.EdgefaceError, match=r"mine\.toml.*embedder\.maen"):
        load_pack(write_custom_pack(tmp_path, "maen = 3"))


@pytest.mark.parametrize("pack_name", BUILT_IN_PACKS)
def test_built_in_pack_has_a_calibration_specific_to_its_models(pack_name):
    pack = load_pack(pack_name)
    assert load_calibration(pack).people > 2000
    modified_manifest = pack.manifest.model_copy(
        update={"embedder": pack.manifest.embedder.model_copy(update={"mean": 1})}
    )
    with pytest.raises(edgeface.EdgefaceError, match="made for other models"):
        load_calibration(replace(pack, manifest=modified_manifest))


def create_hub_environment(port, cache_directory):
    """Return environment variables that point the Hugging Face client at a local server on `port`."""
    return {
        **os.environ,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HUB_CACHE": str(cache_directory),
    }


def test_hub_timeout_lists_remedies_and_creates_no_gallery(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        environment = create_hub_environment(unresponsive_server.getsockname()[1], tmp_path / "cache")
        result = run_cli(
            "enroll", save_jpeg(tmp_path / "a.jpg", HOPPER), "--gallery", tmp_path / "g.db", env=environment
        )
    assert result.returncode == 1
    assert all(remedy in result.stderr for remedy in ("EDGEFACE_MODELS", "huggingface.co/opencv", "--pack dlib"))
    assert not (tmp_path / "g.db").exists()


def test_weights_are_downloaded_from_the_hub_only_once(tmp_path):
    manifest_path = write_custom_pack(tmp_path, 'hub = "me/mine"')
    weights, request_paths = (tmp_path / "mine.onnx").read_bytes(), []
    (tmp_path / "mine.onnx").unlink()

    class FakeHubHandler(http.server.BaseHTTPRequestHandler):
        """A request handler that serves mine.onnx and records each request's path."""

        def do_HEAD(self):
            request_paths.append(self.path)
            self.send_response(200 if self.path.endswith("mine.onnx") else 404)
            for header in [("X-Repo-Commit", "a" * 40), ("ETag", '"1"'), ("Content-Length", len(weights))]:
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = create_hub_environment(server.server_port, tmp_path / "cache")
        first_result = run_cli("models", "fetch", "--pack", manifest_path, env=environment)
        first_request_count = len(request_paths)
        second_result = run_cli("models", "fetch", "--pack", manifest_path, env=environment)
        server.shutdown()
    assert first_result.stdout.count("verified") == second_result.stdout.count("verified") == 2, first_result.stderr
    assert "/me/mine/resolve/main/mine.onnx" in request_paths
    assert len(request_paths) == first_request_count


def test_onnx_runtime_writes_no_device_id_or_telemetry(tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {"HOME": str(home_directory), "PATH": os.defpath}
    photo = save_jpeg(tmp_path / "hopper.jpg", HOPPER)
    options = ["--gallery", tmp_path / "g.db", "--pack", write_custom_pack(tmp_path), "--device", "cpu"]
    assert run_cli("enroll", photo, *options, env=environment).returncode == 0
    assert not list(home_directory.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_manifest_with_windows_encoding_and_crlf_parses_identically(tmp_path, encoding):
    utf8_pack = load_pack(path := write_custom_pack(tmp_path, 'licence = "Tous droits réservés"'))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_pack(path).manifest == utf8_pack.manifest


def test_models_fetch_exports_files_for_offline_use(tmp_path):
    manifest_path, output_directory = write_custom_pack(tmp_path), tmp_path / "to carry"
    for _ in range(2):
        assert run_cli("models", "fetch", "--pack", manifest_path, "--to", output_directory).returncode == 0
    assert sorted(path.name for path in output_directory.iterdir()) == ["mine.onnx", HOG_DETECTOR.file]
    (tmp_path / "mine.onnx").unlink()
    assert Embedder(load_pack(manifest_path, output_directory)).embed(
        [np.ascontiguousarray(HOPPER[:112, :112])]
    ).shape == (1, 128)
    (output_directory / HOG_DETECTOR.file).write_text("something else")
    assert (
        run_cli(
            "models", "fetch", "--pack", manifest_path, "--models", output_directory, "--to", output_directory
        ).returncode
        == 1
    )
    assert (output_directory / HOG_DETECTOR.file).read_text() == "something else"
