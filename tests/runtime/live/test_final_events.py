"""Tests that each alert gets exactly one final event, despite killed runs, locked galleries and restored backups."""

import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import jsonschema
import psutil
import pytest
from conftest import HOPPER, compose_frame
from support.alerts import ALERT
from support.database import execute_sql
from support.loopback_cameras import EventCollector, find_free_port, write_camera_clip
from support.service import start_cli, start_service, start_udp_camera, write_portrait_clip

import edgeface
from edgeface.bus.events import build_json_schema
from edgeface.recognition.events import Event
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.output.live_alert_log import LiveAlertLog
from edgeface.runtime.output.sighting_writer import write_sighting
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def camera_url(tmp_path):
    with start_udp_camera(write_portrait_clip(tmp_path / "a.ts")) as address:
        yield address


def test_next_run_sends_final_event_for_alert_of_killed_run(gallery, camera_url):
    with EventCollector() as event_collector:
        with start_cli("run", camera_url, "--gallery", gallery):
            early_event = event_collector.wait_for_message(0, decision="candidate")
        with start_cli("run", camera_url, "--gallery", gallery) as process:
            event_collector.wait_for_message(0, topic="candidate", seq=3)
            process.terminate()
            event_collector.wait_for_message(0, state="finished")
    assert event_collector.find_messages(id=early_event.id) == [early_event, replace(early_event, final=True, seq=2)]
    assert [(event.seq, event.final) for event in event_collector.find_messages(topic="candidate")][2:] == [
        (3, False),
        (4, True),
    ]
    schema = json.loads((REPOSITORY_ROOT / "docs/events.schema.json").read_text())
    assert schema == build_json_schema()
    for message in event_collector.received:
        jsonschema.validate(json.loads(message.to_json()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**json.loads(early_event.to_json()), "decision": "match"}, schema)


@pytest.mark.parametrize("hold_lock_until_exit", [False, True])
def test_final_event_published_before_storage_is_not_republished(gallery, camera_url, hold_lock_until_exit):
    with EventCollector() as event_collector, closing(sqlite3.connect(gallery)) as db:
        with start_cli("run", camera_url, "--gallery", gallery) as process:
            early_event = event_collector.wait_for_message(0, decision="candidate")
            db.execute("BEGIN IMMEDIATE")
            process.terminate()
            final_event = event_collector.wait_for_message(0, id=early_event.id, final=True)
            if not hold_lock_until_exit:
                db.rollback()
            assert ("not stored" in process.communicate()[1], final_event.seq) == (hold_lock_until_exit, None)
        db.rollback()
        assert b"hopper" not in Path(f"{gallery}-live").read_bytes()
        with start_service(f"udp://127.0.0.1:{find_free_port()}", gallery):
            stored_events = list(
                islice((message for message in edgeface.listen(timeout=20) if isinstance(message, Event)), 2)
            )
            event_collector.wait_for_message(state="heartbeat", seq=2)
    assert event_collector.find_messages(topic="candidate") == [early_event, final_event]
    assert stored_events == [early_event, replace(final_event, seq=2, entry=1)]
    assert execute_sql(gallery, "SELECT standing, state, seq, pictures > 0 FROM entries") == [("final", "new", 2, 1)]


def test_open_alert_is_closed_by_another_run_only_after_its_run_exits(gallery, camera_url, tmp_path):
    second_run_args = [f"udp://127.0.0.1:{find_free_port()}", gallery]
    with EventCollector() as event_collector:
        with start_cli("run", camera_url, "--gallery", gallery):
            early_event = event_collector.wait_for_message(0, decision="candidate")
            stop_event = threading.Event()
            stop_event.set()
            assert edgeface.run(*second_run_args, publish=f"ipc://{tmp_path}/other", stop=stop_event).events == []
        edgeface.rename_person("hopper", "Grace", gallery)
        renamed_candidates = (replace(early_event.candidates[0], person="Grace"),)
        assert edgeface.run(*second_run_args, stop=stop_event).events == [
            replace(early_event, final=True, seq=2, candidates=renamed_candidates)
        ]
        assert execute_sql(gallery, "SELECT standing, state, pictures > 0 FROM entries") == [("final", "new", 1)]
        assert edgeface.run(*second_run_args, stop=stop_event).events == []


def test_restoring_backup_with_open_alert_does_not_duplicate_final_event(gallery, camera_url):
    with start_service(camera_url, gallery) as event_collector:
        event_collector.wait_for_message(0, decision="candidate")
        backup = gallery.read_bytes()
    gallery.write_bytes(backup)
    (stop_event := threading.Event()).set()
    assert edgeface.run(camera_url, gallery, stop=stop_event).events == []


def run_alert_recovery(gallery):
    """Start a run that stops immediately, and return the final events that it sends for orphaned alerts."""
    (stop_event := threading.Event()).set()
    return edgeface.run(f"udp://127.0.0.1:{find_free_port()}", gallery, stop=stop_event).events


def test_unstored_alert_of_killed_run_gets_final_event(gallery, camera_url):
    with EventCollector() as event_collector, closing(sqlite3.connect(gallery)) as db:
        db.execute("BEGIN IMMEDIATE")
        with start_cli("run", camera_url, "--gallery", gallery):
            early_event = event_collector.wait_for_message(0, decision="candidate")
    assert early_event.seq is None
    edgeface.rename_person("hopper", "Grace", gallery)
    renamed_candidates = (replace(early_event.candidates[0], person="Grace"),)
    assert run_alert_recovery(gallery) == [
        replace(early_event, final=True, seq=1, entry=1, candidates=renamed_candidates)
    ]
    assert run_alert_recovery(gallery) == []


@pytest.mark.parametrize(
    "steps",
    [
        "send-early send-final",
        "send-early send-final store-early",
        "store-early send-final",
        "store-early send-final commit-final",
        "store-early commit-final",
    ],
)
def test_withdrawn_alert_remains_withdrawn_after_crash_at_any_step(gallery, steps):
    """A `send` step writes only the sidecar file, a `commit` step only the gallery, and a `store` step both."""
    with closing(Gallery(gallery)) as store, closing(LiveAlertLog(gallery)) as alert_log:
        search = GallerySearch(store, store.resolve_pack(None, None), 0.001, "live")
        early_event = replace(ALERT, stream=search.stream, final=False)
        events = {"early": early_event, "final": replace(early_event, final=True, decision="withdrawn", candidates=())}
        for action, event_key in (step.split("-") for step in steps.split()):
            sighting = Sighting(events[event_key], (), None)
            if action == "send":
                alert_log.record_unstored_event(sighting)
                continue
            alert_log.update_open_alerts(store, stored_event := write_sighting(store, search, sighting, 0))
            if action == "store":
                alert_log.record_stored_event(stored_event, None)
    assert run_alert_recovery(gallery) == []
    stored_events = [json.loads(event_json) for (event_json,) in execute_sql(gallery, "SELECT event FROM sightings")]
    assert [event["decision"] for event in stored_events if event["final"]] == ["withdrawn"]


def test_restarted_worker_skips_file_frames_already_processed(gallery, tmp_path):
    frames = [compose_frame((HOPPER, 10, 10), size=(256, 240))] * 10 + [compose_frame(size=(256, 240))] * 40
    with start_service(
        write_camera_clip(tmp_path / "a.ts", frames, frame_rate=10, gop_size=5), gallery
    ) as event_collector:
        event_collector.wait_for_message(0, decision="candidate", final=True)
        (worker,) = (
            child for child in psutil.Process().children() if "runtime.workers.worker" in " ".join(child.cmdline())
        )
        worker.kill()
        event_collector.wait_for_message(0, state="finished")
    assert [event.final for event in event_collector.result.events] == [False, True]
    assert (len(event_collector.find_messages(state="started")), event_collector.result.frames) == (2, 50)
