"""The scoring methods that every pack supports: cosine similarity, and edgeface's own search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import InputError
from edgeface.evaluation.fitting.decisions import rank_photo
from edgeface.evaluation.scoring.score_statistics import NO_SCORE
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.recognition.calibration import Calibration
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.templates import TemplateSet

COSINE_METHOD, SEARCH_METHOD = "cosine", "search"
ScoreFunction: TypeAlias = Callable[[Sequence[EmbeddedFace]], Array]  # The result has shape (probes, people).


class StudyGallery:
    """The faces that a study enrols, grouped by person."""

    def __init__(
        self,
        faces: Sequence[EmbeddedFace],
        use_mean_pooling: bool = False,
        training_faces: Sequence[EmbeddedFace] | None = None,
    ) -> None:
        """Sort `faces` by person.

        A person's cosine score is the mean over their faces if `use_mean_pooling`, and otherwise the maximum.
        Baselines fit their projections to `training_faces`, which defaults to `faces`.
        """
        if not faces:
            raise InputError("no face is enrolled")
        self.faces, self.use_mean_pooling = sorted(faces, key=lambda face: face.person), use_mean_pooling
        self.training_faces = self.faces if training_faces is None else training_faces
        self.people = sorted({face.person for face in faces})
        self.column_by_person = {person: column for column, person in enumerate(self.people)}
        self.labels = np.array([self.column_by_person[face.person] for face in self.faces])
        self._person_offsets = np.searchsorted(self.labels, range(len(self.people)))

    def pool_max(self, scores: Array) -> Array:
        """Reduce `scores` from shape (probes, faces) to (probes, people), by each person's maximum."""
        return np.maximum.reduceat(scores, self._person_offsets, axis=1)

    def pool_mean(self, scores: Array) -> Array:
        """Reduce `scores` from shape (probes, faces) to (probes, people), by each person's mean."""
        means: Array = np.add.reduceat(scores, self._person_offsets, axis=1) / np.bincount(self.labels)
        return means


@dataclass(frozen=True)
class ScoringMethod:
    """A named algorithm that scores probes against a gallery."""

    name: str
    enroll_gallery: Callable[[StudyGallery], ScoreFunction]  # This raises InputError if the gallery is unsuitable.
    is_gallery_dependent: bool = False  # This is true if a person's score depends on who else is enrolled.


def stack_embeddings(faces: Sequence[EmbeddedFace]) -> Array:
    """Return the embeddings of `faces`, with shape (n, dimensions)."""
    return np.array([face.embedding for face in faces])


def create_cosine_scorer(gallery: StudyGallery) -> ScoreFunction:
    """Return a scorer that uses the raw cosine similarity of the pack's embeddings."""
    templates = stack_embeddings(gallery.faces)
    pool_scores = gallery.pool_mean if gallery.use_mean_pooling else gallery.pool_max
    return lambda probes: pool_scores(stack_embeddings(probes) @ templates.T)


def create_search_method(calibration: Calibration) -> ScoringMethod:
    """Return edgeface's own search as a scoring method."""
    return ScoringMethod(SEARCH_METHOD, partial(_create_search_scorer, calibration), is_gallery_dependent=True)


def _create_search_scorer(calibration: Calibration, gallery: StudyGallery) -> ScoreFunction:
    """Return a scorer whose score is -log10 of the lowest `--fpir` at which the person would be named."""
    if not (usable_faces := [face for face in gallery.faces if face.quality.is_usable]):
        raise InputError("every gallery face is too poor to enrol")
    qualities = np.array([face.quality.score for face in usable_faces])
    people = [face.person for face in usable_faces]
    occluded_templates = [face.occluded_templates for face in usable_faces]
    index = GalleryIndex(
        TemplateSet.from_embeddings(people, qualities, stack_embeddings(usable_faces), occluded_templates), calibration
    )

    def score_probes(probes: Sequence[EmbeddedFace]) -> Array:
        scores = np.full((len(probes), len(gallery.people)), NO_SCORE)
        for row, probe in zip(scores, probes, strict=True):
            for candidate in rank_photo(probe.embedding_norm * probe.embedding, probe.quality, index):
                # An unusable face is ranked but never named. The rank breaks ties between equal FPIRs.
                row[gallery.column_by_person[candidate.person]] = convert_fpir_to_score(
                    candidate.fpir if probe.quality.is_usable else 1, candidate.rank
                )
        return scores

    return score_probes


def convert_fpir_to_score(fpir: float, rank: int) -> float:
    """Convert `fpir` to a score in which higher is more similar. `rank` breaks ties."""
    return float(-np.log10(max(fpir, 1e-300)) - 1e-9 * rank)
