"""Count the faces that are detected in 1080p scenes, by lighting and by roll.

    uv run benchmarks/scene_sweep.py LFW CLIP

Heads from LFW (<person>/*.jpg, 250 pixels a side) are pasted on frames of CLIP, which should have no faces. The search
gets two scan points. `--annotate` must cover a face with its blur. An excerpt blurs the whole frame, and needs to
detect only faces too large for that.
"""

import argparse
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from support.lighting import LIGHTINGS, relight_frame
from synthetic_clips import iter_first_frames

from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.redaction.blurring import detect_large_faces, make_thumbnail
from edgeface.redaction.planner import RedactionPlanner
from edgeface.tracking.processor import FrameProcessor
from edgeface.tracking.samples import FaceSample
from edgeface.vision.cropper import FaceCropper

FRAME_SIZE, LFW_FACE_SIZE = (1920, 1080), 96
FACE_SIZES, ROTATED_FACE_SIZES, LARGE_FACE_SIZES = (45, 65, 100, 180), (100, 100, 130, 200), (320, 420)
HEAD_MASK = cv2.blur(cv2.ellipse(np.zeros((250, 250), np.float32), (125, 125), (74, 104), 0, 0, 360, 1, -1), (11, 11))


def compose_scene(background, photos, sizes, rng, roll=0):
    """Return `background` with one head from the iterator `photos` for each of `sizes`, and each (center, size)."""
    image, faces = cv2.resize(background, FRAME_SIZE), []
    for index, size in enumerate(rng.permutation(sizes)):
        center = np.array([(index + 0.5) * FRAME_SIZE[0] / len(sizes), rng.uniform(350, 730)])
        matrix = cv2.getRotationMatrix2D((125, 125), roll, size / LFW_FACE_SIZE)
        matrix[:, 2] += center - 125
        head, mask = (cv2.warpAffine(source, matrix, FRAME_SIZE) for source in (read_photo(next(photos)), HEAD_MASK))
        image = cv2.blendLinear(head, image, mask, 1 - mask)
        faces.append((center, size))
    return image, faces


def count_covered_faces(faces, boxes):
    return sum(any((box[:2] < center).all() and (center < box[2:]).all() for box in boxes) for center, _ in faces)


def search_scan_points(cropper, image):
    """Return the boxes that a search reports from two successive scan points, in the middle of a clip."""
    processor = FrameProcessor(cropper)
    updates = [
        update for index in (5, 6) for update in processor.process_frame(30 * index, index, lambda: image, index)
    ]
    return [np.array(item.observation.box) for item in updates + processor.finish() if isinstance(item, FaceSample)]


def plan_blur_boxes(finder, image):
    planner = RedactionPlanner(finder, [])
    planner.add_frames([(0, 0.0, image)])
    return [overlay.blur_box for overlay in next(planner.iter_overlays())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--scenes", type=int, default=10)
    args = parser.parse_args()

    cropper, rng, counts = FaceCropper(load_pack(args.pack)), np.random.default_rng(0), Counter()
    finder, photos = cropper.finder, cycle(min(person.iterdir()) for person in sorted(args.faces.iterdir()))
    rolls = range(45, 330, 15)
    for background in islice(cycle(list(iter_first_frames(args.clip, 300))[::25]), args.scenes):
        scene, faces = compose_scene(background, photos, FACE_SIZES, rng)
        close_scene, large_faces = compose_scene(background, photos, LARGE_FACE_SIZES, rng)
        for lighting in LIGHTINGS:
            image = relight_frame(scene, faces, lighting)
            counts[lighting, "search"] += count_covered_faces(faces, search_scan_points(cropper, image))
            counts[lighting, "photo"] += count_covered_faces(
                faces, [face.box for face in finder.detect_in_photo(image)]
            )
            counts[lighting, "annotate"] += count_covered_faces(faces, plan_blur_boxes(finder, image))
            thumbnail = make_thumbnail(relight_frame(close_scene, large_faces, lighting))
            boxes = [box * FRAME_SIZE[0] / thumbnail.shape[1] for box in detect_large_faces(finder, thumbnail, 0)]
            counts[lighting, "excerpt"] += count_covered_faces(large_faces, boxes)
        for roll in rolls:
            image, faces = compose_scene(background, photos, ROTATED_FACE_SIZES, rng, roll)
            counts[roll] += count_covered_faces(faces, search_scan_points(cropper, relight_frame(image, faces, "day")))

    columns = "search", "photo", "annotate", "excerpt"
    print(f"Of {len(FACE_SIZES) * args.scenes} faces, or {len(LARGE_FACE_SIZES) * args.scenes} for an excerpt")
    print(" " * 30, *(f"{column:>9}" for column in columns))
    for lighting in LIGHTINGS:
        print(f"{lighting:30}", *(f"{counts[lighting, column]:9}" for column in columns))
    print(
        f"By roll, of {len(ROTATED_FACE_SIZES) * args.scenes}:", ", ".join(f"{roll}: {counts[roll]}" for roll in rolls)
    )


if __name__ == "__main__":
    main()
