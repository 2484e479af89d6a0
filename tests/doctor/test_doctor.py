"""Tests of the `edgeface doctor` report on working and broken installations."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import HOPPER, run_cli, save_jpeg
from support import fake_nvidia
from support.packs import write_custom_pack
from typer.testing import CliRunner

import edgeface
from edgeface.cli.app import app
from edgeface.doctor.check_result import CheckResult, redact_paths
from edgeface.doctor.diagnostics import run_diagnostics


def run_checks_by_subject(**options):
    return {result.subject: result for result in run_diagnostics(**options)}


def get_failed_subjects(results):
    return {subject for subject, result in results.items() if result.state == "failed"}


@pytest.fixture
def stubbed_benchmarks(monkeypatch):
    """Replace the benchmarks, which take most of the time. The first test covers them."""
    for name in ("benchmark_decoding", "benchmark_models"):
        monkeypatch.setattr(f"edgeface.doctor.stage_benchmarks.{name}", lambda _: "not timed")


def test_report_times_each_stage_and_omits_enrolled_names(tmp_path):
    gallery = tmp_path / "Wilhelmina case.db"
    edgeface.enroll(save_jpeg(tmp_path / "Wilhelmina Zarg.jpg", HOPPER), gallery, pack="dlib")
    process = run_cli("doctor", "--gallery", gallery, "--device", "cpu")
    assert process.returncode == 0, process.stdout
    assert "people 1, photos 1" in process.stdout
    assert "Wilhelmina" not in process.stdout + process.stderr
    for stage in ("decode", "to RGB", "scan", "close-up", "align", r"embed \(each of 4\)", "1,000 people"):
        assert re.search(rf"{stage} \d+\.\d ms", process.stdout), stage


def test_fresh_installation_passes_and_suggests_fetching_models(stubbed_benchmarks, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path, tensorrt=None)
    results = run_checks_by_subject()
    assert not get_failed_subjects(results)
    assert results["embedder"].state == "absent"
    assert "edgeface models fetch" in results["embedder"].remedy
    assert results["cpu speed"].detail.startswith("dlib")
    assert get_failed_subjects(run_checks_by_subject(pack="sface")) == {"detector", "embedder"}
    assert get_failed_subjects(run_checks_by_subject(device="tensorrt")) == {"device"}


def test_each_gpu_backend_is_compared_with_cpu(stubbed_benchmarks, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path)
    results = run_checks_by_subject(pack=str(write_custom_pack(tmp_path)))
    assert "Fake GPU, compute 8.7, 8.0 GiB, CUDA 13.2" in results["driver"].detail
    assert re.search(r"TensorRT 11.*embedder (0\.9999|1\.0)", results["tensorrt"].detail)
    assert (results["cuda"].state, results["device"].detail) == ("absent", "--device auto uses tensorrt")
    assert get_failed_subjects(results) == {"calibration"}


def test_missing_backend_fails_if_it_is_requested(stubbed_benchmarks, monkeypatch, tmp_path):
    fake_nvidia.install(monkeypatch, tmp_path)
    results = run_checks_by_subject(pack=str(write_custom_pack(tmp_path)), device="cuda")
    assert get_failed_subjects(results) == {"calibration", "cuda"}


def test_backend_that_outputs_nan_fails_and_is_not_selected(stubbed_benchmarks, monkeypatch, tmp_path):
    machine = fake_nvidia.install(monkeypatch, tmp_path)
    machine.corrupt_output = lambda rows: rows * np.nan
    results = run_checks_by_subject(pack=str(write_custom_pack(tmp_path)))
    assert (results["tensorrt"].state, results["device"].detail) == ("failed", "--device auto uses cpu")
    assert "tensorrt speed" not in results


def test_corrupt_files_are_reported_and_other_checks_continue(stubbed_benchmarks, tmp_path):
    (gallery := tmp_path / "Wilhelmina.db").write_text("not a database, but long enough to be taken for one" * 9)
    manifest = write_custom_pack(tmp_path)
    (tmp_path / "mine.onnx").write_text("damaged")
    results = run_checks_by_subject(gallery=gallery, pack=str(manifest), device="cpu")
    assert get_failed_subjects(results) >= {"gallery", "embedder"}
    assert results["detector"].state == "ok"
    assert "Wilhelmina" not in repr(results)


def test_failed_check_sets_exit_status(stubbed_benchmarks, tmp_path):
    cli_result = CliRunner().invoke(app, ["doctor", "--device", "cpu", "--gallery", str(tmp_path / "none.db")])
    assert cli_result.exit_code == 1
    assert re.search(r"^failed +gallery +GALLERY: no such gallery", cli_result.stdout, re.MULTILINE)


def test_library_import_error_is_reported_as_failed_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "dlib", None)
    result = run_checks_by_subject()["libraries"]
    assert (result.state, "dlib" in result.detail, "Reinstall" in result.remedy) == ("failed", True, True)


def test_home_and_gallery_paths_are_redacted(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/ada")
    text = "/srv/ada/m/a.onnx, /home/bob/m.toml: /srv/adam; cases/eve.db-wal and (cases/eve.db)"
    result = redact_paths(CheckResult("pack", "failed", text, text), Path("cases/eve.db"))
    assert result.detail == result.remedy == "~/m/a.onnx, /home/USER/m.toml: /srv/adam; GALLERY-wal and (GALLERY)"
