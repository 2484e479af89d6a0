"""Tests of updating people's names and terms, and of rejecting invalid updates."""

import json
import time
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from conftest import HOPPER, run_cli, save_jpeg
from support.galleries import list_searchable_names, make_portrait
from support.galleries import three_person_gallery as three_person_gallery

import edgeface
from edgeface import EdgefaceError
from edgeface.api import gallery as api
from edgeface.storage.database import Gallery


def test_expiry_stops_matching_and_changes_templates_version_without_write(three_person_gallery):
    api.set_terms(
        "Bob", three_person_gallery, expires=datetime.now(timezone(timedelta(hours=-8))) + timedelta(seconds=1.6)
    )
    with closing(Gallery(three_person_gallery)) as gallery:
        original_version, people = gallery.get_templates_version(), gallery.load_templates().person_names
        assert "Bob" in people
        while gallery.get_templates_version() == original_version:
            time.sleep(0.05)
        assert "Bob" not in gallery.load_templates().person_names
    api.set_terms("Bob", three_person_gallery, expires="never")
    api.set_terms("Ann", three_person_gallery, expires="2020-01-01")
    assert api.remove_people([], three_person_gallery, expired=True) == ["Ann"]
    assert set(list_searchable_names(three_person_gallery)) == {"Bob", "Zoë"}


def test_reenrollment_updates_only_specified_terms(tmp_path, gallery, caplog):
    photo = save_jpeg(tmp_path / "hopper.jpg", HOPPER)
    edgeface.enroll(photo, gallery, source="case 12", expires="2020-01-01T02:00+02:00")
    edgeface.enroll(photo, gallery, reason="witness")
    person = api.show_person("hopper", gallery)
    assert (person.reason, person.source, person.expires) == ("witness", "case 12", "2020-01-01T00:00:00Z")
    assert (list_searchable_names(gallery), caplog.text.count("hopper expired")) == ([], 2)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda path: api.remove_people(["Ann", "bob"], path), "nobody is enrolled as 'bob'; did you mean 'Bob'"),
        (lambda path: api.remove_photos("Ann", "1", path), "Ann has no photo '1'"),
        (lambda path: api.rename_person("Ann", "Zoe\u0308 ", path), "already enrolled as 'Zoë'"),
        (lambda path: api.rename_person("Ann", "x" * 256, path), "the limit is 255"),
        (lambda path: api.rename_person("Ann", "a\nb", path), "control characters"),
        (lambda path: api.set_terms("Ann", path, expires="01/02/2030"), "--expires takes a date"),
        (lambda path: api.accept_photos("Ann", path), "no held photos"),
        (lambda path: api.export_people(path, path), "never overwrites"),
    ],
)
def test_rejected_operation_leaves_file_unmodified(three_person_gallery, operation, message):
    original_bytes = three_person_gallery.read_bytes()
    with pytest.raises(EdgefaceError, match=message):
        operation(three_person_gallery)
    assert three_person_gallery.read_bytes() == original_bytes


def test_gallery_commands_print_names_verbatim(tmp_path, three_person_gallery):
    assert run_cli("gallery", "rename", "Ann", "[bold]Ann Lee", "--gallery", three_person_gallery).returncode == 0
    assert "[bold]Ann Lee" in run_cli("gallery", "list", "--gallery", three_person_gallery).stdout
    person = json.loads(
        run_cli(
            "gallery", "show", "Bob", "--json", "--save", tmp_path / "bob", "--gallery", three_person_gallery
        ).stdout
    )
    saved_jpeg = (tmp_path / "bob" / f"{person['photos'][0]['sha256'][:12]}.jpg").read_bytes()
    assert (person["matched"], saved_jpeg) == (True, make_portrait("Bob", "Bob").region_jpeg)
    assert run_cli("gallery", "remove", "--gallery", three_person_gallery).returncode == 2
