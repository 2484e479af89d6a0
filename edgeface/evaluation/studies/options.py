"""Study options and their defaults. This module has no slow imports, so that `--help` is fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgeface.common.errors import UsageError
from edgeface.common.options import Device

if TYPE_CHECKING:
    from edgeface.common.parallel import ProgressCallback

DEFAULT_GALLERY_SIZE, DEFAULT_CMC_PROBES = 12, 100  # Both are images per person, as in BWCFace.
DEFAULT_SENSITIVITY_PEOPLE, DEFAULT_SENSITIVITY_STEP = 30, 5
COVARIATES = ("sunglasses", "mask", "blur", "lowres", "dark")  # They are in optical-path order, from face to sensor.
BASELINES = ("eigenfaces", "fisherfaces", "lbph", "src", "wavelet", "knn", "svm", "anavrta")


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """The options that every study takes. The field names are keyword arguments of the `evaluate_*` functions."""

    pack: str | Path = "sface"
    baselines: str | Sequence[str] = ()
    bare: str | Path | None = None  # The anavrta baseline trains on the unoccluded faces in this directory.
    groups: str | Path | None = None
    seed: int = 0
    cache: str | Path | None = None
    models: str | Path | None = None
    device: Device = "auto"
    progress: "ProgressCallback | None" = None


@dataclass(frozen=True)
class DatasetLimits:
    """Limits on the data that a study of one-to-many search uses."""

    gallery_size: int  # This is the maximum number of gallery images per person.
    probes_per_person: int
    max_probe_people: int | None  # Any other people are enrolled, but have no probes.
    distractors_directory: Path | None
    max_distractors: int | None


def check_minimum(minimum: int, **options: int | None) -> None:
    """Raise UsageError if any of `options` is less than `minimum`. None values are ignored."""
    for name, value in options.items():
        if value is not None and value < minimum:
            raise UsageError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}")
