"""Contract tests for every backend. They run on each installed backend, and on fakes of the GPU backends.

To validate a device, set EDGEFACE_TEST_DEVICE to tensorrt or cuda. Only that backend then runs, and the tests fail if
it is missing.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, get_final_events, save_jpeg
from support import fake_nvidia

import edgeface
from edgeface.demo import write_clip
from edgeface.inference.devices import GPU_BACKENDS, use_device
from edgeface.inference.gpu import DeviceError, find_gpu
from edgeface.inference.gpu_libraries import describe_backend
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import load_detector
from edgeface.vision.embedder import Embedder

DEVICE_UNDER_TEST = os.environ.get("EDGEFACE_TEST_DEVICE")
MODELS_DIRECTORY = os.environ.get("EDGEFACE_MODELS")  # This is read at import, before conftest.py unsets it.
pytestmark = pytest.mark.timeout(3600)  # A small GPU may need minutes to build each engine.


def is_backend_available(backend):
    try:
        describe_backend(backend, find_gpu())
    except DeviceError:
        return False
    return True


def list_backends():
    """Return the backends to test. The prefix "stand-in" marks one that runs on `fake_nvidia`."""
    if DEVICE_UNDER_TEST:
        return [DEVICE_UNDER_TEST]
    return ["cpu", *filter(is_backend_available, GPU_BACKENDS), *(f"stand-in {backend}" for backend in GPU_BACKENDS)]


@pytest.fixture(scope="module")
def cpu_pack(request):
    if DEVICE_UNDER_TEST:
        assert MODELS_DIRECTORY, "set EDGEFACE_MODELS to a directory from `edgeface models fetch --to FOLDER`"
    return load_pack(
        "sface", MODELS_DIRECTORY if DEVICE_UNDER_TEST else request.getfixturevalue("shared_directory") / "models"
    )


@pytest.fixture(scope="module", params=list_backends())
def pack(request, cpu_pack, tmp_path_factory):
    """The sface pack, on each backend in turn."""
    *fake_prefix, device = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        if fake_prefix:
            fake_nvidia.install(patch, tmp_path_factory.mktemp("cache"), "10.3.0", cuda_provider=True)
        yield use_device(cpu_pack, device)


@pytest.fixture(scope="module")
def cpu_reference(cpu_pack):
    """A tuple of the CPU detector, six face crops, and their CPU embeddings."""
    cropper = FaceCropper(cpu_pack)
    crops = [cropper.crop_face(portrait, cropper.finder.detect_in_photo(portrait)[0]) for portrait in (HOPPER, COLLINS)]
    crops += [crops[0] // 5, cv2.blur(crops[1], (7, 7)), crops[1] // 20, np.full_like(crops[0], 255)]
    return cropper.finder.detector, crops, Embedder(cpu_pack).embed(crops)


def assert_same_faces(actual_detections, expected_detections):
    """Assert that each image's faces with confidence above 0.7 have matching confidences and landmarks."""
    for actual_faces, expected_faces in zip(actual_detections, expected_detections, strict=True):
        actual_faces, expected_faces = (
            sorted((face for face in faces if face.confidence > 0.7), key=lambda face: face.box[0])
            for faces in (actual_faces, expected_faces)
        )
        for actual_face, expected_face in zip(actual_faces, expected_faces, strict=True):
            assert actual_face.confidence == pytest.approx(expected_face.confidence, abs=0.01)
            np.testing.assert_allclose(actual_face.points, expected_face.points, atol=0.01 * expected_face.size)


def test_embeddings_match_the_cpu_at_any_batch_size(pack, cpu_reference):
    embedder, (_, crops, cpu_embeddings) = Embedder(pack), cpu_reference
    for batch_size in (1, embedder.batch_size + 2, 3):
        indices = np.arange(batch_size, 2 * batch_size) % len(crops)
        assert (embedder.embed([crops[index] for index in indices]) * cpu_embeddings[indices]).sum(
            axis=1
        ).min() >= 0.999


@pytest.mark.parametrize("size", [(250, 230), (640, 360), (257, 1000), (1920, 1920)])
def test_detections_match_the_cpu_at_any_image_size(pack, cpu_reference, size):
    image = compose_frame((HOPPER, size[0] - 225, size[1] - 225), size=size)
    detections = load_detector(pack).detect([image])
    assert detections[0][0].confidence > 0.7
    assert_same_faces(detections, cpu_reference[0].detect([image]))


def test_large_batch_returns_detections_for_the_correct_images(pack, cpu_reference):
    portrait = cv2.resize(COLLINS, (90, 90))
    images = [compose_frame(*[(portrait, index, 35 - index)] * (index % 4 > 0), size=(128, 128)) for index in range(35)]
    detections = load_detector(pack).detect(images)
    assert [bool(faces) for faces in detections] == [index % 4 > 0 for index in range(35)]
    assert_same_faces(detections, cpu_reference[0].detect(images))
    assert load_detector(pack).detect([np.zeros((1, 1, 3), np.uint8)]) == [[]]


def test_concurrent_threads_receive_the_results_of_their_inputs(pack, cpu_reference):
    detector, embedder, (cpu_detector, crops, cpu_embeddings) = load_detector(pack), Embedder(pack), cpu_reference

    def detect_and_embed(index):
        image = compose_frame((HOPPER, 30 * index, 0), size=(230 + 30 * index, 230))
        return image, detector.detect([image]), embedder.embed([crops[index]])[0]

    with ThreadPoolExecutor(6) as pool:
        for index, (image, faces, embedding) in enumerate(list(pool.map(detect_and_embed, range(6)))):
            assert_same_faces(faces, cpu_detector.detect([image]))
            assert embedding @ cpu_embeddings[index] >= 0.999


def test_gallery_enrolled_on_the_cpu_gives_the_same_decisions(pack, tmp_path):
    photo, options = save_jpeg(tmp_path / "hopper.jpg", HOPPER), {"models": pack.models_directory}
    edgeface.enroll(photo, tmp_path / "g.db", device="cpu", **options)
    write_clip(
        tmp_path / "both.mp4",
        [compose_frame((HOPPER, 40 + offset, 50), (COLLINS, 380 - offset, 50)) for offset in range(10)],
    )
    # The fakes exist only in this process, so with them this also checks that no worker accesses the GPU.
    result = edgeface.replay(tmp_path / "both.mp4", tmp_path / "g.db", device=pack.device, **options)
    decisions = sorted(
        (event.decision, *(candidate.person for candidate in event.candidates)) for event in get_final_events(result)
    )
    assert (decisions, result.problems) == ([("candidate", "hopper"), ("unknown",)], [])
