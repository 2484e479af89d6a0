"""Checks of the host and its libraries. Each check imports its subject itself, because the import may fail."""

import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import edgeface
from edgeface.common.options import Device
from edgeface.common.parallel import count_cores
from edgeface.doctor.check_result import CheckResult, run_check
from edgeface.inference.gpu import find_gpu
from edgeface.inference.gpu_libraries import check_onnx_runtime_conflict
from edgeface.inference.jetson import OFFLINE_CORES_REMEDY, get_onnx_runtime_abort_reason

REINSTALL_REMEDY = "Reinstall edgeface in a fresh environment"
_REQUIRED_LIBRARIES = ("numpy", "cv2", "av", "onnx", "dlib", "zmq")
_REQUIRED_CODECS = ("h264", "hevc", "vp9", "mpeg4", "mjpeg")


def check_machine(device: Device) -> Iterator[CheckResult]:
    """Yield the results for the system, the libraries, the GPU driver and the decoders."""
    yield CheckResult("edgeface", "ok", f"{edgeface.__version__} on Python {platform.python_version()}")
    yield run_check("system", _describe_system)
    yield run_check("libraries", _check_libraries, REINSTALL_REMEDY)
    yield run_check(
        "providers",
        _check_execution_providers,
        f"{REINSTALL_REMEDY}: removing one of ONNX Runtime's packages breaks the other",
    )
    driver_result = run_check("driver", _check_gpu_driver, is_required=device != "auto")
    yield (
        replace(driver_result, state="absent") if device == "cpu" and driver_result.state == "failed" else driver_result
    )
    yield run_check("decoders", _check_codecs, REINSTALL_REMEDY)
    yield _check_nvdec()


def _describe_system() -> str:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    details = [platform.platform(), f"{count_cores()} cores", f"{memory_bytes / 2**30:.1f} GiB"]
    if (jetson_release_path := Path("/etc/nv_tegra_release")).is_file():
        details.append("Jetson Linux " + ",".join(jetson_release_path.read_text().lstrip("# ").split(",")[:2]))
    return ", ".join(details)


def _check_libraries() -> str:
    return ", ".join(f"{name} {import_module(name).__version__}" for name in _REQUIRED_LIBRARIES)


def _check_execution_providers() -> str:
    check_onnx_runtime_conflict()
    if reason := get_onnx_runtime_abort_reason():
        return f"OpenCV stands in for the CPU's, because {reason}. {OFFLINE_CORES_REMEDY}"
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)  # ONNX Runtime's log messages would show unredacted paths.
    provider_names = [name.removesuffix("ExecutionProvider") for name in onnxruntime.get_available_providers()]
    return f"ONNX Runtime {onnxruntime.__version__} has {', '.join(provider_names)}"


def _check_gpu_driver() -> str:
    gpu = find_gpu()
    memory_description = f"{gpu.memory_bytes / 2**30:.1f} GiB{' shared with the CPU' if gpu.is_integrated else ''}"
    details = [
        gpu.name,
        "compute {}.{}".format(*gpu.compute_capability),
        memory_description,
        "CUDA {}.{}".format(*gpu.cuda_version),
    ]
    if (version_path := Path("/sys/module/nvidia/version")).is_file():
        details.append(f"driver {version_path.read_text().strip()}")
    return ", ".join(details)


def _check_codecs() -> str:
    import av

    return f"FFmpeg {av.ffmpeg_version_info} with " + ", ".join(av.Codec(name, "r").name for name in _REQUIRED_CODECS)


def _check_nvdec() -> CheckResult:
    """Check the hardware decoder. It is optional, so any failure is reported as "absent"."""

    def decode_test_frame() -> str:
        from edgeface.media.decoding.decoders import check_decoder

        check_decoder("nvdec")
        return "opens; use it with --decoder nvdec"

    result = run_check("nvdec", decode_test_frame)
    return result if result.state == "ok" else CheckResult("nvdec", "absent", result.detail.removeprefix("--decoder "))
