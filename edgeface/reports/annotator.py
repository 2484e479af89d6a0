"""Annotated copies of clips, with candidates boxed and all other faces blurred, made in a pass after the replay."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from PIL import Image as PILImage
from PIL import ImageDraw, ImageFont

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import InputError, describe_error
from edgeface.common.parallel import ProgressCallback, map_in_order, try_process_input
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.container import Container
from edgeface.media.decoding.frames import Frame
from edgeface.media.decoding.time_lapse import is_time_lapse
from edgeface.media.decoding.video_streams import StreamSelection
from edgeface.media.encoding import write_mp4
from edgeface.recognition.events import Event
from edgeface.recognition.face_verifier import CandidateReference, FaceVerifier
from edgeface.recognition.results import Recognition
from edgeface.redaction.planner import PREFETCH_FRAMES_PER_CORE, Overlay, RedactionPlanner, Trajectory
from edgeface.reports.copy_writer import AnnotatedCopyWriter
from edgeface.runtime.search import GallerySearch
from edgeface.storage import audit
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.drawing import AMBER, blur_region, box_to_slices, draw_outline
from edgeface.vision.embedder import Embedder

_MAX_LABEL_NAME_LENGTH = 40
_PROGRESS_INTERVAL_FRAMES = 30


class Annotator:
    """Collects a replay's final recognitions, and then writes an annotated copy of each video stream."""

    def __init__(
        self, output_directory: Path, clips: Sequence[Path], upside_down: bool, input_paths: Sequence[Path] = ()
    ) -> None:
        """Validate `output_directory` now, so that a mistake is reported before a long replay.

        `input_paths` are the files and directories that the user passed to the replay.
        """
        self._output_directory, self._upside_down = output_directory, upside_down
        self._copy_writer = AnnotatedCopyWriter(output_directory, clips, input_paths)
        self._trajectories: dict[tuple[Path, StreamSelection], dict[str, Trajectory]] = defaultdict(dict)

    def add_recognition(self, clip: Path, stream: StreamSelection, recognition: Recognition) -> None:
        """Record the trajectory of a final `recognition` in `clip`, with its top candidate if it has one."""
        candidate = None
        if recognition.fused_embedding:
            name = recognition.candidates[0].person
            candidate = CandidateReference(name, recognition.start, recognition.end, recognition.fused_embedding)
        encounter_key = recognition.encounter_id + stream.suffix  # This is the event's `id` without its prefix.
        self._trajectories[clip, stream][encounter_key] = Trajectory(recognition.windows, candidate)

    def write_copies(
        self,
        search: GallerySearch,
        clips: Mapping[Path, Sequence[StreamSelection]],
        events: Iterable[Event],
        problems: list[str],
        stop_event: threading.Event,
        progress: ProgressCallback | None,
    ) -> None:
        """Write an annotated copy of each video stream of `clips`, and append any failures to `problems`.

        Only an encounter that has a candidate in a final event of `events` is labelled.
        """
        candidate_encounters = {
            (event.source, event.id.partition("-")[2]) for event in events if event.final and event.candidates
        }
        cropper = FaceCropper(search.pack)
        progress_by_stream = {(clip, stream): 0.0 for clip, streams in clips.items() for stream in streams}
        verifier = FaceVerifier(cropper, Embedder(search.pack), search.index.calibration)

        def verify_overlay(overlay: Overlay, image: Image, time: float) -> Overlay:
            """Return `overlay`, without its candidate unless the face in `image` is verified to be theirs."""
            is_verified = overlay.candidate and verifier.verify_box(overlay.candidate, image, time, overlay.box)
            return overlay if is_verified else replace(overlay, candidate=None)

        def redact_frame(frame_with_overlays: tuple[tuple[Frame, Image], list[Overlay]]) -> tuple[float, Image]:
            (frame, image), overlays = frame_with_overlays
            return frame.time, draw_overlays(
                image, [verify_overlay(overlay, image, frame.time) for overlay in overlays]
            )

        def iter_frames(path: Path, stream: StreamSelection, progress_offset: float) -> Iterator[tuple[Frame, Image]]:
            """Decode `stream` of the clip at `path`. Each of the two passes adds half of the stream's progress."""
            with closing(Clip(path, upside_down=self._upside_down, stream_index=stream.index)) as clip:
                for frame in clip.iter_frames():
                    if stop_event.is_set():
                        raise InputError(f"{path}: interrupted before its annotated copy was written")
                    fraction = min(frame.time / (clip.duration or float("inf")), 1)
                    progress_by_stream[path, stream] = progress_offset + fraction / 2
                    if progress and not frame.index % _PROGRESS_INTERVAL_FRAMES:
                        progress(sum(progress_by_stream.values()) / len(progress_by_stream))
                    yield frame, clip.to_rgb(frame)

        def annotate_stream(stream: StreamSelection, path: Path) -> None:
            trajectories = (
                trajectory if (str(path), encounter_id) in candidate_encounters else replace(trajectory, candidate=None)
                for encounter_id, trajectory in self._trajectories[path, stream].items()
            )
            with closing(Container(path, None, stream.index)) as container:
                planner = RedactionPlanner(cropper.finder, trajectories, is_time_lapse(path, container))
            planner.add_frames((frame.index, frame.time, image) for frame, image in iter_frames(path, stream, 0))
            redacted_frames = map_in_order(
                redact_frame,
                zip(iter_frames(path, stream, 0.5), planner.iter_overlays(), strict=False),
                PREFETCH_FRAMES_PER_CORE,
            )
            try:
                self._copy_writer.write_copy(
                    path, partial(write_mp4, redacted_frames, planner.frame_rate), stream.suffix
                )
            except (OSError, av.FFmpegError) as error:
                raise InputError(
                    f"{path}: its copy was not written to {self._output_directory}: {describe_error(error)}"
                ) from error

        sources = [str(clip.absolute()) for clip in clips]
        audit.try_append_record(
            search.gallery, "export", kind="footage", sources=sources, to=str(self._output_directory.absolute())
        )
        for clip, stream in progress_by_stream:
            problems += try_process_input(partial(annotate_stream, stream), clip)[1]


def draw_overlays(image: Image, overlays: Sequence[Overlay]) -> Image:
    """Return a copy of `image` with candidates boxed and other faces blurred. Blur takes precedence in an overlap."""
    result = image.copy()
    bystander_overlays = [overlay for overlay in overlays if not overlay.candidate]
    candidate_boxes = [(overlay.box, overlay.candidate.name) for overlay in overlays if overlay.candidate]
    for overlay in bystander_overlays:
        blur_region(result, overlay.box, overlay.blur_box)
    if candidate_boxes:
        blurred_patches = [
            (slices := box_to_slices(overlay.box), result[slices].copy()) for overlay in bystander_overlays
        ]
        for box, _ in candidate_boxes:
            result[box_to_slices(box)] = image[box_to_slices(box)]
        for slices, patch in blurred_patches:
            result[slices] = patch
    for box, name in candidate_boxes:
        _draw_labeled_box(result, box, name)
    return result


def _draw_labeled_box(image: Image, box: Array, name: str) -> None:
    """Outline `box` in place, with a label for `name` above it, or below it if the label does not fit above."""
    height, width = image.shape[:2]
    left, top, _, bottom = box.round().astype(int).tolist()
    draw_outline(image, box)
    label = _render_label(name, max(height // 45, 12))[:height, :width]
    label_height, label_width = label.shape[:2]
    x = max(min(left - 1, width - label_width), 0)
    y = max(min(top - label_height if top >= label_height else bottom, height - label_height), 0)
    image[y : y + label_height, x : x + label_width] = label


@lru_cache(maxsize=256)
def _render_label(name: str, font_size: int) -> Image:
    module_spec = find_spec("matplotlib")  # Matplotlib's font covers more scripts than Pillow's default font.
    assert module_spec
    font = ImageFont.truetype(
        Path(str(module_spec.origin)).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", font_size
    )
    text = f"Candidate: {name if len(name) <= _MAX_LABEL_NAME_LENGTH else name[: _MAX_LABEL_NAME_LENGTH - 1] + '…'}"
    canvas = PILImage.new("RGB", (round(font.getlength(text)) + font_size, round(1.5 * font_size)), AMBER)
    ImageDraw.Draw(canvas).text((font_size / 2, 0.75 * font_size), text, "black", font, anchor="lm")
    return np.asarray(canvas)
