"""Tracking a candidate from the frame of their best shot, and verifying their identity in each frame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.recognition.calibration import FusedEmbedding
from edgeface.recognition.face_verifier import FaceVerifier
from edgeface.tracking.follower import FaceFollower
from edgeface.vision.face import Face
from edgeface.vision.face_finder import FaceFinder, RegionOfInterest

_MAX_PROPOSAL_DISTANCE = 3  # A proposal must be within this many face sizes of the face's last position.
_MAX_SIZE_RATIO = 1.6  # A proposal may be larger or smaller than the last face by at most this factor.


@dataclass(frozen=True)
class CandidateObservation:
    """The face in one frame that is nearest to the candidate's last position."""

    box: Array
    is_verified: bool  # This is true if the face's embedding verifies it as the candidate's.
    neighbor_boxes: list[Array]  # These are the other faces that were detected in the same region.


def track_candidate(
    finder: FaceFinder,
    verifier: FaceVerifier,
    reference: FusedEmbedding,
    initial_face: Face,
    images: Iterable[Image],
    frame_interval: float,
) -> Iterator[CandidateObservation | None]:
    """Yield an observation, or None, for each of `images`, which run forwards or backwards from `initial_face`."""
    follower, region = FaceFollower(finder), finder.compute_region(initial_face)
    follower.update_tracks(0, [initial_face])
    for step, image in enumerate(images, 1):
        time = step * frame_interval
        faces = follower.detect_faces(image, time) or finder.detect_in_regions(
            image, [region, *_find_fallback_regions(finder, image, region)]
        )
        faces.sort(key=lambda face: _compute_distance(face, region))
        follower.update_tracks(time, faces[:1])
        if not faces:
            yield None
            continue
        face, *neighbors = faces
        region = finder.compute_region(face)
        yield CandidateObservation(
            face.box, verifier.verify_face(reference, image, face), [neighbor.box for neighbor in neighbors]
        )


def _find_fallback_regions(finder: FaceFinder, image: Image, region: RegionOfInterest) -> list[RegionOfInterest]:
    """Scan `image` for a face that has moved out of `region`, and return at most one region for it."""
    proposals = [face for face in finder.scan(image) if 1 / _MAX_SIZE_RATIO < face.size / region.size < _MAX_SIZE_RATIO]
    nearby_proposals = sorted(
        (face for face in proposals if _compute_distance(face, region) < _MAX_PROPOSAL_DISTANCE),
        key=lambda face: _compute_distance(face, region),
    )
    return [finder.compute_region(face) for face in nearby_proposals[:1]]


def _compute_distance(face: Face, region: RegionOfInterest) -> float:
    """Return the distance between the centres of `face` and `region`, in units of `region.size`."""
    return float(np.hypot(*(face.center - region.center)) / region.size)
