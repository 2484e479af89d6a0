"""Darken, blur and fog real clips at several levels, and compare search hits with the fraction flagged unsearchable.

uv run benchmarks/visibility.py ../shared/data/signers WORK [CLEAR_CLIPS...]
"""

import csv
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np

import edgeface
from edgeface.media.decoding.clip import Clip
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths
from edgeface.media.visibility import VisibilityMeter
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS

FRAME_RATE, FRAME_COUNT = 8, 16  # These apply to each degraded clip.


def darken_image(image: np.ndarray, gain: float, noise: float) -> np.ndarray:
    unit_noise = np.random.default_rng(int(image.sum())).standard_normal((*image.shape[:2], 1), np.float32)
    return image * gain + noise * (2 + unit_noise)


def add_defocus_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def add_motion_blur(image: np.ndarray, length: int) -> np.ndarray:
    return cv2.blur(image, (length, 1))


def add_fog(image: np.ndarray, contrast: float) -> np.ndarray:
    return 170 + contrast * (add_defocus_blur(image, 2) - 170)


CONDITIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{
        f"gain {gain} noise {noise}": partial(darken_image, gain=gain, noise=noise)
        for noise in (0, 3, 8)
        for gain in (0.3, 0.2, 0.12, 0.08, 0.05, 0.03, 0.015)
    },
    **{f"defocus {sigma}": partial(add_defocus_blur, sigma=sigma) for sigma in (1, 2, 3, 4, 5, 6, 8, 12)},
    **{f"shake {length}": partial(add_motion_blur, length=length) for length in (8, 12, 18, 26, 40, 60)},
    **{f"fog {contrast}": partial(add_fog, contrast=contrast) for contrast in (0.4, 0.2, 0.1, 0.05, 0.025)},
}


def write_degraded_clips(source: Path, work_directory: Path) -> None:
    """Write the start of `source` under each of CONDITIONS, skipping clips that already exist."""
    with closing(Clip(source)) as clip:
        images = [clip.to_rgb(frame).astype(np.float32) for frame in clip.iter_frames(ANALYSIS_STEP_SECONDS)][
            :FRAME_COUNT
        ]
    for condition, degrade_image in CONDITIONS.items():
        if (path := work_directory / condition / f"{source.stem}.mp4").exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w") as container:
            height, width = images[0].shape[:2]
            stream = container.add_stream("libx264", FRAME_RATE, {"preset": "superfast"}, width=width, height=height)
            for image in images:
                pixels = degrade_image(image).round().clip(0, 255).astype(np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode())


def summarize_visibility(paths: list[Path]) -> str:
    """Return a line with the clips' total duration, and the fractions of it that are dark and blurred."""
    totals = np.zeros(3)
    for path in paths:
        visibility = VisibilityMeter()
        with closing(Clip(path)) as clip:
            for frame in clip.iter_frames(ANALYSIS_STEP_SECONDS):
                visibility.add_frame(frame)
            visibility.accumulate_until(clip.elapsed_seconds)
            totals += clip.elapsed_seconds, visibility.dark_seconds, visibility.blurred_seconds
    return f"{totals[0]:.0f} s, {totals[1] / totals[0]:.1%} dark, {totals[2] / totals[0]:.1%} blurred"


def main(signers_directory: Path, work_directory: Path, *clear_clips: Path) -> None:
    with (signers_directory / "truth.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (signers_directory / "gallery" / row["person"]).is_dir()]
    clips = {row["person"]: signers_directory / row["clip"] for row in rows}
    for source in clips.values():  # There is one clip for each enrolled person.
        write_degraded_clips(source, work_directory)
    edgeface.enroll(signers_directory / "gallery", work_directory / "gallery.db")
    events = edgeface.replay(
        [work_directory / condition for condition in CONDITIONS], work_directory / "gallery.db"
    ).events
    matched_paths = {Path(event.source) for event in events if event.final and event.candidates}
    for condition in CONDITIONS:
        paths = sorted((work_directory / condition).iterdir())
        print(
            f"{condition}: {len(matched_paths.intersection(paths))} of {len(paths)} found;"
            f" {summarize_visibility(paths)}"
        )
    for path in clear_clips:
        print(f"{path}: {summarize_visibility(expand_paths([path], CLIP_SUFFIXES)[0])}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
