"""Measure the gain of `adapt --finetune` with each loss, for a simulated camera that the pack was not tuned on.

    uv run --extra finetune benchmarks/finetuning.py FACES [--pack P] [--losses L...]

FACES has a directory of photos for each person. The first photo is unchanged, and the next three are degraded by the
simulated camera.
"""

import argparse
import tempfile
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from occlusion_and_lighting import list_photos_by_person

import edgeface
from edgeface.common.options import Loss
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera
from edgeface.media.images import encode_jpeg, read_photo

MAX_PERSON_COUNT = 120
CAMERA = SimulatedCamera(
    np.ones(3), 0.6, True, blur_sigma=0.9, max_motion_blur=3, noise=5, jpeg_quality=40, haze=0, codec="h264"
)


def simulate_infrared_camera(photo, rng):
    """Return `photo` as from an infrared camera that senses only red, narrows faces by a fifth, and oversharpens."""
    downscaled_image = cv2.resize(photo[..., [0, 0, 0]], None, fx=0.4, fy=0.5, interpolation=cv2.INTER_AREA)
    image = CAMERA.capture_photo(downscaled_image, rng)
    return cv2.addWeighted(image, 3, cv2.GaussianBlur(image, (0, 0), 2), -2, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--losses", nargs="+", default=get_args(Loss))
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    identity_images = [
        (person, paths) for person, paths in list_photos_by_person(args.faces).items() if len(paths) > 3
    ][:MAX_PERSON_COUNT]
    with tempfile.TemporaryDirectory() as directory:
        for person, paths in identity_images:
            (person_directory := Path(directory, "faces", person)).mkdir(parents=True)
            for index, photo in enumerate(map(read_photo, paths[:4])):
                (person_directory / f"{index}.jpg").write_bytes(
                    encode_jpeg(simulate_infrared_camera(photo, rng) if index else photo)
                )
        for loss in args.losses:
            result = edgeface.adapt(
                Path(directory, "faces"), Path(directory, loss), pack=args.pack, loss=loss, finetune=True
            )
            print(f"{loss}, on {len(identity_images)} people; {'written' if result.manifest else 'refused'}")
            print(*result.summary.splitlines()[:4], sep="\n", flush=True)


if __name__ == "__main__":
    main()
