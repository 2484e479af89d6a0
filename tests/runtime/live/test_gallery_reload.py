"""Tests of gallery changes during a search: expiry and removal of people, and replacement of the file."""

import shutil
import threading
from contextlib import closing

import pytest
from conftest import COLLINS, HOPPER, get_final_events, save_jpeg
from support.console_clients import record_sighting
from support.database import execute_sql
from support.loopback_cameras import wait_until
from support.service import start_service, start_udp_camera, write_stranger_clip

import edgeface
from edgeface.inference.packs import get_built_in_directory
from edgeface.runtime.live.reloader import GalleryReloader
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery


@pytest.fixture
def camera_url(tmp_path):
    """The URL of a camera that shows Collins, who is not enrolled."""
    with start_udp_camera(write_stranger_clip(tmp_path / "a.ts")) as address:
        yield address


def test_run_continues_when_last_person_is_removed_during_stranger_encounter(gallery, camera_url, tmp_path):
    with start_service(camera_url, gallery) as event_collector:
        wait_until(lambda: event_collector.wait_for_message(state="heartbeat").frames > 15)
        edgeface.remove_people("hopper", gallery)
        frame_count_after_removal = event_collector.wait_for_message(state="heartbeat").frames
        wait_until(lambda: event_collector.wait_for_message(state="heartbeat").frames > frame_count_after_removal + 20)
        edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
        assert event_collector.wait_for_message(0, decision="candidate").candidates[0].person == "collins"
    assert event_collector.result.problems == []


@pytest.mark.parametrize(("replace_file", "has_same_stream"), [(shutil.copyfile, True), (shutil.move, False)])
def test_replacement_gallery_with_same_revision_is_reloaded(
    gallery, camera_url, tmp_path, replace_file, has_same_stream
):
    replacement_path = tmp_path / "other.db"
    if has_same_stream:
        shutil.copy(gallery, replacement_path)
    else:
        edgeface.enroll(
            save_jpeg(tmp_path / "hopper.jpg", HOPPER), replacement_path, pack=edgeface.check_gallery(gallery).pack
        )
    edgeface.enroll(save_jpeg(tmp_path / "Ann.jpg", COLLINS), gallery)
    edgeface.enroll(save_jpeg(tmp_path / "Bea.jpg", COLLINS), replacement_path)
    assert execute_sql(gallery, "SELECT revision FROM gallery") == execute_sql(
        replacement_path, "SELECT revision FROM gallery"
    )
    with start_service(camera_url, gallery) as event_collector:
        early_event = event_collector.wait_for_message(0, decision="candidate")
        replace_file(replacement_path, gallery)
        for _ in range(2):
            event_collector.wait_for_message(state="heartbeat")
    final_event = event_collector.result.events[-1]
    assert (early_event.candidates[0].person, [candidate.person for candidate in final_event.candidates]) == (
        "Ann",
        ["Bea"],
    )
    assert (final_event.stream == early_event.stream, event_collector.result.problems) == (has_same_stream, [])
    assert execute_sql(gallery, "SELECT event FROM sightings ORDER BY rowid")[-1] == (final_event.to_json(),)
    assert edgeface.verify_audit(gallery).problems == []


def test_run_warns_when_restored_backup_lacks_unreviewed_sightings(gallery, tmp_path, caplog):
    backup_path = shutil.copy(gallery, tmp_path / "backup.db")
    with closing(Gallery(gallery)) as store:
        record_sighting(store, 1, "hopper")
    with start_service((), gallery) as event_collector:
        event_collector.wait_for_message(state="heartbeat")
        shutil.move(backup_path, gallery)
        wait_until(lambda: "Unreviewed sightings that the new file lacks: 1." in caplog.text)


def test_reloader_stops_polling_after_a_change_of_pack(gallery):
    with closing(Gallery(gallery)) as store:
        search = GallerySearch(store, store.resolve_pack(None, None), 0.001, "live")
        initial_threads = set(threading.enumerate())
        with closing(GalleryReloader(search)) as reloader:
            (polling_thread,) = set(threading.enumerate()) - initial_threads
            execute_sql(gallery, "UPDATE gallery SET pack = 'other', fingerprint = 'other', revision = revision + 1")
            wait_until(lambda: not polling_thread.is_alive())
            with pytest.raises(edgeface.EdgefaceError, match="is now for another pack, other"):
                _ = reloader.snapshot


def test_run_reloads_gallery_after_pack_manifest_is_moved(shared_directory, camera_url, tmp_path):
    pack_directory, gallery = shutil.copytree(get_built_in_directory(), tmp_path / "pack"), tmp_path / "g.db"
    options = {"pack": "sface", "models": shared_directory / "models"}
    edgeface.enroll(
        save_jpeg(tmp_path / "hopper.jpg", HOPPER), gallery, **{**options, "pack": pack_directory / "sface.toml"}
    )
    with start_service(camera_url, gallery, models=shared_directory / "models") as event_collector:
        event_collector.wait_for_message(0, state="started")
        pack_directory.rename(tmp_path / "moved")
        edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery, **options)
        event_collector.wait_for_message(0, decision="candidate")


@pytest.mark.parametrize("change", ["expire", "remove"])
def test_person_expired_or_removed_during_replay_is_no_longer_named(gallery, clips, tmp_path, caplog, change):
    def apply_change_on_first_alert(event):
        if event.seq == 1 and change == "expire":
            edgeface.set_terms("hopper", gallery, expires="2020-01-01")
        elif event.seq == 1:
            edgeface.remove_people("hopper", gallery)

    clip_copies = [shutil.copy(clips / "both.mp4", tmp_path / f"{index}.mp4") for index in range(2)]
    first_event, *later_events = edgeface.replay(clip_copies, gallery, on_event=apply_change_on_first_alert).events
    assert (first_event.decision, sorted(event.decision for event in later_events)) == (
        "candidate",
        ["unknown"] * 3 + ["withdrawn"],
    )
    assert not any(event.candidates for event in later_events)
    assert execute_sql(gallery, "SELECT count(*), count(picture) FROM sightings") == [(2, 0)]
    assert "hopper has expired or been removed" in caplog.text


def test_expired_people_are_reported_as_not_searched_and_excluded_from_fpir(gallery, clips, tmp_path, caplog):
    edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery, expires="2020-01-01")
    clip = shutil.copy(clips / "stranger.mp4", tmp_path)
    (truth_path := tmp_path / "truth.csv").write_text("clip,person\nstranger.mp4,collins\n")
    result = edgeface.replay(clip, gallery, truth=truth_path)
    assert (result.not_searched, [event.decision for event in get_final_events(result)]) == (
        {"collins": "expired"},
        ["unknown"],
    )
    assert "Not searched for (expired): collins." in caplog.text
    truth_path.write_text("clip,person\nstranger.mp4,someone else\n")
    stranger_result = edgeface.replay(clip, gallery, truth=truth_path)
    assert (result.metrics.overall.fpir.of, stranger_result.metrics.overall.fpir.of) == (0, 1)
    edgeface.set_terms("hopper", gallery, expires="2020-01-01")
    with pytest.raises(edgeface.EdgefaceError, match="everyone in it has expired"):
        edgeface.identify(tmp_path / "collins.jpg", gallery)
