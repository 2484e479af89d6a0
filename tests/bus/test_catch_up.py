"""Tests that a subscriber receives every stored event once and in order, however late it connects."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import zmq
from conftest import parse_json_lines, run_cli
from hypothesis import given
from hypothesis import strategies as st
from support.alerts import ALERT, read_sequence_numbers, start_event_sink
from support.loopback_cameras import EventCollector, find_free_port, wait_until
from support.service import start_cli

import edgeface
from edgeface.bus import publisher as publisher_module
from edgeface.bus.catch_up import CatchUpReply, ReorderBuffer
from edgeface.recognition.events import Event
from edgeface.storage.database import Gallery

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_late_subscriber_receives_requested_range_of_stored_events(gallery, monkeypatch):
    with start_event_sink(gallery) as send_alerts:
        monkeypatch.setattr("edgeface.runtime.output.event_sink.PAGE_SIZE", 50)
        send_alerts(110)
        events = list(islice(edgeface.listen(timeout=20), 110))
        assert [event.seq for event in events] == list(range(1, 111))
        assert read_sequence_numbers(edgeface.listen(after={events[0].stream: 108}, timeout=20), 2) == [109, 110]
        new_messages = edgeface.listen(new=True, heartbeats=True, timeout=20)
        assert next(new_messages).seq == 110
        send_alerts(1)
        assert next(message for message in new_messages if isinstance(message, Event)).seq == 111


def test_subscriber_loses_no_event_after_queue_overflow_or_publisher_restart(gallery, monkeypatch):
    def open_without_fsync(path, operator):
        store = Gallery(path, operator=operator)
        store._db.execute("PRAGMA synchronous = OFF")
        return store

    def connect_with_short_queue(socket, endpoint):
        if socket.type == zmq.SUB:
            socket.rcvhwm = 1
        return connect(socket, endpoint)

    def record_topic(socket, *arguments, **options):
        frames = recv_multipart(socket, *arguments, **options)
        if socket.type == zmq.SUB:
            live_topics.append(frames[0])
        return frames

    connect, recv_multipart, live_topics = zmq.Socket.connect, zmq.Socket.recv_multipart, []
    monkeypatch.setattr(zmq.Socket, "connect", connect_with_short_queue)
    monkeypatch.setattr(zmq.Socket, "recv_multipart", record_topic)
    monkeypatch.setattr("edgeface.storage.handle.Gallery", open_without_fsync)
    monkeypatch.setattr(publisher_module, "_SEND_HIGH_WATER_MARK", 1)
    messages = edgeface.listen(timeout=20)
    with start_event_sink(gallery) as send_alerts:
        send_alerts(1)
        assert read_sequence_numbers(messages, 1) == [1]
        send_alerts(500)  # This is more than ZeroMQ and the kernel queue for the subscriber.
    with start_event_sink(gallery) as send_alerts:
        send_alerts(2)
        assert read_sequence_numbers(messages, 502) == list(range(2, 504))
    assert live_topics
    assert live_topics.count(b"candidate") < 500, "the subscriber's queue did not overflow"


def restore_backup(backup, gallery, delete_sidecar):
    """Overwrite `gallery` with the bytes `backup`. Deleting its `-live` sidecar simulates a full directory restore."""
    gallery.write_bytes(backup)
    if delete_sidecar:
        Path(f"{gallery}-live").unlink()


@pytest.mark.parametrize(("delete_sidecar", "expected"), [(False, [1, 2, 3, 4, 5, 6]), (True, [1, 2, 3, 2, 3, 4])])
def test_connected_subscriber_receives_all_alerts_after_gallery_restore(gallery, caplog, delete_sidecar, expected):
    with EventCollector() as event_collector:
        with start_event_sink(gallery) as send_alerts:
            send_alerts(1)
            backup = gallery.read_bytes()
            send_alerts(2)
            event_collector.wait_for_message(0, topic="candidate", seq=3)
        restore_backup(backup, gallery, delete_sidecar)
        with start_event_sink(gallery) as send_alerts:
            send_alerts(3)
            wait_until(lambda: len(event_collector.find_messages(topic="candidate")) >= 6)
    assert sorted(event.seq for event in event_collector.find_messages(topic="candidate")) == sorted(expected)
    assert ("was restored from a backup: it lacks the live events 2 to 3" in caplog.text) != delete_sidecar


@pytest.mark.parametrize("delete_sidecar", [False, True])
def test_resumed_file_receives_all_alerts_after_gallery_restore(gallery, tmp_path, delete_sidecar):
    def resume_listening(line_count):
        with start_cli("listen", "--resume", path):
            wait_until(lambda: path.exists() and path.read_text().count("\n") >= line_count)

    path = tmp_path / "alerts.jsonl"
    with start_event_sink(gallery) as send_alerts:
        send_alerts(1)
        backup = gallery.read_bytes()
        send_alerts(4)
        resume_listening(5)
    restore_backup(backup, gallery, delete_sidecar)
    with start_event_sink(gallery) as send_alerts:
        send_alerts(2)
        resume_listening(7)
        send_alerts(4)
        resume_listening(11)
    assert len({line["id"] for line in parse_json_lines(path.read_text())}) == path.read_text().count("\n") == 11


def test_locked_gallery_neither_delays_nor_duplicates_alerts(gallery):
    with (
        start_event_sink(gallery) as send_alerts,
        EventCollector() as early_collector,
        closing(sqlite3.connect(gallery)) as db,
    ):
        send_alerts(1)
        early_collector.wait_for_message(0, topic="candidate", seq=1)
        db.execute("BEGIN EXCLUSIVE")
        with EventCollector() as late_collector:  # This subscriber's catch-up request has to wait for the lock.
            late_collector.wait_for_message(0, state="heartbeat")
            send_alerts(3)
            wait_until(lambda: len(late_collector.find_messages(topic="candidate", seq=None)) == 3)
            early_collector.wait_for_message(state="heartbeat", storing=False)
            db.rollback()
            early_collector.wait_for_message(0, state="storing")
            send_alerts(1)
            for collector in (early_collector, late_collector):
                collector.wait_for_message(0, topic="candidate", seq=5)
        stored_events = list(islice(edgeface.listen(timeout=20), 5))
    assert [event.seq for event in stored_events] == [1, 2, 3, 4, 5]
    for collector in (early_collector, late_collector):
        assert sorted(event.id for event in collector.find_messages(topic="candidate")) == sorted(
            event.id for event in stored_events
        )


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30))), st.sets(st.integers(1, 29)))
def test_reordering_releases_each_stored_event_once_and_in_order(steps, erased_seqs):
    """Each step is a live event with a given `seq`, or a catch-up reply that covers a given number of them."""
    stored_events = [replace(ALERT, seq=seq) for seq in range(1, 31) if seq not in erased_seqs]
    reorder_buffer, released_events = ReorderBuffer(), []
    for is_live, seq_or_count in [*steps, (False, 30)]:
        if not is_live:
            last_seq = min(reorder_buffer.delivered_seq + seq_or_count, 30)
            page = [event for event in stored_events if reorder_buffer.delivered_seq < event.seq <= last_seq]
            reorder_buffer.add_reply(reorder_buffer.delivered_seq, CatchUpReply(events=page, through=last_seq, last=30))
        elif seq_or_count not in erased_seqs:
            reorder_buffer.add_event(replace(ALERT, seq=seq_or_count))
        released_events += reorder_buffer.drain_ready_events()
    assert released_events == stored_events
    assert not reorder_buffer.needs_catch_up


def test_event_after_unfilled_gap_is_released_on_timeout():
    reorder_buffer = ReorderBuffer()
    reorder_buffer.add_event(second_event := replace(ALERT, seq=2))
    assert (
        list(reorder_buffer.drain_ready_events()),
        list(reorder_buffer.drain_ready_events(gap_timeout_seconds=0)),
    ) == ([], [second_event])
    reorder_buffer.add_reply(
        0, CatchUpReply(events=[first_event := replace(ALERT, seq=1), second_event], through=2, last=2)
    )
    assert (list(reorder_buffer.drain_ready_events()), reorder_buffer.needs_catch_up) == ([first_event], False)


def test_listen_resumes_truncated_file(gallery, tmp_path):
    path = tmp_path / "alerts.jsonl"
    with start_event_sink(gallery) as send_alerts:
        for line_count in (3, 6):
            send_alerts(3)
            with start_cli("listen", "--resume", path):
                wait_until(lambda line_count=line_count: path.exists() and path.read_text().count("\n") == line_count)
            assert [line["seq"] for line in parse_json_lines(path.read_text())] == list(range(1, line_count + 1))
            path.write_bytes(path.read_bytes()[:-40])


def test_listen_does_not_resume_unrelated_file(tmp_path):
    (unrelated_path := tmp_path / "notes.txt").write_text("keep")
    assert "not an edgeface message" in run_cli("listen", "--resume", unrelated_path).stderr
    assert unrelated_path.read_text() == "keep"


def test_documented_zeromq_client_catches_up(gallery):
    example = (REPOSITORY_ROOT / "docs/events.md").read_text().split("```python\n")[1].split("```")[0]
    with start_event_sink(gallery, endpoint := f"tcp://127.0.0.1:{find_free_port()}") as send_alerts:
        send_alerts(2)
        exec(example.replace("tcp://127.0.0.1:5555", endpoint), namespace := {})
        assert [event["seq"] for event in namespace["reply"]["events"]] == [1, 2]
        for invalid_request in (b"\xff", b'{"stream": "another", "after": 0}', b'{"stream": 1, "after": -1}'):
            namespace["req"].send(invalid_request)
            assert namespace["req"].recv_json()["error"]
        namespace["context"].destroy(linger=0)


def test_subscriber_of_idle_service_receives_events_of_another_service_on_same_gallery(gallery, tmp_path):
    with (
        start_event_sink(gallery),
        EventCollector() as event_collector,
        start_event_sink(gallery, f"ipc://{tmp_path}/other") as send_alerts,
    ):
        event_collector.wait_for_message(0, state="heartbeat")
        send_alerts(2)
        event_collector.wait_for_message(0, topic="candidate", seq=2)
    assert [event.seq for event in event_collector.find_messages(topic="candidate")] == [1, 2]
