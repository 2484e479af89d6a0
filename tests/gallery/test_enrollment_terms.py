"""Tests that a person's terms change only when a photo is accepted, or when they are set explicitly."""

from functools import partial

import pytest
from conftest import COLLINS, HOPPER, run_cli, save_jpeg
from support.database import execute_sql

import edgeface

ORIGINAL_TERMS = ("missing", "case 1", None)
PENDING_TERMS = ("wanted", "case 2", "2020-01-01T00:00:00Z")


def read_hopper_terms(gallery):
    person = edgeface.show_person("hopper", gallery)
    return person.reason, person.source, person.expires


def read_logged_term_changes(gallery):
    return [
        details for (details,) in execute_sql(gallery, "SELECT details FROM audit WHERE action = 'terms' ORDER BY id")
    ]


@pytest.fixture
def hopper_enroller(gallery, tmp_path):
    """A function that enrols an image as Hopper, who has ORIGINAL_TERMS and a held photo with PENDING_TERMS."""

    def enroll_as_hopper(image, **terms):
        return edgeface.enroll(save_jpeg(tmp_path / "photo.jpg", image), gallery, name="hopper", **terms)

    edgeface.set_terms("hopper", gallery, reason="missing", source="case 1")
    assert enroll_as_hopper(COLLINS, reason="wanted", source="case 2", expires="2020-01-01").held == 1
    return enroll_as_hopper


def test_terms_of_held_photo_are_pending_until_accepted(gallery, hopper_enroller, caplog):
    assert (read_hopper_terms(gallery), len(read_logged_term_changes(gallery))) == (ORIGINAL_TERMS, 1)
    assert hopper_enroller(COLLINS, source="case 3").held == 1
    assert (read_hopper_terms(gallery), len(read_logged_term_changes(gallery))) == (ORIGINAL_TERMS, 1)
    assert "hopper keeps their case, reason, source and expiry" in caplog.text
    assert "The expiry 2020-01-01T00:00:00Z has passed" in caplog.text
    assert (
        "would change the reason from missing to wanted"
        in run_cli("gallery", "show", "hopper", "--gallery", gallery).stdout
    )
    result = run_cli("gallery", "accept", "hopper", "--gallery", gallery)
    assert "the source from case 1 to case 3" in result.stdout
    assert "hopper expired" in result.stderr
    assert read_hopper_terms(gallery) == ("wanted", "case 3", PENDING_TERMS[2])


@pytest.mark.parametrize("update_method", ["set", "new photo", "same photo"])
def test_accepting_photo_does_not_revert_later_update(gallery, hopper_enroller, update_method):
    updaters = {
        "set": partial(edgeface.set_terms, "hopper", gallery),
        "new photo": partial(hopper_enroller, HOPPER[:, ::-1]),
    }
    updaters.get(update_method, partial(hopper_enroller, HOPPER))(reason="found", expires="never")
    assert read_hopper_terms(gallery) == ("found", "case 1", None)
    edgeface.accept_photos("hopper", gallery)
    assert read_hopper_terms(gallery) == ("found", "case 2", None)
    assert read_logged_term_changes(gallery)[1:] == ['{"changed": ["reason"]}', '{"changed": ["source"]}']


def test_removing_photo_erases_its_pending_terms(gallery, hopper_enroller):
    edgeface.remove_photos("hopper", "photo.jpg", gallery)
    assert read_hopper_terms(gallery) == ORIGINAL_TERMS
    assert b"case 2" not in gallery.read_bytes()


def test_audit_log_records_only_changed_terms_per_person(gallery, tmp_path):
    edgeface.enroll(
        save_jpeg(tmp_path / "photos" / "collins.jpg", COLLINS), gallery, reason="missing", expires="2999-01-01"
    )
    assert read_logged_term_changes(gallery) == []
    save_jpeg(tmp_path / "photos" / "hopper.jpg", HOPPER)
    edgeface.enroll(tmp_path / "photos", gallery, reason="missing", source="case 1", expires="2999-01-01")
    assert read_logged_term_changes(gallery) == [
        '{"changed": ["reason", "source", "expires"], "expires": "2999-01-01T00:00:00Z"}',
        '{"changed": ["source"]}',
    ]


def test_import_copies_pending_terms_only_for_new_people(gallery, hopper_enroller, tmp_path):
    edgeface.export_people(tmp_path / "export.db", gallery)
    edgeface.remove_photos("hopper", "photo.jpg", gallery)
    # A copy without the held photo. `gallery` itself would refuse the photo, because it was erased there.
    edgeface.export_people(existing_gallery := tmp_path / "existing.db", gallery)
    for target, expected_terms in ((existing_gallery, ORIGINAL_TERMS), (tmp_path / "new.db", PENDING_TERMS)):
        assert edgeface.import_people(tmp_path / "export.db", target).held == 1
        assert read_hopper_terms(target) == ORIGINAL_TERMS
        edgeface.accept_photos("hopper", target)
        assert read_hopper_terms(target) == expected_terms


@pytest.mark.parametrize("corrupt_json", ["{", "[]", '{"expires": "soon"}', '{"reason": 3}', '{"name": "x"}'])
def test_corrupt_pending_terms_are_ignored(gallery, hopper_enroller, corrupt_json):
    execute_sql(gallery, "UPDATE intake SET terms = ? WHERE held IS NOT NULL", corrupt_json)
    edgeface.accept_photos("hopper", gallery)
    assert read_hopper_terms(gallery) == ORIGINAL_TERMS


def test_enrolling_new_person_with_past_expiry_logs_warning(gallery, tmp_path, caplog):
    edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery, expires="2020-01-01")
    assert "collins expired at 2020-01-01T00:00:00Z, and is not matched" in caplog.text


def test_replacing_terms_by_enrollment_logs_old_and_new_values(gallery, hopper_enroller, caplog):
    hopper_enroller(HOPPER, reason="found")
    assert "hopper was already enrolled, and this changed the reason from missing to found." in caplog.text
