"""Check that --fpir holds for people who were not used in calibration.

    uv run benchmarks/fpir.py FACES [--pack P] [--sizes 10 100 1000]

FACES has a directory of photos for each person. Every photo is searched against a gallery of other people: unchanged,
with sunglasses or a mask of a held-out style, and as a simulated body-camera track. The production recognizer makes
every decision, early ones included. A row fails if its false-alert rate exceeds the target at 95% confidence.
"""

import argparse
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from edgeface.common.parallel import map_inputs
from edgeface.evaluation.fitting.decisions import compute_min_fpir
from edgeface.evaluation.fitting.labeled_samples import SampleExtractor, build_sample_index
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

TARGET_FPIRS = (0.001, 0.01, 0.05)
FOLD_COUNT = 4  # Each fold in turn supplies the strangers.
LOW_QUALITY_THRESHOLD = 0.4  # A track whose best quality is below this counts under "poor tracks".
SIGNIFICANCE_LEVEL = 0.05
SEED = 1  # This seed gives different simulated cameras from those used in calibration.


def categorize_sample(sample):
    """Return the labels of the table rows that `sample` counts in."""
    if sample.occlusion:
        return [f"{sample.occlusion} covered"]
    if sample.camera_id is None:
        return ["photos"]
    return ["tracks", "poor tracks" if sample.qualities[0] < LOW_QUALITY_THRESHOLD else "good tracks"]


def check_fpirs(samples, calibration, gallery_sizes, templates=None):
    """Print a row for each gallery and category of stranger, and return whether any row exceeds a target FPIR."""
    rng, photos_by_person, has_failed = np.random.default_rng(SEED), defaultdict(list), False
    for sample in templates or samples:
        if sample.camera_id is None:
            photos_by_person[sample.person].append(sample)
    people = rng.permutation(sorted(photos_by_person)).tolist()
    print("enrolled  photos each  strangers      searches" + "".join(f"{target:>10}" for target in TARGET_FPIRS))
    for gallery_size, photos_per_person in product(gallery_sizes, (1, None)):
        fpirs_by_category = defaultdict(list)
        for fold in range(FOLD_COUNT):
            strangers = set(people[fold::FOLD_COUNT])
            enrolled_people = rng.choice(
                [person for person in people if person not in strangers], gallery_size, replace=False
            )
            index = build_sample_index(
                [photo for person in enrolled_people for photo in photos_by_person[person][:photos_per_person]],
                calibration,
            )
            for sample in (sample for sample in samples if sample.person in strangers):
                fpir = compute_min_fpir(sample, index)
                for category in categorize_sample(sample):
                    fpirs_by_category[category].append(fpir)
        for category, fpirs in sorted(fpirs_by_category.items()):
            alert_counts = {target: sum(fpir <= target for fpir in fpirs) for target in TARGET_FPIRS}
            exceeds_target = any(
                binomtest(count, len(fpirs), target, "greater").pvalue < SIGNIFICANCE_LEVEL
                for target, count in alert_counts.items()
            )
            has_failed |= exceeds_target
            count_columns = "".join(f"{count:>10}" for count in alert_counts.values())
            print(
                f"{gallery_size:>8}  {photos_per_person or 'all':>11}  {category:<13}{len(fpirs):>10}"
                f"{count_columns}{'  FAIL' * exceeds_target}"
            )
    return has_failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--views", type=int, default=5, help="number of observations to simulate for each track")
    parser.add_argument("--enrol-with", metavar="PACK", help="another pack with the same fingerprint")
    args = parser.parse_args()

    def extract_samples(pack, observation_count):
        styles = ("testing",) if observation_count and pack.manifest.embedder.occlusion else ()
        sampler = SampleExtractor(FaceCropper(pack), Embedder(pack), observation_count, SEED, styles)
        return [
            sample
            for file_samples in map_inputs(sampler, list_labeled_files(args.faces)[0], [], None)
            for sample in file_samples
        ]

    pack, templates = load_pack(args.pack), args.enrol_with and extract_samples(load_pack(args.enrol_with), 0)
    raise SystemExit(check_fpirs(extract_samples(pack, args.views), load_calibration(pack), args.sizes, templates))


if __name__ == "__main__":
    main()
