"""Train the network of edgeface/vision/aligner.py.

    uv run --extra finetune training/aligner.py FAIRFACE LFW --out models/aligner.npz

The photos must be upright. Each is degraded and then misaligned by a known amount, which the network learns to predict.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from augmentation import generate_training_images, load_cohort_photos
from torch import nn
from torch.nn import functional

from edgeface.vision.aligner import (
    CONVOLUTION_LAYERS,
    CORRECTION_SCALES,
    INPUT_SIDE,
    ROLL_CLASS_COUNT,
    build_displacement,
    extract_input_patch,
)
from edgeface.vision.detectors import YuNet
from edgeface.vision.transforms import STANDARD_SIDE, compose_transforms, fit_similarity

IMAGES_PER_PHOTO = 6
BATCH_SIZE = 128
LEARNING_RATE = 4e-3
HIDDEN_SIZE = 128
EXAMPLE_FRACTIONS = {"near": 0.62, "any roll": 0.28, "no face": 0.1}
MAX_REGRESSION_ROLL = 45  # Corrections are learnt only from examples with a smaller roll than this, in degrees.


def build_network():
    """Return a CNN that outputs logits for the roll classes and for "no face", followed by the four corrections."""
    layers, in_channels = [], 1
    for kernel_size, stride, out_channels in CONVOLUTION_LAYERS:
        layers += [
            nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
        in_channels = out_channels
    layers += [
        nn.Flatten(),
        nn.Linear(9 * in_channels, HIDDEN_SIZE),
        nn.ReLU(),
        nn.Linear(HIDDEN_SIZE, ROLL_CLASS_COUNT + 1 + len(CORRECTION_SCALES)),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def generate_example(training_image, alignment, rng):
    """Return a randomly misaligned patch, its soft class labels, its regression targets, and whether those apply."""
    kind_index = np.searchsorted(np.cumsum(list(EXAMPLE_FRACTIONS.values())), rng.uniform())
    soft_labels = np.zeros(ROLL_CLASS_COUNT + 1, np.float32)
    error = rng.standard_normal(4) * CORRECTION_SCALES * (rng.uniform(0.2, 1.5) if kind_index == 0 else 1.8)
    if kind_index:
        error[0] = rng.uniform(-180, 180)
    if kind_index == 2:  # A "no face" patch is a magnified cheek, ear, hair or background.
        offset = rng.uniform(100, 170) * np.exp(1j * rng.uniform(0, 2 * np.pi))
        error[1:] = rng.uniform(0.5, 1), offset.real, offset.imag
    patch = extract_input_patch(training_image.image, compose_transforms(alignment, build_displacement(*error)))
    if rng.uniform() < 0.5:
        # The patch's centre is half a pixel from the face's, so mirroring shifts the face by one patch pixel.
        patch, error = patch[:, ::-1], error * [-1, 1, -1, 1] - [0, 0, STANDARD_SIDE / INPUT_SIDE, 0]
    lower_class, fraction = divmod(error[0] * ROLL_CLASS_COUNT / 360, 1)
    soft_labels[[int(lower_class) % ROLL_CLASS_COUNT, (int(lower_class) + 1) % ROLL_CLASS_COUNT]] = (
        1 - fraction,
        fraction,
    )
    if kind_index == 2:
        soft_labels = np.eye(ROLL_CLASS_COUNT + 1, dtype=np.float32)[-1]
    return patch, soft_labels, error / CORRECTION_SCALES, kind_index < 2 and abs(error[0]) < MAX_REGRESSION_ROLL


def train_network(training_images, sampling_weights, step_count):
    """Train a new network for `step_count` batches, and return it in evaluation mode."""
    torch.manual_seed(0)
    network, rng = build_network(), np.random.default_rng(0)
    alignments = [fit_similarity(training_image.face.points, YuNet.layout) for training_image in training_images]
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count, pct_start=0.1)
    for step, indices in enumerate(
        rng.choice(len(training_images), (step_count, BATCH_SIZE), p=sampling_weights / sampling_weights.sum()), 1
    ):
        columns = zip(
            *(generate_example(training_images[index], alignments[index], rng) for index in indices), strict=True
        )
        patches, soft_labels, targets, regression_mask = (
            torch.from_numpy(np.array(column, np.float32)) for column in columns
        )
        outputs = network(patches[:, None].contiguous(memory_format=torch.channels_last))
        regression_losses = functional.smooth_l1_loss(
            outputs[:, ROLL_CLASS_COUNT + 1 :], targets, reduction="none", beta=0.1
        )
        regression_losses = (regression_mask[:, None] * regression_losses).sum(0) / regression_mask.sum()
        loss = regression_losses.sum() + 0.5 * functional.cross_entropy(outputs[:, : ROLL_CLASS_COUNT + 1], soft_labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 500 == 0:
            errors = regression_losses.detach().numpy() * CORRECTION_SCALES
            print(
                f"step {step}: loss {loss.item():.3f}, errors {errors.round(3)}",
                flush=True,
            )
    return network.eval()


def save_weights(network, path):
    """Write the weights in the layout used at inference: channels last, with each batch normalisation folded in."""
    arrays = {}
    for layer in range(len(CONVOLUTION_LAYERS)):
        fused_conv = nn.utils.fuse_conv_bn_eval(*network[3 * layer : 3 * layer + 2])
        arrays |= {f"{layer}": fused_conv.weight.permute(2, 3, 1, 0).flatten(0, 2), f"{layer}/bias": fused_conv.bias}
    hidden_layer, output_layer = network[-3], network[-1]
    arrays |= {
        "hidden": hidden_layer.weight.unflatten(1, (-1, 9)).transpose(1, 2).flatten(1),
        "hidden/bias": hidden_layer.bias,
    }
    arrays |= {"output": output_layer.weight, "output/bias": output_layer.bias}
    np.savez_compressed(path, **{name: array.detach().half().contiguous().numpy() for name, array in arrays.items()})


def compute_sampling_weights(training_images, photos):
    """Return each image's weight, such that every data set has the same total.

    The data sets are balanced because the edge of a tightly cropped photo leaks the position of its face.
    """
    dataset_indices = np.unique([photo.dataset for photo in photos], return_inverse=True)[1]
    return (1 / np.bincount(dataset_indices)[dataset_indices])[
        [training_image.photo_index for training_image in training_images]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=7000)
    args = parser.parse_args()

    cv2.setNumThreads(1)
    photos = load_cohort_photos(args.folders)
    training_images = [
        image
        for index, photo in enumerate(photos)
        for image in generate_training_images(index, photo.path, photo.face, IMAGES_PER_PHOTO)
    ]
    save_weights(
        train_network(training_images, compute_sampling_weights(training_images, photos), args.steps), args.out
    )


if __name__ == "__main__":
    main()
