"""Loading and validation of the calibration file that a pack's manifest names."""

import shlex

from pydantic import ValidationError

from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.inference.packs import BUILT_IN_PACKS, Pack, load_pack
from edgeface.recognition.calibration import CALIBRATION_FORMAT_VERSION, Calibration


def load_calibration(pack: Pack) -> Calibration:
    """Load the calibration of `pack`. Raise EdgefaceError if it is missing, invalid or incompatible."""
    if not pack.manifest.calibration:
        raise EdgefaceError(
            f"the {pack.name} pack has no calibration, so its false-alert rate is unknown; make one with "
            f"`edgeface calibrate FACES --pack {pack.reference} --out FOLDER`, and use the manifest that it writes"
        )
    path = pack.directory / pack.manifest.calibration
    try:
        calibration = Calibration.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise EdgefaceError(f"{path}: not a usable calibration: {describe_error(error)}") from error
    if (calibration.fingerprint, calibration.tuning) != (pack.fingerprint, pack.tuning_sha256):
        raise EdgefaceError(f"{path} was made for other models or preprocessing; run `edgeface calibrate --fresh`")
    if calibration.format > CALIBRATION_FORMAT_VERSION:
        raise EdgefaceError(f"{path} was made by a newer edgeface; upgrade this one")
    if calibration.format < CALIBRATION_FORMAT_VERSION:
        raise EdgefaceError(
            f"{path} was made by an older edgeface, and names strangers of some groups far more often than --fpir "
            f"promises. {_format_recalibration_hint(pack)}"
        )
    return calibration


def _format_recalibration_hint(pack: Pack) -> str:
    """Return instructions for replacing the outdated calibration of `pack`."""
    for name in (name for name in BUILT_IN_PACKS if load_pack(name).fingerprint == pack.fingerprint):
        return (
            f"Make it again with `edgeface calibrate FACES --pack {name} --out FOLDER` (or `adapt`), or go back to the "
            f"built-in pack with --pack {name} or `edgeface gallery use {name}`"
        )
    return f"Make it again with `edgeface calibrate FACES --pack {shlex.quote(pack.reference)} --fresh --out FOLDER`"
