"""Option types and defaults that the CLI and the Python API share. Imports are minimal, so that `--help` is fast."""

from typing import Literal

from edgeface.common.errors import UsageError

Device = Literal["auto", "cpu", "cuda", "tensorrt"]
Decoder = Literal["cpu", "nvdec"]
Role = Literal["reviewer", "administrator"]
Loss = Literal["ridge", "softmax", "arcface", "cosface", "sphereface", "adacos"]

DEFAULT_CONSOLE_PORT = 8640
DEFAULT_METRICS_PORT = 9464
DEFAULT_FINETUNE_STEPS = 200
DEFAULT_FPIR = 0.001
MAX_FPIR = 0.05
EXCERPT_MARGIN_SECONDS = 2.0  # An excerpt extends this far on each side of the best shot.
ENTRY_GROUP_GAP_SECONDS = 180  # One person's sightings on one camera are grouped if they are at most this far apart.
MEASUREMENT_FPIR = 1  # This false-alert rate disables the threshold and the quality gate.


def check_fpir(fpir: float, is_publishing: bool = False) -> None:
    """Raise UsageError if `fpir` is out of range, or if it would publish a name for every face."""
    if not (0 < fpir <= MAX_FPIR or fpir == MEASUREMENT_FPIR):
        raise UsageError(f"--fpir must be above 0 and at most {MAX_FPIR}, or 1 for measuring; not {fpir:g}")
    if fpir == MEASUREMENT_FPIR and is_publishing:
        raise UsageError("--fpir 1 names everyone, so it is for measuring only: not for `run`, nor with --publish")
