"""The frame processor's output to the recognizer: face samples and end-of-track notifications."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.face import Face
from edgeface.vision.quality import Quality


@dataclass(frozen=True)
class Observation:
    """The position of a face in one analysed frame."""

    frame_index: int
    time: float
    box: tuple[int, int, int, int]  # The coordinates are (x0, y0, x1, y1).


@dataclass(frozen=True, eq=False)
class FaceSample:
    """The best observation of a face in a short window of its track."""

    track_id: int
    start: float  # `start` and `end` are the bounds of the window, in seconds.
    end: float
    observation_count: int  # Number of analysed frames in the window that showed the face, or 0 in a resubmission.
    after_discontinuity: bool  # Whether the track may have changed person before this sample.
    observation: Observation
    quality: Quality
    crop: Image | None  # The aligned face, if this sample is one of the track's best shots.
    # Whether it has a new yaw, or differs too much from the last crop to be surely the same face.
    is_novel: bool = False
    stacked_crop: Image | None = None  # The mean of `crop` and its temporal neighbours, which is embedded instead.
    features: Array | None = None  # The raw embedding, if it was computed before the recognizer received the sample.

    @property
    def is_resubmission(self) -> bool:
        """Whether the window was already reported, and is reported again to verify who was in it."""
        return not self.observation_count

    @property
    def embedder_input(self) -> Image | None:
        """The image to embed. Reviewers are always shown `crop`, which comes from a single real frame."""
        return self.crop if self.stacked_crop is None else self.stacked_crop

    @property
    def is_embeddable(self) -> bool:
        """Whether the sample has an embedding, or a crop from which to compute one."""
        return self.crop is not None or self.features is not None

    def to_resubmission(self) -> "FaceSample":
        """Return a copy of this sample that is marked as a resubmission."""
        return replace(self, observation_count=0)


@dataclass(frozen=True)
class TrackEnded:
    """A notification that a track will produce no more samples."""

    track_id: int


TrackUpdate = FaceSample | TrackEnded
# Feedback from the recognizer. It maps the id of each track that needs no more observations to whether the track has a
# candidate.
SettledTracks = Mapping[int, bool]


def make_observation(face: Face, image: Image, frame_index: int = 0, time: float = 0) -> Observation:
    """Return an observation of `face`, with its box rounded to integer pixels and clipped to `image`."""
    x0, y0, x1, y1 = np.clip(face.box.round(), 0, image.shape[1::-1] * 2).astype(int).tolist()
    return Observation(frame_index, time, (x0, y0, x1, y1))
