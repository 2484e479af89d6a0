"""Tests of alignment, exposure normalisation, quality assessment and detection."""

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, save_jpeg
from hypothesis import given
from hypothesis import strategies as st

import edgeface
from edgeface.inference.packs import load_pack
from edgeface.vision.cropper import FaceCropper
from edgeface.vision.detectors import YuNet
from edgeface.vision.face import Face
from edgeface.vision.quality import assess_quality
from edgeface.vision.transforms import build_square_transform, fit_similarity, normalize_exposure, warp_crop


@given(st.floats(-180, 180), st.floats(0.1, 10), st.floats(-2000, 2000))
def test_fit_similarity_inverts_any_similarity_transform(angle, scale, shift):
    points = cv2.transform(YuNet.layout[None], cv2.getRotationMatrix2D((0, 0), angle, scale))[0] + shift
    np.testing.assert_allclose(
        cv2.transform(points[None], fit_similarity(points, YuNet.layout))[0], YuNet.layout, atol=1e-6
    )


@given(st.integers(100, 1500), st.integers(0, 799), st.integers(0, 599))
def test_crop_is_centered_on_requested_point_at_any_scale(extent, x, y):
    image = np.zeros((2000, 2000, 3), np.uint8)
    cv2.circle(image, (x + 600, y + 600), extent // 8, (255, 255, 255), -1)
    moments = cv2.moments(
        warp_crop(image, build_square_transform(np.array([x + 600, y + 600]), extent, 64), 64)[..., 0]
    )
    assert (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]) == pytest.approx((32, 32), abs=0.2)


def test_crop_outside_image_is_black():
    assert not warp_crop(HOPPER, build_square_transform(np.array([-900, 5000]), 600, 64), 64).any()


@pytest.fixture(scope="module")
def face_and_assessor():
    """The face in COLLINS, and a function that returns the quality of an (image, face) pair."""
    finder = FaceCropper(load_pack("dlib")).finder
    (face,) = finder.detect_in_photo(COLLINS)
    return face, lambda image, face: assess_quality(image, face, finder.detector.layout)[0]


def apply_defect(reason, face):
    """Return COLLINS and its `face`, degraded by the quality defect `reason`."""
    if reason == "small":
        return cv2.resize(COLLINS, None, fx=0.2, fy=0.2, interpolation=cv2.INTER_AREA), face.apply_transform(
            np.eye(2, 3) * 0.2
        )
    if reason == "blurred":
        return cv2.GaussianBlur(COLLINS, (0, 0), 7), face
    if reason == "exposure":
        return COLLINS // 40, face
    if reason == "turned":
        return COLLINS, Face(face.box, face.points + np.outer([0, 0, 1, 0, 0], [60, 0]), face.confidence)
    return COLLINS, Face(face.box, face.points, 0.6)


@pytest.mark.parametrize("reason", ["small", "blurred", "exposure", "turned", "landmarks"])
def test_defect_lowers_quality_and_is_reported_in_reasons(face_and_assessor, reason):
    face, get_quality = face_and_assessor
    clean_quality, degraded_quality = get_quality(COLLINS, face), get_quality(*apply_defect(reason, face))
    assert clean_quality.reasons == ()
    assert reason in degraded_quality.reasons
    assert degraded_quality.score < clean_quality.score / 2


def test_yunet_decoding_matches_opencv(shared_directory):
    pack = load_pack("sface", shared_directory / "models")
    image = cv2.copyMakeBorder(COLLINS, 0, 36, 0, 100, cv2.BORDER_CONSTANT)
    opencv_detector = cv2.FaceDetectorYN.create(
        str(pack.models_directory / pack.manifest.detector.file), "", image.shape[1::-1]
    )
    expected = opencv_detector.detect(np.ascontiguousarray(image[..., ::-1]))[1][0]
    blank_image_faces, (face,) = FaceCropper(pack).finder.detector.detect([image * 0, image])
    assert blank_image_faces == []
    assert face.confidence == pytest.approx(expected[14], abs=1e-3)
    # The tolerance allows for box voting, which OpenCV does not do.
    np.testing.assert_allclose(face.points, expected[4:14].reshape(5, 2), atol=0.05 * face.size)


@given(st.floats(0.2, 1), st.floats(0, 1))
def test_normalize_exposure_restores_brightness_and_contrast(gain, offset):
    face = cv2.resize(COLLINS[60:190, 60:190], (112, 112))
    result = normalize_exposure((gain * face + offset * (1 - gain) * 200).astype(np.uint8))
    assert result[37:75, 37:75].mean() > 105
    assert cv2.meanStdDev(result[28:84, 28:84])[1].mean() > 21
    assert np.corrcoef(result[28:84, 28:84, 1].ravel(), face[28:84, 28:84, 1].ravel())[0, 1] > 0.98


@pytest.mark.parametrize(("gain", "offset"), [(0.12, 0), (0.2, 150)])
def test_dark_or_low_contrast_photo_is_recognized(gallery_factory, tmp_path, gain, offset):
    photo = save_jpeg(tmp_path / "photo.jpg", (gain * HOPPER + offset).astype(np.uint8))
    assert edgeface.identify(photo, gallery_factory("sface")).events[0].candidates[0].person == "hopper"
