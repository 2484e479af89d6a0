"""Creation of a calibrated copy of a pack."""

import hashlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tomli_w

from edgeface.common.errors import EdgefaceError
from edgeface.common.parallel import ProgressCallback, map_inputs
from edgeface.evaluation.fitting.calibration_fit import fit_calibration, tighten_calibration
from edgeface.evaluation.fitting.labeled_samples import SampleExtractor
from edgeface.evaluation.fitting.operating_point import (
    OperatingPoint,
    describe_operating_points,
    measure_operating_point,
)
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import Pack
from edgeface.inference.weights import export_weights
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES
from edgeface.recognition.calibration import Calibration
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.synthetic_occlusion import StylePurpose

# The enrolment style is included because it is the likeliest to cause a false match, and no tuning was trained on it.
CALIBRATION_OCCLUDER_STYLES: tuple[StylePurpose, ...] = ("fitting", "enrolment")
FINETUNED_PREFIX = "finetuned-"  # The name of a tuning file that `adapt` creates starts with this.
# An adapted pack's projection is derived from people's embeddings, so it gets the same file mode as a gallery.
_PRIVATE_FILE_MODE = 0o600
_PACK_SUFFIX_PATTERN = re.compile(r"-(calibrated|adapted)-[0-9a-f]{6}$")
_MAX_STEM_LENGTH = 46  # A pack name can have this many characters before its suffix.


@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate`."""

    manifest: Path
    people: int
    pairs: int
    problems: list[str]
    before: OperatingPoint | None  # This is None if the pack had no usable calibration.
    after: OperatingPoint

    @property
    def summary(self) -> str:
        lines = [f"Measured {self.people:,} people.", *describe_operating_points(self.before, self.after)]
        return "\n".join([*lines, format_usage_hint(self.manifest)])


def calibrate_pack(
    pack: Pack, faces_directory: Path, output_directory: Path, fresh: bool, progress: ProgressCallback | None
) -> CalibrationResult:
    """Measure impostor scores on the labelled files in `faces_directory`, and write a pack calibrated for them.

    The existing calibration is tightened. If there is none, or `fresh` is true, a new one is fitted.
    """
    check_output_absent(pack, output_directory)
    current_calibration, embedder_spec = _load_current_calibration(pack, fresh), pack.manifest.embedder
    base_calibration = None if fresh else current_calibration
    files, problems = list_labeled_files(faces_directory, PHOTO_SUFFIXES | CLIP_SUFFIXES)
    extractor = SampleExtractor(
        FaceCropper(pack),
        Embedder(pack),
        occluder_styles=CALIBRATION_OCCLUDER_STYLES if embedder_spec.occlusion else (),
        calibration=current_calibration,
    )
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    samples = [sample for file_samples in map_inputs(extractor, files, problems, progress) for sample in file_samples]
    calibration = (
        tighten_calibration(base_calibration, samples)
        if base_calibration
        else fit_calibration(samples, pack.fingerprint, embedder_spec.centre, pack.tuning_sha256)
    )
    person_count = len({sample.person for sample in samples})
    before = measure_operating_point(current_calibration, samples) if current_calibration else None
    after = measure_operating_point(calibration, samples)
    is_finetuned = embedder_spec.tuning and Path(embedder_spec.tuning.file).name.startswith(FINETUNED_PREFIX)
    manifest_path = write_pack(
        pack, calibration, output_directory, "adapted" if calibration.projection or is_finetuned else "calibrated"
    )
    return CalibrationResult(manifest_path, person_count, calibration.pairs, problems, before, after)


def format_usage_hint(manifest_path: Path) -> str:
    """Return the last lines of the output of `calibrate` and `adapt`, which explain how to use the new pack."""
    return (
        f"To make it a gallery's default: edgeface gallery use {shlex.quote(str(manifest_path))} --gallery GALLERY\n"
        f"Use the result with --pack {manifest_path}"
    )


def _load_current_calibration(pack: Pack, fresh: bool) -> Calibration | None:
    """Return the pack's calibration, if any. With `fresh`, an unusable one gives None, since it is being replaced."""
    try:
        return load_calibration(pack) if pack.manifest.calibration else None
    except EdgefaceError:
        if fresh:
            return None
        raise


def check_output_absent(pack: Pack, output_directory: Path) -> None:
    """Raise EdgefaceError if writing `pack` to `output_directory` would overwrite a file. Call this before any work."""
    for path in _get_output_paths(pack, output_directory):
        if path.exists():
            raise EdgefaceError(f"{path} exists; choose another --out")


def write_pack(
    pack: Pack, calibration: Calibration, output_directory: Path, kind: Literal["calibrated", "adapted"]
) -> Path:
    """Write a copy of `pack` with `calibration`, readable only by its owner, and return the path of its manifest."""
    manifest_path, calibration_path = _get_output_paths(pack, output_directory)
    manifest_fields = pack.manifest.model_dump(exclude_unset=True)
    calibration_json = calibration.model_dump_json(exclude_defaults=True, by_alias=True) + "\n"
    # The digest makes the pack name unique, so that an event identifies the thresholds that produced it.
    digest = hashlib.sha256(calibration_json.encode()).hexdigest()
    manifest_fields |= {
        "name": f"{manifest_path.stem[:_MAX_STEM_LENGTH]}-{kind}-{digest[:6]}",
        "calibration": calibration_path.name,
    }
    for model in (manifest_fields["detector"], manifest_fields["embedder"]):
        if (model_path := pack.directory / model["file"]).is_file():
            model["file"] = str(model_path)
    # The tuning is copied, because a later release may ship a different one that does not match this calibration.
    if tuning := pack.manifest.embedder.tuning:
        export_weights(pack, tuning, output_directory, _PRIVATE_FILE_MODE)
        manifest_fields["embedder"]["tuning"]["file"] = Path(tuning.file).name
    for path, text in ((calibration_path, calibration_json), (manifest_path, tomli_w.dumps(manifest_fields))):
        path.touch(_PRIVATE_FILE_MODE, exist_ok=False)
        path.write_text(text, "utf-8")
    return manifest_path


def _get_output_paths(pack: Pack, output_directory: Path) -> tuple[Path, Path]:
    """Return the manifest and calibration paths. They are named after the original pack, without its suffix."""
    stem = _PACK_SUFFIX_PATTERN.sub("", pack.name)
    return output_directory / f"{stem}.toml", output_directory / f"{stem}.calibration.json"
