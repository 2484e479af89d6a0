"""Data augmentation: faces from good photos, degraded as by a body camera, with their ground-truth landmarks."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from calibrate import list_cohort_files

from edgeface.common.parallel import map_inputs
from edgeface.evaluation.fitting.camera_simulation import SimulatedCamera
from edgeface.inference.packs import load_pack
from edgeface.media.images import read_photo
from edgeface.vision.detectors import YuNet, load_detector
from edgeface.vision.face import Face
from edgeface.vision.face_finder import FaceFinder
from edgeface.vision.photo_subject import load_subject
from edgeface.vision.synthetic_occlusion import add_mask, add_sunglasses
from edgeface.vision.transforms import build_square_transform, compose_crop_transform, fit_similarity, warp_crop

AUGMENTATION_PROBABILITIES = {
    "clean": 0.14,
    "filmed": 0.54,
    "mask": 0.14,
    "sunglasses": 0.09,
    "shadow": 0.05,
    "dark": 0.04,
}
FACE_SIZE_RANGE = (33, 100)  # Faces in simulated video have sizes in this range, in pixels.
CROP_SCALE = 1.7  # A training image's side is this multiple of the face size.
MAX_STACK_SIZE = 5  # At most this many frames of a simulated clip are averaged.
REGISTRATION_ERROR_PIXELS = 0.25
PADDING_PIXELS = 64


@dataclass(frozen=True)
class TrainingImage:
    """An augmented image of one face, with its ground-truth box and landmarks."""

    photo_index: int  # This indexes the photo that the image was generated from.
    augmentation: str
    image: np.ndarray
    face: Face
    is_video: bool


@dataclass(frozen=True)
class CohortPhoto:
    """A labelled photo, with its face as located by the detector alone."""

    person: str
    path: Path
    face: Face
    dataset: str


class UnalignedFaceFinder(FaceFinder):
    """A face finder that averages landmarks over three scales in place of the aligner, whose labels it generates."""

    def _align_faces(self, image, faces, is_photo):
        return [self._average_landmarks(image, face) for face in faces]

    def _average_landmarks(self, image, face):
        alignment, landmark_sets = fit_similarity(face.points, self.detector.layout), [face.points]
        for extent in (168, 213):  # The standard aligned face has an extent of 112.
            transform = compose_crop_transform(
                alignment, (56 - extent / 2, 56 - extent / 2, extent), self._photo_input_side
            )
            (detections,) = self._detect_in_crops(image, [transform], self._photo_input_side)
            landmark_sets += [
                detection.points
                for detection in detections
                if np.hypot(*(detection.center - face.center)) < 0.3 * face.size
            ][:1]
        return replace(face, points=np.mean(landmark_sets, axis=0))


def load_cohort_photos(directories):
    """Return a `CohortPhoto` for each photo in `directories` that is upright and has a usable face."""
    finder = UnalignedFaceFinder(load_detector(load_pack("sface")))

    def load_photo(labeled_file):
        directory, (person, path) = labeled_file
        subject = load_subject(path, finder)
        return None if subject.quarter_turns else CohortPhoto(person, path, subject.face, str(directory))

    files = [(directory, file) for directory in directories for file in list_cohort_files([directory], 10)]
    return [photo for photo in map_inputs(load_photo, files, [], None) if photo]


def read_padded_photo(photo_index, path, face):
    """Return a padded photo and `face` shifted to match. An odd `photo_index` pads with black, as at a frame's edge."""
    border_mode = cv2.BORDER_CONSTANT if photo_index % 2 else cv2.BORDER_REPLICATE
    image = cv2.copyMakeBorder(read_photo(path), *[PADDING_PIXELS] * 4, border_mode)
    return image, face.apply_transform(np.array([[1.0, 0, PADDING_PIXELS], [0, 1, PADDING_PIXELS]]))


def generate_training_images(photo_index, path, face, count):
    """Yield `count` randomly augmented images of `face` in the photo at `path`, seeded by `photo_index`."""
    rng, (photo, face) = np.random.default_rng(photo_index), read_padded_photo(photo_index, path, face)
    for augmentation in rng.choice(
        list(AUGMENTATION_PROBABILITIES), count, p=list(AUGMENTATION_PROBABILITIES.values())
    ):
        is_video = augmentation == "filmed" or (augmentation not in ("clean", "dark") and rng.uniform() < 0.3)
        side = round(CROP_SCALE * min(face.size, 112))
        transform = build_square_transform(face.center, CROP_SCALE * face.size, side)
        image, warped_face = warp_crop(photo, transform, side), face.apply_transform(transform)
        if augmentation == "mask":
            image = add_mask(image, warped_face.points, YuNet.layout, "fitting", rng)[0]
        elif augmentation == "sunglasses":
            image = add_sunglasses(image, warped_face.points, "fitting", rng)[0]
        elif augmentation == "dark":
            camera = replace(
                SimulatedCamera.create_random(rng), noise=rng.uniform(1, 5), max_motion_blur=1, haze=0, jpeg_quality=95
            )
            image = replace(camera, gains=rng.uniform(0.08, 0.3) * rng.uniform(0.9, 1.1, 3)).capture_photo(image, rng)
        if augmentation == "shadow" or (augmentation == "filmed" and rng.uniform() < 0.1):
            image = add_side_lighting(image, warped_face, rng)
        if is_video:
            face_size = np.exp(rng.uniform(*np.log(FACE_SIZE_RANGE))) * (1 if augmentation == "filmed" else 1.5)
            image, warped_face = simulate_stacked_video(image, warped_face, face_size, rng)
        yield TrainingImage(photo_index, augmentation, image, warped_face, is_video)


def simulate_stacked_video(image, face, face_size, rng):
    """Encode a shaky H.264 or H.265 clip of `face` at `face_size`. Return the mean of its last frames, and the face."""
    side = 2 * round(CROP_SCALE * face_size / 2)
    roll = rng.normal(0, 7)
    frame_count = rng.choice([1, 2, 3, MAX_STACK_SIZE], p=[0.35, 0.15, 0.2, 0.3])
    transform = build_square_transform(face.center, CROP_SCALE * face.size, side, roll)
    shifts = [*rng.normal(0, 1.2, (max(frame_count, 2) - 1, 2)), np.zeros(2)]
    clean_frames = [warp_crop(image, transform + np.column_stack([np.zeros((2, 2)), shift]), side) for shift in shifts]
    *earlier_frames, frame_sum = SimulatedCamera.create_random(rng).record_video(clean_frames, rng)[-frame_count:]
    for frame, shift in zip(list(earlier_frames), shifts, strict=False):
        registration = np.column_stack([np.eye(2), rng.normal(-shift, REGISTRATION_ERROR_PIXELS)])
        frame_sum = frame_sum + cv2.warpAffine(frame, registration, (side, side), flags=cv2.INTER_CUBIC).astype(
            np.float32
        )
    return (frame_sum / frame_count).round().astype(np.uint8), face.apply_transform(transform)


def add_side_lighting(image, face, rng):
    """Return `image` as if lit from one side, with the shadow's edge near the nose of `face`."""
    rows, columns = np.ogrid[: image.shape[0], : image.shape[1]]
    angle = rng.choice([0, np.pi]) + rng.normal(0, 0.4)
    signed_distance = (
        (columns - face.points[2, 0]) * np.cos(angle) + (rows - face.points[2, 1]) * np.sin(angle)
    ) / face.size
    ambient = rng.uniform(0.03, 0.4)
    illumination = (
        ambient + (1 - ambient) * (1 + np.tanh((signed_distance + rng.normal(0, 0.06)) / rng.uniform(0.04, 0.3))) / 2
    )
    if rng.uniform() < 0.5:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)
    relit_image = (255 * np.linspace(0, 1, 256) ** rng.uniform(0.9, 1.6))[image] * (
        rng.uniform(0.7, 1.4) * illumination
    )[..., None]
    return (relit_image + rng.normal(0, 1.5, (*illumination.shape, 1))).clip(0, 255).astype(np.uint8)
