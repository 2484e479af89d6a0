"""The face detectors: YuNet and dlib's HOG detector."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.inference.loader import NetworkLoader, load_network
from edgeface.inference.onnx_model import Network, create_yunet_model
from edgeface.inference.packs import Pack
from edgeface.inference.weights import fetch_weights
from edgeface.vision.face import Face, compute_intersection_over_minimum

DEFAULT_MIN_CONFIDENCE = 0.4


class Detector(Protocol):
    """A face detector that outputs five landmarks, and the input scales at which it works best."""

    layout: Array  # Positions (5 x 2) of its landmarks in the standard aligned face.
    scan_scale: float  # The smallest frame scale at which it still detects faces that are large enough to recognise.
    max_scale: float  # The largest useful input scale, which is used for photos and small frames.
    region_input_side: int  # Side of its input in region detection, in pixels.
    needs_landmark_correction: bool  # Whether the aligner's corrections improve its landmarks.

    def detect(self, images: Sequence[Image], min_confidence: float = DEFAULT_MIN_CONFIDENCE) -> list[list[Face]]:
        """Return the faces in each of `images`, most confident first. The images must all have the same size."""


class YuNet:
    """The YuNet detector. Its landmarks are the eyes, the nose tip and the mouth corners."""

    layout = np.array([[38.29, 51.70], [73.53, 51.50], [56.03, 71.74], [41.55, 92.37], [70.73, 92.20]])
    scan_scale = 4 / 15
    max_scale = 1.0
    region_input_side = 128
    needs_landmark_correction = True
    _VOTE_OVERLAP = 0.7  # A box that overlaps the most confident box by more than this is averaged with it.
    _VOTE_EXPONENT = 8  # A box's voting weight is its confidence raised to this power.
    _SUPPRESSION_OVERLAP = 0.55  # A box that overlaps the most confident box by more than this is suppressed.

    def __init__(self, network: Network) -> None:
        self._network = network

    def detect(self, images: Sequence[Image], min_confidence: float = DEFAULT_MIN_CONFIDENCE) -> list[list[Face]]:
        bottom_padding, right_padding = (-side % 32 for side in images[0].shape[:2])
        if bottom_padding or right_padding:
            images = [
                cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT) for image in images
            ]
        class_scores, objectness, boxes, points = self._network.run(images)
        boxes, points = boxes.reshape(len(images), -1, 4), points.reshape(len(images), -1, 10)
        confidences = np.sqrt(class_scores * objectness)
        anchors = _generate_anchors(*images[0].shape[:2])
        return [
            self._decode_outputs(anchors, min_confidence, *outputs)
            for outputs in zip(confidences, boxes, points, strict=True)
        ]

    def _decode_outputs(
        self, anchors: Array, min_confidence: float, confidences: Array, boxes: Array, points: Array
    ) -> list[Face]:
        """Convert one image's per-anchor outputs to faces, using non-maximum suppression with box voting."""
        indices = np.flatnonzero(confidences > min_confidence)
        if not indices.size:
            return []
        cells, strides, confidences = anchors[indices, :2], anchors[indices, 2:], confidences[indices]
        centers, half_sizes = (cells + boxes[indices, :2]) * strides, np.exp(boxes[indices, 2:]) * strides / 2
        boxes = np.hstack([centers - half_sizes, centers + half_sizes])
        points = ((points[indices].reshape(-1, 5, 2) + cells[:, None]) * strides[:, None]).reshape(-1, 10)
        faces = []
        while confidences[best_index := confidences.argmax()] > 0:
            # Several anchors detect each face. Their average has more stable landmarks than the best one alone.
            overlaps = compute_intersection_over_minimum(boxes[best_index], boxes)
            weights = np.where(overlaps > self._VOTE_OVERLAP, confidences**self._VOTE_EXPONENT, 0)
            weights /= weights.sum()
            faces.append(Face(weights @ boxes, (weights @ points).reshape(5, 2), float(confidences[best_index])))
            confidences = np.where(overlaps > self._SUPPRESSION_OVERLAP, 0, confidences)
        return faces


@lru_cache(maxsize=8)
def _generate_anchors(height: int, width: int) -> Array:
    """Return the (column, row, stride) of the anchor for each of YuNet's output rows."""
    grids = [(stride, np.mgrid[: height // stride, : width // stride].reshape(2, -1)) for stride in (8, 16, 32)]
    return np.vstack([np.column_stack([grid[1], grid[0], np.full(grid.shape[1], stride)]) for stride, grid in grids])


class HogDetector:
    """dlib's frontal face detector. Its landmarks are the eye centres, the nose base and the outer eye corners."""

    layout = np.array([[38.27, 51.57], [73.49, 51.57], [55.89, 78.81], [31.13, 51.07], [80.64, 51.05]])
    scan_scale = 1.0
    max_scale = 2.5
    region_input_side = 208
    needs_landmark_correction = False
    _MIN_SVM_MARGIN = -0.3  # This admits weak detections, but none so weak that `min_confidence` would apply.

    def __init__(self, path: Path, sha256: str) -> None:
        self._box_detector, self._landmark_predictor, self._lock = _load_hog(path, sha256)

    def detect(self, images: Sequence[Image], min_confidence: float = DEFAULT_MIN_CONFIDENCE) -> list[list[Face]]:
        return [self._detect_in_grayscale(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)) for image in images]

    def _detect_in_grayscale(self, gray: Array) -> list[Face]:
        with self._lock:
            boxes, margins, _ = self._box_detector.run(gray, 0, self._MIN_SVM_MARGIN)
        faces = []
        for box, margin in zip(boxes, margins, strict=True):
            parts = np.array([(part.x, part.y) for part in self._landmark_predictor(gray, box).parts()], float)
            eye_centers: list[Array] = [parts[2:4].mean(axis=0), parts[:2].mean(axis=0)]
            points = np.vstack([eye_centers, parts[[4, 2, 0]]])
            confidence = 0.7 + 0.25 * np.tanh(1.5 * margin)  # Map the SVM margin to about YuNet's confidence scale.
            faces.append(Face(np.array([box.left(), box.top(), box.right(), box.bottom()], float), points, confidence))
        return faces


@lru_cache(maxsize=1)
def _load_hog(path: Path, sha256: str) -> "tuple[Any, Any, Lock]":
    """Load dlib's detector and landmark model once for successive jobs, with a lock, since the detector has state."""
    import dlib  # Imported here, so that a process that holds no model does not load it.

    return dlib.get_frontal_face_detector(), dlib.shape_predictor(str(path)), Lock()


def load_detector(pack: Pack, network_loader: NetworkLoader = load_network) -> Detector:
    """Load the pack's detector on the pack's device."""
    path = fetch_weights(pack, spec := pack.manifest.detector)
    return (
        YuNet(network_loader(create_yunet_model(path), pack.device))
        if spec.kind == "yunet"
        else HogDetector(path, spec.sha256)
    )
