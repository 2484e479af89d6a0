"""Tests of resuming a replay, and of running a replay on a Ray cluster."""

import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from conftest import (
    COLLINS,
    EDGEFACE_COMMAND,
    GALLERY_PACK,
    HOPPER,
    SHARED_DIRECTORY,
    compose_frame,
    enroll_hopper,
    parse_json_lines,
    run_cli,
    save_jpeg,
)
from support.database import execute_sql
from support.loopback_cameras import find_free_port, start_process, wait_until

import edgeface
from edgeface.common.errors import UsageError
from edgeface.demo import write_clip
from edgeface.media.streams.camera import Camera
from edgeface.review import retention
from edgeface.runtime.messages import Assignment, FramesProcessed
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.workers import ray_pool
from edgeface.storage.database import Gallery

# The clip must take long enough for a test to interrupt it.
LONG_CLIP_FRAME_COUNT = {"sface": 150, "dlib": 40}[GALLERY_PACK]


@pytest.fixture(scope="module")
def _archive_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    for name, portrait, frame_count in [
        ("1", HOPPER, 5),
        ("2", COLLINS, 5),
        ("3", HOPPER[:, ::-1], LONG_CLIP_FRAME_COUNT),
    ]:
        write_clip(
            directory / f"{name}.mp4", [compose_frame((portrait, 10, 10), size=(240, 240))] * frame_count, frame_rate=5
        )
    return directory


@pytest.fixture
def archive(_archive_template, tmp_path):
    """A writable directory with two short clips and one long clip."""
    return Path(shutil.copytree(_archive_template, tmp_path / "archive"))


def clear_stream_and_seq(events):
    return [{**event, "stream": None, "seq": None} for event in events]


def test_resumed_replay_writes_same_events_as_uninterrupted_replay(archive, gallery, tmp_path):
    output_path = tmp_path / "events.jsonl"
    arguments = ["replay", archive, "--gallery", gallery, "--jsonl", output_path]
    with start_process([*EDGEFACE_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_until(lambda: output_path.exists() and "3.mp4" in output_path.read_text())
    events_before_kill = [
        event for event in parse_json_lines(output_path.read_text()) if "3.mp4" not in event["source"]
    ]
    resume_result = run_cli(*arguments, "--resume")
    assert (resume_result.returncode, resume_result.stderr.count("2 of 3 clips are finished")) == (0, 1)
    assert f"{LONG_CLIP_FRAME_COUNT} frames" in resume_result.stdout
    events_after_resume = parse_json_lines(output_path.read_text())
    assert events_after_resume[: len(events_before_kill)] == events_before_kill
    assert clear_stream_and_seq(events_after_resume) == clear_stream_and_seq(
        json.loads(event.to_json()) for event in edgeface.replay(archive, gallery).events
    )


def test_interrupted_clip_is_searched_again_on_resume(archive, gallery):
    clip, stop_event = archive / "3.mp4", threading.Event()
    (summary,) = edgeface.replay(clip, gallery, stop=stop_event, on_event=lambda _: stop_event.set()).clips
    assert summary.notice == "interrupted before its end"
    assert edgeface.replay(clip, gallery, resume=True).frames == LONG_CLIP_FRAME_COUNT


def test_checkpoint_is_valid_only_for_same_file_and_search(archive, gallery, tmp_path, monkeypatch):
    def resume_and_count_frames(**options):
        return edgeface.replay(clip, gallery, resume=True, **options).frames

    clip = archive / "2.mp4"
    assert resume_and_count_frames() == 5
    assert resume_and_count_frames() == 0, "the checkpoint was not used"
    assert resume_and_count_frames(fpir=0.002) == 5, "the checkpoint was used for another fpir"
    monkeypatch.chdir(archive)
    assert [event.source for event in edgeface.replay("2.mp4", gallery, resume=True).events] == ["2.mp4"]
    original_stat = clip.stat()
    clip.write_bytes(clip.read_bytes())
    os.utime(clip, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert resume_and_count_frames() == 5, "the checkpoint was used for a rewritten file"
    edgeface.enroll(save_jpeg(tmp_path / "collins.jpg", COLLINS), gallery)
    result = edgeface.replay(clip, gallery, resume=True)
    assert result.frames == 5, "the checkpoint was used after an enrolment"
    assert result.events[-1].candidates[0].person == "collins"
    execute_sql(gallery, "DELETE FROM sightings")
    assert resume_and_count_frames() == 5, "the checkpoint was used although its sightings were deleted"


def test_purge_erases_expired_checkpoints(archive, gallery):
    edgeface.replay(archive / "1.mp4", gallery)
    assert execute_sql(gallery, "SELECT count(*) FROM finished_clips") == [(1,)]
    with closing(Gallery(gallery)) as store:
        retention.set_retention_days(store, 0)
        retention.purge_expired_images(store)
    assert execute_sql(gallery, "SELECT count(*) FROM finished_clips") == [(0,)]


@pytest.mark.parametrize("options", [{"fpir": 1}, {"truth": "truth.csv"}, {"annotate": "copies"}])
def test_resume_rejects_options_whose_results_are_not_stored(archive, gallery, options):
    with pytest.raises(UsageError, match="--resume cannot"):
        edgeface.replay(archive, gallery, resume=True, **options)


@pytest.fixture(scope="module")
def cluster_run(_archive_template, tmp_path_factory):
    """The observations of one replay on a local cluster, during which the long clip's worker was killed."""
    directory = tmp_path_factory.mktemp("cluster")
    archive = Path(shutil.copytree(_archive_template, directory / "archive"))
    (archive / "4.mp4").write_bytes(b"")
    socket_addresses, command_lines = [], []

    def find_long_clip_worker():
        time.sleep(0.1)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if child.name().startswith("ray::") and any(file.path.endswith("3.mp4") for file in child.open_files()):
                    return child
        return None

    def inspect_cluster_and_kill_worker():
        worker = wait_until(find_long_clip_worker, 120)
        worker.suspend()  # This prevents the task from finishing during the inspection.
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                command_lines.append(" ".join(process.cmdline()))
                socket_addresses.extend(
                    endpoint.ip
                    for connection in process.net_connections("tcp")
                    for endpoint in (connection.laddr, connection.raddr)
                    if endpoint
                )
        worker.kill()

    with pytest.MonkeyPatch.context() as patch:
        if GALLERY_PACK != "dlib":
            patch.setenv("EDGEFACE_MODELS", str(SHARED_DIRECTORY / "models"))
        gallery = enroll_hopper(directory, pack=GALLERY_PACK)
        expected_result = edgeface.replay(archive, gallery)
        original_environment, original_children = dict(os.environ), set(psutil.Process().children())
        with ThreadPoolExecutor() as pool:
            kill_future = pool.submit(inspect_cluster_and_kill_worker)
            result = edgeface.replay(archive, gallery, ray="local")
            kill_future.result()
        return SimpleNamespace(
            result=result,
            expected_result=expected_result,
            socket_addresses=socket_addresses,
            command_lines=command_lines,
            leaked_children=set(psutil.Process().children()) - original_children,
            environment_changes=set(os.environ.items()) ^ set(original_environment.items()),
        )


def test_cluster_retries_killed_task_and_gives_same_events(cluster_run):
    result, expected_result = cluster_run.result, cluster_run.expected_result
    assert (result.frames, result.problems) == (10 + LONG_CLIP_FRAME_COUNT, expected_result.problems)
    assert [replace(event, stream="") for event in result.events] == [
        replace(event, stream="") for event in expected_result.events
    ]


def test_local_cluster_uses_only_loopback_and_starts_no_dashboard(cluster_run):
    assert {address.removeprefix("::ffff:") for address in cluster_run.socket_addresses} == {"127.0.0.1"}
    assert not any("dashboard.py" in command_line for command_line in cluster_run.command_lines)


def test_local_cluster_leaves_no_process_or_environment_change(cluster_run):
    assert (cluster_run.leaked_children, cluster_run.environment_changes) == (set(), set())


def test_ray_task_returns_no_crop_embedding_or_ranking_for_stranger(archive, gallery):
    with closing(Gallery(gallery)) as store:
        search = GallerySearch(store, pack := store.resolve_pack(None, None), 0.001, "replay")
    node_config = ray_pool._NodeConfig(pack.reference, None, pack.fingerprint, "cpu")
    messages = ray_pool._run_task(
        Assignment(Camera(source="2.mp4"), "cpu", search.criteria, False), archive, node_config, search.index
    )
    progress_messages = [message for message in messages if isinstance(message, FramesProcessed)]
    recognitions = [recognition for message in progress_messages for recognition in message.recognitions]
    assert [
        (
            recognition.decision,
            recognition.best_sample.crop,
            recognition.best_sample.stacked_crop,
            recognition.best_sample.features,
            recognition.fused_embedding,
            recognition.crops,
            recognition.ranking,
            recognition.history,
        )
        for recognition in recognitions
    ] == [("unknown", None, None, None, None, (), (), ())]


def test_unreachable_or_malformed_cluster_address_raises_error(archive, gallery):
    with pytest.raises(edgeface.EdgefaceError, match="cannot connect to the cluster"):
        edgeface.replay(archive, gallery, ray=f"127.0.0.1:{find_free_port()}")
    with pytest.raises(UsageError, match="HOST:PORT"):
        edgeface.replay(archive, gallery, ray="lokal")
