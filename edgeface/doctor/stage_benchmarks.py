"""Benchmarks of each pipeline stage on a synthetic 1080p clip of a public-domain portrait."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from edgeface.common.arrays import Image, normalize_vectors
from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Decoder
from edgeface.demo import write_clip
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.cpu_parity import load_sample_portrait
from edgeface.inference.packs import Pack
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.decoders import create_hwaccel
from edgeface.recognition.calibration import fuse_embeddings
from edgeface.recognition.gallery_index import MIN_EFFECTIVE_GALLERY_SIZE, GalleryIndex
from edgeface.recognition.templates import TemplateSet
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.quality import assess_quality

_FRAME_COUNT = 12
_STAGE_TIME_BUDGET_SECONDS = 0.15  # Each stage is repeated until it has run for this long.


def benchmark_decoding(decoders: list[Decoder]) -> str:
    """Return a summary of the milliseconds per frame that each of `decoders` takes."""
    with tempfile.TemporaryDirectory(prefix="edgeface-") as directory:
        image = _create_test_image()
        write_clip(
            path := Path(directory, "clip.mp4"),
            [np.roll(image, 8 * frame_index, axis=1) for frame_index in range(_FRAME_COUNT)],
        )
        return "; ".join(_benchmark_decoder(path, decoder) for decoder in decoders)


def benchmark_models(pack: Pack) -> str:
    """Return a summary of the milliseconds that each stage takes with `pack`."""
    cropper, embedder, image = FaceCropper(pack), Embedder(pack), _create_test_image()
    finder = cropper.finder
    regions = [finder.compute_region(proposal) for proposal in finder.scan(image)[:1]]
    if not (faces := finder.detect_in_regions(image, regions)):
        raise EdgefaceError("the detector finds no face in the built-in test image")
    face = faces[0]
    crops = [cropper.crop_face(image, face)] * embedder.batch_size
    seconds_by_stage = {
        "scan": _measure_median_seconds(lambda: finder.scan(image)),
        "close-up": _measure_median_seconds(lambda: finder.detect_in_regions(image, regions)),
        "assess and align": _measure_median_seconds(
            lambda: (assess_quality(image, face, finder.detector.layout), cropper.crop_face(image, face))
        ),
        f"embed (each of {len(crops)})": _measure_median_seconds(lambda: embedder.embed(crops)) / len(crops),
    }
    if pack.manifest.calibration:
        seconds_by_stage[f"search {MIN_EFFECTIVE_GALLERY_SIZE:,} people"] = _benchmark_search(
            pack, embedder.embed(crops[:1]).shape[1]
        )
    return _format_timings(seconds_by_stage)


def _benchmark_decoder(path: Path, decoder: Decoder) -> str:
    """Return a summary of the time per frame to decode the clip at `path` and to convert it to RGB."""
    with closing(Clip(path, hwaccel=create_hwaccel(decoder))) as clip:
        frames = clip.iter_frames()
        first_frame = next(frames, None)  # The first frame is not timed, because it includes decoder start-up.
        start_time = time.perf_counter()
        frame_count = sum(1 for _ in frames)
        elapsed_seconds = time.perf_counter() - start_time
        if first_frame is None or frame_count != _FRAME_COUNT - 1:
            raise EdgefaceError(f"the {decoder} decoder loses frames of the built-in clip")
        return _format_timings(
            {
                f"{decoder} decode": elapsed_seconds / frame_count,
                "to RGB": _measure_median_seconds(lambda: clip.to_rgb(first_frame)),
            }
        )


def _benchmark_search(pack: Pack, embedding_size: int) -> float:
    """Return the median seconds for one search of an index of random embeddings."""
    embeddings = normalize_vectors(
        np.random.default_rng(0).standard_normal((MIN_EFFECTIVE_GALLERY_SIZE, embedding_size), np.float32)
    )
    qualities = np.full(MIN_EFFECTIVE_GALLERY_SIZE, 0.8)
    index = GalleryIndex(
        TemplateSet(list(map(str, range(MIN_EFFECTIVE_GALLERY_SIZE))), qualities, embeddings, 0), load_calibration(pack)
    )
    probe = fuse_embeddings(embeddings[:1], qualities[:1])
    return _measure_median_seconds(lambda: index.search(probe))


def _create_test_image() -> Image:
    """Return a 1080p image of one face on a noisy background, so that decoding it is not trivial."""
    noise = np.random.default_rng(0).integers(80, 160, (270, 480, 3), np.uint8)
    image = cv2.resize(noise, (1920, 1080))
    image[340:740, 760:1160] = load_sample_portrait()
    return image


def _measure_median_seconds(stage: Callable[[], object]) -> float:
    """Return the median run time of `stage`. The first call is a warm-up, and counts only if it is the only call."""
    durations: list[float] = []
    while sum(durations) < _STAGE_TIME_BUDGET_SECONDS and len(durations) < 20:
        start_time = time.perf_counter()
        stage()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:] or durations)


def _format_timings(seconds_by_stage: dict[str, float]) -> str:
    return ", ".join(f"{stage} {seconds * 1000:.1f} ms" for stage, seconds in seconds_by_stage.items())
