"""Detection of the condition in which ONNX Runtime aborts: a Jetson whose power mode has taken CPU cores offline.

Before version 1.27, ONNX Runtime counts an ARM machine's cores as if all were online, and can abort on import
(upstream bugs microsoft/onnxruntime 24092 and 28301). Its latest build for JetPack 6's Python is 1.23.
"""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

CPU_SYSFS_DIRECTORY = Path("/sys/devices/system/cpu")
OFFLINE_CORES_REMEDY = (
    "Switch every core on with `sudo nvpmodel -m MODE` (/etc/nvpmodel.conf lists the modes), and reboot"
)
_FIRST_FIXED_VERSION = (1, 27)


def get_onnx_runtime_abort_reason() -> str | None:
    """Return why importing ONNX Runtime would abort on this machine, or None if the import is safe."""
    if platform.machine() != "aarch64":
        return None
    with suppress(OSError):
        online_cores, present_cores = (
            (CPU_SYSFS_DIRECTORY / name).read_text().strip() for name in ("online", "present")
        )
        installed_versions = (
            distribution.version
            for name in ("onnxruntime", "onnxruntime-gpu")
            for distribution in metadata.distributions(name=name)
        )
        if online_cores != present_cores and (version := next(installed_versions, None)):
            is_affected = tuple(map(int, version.split(".")[:2])) < _FIRST_FIXED_VERSION
            return (
                f"ONNX Runtime {version} aborts while only cores {online_cores} of {present_cores} are on"
                if is_affected
                else None
            )
    return None
