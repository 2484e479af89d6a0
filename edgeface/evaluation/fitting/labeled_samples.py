"""Embeddings of labelled photos and clips. They are held only in memory."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from edgeface.common.arrays import Array, Image, normalize_vectors
from edgeface.common.errors import InputError
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera, simulate_track
from edgeface.evaluation.fitting.clip_encounters import find_longest_encounter
from edgeface.media.file_discovery import CLIP_SUFFIXES
from edgeface.recognition.calibration import Calibration, FusedEmbedding, fuse_embeddings, select_majority_occlusion
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.recognition.templates import TemplateSet
from edgeface.tracking.best_shot import MAX_FUSED_SAMPLES
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS
from edgeface.tracking.stacking import ObservationStack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.embedder import Embedder
from edgeface.vision.face import Face
from edgeface.vision.occlusion import FaceRegion
from edgeface.vision.photo_subject import load_subject
from edgeface.vision.quality import Quality, assess_quality
from edgeface.vision.synthetic_occlusion import StylePurpose, add_mask, add_sunglasses

SIMULATED_CAMERA_COUNT = 40  # Each simulated camera records many people. This value is also the id of real footage.
_AssessedCrops: TypeAlias = list[tuple[Quality, Image]]


class CropSet(NamedTuple):
    """The aligned face crops, with their qualities, from which one LabeledSample is embedded."""

    camera_id: int | None  # See `LabeledSample.camera_id`.
    crops: _AssessedCrops
    is_photo: bool = False  # A photo's mirror image is also embedded.


@dataclass(frozen=True)
class LabeledSample:
    """The embeddings of one labelled photo or encounter, in descending order of quality."""

    person: str
    camera_id: int | None  # This is None for an unmodified photo. All real footage has the same id.
    embeddings: Array  # The shape is (n, dimensions), as returned by `Embedder.features`.
    qualities: Array  # The shape is (n,).
    occlusion: FaceRegion | None = None  # This is the occlusion that most of the faces show.
    occluded_templates: Array | None = None  # A photo has these, as at enrolment, with shape (occlusions, dimensions).
    source_path: str = ""
    is_yawed: bool = False  # This is true if the best face is seen from the side.

    def compute_fused_embedding(self, calibration: Calibration) -> FusedEmbedding:
        """Fuse all the embeddings into one probe."""
        occlusions = [self.occlusion] * len(self.qualities)
        return fuse_embeddings(*calibration.prepare_embeddings(self.embeddings, self.qualities, occlusions), occlusions)


def build_sample_index(
    samples: Iterable[LabeledSample], calibration: Calibration, include_occluded: bool = True
) -> GalleryIndex:
    """Return a gallery index in which the best embedding of each of `samples` is a template.

    If `include_occluded` is false, the index has no occluded templates, like a gallery of format 1.
    """
    sorted_samples = sorted(samples, key=lambda sample: sample.person)
    embeddings = normalize_vectors(np.array([sample.embeddings[0] for sample in sorted_samples], np.float32))
    occluded_templates = [sample.occluded_templates for sample in sorted_samples] if include_occluded else []
    qualities = np.array([sample.qualities[0] for sample in sorted_samples])
    return GalleryIndex(
        TemplateSet.from_embeddings(
            [sample.person for sample in sorted_samples], qualities, embeddings, occluded_templates
        ),
        calibration,
    )


def split_references(samples: Iterable[LabeledSample]) -> list[tuple[LabeledSample, list[LabeledSample]]]:
    """Split each person's unoccluded samples into a reference (the best photo, or else the best clip) and the rest."""
    samples_by_person = defaultdict(list)
    for sample in sorted(
        samples, key=lambda sample: (sample.person, sample.camera_id is not None, -sample.qualities[0])
    ):
        if not sample.occlusion:
            samples_by_person[sample.person].append(sample)
    return [(person_samples[0], person_samples[1:]) for person_samples in samples_by_person.values()]


@dataclass(frozen=True)
class SampleExtractor:
    """Converts a labelled file to samples. A clip gives one; a photo also gives simulated and occluded samples."""

    cropper: FaceCropper
    embedder: Embedder
    simulated_frame_count: int = 3  # Each photo is simulated as this many video frames.
    seed: int = 0
    occluder_styles: tuple[StylePurpose, ...] = ()  # Each photo also gets sunglasses or a mask in one of these styles.
    calibration: Calibration | None = None  # This is used to separate the people in a clip.

    def __call__(self, labeled_file: tuple[str, Path]) -> list[LabeledSample]:
        return [self.embed_crops(*labeled_file, crop_set) for crop_set in self.extract_crops(*labeled_file)]

    def extract_crops(self, person: str, path: Path) -> list[CropSet]:
        """Return the usable crops of each sample in the file at `path`, in descending order of quality."""
        crop_sets = (
            self._iter_clip_crops(path)
            if path.suffix.lower() in CLIP_SUFFIXES
            else self._iter_photo_crops(person, path)
        )
        filtered_sets = ((crop_set, [crop for crop in crop_set.crops if crop[0].is_usable]) for crop_set in crop_sets)
        return [
            crop_set._replace(crops=sorted(crops, key=lambda crop: -crop[0].score))
            for crop_set, crops in filtered_sets
            if crops
        ]

    def embed_crops(self, person: str, path: Path, crop_set: CropSet) -> LabeledSample:
        """Embed `crop_set` as a sample. If its `camera_id` is None, it gets occluded templates, as at enrolment."""
        qualities, images = zip(*crop_set.crops[:MAX_FUSED_SAMPLES], strict=True)
        quality_scores = np.array([quality.score for quality in qualities])
        occlusion = select_majority_occlusion([quality.occlusion for quality in qualities])
        is_yawed = "turned" in qualities[0].reasons
        features = (
            self.embedder.extract_photo_features(images[0])[None]
            if crop_set.is_photo
            else self.embedder.extract_features(images)
        )
        occluded_templates = (
            self.embedder.embed_occluded(images[0], normalize_vectors(features[0]))
            if crop_set.camera_id is None
            else None
        )
        return LabeledSample(
            person, crop_set.camera_id, features, quality_scores, occlusion, occluded_templates, str(path), is_yawed
        )

    def _iter_photo_crops(self, person: str, path: Path) -> Iterator[CropSet]:
        """Yield the photo's crops as for enrolment, as simulated body-camera video, and with sunglasses or a mask."""
        finder, subject = self.cropper.finder, load_subject(path, self.cropper.finder)
        image, face = subject.image, subject.face
        yield CropSet(None, [self.cropper.crop_and_check_occlusion(image, face, subject.quality)], is_photo=True)
        rng = create_keyed_rng(self.seed, f"{person}/{path.name}")
        camera_id = int(rng.integers(SIMULATED_CAMERA_COUNT))
        camera = SimulatedCamera.create_random(np.random.default_rng([self.seed, camera_id]))
        if self.simulated_frame_count:
            yield CropSet(
                camera_id,
                self._extract_usable_crops(
                    simulate_track(image, face, camera, self.simulated_frame_count, finder, rng)
                ),
            )
        if self.occluder_styles:
            # Everyone with the same `camera_id` gets an identical occluder, which is the worst case.
            style = self.occluder_styles[camera_id // 2 % len(self.occluder_styles)]
            occluder_rng = np.random.default_rng([self.seed, camera_id, 1])
            if rng.uniform() < 0.5:  # Half of the photos get sunglasses, and half get a mask.
                image = add_sunglasses(image, face.points, style, occluder_rng)[0]
            else:
                image = add_mask(image, face.points, finder.detector.layout, style, occluder_rng)[0]
            if camera_id % 2:  # Half of the occluded samples are simulated video, and half are photos.
                yield CropSet(
                    camera_id, self._extract_usable_crops(simulate_track(image, face, camera, 1, finder, rng))
                )
            else:
                detections = finder.detect_in_regions(image, [finder.compute_region(face)], is_photo=True)[:1]
                yield CropSet(
                    camera_id, self._extract_usable_crops((image, detection) for detection in detections), is_photo=True
                )

    def _extract_usable_crops(self, observations: Iterable[tuple[Image, Face]]) -> _AssessedCrops:
        """Return the crop of each usable observation, stacked with the preceding ones as in a track."""
        finder, stack, crops = self.cropper.finder, ObservationStack(self.cropper), []
        for frame_index, (image, face) in enumerate(observations):
            quality = assess_quality(image, face, finder.detector.layout)[0]
            stack.add_observation(image, face, quality, frame_index * ANALYSIS_STEP_SECONDS)
            if quality.is_usable:
                quality, crop = self.cropper.crop_and_check_occlusion(image, face, quality)
                stacked_crop = stack.compute_mean_crop(frame_index * ANALYSIS_STEP_SECONDS)
                crops.append((quality, crop if stacked_crop is None else stacked_crop))
        return crops

    def _iter_clip_crops(self, path: Path) -> Iterator[CropSet]:
        """Yield the crops of the clip's longest encounter, or raise InputError if none is usable."""
        face_samples, problem = find_longest_encounter(path, self.cropper, self.embedder, self.calibration)
        crops = [
            (sample.quality, sample.embedder_input)
            for sample in face_samples
            if sample.quality.is_usable and sample.embedder_input is not None
        ]
        if not crops:
            raise InputError(problem or f"{path}: no usable face found")
        yield CropSet(SIMULATED_CAMERA_COUNT, crops)


def create_keyed_rng(seed: int, key: str) -> np.random.Generator:
    """Return a random generator that depends only on `seed` and `key`, and not on the job's other inputs."""
    return np.random.default_rng([seed, zlib.crc32(key.encode(errors="replace"))])
