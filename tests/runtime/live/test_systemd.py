"""Tests of the service's systemd notifications and unit files."""

import os
import socket
import subprocess
from itertools import islice
from pathlib import Path

import pytest
from conftest import require_program
from support.service import start_cli, start_udp_camera, write_portrait_clip

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def camera_url(tmp_path):
    with start_udp_camera(write_portrait_clip(tmp_path / "a.ts")) as address:
        yield address


def test_run_sends_ready_watchdog_and_stopping_notifications(gallery, camera_url, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(path := str(tmp_path / "notify"))
        notify_socket.settimeout(60)
        with start_cli("run", camera_url, "--gallery", gallery, env={**os.environ, "NOTIFY_SOCKET": path}) as process:
            notifications = iter(lambda: notify_socket.recv(999).decode().split()[0], None)
            while next(notifications) != "READY=1":
                pass
            assert list(islice(notifications, 2)) == ["WATCHDOG=1"] * 2
            process.terminate()
            assert "STOPPING=1" in notifications


@pytest.mark.parametrize("unit", sorted(path.name for path in REPOSITORY_ROOT.glob("systemd/*.service")))
def test_unit_file_is_valid_and_allows_gpu_access(unit, tmp_path):
    require_program("systemd-analyze")
    text = (REPOSITORY_ROOT / "systemd" / unit).read_text()
    (tmp_path / unit).write_text(text.replace("/opt/edgeface/bin/edgeface", "/bin/true"))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / unit], capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    # Each of these directives would hide the GPU.
    assert not {"PrivateDevices", "ProcSubset", "DevicePolicy", "ProtectClock"} & {
        line.partition("=")[0] for line in text.splitlines()
    }
    assert "%I" not in text  # %I would unescape the instance name unit-1 to unit/1.
    assert "--device cpu" in text or "ExecStartPre=-+" in text  # CUDA needs privileges to create its device nodes.
