"""Tests of camera protocols and camera faults, with real servers on loopback."""

import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from conftest import COLLINS, HOPPER, compose_frame, parse_json_lines, require_program, run_cli, save_jpeg
from support.loopback_cameras import (
    PASSWORD,
    ClipSender,
    EventCollector,
    RtspServer,
    find_free_port,
    start_process,
    wait_until,
    write_camera_clip,
)
from support.service import (
    list_worker_processes,
    send_raw_video,
    start_cli,
    start_service,
    write_portrait_clip,
    write_stranger_clip,
)

import edgeface
from edgeface.common.errors import InputError
from edgeface.media.decoding.sampling import PendingFrame
from edgeface.media.images import encode_jpeg
from edgeface.media.streams import srt
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.live_stream import LiveStream
from edgeface.runtime.live import live_source
from edgeface.runtime.source_state import SourceState
from edgeface.tracking.processor import ANALYSIS_STEP_SECONDS


@pytest.fixture(scope="module")
def hopper_clip(tmp_path_factory):
    return write_portrait_clip(tmp_path_factory.mktemp("footage") / "hopper.ts")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for 127.0.0.1 and of its private key."""
    require_program("openssl")
    directory = tmp_path_factory.mktemp("tls")
    openssl_command = "openssl req -x509 -newkey rsa:2048 -nodes -out cert.pem -keyout key.pem"
    openssl_command += " -subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(openssl_command.split(), cwd=directory, capture_output=True, check=True)
    return directory / "cert.pem", directory / "key.pem"


@pytest.fixture(scope="module")
def rtsp_server(tmp_path_factory, certificate):
    require_program("mediamtx")
    with RtspServer(tmp_path_factory.mktemp("rtsp"), certificate) as server:
        yield server


class MjpegRequestHandler(BaseHTTPRequestHandler):
    """Serves an HLS playlist at /playlist, and an MJPEG stream of 10 frames per second at any other path."""

    def do_GET(self):
        self.send_response(200)
        if self.path == "/playlist":
            self.end_headers()
            self.wfile.write(b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n/video\n")
            return
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        jpeg = encode_jpeg(compose_frame((HOPPER, 10, 10), size=(256, 240)))
        body_part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
        with suppress(ConnectionError):
            while self.wfile.write(body_part):
                time.sleep(0.1)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mjpeg_server_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MjpegRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read_first_frames(frame_count=5, **settings):
    """Return (timestamp, image) for a camera's first frames. Retry on errors, because the sender may be starting."""
    for remaining_attempts in reversed(range(4)):
        try:
            with closing(LiveStream(Camera(**settings))) as stream:
                frames = (
                    item.decode() for item in stream.iter_frames(lambda *_: True) if isinstance(item, PendingFrame)
                )
                return [
                    (frame.time, stream.to_rgb(frame)) for _, frame in zip(range(frame_count), frames, strict=False)
                ]
        except InputError:
            if not remaining_attempts:
                raise
            time.sleep(0.3)
    return []


@pytest.mark.parametrize("protocol", ["rtsp", "rtsps", "udp", "srt caller", "srt listener", "mjpeg", "pipe"])
def test_protocol_delivers_frames_at_camera_frame_rate(protocol, request, hopper_clip, tmp_path):
    port, settings = find_free_port(), {}
    with ExitStack() as stack:
        if protocol.startswith("rtsp"):
            server = request.getfixturevalue("rtsp_server")
            stack.enter_context(server.create_camera(protocol, hopper_clip))
            source = server.get_url(protocol)
            if protocol == "rtsps":
                source = source.replace("rtsp:", "rtsps:").replace(str(server.port), str(server.tls_port))
                with pytest.raises(InputError, match="certificate"):
                    read_first_frames(source=source)
                assert read_first_frames(source=source, verify=False)
                settings = {"ca_file": request.getfixturevalue("certificate")[0]}
        elif protocol == "mjpeg":
            source = request.getfixturevalue("mjpeg_server_url") + "/video"
        elif protocol == "pipe":
            os.mkfifo(source := str(tmp_path / "frames"))
            threading.Thread(target=send_raw_video, args=[source], daemon=True).start()
        else:
            stack.enter_context(ClipSender(f"udp://127.0.0.1:{port}?pkt_size=1316", hopper_clip, "mpegts"))
            source = f"udp://127.0.0.1:{port}"
        if protocol.startswith("srt"):
            require_program("srt-live-transmit")
            address, receiver_mode = f"srt://127.0.0.1:{find_free_port()}?passphrase={PASSWORD}", protocol.split()[1]
            sender_mode = "caller" if receiver_mode == "listener" else "listener&adapter=127.0.0.1"
            stack.enter_context(start_process(["srt-live-transmit", "-q", source, f"{address}&mode={sender_mode}"]))
            source = f"{address}&mode={receiver_mode}"
        timestamps, images = zip(*read_first_frames(15, source=source, **settings), strict=True)
    assert all(image.shape == (240, 256, 3) and image.std() > 30 for image in images)
    assert list(timestamps) == sorted(timestamps)
    assert timestamps[-1] - timestamps[0] > 0.9  # The camera sends 10 frames per second; FFmpeg assumes 25.


def test_ipv6_srt_listener_sets_ipv6only_before_binding(monkeypatch):
    """From version 1.5.2, libsrt refuses to bind to [::] unless SRTO_IPV6ONLY (option 54) is set."""
    calls = []
    fake_libsrt = SimpleNamespace(
        srt_create_socket=int,
        srt_setsockflag=lambda _, option, *__: calls.append(option) or 0,
        srt_bind=lambda *_: 0 if 54 in calls else -1,
        srt_listen=lambda *_: 0,
        srt_accept=lambda *_: 7,
        srt_close=calls.append,
    )
    monkeypatch.setattr(srt, "load_libsrt", lambda: fake_libsrt)
    srt.SrtInput("srt://[::]:9000?mode=listener", 1).close()
    assert calls[-1] == 7


def test_invalid_camera_source_raises_input_error_with_cause(mjpeg_server_url):
    with pytest.raises(InputError, match="not MJPEG or MPEG-TS"):
        LiveStream(Camera(source=f"{mjpeg_server_url}/playlist"))
    with pytest.raises(InputError, match="No such file"):
        LiveStream(Camera(source="/dev/v4l/by-id/unplugged"))
    with pytest.raises(InputError, match="Inappropriate ioctl"):
        LiveStream(Camera(source="/dev/null"))


def test_camera_faults_are_reported_and_do_not_affect_other_camera(rtsp_server, gallery, hopper_clip, tmp_path):
    (config_path := tmp_path / "live.toml").write_text(
        f'gallery = "gallery.db"\n[[camera]]\nname = "door"\nsource = "{rtsp_server.get_url("door")}"\ntimeout = 2\n'
        f'[[camera]]\nname = "yard"\nsource = "{rtsp_server.get_url("yard")}"\ntimeout = 20\n'
    )
    with (
        rtsp_server.create_camera("yard", write_stranger_clip(tmp_path / "yard.ts")),
        start_service(config=config_path) as event_collector,
    ):
        assert "404" in event_collector.wait_for_message(0, source="door", state="lost").detail
        with rtsp_server.create_camera("door", hopper_clip) as door_camera:
            first_alert = event_collector.wait_for_message(source="door", decision="candidate")
            door_camera.skew = 3600
            event_collector.wait_for_message(source="door", state="degraded", detail="timestamps jumped")
            door_camera.clip = write_portrait_clip(tmp_path / "wide.ts", size=(320, 256))
            event_collector.wait_for_message(
                source="door", state="degraded", detail="resolution changed from 256x240 to 320x256"
            )
            door_camera.damaged = True
            event_collector.wait_for_message(source="door", state="degraded", detail="damaged frames")
            door_camera.damaged, door_camera.stalled = False, True
            event_collector.wait_for_message(source="door", state="lost", detail="no video for 2 s")
            door_camera.stalled = False
            last_alert = event_collector.wait_for_message(source="door", decision="candidate", final=False)
        event_collector.wait_for_message(source="door", id=last_alert.id, final=True)
    assert first_alert.time < last_alert.time < 3600
    assert [
        status.state
        for status in event_collector.find_messages(source="yard", topic="status")
        if status.state != "degraded"
    ] == [
        "started",
        "finished",
    ]
    early_ids = [event.id for event in event_collector.result.events if not event.final]
    final_ids = [event.id for event in event_collector.result.events if event.final]
    assert set(early_ids) <= set(final_ids)
    assert len(final_ids) == len(set(final_ids))
    assert not event_collector.result.problems


def has_prober_process(process):
    with suppress(psutil.NoSuchProcess):  # The worker that the prober replaces may exit during the query.
        return any("prober" in str(child.cmdline()) for child in psutil.Process(process.pid).children())
    return False


def test_password_is_absent_from_logs_events_metrics_and_child_processes(rtsp_server, gallery, hopper_clip, tmp_path):
    port, sources = find_free_port(), [rtsp_server.get_url("a"), rtsp_server.get_url("a", "wrong" + PASSWORD)]
    options = ["--gallery", gallery, "--jsonl", "-", "--metrics", port, "--log", "json"]
    with (
        rtsp_server.create_camera("a", hopper_clip),
        EventCollector() as event_collector,
        start_cli("run", *sources, *options) as process,
    ):
        event_collector.wait_for_message(0, decision="candidate")
        assert "401" in event_collector.wait_for_message(0, state="lost").detail
        event_collector.wait_for_message(state="heartbeat")
        open_url = build_opener(ProxyHandler({})).open
        response_bodies = [
            open_url(f"http://127.0.0.1:{port}/{path}").read().decode() for path in ("metrics", "health")
        ]
        wait_until(lambda: has_prober_process(process))
        children = [(child.cmdline(), child.environ()) for child in psutil.Process(process.pid).children()]
        health_result = run_cli("health", "--metrics", port)
        process.terminate()
        output, logs = process.communicate()
    # An excerpt renderer may be running, besides the worker and the prober.
    assert (process.returncode, sum("common.parallel" not in str(command) for command, _ in children)) == (0, 2)
    assert PASSWORD not in repr(
        [event_collector.received, response_bodies, children, output, logs, gallery.read_bytes()]
    )
    name = f"rtsp://127.0.0.1:{rtsp_server.port}/a"
    for line in (f'edgeface_source_up{{source="{name}"}} 1', f'edgeface_source_up{{source="{name} (2)"}} 0'):
        assert line in response_bodies[0]
    for metric in ("frame_rate", "shed_frames_total", "worker_restarts_total", 'stage_seconds_count{stage="embed"}'):
        assert f"edgeface_{metric}" in response_bodies[0]
    assert (health_result.returncode, health_result.stdout.split()[0]) == (0, "degraded")
    assert {"source": name, "state": "started", "level": "INFO"}.items() <= next(
        line for line in parse_json_lines(logs) if line.get("state") == "started"
    ).items()
    assert "hopper" not in logs + "".join(response_bodies)
    assert run_cli("health", "--metrics", port).returncode == 1


def test_dead_or_hung_worker_is_restarted_up_to_restart_limit(mjpeg_server_url, gallery, tmp_path, monkeypatch):
    monkeypatch.setattr(live_source, "MAX_RESTARTS", 2)
    (config_path := tmp_path / "live.toml").write_text(
        f'[[camera]]\nsource = "{mjpeg_server_url}/video"\ntimeout = 1\n'
    )
    with start_service(gallery=gallery, config=config_path) as event_collector:
        for signal_number, expected_state, expected_detail in [
            (signal.SIGKILL, "lost", "died (status -9)"),
            (signal.SIGSTOP, "lost", "stopped answering"),
            (signal.SIGKILL, "failed", "after 2 restarts"),
        ]:
            early_event = event_collector.wait_for_message(decision="candidate", final=False)
            (worker,) = list_worker_processes()
            worker.send_signal(signal_number)
            assert expected_detail in event_collector.wait_for_message(state=expected_state).detail
            assert event_collector.find_messages(id=early_event.id, final=True)
            assert not worker.is_running()
        assert event_collector.wait_for_message(state="heartbeat").sources[0].restarts == 2
        assert not list_worker_processes()
    assert "after 2 restarts" in event_collector.result.problems[0]


def test_delayed_camera_sheds_frames_until_delay_recovers(mjpeg_server_url, gallery, monkeypatch):
    # The main process is blocked once, for 4 seconds.
    stall_durations, original_handler = [4], SourceState.handle_message

    def stall_and_handle_message(state, message):
        if stall_durations and state.state == "started":
            time.sleep(stall_durations.pop())
        return original_handler(state, message)

    monkeypatch.setattr(SourceState, "handle_message", stall_and_handle_message)
    with start_service(f"{mjpeg_server_url}/video", gallery) as event_collector:
        event_collector.wait_for_message(0, state="degraded", detail="overloaded: frames are being shed")
        wait_until(lambda: event_collector.wait_for_message(state="heartbeat").sources[0].delay < 1)
    assert 0 < event_collector.result.shed < event_collector.result.frames


def test_delayed_file_skips_to_key_frames_and_is_read_to_end(gallery, tmp_path):
    clip = write_camera_clip(tmp_path / "long.ts", [compose_frame(size=(128, 96))] * 180, gop_size=15)
    with start_service(clip, gallery) as event_collector:
        event_collector.wait_for_message(0, state="started")
        (worker,) = list_worker_processes()
        worker.suspend()
        time.sleep(3)
        worker.resume()
        event_collector.wait_for_message(0, state="finished")
    assert event_collector.find_messages(state="degraded", detail="overloaded: frames are being shed")
    assert (event_collector.result.frames, event_collector.result.problems) == (180, [])
    assert 0 < event_collector.result.shed < 6 / ANALYSIS_STEP_SECONDS


def test_enrollment_and_removal_apply_to_open_encounter(gallery, tmp_path):
    port = find_free_port()
    sender = ClipSender(f"udp://127.0.0.1:{port}?pkt_size=1316", write_stranger_clip(tmp_path / "a.ts"), "mpegts")
    with sender, start_service(f"udp://127.0.0.1:{port}", gallery) as event_collector:
        event_collector.wait_for_message(0, state="started")
        wait_until(lambda: event_collector.wait_for_message(state="heartbeat").frames > 20)
        assert not event_collector.find_messages(decision="candidate")
        edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
        alert = event_collector.wait_for_message(0, decision="candidate")
        edgeface.remove_people("collins", gallery)
    assert not event_collector.result.events[-1].candidates
    assert (alert.candidates[0].person, alert.gallery.people, alert.final) == ("collins", 2, False)
