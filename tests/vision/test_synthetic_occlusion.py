"""Tests of synthetic sunglasses and masks."""

import numpy as np
import pytest
from conftest import HOPPER
from hypothesis import given
from hypothesis import strategies as st

from edgeface.evaluation.studies.degradation import degrade_scene, extract_scene
from edgeface.vision.detectors import YuNet
from edgeface.vision.face import Face
from edgeface.vision.synthetic_occlusion import MASK_STYLES, SUNGLASSES_STYLES, add_mask, add_sunglasses

LAYOUT = YuNet.layout


def make_landmarks(scale, angle, center):
    """Return LAYOUT scaled, rotated by `angle` radians and translated to `center`."""
    points = ((LAYOUT - 56) @ [1, 1j]) * scale * np.exp(1j * angle)
    return np.column_stack([points.real, points.imag]) + center


@given(st.sampled_from(list(MASK_STYLES)), st.integers(0, 999), st.floats(0.5, 1.8), st.floats(-0.6, 0.6))
def test_occluder_covers_expected_landmarks_and_changes_no_other_pixels(purpose, seed, scale, angle):
    points, rng, original_image = make_landmarks(scale, angle, 110), np.random.default_rng(seed), HOPPER.copy()
    columns, rows = points.round().astype(int).T
    for (composite, occlusion), expected_coverage in [
        (add_sunglasses(HOPPER, points, purpose, rng), [True, True, False, False, False]),
        (add_mask(HOPPER, points, LAYOUT, purpose, rng), [False, False, True, True, True]),
    ]:
        assert (occlusion[rows, columns] > 0.5).tolist() == expected_coverage
        assert (composite[occlusion == 0] == HOPPER[occlusion == 0]).all()
        assert (composite[occlusion > 0.9] != HOPPER[occlusion > 0.9]).mean() > 0.5
    assert (original_image == HOPPER).all()


@pytest.mark.parametrize(("center", "is_visible"), [(0, True), (215, True), (900, False), (-900, False)])
def test_mask_is_clipped_to_image_bounds(center, is_visible):
    occlusion = add_mask(HOPPER, make_landmarks(1, 0, center) - [0, 30], LAYOUT, "testing", np.random.default_rng(0))[1]
    assert occlusion.any() == is_visible


@pytest.mark.parametrize("styles", [SUNGLASSES_STYLES, MASK_STYLES])
def test_styles_are_disjoint_between_purposes(styles):
    all_styles = [style for purpose_styles in styles.values() for style in purpose_styles.values()]
    assert len(set(all_styles)) == len(all_styles)


def test_covariates_have_documented_magnitudes_and_seed_determines_sunglasses():
    scene = extract_scene(HOPPER, Face(np.array([50.0, 50, 170, 170]), make_landmarks(1.2, 0.2, 110), 1), LAYOUT)
    assert scene[1].points[1] - scene[1].points[0] == pytest.approx([70.5, 0], abs=0.5)
    assert len(degrade_scene(*scene, LAYOUT, ["lowres"], 0)) / len(scene[0]) == pytest.approx(37 / 224, abs=0.001)
    assert degrade_scene(*scene, LAYOUT, ["dark"], 0).mean() == pytest.approx(0.15 * scene[0].mean(), rel=0.1)
    sunglasses_image, combined_image = (
        degrade_scene(*scene, LAYOUT, covariates, 3) for covariates in (["sunglasses"], ["sunglasses", "mask"])
    )
    assert np.abs(sunglasses_image[:175].astype(int) - combined_image[:175]).mean() < 0.3
    assert (degrade_scene(*scene, LAYOUT, ["sunglasses"], 4) != sunglasses_image).any()
