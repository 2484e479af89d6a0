"""Tests of enrolling real photos, and of opening and searching the resulting gallery."""

import unicodedata

import cv2
import numpy as np
import pytest
from conftest import COLLINS, HOPPER, compose_frame, run_cli, save_jpeg
from support.database import dump_without_audit_log, execute_sql
from support.galleries import list_searchable_names

import edgeface
from edgeface import EdgefaceError
from edgeface.gallery.extraction import NewPhoto, TemplateExtractor
from edgeface.inference.packs import load_pack


def test_enrollment_accepts_both_directory_layouts_and_is_idempotent(tmp_path):
    photo_directory, gallery = tmp_path / "photos", tmp_path / "new" / "g.db"
    save_jpeg(photo_directory / unicodedata.normalize("NFD", "Zoë O'Hara") / "1.JPG", HOPPER)
    save_jpeg(photo_directory / "Zoë O'Hara.jpg", HOPPER[:, ::-1])
    save_jpeg(photo_directory / "collins.jpg", COLLINS)
    save_jpeg(photo_directory / ".thumbnails" / "x.jpg", COLLINS)
    assert edgeface.enroll(photo_directory, gallery, pack="dlib") == edgeface.Enrolment(3, 0, 2, "dlib", [])
    original_bytes = gallery.read_bytes()
    assert edgeface.enroll(photo_directory, gallery) == edgeface.Enrolment(0, 3, 2, "dlib", [])
    assert gallery.read_bytes() == original_bytes
    assert execute_sql(gallery, "SELECT name FROM people ORDER BY name") == [("Zoë O'Hara",), ("collins",)]
    assert gallery.stat().st_mode & 0o777 == 0o600


def test_stored_region_contains_face_at_stored_box(gallery):
    ((region_jpeg, box_json),) = execute_sql(gallery, "SELECT region, box FROM photos")
    (gallery.parent / "region.jpg").write_bytes(region_jpeg)
    (event,) = edgeface.identify(gallery.parent / "region.jpg", gallery).events
    assert event.candidates[0].person == "hopper"
    assert event.box == pytest.approx([int(coordinate) for coordinate in box_json.strip("[]").split(",")], abs=15)


def test_invalid_photos_are_reported_and_valid_photos_are_enrolled(tmp_path, gallery):
    photo_directory = tmp_path / "photos"
    save_jpeg(photo_directory / "collins.jpg", COLLINS)
    save_jpeg(photo_directory / "wall.jpg", compose_frame())
    save_jpeg(photo_directory / "pair.jpg", compose_frame((COLLINS, 20, 20), (HOPPER, 350, 20)))
    save_jpeg(photo_directory / "impostor.jpg", HOPPER)
    for duplicate_stem in ("one", "other"):
        save_jpeg(photo_directory / f"{duplicate_stem}.jpg", COLLINS[:, ::-1])
    (photo_directory / "empty.jpg").touch()
    (photo_directory / "text.png").write_text("not a picture")
    result = run_cli("enroll", photo_directory, "--gallery", gallery)
    assert result.returncode == 1
    for message in (
        "wall.jpg: no face found",
        "pair.jpg: 2 faces",
        "impostor.jpg: this photo is already enrolled as hopper",
        "one.jpg: the same photo is also given as",
        "empty.jpg: the file is empty",
        "text.png: the file is damaged",
    ):
        assert message in result.stderr
    assert execute_sql(gallery, "SELECT name FROM people ORDER BY name") == [("collins",), ("hopper",)]


def test_gallery_rejects_incompatible_pack(dlib_gallery, clips):
    photo, original_bytes = save_jpeg(dlib_gallery.parent / "collins.jpg", COLLINS), dlib_gallery.read_bytes()
    for job, inputs in ((edgeface.enroll, photo), (edgeface.identify, photo), (edgeface.replay, clips)):
        with pytest.raises(edgeface.EdgefaceError, match="made with the dlib pack"):
            job(inputs, dlib_gallery, pack="sface")
    assert dlib_gallery.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 5", "format 5.*upgrade"),
        ("PRAGMA application_id = 0", "not an edgeface"),
        (None, "not a database"),
    ],
)
def test_unsupported_file_is_rejected_without_modification(gallery, statement, message):
    execute_sql(gallery, statement) if statement else gallery.write_text("a letter\n" * 99)
    original_bytes = gallery.read_bytes()
    with pytest.raises(edgeface.EdgefaceError, match=message):
        edgeface.enroll(save_jpeg(gallery.parent / "collins.jpg", COLLINS), gallery)
    assert gallery.read_bytes() == original_bytes


def test_search_does_not_create_missing_gallery(tmp_path, clips):
    with pytest.raises(edgeface.EdgefaceError, match="no such gallery"):
        edgeface.replay(clips, tmp_path / "typo.db")
    assert not list(tmp_path.iterdir())


def test_identify_returns_one_event_per_face_and_stores_no_sightings(any_gallery, tmp_path):
    save_jpeg(tmp_path / "in" / "both.jpg", compose_frame((HOPPER, 20, 20), (COLLINS, 350, 20)))
    save_jpeg(tmp_path / "in" / "wall.jpg", compose_frame())
    original_contents = dump_without_audit_log(any_gallery)
    result = edgeface.identify([tmp_path / "in", tmp_path / "gone.jpg"], any_gallery)
    left_event, right_event = sorted(result.events[:2], key=lambda event: event.box)
    assert (left_event.candidates[0].person, right_event.decision, right_event.candidates) == ("hopper", "unknown", ())
    assert [(event.decision, event.reasons) for event in result.events[2:]] == [("inconclusive", ("no_face",))]
    assert result.problems == [f"{tmp_path / 'gone.jpg'}: no such file or folder"]
    assert dump_without_audit_log(any_gallery) == original_contents


@pytest.mark.parametrize("variant", ["huge", "tight", "sideways"])
def test_identify_matches_large_tightly_cropped_and_exif_rotated_photos(any_gallery, tmp_path, variant):
    path = tmp_path / "photo.jpg"
    if variant == "sideways":
        from PIL import Image

        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(HOPPER)).save(path, exif=exif)
    else:
        save_jpeg(path, cv2.resize(HOPPER, (3000, 3000)) if variant == "huge" else HOPPER[45:185, 50:170])
    assert [
        candidate.person for event in edgeface.identify(path, any_gallery).events for candidate in event.candidates
    ] == ["hopper"]


def test_gallery_at_capacity_rejects_enrollment(tmp_path, gallery, monkeypatch):
    monkeypatch.setattr("edgeface.gallery.stored_photos.MAX_PHOTOS", 1)
    with pytest.raises(EdgefaceError, match="holds up to 1 photos, not 2"):
        edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
    assert list_searchable_names(gallery) == ["hopper"]


def test_dlib_results_are_identical_in_processes_and_threads(gallery_factory, tmp_path, monkeypatch):
    images = {"hopper": HOPPER, "wall": HOPPER * 0, "collins": COLLINS}
    jobs = [NewPhoto(name, save_jpeg(tmp_path / f"{name}.jpg", image), name) for name, image in images.items()]
    extractor, results = TemplateExtractor(load_pack("dlib")), []
    monkeypatch.setattr("edgeface.common.parallel.count_cores", lambda: 2)
    for threshold in (99, 1):
        monkeypatch.setattr("edgeface.common.parallel._MIN_PHOTOS_FOR_PROCESSES", threshold)
        photos = list(extractor.extract_all(jobs, 3, problems := [], None))
        events = edgeface.identify([job.path for job in jobs], gallery_factory("dlib")).events
        decisions = [(event.decision, event.box, event.candidates) for event in events]
        results.append(
            ([(photo.person, photo.region_jpeg, photo.template.to_columns()) for photo in photos], problems, decisions)
        )
    assert results[0] == results[1]
    assert results[0][1] == [f"{jobs[1].path}: no face found"]
    assert [event.decision for event in events] == ["candidate", "inconclusive", "unknown"]
