"""Queries for enrolled people and the status of their photos."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from edgeface.common.errors import EdgefaceError
from edgeface.gallery.stored_photos import MAX_PHOTOS, HoldCause, iter_stored_photos
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.schema import NOW
from edgeface.storage.validation import (
    Terms,
    escape_invalid_bytes,
    make_comparison_key,
    normalize_case_name,
    normalize_name,
)

PHOTO_ID_LENGTH = 12  # Number of leading SHA-256 hex digits that are displayed as a photo's id.
_MIN_ID_PREFIX_LENGTH = 6  # Minimum number of hex digits that may identify a photo.
_MIN_SUGGESTION_SIMILARITY = 0.8  # Minimum difflib ratio for a name to be suggested.
_cached_comparison_key = lru_cache(MAX_PHOTOS)(make_comparison_key)

PeopleScope = Literal["all", "held", "expired"]
_SCOPE_CONDITIONS = {
    "all": "1",
    "held": "id IN (SELECT person FROM intake CROSS JOIN photos ON photos.id = photo WHERE held IS NOT NULL)",
    "expired": f"expires <= {NOW}",
}


@dataclass(frozen=True)
class Photo:
    """An enrolled photo's metadata: its origin, and whether it is used for matching."""

    sha256: str  # SHA-256 of the original file.
    file: str | None  # Name of the original file.
    enrolled: str
    quality: float | None  # None if the gallery's pack detects no usable face in the photo.
    held: HoldCause | None
    rival: str | None  # Name of the other person whom the photo resembles.
    accepted: str | None  # Time at which a user accepted the photo after it was held.

    @property
    def id(self) -> str:
        return self.sha256[:PHOTO_ID_LENGTH]

    @property
    def obstacle(self) -> str | None:
        """The reason why the photo is excluded from matching, or None if it is in use."""
        if self.quality is None:
            return "the gallery's pack finds no usable face in it"
        return self.held and describe_hold_cause(self.held, self.rival)


@dataclass(frozen=True)
class Person:
    """An enrolled person, with their terms and photos."""

    name: str
    reason: str | None
    source: str | None
    expires: str | None
    expired: bool
    photos: tuple[Photo, ...]
    id: str = field(default="", compare=False)  # The id is stable across renames, and is never reused.
    case: str | None = None

    @property
    def terms(self) -> Terms:
        return Terms(self.reason, self.source, self.expires, self.case)

    @property
    def matched(self) -> bool:
        """Whether a search can return this person as a candidate."""
        return not self.expired and any(not photo.obstacle for photo in self.photos)


def describe_hold_cause(cause: HoldCause, similar_person: str | None) -> str:
    """Return the reason for holding a photo, as a clause that can follow "because"."""
    return {
        "unchecked": "its enrolment has not finished",
        "resembles": f"it matches {similar_person or 'someone who was enrolled'}",
        "differs": "it does not match this person's other photos",
    }[cause]


def list_people(gallery: Gallery, name: str | None = None) -> list[Person]:
    """Return all people sorted by name, or only the person with exactly this `name`."""
    rows = gallery.select(
        f"SELECT people.name, people.reason, people.source, people.expires, coalesce(people.expires <= {NOW}, 0),"
        " people.uid, people.case_name, sha256, file, enrolled, quality, held, rivals.name, accepted FROM people"
        " JOIN photos ON photos.person = people.id JOIN intake ON intake.photo = photos.id"
        " LEFT JOIN templates ON templates.photo = photos.id LEFT JOIN people AS rivals ON rivals.id = rival"
        f" {'' if name is None else 'WHERE people.name = ?'} ORDER BY people.name, photos.id",
        *([] if name is None else [name]),
    )
    return [
        Person(
            person_name, reason, source, expires, bool(expired), tuple(Photo(*row[7:]) for row in photo_rows), uid, case
        )
        for (person_name, reason, source, expires, expired, uid, case), photo_rows in groupby(rows, lambda row: row[:7])
    ]


def find_person_by_id(gallery: Gallery, uid: str) -> Person | None:
    """Return the person with this `uid`, or None if they are not enrolled."""
    with gallery.transaction():
        name_rows = gallery.select("SELECT name FROM people WHERE uid = ?", escape_invalid_bytes(uid))
        return next((person for (name,) in name_rows for person in list_people(gallery, name)), None)


def search_people(gallery: Gallery, text: str, scope: PeopleScope = "all") -> dict[str, str]:
    """Return {uid: name}, sorted by name, for the people in `scope` whose name or case contains each word of `text`.

    Word order, letter case and accents are ignored.
    """
    rows = gallery.select(f"SELECT uid, name, case_name FROM people WHERE {_SCOPE_CONDITIONS[scope]} ORDER BY name")
    for word in text.split():
        word_key = make_comparison_key(word)
        rows = [
            (uid, name, case)
            for uid, name, case in rows
            if word_key in _cached_comparison_key(name)
            or word in name
            or (case and word_key in _cached_comparison_key(case))
        ]
    return {uid: name for uid, name, _ in rows}


def find_people_by_case(gallery: Gallery, case: str) -> list[Person]:
    """Return the people with exactly this `case`. If there are none, raise EdgefaceError with similar case names."""
    with gallery.transaction():
        if name_rows := gallery.select(
            "SELECT name FROM people WHERE case_name = ? ORDER BY name", normalize_case_name(case)
        ):
            return [person for (name,) in name_rows for person in list_people(gallery, name)]
        case_rows = gallery.select("SELECT DISTINCT case_name FROM people WHERE case_name IS NOT NULL")
    raise EdgefaceError(f"{gallery.path}: nobody has the case {case!r}{_format_suggestions(case, case_rows)}")


def list_held_photos_resembling(gallery: Gallery, name: str) -> list[tuple[Person, Photo]]:
    """Return other people's photos that are held because they match the person `name`, and so may show that person."""
    owner_rows = gallery.select(
        "SELECT DISTINCT owner.name FROM people JOIN intake ON rival = people.id JOIN photos ON photos.id = photo"
        " JOIN people AS owner ON owner.id = photos.person WHERE people.name = ? ORDER BY 1",
        name,
    )
    owners = [person for (owner_name,) in owner_rows for person in list_people(gallery, owner_name)]
    return [(person, photo) for person in owners for photo in person.photos if photo.held and photo.rival == name]


def find_person(gallery: Gallery, name: str) -> Person:
    """Return the person with exactly this `name`, or raise EdgefaceError.

    A similar name is only suggested in the error, so that no change is applied to the wrong person.
    """
    name = escape_invalid_bytes(normalize_name(name))
    if matches := list_people(gallery, name):
        return matches[0]
    suggestions = _format_suggestions(name, gallery.select("SELECT name FROM people"))
    raise EdgefaceError(f"{gallery.path}: nobody is enrolled as {name!r}{suggestions}")


def _format_suggestions(text: str, rows: list[tuple[str]]) -> str:
    """Return a "did you mean" suffix with the values in `rows` that resemble `text`, or an empty string."""
    values_by_key = {make_comparison_key(value): value for (value,) in rows}
    close_matches = [
        repr(values_by_key[key])
        for key in difflib.get_close_matches(
            make_comparison_key(text), values_by_key, cutoff=_MIN_SUGGESTION_SIMILARITY
        )
    ]
    return f"; did you mean {' or '.join(close_matches)}?" if close_matches else ""


def find_photos(person: Person, photo_ids: Sequence[str]) -> list[Photo]:
    """Return the photo of `person` for each of `photo_ids`, which is a SHA-256 prefix or a file name."""
    photos = []
    for photo_id in photo_ids:
        prefix = photo_id.lower() if len(photo_id) >= _MIN_ID_PREFIX_LENGTH else None
        matches = [
            photo for photo in person.photos if photo.file == photo_id or (prefix and photo.sha256.startswith(prefix))
        ]
        if len(matches) != 1:
            quantifier = "more than one" if matches else "no"
            raise EdgefaceError(
                f"{person.name} has {quantifier} photo {photo_id!r}; `edgeface gallery show` lists their ids"
            )
        photos += matches
    return list(dict.fromkeys(photos))


def save_faces(gallery: Gallery, person: Person, output_directory: Path) -> None:
    """Write the stored face region of each photo of `person` to `output_directory`/<id>.jpg, for manual review."""
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    audit.try_append_record(gallery, "export", person=person.name, kind="photos", to=str(output_directory.absolute()))
    for stored_photo in iter_stored_photos(gallery, [photo.sha256 for photo in person.photos]):
        path = output_directory / f"{Path(stored_photo.sha256[:PHOTO_ID_LENGTH]).name}.jpg"
        path.touch(mode=0o600)
        path.write_bytes(stored_photo.region_jpeg)


def list_sightings_with_candidates(gallery: Gallery, names: Sequence[str]) -> list[tuple[int, str, dict[str, Any]]]:
    """Return (rowid, encounter id, event) for each sighting that has one of `names` among its candidates."""
    rows = gallery.select(
        "SELECT rowid, track, event FROM sightings WHERE json_valid(event) AND EXISTS (SELECT 1"
        " FROM json_each(event, '$.candidates') AS named"
        " WHERE json_extract(named.value, '$.person') IN (SELECT value FROM json_each(?)))",
        json.dumps(names),
    )
    return [(row_id, encounter_id, json.loads(event_json)) for row_id, encounter_id, event_json in rows]
