"""Updates to enrolled people: renaming, setting terms and accepting photos. Each operation is one transaction."""

import json
import logging
from collections.abc import Collection, Sequence

from edgeface.common.errors import EdgefaceError
from edgeface.gallery.people import Person, Photo, find_person, find_photos, list_people, list_sightings_with_candidates
from edgeface.gallery.terms import apply_pending_terms, apply_terms, supersede_pending_terms
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import Terms, validate_name

log = logging.getLogger(__name__)


def rename_person(gallery: Gallery, name: str, new_name: str) -> None:
    """Rename a person, in their sightings too, so that those are never attributed to a later holder of `name`."""
    new_name = validate_name(new_name)
    with gallery.write_transaction() as db:
        name = find_person(gallery, name).name
        if new_name != name and list_people(gallery, new_name):
            raise EdgefaceError(f"{gallery.path}: someone is already enrolled as {new_name!r}")
        revision = gallery.get_revision() + 1
        db.execute("INSERT INTO former_names SELECT name, id, since, ? FROM people WHERE name = ?", [revision, name])
        db.execute("UPDATE people SET name = ?, since = ? WHERE name = ?", [new_name, revision, name])
        audit.append_record(gallery, "rename", new_name, was=audit.hash_name(gallery, name))
        for row_id, _, event in list_sightings_with_candidates(gallery, [name]):
            for candidate in event["candidates"]:
                if candidate["person"] == name:
                    candidate["person"] = new_name
            db.execute("UPDATE sightings SET event = ? WHERE rowid = ?", [json.dumps(event), row_id])


def set_terms(gallery: Gallery, names: Collection[str], terms: Terms) -> None:
    """Apply the fields set in `terms` to `names`. Accepting a photo that is already held will not revert them."""
    with gallery.transaction("IMMEDIATE"):
        for name in [find_person(gallery, name).name for name in names]:
            apply_terms(gallery, name, terms)
            supersede_pending_terms(gallery, name, terms)


def accept_photos(gallery: Gallery, name: str, photo_ids: Sequence[str] = (), accept_all: bool = False) -> list[Photo]:
    """Admit held photos of the person `name` to matching, apply their pending terms, and return the photos.

    Without `photo_ids`, the person must have exactly one held photo, unless `accept_all` is set.
    """
    with gallery.write_transaction() as db:
        person = find_person(gallery, name)
        photos = find_photos(person, photo_ids) if photo_ids else [photo for photo in person.photos if photo.held]
        if not photos:
            raise EdgefaceError(f"{person.name} has no held photos")
        if len(photos) > 1 and not photo_ids and not accept_all:  # One of the photos may really be mislabelled.
            raise EdgefaceError(f"{person.name} has {len(photos)} held photos; choose with --photo, or give --all")
        db.executemany(
            f"UPDATE intake SET held = NULL, rival = NULL, accepted = {NOW}"
            " WHERE photo = (SELECT id FROM photos WHERE sha256 = ?)",
            ([photo.sha256] for photo in photos),
        )
        audit.append_record(gallery, "accept", person.name, photos=len(photos))
        apply_pending_terms(gallery, [photo.sha256 for photo in photos])
        person = find_person(gallery, name)
    warn_if_expired(person)
    return photos


def warn_if_expired(person: Person) -> None:
    if person.expired:
        message = "%s expired at %s, and is not matched; `edgeface gallery set --expires` renews them."
        log.warning(message, person.name, person.expires)
