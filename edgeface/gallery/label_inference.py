"""Inference of each photo's person from the file and directory names given to `enroll`."""

import logging
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgeface.common.errors import EdgefaceError, InputError, UsageError
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.enrollment import list_labeled_files
from edgeface.gallery.extraction import NewPhoto, TemplateExtractor
from edgeface.gallery.mislabels import MislabelDetector
from edgeface.media.file_discovery import CLIP_SUFFIXES, PHOTO_SUFFIXES, expand_paths, is_video
from edgeface.storage.validation import make_comparison_key, normalize_name, validate_name

_SUFFIXES = PHOTO_SUFFIXES | CLIP_SUFFIXES
# Files that are all numbered below this value may be one person's photos. Otherwise the numbers are person ids.
MIN_NUMERIC_ID = 100
MIN_PHOTOS_TO_COMPARE = 3  # Two photos of one person fail to match too often.

# This pattern matches the file name prefixes that cameras, phones and messaging apps generate.
_CAMERA_PREFIX = re.compile(
    r"_?(img|imgp|mvimg|cimg|dsc[fn]?|pxl|pict|mg|gopr|dji|win|wp|fb_img|received|signal|snapchat|vlcsnap)[ _-]*e?\d"
    r"|whatsapp|screen[ _-]?shot|bildschirmfoto|capture d.écran|captura de pantalla"
    r"|(19|20)\d\d[_.-]?[01]\d[_.-]?[0-3]\d([ _t-]|$)",
    re.IGNORECASE,
)
# This pattern matches words that describe an image and do not identify a person.
_GENERIC_IMAGE_WORD = re.compile(
    r"(photo|foto|picture|pic|image|img|bild|imagen|scan|frame|snapshot|capture|download|file|face|head|shot|headshot"
    r"|mugshot|portrait|selfie|passport|licen[cs]e|id|avatar|thumbnail|thumb|untitled|unnamed|front|frontal|profile"
    r"|side|left|right|view|copy|of|crop|cropped|edited|original|new|old|jpe?g|png)s?",
    re.IGNORECASE,
)
# This pattern matches words that describe a directory and do not identify a person.
_GENERIC_DIRECTORY_WORD = re.compile(
    r"(camera|roll|dcim|folder|album|my|saved|gallery|people|person|staff|missing|wanted|watch|watchlist|list|case"
    r"|suspect|evidence|export|upload|document|desktop|drive|card|test|data|google|whatsapp)s?",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]+")

log = logging.getLogger(__name__)


def infer_photo_labels(
    root: Path, name: str | None = None, get_extractor: Callable[[], TemplateExtractor] | None = None
) -> tuple[list[tuple[str, Path]], list[str]]:
    """Return (person, file) for each photo or video under `root`, and a message for each excluded file.

    A file name that a camera could have generated is never used as a person's name, since "1" would name everyone.
    If `name` is given, it labels every file. `get_extractor` is called only for a directory of files named with small
    numbers, which are person ids if the faces are of different people.
    """
    if name is not None:
        return _label_all_files(root, name)
    labeled_files, problems = list_labeled_files(root, _SUFFIXES)
    retained_files = set(_exclude_live_photo_videos([file for _, file in labeled_files]))
    labeled_files = [(person, file) for person, file in labeled_files if file in retained_files]
    directory = (root if root.is_dir() else root.parent).absolute()
    # A symbolic link is not resolved, so that its own name is used.
    directory_name = normalize_name((directory.resolve() if directory.name == ".." else directory).name)
    top_level_stems = {file: person for person, file in labeled_files if root in (file, file.parent)}
    is_person_directory = _is_full_name(directory_name)
    all_numbers_small = all(int(stem) < MIN_NUMERIC_ID for stem in top_level_stems.values() if stem.isdecimal())
    unnamed_files = [
        file
        for file, stem in top_level_stems.items()
        if (all_numbers_small if stem.isdecimal() else _is_generic_file_name(stem))
        or (is_person_directory and _is_directory_name_variant(stem, directory_name))
    ]
    # A file with the same name as its directory gets the same label under either interpretation.
    same_name_files = [file for file, stem in top_level_stems.items() if stem == directory_name]
    if not (unnamed_files := [file for file in unnamed_files if file not in same_name_files]):
        return labeled_files, problems
    if is_person_directory and len(unnamed_files) + len(same_name_files) == len(labeled_files):
        log.info("%s is taken as one person's folder; --name gives another name.", directory_name)
        return [(directory_name, file) for _, file in labeled_files], problems

    all_numeric = all(top_level_stems[file].isdecimal() for file in unnamed_files)
    if (
        all_numeric
        and not is_person_directory
        and get_extractor
        and _are_different_people(unnamed_files, get_extractor)
    ):
        return labeled_files, problems

    excluded_files = set(unnamed_files)
    named_files = [(person, file) for person, file in labeled_files if file not in excluded_files]
    if is_person_directory or len(unnamed_files) >= len({person for person, _ in named_files}):
        raise EdgefaceError(
            f"{root}: the file name {unnamed_files[0].name} does not say whose photo it is, so nothing was enrolled. "
            f"For one person's photos, give --name {shlex.quote(directory_name) if is_person_directory else 'NAME'}; "
            "for several people's, put each person's in a folder with their name"
        )
    message = "the file's name does not say whose photo it is; move it to that person's folder, or enrol it with --name"
    return named_files, problems + [f"{file}: {message}" for file in unnamed_files]


def list_media_files(root: Path) -> tuple[list[Path], list[str]]:
    """Return the photos and videos under `root`, and a message for each listing error."""
    files, problems = expand_paths([root], _SUFFIXES)
    return _exclude_live_photo_videos(files), problems


def _exclude_live_photo_videos(files: list[Path]) -> list[Path]:
    """Return `files` without the short videos that a phone saves under the same stem as a photo."""
    photo_stems = {file.with_suffix("") for file in files if not is_video(file)}
    return [file for file in files if not is_video(file) or file.with_suffix("") not in photo_stems]


def _label_all_files(root: Path, name: str) -> tuple[list[tuple[str, Path]], list[str]]:
    try:
        name = validate_name(name)
    except InputError as error:
        raise UsageError(f"--name: {error}") from None
    files, problems = list_media_files(root)
    if not files:
        raise EdgefaceError(problems[0])
    return [(name, file) for file in files], problems


def _are_different_people(files: list[Path], get_extractor: Callable[[], TemplateExtractor]) -> bool:
    """Return whether all `files` would be held if labelled as one person, because no face is in the majority."""
    if len(files) < MIN_PHOTOS_TO_COMPARE or not (extractor := get_extractor()).pack.manifest.calibration:
        return False
    photos = extractor.extract_all((NewPhoto("", file, "") for file in files), len(files), [], None)
    if len(templates := [photo.template for photo in photos if photo.template]) < MIN_PHOTOS_TO_COMPARE:
        return False
    qualities = np.array([template.quality for template in templates])
    embeddings = np.array([template.embedding for template in templates])
    count, calibration = len(templates), load_calibration(extractor.pack)
    return (
        len(MislabelDetector([""] * count, qualities, embeddings, np.zeros(count, bool), calibration).find_mislabels())
        == count
    )


def _is_generic_file_name(stem: str) -> bool:
    """Return True for stems such as IMG_0042, "photo (2)" and "front", and False for ids: p0001, 12-345, ID1234."""
    if _CAMERA_PREFIX.match(stem) or re.fullmatch(r"\(\d+\)|\d+ ?\(\d+\)|\d\d?[_.-]\d\d?", stem):
        return True
    words = [word.lower() for word in _WORD.findall(stem)]
    is_numbered_id = words == ["id"] and stem.lower() != "id"
    return bool(words) and not is_numbered_id and all(map(_GENERIC_IMAGE_WORD.fullmatch, words))


def _is_directory_name_variant(stem: str, directory_name: str) -> bool:
    """Return whether `stem` is `directory_name` plus numbers or generic words: Anna_Adams_0001, "Anna Adams front"."""
    name_words = [word for word in _WORD.findall(stem) if not _GENERIC_IMAGE_WORD.fullmatch(word)]
    return make_comparison_key("".join(name_words)) == make_comparison_key(directory_name)


def _is_full_name(directory_name: str) -> bool:
    """Return whether `directory_name` looks like a person's full name.

    It needs two or more words, the first and last not in lower case, with no digit or generic word such as "Photos".
    """
    words = directory_name.replace("_", " ").split()
    if len(words) < 2 or any(word[0].islower() for word in (words[0], words[-1])) or re.search(r"\d", directory_name):
        return False
    return not any(
        _GENERIC_IMAGE_WORD.fullmatch(word) or _GENERIC_DIRECTORY_WORD.fullmatch(word)
        for word in _WORD.findall(directory_name)
    )
