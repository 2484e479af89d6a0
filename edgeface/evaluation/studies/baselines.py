"""The classical baseline methods that the papers compare against. They require the `lab` extra."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
import pywt
from scipy.spatial.distance import cdist
from skimage.feature import local_binary_pattern
from sklearn.decomposition import PCA, sparse_encode
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import LinearSVC

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.common.errors import InputError, UsageError
from edgeface.evaluation.scoring.score_statistics import NO_SCORE
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.options import BASELINES
from edgeface.evaluation.studies.patch_classifier import (
    GRID_SIZE,
    PatchClassifier,
    compute_patch_features,
    compute_patch_histograms,
)
from edgeface.evaluation.studies.scoring_methods import ScoreFunction, ScoringMethod, StudyGallery, stack_embeddings

# Both warnings are expected: many classes have one photo, and the lasso may drop one of two nearly identical photos.
warnings.filterwarnings("ignore", "The number of unique classes is greater")
warnings.filterwarnings("ignore", category=ConvergenceWarning, module=r"sklearn\.linear_model\._least_angle")

_MAX_PCA_COMPONENTS = 100
_DISTANCE_METRICS = {name: name for name in ("canberra", "euclidean", "sqeuclidean", "braycurtis")} | {
    "manhattan": "cityblock"
}
# These options may follow `wavelet:` in any order. The first value in each list is the default.
_WAVELET_CHOICES = (
    ["db4", *pywt.wavelist("db"), *pywt.wavelist("rbio")],
    ["std", "var"],
    [*_DISTANCE_METRICS],
    ["whole", "upper"],
)


def create_baseline(name: str, get_classifier: Callable[[], PatchClassifier]) -> ScoringMethod:
    """Return the method for `--baseline NAME`. Only `anavrta` calls `get_classifier`, when it enrols a gallery."""
    kind, *options = name.split(":")
    if kind == "wavelet":
        return ScoringMethod(name, partial(create_wavelet_scorer, *_parse_wavelet_options(name, options)))
    if name == "anavrta":
        return ScoringMethod(name, lambda gallery: create_anavrta_scorer(get_classifier(), gallery))
    if name not in BASELINES:
        raise UsageError(f"--baseline {name}: the baselines are {', '.join(BASELINES)}")
    scorer_factories = {
        "eigenfaces": create_eigenfaces_scorer,
        "fisherfaces": create_fisherfaces_scorer,
        "lbph": create_lbph_scorer,
        "src": create_src_scorer,
        "knn": create_knn_scorer,
        "svm": create_svm_scorer,
    }
    return ScoringMethod(name, scorer_factories[name], is_gallery_dependent=name != "lbph")


def create_eigenfaces_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a nearest-neighbour scorer on the principal components of the pixels."""
    pca = _fit_pca(gallery.training_faces, len(gallery.training_faces) - 1)
    return _create_distance_scorer(gallery, lambda faces: pca.transform(_flatten_pixels(faces)))


def create_fisherfaces_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a nearest-neighbour scorer on a linear discriminant analysis of the principal components."""
    people = [face.person for face in gallery.training_faces]
    if len(set(people)) < 2 or len(people) - len(set(people)) < 2:
        raise InputError("it must learn from several people, with more than one photo each")
    # With the maximum possible number of components, the within-class scatter matrix is nearly singular.
    pca = _fit_pca(gallery.training_faces, (len(people) - len(set(people))) // 2)
    lda = LinearDiscriminantAnalysis().fit(pca.transform(_flatten_pixels(gallery.training_faces)), people)
    return _create_distance_scorer(gallery, lambda faces: lda.transform(pca.transform(_flatten_pixels(faces))))


def create_lbph_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a scorer that compares uniform local binary pattern histograms on an 8 x 8 grid by chi-square distance."""

    def extract_features(faces: Sequence[EmbeddedFace]) -> Array:
        return np.array(
            [
                compute_patch_histograms(local_binary_pattern(face.gray_crop, 8, 2, "nri_uniform"), 59, 8).ravel()
                for face in faces
            ]
        )

    gallery_features = extract_features(gallery.faces)
    return lambda probes: gallery.pool_max(additive_chi2_kernel(extract_features(probes), gallery_features))


def create_src_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a sparse representation classifier (SRC).

    A probe is coded as an L1-sparse combination of the gallery. A person's score is the negative reconstruction error
    from that person's coefficients alone.
    """
    atoms = normalize_vectors(_flatten_pixels(gallery.faces, 12))
    gram = atoms @ atoms.T

    def score_probes(probes: Sequence[EmbeddedFace]) -> Array:
        targets, scores = normalize_vectors(_flatten_pixels(probes, 12)), np.empty((len(probes), len(gallery.people)))
        codes = sparse_encode(targets, atoms, gram=gram, alpha=0.001)
        for row, target, code in zip(scores, targets, codes, strict=True):
            reconstructions, active_atoms = np.zeros((len(row), len(target))), code.nonzero()[0]
            np.add.at(reconstructions, gallery.labels[active_atoms], code[active_atoms, None] * atoms[active_atoms])
            row[:] = -np.linalg.norm(target - reconstructions, axis=1)
        return scores

    return score_probes


def create_wavelet_scorer(
    wavelet: str, statistic: str, distance: str, face_region: str, gallery: StudyGallery
) -> ScoreFunction:
    """Return a nearest-neighbour scorer on one `statistic` of each sub-band of a four-level wavelet transform."""

    def extract_features(gray_crop: Array) -> list[float]:
        approximation, detail_bands = gray_crop[: len(gray_crop) // 2] if face_region == "upper" else gray_crop, []
        for _ in range(4):
            approximation, details = pywt.dwt2(approximation, wavelet, "periodization")
            detail_bands += details
        return [band.var() if statistic == "var" else band.std() for band in (approximation, *detail_bands)]

    return _create_distance_scorer(
        gallery,
        lambda faces: np.array([extract_features(face.gray_crop) for face in faces]),
        _DISTANCE_METRICS[distance],
    )


def create_knn_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a scorer that sums inverse-distance votes from the five nearest embeddings.

    The votes are not normalised, because a stranger could then also score 100%.
    """
    index = NearestNeighbors(n_neighbors=min(5, len(gallery.faces))).fit(stack_embeddings(gallery.faces))

    def score_probes(probes: Sequence[EmbeddedFace]) -> Array:
        (distances, neighbors) = index.kneighbors(stack_embeddings(probes))
        votes = np.zeros((len(probes), len(gallery.people)))
        np.add.at(votes, (np.arange(len(probes))[:, None], gallery.labels[neighbors]), 1 / distances.clip(0.01))
        return votes

    return score_probes


def create_svm_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a linear support vector machine on the pack's embeddings, with one class per person."""
    if len(gallery.people) < 2:
        raise InputError("it needs at least two people in the gallery")
    svm = LinearSVC(class_weight="balanced", random_state=0).fit(stack_embeddings(gallery.faces), gallery.labels)

    def score_probes(probes: Sequence[EmbeddedFace]) -> Array:
        margins: Array = svm.decision_function(stack_embeddings(probes))
        return margins if margins.ndim == 2 else np.column_stack([-margins, margins])

    return score_probes


def create_anavrta_scorer(classifier: PatchClassifier, gallery: StudyGallery) -> ScoreFunction:
    """Return a scorer by mean chi-square distance of local binary patterns, over patches unoccluded in both faces."""

    def extract_features(faces: Sequence[EmbeddedFace]) -> tuple[Array, Array]:
        features = np.array([compute_patch_features(face.gray_crop) for face in faces])
        return features[..., 256:].copy(), np.array(
            [~classifier.predict_occlusion(face_features) for face_features in features]
        )

    gallery_patterns, gallery_visibility = extract_features(gallery.faces)

    def score_probes(probes: Sequence[EmbeddedFace]) -> Array:
        (probe_patterns, probe_visibility) = extract_features(probes)
        score_sums = np.zeros((len(probes), len(gallery_patterns)))
        for patch_index in range(GRID_SIZE * GRID_SIZE):
            score_sums += additive_chi2_kernel(
                probe_patterns[:, patch_index], gallery_patterns[:, patch_index]
            ) * np.outer(probe_visibility[:, patch_index], gallery_visibility[:, patch_index])
        common_patch_counts = probe_visibility.astype(float) @ gallery_visibility.T
        return gallery.pool_max(np.where(common_patch_counts > 0, score_sums / common_patch_counts.clip(1), NO_SCORE))

    return score_probes


def _parse_wavelet_options(name: str, options: list[str]) -> tuple[str, str, str, str]:
    """Return the wavelet, statistic, distance and face region in `options`, with defaults for those omitted."""
    options_per_category = [[option for option in options if option in choices] for choices in _WAVELET_CHOICES]
    if sum(bool(category_options) for category_options in options_per_category) != len(options):
        raise UsageError(
            f"--baseline {name}: after `wavelet` come, each at most once and after a colon: a wavelet (db1 to db38, "
            f"rbio1.1 to rbio6.8); std or var; one of {', '.join(_DISTANCE_METRICS)}; whole or upper"
        )
    wavelet, statistic, distance, face_region = (
        (category_options or choices)[0]
        for category_options, choices in zip(options_per_category, _WAVELET_CHOICES, strict=True)
    )
    return wavelet, statistic, distance, face_region


def _flatten_pixels(faces: Sequence[EmbeddedFace], side: int = 40) -> Array:
    """Resize the greyscale crops of `faces` to `side` pixels square, and return them with shape (n, side * side)."""
    return np.array(
        [cv2.resize(face.gray_crop, (side, side), interpolation=cv2.INTER_AREA).ravel() for face in faces], float
    )


def _fit_pca(faces: Sequence[EmbeddedFace], max_components: int) -> PCA:
    if max_components < 1:
        raise InputError("it needs more photos to learn from")
    return PCA(min(max_components, _MAX_PCA_COMPONENTS), random_state=0).fit(_flatten_pixels(faces))


def _create_distance_scorer(
    gallery: StudyGallery, extract_features: Callable[[Sequence[EmbeddedFace]], Array], metric: str = "euclidean"
) -> ScoreFunction:
    """Return a scorer whose score is the negative distance, by `metric`, to each person's nearest gallery face."""
    gallery_features = extract_features(gallery.faces)
    # The Bray-Curtis distance between two blank faces is NaN.
    return lambda probes: gallery.pool_max(-np.nan_to_num(cdist(extract_features(probes), gallery_features, metric)))
