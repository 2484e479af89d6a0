"""Updates to a person's terms: reason, source, expiry and case.

Terms supplied with a photo are pending until that photo is accepted, because it may show someone else.
"""

import json
from collections.abc import Collection

from edgeface.gallery.stored_photos import get_specified_terms, parse_pending_terms
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import Terms

_PERSON_CONDITION = "photo IN (SELECT photos.id FROM photos JOIN people ON people.id = person WHERE name = ?)"
_PHOTO_CONDITION = "photo = (SELECT id FROM photos WHERE sha256 = ?)"


def read_terms_by_person(gallery: Gallery) -> dict[str, Terms]:
    """Return everyone's terms by name, with an empty string for a term that is not set."""
    rows = gallery.select("SELECT name, reason, source, expires, case_name FROM people")
    return {name: Terms(*(value or "" for value in values)) for name, *values in rows}


def describe_term_changes(current_terms: Terms, new_terms: Terms) -> str:
    """Describe how `new_terms` would change `current_terms`, or return an empty string if they would not."""
    return "; ".join(
        f"the {'expiry' if field == 'expires' else field} "
        f"from {getattr(current_terms, field) or 'none'} to {new_value or 'none'}"
        for field, new_value in new_terms.differing_from(current_terms).items()
    )


def apply_terms(gallery: Gallery, name: str, terms: Terms) -> None:
    """Apply `terms` to the person `name`, and record the changed fields in the audit log."""
    with gallery.transaction("IMMEDIATE"):
        (row,) = gallery.select("SELECT reason, source, expires, case_name FROM people WHERE name = ?", name)
        changes = {field: value or None for field, value in terms.differing_from(Terms(*row)).items()}
        if not changes:
            return
        with gallery.write_transaction() as db:
            assignments = ", ".join(f"{'case_name' if field == 'case' else field} = ?" for field in changes)
            db.execute(f"UPDATE people SET {assignments} WHERE name = ?", [*changes.values(), name])
            # Only the expiry's value is logged. The other terms are free text, which could not be erased from the log.
            expiry_details = {"expires": changes["expires"] or "never"} if "expires" in changes else {}
            audit.append_record(gallery, "terms", name, changed=list(changes), **expiry_details)


def supersede_pending_terms(gallery: Gallery, name: str, terms: Terms) -> None:
    """Remove the fields set in `terms` from the person's pending terms, so that no acceptance reverts them."""
    with gallery.transaction("IMMEDIATE") as db:
        patch = json.dumps(dict.fromkeys(get_specified_terms(terms)))  # In a JSON merge patch, null removes a field.
        db.execute(
            "UPDATE intake SET terms = nullif(json_patch(terms, ?), '{}')"
            f" WHERE json_valid(terms) AND {_PERSON_CONDITION}",
            [patch, name],
        )


def apply_or_defer_terms(gallery: Gallery, hashes: Collection[str], terms: Terms) -> None:
    """For each photo in `hashes`, apply `terms` to its person if it is in use, or store them as pending if held."""
    if not (fields := get_specified_terms(terms)):
        return
    with gallery.transaction("IMMEDIATE") as db:
        rows = gallery.select(
            "SELECT sha256, name, held FROM photos JOIN people ON people.id = person JOIN intake ON photo = photos.id"
            " WHERE sha256 IN (SELECT value FROM json_each(?)) ORDER BY photos.id",
            json.dumps(list(hashes)),
        )
        db.executemany(
            "UPDATE intake SET terms = json_patch(CASE WHEN json_valid(terms) THEN terms ELSE '{}' END, ?)"
            f" WHERE {_PHOTO_CONDITION}",
            ([json.dumps(fields), sha256] for sha256, _, hold_cause in rows if hold_cause),
        )
        for name in dict.fromkeys(name for _, name, hold_cause in rows if not hold_cause):
            apply_terms(gallery, name, terms)
            supersede_pending_terms(gallery, name, terms)


def get_pending_terms(gallery: Gallery, name: str) -> dict[str, Terms]:
    """Return the pending terms of the held photos of the person `name`, keyed by SHA-256."""
    rows = gallery.select(
        f"SELECT sha256, terms FROM intake JOIN photos ON id = photo WHERE terms IS NOT NULL AND {_PERSON_CONDITION}",
        name,
    )
    return {sha256: parse_pending_terms(terms_json) for sha256, terms_json in rows}


def apply_pending_terms(gallery: Gallery, hashes: Collection[str]) -> dict[str, Terms]:
    """Apply and clear the pending terms of the accepted photos `hashes`, and return them keyed by person.

    A later photo's terms override an earlier photo's.
    """
    fields_by_person: dict[str, dict[str, str]] = {}
    with gallery.transaction("IMMEDIATE") as db:
        rows = gallery.select(
            "SELECT sha256, name, terms FROM photos JOIN people ON people.id = person JOIN intake ON photo = photos.id"
            " WHERE terms IS NOT NULL AND sha256 IN (SELECT value FROM json_each(?)) ORDER BY photos.id",
            json.dumps(list(hashes)),
        )
        for sha256, name, terms_json in rows:
            fields_by_person.setdefault(name, {}).update(get_specified_terms(parse_pending_terms(terms_json)))
            db.execute(f"UPDATE intake SET terms = NULL WHERE {_PHOTO_CONDITION}", [sha256])
        terms_by_person = {name: Terms(**fields) for name, fields in fields_by_person.items()}
        for name, terms in terms_by_person.items():
            apply_terms(gallery, name, terms)
    return terms_by_person
