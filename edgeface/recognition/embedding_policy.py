"""The policy that selects the samples to embed and the tracks that need more frames: those with an open decision."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgeface.common.arrays import Array
from edgeface.common.options import MEASUREMENT_FPIR
from edgeface.recognition.encounters import SIGNIFICANT_QUALITY_RATIO, DecisionRecord, Encounter
from edgeface.recognition.identity_splitter import IdentitySplitter
from edgeface.tracking.best_shot import BestShotSettings
from edgeface.tracking.samples import FaceSample
from edgeface.vision.quality import GOOD_QUALITY


@dataclass(frozen=True)
class EmbeddingSettings:
    """The thresholds at which a decision is conclusive, so that another sample could only agree with it."""

    min_samples: int = 2  # A decision with fewer fused samples is never conclusive.
    # This many fused samples are conclusive for a stranger even if none is good, and relax a candidate's threshold.
    sufficient_samples: int = 3
    conclusive_fpir: float = 1e-5  # A candidate is conclusive only below this false-alert rate.
    # A conclusive candidate's rate must also be below the alert threshold by this factor.
    threshold_margin: float = 100
    fpir_relaxation_factor: float = 100  # With `sufficient_samples`, the conclusive rate is multiplied by this factor.
    recheck_interval: float = BestShotSettings.crop_interval  # After this many seconds a sample is embedded regardless.
    # A track settles when its quality has not improved significantly for one of the next three timeouts, in seconds.
    settle_timeout: float = 2.5  # This applies while the decision is open.
    stranger_settle_timeout: float = 0.25  # This applies while the decision is conclusively that it is a stranger.
    unusable_settle_timeout: float = 1.0  # This applies while no sample has been usable.


class EmbeddingPolicy:
    """Decides which of one source's samples are embedded.

    A usable sample with a crop is embedded, unless its encounter's decision is conclusive or it is a resubmission that
    is not novel. A candidate's last skipped sample is embedded when the next may be of someone else, so that the event
    extends to the last verifiable sample. The policy reads the recognizer's `splitters` (by track id) and `records`.
    """

    def __init__(
        self,
        splitters: Mapping[int, IdentitySplitter],
        records: Mapping[Encounter, DecisionRecord],
        fpir: float,
        settings: EmbeddingSettings,
    ) -> None:
        self._splitters = splitters
        self._records = records
        self._fpir = fpir
        self._settings = settings
        self._skipped_samples: dict[int, FaceSample] = {}  # Maps a track id to its last skipped embeddable sample.

    @staticmethod
    def can_embed(sample: FaceSample) -> bool:
        """Return whether `sample` is usable and has a crop or features."""
        return sample.quality.is_usable and sample.is_embeddable

    def should_embed_photo(self, sample: FaceSample) -> bool:
        """Return whether to embed a face in a photo. A measuring run also embeds an unusable face."""
        return self.can_embed(sample) or (self._fpir == MEASUREMENT_FPIR and sample.is_embeddable)

    def is_settled(self, track_id: int) -> bool:
        """Return whether a track needs no more observations: its decision is conclusive or its quality plateaued."""
        settings, splitter = self._settings, self._splitters[track_id]
        if not (encounter := splitter.latest_encounter):
            return False
        timeout = settings.settle_timeout if encounter.fused_samples else settings.unusable_settle_timeout
        if encounter is splitter.current_encounter and self._is_conclusive(encounter):
            timeout = settings.stranger_settle_timeout if self._records[encounter].is_stranger else 0
        return encounter.end - encounter.last_improvement[0] >= timeout

    def admit_sample(self, sample: FaceSample) -> bool:
        """Return whether to embed a track's new `sample`, and store a redundant one for `pop_last_skipped_sample`."""
        if self.can_embed(sample) and self._is_redundant(sample):
            self._skipped_samples[sample.track_id] = sample
        return self.should_embed(sample)

    def should_embed(self, sample: FaceSample) -> bool:
        """Return what `admit_sample` would, without changing any state."""
        if not self.can_embed(sample) or self._is_redundant(sample):
            return False
        return not sample.is_resubmission or self._splitters[sample.track_id].is_in_latest_encounter(sample)

    def pop_skipped_sample_before(self, sample: FaceSample, vector: Array | None) -> FaceSample | None:
        """Return the skipped sample to embed first, if `sample` (with embedding `vector`) may be of someone else."""
        if vector is None:
            return self.pop_last_skipped_sample(sample.track_id) if sample.after_discontinuity else None
        skipped_sample = self.pop_last_skipped_sample(sample.track_id)
        return (
            skipped_sample
            if skipped_sample and not self._splitters[sample.track_id].is_current_person(sample, vector)
            else None
        )

    def pop_last_skipped_sample(self, track_id: int) -> FaceSample | None:
        """Remove the track's last skipped sample, and return it as a resubmission if it is a candidate's."""
        skipped_sample, splitter = self._skipped_samples.pop(track_id, None), self._splitters[track_id]
        if (
            skipped_sample
            and splitter.current_encounter
            and self._records[splitter.current_encounter].has_alerted
            and splitter.is_in_latest_encounter(skipped_sample)
        ):
            return skipped_sample.to_resubmission()
        return None

    def should_embed_unusable(self, encounter: Encounter) -> bool:
        """Return whether to embed the best sample of an ended encounter with no usable one, as a measuring run does."""
        return self._fpir == MEASUREMENT_FPIR and not encounter.fused_samples and encounter.best_sample.is_embeddable

    def _is_redundant(self, sample: FaceSample) -> bool:
        return (sample.is_resubmission and not sample.is_novel) or self._is_uninformative(sample)

    def _is_uninformative(self, sample: FaceSample) -> bool:
        """Return whether `sample` could only agree with a decision that is already conclusive."""
        settings, encounter = self._settings, self._splitters[sample.track_id].current_encounter
        if not encounter or sample.after_discontinuity or sample.is_novel:
            return False
        is_recheck_due = sample.observation.time - encounter.last_embedded_time > settings.recheck_interval
        is_improvement = sample.quality.score > SIGNIFICANT_QUALITY_RATIO * encounter.best_sample.quality.score
        return not is_recheck_due and not is_improvement and self._is_conclusive(encounter)

    def _is_conclusive(self, encounter: Encounter) -> bool:
        """Return whether `encounter` is conclusively either a stranger or a candidate."""
        settings, record = self._settings, self._records.get(encounter)
        if len(encounter.fused_samples) < settings.min_samples or not record or not record.top_match:
            return False
        has_sufficient_samples = len(encounter.fused_samples) >= settings.sufficient_samples
        if record.is_stranger:
            return has_sufficient_samples or encounter.best_sample.quality.score >= GOOD_QUALITY
        max_fpir = min(settings.conclusive_fpir, self._fpir / settings.threshold_margin)
        return record.top_match.fpir < max_fpir * (settings.fpir_relaxation_factor if has_sufficient_samples else 1)
