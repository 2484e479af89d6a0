"""Fit a built-in pack's calibration on a broad cohort.

    uv run training/calibrate.py FAIRFACE LFW --pack sface --out models/sface.calibration.json [--tenths 4]

FAIRFACE holds <person>.jpg, and LFW holds <person>/*.jpg. This is equivalent to `edgeface calibrate --fresh` on both
together, excluding the duplicate identities in fairface_repeats.txt. The only label that is read is the person's name.
"""

import argparse
from pathlib import Path

from edgeface.common.parallel import map_inputs
from edgeface.evaluation.fitting.calibrate import CALIBRATION_OCCLUDER_STYLES
from edgeface.evaluation.fitting.calibration_fit import fit_calibration
from edgeface.evaluation.fitting.labeled_samples import SampleExtractor
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

DUPLICATES_PATH = Path(__file__).with_name("fairface_repeats.txt")


def list_cohort_files(directories, tenths):
    """Return (person, path) for the first `tenths` of every ten photos in each directory, less duplicate identities."""
    duplicate_names = {line for line in DUPLICATES_PATH.read_text().splitlines() if not line.startswith("#")}
    files = [
        file
        for directory in directories
        for index, file in enumerate(list_labeled_files(directory)[0])
        if index % 10 < tenths
    ]
    return [(person, path) for person, path in files if person not in duplicate_names]


def write_calibration(pack, samples, output_path):
    """Fit a calibration for `pack` to `samples`, and write it as JSON."""
    calibration = fit_calibration(samples, pack.fingerprint, pack.manifest.embedder.centre, pack.tuning_sha256)
    output_path.write_text(calibration.model_dump_json(exclude_defaults=True, by_alias=True) + "\n")
    print(f"{calibration.people:,} people, {calibration.pairs:,} pairs")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tenths", type=int, default=10, help="how many of every ten photos to use")
    args = parser.parse_args()

    pack = load_pack(args.pack)
    sampler = SampleExtractor(
        FaceCropper(pack),
        Embedder(pack),
        occluder_styles=CALIBRATION_OCCLUDER_STYLES if pack.manifest.embedder.occlusion else (),
    )
    samples_by_file = map_inputs(sampler, list_cohort_files(args.folders, args.tenths), [], None)
    write_calibration(pack, [sample for samples in samples_by_file for sample in samples], args.out)


if __name__ == "__main__":
    main()
