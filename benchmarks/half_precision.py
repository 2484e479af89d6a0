"""Measure how far the FP16 graphs built for TensorRT deviate from FP32, on real faces. This needs no GPU.

    uv run benchmarks/half_precision.py PHOTOS [--pack sface] [--photos 300]

The TensorRT backend runs on the tests' fake, which rounds every FP16 weight and tensor on the CPU. With --real it runs
on this machine's GPU instead.
"""

import argparse
import random
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeface.inference.devices import use_device
from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--photos", type=int, default=300)
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    paths = sorted(args.folder.rglob("*.jpg"))
    paths = random.Random(0).sample(paths, min(args.photos, len(paths)))
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache_directory:
        if not args.real:
            from support import fake_nvidia

            fake_nvidia.install(patch, cache_directory)
        packs = [use_device(load_pack(args.pack), device) for device in ("cpu", "tensorrt")]
        croppers, (fp32_embedder, fp16_embedder) = (
            [FaceCropper(pack) for pack in packs],
            [Embedder(pack) for pack in packs],
        )
        cases = ("same crop", "same crop, small and dark", "own landmarks", "FP32, with the photo moved one pixel")
        cosines: dict[str, list[float]] = {case: [] for case in cases}
        for path in paths:
            image = read_photo(path)
            variants = [(croppers[0], image), (croppers[1], image), (croppers[0], np.roll(image, 1, axis=1))]
            if not all(detections := [cropper.finder.detect_in_photo(image) for cropper, image in variants]):
                continue
            center = max(detections[0], key=lambda face: face.size).center
            crop, fp16_crop, shifted_crop = (
                cropper.crop_face(image, min(faces, key=lambda face: np.abs(face.center - center).sum()))
                for (cropper, image), faces in zip(variants, detections, strict=True)
            )
            degraded_crop = cv2.resize(cv2.resize(crop, (24, 24), interpolation=cv2.INTER_AREA), crop.shape[:2]) // 4
            case_embeddings = np.vstack(
                [fp16_embedder.embed([crop, degraded_crop, fp16_crop]), fp32_embedder.embed([shifted_crop])]
            )
            products = fp32_embedder.embed([crop, degraded_crop])[[0, 1, 0, 0]] * case_embeddings
            for values, cosine in zip(cosines.values(), products.sum(axis=1), strict=True):
                values.append(cosine)
    for case, values in cosines.items():
        print(f"{case}: {len(values)} faces, lowest cosine {min(values):.6f}, median {np.median(values):.6f}")


if __name__ == "__main__":
    main()
