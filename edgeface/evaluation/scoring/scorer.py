"""Collection of a replay's decisions for scoring against ground truth."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.common.options import MEASUREMENT_FPIR
from edgeface.evaluation.scoring.demographic_groups import DemographicGroups
from edgeface.evaluation.scoring.ground_truth import Appearance, read_truth
from edgeface.evaluation.scoring.metrics import ReplayMetrics, ScoredEncounter, compute_replay_metrics, has_time_overlap
from edgeface.evaluation.scoring.timeline import build_timelines
from edgeface.gallery.snapshot import GallerySnapshot
from edgeface.recognition.events import Decision
from edgeface.recognition.results import Recognition

log = logging.getLogger(__name__)


class ReplayScorer:
    """Collects a replay's final decisions, and scores them against the truth file when the replay ends."""

    def __init__(
        self,
        truth_path: Path,
        clips: Sequence[Path],
        gallery: GallerySnapshot,
        report_directory: Path | None,
        groups_path: Path | None = None,
    ) -> None:
        """Read and validate the inputs, so that an error is raised before a long replay starts."""
        self._person_count, self._report_directory = len(gallery.index.person_names), report_directory
        appearances = read_truth(truth_path, [*gallery.index.person_names, *gallery.excluded_people])
        # A person who is enrolled but excluded from the search counts as neither a miss nor a stranger.
        self._scored_appearances = [
            appearance for appearance in appearances if appearance.person not in gallery.excluded_people
        ]
        self._excluded_appearances = [
            appearance for appearance in appearances if appearance.person in gallery.excluded_people
        ]
        if excluded_people := sorted({appearance.person for appearance in self._excluded_appearances}):
            log.warning(
                "%s: leaving out the rows of people who are not searched for: %s",
                truth_path,
                ", ".join(excluded_people),
            )
        self._decisions_by_clip: dict[Path, dict[ScoredEncounter, Decision]] = defaultdict(dict)
        labeled_clips = {appearance.clip for appearance in appearances}
        replayed_clips = {clip.resolve() for clip in clips}
        if labeled_clips and replayed_clips and not labeled_clips & replayed_clips:
            raise EdgefaceError(f"{truth_path}: none of its rows is about these clips")
        if skipped_clips := labeled_clips - replayed_clips:
            log.warning(
                "%s: leaving out the rows of %d clips that are not being replayed", truth_path, len(skipped_clips)
            )
        self._demographic_groups = DemographicGroups(groups_path)
        self._demographic_groups.check_coverage({appearance.person for appearance in self._scored_appearances})
        if report_directory:
            report_directory.mkdir(parents=True, exist_ok=True)

    def add_recognition(self, clip: Path, recognition: Recognition) -> None:
        """Record a final `recognition`, unless it overlaps only appearances of people excluded from the search."""
        ranking, history = recognition.ranking, recognition.history
        if (
            not recognition.best_sample.quality.is_usable
        ):  # Only --fpir 1 ranks an unusable face; no other threshold names it.
            ranking = tuple(replace(candidate, fpir=MEASUREMENT_FPIR) for candidate in ranking)
            history = tuple((timestamp, replace(top_match, fpir=MEASUREMENT_FPIR)) for timestamp, top_match in history)
        encounter = ScoredEncounter(recognition.start, recognition.end, ranking, history)
        clip = clip.resolve()

        def overlaps_any(appearances: Sequence[Appearance]) -> bool:
            return any(
                appearance.clip == clip and has_time_overlap(encounter, appearance) for appearance in appearances
            )

        if not overlaps_any(self._excluded_appearances) or overlaps_any(self._scored_appearances):
            self._decisions_by_clip[clip][encounter] = recognition.decision

    def finish_scoring(
        self, clip_durations: Mapping[Path, float], threshold: float, pack_name: str, problems: Sequence[str]
    ) -> ReplayMetrics:
        """Return the error rates, and write the report if one was requested. `clip_durations` is in seconds."""
        resolved_durations = {clip.resolve(): duration for clip, duration in clip_durations.items()}
        encounters = {clip: list(decisions) for clip, decisions in self._decisions_by_clip.items()}
        metrics = compute_replay_metrics(
            self._scored_appearances,
            encounters,
            resolved_durations,
            threshold,
            pack_name,
            self._person_count,
            self._demographic_groups,
        )
        if self._report_directory:
            from edgeface.evaluation.scoring.replay_report import write_replay_report  # Matplotlib is slow to import.

            write_replay_report(
                metrics,
                build_timelines(self._scored_appearances, self._decisions_by_clip, resolved_durations, threshold),
                problems,
                self._report_directory,
            )
        return metrics
