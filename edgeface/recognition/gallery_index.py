"""The gallery index, which ranks the enrolled people against a probe and gives each a false-alert rate (FPIR)."""

import pickle
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from edgeface.common.arrays import Array, normalize_vectors
from edgeface.recognition.calibration import (
    GOOD_TEMPLATE_QUALITY,
    Calibration,
    FusedEmbedding,
    apply_t_norm,
    compute_fusion_weights,
)
from edgeface.recognition.events import Candidate, GalleryState
from edgeface.recognition.string_table import StringTable
from edgeface.recognition.templates import TemplateSet, quantize_to_int8
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS, FaceRegion

MAX_RANK = 10  # Maximum number of results from one search.
# A short watchlist is not a random sample: the camera meets its people's look-alikes, relatives and neighbours.
# No gallery therefore gets a lower score threshold than a gallery of this size.
MIN_EFFECTIVE_GALLERY_SIZE = 1000
# A long watchlist is not a random sample either. If a fifth of it is of a stranger's demographic group, which is too
# little for T-norm to correct, the stranger has up to this many times more look-alikes than in the calibration's broad
# cohort (benchmarks/demographic_fpir.py).
LOOK_ALIKE_FACTOR = 2
_BLOCK_SIZE = 256  # Number of people processed together. It is small enough to fit in the CPU cache.
_version_counter = count()


class GalleryIndex:
    """A search index with one fused embedding for each person, so that more photos do not add false matches."""

    def __init__(self, templates: TemplateSet, calibration: Calibration) -> None:
        self.calibration, names = calibration, templates.person_names
        start_rows = [row for row, name in enumerate(names) if not row or name != names[row - 1]]
        self.version, self.person_names = next(_version_counter), StringTable([names[row] for row in start_rows])
        self._person_ids = StringTable(
            [templates.person_ids[row] if templates.person_ids else "" for row in start_rows]
        )
        self._cases = StringTable([templates.cases.get(names[row], "") for row in start_rows])
        self.state = GalleryState(len(self.person_names), templates.revision)
        self._effective_comparison_count = LOOK_ALIKE_FACTOR * max(len(self.person_names), MIN_EFFECTIVE_GALLERY_SIZE)
        if names:
            self._build_embeddings(templates, np.array([*start_rows, len(names)]))
            self._poor_template_fraction = float((self.qualities < GOOD_TEMPLATE_QUALITY).mean())

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the calibration separately, so that its arrays are copied and not views of shared memory.

        An open track holds the calibration, and would otherwise keep an outdated index mapped.
        """
        return {**vars(self), "calibration": pickle.dumps(self.calibration)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, calibration=pickle.loads(state["calibration"]))

    def search(self, probe: FusedEmbedding) -> list[Candidate]:
        """Return up to MAX_RANK people, best first and unthresholded, with the rates of an undivided FPIR budget."""
        if not self.person_names:
            return []
        statistics, vector = self.calibration.get_statistics(probe.occlusion), self.calibration.project_probe(probe)
        scores = self._compute_cosine_scores(vector, probe.occlusion)
        z_scores = apply_t_norm(statistics.standardize_scores(scores, probe.quality, self.qualities)) / self.inflations
        top_rows = np.flatnonzero(
            z_scores >= np.partition(z_scores, -min(MAX_RANK, len(z_scores)))[-min(MAX_RANK, len(z_scores))]
        )
        ranked_rows = top_rows[np.argsort(-z_scores[top_rows], kind="stable")[:MAX_RANK]]
        false_match_rates = statistics.compute_false_match_rate(
            z_scores[ranked_rows].astype(float) / statistics.compute_inflation(vector), self._poor_template_fraction
        )
        expected_false_matches = false_match_rates * self._effective_comparison_count
        return [
            # The expected number of false matches is an upper bound on the probability of at least one.
            Candidate(
                rank, self.person_names[row], round(float(scores[row]), 4), _to_fpir(rate), *self._get_id_and_case(row)
            )
            for rank, (row, rate) in enumerate(zip(ranked_rows.tolist(), expected_false_matches, strict=True), 1)
        ]

    def get_measured_fpir(self, occlusion: FaceRegion | None = None) -> float:
        """Return the lowest FPIR that the calibration has measured, for `occlusion` and this gallery size."""
        return _to_fpir(
            self.calibration.get_statistics(occlusion).min_measured_false_match_rate * self._effective_comparison_count
        )

    def get_extrapolation_warning(self, fpir: float) -> str | None:
        """Return a warning for the user if `fpir` is below the lowest measured rate, and otherwise None."""
        if fpir >= 0.999 * (measured_fpir := self.get_measured_fpir()):
            return None
        return (
            f"With {len(self.person_names):,} people enrolled, the calibration has measured false-alert rates down to "
            f"{measured_fpir:.2g}; the threshold for {fpir:g} is extrapolated."
        )

    def get_fused_embeddings(self, occlusion: FaceRegion | None = None) -> Array:
        """Return the unit vectors (people x dimensions) with which a probe that has `occlusion` is compared."""
        return (
            normalize_vectors(self._occluded_embeddings[occlusion][0].astype(np.float32))
            if occlusion in self._occluded_embeddings
            else self._unoccluded_embeddings
        )

    def _get_id_and_case(self, row: int) -> tuple[str | None, str | None]:
        return self._person_ids[row] or None, self._cases[row] or None

    def _compute_cosine_scores(self, vector: Array, occlusion: FaceRegion | None) -> Array:
        """Return each person's cosine to `vector`, row by row, since a matrix product's sums vary with its threads."""
        if occlusion not in self._occluded_embeddings:
            return np.asarray(np.vecdot(self._unoccluded_embeddings, vector))
        rows, norms = self._occluded_embeddings[occlusion]
        blocks = (rows[offset : offset + _BLOCK_SIZE].astype(np.float32) for offset in range(0, len(rows), _BLOCK_SIZE))
        return np.asarray(np.concatenate([np.vecdot(block, vector) for block in blocks]) / norms)

    def _build_embeddings(self, templates: TemplateSet, row_bounds: Array) -> None:
        """Fuse each person's templates. Person i has the rows from `row_bounds[i]` up to `row_bounds[i + 1]`."""
        shape = (len(self.person_names), templates.embeddings.shape[1])
        weights = compute_fusion_weights(templates.qualities)
        weighted_quality_sums = np.add.reduceat(weights * templates.qualities, row_bounds[:-1])
        self.qualities = (weighted_quality_sums / np.add.reduceat(weights, row_bounds[:-1])).astype(np.float32)
        self._unoccluded_embeddings, self.inflations = np.empty(shape, np.float32), np.empty(shape[0], np.float32)
        # Occluded embeddings are stored as int8 with their norms, so that they add 50% to the memory and not 200%.
        self._occluded_embeddings: dict[FaceRegion | None, tuple[Array, Array]] = {
            occlusion: (np.empty(shape, np.int8), np.empty(shape[0], np.float32))
            for occlusion in (() if templates.occluded_embeddings is None else self.calibration.occlusions)
        }
        for offset in range(0, shape[0], _BLOCK_SIZE):
            person_slice = slice(offset, offset + _BLOCK_SIZE)
            block_bounds = row_bounds[offset : offset + _BLOCK_SIZE + 1]
            row_slice = slice(block_bounds[0], block_bounds[-1])
            needs_fusion = block_bounds[-1] - block_bounds[0] >= len(block_bounds)
            unoccluded_block = self.calibration.center_embeddings(
                templates.embeddings[row_slice], templates.qualities[row_slice]
            )
            self._unoccluded_embeddings[person_slice] = (
                _fuse_by_person(unoccluded_block, weights[row_slice], block_bounds)
                if needs_fusion
                else unoccluded_block
            )
            self.inflations[person_slice] = self.calibration.compute_inflation(
                self._unoccluded_embeddings[person_slice]
            )
            for occlusion, (vectors, norms) in self._occluded_embeddings.items():
                assert templates.occluded_embeddings is not None
                # Occluded templates need no centring, because their common direction is projected out of the probe.
                occluded_block = templates.occluded_embeddings[row_slice, MAJOR_OCCLUSIONS.index(occlusion)]
                is_missing = ~occluded_block.any(axis=1, keepdims=True)
                if needs_fusion or is_missing.any():
                    occluded_block = np.where(
                        is_missing, unoccluded_block, normalize_vectors(occluded_block.astype(np.float32))
                    )
                    occluded_block = quantize_to_int8(_fuse_by_person(occluded_block, weights[row_slice], block_bounds))
                vectors[person_slice], occluded_block = occluded_block, occluded_block.astype(np.float32)
                norms[person_slice] = np.sqrt(np.vecdot(occluded_block, occluded_block))


def apply_fpir_budget(candidate: Candidate, fpir_budget: float) -> Candidate:
    """Return `candidate` with its `fpir` divided by `fpir_budget`, a fraction of the encounter's budget."""
    return replace(candidate, fpir=_to_fpir(candidate.fpir / fpir_budget))


def _to_fpir(expected_false_matches: float) -> float:
    """Cap `expected_false_matches` at 1, and round it to three significant figures."""
    return float(f"{min(expected_false_matches, 1):.3g}")


def _fuse_by_person(vectors: Array, weights: Array, row_bounds: Array) -> Array:
    """Return the normalised weighted sum of each person's rows. `vectors` starts at the row `row_bounds[0]`."""
    return normalize_vectors(
        np.add.reduceat(vectors * weights[:, None].astype(np.float32), row_bounds[:-1] - row_bounds[0])
    )
