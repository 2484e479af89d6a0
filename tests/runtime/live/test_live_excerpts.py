"""Tests that a live candidate's excerpt is stored whatever happens after the alert, or that the reason is logged."""

import io
import threading
from contextlib import closing, contextmanager, suppress

import av
import psutil
import pytest
from conftest import HOPPER, compose_frame
from support.loopback_cameras import ClipSender, find_free_port, wait_until, write_camera_clip
from support.service import list_renderer_processes, list_worker_processes, start_service, write_portrait_clip

from edgeface.review import images
from edgeface.storage.database import Gallery


@contextmanager
def start_alerting_camera(gallery, directory, clip=None):
    """Run the service on a UDP camera until it alerts. Yield the sender, the collector and `remove_camera`."""
    url, settings_path, reload_event = f"udp://127.0.0.1:{find_free_port()}", directory / "run.toml", threading.Event()
    settings_path.write_text(f'[[camera]]\nname = "door"\nsource = "{url}"\n')

    def remove_camera():
        settings_path.write_text("")
        reload_event.set()

    with (
        ClipSender(f"{url}?pkt_size=1316", clip or write_portrait_clip(directory / "a.ts"), "mpegts") as sender,
        start_service(gallery=gallery, config=settings_path, reload=reload_event) as event_collector,
    ):
        event_collector.wait_for_message(0, decision="candidate")
        yield sender, event_collector, remove_camera


def get_alert_ids(event_collector):
    return [alert.id for alert in event_collector.find_messages(decision="candidate", final=False)]


def count_excerpt_frames(gallery, alert_id):
    """Return the number of frames in the stored excerpt of `alert_id`, or 0 if there is none."""
    with closing(Gallery(gallery)) as store:
        excerpt = images.load_excerpt(store, alert_id)
    if not excerpt:
        return 0
    with av.open(io.BytesIO(excerpt[0])) as container:
        return len(list(container.decode(video=0)))


def wait_for_first_excerpt(gallery, event_collector):
    return wait_until(lambda: count_excerpt_frames(gallery, get_alert_ids(event_collector)[0]))


def test_excerpt_is_stored_if_camera_stops_and_goes_idle(gallery, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeface.runtime.live.live_source.IDLE_TIMEOUT_SECONDS", 0)
    with start_alerting_camera(gallery, tmp_path) as (sender, event_collector, _):
        sender.stalled = True
        event_collector.wait_for_message(0, state="idle")
        assert wait_for_first_excerpt(gallery, event_collector)


def test_excerpt_is_stored_if_camera_reconnects(gallery, tmp_path):
    with start_alerting_camera(gallery, tmp_path) as (sender, event_collector, _):
        sender.stalled = True
        event_collector.wait_for_message(0, state="lost")
        sender.stalled = False
        assert wait_for_first_excerpt(gallery, event_collector)


def test_excerpt_is_stored_if_camera_is_removed(gallery, tmp_path):
    with start_alerting_camera(gallery, tmp_path) as (_, event_collector, remove_camera):
        remove_camera()
        event_collector.wait_for_message(0, state="finished")
        assert wait_for_first_excerpt(gallery, event_collector)


@pytest.mark.parametrize("is_camera_silent", [False, True])
def test_excerpt_is_stored_if_run_is_stopped(gallery, tmp_path, is_camera_silent):
    with start_alerting_camera(gallery, tmp_path) as (sender, event_collector, _):
        sender.stalled = is_camera_silent
    assert count_excerpt_frames(gallery, get_alert_ids(event_collector)[0])
    assert not list_renderer_processes()


def test_every_simultaneous_sighting_gets_an_excerpt(gallery, tmp_path):
    portraits = [(HOPPER, 10 + 250 * column, 10 + 240 * row) for column in range(4) for row in range(2)]
    clip = write_camera_clip(tmp_path / "a.ts", [compose_frame(*portraits, size=(1024, 480))] * 2, 2, gop_size=2)
    with start_alerting_camera(gallery, tmp_path, clip) as (_, event_collector, remove_camera):
        wait_until(lambda: len(get_alert_ids(event_collector)) >= len(portraits))
        remove_camera()
        alert_ids = get_alert_ids(event_collector)[: len(portraits)]
        assert wait_until(lambda: all(count_excerpt_frames(gallery, alert_id) for alert_id in alert_ids))


def test_excerpt_is_stored_if_renderer_and_worker_die(gallery, tmp_path):
    with start_alerting_camera(gallery, tmp_path) as (_, event_collector, _):
        for process in (*wait_until(list_renderer_processes), *list_worker_processes()):
            process.kill()
        assert wait_for_first_excerpt(gallery, event_collector)


def test_reason_is_logged_if_renderer_keeps_dying(gallery, tmp_path, caplog):
    def kill_renderers():
        for process in list_renderer_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return "has no excerpt" in caplog.text

    with start_alerting_camera(gallery, tmp_path) as (_, event_collector, _):
        wait_until(kill_renderers)
    assert f"door: degraded: candidate {get_alert_ids(event_collector)[0]} has no excerpt" in caplog.text
    assert "process died" in caplog.text


@pytest.mark.parametrize(
    ("limit_name", "expected_reason"),
    [("MAX_PENDING_BYTES", "MiB of video"), ("SHUTDOWN_TIMEOUT_SECONDS", "the run stopped")],
)
def test_reason_is_logged_if_limit_is_exceeded(gallery, tmp_path, monkeypatch, caplog, limit_name, expected_reason):
    monkeypatch.setattr(f"edgeface.runtime.live.excerpt_queue.{limit_name}", 0)
    with start_alerting_camera(gallery, tmp_path) as (_, event_collector, _):
        pass
    alert_id = get_alert_ids(event_collector)[0]
    assert any(f"{alert_id} has no excerpt" in message and expected_reason in message for message in caplog.messages)
