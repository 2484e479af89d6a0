"""Tests of how `enroll` infers each photo's person from file and directory names."""

import pytest
from conftest import COLLINS, HOPPER, run_cli, save_jpeg

import edgeface
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.gallery.label_inference import infer_photo_labels
from edgeface.media.images import read_photo

GENERIC_FILE_STEMS = [
    *("1", "02", "0001", "1 (2)", "IMG_0042", "IMG_E0042 copy", "IMG-20240105-WA0003", "DSC01234", "_DSC0001"),
    *("PXL_20240105_101112345.PORTRAIT", "20240105_101112", "2024-01-05 10.11.12", "photo", "photo (2)", "image1"),
    *("WhatsApp Image 2024-01-05 at 10.11.12", "Screenshot from 2024-01-05", "front", "Profile", "left_side-2"),
]
NAMES = ["p0001", "n000123", "p0001234", "train-10", "g01", "10423", "ID1234", "12-345", "signer-a", "Imogen", "李明"]
NAMES += ["Alan Turing", "Picasso", "Ann Front", "person1", "Win Myint"]


def create_photo_directory(directory, *stems):
    """Create an empty `directory`/<stem>.jpg for each of `stems`, and return `directory`."""
    for stem in stems:
        (directory / stem).parent.mkdir(parents=True, exist_ok=True)
        (directory / f"{stem}.jpg").touch()
    return directory


def infer_names(root, name=None):
    return [person for person, _ in infer_photo_labels(root, name)[0]]


@pytest.mark.parametrize("stem", GENERIC_FILE_STEMS)
def test_generic_file_name_is_never_used_as_person_name(tmp_path, stem):
    for root in (directory := create_photo_directory(tmp_path / "Anna Adams", stem), directory / f"{stem}.jpg"):
        assert infer_names(root) == ["Anna Adams"]
    for root in (directory := create_photo_directory(tmp_path / "photos", stem), directory / f"{stem}.jpg"):
        with pytest.raises(EdgefaceError, match=r"does not say whose photo it is.*--name"):
            infer_names(root)
        assert infer_names(root, " Anna ") == ["Anna"]


@pytest.mark.parametrize("directory_name", ["photos", "Acme Holdings", "train"])
def test_names_and_ids_are_person_labels_in_any_directory(tmp_path, directory_name):
    assert sorted(infer_names(create_photo_directory(tmp_path / directory_name, *NAMES, "7", "1/1"))) == sorted(
        [*NAMES, "7", "1"]
    )
    for name in NAMES:
        assert infer_names(tmp_path / directory_name / f"{name}.jpg") == [name]


@pytest.mark.parametrize(
    "directory_name", ["DCIM", "100CANON", "Camera Roll", "New Folder", "Missing Persons", "Case 12"]
)
def test_generic_directory_name_is_not_used_as_person_name(tmp_path, directory_name):
    with pytest.raises(EdgefaceError, match="nothing was enrolled"):
        infer_names(create_photo_directory(tmp_path / directory_name, "1", "2"))


def test_variants_of_directory_name_are_labeled_with_directory_name(tmp_path, monkeypatch):
    monkeypatch.chdir(
        create_photo_directory(tmp_path / "Anna Adams", "Anna_Adams_0001", "Anna Adams", "anna adams front", "2")
    )
    assert infer_names(type(tmp_path)(".")) == ["Anna Adams"] * 4


@pytest.mark.parametrize(
    ("directory_name", "other_stem"), [("Anna Adams", "beach"), ("Anna Adams", "2019/a"), ("anna", "beach")]
)
def test_ambiguous_directory_is_rejected_entirely(tmp_path, directory_name, other_stem):
    with pytest.raises(EdgefaceError, match="nothing was enrolled"):
        infer_names(create_photo_directory(tmp_path / directory_name, "1", other_stem))


def test_only_the_unnamed_file_is_rejected_among_named_files(tmp_path):
    labeled_files, (problem,) = infer_photo_labels(
        create_photo_directory(tmp_path / "photos", "Ann/1", "Bob", "IMG_0001")
    )
    assert [person for person, _ in labeled_files] == ["Ann", "Bob"]
    assert "IMG_0001.jpg: the file's name does not say" in problem


def test_blank_name_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match="--name"):
        infer_names(create_photo_directory(tmp_path, "1"), " ")


def test_same_file_name_in_two_directories_enrolls_two_people(gallery, tmp_path):
    edgeface.remove_people("hopper", gallery)
    anna_directory = save_jpeg(tmp_path / "Anna Adams" / "1.jpg", COLLINS).parent
    assert edgeface.enroll(anna_directory, gallery, source="case 1").names == ["Anna Adams"]
    bea_directory = save_jpeg(tmp_path / "b" / "1.jpg", HOPPER).parent
    result = run_cli("enroll", bea_directory, "--gallery", gallery, "--source", "case 2", "--name", "[b]Bea")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "Added photos of 1 person: [b]Bea")
    people = [(person.name, person.source) for person in edgeface.list_people(gallery)]
    assert people == [("Anna Adams", "case 1"), ("[b]Bea", "case 2")]


def test_small_numbers_are_ids_only_if_faces_are_of_different_people(shared_directory, tmp_path):
    dataset = shared_directory / "data/poses"
    same_person_photos = (dataset / "probes/g01").glob("pitch+0_yaw*15.jpg")
    different_people_photos = sorted((dataset / "gallery").iterdir())[:3]
    for directory_name, photos in (
        ("anna", [*same_person_photos, different_people_photos[0]]),
        ("class", different_people_photos),
    ):
        for index, photo in enumerate(photos, 1):
            save_jpeg(tmp_path / directory_name / f"{index}.jpg", read_photo(photo))
    with pytest.raises(EdgefaceError, match="nothing was enrolled"):
        edgeface.enroll(tmp_path / "anna", tmp_path / "g.db", models=shared_directory / "models")
    assert not (tmp_path / "g.db").exists()
    assert edgeface.enroll(tmp_path / "class", tmp_path / "g.db", models=shared_directory / "models").names == [
        "1",
        "2",
        "3",
    ]
