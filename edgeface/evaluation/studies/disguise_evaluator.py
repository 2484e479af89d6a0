"""Training and evaluation of the Anavrta patch classifier within a study. It requires the `lab` extra."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.scoring.confidence_intervals import estimate_clustered_proportion
from edgeface.evaluation.scoring.plots import plot_heatmaps
from edgeface.evaluation.scoring.report_page import ReportSection
from edgeface.evaluation.scoring.table import Table, format_proportion_cell
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.patch_classifier import (
    GRID_SIZE,
    MIN_FACES,
    PatchClassifier,
    compute_patch_features,
    synthesize_examples,
)

MAX_CLASSIFIER_FACES = 200  # This counts training and test faces. The SVM's cost is quadratic in their number.
_MOUTH_PATCH_INDICES = [16, 17, 18]  # A mask of any shape covers these patches.


class DisguiseEvaluator:
    """Trains a patch classifier on four fifths of the (greyscale crop, landmarks) `faces`, and tests it on the rest."""

    def __init__(self, faces: Sequence[tuple[Array, Array]], layout: Array, seed: int) -> None:
        rng, test_count = np.random.default_rng(seed), max(len(faces) // 5, 1)
        if len(faces) - test_count < MIN_FACES:
            raise EdgefaceError(f"--bare: faces of {MIN_FACES + 2} people are needed, and there are {len(faces)}")
        self.classifier = PatchClassifier(faces[test_count:], layout, rng)
        features, labels = synthesize_examples(faces[:test_count], layout, "testing", rng)
        is_correct = self.classifier.predict_occlusion(features) == labels
        face_indices = np.arange(test_count).repeat(len(labels) // test_count)
        self.metrics: dict[str, Any] = {
            "face_patches_kept": estimate_clustered_proportion(is_correct[~labels], face_indices[~labels]),
            "drawn_disguise_found": estimate_clustered_proportion(is_correct[labels], face_indices[labels]),
            "conditions": {},
        }

    def measure_condition(self, condition: str, faces: Iterable[EmbeddedFace | None]) -> None:
        """Record in `metrics` how often each patch of `faces` is classified as occluded. Their masks may be real."""
        if detected_faces := [face for face in faces if face]:
            is_occluded = np.array(
                [self.classifier.predict_occlusion(compute_patch_features(face.gray_crop)) for face in detected_faces]
            )
            people = np.repeat([face.person for face in detected_faces], len(_MOUTH_PATCH_INDICES))
            self.metrics["conditions"][condition] = {
                "mouth_patches_flagged": estimate_clustered_proportion(
                    is_occluded[:, _MOUTH_PATCH_INDICES].ravel(), people
                ),
                "flagged": is_occluded.mean(axis=0).reshape(GRID_SIZE, GRID_SIZE).round(4).tolist(),
            }

    def build_section(self) -> ReportSection:
        """Return the report section on the classifier's accuracy."""
        conditions = self.metrics["conditions"]
        rows = [
            ("Face patches kept", [format_proportion_cell(self.metrics["face_patches_kept"])]),
            ("Drawn disguise found", [format_proportion_cell(self.metrics["drawn_disguise_found"])]),
            *(
                (
                    f"Mouth taken for disguise: {name}",
                    [format_proportion_cell(condition_metrics["mouth_patches_flagged"])],
                )
                for name, condition_metrics in conditions.items()
            ),
        ]
        heatmaps = {name: np.array(condition_metrics["flagged"]) for name, condition_metrics in conditions.items()}
        return ReportSection(
            "Anavrta's patch classifier",
            "The first two rows are on people and drawn styles that it did not learn from.",
            [Table("", ["Share of patches"], rows)],
            {"Patches taken for disguise, forehead to chin": plot_heatmaps(heatmaps, (0, 1), "Share of faces")}
            if heatmaps
            else {},
        )
