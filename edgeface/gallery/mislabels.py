"""Detection of photos that may be labelled with the wrong name. docs/gallery.md gives the rules and their accuracy."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgeface.common.arrays import Array
from edgeface.recognition.calibration import Calibration, fuse_embeddings

_SAME_PERSON_FALSE_MATCH_RATE = 0.01  # Probability that a stranger's photo passes as one of a person's own.
# This is the probability that a correctly labelled photo matches any other person's photo in the whole gallery.
_OTHER_PERSON_FALSE_MATCH_RATE = 3e-5
# A smaller gallery counts as this many photos, which keeps the threshold close to that of a match in `identify`.
_MIN_GALLERY_SIZE = 30
_MAX_SCORES_PER_BATCH = 2**23


@dataclass(frozen=True)
class SuspectedMislabel:
    """The reason to hold a photo: it resembles `similar_person`, or differs from its own person's other photos."""

    cause: Literal["resembles", "differs"]
    similar_person: str | None = None


class MislabelDetector:
    """Compares photos, one per row, with each other. `trusted_mask` marks the rows whose labels are assumed correct."""

    def __init__(
        self, people: Sequence[str], qualities: Array, embeddings: Array, trusted_mask: Array, calibration: Calibration
    ) -> None:
        self._people = people
        self._qualities = qualities
        self._trusted_mask = trusted_mask
        self._calibration = calibration
        self._person_indices = np.unique(people, return_inverse=True)[1]
        self._vectors, self._inflations = np.empty(embeddings.shape, np.float32), np.empty(len(people), np.float32)
        # Rows are centred in batches, because centring needs several times the memory of its input.
        for offset in range(0, len(people), 4096):
            rows = slice(offset, offset + 4096)
            self._vectors[rows] = calibration.center_embeddings(embeddings[rows], qualities[rows])
            self._inflations[rows] = calibration.compute_inflation(self._vectors[rows])

    def find_mislabels(self, prescreened: bool = False) -> dict[int, SuspectedMislabel]:
        """Return the untrusted rows to hold. If `prescreened`, they have already been compared with each other."""
        untrusted_rows = np.flatnonzero(~self._trusted_mask)
        outlier_mask = self._find_outliers(np.ones(len(self._people), bool), prescreened)
        # Two photos of one person that do not match are both suspect, unless one of them matches another person.
        mislabels = self._find_cross_person_matches(np.flatnonzero(outlier_mask), ~outlier_mask)
        remaining_mask = np.ones(len(self._people), bool)
        remaining_mask[list(mislabels)] = False
        outlier_mask = self._find_outliers(remaining_mask, prescreened)
        mislabels |= dict.fromkeys(np.flatnonzero(outlier_mask).tolist(), SuspectedMislabel("differs"))
        remaining_mask &= ~outlier_mask

        # When one face has two labels, both are suspect, unless only one is corroborated by other photos.
        corroborated_mask = remaining_mask & (
            self._trusted_mask | (np.bincount(self._person_indices, remaining_mask)[self._person_indices] > 1)
        )
        rows = untrusted_rows[remaining_mask[untrusted_rows]]
        mislabels |= self._find_cross_person_matches(
            rows[corroborated_mask[rows]], self._trusted_mask if prescreened else corroborated_mask
        )
        return mislabels | self._find_cross_person_matches(
            rows[~corroborated_mask[rows]], self._trusted_mask if prescreened else remaining_mask
        )

    def _find_outliers(self, row_mask: Array, prescreened: bool) -> Array:
        """Return a mask of the untrusted rows in `row_mask` that do not match their person's other photos."""
        rows_by_person = defaultdict(list)
        for row in np.flatnonzero(row_mask):
            rows_by_person[self._person_indices[row]].append(row)
        outlier_mask = np.zeros(len(row_mask), bool)
        for rows in (np.array(person_rows) for person_rows in rows_by_person.values() if len(person_rows) > 1):
            trusted_rows, new_rows = rows[self._trusted_mask[rows]], rows[~self._trusted_mask[rows]]
            if len(new_rows) and (len(trusted_rows) or not prescreened):
                outlier_mask[
                    np.setdiff1d(
                        new_rows,
                        self._expand_cluster(trusted_rows, new_rows)
                        if len(trusted_rows)
                        else self._find_majority_cluster(new_rows),
                    )
                ] = True
        return outlier_mask

    def _find_majority_cluster(self, rows: Array) -> Array:
        """Return the cluster that has at least half of `rows` and is larger than the runner-up, or an empty array."""
        first_cluster = self._find_central_cluster(rows)
        remaining_rows = np.setdiff1d(rows, first_cluster)
        second_cluster = self._find_central_cluster(remaining_rows) if len(remaining_rows) else remaining_rows
        if len(second_cluster) > len(first_cluster):
            first_cluster, second_cluster = second_cluster, first_cluster
        return (
            first_cluster
            if len(first_cluster) > len(second_cluster) and 2 * len(first_cluster) >= len(rows)
            else rows[:0]
        )

    def _find_central_cluster(self, rows: Array) -> Array:
        """Return the cluster around the medoid of `rows`."""
        vectors = self._vectors[rows]
        medoid_index = (vectors @ vectors.sum(axis=0)).argmax()
        return self._expand_cluster(rows[medoid_index : medoid_index + 1], np.delete(rows, medoid_index))

    def _expand_cluster(self, cluster_rows: Array, other_rows: Array) -> Array:
        """Return `cluster_rows` plus the `other_rows` that match their fused embedding.

        There are two passes, because a larger cluster gives a more accurate fused embedding.
        """
        for _ in range(2):
            fused_embedding = fuse_embeddings(self._vectors[cluster_rows], self._qualities[cluster_rows])
            scores = self._vectors[other_rows] @ fused_embedding.vector
            inflation = self._calibration.compute_inflation(fused_embedding.vector)
            match_mask = (
                self._compute_false_match_rates(scores, other_rows, fused_embedding.quality, inflation)
                < _SAME_PERSON_FALSE_MATCH_RATE
            )
            cluster_rows, other_rows = np.concatenate([cluster_rows, other_rows[match_mask]]), other_rows[~match_mask]
        return cluster_rows

    def _find_cross_person_matches(self, rows: Array, reference_mask: Array) -> dict[int, SuspectedMislabel]:
        """Return those of `rows` that match another person's photo in `reference_mask`."""
        reference_rows, mislabels = np.flatnonzero(reference_mask), {}
        if not len(rows) or not len(reference_rows):
            return {}
        reference_vectors, reference_people = self._vectors[reference_rows].T, self._person_indices[reference_rows]
        threshold = _OTHER_PERSON_FALSE_MATCH_RATE / max(len(reference_mask), _MIN_GALLERY_SIZE)
        batch_size = max(_MAX_SCORES_PER_BATCH // len(reference_rows), 1)
        for batch in (rows[offset : offset + batch_size] for offset in range(0, len(rows), batch_size)):
            scores = self._vectors[batch] @ reference_vectors
            scores[self._person_indices[batch, None] == reference_people] = -1
            nearest_rows = reference_rows[scores.argmax(axis=1)]
            match_mask = (
                self._compute_false_match_rates(
                    scores.max(axis=1), batch, self._qualities[nearest_rows], self._inflations[nearest_rows]
                )
                < threshold
            )
            for row, similar_row in zip(batch[match_mask], nearest_rows[match_mask], strict=True):
                mislabels[int(row)] = SuspectedMislabel("resembles", self._people[similar_row])
        return mislabels

    def _compute_false_match_rates(
        self, scores: Array, rows: Array, qualities: Array | float, inflations: Array
    ) -> Array:
        """Return the probability that `rows` reach `scores` against strangers of these `qualities` and `inflations`."""
        z_scores = self._calibration.standardize_scores(scores, self._qualities[rows], qualities)
        return self._calibration.compute_false_match_rate(
            z_scores / (self._inflations[rows] * inflations), poor_template_fraction=0
        )
