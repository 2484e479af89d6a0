"""One-to-many search with any method. Each probe is searched with its person enrolled, and again as a stranger."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.options import DEFAULT_FPIR
from edgeface.evaluation.scoring.confidence_intervals import compute_required_trials
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups, GroupedRates
from edgeface.evaluation.scoring.score_statistics import NO_SCORE, compute_threshold, rank_mates
from edgeface.evaluation.scoring.table import FNIR_KEY, FPIR_KEY, REQUESTED_FNIR_KEY, REQUESTED_FPIR_KEY
from edgeface.evaluation.studies.face_extractor import EmbeddedFace
from edgeface.evaluation.studies.scoring_methods import (
    SEARCH_METHOD,
    ScoreFunction,
    ScoringMethod,
    StudyGallery,
    convert_fpir_to_score,
)
from edgeface.recognition.gallery_index import MAX_RANK

EMPIRICAL_FPIR = 0.01
_STRANGER_FOLD_COUNT = 5  # The probes' people are split into this many folds, and each fold is unenrolled in turn.
_PROBE_BATCH_SIZE = 256  # This bounds memory use.

IDENTIFICATION_COLUMNS = {
    "rank_1": "Rank 1",
    "rank_5": "Rank 5",
    "rank_10": "Rank 10",
    "false_identifications": "Someone else first",
    "missed_at_1%_fpir": "Missed at 1% FPIR",
}
METHODS_TEXT = (
    "These compare methods, and are not what edgeface does at its threshold. “cosine” is the pack's plain score. "
    "“search” is edgeface's own: fused, centred and calibrated, with its quality gate. A probe with no face found is a "
    "miss. “Missed at 1% FPIR” is at the threshold that 1% of these very strangers pass, chosen afterwards; it is "
    f"left out where there are fewer than {compute_required_trials(EMPIRICAL_FPIR)} of them."
)


@dataclass(frozen=True)
class SearchOutcomes:
    """The ranks and scores of a set of searches. Each field has one element per probe."""

    people: list[str]
    ranks: Array
    mated_scores: Array  # Each is the score against the probe's own person.
    non_mated_scores: Array  # Each is the top score against anyone else.
    stranger_scores: Array  # Each is the top score when the probe's person is not enrolled.

    @classmethod
    def concatenate(cls, batches: Sequence["SearchOutcomes"]) -> "SearchOutcomes":
        """Return the outcomes of all `batches` as one set."""
        arrays = zip(
            *((batch.ranks, batch.mated_scores, batch.non_mated_scores, batch.stranger_scores) for batch in batches),
            strict=True,
        )
        return cls([person for batch in batches for person in batch.people], *map(np.concatenate, arrays))


class GallerySearcher:
    """A scoring method with an enrolled gallery."""

    def __init__(self, method: ScoringMethod, gallery: StudyGallery, stranger_people: Iterable[str] = ()) -> None:
        """Enrol `gallery`. The probes of `stranger_people` will also be searched with their person unenrolled."""
        self.name, self._gallery, self._score_probes = method.name, gallery, method.enroll_gallery(gallery)
        self._stranger_folds: list[tuple[set[str], ScoreFunction]] = []
        stranger_people = sorted(set(stranger_people)) if method.is_gallery_dependent else []
        for fold_index in range(min(_STRANGER_FOLD_COUNT, len(stranger_people))):
            excluded_people = set(stranger_people[fold_index::_STRANGER_FOLD_COUNT])
            fold_gallery = StudyGallery(
                [face for face in gallery.faces if face.person not in excluded_people], gallery.use_mean_pooling
            )
            self._stranger_folds.append((excluded_people, method.enroll_gallery(fold_gallery)))

    def search_probes(self, people: Sequence[str], probes: Sequence[EmbeddedFace | None]) -> SearchOutcomes:
        """Search for each of `probes`, whose true identities are `people`. A probe is None if no face was detected."""
        ranks, (mated_scores, non_mated_scores) = np.full(len(probes), np.inf), np.full((2, len(probes)), NO_SCORE)
        probes_by_index = {index: probe for index, probe in enumerate(probes) if probe}
        for indices in _split_into_batches(list(probes_by_index)):
            mate_columns = np.array([self._gallery.column_by_person.get(people[index], -1) for index in indices])
            ranks[indices], mated_scores[indices], non_mated_scores[indices] = rank_mates(
                self._score_probes([probes_by_index[index] for index in indices]), mate_columns
            )
        stranger_scores = non_mated_scores.copy()
        for excluded_people, score_probes in self._stranger_folds:
            for indices in _split_into_batches(
                [index for index in probes_by_index if people[index] in excluded_people]
            ):
                stranger_scores[indices] = score_probes([probes_by_index[index] for index in indices]).max(axis=1)
        return SearchOutcomes(list(people), ranks, mated_scores, non_mated_scores, stranger_scores)

    def compute_rates(
        self, outcomes: SearchOutcomes, demographic_groups: DemographicGroups, fpir: float
    ) -> GroupedRates:
        """Return the rates of `outcomes`. The threshold `fpir` applies only if the method is edgeface's own search."""
        return compute_identification_rates(outcomes, demographic_groups, fpir if self.name == SEARCH_METHOD else None)


def compute_identification_rates(
    outcomes: SearchOutcomes, demographic_groups: DemographicGroups, fpir: float | None
) -> GroupedRates:
    """Return the rank and error rates of `outcomes`.

    Pass `fpir` only for edgeface's own search. It adds FNIR and FPIR at that threshold and at the default one.
    """
    is_rank_1, threshold = outcomes.ranks == 1, compute_threshold(outcomes.stranger_scores, EMPIRICAL_FPIR)
    trials = {f"rank_{rank}": outcomes.ranks <= rank for rank in (1, 5, 10)}
    trials["false_identifications"] = ~is_rank_1 & (outcomes.non_mated_scores > NO_SCORE)
    empirical_trials = {
        "missed_at_1%_fpir": ~(is_rank_1 & (outcomes.mated_scores > threshold)),
        "strangers_named_at_1%_fpir": outcomes.stranger_scores > threshold,
    }
    if fpir:
        trials[FNIR_KEY], trials[FPIR_KEY] = compute_error_masks(outcomes, DEFAULT_FPIR)
        trials[REQUESTED_FNIR_KEY], trials[REQUESTED_FPIR_KEY] = compute_error_masks(outcomes, fpir)
    rates = demographic_groups.compute_rates(trials | empirical_trials, outcomes.people)
    has_enough_strangers = (outcomes.stranger_scores > NO_SCORE).sum() >= compute_required_trials(EMPIRICAL_FPIR)
    return rates if has_enough_strangers else rates.withhold_rates(empirical_trials)


def compute_error_masks(outcomes: SearchOutcomes, fpir: float) -> tuple[Array, Array]:
    """Return masks of the misses and the false alerts at `fpir`, for `outcomes` of edgeface's own search."""
    min_score = convert_fpir_to_score(fpir, MAX_RANK)
    return ~((outcomes.ranks == 1) & (outcomes.mated_scores >= min_score)), outcomes.stranger_scores >= min_score


def _split_into_batches(indices: list[int]) -> list[list[int]]:
    return [indices[offset : offset + _PROBE_BATCH_SIZE] for offset in range(0, len(indices), _PROBE_BATCH_SIZE)]
