"""Recognizer decisions on precomputed embeddings, so that one embedding can be searched in many galleries."""

from edgeface.common.arrays import Array
from edgeface.common.options import MAX_FPIR, MEASUREMENT_FPIR
from edgeface.evaluation.fitting.labeled_samples import LabeledSample
from edgeface.recognition.events import Candidate
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.results import MatchCriteria, Recognition
from edgeface.recognition.track_recognizer import TrackRecognizer
from edgeface.tracking.samples import FaceSample, Observation, TrackEnded
from edgeface.vision.quality import Quality

_WINDOW_SECONDS, _OBSERVATIONS_PER_WINDOW = 0.23, 2  # A track produces one face sample per window.


def compute_min_fpir(sample: LabeledSample, index: GalleryIndex, person: str | None = None) -> float:
    """Return the lowest `--fpir` at which any decision on `sample` names anyone, including a withdrawn alert.

    With `person`, return the lowest at which a final decision ranks that person first. If none would, return 1.
    """
    final_recognitions = _recognize_sample(sample, index)
    if person is None:
        return min(
            (top_match.fpir for recognition in final_recognitions for _, top_match in recognition.history), default=1
        )
    return min(
        (
            top_match.fpir
            for recognition in final_recognitions
            for top_match in recognition.ranking[:1]
            if top_match.person == person
        ),
        default=1,
    )


def rank_photo(features: Array, quality: Quality, index: GalleryIndex) -> tuple[Candidate, ...]:
    """Return the ranking of `identify --fpir 1` for a face of any `quality`, from its photo `features`."""
    return (
        TrackRecognizer(index, None, MatchCriteria(MEASUREMENT_FPIR))
        .recognize_photo_face("", _create_face_sample(0, features, quality))
        .ranking
    )


def build_qualities(sample: LabeledSample) -> list[Quality]:
    """Return a Quality for each embedding of `sample`, with the reason that signals any occlusion to the recognizer."""
    reasons = (f"{sample.occlusion}_covered",) if sample.occlusion else ()
    return [Quality(float(score), reasons) for score in sample.qualities]


def _recognize_sample(sample: LabeledSample, index: GalleryIndex) -> list[Recognition]:
    """Return the final decisions on `sample`. There are several if the recognizer splits it into several people."""
    # MAX_FPIR is used because a brief encounter that raises no alert is discarded with its scores.
    recognizer = TrackRecognizer(index, None, MatchCriteria(MAX_FPIR))
    # Quality ascends, as when someone approaches, so each face changes the fused embedding and may raise an alert.
    faces = list(zip(sample.embeddings, build_qualities(sample), strict=True))[::-1]
    face_samples = [_create_face_sample(window_index, *face) for window_index, face in enumerate(faces)]
    if len(face_samples) == 1:  # A single face is treated as a photo, whose one decision has the full FPIR budget.
        return [recognizer.recognize_photo_face("", face_samples[0])]
    return [
        recognition for recognition in recognizer.process_updates([*face_samples, TrackEnded(0)]) if recognition.final
    ]


def _create_face_sample(window_index: int, features: Array, quality: Quality) -> FaceSample:
    start_time = window_index * _WINDOW_SECONDS
    observation = Observation(window_index, start_time, (0, 0, 0, 0))
    return FaceSample(
        0,
        start_time,
        start_time + _WINDOW_SECONDS / _OBSERVATIONS_PER_WINDOW,
        _OBSERVATIONS_PER_WINDOW,
        window_index == 0,
        observation,
        quality,
        None,
        features=features,
    )
