"""Tests of the output paths of annotated copies, and of their atomic writing."""

import os
import shutil
import subprocess
import sys

import av
import pytest
from conftest import compose_frame

import edgeface
from edgeface.common.errors import UsageError
from edgeface.common.staging import lock_directory
from edgeface.demo import write_clip
from edgeface.reports.annotator import Annotator
from edgeface.reports.copy_writer import AnnotatedCopyWriter, exclude_annotated_copies


def test_annotate_rejects_overwriting_footage_and_fpir_of_one(gallery, clips, tmp_path):
    shutil.copy(clips / "stranger.mp4", tmp_path / "both.mp4")
    for output_directory in (clips, tmp_path):
        with pytest.raises(UsageError, match="would overwrite"):
            Annotator(output_directory, [clips / "both.mp4"], False)
    with pytest.raises(UsageError, match="would blur nobody"):
        edgeface.replay(clips, gallery, fpir=1, annotate=tmp_path / "out")


def test_output_directory_reachable_from_input_paths_is_rejected(tmp_path):
    footage_directory, linked_directory, output_directory = (
        tmp_path / name for name in ("footage", "elsewhere", "out")
    )
    for directory in (footage_directory / "day", linked_directory, output_directory):
        directory.mkdir(parents=True)
    (clip := footage_directory / "day/1.mkv").touch()
    (tmp_path / "alias").symlink_to(footage_directory)
    (footage_directory / "day/more").symlink_to(linked_directory)
    (linked_directory / "soon").symlink_to(tmp_path / "not yet")
    (footage_directory / "up").symlink_to(tmp_path)  # A search does not follow a link to an ancestor directory.
    for name in ("footage", "footage/new/deep", "alias/new", "elsewhere/new", "not yet", "out/../footage"):
        with pytest.raises(UsageError, match="among the footage"):
            Annotator(tmp_path / name, [clip], False, input_paths=[footage_directory])
    assert not (footage_directory / "new").exists()
    Annotator(output_directory, [clip], False, input_paths=[footage_directory])
    Annotator(footage_directory, [clip], False, input_paths=[clip])  # The input is a file, so no directory is searched.


def test_clips_with_same_name_get_separate_copies_and_copies_are_not_searched(gallery, clips, tmp_path):
    output_directory, frame_counts = tmp_path / "out", []
    for camera_name, frame_count in (("u1", 3), ("u2", 4), ("u1", 3), ("u2", 4)):
        if not (clip := tmp_path / camera_name / "0001.mkv").exists():
            clip.parent.mkdir()
            write_clip(clip, [compose_frame(size=(64, 64))] * frame_count)
        assert not edgeface.replay(clip, gallery, annotate=output_directory).problems
    for copy_path in (copy_paths := sorted(output_directory.iterdir(), key=lambda path: len(path.name))):
        with av.open(copy_path) as container:
            frame_counts.append(container.streams.video[0].frames)
    assert (copy_paths[0].name, frame_counts) == ("0001.mp4", [3, 4])
    problems = []
    assert (exclude_annotated_copies([*copy_paths, clips / "both.mp4"], problems), problems) == (
        [clips / "both.mp4"],
        [],
    )
    assert not exclude_annotated_copies(copy_paths[:1], problems)
    assert "it is an annotated copy" in problems[0]


SIGKILL_SCRIPT = """
import os, sys
from pathlib import Path
from edgeface.reports.copy_writer import AnnotatedCopyWriter
def encode(file, comment):
    file.write(b"faces" * 100_000)
    os.kill(os.getpid(), 9)
AnnotatedCopyWriter(Path(sys.argv[1]), [clip := Path(sys.argv[2])], []).write_copy(clip, encode)
"""


def test_killed_process_leaves_no_partial_copy(clips, tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", SIGKILL_SCRIPT, tmp_path, clips / "both.mp4"], check=False).returncode
        == -9
    )
    assert not list(tmp_path.iterdir())


def test_copy_is_complete_and_private_without_o_tmpfile(clips, tmp_path, monkeypatch):
    # A kernel that does not support O_TMPFILE interprets the flag as O_DIRECTORY.
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    AnnotatedCopyWriter(tmp_path, [clip := clips / "both.mp4"], []).write_copy(
        clip, lambda file, _: file.write(b"whole")
    )
    assert [(path.read_bytes(), path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [(b"whole", 0o600)]


def test_only_staging_files_of_dead_processes_are_removed(tmp_path):
    preserved_names = [
        ".partial-writing1/clip.mp4",
        ".partial-my notes/clip.mp4",
        ".partial-abcdefgh/notes",
        "mine/clip.mp4",
    ]
    for name in [*preserved_names, "day/.partial-k1lled_0/clip.mp4"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"faces")
    (tmp_path / ".partial-a_link_0").symlink_to(tmp_path / "mine")
    with lock_directory((tmp_path / preserved_names[0]).parent):
        AnnotatedCopyWriter(tmp_path, [], [])
    assert all((tmp_path / name).exists() for name in preserved_names)
    assert not list((tmp_path / "day").iterdir())
