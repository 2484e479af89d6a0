"""Per-patch classification of face versus disguise, as in Anavrta (Dhamecha et al.). It requires the `lab` extra."""

from collections.abc import Sequence

import cv2
import numpy as np
from skimage.feature import local_binary_pattern
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError
from edgeface.vision.synthetic_occlusion import StylePurpose, add_mask, add_sunglasses

GRID_SIZE = 5
TARGET_SPECIFICITY = 0.95  # The threshold at each grid position accepts this fraction of unoccluded patches.
MIN_FACES = 10
_POSITION_WEIGHT = 1


def split_into_patches(image: Array, grid_size: int = GRID_SIZE) -> Array:
    """Return the patches of a square `image` in row-major order, with shape (patches, pixels)."""
    patch_side = len(image) // grid_size
    return image.reshape(grid_size, patch_side, grid_size, patch_side).swapaxes(1, 2).reshape(grid_size * grid_size, -1)


def compute_patch_histograms(codes: Array, bin_count: int, grid_size: int = GRID_SIZE) -> Array:
    """Return a histogram of `codes` for each patch, with shape (patches, `bin_count`). Each row sums to 1."""
    patches = split_into_patches(codes.astype(int), grid_size)
    counts = np.bincount(
        (patches + bin_count * np.arange(grid_size * grid_size)[:, None]).ravel(),
        minlength=bin_count * grid_size * grid_size,
    )
    histograms: Array = (counts.reshape(-1, bin_count) / patches.shape[1]).astype(np.float32)
    return histograms


def compute_patch_features(gray_crop: Array) -> Array:
    """Return features with shape (patches, 512): 256 intensity bins, then 256 local binary pattern bins."""
    return np.hstack(
        [compute_patch_histograms(gray_crop, 256), compute_patch_histograms(local_binary_pattern(gray_crop, 8, 1), 256)]
    )


def synthesize_examples(
    faces: Sequence[tuple[Array, Array]], layout: Array, purpose: StylePurpose, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return patch features and occlusion labels for each of `faces` unoccluded, in sunglasses and in a mask.

    `faces` has (greyscale crop, landmarks) pairs.
    """
    features, labels = [], []
    for gray_crop, landmarks in faces:
        unoccluded_image = cv2.cvtColor(gray_crop, cv2.COLOR_GRAY2RGB)
        occluded_variants = (
            add_sunglasses(unoccluded_image, landmarks, purpose, rng),
            add_mask(unoccluded_image, landmarks, layout, purpose, rng),
        )
        for image, opacity in ((unoccluded_image, np.zeros(gray_crop.shape)), *occluded_variants):
            features.append(compute_patch_features(_augment_image(image[..., 0], opacity, rng)))
            labels.append(split_into_patches(opacity).mean(axis=1) > 0.5)
    return np.vstack(features), np.concatenate(labels)


def _augment_image(image: Array, opacity: Array, rng: np.random.Generator) -> Array:
    """Add creases to the occluder in `image`, then simulate exposure, resolution loss, noise and JPEG compression.

    Without this, the classifier learns only that a synthetic occluder is smoother than a photo.
    """
    side = len(image)
    creases = sum(
        cv2.resize(rng.normal(0, rng.uniform(0, max_std), noise_shape), image.shape, interpolation=cv2.INTER_CUBIC)
        for noise_shape, max_std in ((rng.integers(3, 9, 2).tolist(), 0.12), (rng.integers(8, 30, 2).tolist(), 0.05))
    )
    shaded_image = image * (1 + opacity * (creases + rng.uniform(-0.3, 0.15))) * rng.uniform(0.8, 1.2)
    reduced_side = int(side * rng.uniform(0.6, 1))
    noisy_image = cv2.resize(shaded_image, (reduced_side, reduced_side), interpolation=cv2.INTER_AREA) + rng.normal(
        0, rng.uniform(0, 2), (reduced_side, reduced_side)
    )
    encode_result = cv2.imencode(
        ".jpg", noisy_image.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))]
    )
    return cv2.resize(np.asarray(cv2.imdecode(encode_result[1], cv2.IMREAD_GRAYSCALE)), (side, side))


class PatchClassifier:
    """A support vector machine that classifies each patch of a face as occluded or unoccluded."""

    def __init__(self, faces: Sequence[tuple[Array, Array]], layout: Array, rng: np.random.Generator) -> None:
        """Train on unoccluded (greyscale crop, landmarks) `faces`. A quarter are held out to set the thresholds."""
        if len(faces) < MIN_FACES:
            raise EdgefaceError(f"the patch classifier needs at least {MIN_FACES} uncovered faces, not {len(faces)}")
        held_out_count = len(faces) // 4
        features, labels = synthesize_examples(faces[held_out_count:], layout, "fitting", rng)
        self._gamma = 1 / float(np.sqrt(features).var(axis=0).sum())
        inputs = self._build_kernel_inputs(features)
        svm = SVC(C=10, kernel="precomputed").fit(rbf_kernel(inputs, gamma=self._gamma), labels)
        self._support_vectors, self._dual_coefficients = inputs[svm.support_], svm.dual_coef_[0]
        features, labels = synthesize_examples(faces[:held_out_count], layout, "fitting", rng)
        margins = np.where(labels, np.nan, self._compute_margins(features)).reshape(-1, GRID_SIZE * GRID_SIZE)
        # The Weibull quantile estimator is unbiased even with few faces.
        self._thresholds = np.nanquantile(margins, TARGET_SPECIFICITY, axis=0, method="weibull")

    def predict_occlusion(self, features: Array) -> Array:
        """Return whether each patch is occluded, given `compute_patch_features` of one or more complete faces."""
        is_occluded: Array = self._compute_margins(features).reshape(-1, GRID_SIZE * GRID_SIZE) > self._thresholds
        return is_occluded.ravel()

    def _build_kernel_inputs(self, features: Array) -> Array:
        """Return the square roots of `features`, followed by a one-hot encoding of each patch's position.

        Square roots give the Hellinger distance, which suits histograms. Position matters because a uniform patch is
        normal for a cheek but not for a mouth.
        """
        positions = np.tile(np.eye(GRID_SIZE * GRID_SIZE, dtype=np.float32), (len(features) // GRID_SIZE**2, 1))
        return np.hstack([np.sqrt(features), positions * (_POSITION_WEIGHT / self._gamma) ** 0.5])

    def _compute_margins(self, features: Array) -> Array:
        # Evaluating the kernel here is many times faster than in libsvm.
        kernel = rbf_kernel(self._build_kernel_inputs(features), self._support_vectors, self._gamma)
        margins: Array = kernel @ self._dual_coefficients
        return margins
