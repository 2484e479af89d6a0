"""Identity splitting: assigning a track's samples to encounters, and verifying that a sample is of a given person.

Tracking uses position only, so a track may switch from one person to another. In this module, the similarity of two
faces is -log10 of the false match rate: a similarity of x means that one stranger in 10 ** x would score as high.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from edgeface.common.arrays import Array
from edgeface.recognition.calibration import Calibration, FusedEmbedding
from edgeface.recognition.encounters import Encounter
from edgeface.tracking.best_shot import BestShotSettings
from edgeface.tracking.samples import FaceSample
from edgeface.vision.quality import Quality


@dataclass(frozen=True)
class SplittingSettings:
    """The splitter's thresholds. Times are in seconds, and similarities are those of `compute_similarity`."""

    # The similarity that a sample needs to join an encounter is interpolated over this range. People on one camera are
    # far more similar than random pairs, so it is as high as one person's samples can achieve.
    match_similarities: tuple[float, float] = (3.5, 7.0)
    # `match_similarities` applies at these values of the lower of the sample's and the encounter's qualities.
    match_qualities: tuple[float, float] = (0.25, 0.55)
    # Verification needs this similarity at every quality, because two defocused people can match.
    verification_similarity: float = 7.0
    # A lower-quality sample with this similarity may be of the previous person, and is held apart until more arrive.
    plausible_similarity: float = 1.0
    lower_quality_ratio: float = 0.7  # A sample is lower-quality below this fraction of an encounter's best quality.
    # An encounter of any duration is spurious (yaw or shadow) if its best quality is below `degraded_max_quality` and
    # it has at least `degraded_min_similarity` to an adjacent, better encounter of its track.
    degraded_max_quality: float = 0.35
    degraded_min_similarity: float = 2.0
    max_gap: float = BestShotSettings.max_gap  # Two encounters are contiguous if the gap between them is at most this.
    unresolved_timeout: float = 0.8  # After a longer gap, a face too poor to embed is not assumed to be the next face.
    resume_timeout: float = 3.0  # An interrupted encounter can be resumed within this time.
    # Low-quality observations after a discontinuity get their own event if they last this long and nobody returns.
    min_new_person_duration: float = 0.45
    # This replaces `min_new_person_duration` if the previous person returns. A hand passes in less time.
    min_interruption_duration: float = 0.75


class IdentitySplitter:
    """Assigns one track's samples to encounters, and records the time range of each that is verified as one person.

    An encounter is resolved once an embedded sample shows which of the track's people it is of, enrolled or not. The
    samples after a discontinuity go to an unresolved encounter until then.
    """

    def __init__(self, calibration: Calibration, settings: SplittingSettings | None = None) -> None:
        self.settings = settings or SplittingSettings()
        self._calibration = calibration
        self._resolved: list[Encounter] = []  # The most recent encounter is last.
        self._unresolved: Encounter | None = None
        self._encounter_count = 0
        self._is_new_track = True  # No encounter has been resolved on this track yet.

    @property
    def current_encounter(self) -> Encounter | None:
        """The resolved encounter that the track is following, or None while an encounter is unresolved."""
        return self._resolved[-1] if self._resolved and not self._unresolved else None

    @property
    def latest_encounter(self) -> Encounter | None:
        """The encounter that the track is following, whether or not it is resolved."""
        return self._unresolved or self.current_encounter

    @property
    def open_encounters(self) -> list[Encounter]:
        """The resolved encounters, and the unresolved one unless it is still too short to be of a new person."""
        unresolved = self._unresolved
        if not unresolved or (
            self._is_contiguous(unresolved)
            and not self._is_new_person(unresolved, self.settings.min_new_person_duration)
        ):
            return list(self._resolved)
        return [*self._resolved, unresolved]

    def is_current_person(self, sample: FaceSample, vector: Array) -> bool:
        """Return whether `sample` is verified to be of the person in `current_encounter`."""
        return self.current_encounter is not None and self._verify_sample(self.current_encounter, sample, vector)

    def is_in_latest_encounter(self, sample: FaceSample) -> bool:
        """Return whether an earlier `sample` starts within `latest_encounter`. Another track may have reclaimed it."""
        return (
            self.latest_encounter is not None
            and self.latest_encounter.start <= sample.start <= self.latest_encounter.end
        )

    def add_sample(self, sample: FaceSample, vector: Array | None) -> tuple[Encounter | None, list[Encounter]]:
        """Assign `sample`, and return any encounter whose fused embedding changed, and the ended encounters."""
        expired_encounters = []
        if self._unresolved and sample.start - self._unresolved.end > self.settings.unresolved_timeout:
            expired_encounters = self._close_unresolved(self.settings.min_new_person_duration)
        changed_encounter, ended_encounters = self._assign_sample(sample, vector)
        return changed_encounter, self._mark_degraded_as_spurious(expired_encounters + ended_encounters)

    def reclaim_encounter(
        self, sample: FaceSample, vector: Array, other_splitters: Iterable["IdentitySplitter"]
    ) -> None:
        """Move an encounter that matches `sample` here from a track that has just lost it, as when people cross."""
        if any(self._is_match(encounter, sample, vector) for encounter in self._resolved):
            return
        # A new track may be a duplicate of someone who is still in view.
        min_elapsed, max_elapsed = self.settings.max_gap if self._is_new_track else 0, self.settings.resume_timeout
        for splitter in other_splitters:
            for encounter in splitter._resolved:
                if min_elapsed < sample.start - encounter.end <= max_elapsed and self._is_match(
                    encounter, sample, vector
                ):
                    splitter._resolved.remove(encounter)
                    self._resolved.insert(0, encounter)
                    return

    def finish(self) -> list[Encounter]:
        """End the track, and return the encounters that were still open."""
        if (
            len(self._resolved) > 1
            and (last := self._resolved[-1]).decision_counter is (previous := self._resolved[-2]).decision_counter
        ):
            # A person's last observation is often degraded by the frame border or by yaw.
            last.is_spurious = last.start > previous.end and self._is_degraded_fragment(
                last, previous, self.settings.min_new_person_duration
            )
        return self._mark_degraded_as_spurious(
            [*self._resolved, *self._close_unresolved(self.settings.min_new_person_duration)]
        )

    def _mark_degraded_as_spurious(self, ended_encounters: list[Encounter]) -> list[Encounter]:
        """Return `ended_encounters`, marking those that are only degraded samples of an adjacent one as spurious."""
        settings = self.settings
        for fragment in (
            encounter
            for encounter in ended_encounters
            if encounter.fused_samples and encounter.best_sample.quality.score < settings.degraded_max_quality
        ):
            embedding = fragment.fused_embedding
            fragment.is_spurious |= any(
                max(fragment.start - neighbor.end, neighbor.start - fragment.end) <= settings.unresolved_timeout
                and self._has_lower_quality(fragment.best_sample, neighbor)
                and compute_similarity(
                    self._calibration, neighbor.fused_embedding, fragment.best_sample.quality, embedding.vector
                )
                >= settings.degraded_min_similarity
                for neighbor in self._resolved
            )
        return ended_encounters

    def _assign_sample(self, sample: FaceSample, vector: Array | None) -> tuple[Encounter | None, list[Encounter]]:
        """Add `sample` to a matching encounter, the unresolved one or a new one. The result is that of `add_sample`."""
        if vector is None:
            (
                self._get_or_create_unresolved(sample)
                if sample.after_discontinuity or not self.current_encounter
                else self.current_encounter
            ).add_sample(sample, None)
            return None, []

        unresolved, ended_encounters = self._unresolved, []
        matches = [encounter for encounter in self._resolved if self._is_match(encounter, sample, vector)]
        if matches and unresolved and self._is_new_person(unresolved, self.settings.resume_timeout):
            # The interruption has lasted too long for the matching encounter to be resumed.
            ended_encounters, self._resolved = [*self._resolved, unresolved], []
            target = self._create_encounter(sample)
        elif matches:
            target = min(matches, key=lambda encounter: encounter.start)
            for encounter in self._resolved:
                if encounter.start > target.start and encounter.decision_counter is target.decision_counter:
                    # A hand or a grimace causes a brief mismatch.
                    is_brief = encounter.end - encounter.start < self.settings.max_gap
                    is_degraded = self._is_degraded_fragment(encounter, target, self.settings.min_interruption_duration)
                    encounter.is_spurious = is_brief or encounter in matches or is_degraded
            if unresolved:
                unresolved.end = max(unresolved.end, sample.start)  # The sample may be from the end of its window.
                unresolved.is_spurious = not self._is_new_person(unresolved, self.settings.min_interruption_duration)
                ended_encounters = [unresolved]
        else:
            can_join_unresolved = (
                not unresolved or not unresolved.fused_samples or self._is_match(unresolved, sample, vector)
            )
            if self._may_be_previous_person(sample, vector):
                target = self._get_or_create_unresolved(sample)
                target.possible_parent = self._resolved[-1]
                has_changed = (
                    self._add_embedded_sample(target, sample, vector)
                    if can_join_unresolved
                    else target.add_sample(sample, None)
                )
                return target if has_changed else None, []
            if not can_join_unresolved:
                ended_encounters = self._close_unresolved(self.settings.min_interruption_duration)
            target = self._get_or_create_unresolved(sample)
            target.possible_parent = None
        has_changed, self._is_new_track = self._add_embedded_sample(target, sample, vector), False
        other_encounters = [encounter for encounter in self._resolved if encounter is not target]
        ended_encounters += [
            encounter
            for encounter in other_encounters
            if encounter.is_spurious or sample.end - encounter.end > self.settings.resume_timeout
        ]
        self._resolved = [*(encounter for encounter in other_encounters if encounter not in ended_encounters), target]
        self._unresolved = None
        return target if has_changed else None, ended_encounters

    def _may_be_previous_person(self, sample: FaceSample, vector: Array) -> bool:
        """Return whether a `sample` that matches no encounter is still insufficient evidence of a new person."""
        return (
            self._is_contiguous(self._unresolved or sample)
            and not (self._unresolved and self._is_new_person(self._unresolved, self.settings.min_new_person_duration))
            and self._has_lower_quality(sample, self._resolved[-1])
            and compute_similarity(self._calibration, self._resolved[-1].fused_embedding, sample.quality, vector)
            >= self.settings.plausible_similarity
        )

    def _get_or_create_unresolved(self, sample: FaceSample) -> Encounter:
        """Return the unresolved encounter, and start it at `sample` if there is none."""
        self._unresolved = self._unresolved or self._create_encounter(sample)
        return self._unresolved

    def _close_unresolved(self, min_duration: float) -> list[Encounter]:
        """End and return any unresolved encounter: as a new person, or as a spurious end of the previous encounter."""
        unresolved, self._unresolved = self._unresolved, None
        if unresolved and self._is_contiguous(unresolved) and not self._is_new_person(unresolved, min_duration):
            # The previous person turned away or left.
            self._resolved[-1].end, unresolved.is_spurious = unresolved.end, True
        return [unresolved] if unresolved else []

    def _create_encounter(self, sample: FaceSample) -> Encounter:
        self._encounter_count += 1
        # Without a gap this may still be the same person, who must not get a second FPIR budget.
        decision_counter = self._resolved[-1].decision_counter if self._is_contiguous(sample) else count()
        encounter_id = f"{sample.track_id}.{self._encounter_count}"
        return Encounter(
            encounter_id,
            sample.start,
            sample.end,
            sample,
            after_discontinuity=sample.after_discontinuity,
            decision_counter=decision_counter,
        )

    def _is_contiguous(self, successor: FaceSample | Encounter) -> bool:
        """Return whether `successor` starts within `max_gap` of the end of the last resolved encounter."""
        return bool(self._resolved) and successor.start - self._resolved[-1].end <= self.settings.max_gap

    def _is_match(self, encounter: Encounter, sample: FaceSample, vector: Array) -> bool:
        """Return whether `sample` is similar enough to be fused with `encounter`."""
        quality = min(sample.quality.score, encounter.best_sample.quality.score)
        threshold = float(np.interp(quality, self.settings.match_qualities, self.settings.match_similarities))
        return compute_similarity(self._calibration, encounter.fused_embedding, sample.quality, vector) >= threshold

    def _add_embedded_sample(self, encounter: Encounter, sample: FaceSample, vector: Array) -> bool:
        """Add `sample`, extend the verified range if it is verified, and return whether the fused embedding changed.

        The first embedded sample defines the encounter's identity, so it needs no verification.
        """
        if not encounter.fused_samples or self._verify_sample(encounter, sample, vector):
            times = (*(encounter.verified_range or ()), sample.observation.time)
            encounter.verified_range = min(times), max(times)
        return encounter.add_sample(sample, vector)

    def _verify_sample(self, encounter: Encounter, sample: FaceSample, vector: Array) -> bool:
        return is_verified_match(self._calibration, encounter.fused_embedding, sample.quality, vector, self.settings)

    def _is_new_person(self, encounter: Encounter, min_duration: float) -> bool:
        """Return whether a low-quality `encounter` is more likely of a new person than of the previous one.

        It must not be yawed, and must last `min_duration` if it follows a discontinuity, or else `resume_timeout`.
        """
        threshold = min_duration if encounter.after_discontinuity else self.settings.resume_timeout
        return encounter.end - encounter.start >= threshold and "turned" not in encounter.best_sample.quality.reasons

    def _has_lower_quality(self, sample: FaceSample, reference: Encounter) -> bool:
        return sample.quality.score < self.settings.lower_quality_ratio * reference.best_sample.quality.score

    def _is_degraded_fragment(self, encounter: Encounter, parent: Encounter, min_duration: float) -> bool:
        """Return whether `encounter` is probably a few low-quality observations of the person in `parent`."""
        return self._has_lower_quality(encounter.best_sample, parent) and not self._is_new_person(
            encounter, min_duration
        )


def prepare_embedding(calibration: Calibration, quality: Quality, features: Array) -> tuple[Quality, Array]:
    """Return one sample's `quality` graded by its raw `features`, and its centred embedding."""
    (vector,), (score,) = calibration.prepare_embeddings(features[None], np.array([quality.score]), [quality.occlusion])
    return replace(quality, score=float(score)), vector


def is_verified_match(
    calibration: Calibration,
    fused_embedding: FusedEmbedding,
    quality: Quality,
    vector: Array,
    settings: SplittingSettings,
) -> bool:
    """Return whether the centred embedding `vector` has at least `verification_similarity` to `fused_embedding`."""
    return compute_similarity(calibration, fused_embedding, quality, vector) >= settings.verification_similarity


def compute_similarity(
    calibration: Calibration, fused_embedding: FusedEmbedding, quality: Quality, vector: Array
) -> float:
    """Return -log10 of the probability that a stranger scores as high against `fused_embedding` as `vector` does."""
    statistics = calibration.get_statistics(quality.occlusion or fused_embedding.occlusion)
    z_score = statistics.standardize_scores(
        float(fused_embedding.vector @ vector), quality.score, fused_embedding.quality
    )
    z_score = z_score / (statistics.compute_inflation(fused_embedding.vector) * statistics.compute_inflation(vector))
    return float(-np.log10(statistics.compute_false_match_rate(z_score, poor_template_fraction=1) + 1e-99))
