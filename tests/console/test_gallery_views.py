"""Tests of enrolling, editing and removing people in the console."""

import re
import resource
import subprocess

import pytest
from conftest import COLLINS, EDGEFACE_COMMAND, HOPPER, save_jpeg
from support.console_clients import OperatorClient, add_photo, add_test_operators, create_http_client, start_console
from support.console_fixtures import ANN, get_person_url
from support.console_fixtures import client_factory as client_factory
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.console_fixtures import store as store
from support.database import execute_sql
from support.loopback_cameras import start_process

import edgeface
from edgeface import EdgefaceError
from edgeface.api import console as api
from edgeface.api.gallery import list_people
from edgeface.common.errors import UsageError
from edgeface.gallery import person_updates
from edgeface.media.images import encode_jpeg
from edgeface.storage.validation import Terms


def test_upload_gets_the_same_checks_as_the_enroll_command(gallery):
    mirrored_jpeg = encode_jpeg(HOPPER[:, ::-1])
    with start_console(add_test_operators(gallery)) as url, create_http_client(url) as web_client:
        ada = OperatorClient(web_client, "ada")
        error_response = ada.post("/gallery/enrol", [("photos", ("notes.jpg", b"text"))], name="Twin", reason="kept")
        assert (error_response.status_code, 'value="kept"' in error_response.text) == (400, True)
        assert ">notes.jpg: the file is damaged" in error_response.text
        held_response = ada.post(
            "/gallery/enrol", [("photos", ("../../x.jpg", mirrored_jpeg))], name="Twin", expires="2999-01-01"
        )
        assert (
            ">x.jpg: held out of matching, because it matches hopper.<"
            in ada.get(held_response.headers["location"]).text
        )
        person = list_people(gallery)[0]
        assert (person.matched, person.expires, person.photos[0].file) == (False, "2999-01-01T00:00:00Z", "x.jpg")
        page_url = f"/gallery/person?id={person.id}"
        ada.post("/gallery/accept", **ada.get_hidden_fields(page_url))
        assert list_people(gallery)[0].matched
        ada.post("/gallery/terms", **ada.get_hidden_fields(page_url), expires="2020-01-01")
        assert list_people(gallery)[0].expired
        assert re.findall(r'<li id="row-(\w+)"', ada.get("/gallery?q=TW").text) == [person.id]
        assert [
            ada.post("/gallery/remove", **ada.get_hidden_fields(page_url), sure=confirmation).status_code
            for confirmation in ("", "on")
        ] == [400, 303]
    logged_actions = [(record.actor, record.action) for record in api.audit_log(gallery, person="Twin")]
    assert logged_actions == [("ada", action) for action in ("enrol", "accept", "terms", "remove")]


def test_accepting_photo_of_expired_person_warns_of_the_expiry(store, client_factory):
    add_photo(store, "Bob", "held.jpg", "differs")
    person_updates.set_terms(store, ["Bob"], Terms(expires="2020-01-01T00:00:00Z"))
    ada = client_factory("ada")
    notice_text = ada.get_notice(ada.post("/gallery/accept", **ada.get_hidden_fields(get_person_url(store, "Bob"))))
    assert notice_text.startswith(
        "The photo is accepted. Bob expired at 2020-01-01 00:00:00 UTC, and is not searched for"
    )


@pytest.mark.parametrize("is_checked", [True, False])
def test_removal_erases_matching_photo_under_another_name_only_if_checked(store, client_factory, is_checked):
    photo_sha256, ada = add_photo(store, ANN, "bob-at-home.jpg", "resembles", "Bob"), client_factory("ada")
    page_url = get_person_url(store, "Bob")
    assert "Also erase <bdi>bob-at-home.jpg" in ada.get(page_url).text
    notice_text = ada.get_notice(
        ada.post("/gallery/remove", **ada.get_hidden_fields(page_url), sure="on", also=[photo_sha256] * is_checked)
    )
    assert ("is still held under" in notice_text, b"bob-at-home" in store.path.read_bytes()) == (
        not is_checked,
        not is_checked,
    )
    assert [(person.name, len(person.photos)) for person in list_people(store.path)] == [(ANN, 2 - is_checked)]


def test_upload_enrolls_into_empty_gallery_and_held_upload_defers_its_terms(tmp_path):
    with pytest.raises(UsageError, match="12 to"):
        api.add_operator("ada", "short", path := tmp_path / "new.db")
    assert not path.exists()
    with start_console(path, pack="dlib") as url, create_http_client(url) as web_client:
        add_test_operators(path)
        ada, hopper_upload, collins_upload = (
            OperatorClient(web_client, "ada"),
            *([("photos", ("a.jpg", encode_jpeg(image)))] for image in (HOPPER, COLLINS)),
        )
        notice_text = ada.get_notice(
            ada.post("/gallery/enrol", hopper_upload, name="Grace", reason="first", expires="2020-01-01")
        )
        assert notice_text.startswith("Photos added: 1. Grace expired at 2020-01-01")
        assert "held out of matching" in ada.get_notice(
            ada.post("/gallery/enrol", collins_upload, name="Grace", reason="x", expires="2999-01-01")
        )
        (grace,) = list_people(path)
        assert (grace.reason, grace.expired, len(grace.photos)) == ("first", True, 2)
        page_url = f"/gallery/person?id={grace.id}"
        ada.post(
            "/gallery/terms",
            **ada.get_hidden_fields(page_url),
            reason="first",
            source="the family",
            expires="2020-01-01",
        )
        assert "Accepting it sets the reason to “x” and the expiry to 2999-01-01" in ada.get(page_url).text
        ada.post("/gallery/accept", **ada.get_hidden_fields(page_url) | {"photo": grace.photos[1].sha256})
    with pytest.raises(EdgefaceError, match="made with the dlib pack"):
        edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), path, pack="sface")
    assert [(person.reason, person.source, person.matched) for person in list_people(path)] == [
        ("x", "the family", True)
    ]


def test_upload_on_full_disk_reports_error_and_leaves_gallery_unchanged(gallery):
    command = [*EDGEFACE_COMMAND, "console", "--gallery", add_test_operators(gallery), "--port", 0]
    jpeg, initial_people = encode_jpeg(COLLINS), list_people(gallery)
    with (
        start_process(command, stderr=subprocess.PIPE, text=True) as process,
        create_http_client(next(line for line in process.stderr if "http://" in line).split()[-1]) as web_client,
    ):
        ada = OperatorClient(web_client, "ada")
        # The limits fail, in turn, the server's spooling of a large upload, the view's copy, and the gallery write.
        for max_file_bytes, content in ((0, bytes(2**21)), (2048, jpeg), (len(jpeg), jpeg)):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
            response = ada.post("/gallery/enrol", [("photos", ("a.jpg", content))], name="Eileen")
            assert response.status_code == 409
            assert re.search("could not store the upload|disk", ada.get_notice(response))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert list_people(gallery) == initial_people
        assert (
            ada.get_notice(ada.post("/gallery/enrol", [("photos", ("a.jpg", jpeg))], name="Eileen"))
            == "Photos added: 1."
        )


def test_upload_with_missing_pack_manifest_reports_error_without_cli_advice(store, client_factory, tmp_path):
    execute_sql(store.path, "UPDATE gallery SET manifest = ?", str(missing_path := tmp_path / "site.toml"))
    ada = client_factory("ada")
    notice_text = ada.get_notice(ada.post("/gallery/enrol", [("photos", ("a.jpg", encode_jpeg(HOPPER)))], name="Grace"))
    assert (notice_text.startswith("Nothing was enrolled"), notice_text.endswith(f"{missing_path} is gone.")) == (
        True,
        True,
    )
