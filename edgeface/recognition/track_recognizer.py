"""The track recognizer, which makes open-set decisions from face samples under one FPIR budget for each encounter."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from edgeface.common.arrays import Array
from edgeface.recognition.embedding_policy import EmbeddingPolicy, EmbeddingSettings
from edgeface.recognition.encounters import DecisionRecord, Encounter
from edgeface.recognition.events import Candidate, Decision
from edgeface.recognition.identity_splitter import IdentitySplitter, SplittingSettings, prepare_embedding
from edgeface.recognition.protocols import FaceEmbedder, SearchIndex
from edgeface.recognition.results import MatchCriteria, Recognition
from edgeface.tracking.samples import FaceSample, SettledTracks, TrackUpdate

FINAL_FPIR_BUDGET = 0.8  # The fraction of an encounter's false-alert budget that its final decision gets.


def compute_early_fpir_budget(decision_index: int, final_fpir_budget: float = FINAL_FPIR_BUDGET) -> float:
    """Return the budget fraction of early decision `decision_index`. With the final one's, they sum to under 1."""
    return (1 - final_fpir_budget) * 4 / ((decision_index + 4) * (decision_index + 5))


@dataclass(frozen=True)
class RecognizerSettings:
    """The thresholds of the track recognizer and its components."""

    final_fpir_budget: float = FINAL_FPIR_BUDGET  # The early decisions divide the rest of the false-alert budget.
    min_reliable_quality: float = 0.3  # Below this, a face with poor landmarks may be misaligned or a false positive.
    max_crops: int = 5  # Maximum number of crops in one recognition.
    embedding: EmbeddingSettings = field(default_factory=EmbeddingSettings)
    splitting: SplittingSettings = field(default_factory=SplittingSettings)


class TrackRecognizer:
    """Decides on the encounters of one source. Each gets at most one early alert, and then a final decision."""

    def __init__(
        self,
        index: SearchIndex,
        embedder: FaceEmbedder | None,
        criteria: MatchCriteria,
        settings: RecognizerSettings | None = None,
    ) -> None:
        """Create a recognizer. `embedder` may be None if every sample already has its `features`."""
        self.settings = settings or RecognizerSettings()
        self.embedding_seconds = 0.0  # Total time spent in the embedder.
        self._index, self._embedder, self._criteria = index, embedder, criteria
        self._splitters: dict[int, IdentitySplitter] = {}  # The key is the track id.
        self._records: dict[Encounter, DecisionRecord] = {}
        self._policy = EmbeddingPolicy(self._splitters, self._records, criteria.fpir, self.settings.embedding)

    def process_updates(self, updates: list[TrackUpdate]) -> Iterator[Recognition]:
        """Process a frame processor's `updates`, and yield the resulting decisions."""
        for update in updates:
            if isinstance(update, FaceSample) and update.track_id not in self._splitters:
                self._splitters[update.track_id] = IdentitySplitter(self._index.calibration, self.settings.splitting)
        for update in self._embed_batch(updates):
            if not isinstance(update, FaceSample):
                yield from self._end_track(update.track_id)
            elif self._policy.admit_sample(update):
                yield from self._add_sample(*self._embed_sample(update))
            elif not update.is_resubmission:
                yield from self._add_sample(update, None)

    def get_settled_tracks(self) -> SettledTracks:
        """Return a mapping from the id of each settled track to whether its current encounter has had an alert."""
        return {
            track_id: splitter.current_encounter in self._records
            and self._records[splitter.current_encounter].has_alerted
            for track_id, splitter in self._splitters.items()
            if self._policy.is_settled(track_id)
        }

    def set_index(self, index: SearchIndex) -> Iterator[Recognition]:
        """Search `index` from now on, and yield an early alert for anyone in view who now matches."""
        self._index = index
        for encounter, record in list(self._records.items()):
            record.top_match = record.search_results = None
            if not record.has_alerted:
                yield from self._make_early_decision(encounter)

    def preview_final_decisions(self) -> list[Recognition]:
        """Return the final decision that each open encounter would get if it ended now. No decision is recorded."""
        alerted_encounters = [encounter for encounter, record in self._records.items() if record.has_alerted]
        open_encounters = [encounter for splitter in self._splitters.values() for encounter in splitter.open_encounters]
        previews = []
        for encounter in filter(self._needs_final_decision, dict.fromkeys(alerted_encounters + open_encounters)):
            record = self._records.get(encounter, DecisionRecord())
            if record.search_results is None and encounter.fused_samples:
                record.search_results = self._index.search(encounter.fused_embedding)
            preview = self._build_recognition(encounter, record, self.settings.final_fpir_budget, final=True)
            history = (*record.history, *((encounter.end, top_match) for top_match in preview.ranking[:1]))
            previews.append(replace(preview, windows=tuple(encounter.windows), history=history))
        return previews

    def finish(self) -> Iterator[Recognition]:
        """Yield the final decisions on the encounters that a stopped or failed source left open."""
        for track_id in list(self._splitters):
            yield from self._end_track(track_id)

    def recognize_photo_face(self, encounter_id: str, sample: FaceSample) -> Recognition:
        """Return the only decision on a face in a photo, which gets the entire false-alert budget."""
        sample, vector = (
            self._embed_sample(sample, is_photo=True) if self._policy.should_embed_photo(sample) else (sample, None)
        )
        encounter = Encounter(encounter_id, 0, 0, sample)
        encounter.add_sample(sample, vector)
        return self._make_final_decision(encounter, fpir_budget=1)

    def _embed_batch(self, updates: list[TrackUpdate]) -> list[TrackUpdate]:
        """On an accelerator, return `updates` with the `features` of those that will be embedded, from one call.

        Only a track's first update is included, since whether its next is embedded depends on that one's result.
        """
        if not self._embedder or not self._embedder.on_accelerator:
            return updates
        first_updates = {update.track_id: update for update in reversed(updates)}.values()
        samples = [
            update for update in first_updates if isinstance(update, FaceSample) and self._policy.should_embed(update)
        ]
        if not (crops := {sample: sample.embedder_input for sample in samples if sample.embedder_input is not None}):
            return updates
        start_time = time.monotonic()
        replacements: dict[TrackUpdate, TrackUpdate] = {
            sample: replace(sample, features=features)
            for sample, features in zip(crops, self._embedder.extract_features(list(crops.values())), strict=True)
        }
        self.embedding_seconds += time.monotonic() - start_time
        return [replacements.get(update, update) for update in updates]

    def _embed_sample(self, sample: FaceSample, is_photo: bool = False) -> tuple[FaceSample, Array]:
        """Return `sample` with its graded quality, and its centred embedding."""
        if (features := sample.features) is None:
            crop, start_time = sample.embedder_input, time.monotonic()
            assert crop is not None
            assert self._embedder is not None
            features = (
                self._embedder.extract_photo_features(crop) if is_photo else self._embedder.extract_features([crop])[0]
            )
            self.embedding_seconds += time.monotonic() - start_time
        quality, vector = prepare_embedding(self._index.calibration, sample.quality, features)
        return replace(sample, quality=quality, stacked_crop=None), vector

    def _add_sample(self, sample: FaceSample, vector: Array | None) -> Iterator[Recognition]:
        """Assign `sample` to an encounter, and yield any decisions. `vector` is None if it is not embedded."""
        if skipped_sample := self._policy.pop_skipped_sample_before(sample, vector):
            yield from self._add_sample(*self._embed_sample(skipped_sample))
        splitter = self._splitters[sample.track_id]
        if vector is not None and sample.after_discontinuity:
            splitter.reclaim_encounter(
                sample,
                vector,
                (other_splitter for other_splitter in self._splitters.values() if other_splitter is not splitter),
            )
        changed_encounter, ended_encounters = splitter.add_sample(sample, vector)
        yield from self._close_encounters(ended_encounters)
        if changed_encounter:
            yield from self._make_early_decision(changed_encounter)

    def _end_track(self, track_id: int) -> Iterator[Recognition]:
        if skipped_sample := self._policy.pop_last_skipped_sample(track_id):
            yield from self._add_sample(*self._embed_sample(skipped_sample))
        yield from self._close_encounters(self._splitters.pop(track_id).finish())

    def _close_encounters(self, encounters: Iterable[Encounter]) -> Iterator[Recognition]:
        for encounter in encounters:
            if self._needs_final_decision(encounter):
                yield self._make_final_decision(encounter, self.settings.final_fpir_budget)
            else:
                self._records.pop(encounter, None)

    def _needs_final_decision(self, encounter: Encounter) -> bool:
        """Return whether `encounter` gets a final decision. A single unusable observation is often not a face."""
        if encounter.is_spurious and not self._records.get(encounter, DecisionRecord()).has_alerted:
            return False
        return bool(encounter.fused_samples) or encounter.observation_count > 1

    def _make_early_decision(self, encounter: Encounter) -> Iterator[Recognition]:
        """Search with the encounter's samples so far, and yield the decision if it is the first with a candidate."""
        record = self._records.setdefault(encounter, DecisionRecord())
        fpir_budget = compute_early_fpir_budget(next(encounter.decision_counter), self.settings.final_fpir_budget)
        recognition = self._make_decision(encounter, record, fpir_budget, final=False)
        if (
            recognition.candidates
            and not record.has_alerted
            and not self._is_duplicate_alert(encounter, recognition.candidates[0])
        ):
            record.has_alerted = True
            yield recognition

    def _is_duplicate_alert(self, encounter: Encounter, top_match: Candidate) -> bool:
        """Return whether `encounter` may continue a previous one that has already alerted on the same person."""
        previous_record = self._records.get(encounter.possible_parent) if encounter.possible_parent else None
        return bool(
            previous_record
            and previous_record.has_alerted
            and previous_record.top_match
            and previous_record.top_match.person == top_match.person
        )

    def _make_final_decision(self, encounter: Encounter, fpir_budget: float) -> Recognition:
        if self._policy.should_embed_unusable(encounter):
            encounter.fuse_sample(*self._embed_sample(encounter.best_sample))
        return self._make_decision(encounter, self._records.pop(encounter, DecisionRecord()), fpir_budget, final=True)

    def _has_reliable_samples(self, encounter: Encounter) -> bool:
        """Return whether the samples are good enough for no match to mean "unknown" rather than "inconclusive"."""
        quality = encounter.best_sample.quality
        may_be_misaligned = quality.score < self.settings.min_reliable_quality and "landmarks" in quality.reasons
        return bool(encounter.fused_samples) and not may_be_misaligned

    def _make_decision(
        self, encounter: Encounter, record: DecisionRecord, fpir_budget: float, final: bool
    ) -> Recognition:
        """Search the index for `encounter`, update `record`, and return the decision."""
        record.search_results = search_results = (
            self._index.search(encounter.fused_embedding) if encounter.fused_samples else []
        )
        recognition = self._build_recognition(encounter, record, fpir_budget, final)
        record.history += [(encounter.end, top_match) for top_match in recognition.ranking[:1]]
        record.top_match = recognition.ranking[0] if search_results else None
        # An early decision's small budget overstates the rate, so the stranger test uses the undivided budget.
        record.is_stranger = bool(search_results) and search_results[0].fpir >= 1
        if not final:
            return recognition
        return replace(recognition, windows=tuple(encounter.windows), history=tuple(record.history))

    def _build_recognition(
        self, encounter: Encounter, record: DecisionRecord, fpir_budget: float, final: bool
    ) -> Recognition:
        """Apply the threshold to `record.search_results`, for a decision with the budget fraction `fpir_budget`."""
        ranking, candidates = self._criteria.select_candidates(record.search_results or [], fpir_budget)
        negative_decision: Decision = (
            "withdrawn"
            if record.has_alerted
            else "unknown"
            if self._has_reliable_samples(encounter)
            else "inconclusive"
        )
        observed_range = encounter.start, encounter.end
        start, end = (
            encounter.verified_range
            if encounter.verified_range and (candidates or record.has_alerted)
            else observed_range
        )
        crops = (sample.crop for sample, _ in encounter.fused_samples[: self.settings.max_crops])
        return Recognition(
            encounter_id=encounter.encounter_id,
            start=start,
            end=end,
            best_sample=encounter.best_sample,
            fused_sample_count=len(encounter.fused_samples),
            crops=tuple(crop for crop in crops if crop is not None),
            final=final,
            decision="candidate" if candidates else negative_decision,
            candidates=candidates,
            ranking=ranking,
            fused_embedding=encounter.fused_embedding if candidates else None,
            fpir_budget=fpir_budget,
            gallery=self._index.state,
            index_version=self._index.version,
        )
