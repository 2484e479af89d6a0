"""Enrolment: adding photos of named people to a gallery."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from edgeface.common.checksum import compute_sha256
from edgeface.common.errors import EdgefaceError, InputError, describe_error
from edgeface.common.parallel import ProgressCallback, map_inputs
from edgeface.gallery.admission import admit_photos, load_screening_calibration
from edgeface.gallery.extraction import NewPhoto, TemplateExtractor, derive_sha256
from edgeface.gallery.people import Person, list_people
from edgeface.gallery.person_updates import warn_if_expired
from edgeface.gallery.stored_photos import MAX_PHOTOS, StoredPhoto, check_capacity, get_photo_owners, store_photos
from edgeface.gallery.terms import apply_or_defer_terms, describe_term_changes, get_pending_terms, read_terms_by_person
from edgeface.media.file_discovery import PHOTO_SUFFIXES, expand_paths, is_video, list_visible_entries
from edgeface.media.images import check_photo_file
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import Terms, normalize_name, validate_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Enrolment:
    """The result of an enrolment or an import."""

    added: int  # Number of photos newly admitted to matching.
    unchanged: int  # Number of photos that were already in use.
    people: int  # Total number of people in the gallery afterwards.
    pack: str
    problems: list[str]  # One message per rejected or held photo.
    held: int = 0  # Number of photos that are stored, but excluded from matching until they are accepted.
    names: list[str] = field(default_factory=list, compare=False)  # Names of the people whose photos were added.


@dataclass(frozen=True)
class PhotoLabel:
    """A user's assignment of a photo to a person."""

    person: str
    sha256: str
    display_name: str  # Identifies the photo in messages.


def list_labeled_files(
    root: Path, suffixes: frozenset[str] = PHOTO_SUFFIXES
) -> tuple[list[tuple[str, Path]], list[str]]:
    """Return (person, file) for each `root`/<person>/... and `root`/<person>.jpg, and any listing errors."""
    files, problems = expand_paths([root], suffixes)
    if not files:
        raise EdgefaceError(problems[0])
    labeled_files = []
    for file in files:
        parts = file.relative_to(root).parts
        labeled_files.append((normalize_name(parts[0] if len(parts) > 1 else file.stem), file))
    if root.is_dir():
        # Without this warning, a person whose only photo is in an unsupported format would be skipped silently.
        nonempty_names = {file.relative_to(root).parts[0] for file in files}
        for directory in (
            child for child in list_visible_entries(root) if child.name not in nonempty_names and child.is_dir()
        ):
            log.warning("%s: no photos in this folder, so nobody is taken from it", directory)
    return labeled_files, problems


def enroll_photos(
    gallery: Gallery,
    extractor: TemplateExtractor,
    photos: Sequence[tuple[str, Path]],
    terms: Terms,
    progress: ProgressCallback | None = None,
    terms_by_person: Mapping[str, Terms] | None = None,
    face_number: int | None = None,
    keep_existing_terms: bool = False,
) -> Enrolment:
    """Store each (person, photo or video) in `photos`, and admit to matching those that do not appear mislabelled.

    `terms` apply to a new person immediately, and to an enrolled person once one of these photos of them is in use.
    `terms_by_person` overrides `terms` for the people that it lists. `face_number` chooses the face in each photo,
    counted from the left, from 1. With `keep_existing_terms`, an enrolled person's terms change only if a user later
    accepts a held photo.
    """
    if len(photos) > MAX_PHOTOS:  # Fail before any file is read.
        check_capacity(gallery, len(photos))
    pack, problems = extractor.pack, list[str]()
    calibration, previously_active_hashes = load_screening_calibration(pack), get_active_photo_hashes(gallery)
    previous_terms = read_terms_by_person(gallery)
    owners, inputs = get_photo_owners(gallery), _validate_and_hash_files(photos, face_number, problems)
    video_results = map_inputs(
        extractor.extract_video_faces, [photo for photo in inputs if is_video(photo.path)], problems, None
    )
    inputs = [photo for photo in inputs if not is_video(photo.path)] + [
        face for faces in video_results for face in faces
    ]
    jobs = {photo.sha256: photo for photo in inputs if photo.sha256 not in owners}
    check_capacity(gallery, len(jobs))
    # A file given under two names is rejected, but an error in the file itself is reported in preference.
    conflicts = {
        photo.sha256: photo for photo in inputs if photo.sha256 in jobs and photo.person != jobs[photo.sha256].person
    }

    def get_terms(person: str) -> Terms:
        return (terms_by_person or {}).get(person, terms)

    def iter_unambiguous_photos() -> Iterator[StoredPhoto]:
        for photo in extractor.extract_all(jobs.values(), len(jobs), problems, progress):
            if duplicate := conflicts.get(photo.sha256):
                path = jobs[photo.sha256].path
                problems.append(f"{duplicate.path}: the same photo is also given as {path}; it cannot be of two people")
            else:
                pending_terms = Terms() if keep_existing_terms else get_terms(photo.person)
                yield replace(photo, terms=get_terms(photo.person), pending_terms=pending_terms)

    store_photos(gallery, pack, iter_unambiguous_photos())
    labels = [PhotoLabel(photo.person, photo.sha256, str(photo.path)) for photo in inputs]
    owners = get_photo_owners(gallery)
    stored_labels = [label for label in labels if owners.get(label.sha256) == label.person]
    hashes_by_terms = defaultdict(set)
    for label in stored_labels:
        hashes_by_terms[get_terms(label.person)].add(label.sha256)
    stored_hashes = {label.sha256 for label in stored_labels}
    if keep_existing_terms:  # Photos are screened first, so that only those that stay held receive the terms.
        admit_photos(gallery, pack, calibration, stored_hashes)
    with gallery.transaction("IMMEDIATE"):
        excluded_hashes = get_active_photo_hashes(gallery) if keep_existing_terms else set()
        for photo_terms, hashes in hashes_by_terms.items():
            apply_or_defer_terms(gallery, hashes - excluded_hashes, photo_terms)
    admit_photos(gallery, pack, calibration, stored_hashes)
    _warn_about_changed_terms(previous_terms, read_terms_by_person(gallery), {label.person for label in stored_labels})
    return summarize_enrollment(gallery, labels, previously_active_hashes, problems)


def get_active_photo_hashes(gallery: Gallery) -> set[str]:
    """Return the SHA-256 of every photo that is not held."""
    return {row[0] for row in gallery.select("SELECT sha256 FROM photos JOIN intake ON photo = id WHERE held IS NULL")}


def summarize_enrollment(
    gallery: Gallery, labels: Sequence[PhotoLabel], previously_active_hashes: set[str], problems: list[str]
) -> Enrolment:
    """Return the result for `labels`, and append a message to `problems` for each photo that is not in use.

    The result is read from the gallery, because other processes may have written to it concurrently.
    """
    people = list_people(gallery)
    photos_by_hash = {photo.sha256: (person, photo) for person in people for photo in person.photos}
    added_owners = dict[str, str]()
    held_hashes = set()
    unchanged_count = 0
    affected_people = {}
    for label in (label for label in labels if label.sha256 in photos_by_hash):
        person, photo = photos_by_hash[label.sha256]
        if person.name != label.person:
            problems.append(f"{label.display_name}: this photo is already enrolled as {person.name}")
            continue
        if photo.quality is None:
            problems.append(f"{label.display_name}: kept but not matched, because {photo.obstacle}")
        elif photo.held:
            held_hashes.add(photo.sha256)
            accept_arguments = shlex.join(["--photo", photo.id, "--gallery", str(gallery.path), "--", person.name])
            problems.append(
                f"{label.display_name}: held out of matching, because {photo.obstacle}; "
                f"if it is {person.name}, run: edgeface gallery accept {accept_arguments}"
            )
        elif photo.sha256 in previously_active_hashes or photo.sha256 in added_owners:
            unchanged_count += 1
        else:
            added_owners[photo.sha256] = person.name
        affected_people[person.name] = person
    for person in affected_people.values():
        warn_if_expired(person)
        if any(photo.sha256 in held_hashes for photo in person.photos):
            _warn_about_pending_terms(gallery, person, held_hashes)
    names = sorted(set(added_owners.values()))
    return Enrolment(
        len(added_owners),
        unchanged_count,
        len(people),
        gallery.get_pack_record().name,
        problems,
        len(held_hashes),
        names,
    )


def _warn_about_changed_terms(
    previous_terms: Mapping[str, Terms], current_terms: Mapping[str, Terms], names: set[str]
) -> None:
    """Warn of each change to the terms of the people in `names` who were already enrolled."""
    for name in sorted(names & previous_terms.keys() & current_terms.keys()):
        if changes := describe_term_changes(previous_terms[name], current_terms[name]):
            log.warning("%s was already enrolled, and this changed %s.", name, changes)


def _warn_about_pending_terms(gallery: Gallery, person: Person, held_hashes: set[str]) -> None:
    """Warn if the pending terms of `held_hashes` differ from those of `person`, or have an expiry in the past."""
    pending_terms = [
        terms for sha256, terms in get_pending_terms(gallery, person.name).items() if sha256 in held_hashes
    ]
    if any(terms.differing_from(person.terms) for terms in pending_terms):
        log.warning("%s keeps their case, reason, source and expiry, unless a held photo is accepted.", person.name)
    ((now,),) = gallery.select(f"SELECT {NOW}")
    for expiry in {terms.expires for terms in pending_terms if terms.expires and terms.expires <= now} - {
        person.expires
    }:
        log.warning("The expiry %s has passed: accepting the photo would stop %s being matched.", expiry, person.name)


def _validate_and_hash_files(
    photos: Sequence[tuple[str, Path]], face_number: int | None, problems: list[str]
) -> list[NewPhoto]:
    """Return a NewPhoto for each valid (person, path) in `photos`, and append the errors of the rest to `problems`."""
    new_photos = []
    for person, path in photos:
        try:
            if not is_video(path):
                check_photo_file(path)
            person, sha256 = validate_name(person), compute_sha256(path)
            if face_number:  # Each face has its own hash, so that one photo can enrol several people.
                sha256 = derive_sha256(sha256, f"face {face_number}")
            new_photos.append(NewPhoto(person, path, sha256, face_number=face_number))
        except (OSError, InputError) as error:
            problems.append(f"{path}: {describe_error(error)}")
    return new_photos
