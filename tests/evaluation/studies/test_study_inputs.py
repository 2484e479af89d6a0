"""Tests of the files that a study reads: the pairs list and the demographic groups."""

import numpy as np
import pytest

from edgeface import EdgefaceError
from edgeface.evaluation.scoring.demographic_groups import UNLISTED_GROUP, DemographicGroups
from edgeface.evaluation.scoring.score_statistics import NO_SCORE
from edgeface.evaluation.studies.pairs import compute_verification_result
from edgeface.evaluation.studies.pairs_file import PhotoPair, read_pairs

PAIRS_TEXT = "2\t1\nAnn\t1\t2\nAnn\t1\tZoë\t1\nZoë\t1\t2\nZoë\t2\tAnn\t12\n"


def write_file(directory, content):
    (directory / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / "file"


@pytest.mark.parametrize(
    "content",
    [
        PAIRS_TEXT,
        PAIRS_TEXT.replace("\t", "  "),
        "\ufeff" + PAIRS_TEXT.replace("\n", "\t\r\n\r\n"),
        PAIRS_TEXT.encode("utf-16"),
        PAIRS_TEXT.replace("\t", ","),
        PAIRS_TEXT[4:],
        "2\n" + PAIRS_TEXT[4:],
    ],
)
def test_pairs_file_accepts_common_encodings_delimiters_and_headers(tmp_path, content):
    assert read_pairs(write_file(tmp_path, content)) == [
        PhotoPair(("Ann", 1), ("Ann", 2), 0),
        PhotoPair(("Ann", 1), ("Zoë", 1), 0),
        PhotoPair(("Zoë", 1), ("Zoë", 2), 1),
        PhotoPair(("Zoë", 2), ("Ann", 12), 1),
    ]


def test_official_lfw_layout_gives_ten_consecutive_folds(tmp_path):
    pairs = read_pairs(write_file(tmp_path, "10\t300\n" + ("A\t1\t2\n" * 300 + "A\t1\tB\t1\n" * 300) * 10))
    assert [pair.fold for pair in pairs] == np.arange(10).repeat(600).tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "at least two pairs"),
        ("A 1 2\nA 1 3\n", "two of different people"),
        ("10 300\nA 1 2\n", "promises 6,000 pairs, but 1 follow"),
        ("0 0\n", "at least two pairs"),
        ("1 1\n\nA 1 two\n", "line 3: a pair is"),
        ("Ann Lee 1 2\n", "line 1: a pair is"),
    ],
)
def test_invalid_pairs_file_is_rejected(tmp_path, content, message):
    with pytest.raises(EdgefaceError, match=message):
        read_pairs(write_file(tmp_path, content))


def test_demographic_groups_are_assigned_only_from_groups_file(tmp_path, caplog):
    groups = DemographicGroups(
        write_file(tmp_path, "Person;Group\nAda Lovelace;Women\nada lovelace;old\n7;women \nBob;\n")
    )
    rates = groups.compute_rates({"hit": np.array([True, False, True, False])}, ["Ada_Lovelace", "007", "Bob", "Cy"])
    counts = {name: (group_rates["hit"].count, group_rates["hit"].of) for name, group_rates in rates.groups.items()}
    assert counts == {"Women": (1, 2), "old": (1, 1), UNLISTED_GROUP: (1, 2)}
    assert DemographicGroups(None).compute_rates({"hit": np.array([True])}, ["Bob"]).groups == {}
    with pytest.raises(EdgefaceError, match="none of these people"):
        groups.check_coverage(["Cy"])
    groups.check_coverage(["007", "Cy"])
    assert "no group for 1 of the people, such as 'Cy'" in caplog.text


def test_group_rates_count_only_pairs_within_group(tmp_path):
    groups = DemographicGroups(write_file(tmp_path, "person,group\na,x\nb,x\nc,y\n"))
    name_pairs, scores = ["aa", "ab", "ac", "cc"] * 2, np.array([0.9, 0.2, 0.1, 0.8, 0.9, 0.2, 0.1, NO_SCORE])
    result = compute_verification_result(
        scores,
        [
            PhotoPair((first_name, 1), (second_name, 2), index // 4)
            for index, (first_name, second_name) in enumerate(name_pairs)
        ],
        groups,
    )
    assert (result.fold_accuracies, result.standard_error) == ([1, 0.75], pytest.approx(0.125))
    x_rates, y_rates = result.rates.groups.values()
    assert [(rates["accuracy"].count, rates["accuracy"].of) for rates in (x_rates, y_rates)] == [(4, 4), (1, 2)]
    assert (x_rates["false_accepts_at_1%"].of, y_rates["false_accepts_at_1%"].value) == (2, None)
