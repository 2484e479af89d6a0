"""The API for enrolment and gallery maintenance. Inference modules are imported only by functions that need them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from edgeface.api.common import PathLike, to_string_list
from edgeface.common.errors import UsageError
from edgeface.common.options import Device
from edgeface.common.parallel import ProgressCallback
from edgeface.gallery import people, person_updates
from edgeface.gallery.default_pack import set_default_pack
from edgeface.gallery.people import Person, Photo
from edgeface.gallery.terms import get_pending_terms as read_pending_terms
from edgeface.inference.packs import DEFAULT_PACK, Pack, load_pack
from edgeface.review import removal
from edgeface.storage.database import Gallery, PackRecord, is_missing_or_empty, open_gallery
from edgeface.storage.validation import Terms, validate_terms

if TYPE_CHECKING:
    from edgeface.gallery.enrollment import Enrolment
    from edgeface.gallery.integrity import GalleryCheckResult
    from edgeface.gallery.rebuild import RebuildResult


def enroll(
    photos: PathLike,
    gallery: PathLike,
    *,
    name: str | None = None,
    face: int | None = None,
    case: str | None = None,
    reason: str | None = None,
    source: str | None = None,
    expires: str | date | None = None,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    progress: ProgressCallback | None = None,
) -> "Enrolment":
    """Add PHOTOS/<person>/*.jpg or PHOTOS/<person>.jpg to `gallery`, creating it if it does not exist.

    With `name`, every photo at PHOTOS is of that one person. A video is accepted in place of any photo.
    If PHOTOS is one photo, `face` chooses the face to enrol, counted from the left, from 1.
    PHOTOS may also be a spreadsheet, with the columns person and file, and any of case, reason, source and expires.
    """
    from edgeface.gallery import spreadsheet
    from edgeface.gallery.enrollment import enroll_photos
    from edgeface.gallery.extraction import TemplateExtractor
    from edgeface.gallery.label_inference import infer_photo_labels
    from edgeface.media.file_discovery import is_video

    @cache
    def get_extractor() -> TemplateExtractor:
        return TemplateExtractor(
            _use_device(_load_gallery_pack(gallery, pack, models) or load_pack(pack or DEFAULT_PACK, models), device)
        )

    terms, row_terms = validate_terms(reason, source, expires, case), None
    is_spreadsheet = Path(photos).suffix.lower() in spreadsheet.SUFFIXES and not Path(photos).is_dir()
    if face is not None and (not isinstance(face, int) or face < 1):
        raise UsageError(f"--face counts faces from the left, from 1; got {face!r}")
    if face is not None and (is_spreadsheet or Path(photos).is_dir() or is_video(Path(photos))):
        raise UsageError(f"--face needs one photo, not a directory, a video or a spreadsheet; got {photos}")
    if is_spreadsheet:
        if name is not None:
            raise UsageError("--name cannot go with a spreadsheet, whose rows name the people")
        photo_files, row_terms, problems = spreadsheet.read_people(Path(photos), terms)
    else:
        photo_files, problems = infer_photo_labels(Path(photos), name, get_extractor)
    # The pack is loaded first, so that a failure does not leave an empty gallery file.
    selected_pack = get_extractor().pack
    with closing(Gallery(Path(gallery), create_for=selected_pack)) as store:
        store.require_compatible_pack(
            selected_pack
        )  # Another process may have created the gallery with a different pack.
        enrollment = enroll_photos(store, get_extractor(), photo_files, terms, progress, row_terms, face)
    return replace(enrollment, problems=problems + enrollment.problems)


def list_people(gallery: PathLike) -> list[Person]:
    """Return everyone in `gallery`, including expired people, sorted by name."""
    with open_gallery(gallery) as store:
        return people.list_people(store)


def show_person(name: str, gallery: PathLike, *, save: PathLike | None = None) -> Person:
    """Return the person called `name`. With `save`, write their stored face images to that directory as <id>.jpg."""
    with open_gallery(gallery) as store:
        person = people.find_person(store, name)
        if save is not None:
            people.save_faces(store, person, Path(save))
        return person


def pending_terms(name: str, gallery: PathLike) -> dict[str, Terms]:
    """Return the terms that accepting each held photo would apply to the person, keyed by the photo's SHA-256."""
    with open_gallery(gallery) as store:
        return read_pending_terms(store, people.find_person(store, name).name)


def rename_person(name: str, new_name: str, gallery: PathLike) -> None:
    """Change a person's name, in their stored sightings too."""
    with open_gallery(gallery) as store:
        person_updates.rename_person(store, name, new_name)


def set_terms(
    name: str,
    gallery: PathLike,
    *,
    reason: str | None = None,
    source: str | None = None,
    expires: str | date | None = None,
    case: str | None = None,
) -> None:
    """Update the terms that are not None.

    An empty string clears `reason`, `source` or `case`, and "never" clears `expires`.
    """
    if reason is None and source is None and expires is None and case is None:
        raise UsageError("give --reason, --source or --expires, or --case")
    terms = validate_terms(reason, source, expires, case)
    with open_gallery(gallery) as store:
        person_updates.set_terms(store, [name], terms)


def accept_photos(
    name: str, gallery: PathLike, *, photos: str | Sequence[str] = (), every: bool = False
) -> list[Photo]:
    """Enable a held photo for matching, apply its terms, and return the accepted photos.

    If the person has several held photos, pass their IDs in `photos`, or set `every` to accept them all.
    """
    if photos and every:
        raise UsageError("give --photo or --all, not both")
    with open_gallery(gallery) as store:
        return person_updates.accept_photos(store, name, to_string_list(photos), every)


def remove_people(names: str | Sequence[str], gallery: PathLike, *, expired: bool = False) -> list[str]:
    """Erase the people in `names` and, with `expired`, everyone who has expired. Return the erased names."""
    with open_gallery(gallery) as store:
        return removal.remove_people(store, to_string_list(names), expired)


def remove_photos(name: str, photos: str | Sequence[str], gallery: PathLike) -> list[Photo]:
    """Erase the person's photos whose IDs are in `photos`, and return them."""
    with open_gallery(gallery) as store:
        return removal.remove_photos(store, name, to_string_list(photos))


def compact_gallery(gallery: PathLike) -> None:
    """Rewrite the gallery file, which completes an interrupted removal."""
    with open_gallery(gallery) as store:
        store.compact()


def check_gallery(
    gallery: PathLike, *, pack: PathLike | None = None, models: PathLike | None = None
) -> "GalleryCheckResult":
    """Check for corruption and for photos that are not upright or may be mislabelled. Nothing is modified."""
    from edgeface.gallery import integrity

    with open_gallery(gallery) as store:
        return integrity.check_gallery(store, store.resolve_pack(pack, models))


def export_people(out: PathLike, gallery: PathLike, *, names: str | Sequence[str] = ()) -> int:
    """Write the people in `names`, or everyone, to the new gallery `out`, without sightings. Return their count."""
    from edgeface.gallery import import_export

    with open_gallery(gallery) as store:
        return import_export.export_people(store, Path(out), to_string_list(names))


def import_people(
    export: PathLike,
    gallery: PathLike,
    *,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    progress: ProgressCallback | None = None,
) -> "Enrolment":
    """Add the people of `export`, which may be any gallery, to `gallery`, creating it if it does not exist."""
    from edgeface.gallery import import_export

    with open_gallery(export) as source:
        selected_pack = _load_gallery_pack(gallery, pack, models) or (
            load_pack(pack, models) if pack else source.resolve_pack(None, models)
        )
        selected_pack = _use_device(selected_pack, device)
        with closing(Gallery(Path(gallery), create_for=selected_pack)) as store:
            return import_export.import_people(store, selected_pack, source, progress)


def rebuild_gallery(
    gallery: PathLike,
    *,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    progress: ProgressCallback | None = None,
) -> "RebuildResult":
    """Convert `gallery` to another `pack`, or repair its templates and upside-down photos, without the originals."""
    from edgeface.gallery.extraction import TemplateExtractor
    from edgeface.gallery.rebuild import rebuild_templates

    with open_gallery(gallery) as store:
        selected_pack = load_pack(pack, models) if pack else store.resolve_pack(None, models)
        return rebuild_templates(store, TemplateExtractor(_use_device(selected_pack, device)), progress)


def use_pack(pack: PathLike, gallery: PathLike) -> PackRecord:
    """Make a built-in pack or a manifest, such as a calibrated one, the default for a gallery.

    Return the name and the reference (a built-in name or an absolute path) that were stored. An active `run`
    keeps the pack that it started with.
    """
    with open_gallery(gallery) as store:
        set_default_pack(store, load_pack(pack))
        return store.get_pack_record()


def _load_gallery_pack(gallery: PathLike, pack: PathLike | None, models: PathLike | None) -> Pack | None:
    """Return the pack to use with `gallery`, or None if the gallery has not been created."""
    if is_missing_or_empty(Path(gallery)):
        return None
    with open_gallery(gallery) as store:
        return store.resolve_pack(pack, models)


def _use_device(pack: Pack, device: Device) -> Pack:
    """Call `use_device`, which is imported lazily."""
    from edgeface.inference.devices import use_device

    return use_device(pack, device)
