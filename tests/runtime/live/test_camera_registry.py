"""Tests of adding, removing and idling cameras during a live run."""

import json
import os
import signal
import threading

import psutil
import pytest
from conftest import run_cli
from support.console_clients import OperatorClient, add_test_operators, create_http_client, start_console
from support.loopback_cameras import PASSWORD, ClipSender, EventCollector, find_free_port, wait_until
from support.service import (
    list_worker_processes,
    send_raw_video,
    start_cli,
    start_service,
    start_udp_camera,
    write_portrait_clip,
)

import edgeface
from edgeface.runtime.live import live_source, policy


def format_camera_table(name, source, extra_settings=""):
    return f'[[camera]]\nname = "{name}"\nsource = "{source}"\n{extra_settings}\n'


def wait_for_source_states(event_collector):
    """Return the state of each source in the next heartbeat, by source name."""
    return {health.source: health.state for health in event_collector.wait_for_message(state="heartbeat").sources}


def test_reload_cli_and_console_change_cameras_without_interrupting_others(gallery, tmp_path):
    (config_path := tmp_path / "live.toml").write_text(base_settings := 'gallery = "gallery.db"\n')
    url_with_password, port = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{find_free_port()}/van", find_free_port()
    with (
        start_udp_camera(clip := write_portrait_clip(tmp_path / "a.ts")) as door_url,
        start_udp_camera(clip) as yard_url,
        EventCollector() as event_collector,
        start_cli("run", "--config", config_path, "--metrics", port) as process,
    ):

        def reload_settings(camera_tables):
            config_path.write_text(base_settings + camera_tables)
            process.send_signal(signal.SIGHUP)

        assert wait_for_source_states(event_collector) == {}
        reload_settings(format_camera_table("door", door_url))
        event_collector.wait_for_message(0, source="door", state="started")
        (worker,) = (child for child in psutil.Process(process.pid).children() if "workers" in str(child.cmdline()))
        reload_settings(format_camera_table("door", door_url) + f'[[camera]]\nsorce = "{url_with_password}"')
        assert "stay as they were" in event_collector.wait_for_message(0, source="", state="degraded").detail

        edgeface.add_camera("yard", yard_url, gallery)
        alert = event_collector.wait_for_message(0, camera="yard", decision="candidate")
        with start_console(add_test_operators(gallery)) as console_url, create_http_client(console_url) as http_client:
            session = OperatorClient(http_client, "ada")
            responses = [
                session.post("/cameras/add", name="van", source=url_with_password + "@"),
                session.post("/cameras/add", name="x", source="/dev/video0"),
            ]
            assert [response.status_code for response in responses] == [400, 400]
            session.post("/cameras/add", name="van", source=url_with_password)
            session.post("/cameras/remove", name="yard")
            event_collector.wait_for_message(0, id=alert.id, final=True)
            wait_until(lambda: wait_for_source_states(event_collector) == {"door": "started", "van": "idle"})
            responses.append(session.get("/cameras"))
        list_output = run_cli("cameras", "list", "--gallery", gallery, "--json").stdout
        assert (run_cli("health", "--metrics", port).stdout, json.loads(list_output)[0]["name"]) == ("ok\n", "van")
        # On a busy machine the camera may shed frames and report `degraded`. benchmarks/live.py counts the frames.
        door_states = [
            status.state
            for status in event_collector.find_messages(source="door", topic="status")
            if status.state != "degraded"
        ]
        assert (door_states, worker.is_running()) == (["started"], True)

        assert run_cli("cameras", "remove", "van", "--gallery", gallery).returncode == 0
        reload_settings("")
        wait_until(lambda: not wait_for_source_states(event_collector) and not psutil.Process(process.pid).children())
        process.terminate()
        logs = process.communicate()
    records = edgeface.audit_log(gallery, action="camera")
    assert [(record.details.get("added"), record.details.get("removed"), record.via) for record in records] == [
        (["door"], [], "command"),
        (["yard"], None, "command"),
        (["van"], None, "console"),
        (None, ["yard"], "console"),
        (None, ["van"], "command"),
        ([], ["door"], "command"),
    ]
    assert (
        process.returncode,
        PASSWORD
        in repr([event_collector.received, [response.text for response in responses], list_output, logs, records]),
    ) == (0, False)


def test_idle_cameras_have_no_worker_and_do_not_count_toward_source_limit(gallery, tmp_path, monkeypatch):
    monkeypatch.setattr(live_source, "IDLE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(policy, "MAX_ACTIVE_SOURCES", 1)
    os.mkfifo(pipe_path := tmp_path / "frames")
    udp_url, unreachable_url = f"udp://127.0.0.1:{find_free_port()}", f"rtsp://127.0.0.1:{find_free_port()}"
    tables = [format_camera_table(f"unit {index}", f"{unreachable_url}/{index}") for index in range(60)]
    tables += [
        format_camera_table("fixed", unreachable_url, "always_on = true"),
        format_camera_table("udp", udp_url, "timeout = 1"),
        format_camera_table("pipe", pipe_path, "timeout = 1"),
    ]
    (config_path := tmp_path / "live.toml").write_text("".join(tables))
    with start_service(gallery=gallery, config=config_path) as event_collector:
        wait_until(
            lambda: (
                [name for name, state in wait_for_source_states(event_collector).items() if state != "idle"]
                == ["fixed"]
            )
        )
        assert not list_worker_processes()
        with ClipSender(f"{udp_url}?pkt_size=1316", write_portrait_clip(tmp_path / "a.ts"), "mpegts"):
            event_collector.wait_for_message(0, source="udp", decision="candidate")
            threading.Thread(target=send_raw_video, args=[pipe_path], daemon=True).start()
            wait_until(
                lambda: "the limit" in str(event_collector.find_messages(source="pipe", topic="status")[-1].detail)
            )
        event_collector.wait_for_message(0, source="pipe", decision="candidate")
        assert (wait_for_source_states(event_collector)["udp"], len(list_worker_processes())) == ("idle", 1)
    assert event_collector.result.problems == []


def test_run_accepts_named_sources_and_only_one_run_reads_gallery_cameras(gallery, tmp_path):
    result = edgeface.run({"door": write_portrait_clip(tmp_path / "a.ts")}, gallery)
    assert {(event.source, event.camera) for event in result.events} == {("door", "door")}
    edgeface.add_camera("van", f"rtsp://127.0.0.1:{find_free_port()}", gallery)
    for name, source, expected_error in (
        ("van", "rtsp://a", "already"),
        ("b", str(tmp_path / "a.ts"), "searches files"),
    ):
        with pytest.raises(edgeface.EdgefaceError, match=expected_error):
            edgeface.add_camera(name, source, gallery)
    with (
        start_service(gallery=gallery) as first_collector,
        EventCollector(second_endpoint := f"ipc://{tmp_path}/second") as second_collector,
    ):
        assert list(wait_for_source_states(first_collector)) == ["van"]
        with start_service(gallery=gallery, publish=second_endpoint):
            assert wait_for_source_states(second_collector) == {}
