"""Measure orientation correction: how often an upright photo is wrongly rotated, and a rotated one is corrected.

    uv run benchmarks/photo_orientation.py DIRECTORY... [--pack P] [--photos N]

The directories contain upright photos. Those in which the pack detects no usable face when upright are excluded from
the last two columns.
"""

import argparse
import random
from pathlib import Path

import numpy as np

from edgeface.common.parallel import map_inputs
from edgeface.inference.packs import load_pack
from edgeface.media.file_discovery import PHOTO_SUFFIXES, expand_paths
from edgeface.media.images import read_photo
from edgeface.vision.detectors import load_detector
from edgeface.vision.face_finder import FaceFinder
from edgeface.vision.orientation import orient_photo
from edgeface.vision.quality import assess_quality


class CachingFaceFinder(FaceFinder):
    """A face finder for one photo that caches the detections of each rotation, so that rotations can be counted."""

    def __init__(self, detector):
        super().__init__(detector)
        self.detection_cache = {}

    def detect_in_photo_with_overflow(self, image, is_brightened=False):
        if is_brightened:
            return super().detect_in_photo_with_overflow(image, is_brightened)
        if (key := image.tobytes()) not in self.detection_cache:
            self.detection_cache[key] = super().detect_in_photo_with_overflow(image)
        return self.detection_cache[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--photos", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    detector = load_detector(load_pack(args.pack))

    def evaluate_photo(path):
        image, finder = read_photo(path), CachingFaceFinder(detector)
        is_misrotated, was_retried = orient_photo(image, finder).quarter_turns != 0, len(finder.detection_cache) > 1
        is_usable = any(
            assess_quality(image, face, detector.layout)[0].is_usable for face in finder.detect_in_photo(image)
        )
        is_corrected = [
            orient_photo(np.ascontiguousarray(np.rot90(image, -quarter_turns)), finder).quarter_turns == quarter_turns
            for quarter_turns in (1, 2, 3)
        ]
        return (
            was_retried,
            is_misrotated,
            is_usable,
            is_usable * is_corrected[1],
            is_usable * (is_corrected[0] + is_corrected[2]),
        )

    print("| Folder | Photos | Other turns tried | Wrongly turned | Upside down, put right | Sideways, put right |")
    for directory in args.folders:
        paths = expand_paths([directory], PHOTO_SUFFIXES)[0][1::2]
        paths = random.Random(args.seed).sample(paths, min(args.photos, len(paths)))
        retry_count, misrotated_count, usable_count, corrected_180_count, corrected_90_count = np.sum(
            list(map_inputs(evaluate_photo, paths, [], None)), axis=0
        )
        print(
            f"| {directory} | {len(paths)} | {retry_count} | {misrotated_count} |"
            f" {corrected_180_count} of {usable_count} | {corrected_90_count} of {2 * usable_count} |"
        )


if __name__ == "__main__":
    main()
