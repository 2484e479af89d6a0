"""Tests that review outcomes are published, and only once an entry's review is complete."""

import json
import os
import re
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from itertools import islice
from pathlib import Path

import jsonschema
import pytest
from conftest import run_cli
from support.console_clients import record_sighting, submit_review
from support.loopback_cameras import start_process, wait_until
from support.review_queue import ANN, BOB
from support.review_queue import store as store
from support.service import start_service

import edgeface


@pytest.fixture
def reviewed_store(store):
    """An open gallery in which entry 1 is confirmed, entry 2 has one review, and entry 3 has none."""
    edgeface.set_terms(BOB, store.path, case="7")
    assert [record_sighting(store, encounter_id, ANN, BOB).entry for encounter_id in (1, 2, 3, 2)] == [1, 2, 3, 2]
    for reviewer, entry_id in (("ada", 1), ("ben", 1), ("ada", 2)):
        submit_review(store, reviewer, "same", entry_id, rank=2, note="the brow")
    return store


@pytest.fixture
def service_collector(reviewed_store, shared_directory, monkeypatch):
    """A subscriber to a service with no camera, which starts on `reviewed_store`."""
    monkeypatch.setenv("EDGEFACE_MODELS", str(shared_directory / "models"))
    with start_service(gallery=reviewed_store.path) as event_collector:
        assert event_collector.wait_for_message(0, state="heartbeat").review_seq == 1
        yield event_collector


def test_outcomes_are_published_and_resumable_without_revealing_individual_reviews(store, service_collector):
    outcomes = (message for message in edgeface.listen(reviews=True, timeout=20) if message.topic == "review")
    first_outcome = next(outcomes)
    assert (first_outcome.entry, first_outcome.state, first_outcome.person, first_outcome.case, first_outcome.seq) == (
        1,
        "confirmed",
        BOB,
        "7",
        1,
    )
    assert first_outcome.person_id == edgeface.show_person(BOB, store.path).id
    for reviewer, entry_id in (("ada", 3), ("ben", 3), ("ben", 2)):
        submit_review(store, reviewer, "different", entry_id)
    later_outcomes = list(islice(outcomes, 2))
    assert [(outcome.seq, outcome.entry, outcome.state, outcome.person) for outcome in later_outcomes] == [
        (2, 3, "rejected", ANN),
        (3, 2, "unresolved", ANN),
    ]
    assert not re.search("brow|ada|score", "".join(outcome.to_json() for outcome in later_outcomes))
    jsonschema.validate(
        json.loads(first_outcome.to_json()), json.loads((files("edgeface") / "events.schema.json").read_text())
    )
    resumed_messages = edgeface.listen(reviews=True, new=True, after={first_outcome.stream: 2}, timeout=20)
    assert next(message for message in resumed_messages if message.topic == "review") == later_outcomes[1]
    assert not service_collector.find_messages(topic="review")  # This subscriber did not request outcomes.
    (entry,) = edgeface.list_entries(store.path, state="confirmed")
    assert asdict(entry).items() <= asdict(first_outcome).items()


def test_entries_command_prints_same_entries_as_api(reviewed_store):
    entry_rows = json.loads(
        run_cli("entries", "--gallery", reviewed_store.path, "--state", "confirmed", "--json").stdout
    )
    assert [row["entry"] for row in entry_rows] == [1]
    assert entry_rows == [asdict(entry) for entry in edgeface.list_entries(reviewed_store.path, case="7")]


def test_entries_are_filtered_by_person(reviewed_store):
    assert [entry.entry for entry in edgeface.list_entries(reviewed_store.path, person=ANN)] == [2, 3]


def test_documented_example_forwards_messages_to_webhook(store, service_collector, tmp_path):
    payloads = []

    class WebhookHandler(BaseHTTPRequestHandler):
        """A handler that appends each JSON request body to `payloads`."""

        def do_POST(self):
            payloads.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    markdown = (Path(__file__).parents[2] / "docs/events.md").read_text()
    (script := tmp_path / "forward.py").write_text(re.search(r"## Forwarding.*?```python\n(.*?)```", markdown, re.S)[1])
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with start_process(
            [sys.executable, script, f"http://127.0.0.1:{server.server_port}/"], env=os.environ | {"no_proxy": "*"}
        ):
            wait_until(lambda: len(payloads) == 5)
        server.shutdown()
    assert [(payload["entry"], payload.get("state")) for payload in payloads] == [
        (1, None),
        (2, None),
        (3, None),
        (2, None),
        (1, "confirmed"),
    ]
