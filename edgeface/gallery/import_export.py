"""Export and import of people. An export file is itself a gallery, with no sightings."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.common.parallel import ProgressCallback
from edgeface.common.staging import commit_staged_file, create_staging_path
from edgeface.gallery.admission import admit_photos, load_screening_calibration
from edgeface.gallery.enrollment import Enrolment, PhotoLabel, get_active_photo_hashes, summarize_enrollment
from edgeface.gallery.extraction import TemplateExtractor
from edgeface.gallery.integrity import find_integrity_errors
from edgeface.gallery.people import Person, find_person, list_people
from edgeface.gallery.stored_photos import (
    StoredPhoto,
    check_capacity,
    get_photo_owners,
    iter_stored_photos,
    store_photos,
)
from edgeface.inference.packs import Pack
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import Terms

log = logging.getLogger(__name__)


def export_people(gallery: Gallery, output_path: Path, names: Sequence[str] = ()) -> int:
    """Write the people in `names`, or everyone if it is empty, to a new gallery. Return the number exported."""
    if os.path.lexists(output_path):
        raise EdgefaceError(f"{output_path} exists already; an export never overwrites")
    pack = gallery.get_pack_record()
    people = [find_person(gallery, name) for name in names] or list_people(gallery)
    hashes = list(dict.fromkeys(photo.sha256 for person in people for photo in person.photos))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_path(output_path, "export") as staging_path:
        with closing(Gallery(staging_path, create_for=pack)) as output_gallery:
            store_photos(output_gallery, pack, iter_stored_photos(gallery, hashes))
            person_count = len(set(get_photo_owners(output_gallery).values()))
        gallery.require_compatible_pack(pack)  # A concurrent rebuild would have mixed two packs' templates.
        name_hashes = [audit.hash_name(gallery, person.name) for person in people] if names else "everyone"
        audit.try_append_record(
            gallery, "export", kind="gallery", to=str(output_path.absolute()), people=name_hashes, count=person_count
        )
        commit_staged_file(staging_path, output_path)
    return person_count


def import_people(gallery: Gallery, pack: Pack, source: Gallery, progress: ProgressCallback | None = None) -> Enrolment:
    """Add the people of `source` to `gallery`, and screen their photos against it. Held photos remain held.

    A person who was renamed in either gallery keeps their name here, and erased people and photos are not imported.
    """
    if errors := find_integrity_errors(source):
        raise EdgefaceError(f"{source.path} is damaged, so nothing was imported: {errors[0]}")
    calibration = load_screening_calibration(pack)
    previously_active_hashes = get_active_photo_hashes(gallery)
    source_pack = source.get_pack_record()
    existing_people = {person.name: person for person in list_people(gallery)}
    owners = get_photo_owners(gallery)
    all_source_people = list_people(source)
    local_names, problems = _resolve_local_names(gallery, list(existing_people.values()), all_source_people)
    source_people = [
        replace(person, name=local_names[person.name]) for person in all_source_people if person.name in local_names
    ]
    source_people, photo_problems = _exclude_erased_photos(gallery, source_people, owners)
    problems += photo_problems
    labels = [
        PhotoLabel(person.name, photo.sha256, f"{source.path}: {person.name}, photo {photo.id}")
        for person in source_people
        for photo in person.photos
    ]
    new_hashes = [label.sha256 for label in labels if label.sha256 not in owners]
    check_capacity(gallery, len(new_hashes))
    for person in source_people:
        if (
            person.name in existing_people
            and (existing_expiry := existing_people[person.name].expires) != person.expires
        ):
            log.warning(
                "%s keeps this gallery's expiry (%s, not %s).",
                person.name,
                existing_expiry or "never",
                person.expires or "never",
            )

    names_by_hash = {label.sha256: label.person for label in labels}
    photos: Iterator[StoredPhoto] = (
        replace(photo, person=names_by_hash[photo.sha256], similar_person=local_names.get(photo.similar_person or ""))
        for photo in iter_stored_photos(source, new_hashes)
    )
    if source_pack.fingerprint != pack.fingerprint:
        photos = TemplateExtractor(pack).extract_all(
            (replace(photo, template=None) for photo in photos), len(new_hashes), [], progress
        )
    # An existing person keeps this gallery's terms, even if a held photo is accepted later.
    photos = (replace(photo, pending_terms=Terms()) if photo.person in existing_people else photo for photo in photos)
    store_photos(gallery, pack, (replace(photo, hold_cause=photo.hold_cause or "unchecked") for photo in photos))
    source.require_compatible_pack(source_pack)
    prescreened_hashes = get_active_photo_hashes(source)
    admit_photos(gallery, pack, calibration, prescreened_hashes, prescreened=True)
    admit_photos(gallery, pack, calibration, {label.sha256 for label in labels} - prescreened_hashes)
    return summarize_enrollment(gallery, labels, previously_active_hashes, problems)


def _resolve_local_names(
    gallery: Gallery, local_people: Sequence[Person], source_people: Sequence[Person]
) -> tuple[dict[str, str], list[str]]:
    """Return each source person's name in `gallery` by their source name, and a message for each who was erased."""
    names_by_uid = {person.id: person.name for person in local_people}
    current_names = set(names_by_uid.values())
    # A person who was enrolled separately in each gallery has two uids, but a former name and a photo identify them.
    former_name_rows = gallery.select(
        "SELECT former_names.name, sha256, people.name FROM former_names"
        " JOIN people ON people.id = former_names.person JOIN photos ON photos.person = people.id"
    )
    names_by_former_name_and_photo = {(former_name, sha256): name for former_name, sha256, name in former_name_rows}
    erasure_times = _read_erasure_times(gallery)
    local_names, problems = {}, []
    for person in source_people:
        keys = ((person.name, photo.sha256) for photo in person.photos)
        name = names_by_uid.get(person.id) or next(filter(None, map(names_by_former_name_and_photo.get, keys)), None)
        erasure_time = erasure_times.get(person.id)
        if not erasure_time and person.name not in current_names:
            # A name alone does not exclude an enrolment that was made after the erasure.
            name_erasure_time = erasure_times.get(audit.hash_name(gallery, person.name), "")
            if min(photo.enrolled for photo in person.photos) <= name_erasure_time:
                erasure_time = name_erasure_time
        if erasure_time and not name:
            problems.append(
                f"{person.name} was erased from this gallery at {erasure_time}, so was not imported;"
                " to search for them again, enrol their photos"
            )
            continue
        local_names[person.name] = name or person.name
        if name and name != person.name:
            log.warning("%s is enrolled here as %s, and keeps that name.", person.name, name)
    return local_names, problems


def _exclude_erased_photos(
    gallery: Gallery, source_people: Sequence[Person], existing_hashes: Collection[str]
) -> tuple[list[Person], list[str]]:
    """Return `source_people` without the photos that were erased from `gallery`, and a message for each such photo."""
    erasure_times = dict(
        gallery.select(
            "SELECT erased.value, at FROM audit JOIN json_each(details, '$.erased') AS erased"
            " WHERE action = 'remove-photos' ORDER BY audit.id"
        )
    )
    # A record from an earlier release has only the number of erased photos.
    unidentified_erasure_times = dict(
        gallery.select(
            "SELECT name, max(at) FROM audit JOIN people ON uid = person_id"
            " WHERE action = 'remove-photos' AND json_extract(details, '$.erased') IS NULL GROUP BY name"
        )
    )
    people, problems = [], []
    for person in source_people:
        excluded_photos = []
        for photo in (photo for photo in person.photos if photo.sha256 not in existing_hashes):
            if erasure_time := erasure_times.get(audit.hash_photo(gallery, photo.sha256)):
                excluded_photos.append(photo)
                problems.append(
                    f"{person.name}, photo {photo.id} was erased from this gallery at {erasure_time},"
                    " so was not imported; to use it again, enrol it"
                )
            elif photo.enrolled <= unidentified_erasure_times.get(person.name, ""):
                log.warning(
                    "Importing photo %s of %s, which may be one that was erased here by an earlier release.",
                    photo.id,
                    person.name,
                )
        people.append(replace(person, photos=tuple(photo for photo in person.photos if photo not in excluded_photos)))
    return people, problems


def _read_erasure_times(gallery: Gallery) -> dict[str, str]:
    """Return the time of each person's erasure from the audit log, by uid and by the hash of each name they had."""
    rows = gallery.select(
        "SELECT removal.at, removal.person_id, removal.person, json_extract(renaming.details, '$.was')"
        " FROM audit AS removal LEFT JOIN audit AS renaming"
        " ON renaming.person_id = removal.person_id AND +renaming.action = 'rename'"  # The + selects the uid's index.
        " WHERE removal.action = 'remove' ORDER BY removal.id"
    )
    return {key: erasure_time for erasure_time, *keys in rows for key in keys if key}
