"""Tests that a full disk, a blocked output pipe or a failing callback does not block alerts."""

import fcntl
import os
import resource

import pytest
from conftest import EDGEFACE_COMMAND, run_cli
from support.loopback_cameras import EventCollector, find_free_port, start_process
from support.service import start_cli, start_udp_camera, write_portrait_clip

import edgeface


@pytest.fixture
def camera_url(tmp_path):
    with start_udp_camera(write_portrait_clip(tmp_path / "a.ts")) as address:
        yield address


def test_full_disk_is_reported_and_alerts_are_still_published(gallery, camera_url):
    port = find_free_port()
    with (
        EventCollector() as event_collector,
        start_cli("run", camera_url, "--gallery", gallery, "--jsonl", "/dev/full", "--metrics", port) as process,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        assert event_collector.wait_for_message(0, decision="candidate").seq is None
        assert event_collector.find_messages(state="not_storing")
        event_collector.wait_for_message(state="heartbeat", storing=False)
        assert "cannot be stored" in run_cli("health", "--metrics", port).stdout
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        process.terminate()
        # The early event is stored late, with `seq` 1.
        assert event_collector.wait_for_message(0, decision="candidate", final=True).seq == 2
        stderr = process.communicate()[1]
    assert event_collector.find_messages(state="storing")
    assert process.returncode == 1
    assert "No space left" in stderr


def test_blocked_stdout_and_stderr_do_not_block_alerts_heartbeats_or_sigterm(gallery, camera_url):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, bytes(fcntl.fcntl(write_fd, fcntl.F_GETPIPE_SZ)))
    arguments = [*EDGEFACE_COMMAND, "run", camera_url, "--gallery", gallery, "--jsonl", "-"]
    with EventCollector() as event_collector, start_process(arguments, stdout=write_fd, stderr=write_fd) as process:
        early_event = event_collector.wait_for_message(0, decision="candidate")
        event_collector.wait_for_message(state="heartbeat")
        process.terminate()
        event_collector.wait_for_message(0, id=early_event.id, final=True)
        assert process.wait(30) == 1
    os.close(read_fd), os.close(write_fd)


@pytest.mark.parametrize("run_search", [edgeface.run, edgeface.replay])
def test_exception_in_on_event_is_reported_and_search_continues(gallery, clips, run_search):
    def record_event_and_raise(event):
        received_events.append(event)
        raise ValueError("the radio is off")

    received_events = []
    result = run_search(clips / "both.mp4", gallery, on_event=record_event_and_raise)
    assert (received_events, len(received_events)) == (result.events, 3)
    assert result.problems == ["an event could not be delivered: the radio is off (ValueError)"]
