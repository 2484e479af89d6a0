"""Measure how many correctly labelled photos enrolment holds for review, and how many mislabelled ones it detects.

    uv run benchmarks/mislabels.py FACES [--pack P]

FACES has a directory of photos for each person. They are screened as one enrolment, first unchanged, then with 5% of
the photos relabelled: as another of the people, or with an unused name. A relabelled photo is excluded from the count
if neither its true name nor its new name has a correctly labelled photo, since it cannot then be detected.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.gallery.extraction import NewPhoto, TemplateExtractor
from edgeface.gallery.mislabels import MislabelDetector
from edgeface.inference.packs import load_pack

REPEAT_COUNT = 5
MISLABELED_FRACTION = 0.05


def print_detection_rates(true_labels, qualities, embeddings, calibration):
    """Print how many correctly labelled photos are held, and how many of the injected mislabels are."""

    def screen_labels(labels):
        return MislabelDetector(
            labels, qualities, embeddings, np.zeros(len(labels), bool), calibration
        ).find_mislabels()

    causes = Counter(warning.cause for warning in screen_labels(true_labels).values())
    print(f"{len(true_labels)} photos of {len(set(true_labels))} people")
    print(f"correctly labelled photos held: {causes.total()} ({causes.total() / len(true_labels):.2%}), {dict(causes)}")
    rng, names = np.random.default_rng(0), sorted(set(true_labels))
    injected_counts, detected_counts = Counter(), Counter()
    for kind in ["another person's name", "a new name"] * REPEAT_COUNT:
        labels = list(true_labels)
        rows = rng.choice(len(true_labels), round(MISLABELED_FRACTION * len(true_labels)), replace=False).tolist()
        for row in rows:
            incorrect_names = [name for name in names if name != true_labels[row]]
            labels[row] = f"new {row}" if kind == "a new name" else incorrect_names[rng.integers(len(incorrect_names))]
        warnings = screen_labels(labels)
        intact_names = {label for label, true_label in zip(labels, true_labels, strict=True) if label == true_label}
        for row in (row for row in rows if {labels[row], true_labels[row]} & intact_names):
            injected_counts[kind] += 1
            detected_counts[kind] += row in warnings
    for kind, count in injected_counts.items():
        print(f"misfiled under {kind}: {detected_counts[kind]} of {count} held ({detected_counts[kind] / count:.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()
    pack, (files, _) = load_pack(args.pack), list_labeled_files(args.faces)
    portraits = list(
        TemplateExtractor(pack).extract_all(
            [NewPhoto(person, path, "") for person, path in files], len(files), [], None
        )
    )
    qualities = np.array([portrait.template.quality for portrait in portraits])
    embeddings = np.array([portrait.template.embedding for portrait in portraits])
    print_detection_rates([portrait.person for portrait in portraits], qualities, embeddings, load_calibration(pack))


if __name__ == "__main__":
    main()
