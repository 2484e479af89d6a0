"""The recognizer's decisions, and the criteria by which a search result becomes a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgeface.common.arrays import Image
from edgeface.common.options import MEASUREMENT_FPIR
from edgeface.recognition.calibration import FusedEmbedding
from edgeface.recognition.encounters import ObservedWindow
from edgeface.recognition.events import Candidate, Decision, GalleryState
from edgeface.recognition.gallery_index import apply_fpir_budget
from edgeface.recognition.protocols import SearchIndex
from edgeface.tracking.samples import FaceSample

MAX_CANDIDATES = 5  # Maximum number of candidates in one decision.


@dataclass(frozen=True)
class MatchCriteria:
    """Which search results are offered as candidates, and which results may leave a pipeline."""

    fpir: float  # Maximum false-alert rate of a candidate.
    person_ids: frozenset[str] | None = None  # If set, only these people are offered. Everyone is still scored.
    keep_rankings: bool = False  # Whether recognitions keep the names and scores that did not pass, for measuring.

    def select_candidates(
        self, search_results: Sequence[Candidate], fpir_budget: float
    ) -> tuple[tuple[Candidate, ...], tuple[Candidate, ...]]:
        """Return `search_results` with their rates scaled for `fpir_budget`, and those that are candidates.

        A face whose best match is not in `person_ids` has no candidates.
        """
        ranking = tuple(apply_fpir_budget(candidate, fpir_budget) for candidate in search_results)
        candidates = tuple(candidate for candidate in ranking[:MAX_CANDIDATES] if candidate.fpir <= self.fpir)
        if (allowed_ids := self.person_ids) is not None:
            candidates = tuple(
                candidate for candidate in candidates if {candidate.person_id, candidates[0].person_id} <= allowed_ids
            )
        return ranking, candidates


@dataclass(frozen=True)
class Recognition:
    """A decision on one encounter, with the unthresholded scores that only a measuring run may read."""

    encounter_id: str  # This is unique within the source.
    start: float  # If the encounter ever had a candidate, `start` and `end` span only the verified samples.
    end: float
    best_sample: FaceSample
    fused_sample_count: int  # This is published as the event field `looks`.
    crops: tuple[Image, ...]  # Crops of the best fused samples, best first.
    final: bool
    decision: Decision
    candidates: tuple[Candidate, ...]  # The people who passed the threshold.
    ranking: tuple[Candidate, ...]  # The closest people, whether or not they passed.
    fused_embedding: FusedEmbedding | None  # Set only if there are candidates.
    fpir_budget: float  # This decision's fraction of the encounter's false-alert budget.
    gallery: GalleryState  # State of the index that was searched.
    index_version: int
    history: tuple[tuple[float, Candidate], ...] = ()  # Final decisions only: each decision's time and top match.
    windows: tuple[ObservedWindow, ...] = ()  # Final decisions only: where and when the face was seen.

    def redact(self, criteria: MatchCriteria) -> "Recognition":
        """Return this decision without a non-candidate's crops, embedding or (unless `keep_rankings`) nearest names."""
        is_candidate = bool(self.candidates) and criteria.fpir != MEASUREMENT_FPIR  # At that rate strangers pass too.
        return replace(
            self,
            best_sample=replace(self.best_sample, crop=None, stacked_crop=None, features=None),
            crops=self.crops if is_candidate else (),
            fused_embedding=self.fused_embedding if is_candidate else None,
            ranking=self.ranking if criteria.keep_rankings else (),
            history=self.history if criteria.keep_rankings else (),
        )

    def revise_candidates(self, index: SearchIndex, criteria: MatchCriteria) -> "Recognition":
        """Return this decision with its candidates taken from `index`, if it was made against another version."""
        if self.index_version == index.version or not self.candidates:
            return self
        search_results = index.search(self.fused_embedding) if self.fused_embedding else []
        candidates = criteria.select_candidates(search_results, self.fpir_budget)[1]
        revision = replace(self, candidates=candidates, gallery=index.state, index_version=index.version)
        return revision if candidates else replace(revision, decision="withdrawn").redact(criteria)
