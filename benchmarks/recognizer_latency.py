"""Time a loaded `edgeface.Recognizer` on photos padded to 640 x 480 and on a clip's frames, and print JSON.

uv run benchmarks/recognizer_latency.py PHOTOS CLIP --gallery G
"""

import json
import time
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import synthetic_clips
import typer
from live_environment import compute_percentiles

import edgeface
from edgeface.media.file_discovery import PHOTO_SUFFIXES, expand_paths
from edgeface.media.images import read_photo


def time_call(function, *arguments):
    """Return the seconds that `function(*arguments)` takes."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def main(photos: Path, clip: Path, gallery: Annotated[Path, typer.Option()]):
    square_images = (
        cv2.resize(read_photo(path), (480, 480)) for path in expand_paths([photos], PHOTO_SUFFIXES)[0][:100]
    )
    images = [cv2.copyMakeBorder(image, 0, 0, 80, 80, cv2.BORDER_REPLICATE) for image in square_images]
    start_time = time.perf_counter()
    with edgeface.Recognizer(gallery) as recognizer:
        metrics = {
            "loading": round(time.perf_counter() - start_time, 2),
            "photo": compute_percentiles([time_call(recognizer.identify, image) for image in images]),
            "photo_of_nobody": compute_percentiles(
                [time_call(recognizer.identify, np.full_like(images[0], 99)) for _ in range(9)]
            ),
        }
        frames = enumerate(synthetic_clips.iter_first_frames(clip, 900))
        durations = [time_call(recognizer.process, frame, frame_index / 30) for frame_index, frame in frames]
    print(json.dumps({**metrics, "frames_a_second": round(len(durations) / sum(durations))}))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
