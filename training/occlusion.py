"""Train the classifier of edgeface/vision/occlusion.py on synthetic sunglasses, masks and hats.

    uv run training/occlusion.py FACES models

FACES has photos of mostly unoccluded faces.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from sklearn.neural_network import MLPClassifier

from edgeface.common.parallel import map_inputs
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import YuNet
from edgeface.vision.occlusion import FACE_REGIONS, compute_patch_features
from edgeface.vision.photo_subject import load_subject
from edgeface.vision.synthetic_occlusion import Occluder
from edgeface.vision.transforms import normalize_exposure

EXAMPLE_COUNT, OCCLUDERS_PER_REGION = 24_000, 60
OCCLUSION_PROBABILITIES = (0.22, 0.25, 0.15)  # Each region is occluded in this fraction of the examples.
LABEL_NOISE_FRACTIONS = (0.025, 0.002, 0.08)  # Each region may already be occluded in this fraction of the photos.
ROWS, COLUMNS = np.mgrid[:112, :112].astype(np.float32)


def generate_hat(rng):
    """Return an occluder for the forehead, with a random colour and brim."""
    brim_row = rng.uniform(34, 45) + rng.uniform(-4, 10) * ((COLUMNS - 56) / 45) ** 2
    opacity = (brim_row - ROWS).clip(0, 1)[..., None]
    return Occluder(opacity * np.float32(rng.uniform(10, 240) * rng.uniform(0.6, 1, 3)), opacity)


def augment_occluder(occluder, region, rng):
    """Return `occluder` recoloured, creased and moved, so that the classifier does not overfit to flat textures."""
    color = occluder.premultiplied_color
    if region != "eyes" and rng.uniform() < 0.6:
        solid_color = occluder.opacity * np.float32(rng.uniform(15, 255) * rng.uniform(rng.choice([0.3, 0.85]), 1, 3))
        color = solid_color + rng.uniform(0, 0.3) * (color - solid_color)
    for grid_shape, max_std in ((rng.integers(3, 9, 2), 0.15), (rng.integers(8, 30, 2), 0.07)):
        shading = np.float32(rng.normal(1, rng.uniform(0, max_std), grid_shape))
        color = color * cv2.resize(shading, (112, 112), interpolation=cv2.INTER_CUBIC)[..., None]
    transform = cv2.getRotationMatrix2D((56, 60), rng.normal(0, 3), rng.uniform(0.9, 1.12))
    transform[:, 2] += rng.normal(0, [3, 3 if region == "mouth" else 1.5])
    layers = (np.float32(color), occluder.opacity)
    return Occluder(
        *(cv2.warpAffine(layer, transform, (112, 112), borderMode=cv2.BORDER_REPLICATE) for layer in layers)
    )


def generate_example(crop, occluders, rng):
    """Return the features of a randomly occluded and degraded `crop`, and whether each region is occluded."""
    crop, is_occluded = crop[:, :: rng.choice([1, -1])], rng.uniform(size=len(FACE_REGIONS)) < OCCLUSION_PROBABILITIES
    for region in np.array(FACE_REGIONS)[is_occluded]:
        occluder = generate_hat(rng) if region == "forehead" else occluders[region][rng.integers(OCCLUDERS_PER_REGION)]
        crop = augment_occluder(occluder, region, rng).apply_to_crop(crop)
    if rng.uniform() < 0.2:  # Add side or top lighting, whose shadows must not be classified as occlusion.
        signed_distance = rng.choice([COLUMNS, 112 - COLUMNS, 112 - ROWS]) - rng.uniform(45, 70)
        illumination = 1 - rng.uniform(0.3, 0.95) / (1 + np.exp(signed_distance / rng.uniform(3, 15)))
        crop = (crop * illumination[..., None]).astype(np.uint8)
    if rng.uniform() < 0.55:
        side = int(np.exp(rng.uniform(np.log(32), np.log(112))))
        crop = SimulatedCamera.create_random(rng).capture_photo(
            cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA), rng
        )
    elif rng.uniform() < 0.2:
        crop = cv2.cvtColor(cv2.cvtColor(np.ascontiguousarray(crop), cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    transform = cv2.getRotationMatrix2D((len(crop) / 2, len(crop) / 2), rng.normal(0, 2), rng.uniform(0.95, 1.08))
    crop = cv2.warpAffine(np.ascontiguousarray(crop), transform, crop.shape[:2], borderMode=cv2.BORDER_REPLICATE)
    return compute_patch_features(normalize_exposure(crop)), is_occluded


def fit_classifier(crops, rng):
    """Train a multi-label classifier of which regions are occluded, and return its weights."""
    occluders = {
        region: [Occluder.from_region(region, YuNet.layout, "fitting", rng) for _ in range(OCCLUDERS_PER_REGION)]
        for region in ("eyes", "mouth")
    }
    crop_indices = np.arange(EXAMPLE_COUNT) % len(crops)
    features, labels = map(
        np.array, zip(*(generate_example(crops[index], occluders, rng) for index in crop_indices), strict=True)
    )
    network = MLPClassifier([48], alpha=0.1, max_iter=20, random_state=0).fit(features, labels)
    # Some photos show real sunglasses or hats, which would be learnt as unoccluded, so refit without the likeliest.
    probabilities = network.predict_proba([compute_patch_features(crop) for crop in crops])
    keep_mask = (
        probabilities <= np.quantile(probabilities, 1 - np.array(LABEL_NOISE_FRACTIONS), axis=0).diagonal()
    ).all(axis=1)[crop_indices]
    network.fit(features[keep_mask], labels[keep_mask])
    return export_weights(network)


def export_weights(network):
    """Return the two layers' weights and biases as FP16 arrays, keyed as in occlusion.npz."""
    arrays = (*network.coefs_, *network.intercepts_)
    names = ("first", "second", "first_bias", "second_bias")
    return {name: array.astype(np.float16) for name, array in zip(names, arrays, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    cropper = FaceCropper(load_pack("sface"))

    def load_crop(labeled_file):
        subject = load_subject(labeled_file[1], cropper.finder)
        return cropper.crop_face(subject.image, subject.face)

    crops = list(map_inputs(load_crop, list_labeled_files(args.faces)[0], [], None))
    np.savez_compressed(args.out / "occlusion.npz", **fit_classifier(crops, np.random.default_rng(0)))


if __name__ == "__main__":
    main()
