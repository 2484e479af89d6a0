"""Extraction of the labelled person's face samples from a clip, with the same pipeline as a replay."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from edgeface.common.options import DEFAULT_FPIR
from edgeface.media.decoding.clip import Clip
from edgeface.pipeline.source_pipeline import PipelineModels, PipelineOutput, SourcePipeline
from edgeface.recognition.calibration import Calibration
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.results import MatchCriteria, Recognition
from edgeface.recognition.templates import TemplateSet
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS
from edgeface.tracking.samples import FaceSample
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder


def find_longest_encounter(
    path: Path, cropper: FaceCropper, embedder: Embedder, calibration: Calibration | None
) -> tuple[list[FaceSample], str | None]:
    """Return the face samples of the clip's longest encounter, and a problem message if the clip is damaged.

    Separating people by embedding requires `calibration`. Without it, every discontinuity starts a new encounter.
    """
    empty_index = GalleryIndex(TemplateSet([], np.empty(0), np.empty((0, 0)), 0), calibration) if calibration else None
    pipeline = SourcePipeline(
        PipelineModels(cropper, embedder), empty_index, MatchCriteria(DEFAULT_FPIR), thorough=True
    )
    samples, recognitions = list[FaceSample](), list[Recognition]()
    with closing(Clip(path)) as clip:
        for output in _run_pipeline(pipeline, clip):
            samples += [sample for sample in output.samples if not sample.is_resubmission]
            recognitions += output.recognitions
        problem = clip.damage_message and f"{path}: {clip.damage_message}"
    if calibration:
        sample_by_observation = {sample.observation: sample for sample in samples}
        encounters = [
            [
                sample_by_observation[observation]
                for observation in dict.fromkeys(window.observation for window in recognition.windows)
            ]
            for recognition in recognitions
        ]
    else:
        encounters = _split_at_discontinuities(samples)
    return max(
        encounters, key=lambda encounter: sum(sample.observation_count for sample in encounter), default=[]
    ), problem


def _run_pipeline(pipeline: SourcePipeline, clip: Clip) -> Iterator[PipelineOutput]:
    for pending_frame in clip.iter_pending_frames(ANALYSIS_STEP_SECONDS):
        yield from pipeline.process_frame(pending_frame, clip.to_rgb)
    yield pipeline.finish()


def _split_at_discontinuities(samples: Iterable[FaceSample]) -> list[list[FaceSample]]:
    """Group `samples` by track, and start a new tracklet at each discontinuity."""
    tracklets, current_tracklets = list[list[FaceSample]](), dict[int, list[FaceSample]]()
    for sample in samples:
        if sample.after_discontinuity or sample.track_id not in current_tracklets:
            current_tracklets[sample.track_id] = []
            tracklets.append(current_tracklets[sample.track_id])
        current_tracklets[sample.track_id].append(sample)
    return tracklets
