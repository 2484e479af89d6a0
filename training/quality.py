"""Fit the pose and exposure curves of edgeface/vision/quality.py, and print them.

    uv run training/quality.py LFW [--pack P]

LFW has a directory for each person. Each photo, unchanged and degraded, is scored against the person's other frontal
photos. The curves are chosen so that one increasing function of quality best predicts that mated score.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from augmentation import generate_training_images
from scipy.optimize import least_squares

from edgeface.common.arrays import normalize_vectors
from edgeface.common.parallel import map_inputs
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.photo_subject import load_subject
from edgeface.vision.quality import QUALITY_CURVES, QualityMeasures, measure_face

FITTED_CURVES = ("pose", "contrast")  # Only the midpoints of these curves are fitted.
MAX_FRONTAL_POSE, MIN_YAWED_POSE = 4.4, 5.7  # These are values of the `pose` measure.
MAX_PHOTOS_PER_PERSON, IMAGES_PER_PHOTO = 4, 2  # Non-frontal photos are used even beyond the maximum.


def collect_observations(directory, cropper, embedder):
    """Return each observation's quality measures, and its mean cosine with the person's other frontal photos."""
    identity_images, layout = defaultdict(list), cropper.finder.detector.layout
    for person, path in list_labeled_files(directory)[0]:
        identity_images[person].append(path)

    def measure_photo(indexed_file):
        photo_index, (person, path) = indexed_file
        subject = load_subject(path, cropper.finder)
        observations = [(subject.image, subject.face)]
        if (
            identity_images[person].index(path) >= MAX_PHOTOS_PER_PERSON
            and measure_face(*observations[0], layout)[0].pose < MAX_FRONTAL_POSE
        ):
            return []
        for training_image in generate_training_images(10**6 + photo_index, path, subject.face, IMAGES_PER_PHOTO):
            if training_image.augmentation in ("filmed", "dark", "shadow"):
                observations += [
                    (training_image.image, face)
                    for face in cropper.finder.detect_in_box(training_image.image, training_image.face.box)[:1]
                ]
        embeddings = embedder.embed([cropper.crop_face(*observation) for observation in observations])
        return [
            (person, photo_index, index == 0, measure_face(*observation, layout)[0], embeddings[index])
            for index, observation in enumerate(observations)
        ]

    files = [(person, path) for person, paths in identity_images.items() if len(paths) > 1 for path in paths]
    rows = [row for photo_rows in map_inputs(measure_photo, list(enumerate(files)), [], None) for row in photo_rows]
    people, photo_indices, is_original, measures, embeddings = map(np.array, zip(*rows, strict=True))
    embeddings = normalize_vectors(embeddings - embeddings.mean(axis=0))
    is_reference = is_original & (QualityMeasures(*measures.T).pose < MAX_FRONTAL_POSE)
    is_mate = (people[:, None] == people[is_reference]) & (photo_indices[:, None] != photo_indices[is_reference])
    has_mate = is_mate.any(axis=1)
    return measures[has_mate], (is_mate * (embeddings @ embeddings[is_reference].T)).sum(axis=1)[
        has_mate
    ] / is_mate.sum(axis=1)[has_mate]


def fit_curves(measures, scores):
    """Return the fitted curves, and a function that predicts the mated score from a quality.

    The first three parameters define that function, a Hill curve. The rest are the log midpoints of FITTED_CURVES.
    """

    def build_curves(parameters):
        return QUALITY_CURVES | {
            name: QUALITY_CURVES[name]._replace(midpoint=np.exp(log_midpoint))
            for name, log_midpoint in zip(FITTED_CURVES, parameters[3:], strict=True)
        }

    def predict_scores(parameters, qualities):
        return (
            parameters[0] * qualities ** parameters[2] / (qualities ** parameters[2] + parameters[1] ** parameters[2])
        )

    def compute_residuals(parameters):
        midpoints, steepness = np.transpose([build_curves(parameters)[name] for name in QualityMeasures._fields])
        return (
            predict_scores(parameters, (1 / (1 + (midpoints / np.maximum(measures, 1e-6)) ** steepness)).prod(axis=1))
            - scores
        )

    initial_parameters = [0.8, 0.25, 1.5, *(np.log(QUALITY_CURVES[name].midpoint) for name in FITTED_CURVES)]
    solution = least_squares(compute_residuals, initial_parameters, loss="soft_l1", f_scale=0.1).x
    return build_curves(solution), lambda quality: predict_scores(solution, quality)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faces", type=Path)
    parser.add_argument("--pack", default="sface")
    args = parser.parse_args()

    pack = load_pack(args.pack)
    measures, scores = collect_observations(args.faces, FaceCropper(pack), Embedder(pack))
    curves, predict_score = fit_curves(measures, scores)
    print(
        f"{len(scores):,} observations, {(QualityMeasures(*measures.T).pose > MIN_YAWED_POSE).sum()} with a large yaw"
    )
    print(
        *(f"{name}: Curve({curves[name].midpoint:.3g}, {curves[name].steepness})" for name in FITTED_CURVES), sep="\n"
    )
    print(
        "same-person cosine by quality:",
        {quality: round(float(predict_score(quality)), 2) for quality in (0.15, 0.3, 0.6, 0.9)},
    )


if __name__ == "__main__":
    main()
