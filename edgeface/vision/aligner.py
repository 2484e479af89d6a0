"""The aligner, a small network that corrects a detector's alignment of a face. training/aligner.py trains it.

A detector's landmarks barely follow roll: YuNet's have a roll of 8 degrees on a head with a roll of 30, and are upright
on a head that is upside down. In a low-quality image they also regress to the mean landmark positions.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.inference.weights import load_built_in_arrays
from edgeface.vision.transforms import STANDARD_SIDE, compose_crop_transform, warp_crop

INPUT_SIDE = 48  # Side of the network's input patch, in pixels.
# Each convolution layer is (kernel size, stride, output channels).
CONVOLUTION_LAYERS = ((5, 2, 16), (3, 2, 32), (3, 1, 32), (3, 2, 64), (3, 2, 96))
ROLL_CLASS_COUNT = 12  # The roll classes are evenly spaced, starting at upright. One extra class means no face.
# Scales of the four regression outputs: roll in degrees, log of scale, and x and y offsets in pixels.
CORRECTION_SCALES = np.array([10, 0.08, 4, 4])
_ALIGNED_CENTER = np.full(2, STANDARD_SIDE / 2)


@dataclass(frozen=True)
class Misalignment:
    """The aligner's estimate of how a face is displaced from its standard aligned position."""

    class_probabilities: Array  # There is one for each roll class, followed by the probability of no face.
    error_transform: Array  # The similarity transform (2 x 3) that displaced the face. It is valid only near upright.

    @property
    def upright_probability(self) -> float:
        """The probability that there is a face, and that it is upright enough for `error_transform` to be valid."""
        return float(self.class_probabilities[[ROLL_CLASS_COUNT - 1, 0, 1]].sum())

    @property
    def roll(self) -> float:
        """The angle of the most probable roll class, in degrees anticlockwise."""
        return float(self.class_probabilities[:ROLL_CLASS_COUNT].argmax() * 360 / ROLL_CLASS_COUNT)


def estimate_misalignment(image: Image, alignment: Array) -> Misalignment:
    """Estimate the error in `alignment`, the transform from `image` to the standard aligned face."""
    activations, weights = extract_input_patch(image, alignment)[..., None], load_built_in_arrays("aligner.npz")
    for layer, (size, stride, _) in enumerate(CONVOLUTION_LAYERS):
        padded = np.zeros((len(activations) + size - 1,) * 2 + activations.shape[2:], np.float32)
        padded[size // 2 : -(size // 2), size // 2 : -(size // 2)] = activations
        output_side, (row_stride, pixel_stride, channel_stride) = -(-len(activations) // stride), padded.strides
        shape = (output_side, output_side, size, size * activations.shape[2])
        strides = (stride * row_stride, stride * pixel_stride, row_stride, channel_stride)
        # The view is constructed directly because `sliding_window_view` has a high call overhead.
        windows: Array = np.ndarray(shape, np.float32, padded, strides=strides)
        # One product per row is too small for BLAS to multithread, which would make the sums nondeterministic.
        activations = np.maximum(
            windows.reshape(*windows.shape[:2], -1) @ weights[f"{layer}"] + weights[f"{layer}/bias"], 0
        )
    hidden = np.maximum(np.vecdot(weights["hidden"], activations.ravel()) + weights["hidden/bias"], 0)
    outputs = (np.vecdot(weights["output"], hidden) + weights["output/bias"]).astype(float)
    exp_logits = np.exp(outputs[: ROLL_CLASS_COUNT + 1] - outputs[: ROLL_CLASS_COUNT + 1].max())
    return Misalignment(
        exp_logits / exp_logits.sum(), build_displacement(*outputs[ROLL_CLASS_COUNT + 1 :] * CORRECTION_SCALES)
    )


def build_displacement(roll: float, log_scale: float, x_offset: float, y_offset: float) -> Array:
    """Return the transform that rotates and scales the standard aligned face about its centre, then translates it."""
    matrix: Array = cv2.getRotationMatrix2D(_ALIGNED_CENTER.tolist(), roll, float(np.exp(log_scale)))
    matrix[:, 2] += x_offset, y_offset
    return matrix


def extract_input_patch(image: Image, alignment: Array) -> Array:
    """Return the network's input: the aligned face in greyscale, with mean 0 and a standard deviation of about 1."""
    gray = cv2.cvtColor(
        warp_crop(image, compose_crop_transform(alignment, (0, 0, STANDARD_SIDE), INPUT_SIDE), INPUT_SIDE),
        cv2.COLOR_RGB2GRAY,
    )
    mean, std = (
        float(value[0, 0])
        for value in cv2.meanStdDev(gray[INPUT_SIDE // 6 : -INPUT_SIDE // 6, INPUT_SIDE // 6 : -INPUT_SIDE // 6])
    )
    patch: Array = ((gray.astype(np.float32) - mean) / (std + 1)).clip(-4, 4)
    return patch
