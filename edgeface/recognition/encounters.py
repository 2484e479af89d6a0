"""The state of an encounter (one person's time in view): its fused samples and the decisions made so far."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from edgeface.common.arrays import Array
from edgeface.recognition.calibration import FusedEmbedding, fuse_embeddings
from edgeface.recognition.events import Candidate
from edgeface.tracking.best_shot import MAX_FUSED_SAMPLES
from edgeface.tracking.samples import FaceSample, Observation
from edgeface.vision.quality import MIN_USABLE_QUALITY

SIGNIFICANT_QUALITY_RATIO = 1.25  # A quality that is higher by this factor is a significant improvement.
MAX_WINDOWS = 50_000  # This covers several hours, and bounds the memory for a face that never leaves, as on a poster.


class ObservedWindow(NamedTuple):
    """A sample's time window and best observation, without any image data."""

    start: float
    end: float
    observation: Observation


@dataclass(eq=False)
class Encounter:
    """One person's time in view. It is the subject of an event, where it is called a track."""

    encounter_id: str
    start: float  # `start` and `end` span all its observations, which are linked by position and may be someone else's.
    end: float
    best_sample: FaceSample
    observation_count: int = 0
    after_discontinuity: bool = False  # Whether its first sample followed a discontinuity.
    verified_range: tuple[float, float] | None = None  # Times of the first and last samples verified as this person.
    decision_counter: Iterator[int] = field(default_factory=count)  # Numbers the early decisions under one FPIR budget.
    is_spurious: bool = False  # Whether it was found to be only a fragment of another encounter.
    last_embedded_time: float = 0
    # The (time, quality) of the first sample, or of the last sample that was significantly better.
    last_improvement: tuple[float, float] = (0, 0)
    # The previous encounter, while this one's samples may be only lower-quality samples of the same person.
    possible_parent: "Encounter | None" = None
    # The best samples with their centred embeddings, in descending order of quality.
    fused_samples: list[tuple[FaceSample, Array]] = field(default_factory=list)
    windows: deque[ObservedWindow] = field(default_factory=lambda: deque(maxlen=MAX_WINDOWS))

    @cached_property
    def fused_embedding(self) -> FusedEmbedding:
        """The quality-weighted mean of `fused_samples`, which must not be empty."""
        samples, vectors = zip(*self.fused_samples, strict=True)
        occlusions = [sample.quality.occlusion for sample in samples]
        return fuse_embeddings(np.array(vectors), np.array([sample.quality.score for sample in samples]), occlusions)

    def add_sample(self, sample: FaceSample, vector: Array | None) -> bool:
        """Add `sample`, with its centred embedding `vector` if any, and return whether the fused embedding changed."""
        self.end, self.observation_count = max(self.end, sample.end), self.observation_count + sample.observation_count
        self.windows.append(ObservedWindow(sample.start, sample.end, sample.observation))
        if sample.quality.score >= SIGNIFICANT_QUALITY_RATIO * self.last_improvement[1]:
            self.last_improvement = (
                sample.end,
                max(sample.quality.score, MIN_USABLE_QUALITY / SIGNIFICANT_QUALITY_RATIO),
            )
        if vector is None:
            if (
                not self.fused_samples
                and sample.is_embeddable
                and sample.quality.score > self.best_sample.quality.score
            ):
                self.best_sample = sample
            return False
        self.last_embedded_time = max(self.last_embedded_time, sample.observation.time)
        if self.fused_samples and sample.is_resubmission:  # A resubmission is used only for verification.
            return False
        has_changed = self.fuse_sample(sample, vector)
        self.best_sample = self.fused_samples[0][0]
        return has_changed

    def fuse_sample(self, sample: FaceSample, vector: Array) -> bool:
        """Add `sample` to `fused_samples` if it is among the best MAX_FUSED_SAMPLES, and return whether it is."""
        self.fused_samples = sorted([*self.fused_samples, (sample, vector)], key=lambda pair: -pair[0].quality.score)[
            :MAX_FUSED_SAMPLES
        ]
        if is_retained := any(fused_sample is sample for fused_sample, _ in self.fused_samples):
            vars(self).pop("fused_embedding", None)
        return is_retained


@dataclass
class DecisionRecord:
    """The decisions made so far on an open encounter."""

    history: list[tuple[float, Candidate]] = field(default_factory=list)  # Each decision's time and top match.
    has_alerted: bool = False  # Whether the early alert has been emitted.
    top_match: Candidate | None = None  # The last decision's top match, if that was against the current index.
    search_results: list[Candidate] | None = None  # The last search's results, if that was against the current index.
    is_stranger: bool = False  # Whether the last decision's top score was no higher than a typical stranger's.
