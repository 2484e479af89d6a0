"""Views for a person's page and its forms. A form is rejected if the person has changed since the page was rendered."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.console import labels
from edgeface.console.context import RequestContext
from edgeface.console.page_state import PageState, WatchedValue, reject_if_stale, was_displayed
from edgeface.console.sessions import Notice
from edgeface.gallery import person_updates
from edgeface.gallery.people import Person, find_person_by_id, list_held_photos_resembling, list_people
from edgeface.gallery.terms import get_pending_terms
from edgeface.review import removal, retention
from edgeface.storage.validation import MAX_NAME_LENGTH, Terms, escape_invalid_bytes, validate_note, validate_terms

TERM_FIELDS = ("reason", "source", "expires", "case")


def render_person_page(context: RequestContext) -> Response:
    """Render a person's photos, terms and forms."""
    with context.gallery.transaction():
        if not context.get_field("id") and (
            name_matches := list_people(context.gallery, escape_invalid_bytes(context.get_field("name")))
        ):
            # A URL with the id still refers to the same person after a rename or a reuse of the name.
            return context.redirect(_build_person_url(name_matches[0]))
        person = _load_requested_person(context)
        page_state = _build_person_page_state(context, person)
        matching_held_photos = list_held_photos_resembling(context.gallery, person.name)
    # Only the edited fields of a rejected form are redisplayed, because its other fields may be the stale ones.
    terms = {name: page_state[name].value for name in TERM_FIELDS} | _get_edited_terms(context)
    return context.render_page(
        "person.html",
        _build_person_url(person),
        page_state,
        person=person,
        terms=terms,
        on_hold=page_state["on_hold"].value,
        matching=matching_held_photos,
        pending=page_state["pending"].value,
    )


def set_terms(context: RequestContext) -> Response:
    """Save the terms that were edited in the form, and leave the other terms unchanged."""
    edits = _get_edited_terms(context)
    if edits.get("expires") == "":
        edits["expires"] = "never"
    terms = parse_form_terms(*map(edits.get, TERM_FIELDS))
    with context.gallery.transaction("IMMEDIATE"):
        person_updates.set_terms(context.gallery, [name := _load_unchanged_person(context).name], terms)
    return redirect_to_person(context, name, "Saved.")


def accept_photo(context: RequestContext) -> Response:
    """Accept a held photo, so that it is used for matching."""
    with context.gallery.transaction("IMMEDIATE"):
        person_updates.accept_photos(
            context.gallery, name := _load_unchanged_person(context).name, [context.get_field("photo")]
        )
    return redirect_to_person(context, name, "The photo is accepted.")


def remove_photo(context: RequestContext) -> Response:
    """Erase a photo, unless it is the person's only one."""
    with removal.erasure_transaction(context.gallery):
        if len((person := _load_unchanged_person(context)).photos) == 1:
            raise EdgefaceError("this is their only photo; to erase it, remove the person")
        removal.remove_photos(context.gallery, person.name, [context.get_field("photo")])
    return redirect_to_person(context, person.name, "The photo is erased.")


def remove_person(context: RequestContext) -> Response:
    """Erase a person, and the checked photos that are held under other names because they match that person."""
    if not context.get_field("sure"):
        raise UsageError("tick the box to confirm the removal")
    with removal.erasure_transaction(context.gallery):
        name, selected_sha256s = _load_unchanged_person(context).name, context.form.getlist("also")
        matching_held_photos = list_held_photos_resembling(context.gallery, name)
        for owner, photo in matching_held_photos:
            if photo.sha256 in selected_sha256s:
                removal.remove_photos(context.gallery, owner.name, [photo.sha256])
        removal.remove_people(context.gallery, [name])
    context.add_notice(Notice(f"Erased {name}, with their photos and the pictures of their sightings."))
    for owner, photo in matching_held_photos:
        if photo.sha256 in selected_sha256s:
            context.add_notice(Notice(f"Erased {photo.file or photo.id}, which was held under {owner.name}."))
        else:
            message = f"{photo.file or photo.id}, which matches them, is still held under {owner.name}."
            context.add_notice(Notice(message, "warning", ("See it", _build_person_url(owner))))
    return context.redirect("/gallery")


def _build_person_url(person: Person) -> str:
    return f"/gallery/person?id={person.id}"


def _load_requested_person(context: RequestContext) -> Person:
    """Load the person in the request's `id` field. Raise HTTP 404 if they do not exist."""
    if not (person := find_person_by_id(context.gallery, context.get_field("id"))):
        raise HTTPException(404, "this person is not enrolled, or has been removed")
    return person


def _load_unchanged_person(context: RequestContext) -> Person:
    """Load the requested person. Raise `EdgefaceError` if they have changed since the form's page was rendered."""
    person = _load_requested_person(context)
    reject_if_stale(context.get_field("seen"), _build_person_page_state(context, person))
    return person


def redirect_to_person(context: RequestContext, name: str, message: str | None = None) -> Response:
    """Redirect to the page of person `name` with the notice `message`, and with a warning if they have expired."""
    if message:
        context.add_notice(Notice(message))
    for person in list_people(context.gallery, name):
        if person.expired:
            message = (
                f"{name} expired at {labels.format_expiry(person.expires)},"
                " and is not searched for until that is changed."
            )
            context.add_notice(Notice(message, "warning"))
        return context.redirect(_build_person_url(person))
    return context.redirect("/gallery")


def _build_person_page_state(context: RequestContext, person: Person) -> PageState:
    """Return the values that the page of `person` watches for changes."""
    legal_hold_entry_ids = retention.list_legal_hold_entry_ids(context.gallery, person.id)
    held_photo_count = sum(bool(photo.held) for photo in person.photos)
    matching_held_photos = [
        (photo.sha256, owner.id, len(owner.photos))
        for owner, photo in list_held_photos_resembling(context.gallery, person.name)
    ]
    return {
        "name": WatchedValue(person.name, f"The name is now “{person.name}”."),
        "reason": WatchedValue(_normalize_term("reason", person.reason), f"The reason is now “{person.reason or ''}”."),
        "source": WatchedValue(_normalize_term("source", person.source), f"The source is now “{person.source or ''}”."),
        "expires": WatchedValue(
            _normalize_term("expires", person.expires), f"The expiry is now {labels.format_expiry(person.expires)}."
        ),
        "case": WatchedValue(_normalize_term("case", person.case), f"The case is now “{person.case or ''}”."),
        "photos": WatchedValue(
            [(photo.sha256, photo.held) for photo in person.photos],
            f"Their photos have changed: now {len(person.photos)}, with {held_photo_count} held.",
        ),
        "pending": WatchedValue(
            _describe_pending_terms(context, person), "The terms that come with their held photos have changed."
        ),
        "on_hold": WatchedValue(
            legal_hold_entry_ids,
            f"Their entries on hold are now: {', '.join(map(str, legal_hold_entry_ids)) or 'none'}.",
        ),
        "matching": WatchedValue(
            matching_held_photos, "The photos that match them and are held under other names have changed."
        ),
    }


def _describe_pending_terms(context: RequestContext, person: Person) -> dict[str, str]:
    """Map each held photo's SHA-256 to a description of how accepting it would change the terms of `person`."""
    descriptions = {}
    for sha256, terms in get_pending_terms(context.gallery, person.name).items():
        new_terms = terms.differing_from(person.terms)
        changes = [f"the {name} to “{new_terms[name]}”" for name in ("reason", "source", "case") if name in new_terms]
        if "expires" in new_terms:
            changes.append(f"the expiry to {labels.format_expiry(new_terms['expires'])}")
        if changes:
            descriptions[sha256] = f"Accepting it sets {' and '.join(changes)}."
    return descriptions


def _get_edited_terms(context: RequestContext) -> dict[str, str]:
    """Return the submitted terms that differ from those that the form's page displayed."""
    submitted_terms = {
        name: _normalize_term(name, context.get_field(name)) for name in TERM_FIELDS if name in context.form
    }
    return {
        name: value
        for name, value in submitted_terms.items()
        if not was_displayed(context.get_field("seen"), name, value)
    }


def _normalize_term(name: str, value: str | None) -> str:
    """Return the stored or submitted `value` of term `name` as its form field displays it, for comparison."""
    value = (value or "").replace("\r\n", "\n").strip()
    # Browsers omit the seconds when they are zero, and an expiry at midnight is displayed as a date.
    if name == "expires" and value.count(":") == 2:
        return value.removesuffix("Z").removesuffix(":00").removesuffix("T00:00")
    return value


def parse_form_terms(reason: str | None, source: str | None, expires: str | None, case: str | None) -> Terms:
    """Validate a form's terms and convert them to their stored format. Error messages refer to the form's fields."""
    reason, source = (text and validate_note(text) for text in (reason, source))
    if len(case or "") > MAX_NAME_LENGTH:
        raise UsageError(f"a case's name may have up to {MAX_NAME_LENGTH} characters")
    try:
        return validate_terms(reason, source, expires, case)
    except UsageError:  # The original message names a command-line option.
        raise UsageError(labels.FIELD_ERRORS["expires"]) from None
