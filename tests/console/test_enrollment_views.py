"""Tests of uploads under a name that is in use, and of choosing a face in a group photo."""

import re

import pytest
from conftest import COLLINS, HOPPER, compose_frame, save_jpeg
from support.console_clients import OperatorClient, add_test_operators, create_http_client, start_console
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.galleries import identify_names

import edgeface
from edgeface.media.images import encode_jpeg
from edgeface.storage.validation import Terms

FAMILY_PHOTO = compose_frame((HOPPER, 20, 40), (COLLINS, 350, 20))


@pytest.fixture
def administrator(gallery):
    with start_console(add_test_operators(gallery)) as url, create_http_client(url) as http_client:
        yield OperatorClient(http_client, "ada")


def upload_photo(administrator, image, **fields):
    return administrator.post("/gallery/enrol", [("photos", ("a.jpg", encode_jpeg(image)))], **fields)


def choose_face(administrator, **fields):
    return administrator.post(
        "/gallery/choose-face", **administrator.get_hidden_fields("/gallery/choose-face"), **fields
    )


@pytest.mark.parametrize("image", [HOPPER, HOPPER[:, ::-1]], ids=["same photo", "new photo"])
def test_upload_under_existing_name_keeps_terms(gallery, administrator, image):
    edgeface.set_terms("hopper", gallery, case="1", reason="found", expires="2020-01-01")
    response = upload_photo(administrator, image, name="hopper", case="2", reason="missing", expires="2999-01-01")
    assert "hopper was already enrolled, and keeps their reason, expiry, case" in administrator.get_notice(response)
    assert edgeface.show_person("hopper", gallery).terms == Terms("found", None, "2020-01-01T00:00:00Z", "1")


def test_chosen_face_is_enrolled_with_submitted_terms(gallery, administrator, tmp_path):
    assert (
        upload_photo(administrator, FAMILY_PHOTO, name="Eileen", case="7").headers["location"] == "/gallery/choose-face"
    )
    assert administrator.get_notice(choose_face(administrator, face="2")) == "Photos added: 1."
    assert identify_names(save_jpeg(tmp_path / "probe.jpg", COLLINS), gallery) == ["Eileen"]
    assert edgeface.show_person("Eileen", gallery).case == "7"


def test_discarded_photo_is_neither_enrolled_nor_served(gallery, administrator):
    upload_photo(administrator, FAMILY_PHOTO, name="Eileen")
    page = administrator.get("/gallery/choose-face").text
    crop_urls = [url.replace("&amp;", "&") for url in re.findall(r'src="(/gallery/choose-face/[^"]+)"', page)]
    assert [administrator.get(url).status_code for url in crop_urls] == [200, 200]
    choose_face(administrator)
    assert [administrator.get(url).status_code for url in crop_urls] == [404, 404]
    assert [person.name for person in edgeface.list_people(gallery)] == ["hopper"]


def test_chosen_face_does_not_restore_erased_person(gallery, administrator):
    upload_photo(administrator, FAMILY_PHOTO, name="hopper")
    edgeface.remove_people("hopper", gallery)
    assert (choose_face(administrator, face="1").status_code, edgeface.list_people(gallery)) == (404, [])


def test_chosen_face_follows_rename(gallery, administrator):
    upload_photo(administrator, FAMILY_PHOTO, name="hopper")
    edgeface.rename_person("hopper", "Grace", gallery)
    assert administrator.get_notice(choose_face(administrator, face="1")) == "Photos added: 1."
    assert [person.name for person in edgeface.list_people(gallery)] == ["Grace"]


def test_checkbox_offers_choice_in_unambiguous_photo(gallery, administrator):
    response = upload_photo(administrator, COLLINS, name="Eileen", choose_face="on")
    assert (response.headers["location"], len(edgeface.list_people(gallery))) == ("/gallery/choose-face", 1)


@pytest.mark.parametrize("face", ["0", "3", "x"])
def test_invalid_face_number_is_rejected(administrator, face):
    upload_photo(administrator, FAMILY_PHOTO, name="Eileen")
    assert choose_face(administrator, face=face).status_code == 404
