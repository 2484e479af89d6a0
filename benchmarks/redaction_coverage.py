"""Count the faces that `replay --annotate` leaves unblurred.

    uv run benchmarks/redaction_coverage.py PATROL [--seconds 10] [--pack P]

PATROL is the patrol benchmark, whose boxes.json has every face's box in every frame. Redaction is planned for the start
of each clip with no candidates, and without the detections that a replay would supply. A face in a frame counts as
blurred if at least 90% of its box is.
"""

import argparse
import json
from collections import Counter, defaultdict
from contextlib import closing
from itertools import chain, takewhile
from pathlib import Path

import numpy as np

from edgeface.inference.packs import load_pack
from edgeface.media.decoding.clip import Clip
from edgeface.redaction.planner import RedactionPlanner
from edgeface.vision.cropper import FaceCropper


def iter_blur_masks(path, finder, duration_seconds):
    """Yield a boolean (height, width) mask of the pixels to be blurred, for each frame before `duration_seconds`."""
    planner = RedactionPlanner(finder, [])
    with closing(Clip(path)) as clip:
        first_frame = next(frames := clip.iter_frames())
        shape = clip.to_rgb(first_frame).shape[:2]
        frames = takewhile(lambda frame: frame.time < duration_seconds, chain([first_frame], frames))
        planner.add_frames((frame.index, frame.time, clip.to_rgb(frame)) for frame in frames)
    for overlays in planner.iter_overlays():
        mask = np.zeros(shape, bool)
        for left, top, right, bottom in (np.maximum(overlay.blur_box.round(), 0).astype(int) for overlay in overlays):
            mask[top:bottom, left:right] = True
        yield mask


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patrol", type=Path)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()
    truth, finder = json.loads((args.patrol / "boxes.json").read_text()), FaceCropper(load_pack(args.pack)).finder
    boxes, conditions, totals_by_condition = defaultdict(list), {}, defaultdict(Counter)
    for encounter in truth["encounters"]:
        conditions[encounter["clip"]] = encounter["condition"]
        for frame_index, box in enumerate(encounter["boxes"], round(encounter["start"] * truth["fps"])):
            boxes[encounter["clip"], frame_index].append(np.maximum(box, 0))
    for clip, condition in conditions.items():
        for frame_index, mask in enumerate(iter_blur_masks(args.patrol / "clips" / clip, finder, args.seconds)):
            totals_by_condition[condition].update(frames=1, area=float(mask[::8, ::8].mean()))
            for left, top, right, bottom in boxes[clip, frame_index]:
                if (face_mask := mask[top:bottom, left:right]).size:
                    totals_by_condition[condition].update(faces=1, blurred=int(face_mask.mean() >= 0.9))
    for condition, totals in totals_by_condition.items():
        face_count, area_fraction = totals["faces"], totals["area"] / totals["frames"]
        print(
            f"{condition}: {face_count - totals['blurred']} of {face_count} faces unblurred;"
            f" {area_fraction:.1%} of the picture blurred"
        )


if __name__ == "__main__":
    main()
