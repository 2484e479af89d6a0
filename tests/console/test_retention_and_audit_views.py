"""Tests of the console's retention page, audit page and camera warnings."""

import json
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from conftest import run_cli
from support.console_clients import OperatorClient, create_http_client, record_sighting, start_console
from support.console_fixtures import client_factory as client_factory
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.console_fixtures import store as store
from support.database import execute_sql
from support.loopback_cameras import wait_until

from edgeface.api import console as api
from edgeface.bus.events import Heartbeat, SourceHealth
from edgeface.bus.publisher import Publisher
from edgeface.bus.subscriber import HEARTBEAT_TIMEOUT_SECONDS, Subscriber
from edgeface.storage import audit


def test_retention_page_previews_erasure_and_legal_hold_prevents_it(store, client_factory):
    record_sighting(store, 2, "Bob")
    ada = client_factory("ada")
    assert "Nothing is about to go" in ada.get("/retention").text
    form = ada.get_hidden_fields("/retention")
    assert [ada.post("/retention", **form, days=days).status_code for days in (-1, "x", "", 3651)] == [400] * 4
    preview_url = ada.post("/retention", **form, days=0).headers["location"]
    assert ("lose their pictures: 2" in ada.get(preview_url).text, api.retention_days(store.path)) == (True, 30)
    assert "lose their pictures: 0" in ada.get("/retention?days=1").text
    assert ada.post("/retention", **ada.get_hidden_fields(preview_url)).status_code == 303
    assert "The period in days is now 0" in ada.get_notice(ada.post("/retention", **form, days=40))
    assert [ada.post("/entries/2/hold", reason=reason).status_code for reason in (" ", "case 7")] == [400, 303]
    assert re.findall(r'<li data-key="(\d+)"', ada.get("/retention").text) == ["1"]
    with start_console(store.path):  # A console purges expired images at startup.
        assert [ada.get(f"/entries/{entry_id}/looks/0").status_code for entry_id in (1, 2)] == [404, 200]
    logged_actions = [(record.action, record.via) for record in api.audit_log(store.path, last=3)]
    assert logged_actions == [("retention", "console"), ("hold", "console"), ("purge", "command")]
    assert "The log is intact" in ada.get(ada.post("/audit/verify").headers["location"]).text


def test_audit_page_filters_by_date_links_to_tampered_record_and_expands_lists(store, client_factory):
    record_id, ada = audit.append_record(store, "purge", entries=list(range(101, 110))), client_factory("ada")
    assert ("105 and 4 more" in (html := ada.get("/audit").text), "108, 109" in html) == (True, True)
    execute_sql(store.path, "UPDATE audit SET at = '2020-02-02T23:59:59Z' WHERE id = ?", record_id)
    record_url = re.search(r'href="([^"]+)"', ada.get_notice(ada.post("/audit/verify")))[1]
    assert re.search(r'id="record-(\d+)" aria-current', ada.get(record_url).text)[1] == str(record_id)
    assert re.findall(r'id="record-(\d+)"', ada.get("/audit?since=2020-02-02&until=2020-02-02").text) == [
        str(record_id)
    ]
    json_output = run_cli("audit", "show", "--until", "2020-02-02", "--json", "--gallery", store.path).stdout
    assert [record["id"] for record in json.loads(json_output)] == [record_id]


def get_camera_warning(operator_client):
    return "".join(re.findall(r'id="trouble" data-live><p[^>]*>([^<]*)', operator_client.get("/").text))


@pytest.fixture
def expire_heartbeat(monkeypatch):
    """A function that advances the camera monitor's clock past the heartbeat timeout. The clock is otherwise frozen."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("edgeface.console.camera_monitor.time", clock)

    def advance_clock():
        clock.seconds += HEARTBEAT_TIMEOUT_SECONDS + 1

    return advance_clock


@pytest.fixture
def monitored_console(store, expire_heartbeat, monkeypatch, tmp_path):
    """A console's logged-in `client`, and a `send_heartbeat` function that publishes to that console."""
    endpoint, processed_heartbeats, iter_messages = f"ipc://{tmp_path}/events", [], Subscriber.iter_messages

    def record_processed_messages(*arguments, **options):
        for message in iter_messages(*arguments, **options):
            yield message
            processed_heartbeats.append(message)

    def send_heartbeat(*states, mode="live", stream=store.live_stream):
        """Publish a heartbeat with one source in each of `states`, and return once the console has processed it."""
        sources = tuple(
            SourceHealth(source=f"cam{index}", state=state, detail=None, frames=0, shed=0, rate=0, delay=0, restarts=0)
            for index, state in enumerate(states)
        )
        catch_up = publisher.catch_up_endpoint
        heartbeat = Heartbeat(
            stream=stream, mode=mode, source="", seq=0, catch_up=catch_up, storing=True, sources=sources
        )
        publisher.send(heartbeat)
        wait_until(lambda: heartbeat in processed_heartbeats)

    monkeypatch.setattr(Subscriber, "iter_messages", record_processed_messages)
    with (
        closing(Publisher(endpoint, None)) as publisher,
        start_console(store.path, listen=endpoint) as url,
        create_http_client(url) as web_client,
    ):
        # A message is lost until the subscription reaches the publisher. The console ignores replay heartbeats.
        probe = Heartbeat(
            stream="probe",
            mode="replay",
            source="",
            seq=0,
            catch_up=publisher.catch_up_endpoint,
            storing=True,
            sources=(),
        )
        wait_until(lambda: publisher.send(probe) or processed_heartbeats)
        yield SimpleNamespace(client=OperatorClient(web_client, "ben"), send_heartbeat=send_heartbeat)


def test_camera_warning_reflects_source_states(monitored_console):
    for states, expected_warning in [
        (("lost", "lost"), "No video is coming from any camera, so nothing is being searched."),
        (("started", "lost"), "No video is coming from cam1."),
        (("started", "started"), ""),
    ]:
        monitored_console.send_heartbeat(*states)
        assert get_camera_warning(monitored_console.client) == expected_warning


def test_camera_warning_reports_service_of_another_gallery_until_its_heartbeat_expires(
    monitored_console, expire_heartbeat
):
    monitored_console.send_heartbeat("started", stream="other")
    assert "another gallery" in get_camera_warning(monitored_console.client)
    expire_heartbeat()
    assert get_camera_warning(monitored_console.client) == ""


def test_camera_warning_ignores_replay_heartbeats(monitored_console, expire_heartbeat):
    monitored_console.send_heartbeat(mode="replay", stream="replayed")
    assert get_camera_warning(monitored_console.client) == ""
    expire_heartbeat()
    assert get_camera_warning(monitored_console.client) == ""


def test_camera_warning_reports_expired_heartbeat(monitored_console, expire_heartbeat):
    monitored_console.send_heartbeat("started")
    expire_heartbeat()
    assert "has stopped" in get_camera_warning(monitored_console.client)


def test_camera_warning_reports_no_heartbeat_if_gallery_has_had_live_run(store, expire_heartbeat, tmp_path):
    endpoint = f"ipc://{tmp_path}/events"
    audit.append_record(store, "search", mode="live")
    with start_console(store.path, listen=endpoint) as url, create_http_client(url) as web_client:
        expire_heartbeat()
        assert "has stopped" in get_camera_warning(OperatorClient(web_client, "ben"))
