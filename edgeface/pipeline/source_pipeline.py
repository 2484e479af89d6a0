"""The stages that turn one source's frames into recognitions."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from edgeface.inference.loader import NetworkLoader, load_network
from edgeface.inference.packs import Pack
from edgeface.media.decoding.frames import Frame
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.pipeline.scheduler import FrameResult, FrameScheduler, ImageConverter, ResolutionChange
from edgeface.recognition.encounters import ObservedWindow
from edgeface.recognition.protocols import FaceEmbedder, SearchIndex
from edgeface.recognition.results import MatchCriteria, Recognition
from edgeface.recognition.track_recognizer import TrackRecognizer
from edgeface.tracking.processor import THOROUGH_SETTINGS, FrameProcessor
from edgeface.tracking.samples import FaceSample
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import load_detector
from edgeface.vision.embedder import Embedder


class PipelineModels(NamedTuple):
    """The models that a process loads once, and that all its pipelines share."""

    cropper: FaceCropper
    embedder: FaceEmbedder

    @classmethod
    def load(cls, pack: Pack, network_loader: NetworkLoader = load_network) -> "PipelineModels":
        """Load the detector and embedder of `pack`."""
        return cls(FaceCropper(pack, load_detector(pack, network_loader)), Embedder(pack, network_loader))


@dataclass(frozen=True)
class PipelineOutput:
    """The result of analysing one frame, of changing the index, or of ending the tracks."""

    recognitions: list[Recognition] = field(default_factory=list)  # Redacted, so they may leave the process.
    # This maps the id of each changed encounter to the final decision that it would get if the source ended now, or to
    # None once it has none. The supervisor publishes these if the worker dies. To keep messages small, a preview has
    # only the `windows` that no earlier preview had.
    previews: dict[str, Recognition | None] = field(default_factory=dict)
    frame: Frame | None = None  # The frame that was analysed, if any.
    samples: list[FaceSample] = field(default_factory=list)  # These include strangers' crops: never store or send them.
    stage_seconds: dict[str, float] = field(default_factory=dict)  # Time spent in "detect", "embed" and "decide".
    notice: str | None = None  # Description of a non-fatal fault.


class SourcePipeline:
    """Detects, tracks, embeds and searches the faces of one clip or camera. It does no I/O.

    The caller must exhaust each returned iterator before the next call. With no `index` there are no recognitions, only
    face samples, which is how a pack without a calibration gets the data for one.
    """

    def __init__(
        self, models: PipelineModels, index: SearchIndex | None, criteria: MatchCriteria, thorough: bool = False
    ) -> None:
        self.processor = FrameProcessor(models.cropper, THOROUGH_SETTINGS if thorough else None)
        self.processor.on_demand = not thorough
        self._scheduler = FrameScheduler(self.processor)
        self._recognizer = TrackRecognizer(index, models.embedder, criteria) if index else None
        self._criteria = criteria
        self._preview_keys: dict[str, object] = {}  # Maps an encounter id to the key of its last reported preview.
        self._last_windows: dict[str, ObservedWindow] = {}  # Maps an encounter id to its last reported window.

    def process_frame(self, pending_frame: PendingFrame, to_image: ImageConverter) -> Iterator[PipelineOutput]:
        """Process the next sampled frame, and yield one output for each frame that is analysed as a result."""
        return map(self._recognize_faces, self._scheduler.submit_frame(pending_frame, to_image))

    def flush(self) -> Iterator[PipelineOutput]:
        """Analyse the deferred frames that are needed once the source has no more frames."""
        return map(self._recognize_faces, self._scheduler.flush())

    def finish(self) -> PipelineOutput:
        """End every track and return the final decisions. The pipeline can then take frames again."""
        output = self._recognize_faces(self._scheduler.reset())
        final_output = self._build_output(self._recognizer.finish() if self._recognizer else ())
        recognitions = output.recognitions + final_output.recognitions
        previews = output.previews | final_output.previews
        return replace(output, recognitions=recognitions, previews=previews)

    def set_index(self, index: SearchIndex) -> PipelineOutput:
        """Search another version of the gallery from now on. A face in view may match someone newly enrolled."""
        return self._build_output(self._recognizer.set_index(index) if self._recognizer else ())

    def _recognize_faces(self, result: FrameResult | ResolutionChange) -> PipelineOutput:
        """Pass the updates in `result` to the recognizer, and tell the frame processor which tracks are settled."""
        if isinstance(result, ResolutionChange):
            return PipelineOutput(notice=result.format_message())
        samples = [update for update in result.updates if isinstance(update, FaceSample)]
        output, stage_seconds = PipelineOutput(), {"detect": result.processing_seconds}
        if (recognizer := self._recognizer) and result.updates:
            start_time, initial_embedding_seconds = time.monotonic(), recognizer.embedding_seconds
            output = self._build_output(recognizer.process_updates(result.updates))
            stage_seconds["embed"] = recognizer.embedding_seconds - initial_embedding_seconds
            stage_seconds["decide"] = time.monotonic() - start_time - stage_seconds["embed"]
        if not self.processor.on_demand:
            self.processor.settled_tracks = {}
        elif recognizer and samples:
            self.processor.settled_tracks = recognizer.get_settled_tracks()
        return replace(output, frame=result.frame, samples=samples, stage_seconds=stage_seconds)

    def _build_output(self, recognitions: Iterable[Recognition]) -> PipelineOutput:
        """Return the redacted `recognitions`, and the previews that have changed since the previous output."""
        redacted_recognitions = [recognition.redact(self._criteria) for recognition in recognitions]
        current_previews = (
            {preview.encounter_id: preview for preview in self._recognizer.preview_final_decisions()}
            if self._recognizer
            else {}
        )
        changed_previews: dict[str, Recognition | None] = dict.fromkeys(
            self._preview_keys.keys() - current_previews.keys()
        )
        for encounter_id in changed_previews:
            self._last_windows.pop(encounter_id, None)
        previous_keys, self._preview_keys = self._preview_keys, {}
        for encounter_id, preview in current_previews.items():
            self._preview_keys[encounter_id] = key = (
                preview.start,
                preview.end,
                preview.best_sample,
                preview.decision,
                preview.candidates,
            )
            if key != previous_keys.get(encounter_id):
                changed_previews[encounter_id] = self._remove_reported_windows(preview).redact(self._criteria)
        return PipelineOutput(redacted_recognitions, changed_previews)

    def _remove_reported_windows(self, preview: Recognition) -> Recognition:
        """Return `preview` with only the windows that follow the last reported one, and record them as reported."""
        last_window = self._last_windows.get(preview.encounter_id)
        new_windows = tuple(takewhile(lambda window: window is not last_window, reversed(preview.windows)))[::-1]
        if new_windows:
            self._last_windows[preview.encounter_id] = new_windows[-1]
        return replace(preview, windows=new_windows)
