"""The API for evaluation, calibration and adaptation on the user's footage."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, get_args

from edgeface.api.common import PathLike, Paths, to_path_list
from edgeface.common.errors import UsageError
from edgeface.common.options import DEFAULT_FINETUNE_STEPS, DEFAULT_FPIR, MAX_FPIR, Device, Loss
from edgeface.common.parallel import ProgressCallback
from edgeface.evaluation.studies.options import (
    DEFAULT_CMC_PROBES,
    DEFAULT_GALLERY_SIZE,
    DEFAULT_SENSITIVITY_PEOPLE,
    DEFAULT_SENSITIVITY_STEP,
    DatasetLimits,
    StudyConfig,
    check_minimum,
)
from edgeface.inference.devices import use_device
from edgeface.inference.packs import DEFAULT_PACK, load_pack

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgeface.evaluation.fitting.calibrate import CalibrationResult
    from edgeface.evaluation.fitting.validation import AdaptationResult
    from edgeface.evaluation.studies.study import EvaluationResult, Study


class StudyOptions(TypedDict, total=False):
    """The keyword arguments that every study accepts."""

    pack: PathLike
    baselines: str | Sequence[str]
    bare: PathLike | None
    groups: PathLike | None
    seed: int
    cache: PathLike | None
    models: PathLike | None
    device: Device
    progress: ProgressCallback | None


def calibrate(
    faces: PathLike,
    out: PathLike,
    *,
    pack: PathLike = DEFAULT_PACK,
    fresh: bool = False,
    models: PathLike | None = None,
    device: Device = "auto",
    progress: ProgressCallback | None = None,
) -> "CalibrationResult":
    """Measure stranger scores on the photos and clips in FACES/<person>/, and write a calibrated pack to `out`."""
    from edgeface.evaluation.fitting.calibrate import calibrate_pack

    return calibrate_pack(use_device(load_pack(pack, models), device), Path(faces), Path(out), fresh, progress)


def adapt(
    faces: PathLike,
    out: PathLike,
    *,
    pack: PathLike = DEFAULT_PACK,
    loss: Loss = "ridge",
    finetune: bool = False,
    steps: int | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    progress: ProgressCallback | None = None,
) -> "AdaptationResult":
    """Fit a pack to the camera that took FACES/<person>/, and write it to `out` if it improves on held-out people.

    This fits a projection or, with `finetune`, trains the embedder for `steps` steps.
    """
    from edgeface.evaluation.fitting.adapt import adapt_pack

    if loss not in get_args(Loss):
        raise UsageError(f"--loss {loss}: choose from {', '.join(get_args(Loss))}")
    if steps is not None and (steps < 1 or not finetune):
        raise UsageError("--steps must be 1 or more, and is only for --finetune")
    steps = (steps or DEFAULT_FINETUNE_STEPS) if finetune else None
    return adapt_pack(use_device(load_pack(pack, models), device), Path(faces), Path(out), loss, steps, progress)


def evaluate_pairs(
    faces: PathLike, pairs: PathLike, report: PathLike, **options: "Unpack[StudyOptions]"
) -> "EvaluationResult":
    """Verify the pairs of an LFW-format list, whose photos are FACES/<name>/<name>_0001.jpg."""
    from edgeface.evaluation.studies.pairs import run_pairs

    with _open_study("pairs", report, options) as study:
        return run_pairs(study, Path(faces), Path(pairs))


def evaluate_cmc(
    faces: Paths,
    report: PathLike,
    *,
    gallery_size: int = DEFAULT_GALLERY_SIZE,
    probes: int = DEFAULT_CMC_PROBES,
    distractors: PathLike | None = None,
    max_distractors: int | None = None,
    fpir: float = DEFAULT_FPIR,
    **options: "Unpack[StudyOptions]",
) -> "EvaluationResult":
    """Identify people within and across the conditions of FACES/<condition>/<person>/, or of several directories."""
    from edgeface.evaluation.studies.cmc import run_cmc

    sizes = _validate_sizes(gallery_size, probes, None, distractors, max_distractors)
    _check_study_fpir(fpir)
    if not (directories := [Path(directory) for directory in to_path_list(faces)]):
        raise UsageError("faces is empty; at least one directory of faces is needed")
    with _open_study("cmc", report, options) as study:
        return run_cmc(study, directories, sizes, fpir)


def evaluate_covariates(
    faces: PathLike,
    report: PathLike,
    *,
    conditions: str | Sequence[str] = (),
    gallery_size: int = DEFAULT_GALLERY_SIZE,
    probes: int = 1,
    people: int | None = None,
    distractors: PathLike | None = None,
    max_distractors: int | None = None,
    fpir: float = DEFAULT_FPIR,
    **options: "Unpack[StudyOptions]",
) -> "EvaluationResult":
    """Search for the people of FACES/<person>/ in sunglasses, masks, blur, low resolution and low light."""
    from edgeface.evaluation.studies.covariates import parse_conditions, run_covariates

    sizes = _validate_sizes(gallery_size, probes, people, distractors, max_distractors)
    condition_names = parse_conditions([conditions] if isinstance(conditions, str) else conditions)
    _check_study_fpir(fpir)
    with _open_study("covariates", report, options) as study:
        return run_covariates(study, Path(faces), sizes, condition_names, fpir)


def evaluate_sensitivity(
    faces: PathLike,
    report: PathLike,
    *,
    step: int = DEFAULT_SENSITIVITY_STEP,
    gallery_size: int = 1,
    probes: int = 1,
    people: int | None = DEFAULT_SENSITIVITY_PEOPLE,
    distractors: PathLike | None = None,
    max_distractors: int | None = None,
    **options: "Unpack[StudyOptions]",
) -> "EvaluationResult":
    """Perturb each landmark of the people in FACES/<person>/, and measure the effect on the certainty margin."""
    from edgeface.evaluation.studies.sensitivity import MAX_OFFSET, run_sensitivity

    sizes = _validate_sizes(gallery_size, probes, people, distractors, max_distractors)
    if step < 1 or MAX_OFFSET % step:
        raise UsageError(f"--step must divide {MAX_OFFSET}, the maximum offset in pixels; got {step}")
    with _open_study("sensitivity", report, options) as study:
        return run_sensitivity(study, Path(faces), sizes, step)


def _open_study(name: str, report: PathLike, options: StudyOptions) -> "closing[Study]":
    from edgeface.evaluation.studies.study import Study

    return closing(Study(name, Path(report), StudyConfig(**options)))


def _validate_sizes(
    gallery_size: int, probes: int, people: int | None, distractors: PathLike | None, max_distractors: int | None
) -> DatasetLimits:
    check_minimum(1, gallery_size=gallery_size, probes=probes, people=people, max_distractors=max_distractors)
    if max_distractors and not distractors:
        raise UsageError("--max-distractors needs --distractors")
    return DatasetLimits(gallery_size, probes, people, Path(distractors) if distractors else None, max_distractors)


def _check_study_fpir(fpir: float) -> None:
    if not 0 < fpir <= MAX_FPIR:
        raise UsageError(f"--fpir must be above 0 and at most {MAX_FPIR}, not {fpir:g}")
