"""Erasure of people and photos. Each removal is one transaction, and changes nothing if it is rejected."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from edgeface.common.errors import EdgefaceError
from edgeface.gallery.people import (
    Photo,
    find_person,
    find_photos,
    list_held_photos_resembling,
    list_sightings_with_candidates,
)
from edgeface.review import images
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import contains_name

log = logging.getLogger(__name__)


def remove_people(gallery: Gallery, names: Sequence[str] = (), expired: bool = False) -> list[str]:
    """Erase the people in `names` and, if `expired` is set, everyone who has expired. Return the erased names."""
    with erasure_transaction(gallery):
        removed_names = [find_person(gallery, name).name for name in names]
        if expired:
            removed_names += [name for (name,) in gallery.select(f"SELECT name FROM people WHERE expires <= {NOW}")]
        removed_names = list(dict.fromkeys(removed_names))
        _delete_people(gallery, removed_names)
    return removed_names


def remove_photos(gallery: Gallery, name: str, photo_ids: Sequence[str]) -> list[Photo]:
    """Erase the photos `photo_ids` of the person `name`. Erasing the last photo also erases the person."""
    with erasure_transaction(gallery):
        person = find_person(gallery, name)
        photos = find_photos(person, photo_ids)
        if len(photos) == len(person.photos):
            _delete_people(gallery, [person.name])
        else:
            with gallery.write_transaction() as db:
                db.executemany("DELETE FROM photos WHERE sha256 = ?", ([photo.sha256] for photo in photos))
                photo_hashes = [audit.hash_photo(gallery, photo.sha256) for photo in photos]
                audit.append_record(gallery, "remove-photos", person.name, photos=len(photos), erased=photo_hashes)
    return photos


@contextmanager
def erasure_transaction(gallery: Gallery) -> Iterator[None]:
    """Open a transaction that is followed by compaction, so that no deleted data remains in the file.

    The `erasing` column marks the file until compaction completes. Several removals and their checks can share one
    transaction: compaction runs when the outermost ends.
    """
    with gallery.transaction("IMMEDIATE") as db:
        initial_revision = gallery.get_revision()
        yield
        if gallery.get_revision() != initial_revision:
            db.execute("UPDATE gallery SET erasing = revision")
    if not gallery.in_transaction and gallery.select("SELECT erasing FROM gallery WHERE erasing"):
        try:
            gallery.compact()
        except EdgefaceError as error:
            raise EdgefaceError(f"removed, but traces may stay until `edgeface gallery compact`: {error}") from error


def _delete_people(gallery: Gallery, names: Sequence[str]) -> None:
    """Delete the people in `names`. Their sightings lose the name but keep their `seq`, so streams have no gaps."""
    if not names:
        return
    encounters_by_name = {name: set[str]() for name in names}
    with gallery.write_transaction() as db:
        for row_id, encounter_id, event in list_sightings_with_candidates(gallery, names):
            for name in encounters_by_name.keys() & {candidate["person"] for candidate in event["candidates"]}:
                encounters_by_name[name].add(encounter_id)
            event["candidates"] = [
                candidate for candidate in event["candidates"] if candidate["person"] not in encounters_by_name
            ]
            if not event["candidates"]:
                event["decision"] = "withdrawn"
            db.execute("UPDATE sightings SET event = ? WHERE rowid = ?", [json.dumps(event), row_id])
        for name, encounter_ids in encounters_by_name.items():
            for owner, photo in list_held_photos_resembling(gallery, name):
                if owner.name not in encounters_by_name:
                    log.warning(
                        "Photo %s of %s stays, though it is held as matching someone who is being removed.",
                        photo.id,
                        owner.name,
                    )
            entry_ids = sorted(
                entry_id
                for encounter_id in encounter_ids
                for entry_id in _erase_person_from_encounter(gallery, encounter_id, name)
            )
            audit.append_record(gallery, "remove", name, entries=entry_ids)
            db.execute("DELETE FROM people WHERE name = ?", [name])


def _erase_person_from_encounter(gallery: Gallery, encounter_id: str, name: str) -> list[int]:
    """Erase the images and notes of the encounter's entries for the person `name`, even those on legal hold.

    Other people's entries lose only the text that names this person. Return the ids of all the encounter's entries.
    """
    with gallery.transaction() as db:
        (person_row_id,) = db.execute("SELECT id FROM people WHERE name = ?", [name]).fetchone()
        aliases = [
            name,
            *(
                former_name
                for (former_name,) in db.execute("SELECT name FROM former_names WHERE person = ?", [person_row_id])
            ),
        ]
        entry_rows = db.execute(
            "SELECT id, hold, person = ? FROM entries WHERE track = ?", [person_row_id, encounter_id]
        ).fetchall()
        for entry_id, legal_hold, belongs_to_person in entry_rows:
            if belongs_to_person:
                if legal_hold is not None:
                    audit.append_record(gallery, "release", name, entry=entry_id, cause="the person was removed")
                images.erase_entry_images(gallery, entry_id, "withdrawn")
            elif legal_hold:
                db.execute("UPDATE entries SET hold = ? WHERE id = ?", [_redact_names(aliases, legal_hold), entry_id])
            note_rows = db.execute(
                "SELECT record, coalesce(note, '') FROM reviews WHERE entry = ?", [entry_id]
            ).fetchall()
            # The audit log holds a commitment to each note, so a note can be erased but not edited.
            notes_to_erase = (
                [record_id]
                for record_id, note in note_rows
                if belongs_to_person or any(contains_name(note, alias) for alias in aliases)
            )
            db.executemany("UPDATE reviews SET note = NULL WHERE record = ?", notes_to_erase)
        images.erase_unreferenced_images(gallery, encounter_id)
    return [entry_id for entry_id, *_ in entry_rows]


def _redact_names(names: Sequence[str], text: str) -> str:
    """Replace each of `names` in `text` with "[removed]". Return an empty string if a variant spelling remains."""
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", "[removed]", text, flags=re.IGNORECASE)
    return "" if any(contains_name(text, name) for name in names) else text
