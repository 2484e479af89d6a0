"""Check that --fpir holds for each demographic group, in video and at any watchlist size, and compare enrolment rates.

    uv run benchmarks/demographic_fpir.py FACES OTHERS [--pack P]

FACES holds <person>.jpg, with FairFace's labels beside it in FACES.csv. OTHERS holds <person>/*.jpg. Each group's
strangers are searched as simulated body-camera tracks, in watchlists that include others of that group. The check fails
if a group's FPIR is significantly above 0.01 (binomial test, 99%). The count at 0.001 is printed but not tested,
because FairFace has no identity labels and a few of its people appear twice.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from demographic_groups import (
    CHILDREN,
    GROUP_ENROLLED_COUNT,
    MAX_STRANGER_COUNT,
    WATCHLIST_SIZE,
    read_demographic_groups,
)
from scipy.stats import binomtest

from edgeface.common.arrays import normalize_vectors
from edgeface.common.parallel import map_inputs
from edgeface.evaluation.fitting.decisions import compute_min_fpir
from edgeface.evaluation.fitting.labeled_samples import SampleExtractor, build_sample_index
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.gallery.mislabels import MislabelDetector
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder

TARGET_FPIR, STRICT_FPIR = 0.01, 0.001
SIGNIFICANCE_LEVEL = 0.01
SEED = 1  # This seed gives different simulated cameras from those used in calibration.
# Each pair is the number of enrolled people from the group under test, and the number from OTHERS.
WATCHLIST_COMPOSITIONS = ((10, 0), (100, 0), (GROUP_ENROLLED_COUNT, WATCHLIST_SIZE - GROUP_ENROLLED_COUNT))
FOLD_COUNT = 10  # For the children-only watchlist, each fold in turn is the strangers, and the rest are enrolled.


def select_first_samples(samples, use_photos):
    """Return a dict of each person's first photo sample if `use_photos`, or else their first track sample."""
    return {sample.person: sample for sample in reversed(samples) if (sample.camera_id is None) == use_photos}


def check_group_fpirs(samples, distractor_samples, groups, calibration):
    """Print each group's false alerts, and return whether any group is significantly above TARGET_FPIR."""
    photos, tracks = select_first_samples(samples, use_photos=True), select_first_samples(samples, use_photos=False)
    distractors = [photo for _, photo in sorted(select_first_samples(distractor_samples, use_photos=True).items())]
    has_failed = False

    def compute_fpirs(watchlist, strangers):
        index = build_sample_index(watchlist, calibration)
        return [compute_min_fpir(tracks[person], index) for person in strangers if person in tracks]

    def print_row(group, watchlist_label, fpirs):
        nonlocal has_failed
        alert_count, strict_count = (
            sum(fpir <= threshold for fpir in fpirs) for threshold in (TARGET_FPIR, STRICT_FPIR)
        )
        has_failed |= (
            exceeds_target := bool(
                binomtest(alert_count, len(fpirs), TARGET_FPIR, "greater").pvalue < SIGNIFICANCE_LEVEL
            )
        )
        print(
            f"{group:18}{watchlist_label:>14}{len(fpirs):>8}{alert_count:>9}{strict_count:>10}"
            f"{'  FAIL' * exceeds_target}",
            flush=True,
        )

    print(f"{'group':18}{'watchlist':>14}{'tracks':>8}{TARGET_FPIR:>9}{STRICT_FPIR:>10}")
    for group, people in groups.items():
        people = [person for person in people if person in photos]
        for member_count, distractor_count in WATCHLIST_COMPOSITIONS:
            watchlist = [photos[person] for person in people[:member_count]] + distractors[:distractor_count]
            print_row(
                group,
                f"{member_count} + {distractor_count}",
                compute_fpirs(watchlist, people[member_count:][:MAX_STRANGER_COUNT]),
            )
    children, fpirs = [person for person in groups[CHILDREN] if person in photos], []
    for fold in range(FOLD_COUNT):
        strangers = set(children[fold::FOLD_COUNT])
        fpirs += compute_fpirs(
            watchlist := [photos[child] for child in children if child not in strangers], sorted(strangers)
        )
    print_row(CHILDREN, f"{len(watchlist)} + 0", fpirs)
    return has_failed


def print_enrollment_rates(samples, groups, calibration):
    """Print each group's rejected photos, its photos held when all are enrolled at once, and its unusable tracks."""
    photos, tracks = select_first_samples(samples, use_photos=True), select_first_samples(samples, use_photos=False)
    people = sorted(photos)
    qualities = np.array([photos[person].qualities[0] for person in people])
    embeddings = normalize_vectors(np.array([photos[person].embeddings[0] for person in people]))
    warnings = MislabelDetector(
        people, qualities, embeddings, np.zeros(len(people), bool), calibration
    ).find_mislabels()
    held_counts = Counter(people[row] for row in warnings)
    print(f"{'group':18}{'photos':>8}{'refused':>9}{'held':>6}{'unusable tracks':>17}")
    for group, members in groups.items():
        rejected_count, unusable_count = (
            sum(person not in usable_samples for person in members) for usable_samples in (photos, tracks)
        )
        row = (
            f"{len(members):>8}{rejected_count:>9}{sum(held_counts[person] for person in members):>6}"
            f"{unusable_count / len(members):>17.0%}"
        )
        print(f"{group:18}{row}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("others", type=Path)
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()

    def extract_samples(directory, observation_count):
        sampler = SampleExtractor(FaceCropper(pack), Embedder(pack), observation_count, SEED)
        return [
            sample
            for file_samples in map_inputs(sampler, list_labeled_files(directory)[0], [], None)
            for sample in file_samples
        ]

    pack, groups = load_pack(args.pack), read_demographic_groups(args.faces)
    samples, calibration = extract_samples(args.faces, 3), load_calibration(pack)
    print_enrollment_rates(samples, groups, calibration)
    raise SystemExit(check_group_fpirs(samples, extract_samples(args.others, 0), groups, calibration))


if __name__ == "__main__":
    main()
