"""Validation of an adapted pack on held-out people, and adjustment of its thresholds to their scores."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError
from edgeface.evaluation.fitting.calibrate import format_usage_hint
from edgeface.evaluation.fitting.calibration_fit import MIN_PEOPLE_TIGHTEN
from edgeface.evaluation.fitting.labeled_samples import LabeledSample, build_sample_index, split_references
from edgeface.recognition.calibration import Calibration

MIN_PEOPLE_ADAPT = 2 * MIN_PEOPLE_TIGHTEN
_MIN_SEPARATION_GAIN = 0.03  # A smaller gain is noise, and does not justify the stricter threshold.
_FALSE_MATCH_RATE = 0.01  # Misses are counted at the threshold that this fraction of impostor pairs exceed.


@dataclass(frozen=True)
class ValidationMetrics:
    """Recognition accuracy on held-out people, each searched in a gallery of their own fold."""

    rank_1: float
    missed: float  # This is the false non-match rate at a false match rate of 1%.
    separation: float  # This is the mean mated score minus the mean impostor score, in impostor standard deviations.
    spread: float  # This is the standard deviation of the impostor z-scores. The calibration expects 1.


@dataclass(frozen=True)
class AdaptationResult:
    """The result of `adapt`."""

    manifest: Path | None  # This is None if the pack did not improve, in which case it was not written.
    people: int  # This counts only the held-out people.
    probes: int
    before: ValidationMetrics
    after: ValidationMetrics
    problems: list[str]

    @property
    def better(self) -> bool:
        """Whether the separation rose by more than _MIN_SEPARATION_GAIN, with no increase in misses."""
        return (
            self.after.missed <= self.before.missed
            and self.after.separation > self.before.separation + _MIN_SEPARATION_GAIN
        )

    @property
    def summary(self) -> str:
        before, after = self.before, self.after
        return (
            f"{self.probes:,} photos and clips of {self.people:,} people, held out of the fit:\n"
            f"  ranked first: {before.rank_1:.1%} before, {after.rank_1:.1%} after\n"
            f"  missed at 1% false matches: {before.missed:.1%} before, {after.missed:.1%} after\n"
            f"  separation from strangers: {before.separation:.2f} before, {after.separation:.2f} after"
        ) + (f"\n{format_usage_hint(self.manifest)}" if self.manifest else "")

    def widened(self, calibration: Calibration) -> Calibration:
        """Return `calibration` with its impostor standard deviations scaled by any increase that validation showed."""
        std_ratio = max(self.after.spread / self.before.spread, 1)
        return calibration.replace_fields(spreads=np.multiply(calibration.spreads, std_ratio).tolist())


@dataclass(frozen=True)
class PersonSamples:
    """One person's samples, split into the reference to enrol and the probes to search with."""

    reference: LabeledSample
    probes: list[LabeledSample]

    @property
    def template(self) -> LabeledSample:
        """The reference with no `camera_id`, so that it is treated as an enrolled photo even if it is from a clip."""
        return replace(self.reference, camera_id=None)


def group_samples_by_person(samples: list[LabeledSample]) -> list[PersonSamples]:
    """Return the samples of each person who has a probe. Raise EdgefaceError if there are too few such people."""
    people = [PersonSamples(reference, probes) for reference, probes in split_references(samples) if probes]
    check_person_count(len(people))
    return people


def check_person_count(person_count: int) -> None:
    """Raise EdgefaceError if `person_count` is too low for adaptation."""
    if person_count < MIN_PEOPLE_ADAPT:
        raise EdgefaceError(
            f"adapting needs at least {MIN_PEOPLE_ADAPT} people who each have an uncovered face in two photos or "
            f"clips, and there are {person_count}"
        )


def create_adaptation_result(
    people: list[PersonSamples], before: ValidationMetrics, after: ValidationMetrics
) -> AdaptationResult:
    """Return the result for the held-out `people`, with no manifest and no problems."""
    return AdaptationResult(None, len(people), sum(len(person.probes) for person in people), before, after, [])


def validate_folds(folds: list[list[PersonSamples]], calibrations: list[Calibration]) -> ValidationMetrics:
    """Return metrics pooled over `folds`, each scored with the corresponding element of `calibrations`."""
    mated_scores: list[float] = []
    impostor_scores_per_probe: list[Array] = []
    for fold, calibration in zip(folds, calibrations, strict=True):
        index = build_sample_index([person.reference for person in fold], calibration)
        names = np.array(list(index.person_names))
        for probe in (probe for person in fold for probe in person.probes):
            fused_embedding = probe.compute_fused_embedding(calibration)
            scores = index.get_fused_embeddings() @ calibration.project_probe(fused_embedding)
            z_scores = calibration.standardize_scores(scores, fused_embedding.quality, index.qualities)
            is_mate = names == probe.person
            mated_scores.append(z_scores[is_mate][0])
            impostor_scores_per_probe.append(z_scores[~is_mate])
    impostor_scores = np.concatenate(impostor_scores_per_probe)
    return ValidationMetrics(
        rank_1=float(
            np.mean(
                [
                    mated_score > non_mated_scores.max()
                    for mated_score, non_mated_scores in zip(mated_scores, impostor_scores_per_probe, strict=True)
                ]
            )
        ),
        missed=float(np.mean(mated_scores <= np.quantile(impostor_scores, 1 - _FALSE_MATCH_RATE))),
        separation=float((np.mean(mated_scores) - impostor_scores.mean()) / impostor_scores.std()),
        spread=float(impostor_scores.std()),
    )
