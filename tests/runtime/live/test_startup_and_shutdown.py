"""Tests of the startup and shutdown of `run` and `replay`, with real processes and sockets."""

import json
import os
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import zmq
from conftest import HOPPER, compose_frame, parse_json_lines
from support.loopback_cameras import EventCollector, wait_until
from support.service import start_cli

import edgeface
from edgeface.bus.endpoints import get_default_endpoint, get_socket_path, validate_bind_endpoint
from edgeface.bus.publisher import Publisher
from edgeface.demo import write_clip


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    write_clip(path, [compose_frame((HOPPER, 10, 10), size=(240, 240))] * 600, frame_rate=5)
    return path


def start_cli_session(*arguments):
    """Return a context manager that runs edgeface in a new session, and kills it on exit."""
    return start_cli(*arguments, start_new_session=True)


def test_raw_zmq_subscriber_receives_topic_and_json_frames(gallery, clips):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(get_default_endpoint())
        result, messages = edgeface.replay(clips / "both.mp4", gallery, publish=get_default_endpoint()), []
        while socket.poll(300):
            messages.append(socket.recv_multipart())
    messages = [message for message in messages if b'"heartbeat"' not in message[1]]
    assert messages[1:-1] == [[event.decision.encode(), event.to_json().encode()] for event in result.events]
    assert [(topic, json.loads(body)["state"]) for topic, body in (messages[0], messages[-1])] == [
        (b"status", "started"),
        (b"status", "finished"),
    ]


def test_live_stream_id_and_seq_persist_across_restart(gallery, clips):
    with EventCollector() as event_collector:
        events = [event for _ in range(2) for event in edgeface.run(clips / "both.mp4", gallery).events]
        wait_until(lambda: len(event_collector.find_messages(state="finished")) == 2)
    assert [message for message in event_collector.received if isinstance(message, edgeface.Event)] == events
    assert [event.seq for event in events if event.candidates] == [1, 2, 3, 4]
    assert {(event.stream, event.mode) for event in events} == {(events[0].stream, "live")}
    assert all(event.utc for event in events)


@pytest.mark.parametrize(
    ("command", "signal_number", "expected_exit_code"),
    [("run", signal.SIGINT, 0), ("run", signal.SIGTERM, 0), ("replay", signal.SIGINT, 130)],
)
def test_signal_closes_open_encounters_and_removes_workers_and_sockets(
    gallery, long_clip, command, signal_number, expected_exit_code
):
    endpoint = get_default_endpoint()
    with start_cli_session(command, long_clip, "--gallery", gallery, "--jsonl", "-", "--publish", endpoint) as process:
        early_event, workers = json.loads(process.stdout.readline()), psutil.Process(process.pid).children()
        assert workers
        assert get_socket_path(endpoint).is_socket()
        os.killpg(process.pid, signal_number)  # A terminal sends the signal to the entire process group.
        stdout, stderr = process.communicate()
    assert process.returncode == expected_exit_code
    assert [(event["id"], event["final"]) for event in parse_json_lines(stdout)] == [(early_event["id"], True)]
    assert "Traceback" not in stderr
    assert not any(worker.is_running() for worker in workers)
    assert not list(get_socket_path(endpoint).parent.iterdir())


@pytest.mark.timeout(120)  # Reading the output of `listen` blocks if no event arrives.
def test_listen_prints_events_and_workers_exit_when_run_is_killed(gallery, long_clip):
    with start_cli_session("listen") as listener, start_cli_session("run", long_clip, "--gallery", gallery) as process:
        event = next(event for event in map(json.loads, listener.stdout) if "decision" in event)
        workers = psutil.Process(process.pid).children()
        process.kill()
        try:
            process.communicate(timeout=60)  # The workers inherit stderr, so this returns only after they have exited.
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            pytest.fail("a worker outlived the killed run")
    assert event["candidates"][0]["person"] == "hopper"
    assert len(workers) == 1
    with closing(Publisher(get_default_endpoint())):  # The killed run's stale socket file must not prevent binding.
        pass


@pytest.mark.parametrize(
    ("signal_number", "expected_cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stopped answering")]
)
def test_dead_or_hung_replay_worker_affects_only_its_clip(
    gallery, long_clip, clips, monkeypatch, signal_number, expected_cause
):
    monkeypatch.setattr("edgeface.runtime.workers.local_pool.HANG_TIMEOUT_SECONDS", 4)

    def signal_worker(event):
        if not event.final and Path(event.source) == long_clip:
            psutil.Process().children()[0].send_signal(signal_number)

    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(original_affinity)])
    try:
        result = edgeface.replay([long_clip, clips / "stranger.mp4"], gallery, on_event=signal_worker)
    finally:
        os.sched_setaffinity(0, original_affinity)
    assert result.problems == [f"{long_clip}: the process that read it {expected_cause} (status -9)"]
    assert [event.decision for event in result.events if event.final] == ["candidate", "unknown"]


def test_publisher_does_not_replace_active_socket_or_regular_file(tmp_path):
    with closing(Publisher(get_default_endpoint())), pytest.raises(edgeface.EdgefaceError, match="another process"):
        Publisher(get_default_endpoint())
    (tmp_path / "notes").write_text("keep")
    with pytest.raises(edgeface.EdgefaceError, match="not a socket"):
        Publisher(f"ipc://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "keep"


@pytest.mark.parametrize(
    "endpoint", ["tcp://*:5555", "tcp://0.0.0.0:5555", "tcp://127.0.0.1.example:1", "ipc://@x", ""]
)
def test_unencrypted_non_local_endpoint_is_rejected(endpoint):
    with pytest.raises(edgeface.EdgefaceError, match="not encrypted"):
        validate_bind_endpoint(endpoint, is_encrypted=False)
