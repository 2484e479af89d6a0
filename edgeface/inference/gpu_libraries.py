"""Imports and checks of the optional GPU libraries, with a remedy for each missing or conflicting installation."""

from importlib import import_module, metadata
from typing import Any

from edgeface.inference.gpu import DeviceError, Gpu, NotInstalledError
from edgeface.inference.jetson import OFFLINE_CORES_REMEDY, get_onnx_runtime_abort_reason
from edgeface.inference.packs import Backend

TENSORRT_MAJOR_VERSIONS = (10, 11)


def describe_backend(backend: Backend, gpu: Gpu) -> str:
    """Return the library and precision of a GPU `backend`, or raise `DeviceError` if it is not installed."""
    if backend == "tensorrt":
        return f"TensorRT {import_tensorrt(gpu)[0].__version__}, FP16"
    check_cuda_provider()
    return "ONNX Runtime's CUDA provider, FP32"


def check_onnx_runtime() -> None:
    """Raise `DeviceError` if importing ONNX Runtime would abort the process."""
    if abort_reason := get_onnx_runtime_abort_reason():
        raise DeviceError(abort_reason, OFFLINE_CORES_REMEDY)


def check_onnx_runtime_conflict() -> None:
    """Raise `DeviceError` if ONNX Runtime's CPU and GPU packages are installed in the same directory."""
    # They do not conflict in different directories, as when an environment includes a Jetson's system packages.
    if _find_install_directories("onnxruntime") & _find_install_directories("onnxruntime-gpu"):
        raise DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and they overwrite each other's files",
            "Uninstall both, then install the one that you want. `uv run` and `pip install .` reinstall onnxruntime; "
            "`deploy/install.sh --cuda FOLDER` makes an installation that they do not modify",
        )


def check_cuda_provider() -> None:
    """Raise `DeviceError` unless ONNX Runtime has its CUDA execution provider."""
    check_onnx_runtime_conflict()
    check_onnx_runtime()
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise NotInstalledError(
            "onnxruntime-gpu is not installed",
            "`deploy/install.sh --cuda FOLDER` installs edgeface with it in place of onnxruntime",
        )


def import_tensorrt(gpu: Gpu) -> tuple[Any, Any]:
    """Import and return the modules `tensorrt` and `cuda.bindings.runtime`. `gpu` selects the remedy in an error."""
    if gpu.is_integrated:
        tensorrt_remedy = (
            "On a Jetson it comes with JetPack (python3-libnvinfer and, on JetPack 6, nvidia-l4t-dla-compiler); "
            "`deploy/install.sh --jetson FOLDER` makes an installation that can import it"
        )
    elif gpu.cuda_version[0] < 13:
        tensorrt_remedy = "For this driver's CUDA 12, install it with `pip install tensorrt-cu12 'cuda-bindings==12.*'`"
    else:
        tensorrt_remedy = "Install it with `pip install '.[tensorrt]'` or `uv sync --extra tensorrt`"
    tensorrt = _import_library("tensorrt", "TensorRT", tensorrt_remedy)
    if int(tensorrt.__version__.partition(".")[0]) not in TENSORRT_MAJOR_VERSIONS:
        raise DeviceError(f"TensorRT is version {tensorrt.__version__}, and edgeface needs 10 or 11", tensorrt_remedy)
    bindings_remedy = f"`pip install 'cuda-bindings=={gpu.cuda_version[0]}.*'` installs the version for this driver"
    return tensorrt, _import_library("cuda.bindings.runtime", "cuda-bindings", bindings_remedy)


def _find_install_directories(package: str) -> set[str]:
    return {str(distribution.locate_file("")) for distribution in metadata.distributions(name=package)}


def _import_library(module_name: str, display_name: str, remedy: str) -> Any:
    """Import `module_name`. Raise `NotInstalledError` if it is missing, or `DeviceError` if it fails to load."""
    try:
        return import_module(module_name)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise NotInstalledError(f"{display_name} is not installed", remedy) from error
        raise DeviceError(f"{display_name} is installed but does not load: {error}", remedy) from error
