"""Atomic storage of annotated copies, outside the searched footage and never over another clip's copy."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from edgeface.common import staging
from edgeface.common.checksum import compute_sha256
from edgeface.common.errors import InputError, UsageError
from edgeface.media.file_discovery import list_visible_entries

_MP4_COMMENT = "Annotated by edgeface. Boxes are candidates for review, not identifications."
_TAIL_BYTES = 1024  # An annotated copy's metadata tags are within this many bytes of its end.
# The staging directory is hidden, and its name is fixed because a clip's name may already have the maximum length.
_STAGING_PREFIX, _STAGING_FILENAME = ".copy", "clip.mp4"

log = logging.getLogger(__name__)


class AnnotatedCopyWriter:
    """Writes copies to the --annotate directory. Each copy is tagged with the SHA-256 of its source clip."""

    def __init__(self, output_directory: Path, clips: Sequence[Path], input_paths: Sequence[Path]) -> None:
        """Create `output_directory`, unless a copy would overwrite footage or be written inside `input_paths`.

        `input_paths` are the files and directories in which `clips` were found.
        """
        self._output_paths = _assign_output_paths(output_directory, clips)
        real_directories = {
            Path(os.path.realpath(directory))
            for directory in (output_directory, *(path.parent for path in self._output_paths.values()))
        }
        for input_path in input_paths:
            if any(
                directory.is_relative_to(root)
                for root in _find_reachable_roots(input_path)
                for directory in real_directories
            ):
                raise UsageError(
                    f"--annotate {output_directory} would write among the footage in {input_path};"
                    " choose another directory"
                )
        source_paths = {clip.resolve() for clip in clips}
        for output_path in self._output_paths.values():
            if os.path.lexists(output_path) and (
                output_path.resolve() in source_paths or not is_annotated_copy(output_path)
            ):
                raise UsageError(f"--annotate would overwrite {output_path}; choose another directory")
        output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for directory_name, _, _ in os.walk(output_directory):
            staging.remove_stale_directories(Path(directory_name), _STAGING_FILENAME)

    def write_copy(self, clip: Path, encode: Callable[[BinaryIO, str], None], suffix: str = "") -> None:
        """Store the copy of `clip`. `suffix` is appended to its stem, to distinguish the clip's video streams.

        `encode(file, comment)` writes the MP4 to an anonymous file, which gets a path only when it is complete.
        """
        default_path, checksum = self._output_paths[clip], compute_sha256(clip)
        default_path = default_path.with_stem(default_path.stem + suffix)
        (directory := default_path.parent).mkdir(mode=0o700, parents=True, exist_ok=True)
        with staging.open_anonymous_file(directory) as file:
            encode(file, f"{_MP4_COMMENT} Source SHA-256: {checksum}")
            with staging.create_staging_path(directory / _STAGING_PREFIX, _STAGING_FILENAME) as staging_path:
                staging.link_anonymous_file(file, staging_path)
                with staging.lock_directory(directory):  # The lock stops another run from choosing the same path.
                    output_path = _choose_output_path(default_path, checksum)
                    staging.commit_staged_file(staging_path, output_path)
        if output_path != default_path:
            log.warning(
                "%s is already a copy of other footage, so %s was written as %s.", default_path, clip, output_path.name
            )


def is_annotated_copy(path: Path) -> bool:
    """Return whether --annotate wrote the file at `path`."""
    return _MP4_COMMENT.encode() in _read_tail(path)


def exclude_annotated_copies(clips: Sequence[Path], problems: list[str]) -> list[Path]:
    """Return `clips` without annotated copies, in which a candidate would be found a second time.

    Each excluded clip is logged as a warning or, if no clip remains, appended to `problems`.
    """
    message_by_copy = {
        clip: f"{clip}: not searched, since it is an annotated copy" for clip in clips if is_annotated_copy(clip)
    }
    originals = [clip for clip in clips if clip not in message_by_copy]
    for message in message_by_copy.values():
        if originals:
            log.warning(message)
        else:
            problems.append(message)
    return originals


def _read_tail(path: Path) -> bytes:
    """Return the last `_TAIL_BYTES` of `path`, or no bytes if it is not a readable regular file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
                return file.read()
    return b""


def _assign_output_paths(output_directory: Path, clips: Sequence[Path]) -> dict[Path, Path]:
    """Map each clip to a unique MP4 path in `output_directory`, mirroring the clips' names and directory tree."""
    # Unlike the pathlib methods, abspath collapses `..` without resolving symbolic links.
    absolute_paths = {clip: Path(os.path.abspath(clip)) for clip in clips}  # noqa: PTH100
    common_root = os.path.commonpath([path.parent for path in absolute_paths.values()] or [Path("/")])
    output_paths: dict[Path, Path] = {}
    used_paths: set[Path] = set()
    for clip, absolute_path in sorted(absolute_paths.items(), key=lambda item: item[1].suffix != ".mp4"):
        output_path = output_directory / absolute_path.relative_to(common_root).with_suffix(".mp4")
        while output_path in used_paths:  # Clips such as a.mov and a.mp4 would otherwise collide.
            output_path = output_path.with_stem(f"{output_path.stem}-{absolute_path.suffix[1:]}")
        output_paths[clip] = output_path
        used_paths.add(output_path)
    return output_paths


def _choose_output_path(default_path: Path, checksum: str) -> Path:
    """Return the path of the earlier copy of the clip with `checksum`, or else an unused path."""
    possible_paths = default_path, default_path.with_stem(f"{default_path.stem}-{checksum[:12]}")
    existing_copies = [path for path in possible_paths if checksum.encode() in _read_tail(path)]
    if not (usable_paths := existing_copies or [path for path in possible_paths if not os.path.lexists(path)]):
        raise InputError(f"{default_path}: not written, since both this name and {possible_paths[1].name} are taken")
    return usable_paths[0]


def _find_reachable_roots(input_path: Path) -> set[Path]:
    """Return the real paths of the directory trees that a search of `input_path` reads, following symbolic links.

    The target of a dangling link is included, because it may be created later.
    """
    roots = {input_path.resolve()} if input_path.is_dir() else set()
    pending_directories = list(roots)
    while pending_directories:
        directory = pending_directories.pop()
        with suppress(OSError):  # The search itself reports unreadable directories.
            for child in list_visible_entries(directory):
                if not child.is_symlink():
                    pending_directories += [child] if child.is_dir() else []
                # The search does not follow a link to an ancestor directory.
                elif (link_target := Path(os.path.realpath(child))) not in roots and not directory.is_relative_to(
                    link_target
                ):
                    roots.add(link_target)
                    pending_directories.append(link_target)
    return roots
