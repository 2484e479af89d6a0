"""Fine-tune a pack's embedder so that a degraded or occluded face gets the embedding of the same face's clean photo.

    uv run --extra finetune training/tune.py FAIRFACE LFW --pack sface --out sface.tuning.npz [--steps N]

Training starts from the pack's own tuning, if it has one, and adds a low-rank update to each pointwise convolution.
The target is the published model's embedding of the clean photo, so templates made with any tuning stay comparable.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from augmentation import generate_training_images, load_cohort_photos, read_padded_photo

from edgeface.evaluation.fitting.training_loop import BATCH_SIZE, train_embedder
from edgeface.evaluation.fitting.tunable_embedder import TunableEmbedder
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import YuNet
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.quality import assess_quality

IMAGES_PER_PHOTO, UPDATE_RANK, LEARNING_RATE = 6, 32, 1e-3
# The saved update is scaled by this. On held-out people it gains as much as the full update, and spares clean photos.
UPDATE_SCALE = 0.5
MIN_VIDEO_QUALITY = 0.2  # A simulated video image below this quality has too little information to learn from.
# Each of the five landmarks' jitter is multiplied by these factors, depending on the augmentation.
JITTER_SCALES = {"mask": [1, 1, 3, 3, 3], "sunglasses": [2.5, 2.5, 1, 1, 1], "shadow": [2] * 5}


def crop_with_jitter(training_image, cropper, rng):
    """Return a randomly mirrored face crop, aligned with landmark errors as large as those at inference."""
    face = training_image.face
    jitter_std = np.hypot(
        0.006 * face.size * np.array(JITTER_SCALES.get(training_image.augmentation, [1] * 5)),
        training_image.is_video * rng.uniform(0.2, 0.9),
    )
    crop = cropper.crop_face(
        training_image.image, Face(face.box, face.points + jitter_std[:, None] * rng.standard_normal((5, 2)), 1)
    )
    return crop[:, ::-1] if rng.uniform() < 0.5 else crop


def compute_targets(photos, cropper, base_embedder):
    """Return the embedding of each photo by `base_embedder`, the published model without tuning."""
    crops = (cropper.crop_face(*read_padded_photo(index, photo.path, photo.face)) for index, photo in enumerate(photos))
    return np.array([base_embedder.embed_photo(crop) for crop in crops])


def fit_and_save_tuning(pack, photos, training_images, targets, step_count, output_path):
    """Fine-tune the embedder of `pack`, saving its tuning to `output_path` every 250 steps and at the end."""
    torch.manual_seed(0)
    rng, cropper = np.random.default_rng(0), FaceCropper(pack)
    person_indices = np.unique([photo.person for photo in photos], return_inverse=True)[1]
    training_images = [
        example
        for example in training_images
        if not example.is_video
        or assess_quality(example.image, example.face, YuNet.layout)[0].score > MIN_VIDEO_QUALITY
    ]
    shuffled_indices = iter(
        np.concatenate(
            [
                rng.permutation(len(training_images))
                for _ in range((step_count + 4) * BATCH_SIZE // len(training_images) + 1)
            ]
        )
    )

    def sample_batch():
        examples = [training_images[next(shuffled_indices)] for _ in range(BATCH_SIZE)]
        return [crop_with_jitter(example, cropper, rng) for example in examples], np.array(
            [example.photo_index for example in examples]
        )

    embedder, losses = TunableEmbedder(pack, UPDATE_RANK, [crop for _ in range(4) for crop in sample_batch()[0]]), []
    for loss in train_embedder(embedder, sample_batch, targets, person_indices, "softmax", step_count, LEARNING_RATE):
        losses.append(loss)
        if len(losses) % 250 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-250:]):.3f}", flush=True)
            embedder.save_tuning(output_path, UPDATE_SCALE)
    embedder.save_tuning(output_path, UPDATE_SCALE)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--steps", type=int, default=6000)
    args = parser.parse_args()

    cv2.setNumThreads(1)
    pack, photos = load_pack(args.pack), load_cohort_photos(args.folders)
    training_images = [
        image
        for index, photo in enumerate(photos)
        for image in generate_training_images(index, photo.path, photo.face, IMAGES_PER_PHOTO)
    ]
    targets = compute_targets(photos, FaceCropper(pack), Embedder(pack.replace_tuning(None)))
    fit_and_save_tuning(pack, photos, training_images, targets, args.steps, args.out)


if __name__ == "__main__":
    main()
