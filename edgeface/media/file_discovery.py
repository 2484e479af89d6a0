"""Expansion of a user's file and directory paths to lists of photos and clips."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeface.common.errors import describe_error
from edgeface.media.skipped_files import describe_skipped_footage, describe_skipped_photo

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"})
PHOTO_SUFFIXES |= {".bmp", ".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pnm"}
CLIP_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".3gp", ".wmv", ".flv"}
)
CLIP_SUFFIXES |= {".asf", ".m2t", ".vob", ".3g2", ".3gpp", ".f4v", ".qt", ".divx", ".mpe", ".m2p", ".vro", ".tod"}
CLIP_SUFFIXES |= {".trp", ".dav", ".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".m1v", ".m2v", ".mpv"}
MAX_DIRECTORY_DEPTH = 100
# File servers, archivers and Windows keep thumbnails and deleted files in these directories.
_IGNORED_DIRECTORY_NAMES = frozenset(
    {"@eadir", "__macosx", "$recycle.bin", "#recycle", "system volume information", "lost+found"}
)


def expand_paths(
    paths: Iterable[str | Path], suffixes: frozenset[str], allow_empty: bool = False
) -> tuple[list[Path], list[str]]:
    """Return the distinct files that `paths` name or contain, and a problem message for each path that yields none.

    Directories are searched recursively for `suffixes`. A skipped file also gets a message if it could contain the
    type of media that `suffixes` selects: footage, or a photo.
    """
    skip_messages: dict[Path, str] = {}
    files: dict[Path, Path] = {}
    problems, empty_directory_problems = list[str](), list[str]()
    for raw_path in paths:
        path, matching_files = Path(raw_path), []
        if "://" in str(raw_path):  # The message omits most of the URL, because it may contain a password.
            problems.append(f"{str(raw_path).partition(':')[0]}://...: only files can be read, not streams")
        elif path.is_dir():
            if (
                not (matching_files := list(_walk_directory(path, suffixes, problems, skip_messages)))
                and not allow_empty
            ):
                empty_directory_problems.append(f"{path}: the folder has no {', '.join(sorted(suffixes))} files")
        elif path.is_file():
            matching_files = [path]
        else:
            problems.append(f"{path}: {'not a regular file' if path.exists() else 'no such file or folder'}")
        for file in matching_files:
            files.setdefault(_resolve_parent(file), file)
    # A skipped file is not a problem if `paths` also names it explicitly.
    skipped_file_problems = [message for file, message in skip_messages.items() if file not in files]
    return list(files.values()), problems + skipped_file_problems + empty_directory_problems


def is_video(path: Path) -> bool:
    """Return whether `path` has a clip's suffix."""
    return path.suffix.lower() in CLIP_SUFFIXES


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, sorted by name, without hidden files and system directories."""
    names = sorted(entry.name for entry in directory.iterdir())
    return [
        directory / name for name in names if not name.startswith(".") and name.lower() not in _IGNORED_DIRECTORY_NAMES
    ]


def _resolve_parent(file: Path) -> Path:
    """Return `file` with its parent directory resolved, as a key for deduplication."""
    return file.parent.resolve() / file.name


def _walk_directory(
    directory: Path,
    suffixes: frozenset[str],
    problems: list[str],
    skip_messages: dict[Path, str],
    ancestors: tuple[Path, ...] = (),
) -> Iterator[Path]:
    """Yield the files with `suffixes` under `directory`, recursively. `ancestors` is used to detect symlink cycles."""
    try:
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise OSError(f"more than {MAX_DIRECTORY_DEPTH} folders deep")
        ancestors = (*ancestors, directory.resolve())
        entries = [(path, path.is_dir()) for path in list_visible_entries(directory)]
    except OSError as error:
        problems.append(f"{directory}: {describe_error(error)}")
        return
    clip_stems, photo_stems = (
        {path.stem.lower() for path, _ in entries if path.suffix.lower() in media_suffixes}
        for media_suffixes in (CLIP_SUFFIXES, PHOTO_SUFFIXES)
    )
    for path, is_directory in entries:
        if is_directory:
            target = path.resolve()
            if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
                yield from _walk_directory(path, suffixes, problems, skip_messages, ancestors)
        elif path.suffix.lower() in suffixes:
            if path.is_file():
                yield path
            else:
                problems.append(f"{path}: not a regular file")
        elif reason := (
            (suffixes >= PHOTO_SUFFIXES and describe_skipped_photo(path, photo_stems))
            or (suffixes >= CLIP_SUFFIXES and describe_skipped_footage(path, clip_stems))
        ):
            skip_messages.setdefault(_resolve_parent(path), f"{path}: {reason}")
