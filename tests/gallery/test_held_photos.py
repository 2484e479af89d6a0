"""Tests of photos that are held out of matching because they may be mislabelled."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import HOPPER, run_cli, save_jpeg
from hypothesis import given
from hypothesis import strategies as st
from support.galleries import (
    CALIBRATION,
    create_rng,
    enroll_portraits,
    identify_names,
    list_searchable_names,
    make_portrait,
)
from support.galleries import three_person_gallery as three_person_gallery
from support.legacy_schemas import copy_to_schema_v1

import edgeface
from edgeface import EdgefaceError
from edgeface.api import gallery as api
from edgeface.common.arrays import normalize_vectors
from edgeface.gallery.mislabels import MislabelDetector


@pytest.mark.parametrize(
    ("trusted_codes", "new_codes", "expected_holds"),
    [
        # Each code is a photo's label followed by its true identity.
        # `expected_holds` maps each held code to the label that it resembles, or to None if it is an outlier.
        ("", "Aa Aa Bb Cc", {}),
        ("Aa", "Ba", {"Ba": "A"}),
        ("Aa", "Ax Aa", {"Ax": None}),
        ("Aa", "Ax Ax Ax", {"Ax": None}),
        ("Aa Bb", "Ab", {"Ab": "B"}),
        ("", "Aa Ba", {"Aa": "B", "Ba": "A"}),
        ("", "Aa Aa Ba", {"Ba": "A"}),
        ("", "Aa Aa Ba Ba", {"Aa": "B", "Ba": "A"}),
        ("", "Aa Ax", {"Aa": None, "Ax": None}),
        ("", "Aa Aa Aa Ax Ax", {"Ax": None}),
        ("", "Aa Aa Ax Ax", {"Aa": None, "Ax": None}),
        ("", "Aa Bb Ba", {"Ba": "A"}),
        ("", "Aa Aa Ab Bb Bb Ba", {"Ab": "B", "Ba": "A"}),
    ],
)
@given(rng=st.randoms())
def test_mislabels_are_detected_regardless_of_photo_order(trusted_codes, new_codes, expected_holds, rng):
    photos = [(code, True) for code in trusted_codes.split()] + [(code, False) for code in new_codes.split()]
    rng.shuffle(photos)
    codes, trusted_flags = zip(*photos, strict=True)
    identity_vectors = np.array([create_rng(code[1]).normal(size=128) for code in codes])
    embeddings = normalize_vectors(
        identity_vectors + 0.5 * np.random.default_rng(0).normal(size=identity_vectors.shape)
    )
    detector = MislabelDetector(
        [code[0] for code in codes], np.full(len(codes), 0.8), embeddings, np.array(trusted_flags), CALIBRATION
    )
    expected = {
        row: expected_holds[code] for row, code in enumerate(codes) if code in expected_holds and not trusted_flags[row]
    }
    assert {row: mislabel.similar_person for row, mislabel in detector.find_mislabels().items()} == expected


def test_held_photo_is_not_matched_until_accepted(tmp_path, gallery):
    probe = save_jpeg(tmp_path / "photos" / "-twin's.jpg", HOPPER[:, ::-1])
    result = run_cli("enroll", probe, "--gallery", gallery, "--reason", "[red]missing")
    assert result.returncode == 1
    assert "held out of matching, because it matches hopper" in result.stderr
    second_result = edgeface.enroll(probe, gallery)
    assert (second_result.added, second_result.unchanged, second_result.held, len(second_result.problems)) == (
        0,
        0,
        1,
        1,
    )
    assert identify_names(probe, gallery) == ["hopper"]
    suggested_arguments = result.stderr.partition("run: edgeface ")[2]
    subprocess.run(f"{sys.executable} -m edgeface {suggested_arguments}", shell=True, check=True)
    assert list_searchable_names(gallery) == ["-twin's", "hopper"]
    assert api.check_gallery(gallery).problems == []
    assert api.show_person("-twin's", gallery).reason == "[red]missing"


def test_only_the_selected_held_photo_is_accepted(three_person_gallery):
    enroll_portraits(
        three_person_gallery, selected_photo := make_portrait("Ann", "Ann in a mask"), make_portrait("Ann", "Bob")
    )
    with pytest.raises(EdgefaceError, match="2 held photos; choose"):
        api.accept_photos("Ann", three_person_gallery)
    api.accept_photos("Ann", three_person_gallery, photos=selected_photo.sha256[:12])
    assert [(photo.held, photo.rival) for photo in api.show_person("Ann", three_person_gallery).photos[2:]] == [
        (None, None),
        ("resembles", "Bob"),
    ]
    assert list_searchable_names(three_person_gallery).count("Ann") == 3


def test_check_reports_mislabels_in_format_1_gallery(tmp_path, three_person_gallery):
    enroll_portraits(three_person_gallery, make_portrait("Mallory", "Ann"))
    (problem,) = api.check_gallery(copy_to_schema_v1(three_person_gallery, tmp_path / "old.db")).problems
    assert problem.startswith("Mallory")
    assert "in use, though it matches Ann" in problem
