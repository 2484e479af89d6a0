"""Gallery search for the faces in a photo."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edgeface.common.arrays import Image
from edgeface.common.checksum import compute_sha256
from edgeface.common.parallel import PartialInputError
from edgeface.inference.packs import Pack
from edgeface.media.images import read_photo
from edgeface.recognition.events import Event
from edgeface.recognition.protocols import FaceEmbedder
from edgeface.recognition.track_recognizer import TrackRecognizer
from edgeface.runtime.event_builder import SourceMetadata
from edgeface.runtime.search import GallerySearch
from edgeface.tracking.samples import FaceSample, Observation, make_observation
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.face import Face
from edgeface.vision.face_finder import MAX_PHOTO_FACES
from edgeface.vision.orientation import orient_photo, rotate_box
from edgeface.vision.quality import Quality, assess_quality


class PhotoSamples(NamedTuple):
    """A sample of each face in a photo, largest first. A photo with no face has one sample with reason `no_face`."""

    source: SourceMetadata
    samples: list[FaceSample]
    is_truncated: bool  # True if the photo has more faces than `samples` contains.


def create_file_inspector(pack: Pack) -> Callable[[Path], PhotoSamples]:
    """Load the models of `pack`, and return `inspect_file` bound to them."""
    return partial(inspect_file, cropper=FaceCropper(pack))


def inspect_file(path: Path, cropper: FaceCropper) -> PhotoSamples:
    return inspect_image(read_photo(path), SourceMetadata(str(path), compute_sha256(path)), cropper)


def inspect_image(input_image: Image, source: SourceMetadata, cropper: FaceCropper) -> PhotoSamples:
    """Detect and crop the faces. Boxes are in the coordinates of `input_image`, even if it had to be rotated."""
    upright_photo = orient_photo(input_image, cropper.finder)
    upright_image, faces = upright_photo.image, sorted(upright_photo.faces, key=lambda face: -face.size)
    layout = cropper.finder.detector.layout
    sample_fields: list[tuple[Observation, Quality, Image | None]] = []
    for face in faces:
        input_face = Face(
            rotate_box(face.box, upright_image, -upright_photo.quarter_turns), face.points, face.confidence
        )
        sample_fields.append(
            (
                make_observation(input_face, input_image),
                *cropper.crop_and_check_occlusion(upright_image, face, assess_quality(upright_image, face, layout)[0]),
            )
        )
    if not sample_fields:
        sample_fields = [
            (Observation(0, 0, (0, 0, input_image.shape[1], input_image.shape[0])), Quality(0, ("no_face",)), None)
        ]
    samples = [FaceSample(face_index, 0, 0, 1, False, *fields) for face_index, fields in enumerate(sample_fields)]
    return PhotoSamples(source, samples, upright_photo.exceeds_face_limit)


def search_photo(photo: PhotoSamples, search: GallerySearch, embedder: FaceEmbedder) -> list[Event]:
    """Return an event for each sample of `photo`. If it is truncated, raise `PartialInputError` with the events."""
    recognizer = TrackRecognizer(search.index, embedder, search.criteria)
    recognitions = (recognizer.recognize_photo_face(str(sample.track_id), sample) for sample in photo.samples)
    events = [
        replace(search.event_builder.create_event(recognition, photo.source), mode="photo")
        for recognition in recognitions
    ]
    if photo.is_truncated:
        message = f"more faces than the limit of {MAX_PHOTO_FACES}, so only the largest {len(events)} were searched"
        raise PartialInputError(f"{photo.source.name}: {message}; cut the photo into parts", events)
    return events
