"""Tests of the console's queue, entry pages and exports, over HTTP."""

import hashlib
import json
import re

import pytest
from support.console_clients import (
    add_photo,
    create_synthetic_gallery,
    generate_noise_jpeg,
    record_sighting,
    submit_review,
)
from support.console_fixtures import ANN, get_person_url, list_route_requests
from support.console_fixtures import client_factory as client_factory
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.console_fixtures import store as store
from support.database import execute_sql

from edgeface.api import console as api
from edgeface.api.gallery import list_people
from edgeface.common.display_text import format_odds
from edgeface.gallery import person_updates
from edgeface.review import removal, retention
from edgeface.storage.validation import Terms


def test_responses_to_second_reviewer_do_not_depend_on_first_verdict(store, client_factory):
    ada, ben = client_factory("ada"), client_factory("ben")
    assert ben.submit_review(1, "same:2", "the left ear").status_code == 303
    assert "the left ear" in ben.get("/entries/1").text
    assert (ben.list_entry_ids(), ada.list_entry_ids()) == ([], [1])
    (record,) = api.audit_log(store.path, action="review")
    assert record.details.keys() == {"entry", "state", "seal", "note_seal"}

    def collect_responses():
        paths = [
            path for method, path in list_route_requests(store) if method == "GET" and path not in ("/stream", "/audit")
        ]
        paths += [f"/?show={option}" for option in re.findall(r'<option value="(\w+)"', ada.get("/").text)]
        paths += [
            "/audit?action=review",
            "/?show=all&person=Bob",
            f"/gallery/person?id={list_people(store.path)[1].id}",
        ]
        responses = [ada.get(path).content for path in paths]
        # The first reviewer's exports are included, because they could be passed to the second reviewer.
        for operator_client in (ada, ben):
            evidence = json.loads(operator_client.download_evidence(1)["evidence.json"])
            responses += [operator_client.export_queue_rows(), {**evidence, "export": None}]
        return responses

    initial_responses = collect_responses()
    assert "left ear" not in repr(initial_responses)
    execute_sql(store.path, "UPDATE reviews SET verdict = 'different', rank = NULL, note = 'no'")
    assert collect_responses() == initial_responses
    ada.submit_review(1, "different")
    assert [ada.export_queue_rows()[0][column] for column in ("state", "first_verdict", "first_note")] == [
        "rejected",
        "different",
        "no",
    ]


@pytest.mark.parametrize(
    ("measured_fpir", "expected_odds"), [(0.0001, "1 in 5,000"), (0.004, "&lt; 1 in 250"), (None, "&lt; 1 in 1,000")]
)
def test_displayed_odds_are_capped_at_the_measured_fpir(store, client_factory, measured_fpir, expected_odds):
    record_sighting(store, 2, ANN, measured_fpir=measured_fpir)
    ada = client_factory("ada")
    ada.submit_review(2, "same:1")
    assert f">{expected_odds}<" in ada.get("/entries/2").text


def test_responses_do_not_depend_on_scores_until_reviewer_submits_verdict(store, client_factory):
    record_sighting(store, 2, "Bob", final=False)
    record_sighting(
        store, 2, ANN
    )  # This withdraws entry 2, whose encounter's events now include the scores of entry 3.
    retention.set_retention_days(store, 1)  # With this period the retention page lists the entries.
    ada, ben = client_factory("ada"), client_factory("ben")
    ada.submit_review(1, "same:1")

    def collect_responses():
        paths = ["/", "/?show=all", "/?show=due", "/retention", "/entries/1", "/entries/2", "/entries/3"]
        responses = [ben.get(path, headers=headers).text for path in paths for headers in ({}, {"X-Refresh": ""})]
        responses.append(ben.post("/entries/1/review", verdict="unsure", evidence="old").text)
        bundles = [
            json.loads(ben.download_evidence(entry_id)["evidence.json"]) | {"export": None} for entry_id in (1, 2, 3)
        ]
        return [*responses, ben.export_queue_rows(), bundles]

    def get_odds_visibility(operator_client):
        """Return the set of booleans for whether entry 1's page, the queue, the CSV and the bundle show its odds."""
        page_visibility = [
            format_odds(0.0005) in operator_client.get(path).text for path in ("/entries/1", "/?show=all&person=Bob")
        ]
        top_match = json.loads(operator_client.download_evidence(1)["evidence.json"])["event"]["candidates"][0]
        return {
            *page_visibility,
            operator_client.export_queue_rows()[-1]["stranger_rate"] == "0.0005",
            top_match["fpir"] == 0.0005,
        }

    initial_responses = collect_responses()
    execute_sql(
        store.path,
        "UPDATE sightings SET event = json_set(event, '$.candidates[0].score', seq / 9.0,"
        " '$.candidates[0].fpir', 0.0005 / seq)",
    )
    assert collect_responses() == initial_responses
    assert (get_odds_visibility(ada), get_odds_visibility(ben)) == ({True}, {False})
    ada.post("/entries/1/retract")
    assert get_odds_visibility(ada) == {False}
    for reviewer in ("cy", "di"):
        submit_review(store, reviewer, "different")
    assert get_odds_visibility(ben) == {True}


def test_names_and_notes_are_escaped_in_html_and_csv(store, client_factory):
    ada, ben, note = client_factory("ada"), client_factory("ben"), '@SUM(1)\n</textarea><img src=x>";=2'
    record_sighting(store, 2, ANN, source="\t+cam<i>\udce9", mode="replay")
    error_response = ada.post("/entries/2/review", verdict="same:1", evidence="old", note=note)
    assert (error_response.status_code, "@SUM(1)\n&lt;/textarea&gt;" in error_response.text) == (409, True)
    ada.submit_review(2, "same:1", note)
    ben.submit_review(2, "same:1")
    for path in (
        "/?show=all",
        "/entries/2",
        "/gallery",
        "/audit",
        ada.get("/gallery/person", params={"name": ANN}).headers["location"],
    ):
        html = ada.get(path).text
        assert ("Ann &lt;b&gt;" in html, "<b>" in html, "<img src=x" in html, "cam<i>" in html) == (True, *[False] * 3)
    (row,) = ada.export_queue_rows("show=confirmed")
    assert (row["person"], row["first_note"], row["source"]) == (f"'{ANN}", f"'{note}", "'\t+cam<i>\\udce9")


def test_bundle_contains_evidence_and_is_audit_logged(store, client_factory):
    ada = client_factory("ada")
    files = ada.download_evidence(1)
    assert [files["looks/1.jpg"], files["looks/2.jpg"]] == [generate_noise_jpeg((1, 0)), generate_noise_jpeg((1, 1))]
    assert [content for name, content in files.items() if name.startswith("enrolled/")] == [
        generate_noise_jpeg(ANN, 256),
        generate_noise_jpeg("Bob", 256),
    ]
    checksums = {name: checksum for checksum, name in map(str.split, files.pop("SHA256SUMS").decode().splitlines())}
    assert checksums == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    evidence = json.loads(files["evidence.json"])
    assert (evidence["event"]["frame"], evidence["search"]["threshold"], evidence["export"]["by"]) == (30, 0.001, "ada")
    assert "out of focus" in evidence["warnings"][0]
    zip_bytes = ada.post("/entries/1/evidence.zip").content
    (record,) = api.audit_log(store.path, last=1)
    assert (record.actor, record.name, record.details["sha256"]) == ("ada", ANN, hashlib.sha256(zip_bytes).hexdigest())
    execute_sql(store.path, "CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    assert [ada.post(path).status_code for path in ("/queue.csv", "/entries/1/evidence.zip")] == [409, 409]


@pytest.fixture
def long_queue_client(store, client_factory):
    """An administrator's client, for a queue with one live entry and then replay entries 2 to 30, one per day."""
    with store.transaction("IMMEDIATE"):
        for encounter_id in range(2, 31):
            record_sighting(
                store,
                encounter_id,
                "Bob",
                mode="replay",
                source=f"{encounter_id}%.mp4",
                utc=f"2026-01-{encounter_id:02}T23:59:59.900Z",
            )
    return client_factory("ada")


def test_queue_is_paginated_newest_first(long_queue_client):
    ada = long_queue_client
    # Entry 1 has no recording time, so it is sorted by the time at which it was stored.
    assert ada.list_entry_ids() + ada.list_entry_ids(page=2) == [1, *range(30, 1, -1)]
    assert ada.list_entry_ids(page=2)
    assert ada.list_entry_ids(page=10**8) == []


def test_filters_apply_to_queue_and_csv_export(long_queue_client):
    ada = long_queue_client
    assert (
        ada.list_entry_ids(person="o'HARA")
        == ada.list_entry_ids(mode="live")
        == ada.list_entry_ids(source="DOOR")
        == [1]
    )
    assert (ada.list_entry_ids(since="2026-01-09", until="2026-01-10"), ada.list_entry_ids(source="7%")) == (
        [10, 9],
        [27, 17, 7],
    )
    assert ada.list_entry_ids(person="nobody") == []
    assert [row["entry"] for row in ada.export_queue_rows("source=7%25")] == ["27", "17", "7"]


def test_invalid_filter_or_entry_id_is_rejected(client_factory):
    ada = client_factory("ada")
    assert [ada.get(path).status_code for path in ("/?since=soon", "/?show=x", f"/entries/{'9' * 30}")] == [
        400,
        400,
        404,
    ]


def test_invalid_verdict_or_note_is_rejected(client_factory):
    ada = client_factory("ada")
    assert [ada.submit_review(1, verdict).status_code for verdict in ("same", "same:5", "same:x", "")] == [400] * 4
    assert ada.submit_review(1, "unsure", "x" * 2001).status_code == 400


def test_verdict_redirects_to_next_entry(long_queue_client):
    assert long_queue_client.submit_review(9, "unsure").headers["location"] == "/entries/8"


@pytest.mark.parametrize(
    "fuzz_value", ["", "\0", "²", "-1", "9" * 40, "%_'\"\\{{0}}", "\u202e\U0001f600" * 200, "9999-12-31"]
)
def test_malformed_field_values_cause_no_server_error(store, client_factory, fuzz_value):
    ada = client_factory("ada")
    field_names = (
        "page person source until q name action actor photo reason expires days verdict note evidence password"
    )
    field_names += " id seen person_id among record removed within also"
    for method, path in list_route_requests(store):
        if path not in ("/stream", "/logout"):
            for fields in (
                dict.fromkeys(field_names.split(), fuzz_value),
                {"person": fuzz_value, "name": "Bob", "reason": fuzz_value},
                {"record": fuzz_value, "days": fuzz_value, "within": fuzz_value, "show": "due"},
            ):
                response = (
                    ada.get(path, params={name: value[:200] for name, value in fields.items()})
                    if method == "GET"
                    else ada.post(path, **fields)
                )
                assert response.status_code < 500, (path, fields)
    assert (api.verify_audit(store.path).problems, len(list_people(store.path))) == ([], 2)


def test_filters_and_logins_ignore_case_and_filters_ignore_word_order(store, client_factory):
    create_synthetic_gallery(store.path, ["John Smith", "Ärger"])
    record_sighting(store, 2, "John Smith", source="Tür SÜD")
    record_sighting(store, 3, "Ärger")
    add_photo(store, "Bob", "held.jpg", "differs")
    person_updates.set_terms(store, ["Ärger"], Terms(expires="2020-01-01T00:00:00Z"))
    ada = client_factory("ADA")
    assert (
        ada.list_entry_ids(person="smith john"),
        ada.list_entry_ids(person="ärger"),
        ada.list_entry_ids(source="süd"),
    ) == ([2], [3], [2])
    for filters, name in (("q=smith,+JOHN", "John Smith"), ("among=held", "Bob"), ("among=expired", "Ärger")):
        assert re.findall(r'class="row person" href="([^"]+)"', ada.get(f"/gallery?{filters}").text) == [
            get_person_url(store, name)
        ]
    assert [record.action for record in api.audit_log(store.path, actor="Ada")] == ["login"]
    assert [record.name for record in api.audit_log(store.path, person="smith john")] == ["John Smith"]
    case_variants = ("ben", "Ben", "BEN", "bEn", "beN", "BEn")  # All case variants share one rate limit.
    assert [ada.post("/login", name=name, password="no").status_code for name in case_variants] == [401] * 5 + [429]


def test_error_messages_mention_no_cli_option_command_or_validator(store, client_factory):
    ada = client_factory("ada")
    form = ada.get_hidden_fields(get_person_url(store, "Bob"))
    error_responses = [
        ada.post("/gallery/terms", **form, expires="soon"),
        ada.post("/gallery/terms", **form, reason="x" * 2001),
        ada.post("/gallery/enrol", name="Cy", expires="soon"),
        ada.post("/retention", days="x"),
        *map(ada.get, ("/?since=soon", "/?show=x", "/audit?action=x", "/gallery?among=x")),
    ]
    for response in error_responses:
        assert response.status_code == 400
        assert re.fullmatch(r"(?!.*(--|`|Input should|g\.db)).{20,}", ada.get_notice(response))


def test_stale_form_does_not_release_a_newer_legal_hold(store, client_factory):
    retention.place_legal_hold(store, 1, "case 7")
    form = (ada := client_factory("ada")).get_hidden_fields("/entries/1")
    retention.release_legal_hold(store, 1)
    retention.place_legal_hold(store, 1, "case 8")
    assert "now on hold: “case 8”" in ada.get_notice(ada.post("/entries/1/release", **form))
    assert (
        ada.get_notice(ada.post("/entries/1/release", **ada.get_hidden_fields("/entries/1"))) == "The hold is released."
    )


def test_duplicate_verdict_is_recorded_once(store, client_factory):
    ben = client_factory("ben")
    form = {**ben.get_hidden_fields("/entries/1"), "verdict": "unsure", "note": "too dark"}
    ben.post("/entries/1/review", **form)
    assert ben.get_notice(ben.post("/entries/1/review", **form)).count("entry 1") == 1
    assert len(api.audit_log(store.path, action="review")) == 1


def test_rejected_review_form_keeps_its_note(store, client_factory):
    ben = client_factory("ben")
    record_sighting(store, 2, "Bob")
    form = {**ben.get_hidden_fields("/entries/2"), "verdict": "unsure", "note": "too dark"}
    removal.remove_people(store, ["Bob"])
    response = ben.post("/entries/2/review", **form)
    assert (response.status_code, "too dark" in response.text, "not recorded" in ben.get_notice(response)) == (
        409,
        True,
        True,
    )
