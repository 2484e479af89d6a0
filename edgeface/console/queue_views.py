"""Views for the review queue and its entries."""

import re
from dataclasses import asdict
from typing import Any, cast
from urllib.parse import urlencode

from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgeface.common.errors import UsageError
from edgeface.console import labels
from edgeface.console.context import PAGE_SIZE, RequestContext
from edgeface.console.page_state import PageState, WatchedValue, reject_if_stale
from edgeface.console.sessions import Notice
from edgeface.gallery.people import Photo, find_person_by_id, list_people
from edgeface.review import entries, images, recordings, retention, reviews
from edgeface.review.entries import Entry, EntryFilter, Verdict
from edgeface.storage.database import Gallery

QUEUE_FILTER_ADAPTER = TypeAdapter(EntryFilter)


def render_queue_page(context: RequestContext) -> Response:
    """List the entries that match the request's filters."""
    selection = context.parse_fields(QUEUE_FILTER_ADAPTER)
    selected_person = find_person_by_id(context.gallery, selection.person_id)
    untimed_count = (selection.since or selection.until) and entries.count_undated_entries(
        context.gallery, selection, context.operator.name
    )
    variables = {
        "selection": selection,
        "chosen": selected_person,
        "untimed": untimed_count,
        **load_entry_list_variables(context, selection),
    }
    return context.render_page("queue.html", f"/?{context.request.url.query}", None, **variables)


def load_entry_list_variables(context: RequestContext, selection: EntryFilter) -> dict[str, Any]:
    """Return the template variables for the requested page of the entry groups that match `selection`."""
    with context.gallery.transaction():
        group_sizes, group_count = entries.select_entry_groups(
            context.gallery, selection, context.operator.name, PAGE_SIZE, context.row_offset, context.time_zone
        )
        page_entries = entries.load_entries(context.gallery, list(group_sizes), context.operator.name)
        photos_by_name = {
            name: list_accepted_photos(context.gallery, name)
            for name in {entry.person for entry in page_entries}
            if name
        }
    return {
        "entries": page_entries,
        "sizes": group_sizes,
        "photos": photos_by_name,
        "pager": context.make_pagination(group_count),
        "filters": _build_query_string(selection),
    }


def render_entry_page(context: RequestContext) -> Response:
    """Render an entry's face crops beside the enrolled photos, with the verdict form."""
    with context.gallery.transaction():
        entry = load_requested_entry(context)
        candidate_names = [candidate.person for candidate in entry.event.candidates]
        photos_by_name = {name: list_accepted_photos(context.gallery, name) for name in candidate_names}
        people_by_name = {
            person.name: person for name in candidate_names for person in list_people(context.gallery, name)
        }
        entry_group = entries.load_entries(
            context.gallery, entries.list_other_entries_in_group(context.gallery, entry), context.operator.name
        )
        recording = recordings.find_recording(context.gallery, entry.clip_sha256)
        continuations = entries.list_continuations(context.gallery, entry)
    return context.render_page(
        "entry.html",
        build_entry_url(context, entry.id),
        _build_entry_page_state(entry),
        entry=entry,
        # The person in the page's heading is listed first, regardless of rank.
        candidates=sorted(entry.event.candidates, key=lambda candidate: candidate.person != entry.person),
        photos=photos_by_name,
        people=people_by_name,
        ids={name: person.id for name, person in people_by_name.items()},
        group=entry_group,
        together=[
            member
            for member in entry_group
            if member.is_reviewable_by(context.operator.name) and member.person == entry.person
        ],
        answered=[
            member for member in entry_group if member.is_open and not member.is_reviewable_by(context.operator.name)
        ],
        recording=recording,
        parts=continuations,
        no_excerpt=context.console.excerpt_provider.get_unavailable_reason(context.gallery, entry),
        filters=_build_query_string(context.parse_fields(QUEUE_FILTER_ADAPTER)),
        evidence_of=reviews.get_evidence_id,
        may_review=entry.is_reviewable_by(context.operator.name),
        may_retract=entry.is_open and not entry.is_reviewable_by(context.operator.name),
    )


def serve_crop(context: RequestContext) -> Response:
    """Return one of an entry's face crops as a JPEG."""
    with context.gallery.transaction():
        event = load_requested_entry(context).event
        face_crops = images.load_crops(context.gallery, event.stream, event.seq or 0)
    if (crop_index := context.request.path_params["number"]) >= len(face_crops):
        raise HTTPException(404, "there is no such picture")
    return Response(face_crops[crop_index], media_type="image/jpeg")


def submit_verdict(context: RequestContext) -> Response:
    """Record a verdict on the entry and on the checked members of its group, and redirect to the next entry."""
    entry_id, (verdict, _, rank) = load_requested_entry(context).id, context.get_field("verdict").partition(":")
    if verdict not in labels.VERDICT_LABELS or rank not in ("", *"12345"):
        raise UsageError("choose same person, different person or can't tell")
    evidence = context.get_field("evidence")
    note = context.get_field("note")
    entry_url = build_entry_url(context, entry_id)
    evidence_by_member_id = {
        int(id_text): member_evidence
        for id_text, member_evidence in re.findall(
            r"(\d{1,15}):(\S+)", " ".join(map(str, context.form.getlist("also")))
        )
    }
    review_fields = cast(Verdict, verdict), int(rank) if rank else None, note
    state, skip_reasons = reviews.submit_group_review(
        context.gallery, entry_id, evidence, evidence_by_member_id, *review_fields
    )
    outcome = labels.OUTCOME_DESCRIPTIONS.get(state, "It now needs a second reviewer.")
    suffix = f" and {member_count} more" if (member_count := len(evidence_by_member_id) - len(skip_reasons)) else ""
    message = f"Recorded for entry {entry_id}{suffix}: {labels.VERDICT_LABELS[verdict].lower()}. {outcome}"
    for member_id, reason in skip_reasons.items():
        context.add_notice(
            Notice(
                f"Not recorded for entry {member_id}: {reason}.",
                "warning",
                ("See it", build_entry_url(context, member_id)),
            )
        )
    context.add_notice(
        Notice(message, link=("Take it back" if state == "second" else "See it", entry_url), reviewed_entry_id=entry_id)
    )
    for entry in entries.load_entries(context.gallery, [entry_id, *evidence_by_member_id]):
        if entry.conflicts:
            message = (
                f"The track of entry {entry.id} is now confirmed as two different people. At most one can be right."
            )
            context.add_notice(Notice(message, "warning", ("See both", build_entry_url(context, entry.id))))
    return redirect_to_next_entry(context)


def retract_verdict(context: RequestContext) -> Response:
    """Retract the operator's verdict on the entry and, if the `group` field is set, on the rest of its group."""
    with context.gallery.transaction("IMMEDIATE"):
        reviews.retract_review(context.gallery, entry_id := (entry := load_requested_entry(context)).id)
        for member in entries.load_entries(
            context.gallery,
            entries.list_other_entries_in_group(context.gallery, entry) if context.get_field("group") else [],
        ):
            if member.is_open and not member.is_reviewable_by(context.operator.name):
                reviews.retract_review(context.gallery, member.id)
    return context.redirect(build_entry_url(context, entry_id), "Your verdict is taken back. You can give another.")


def redirect_to_next_entry(context: RequestContext) -> Response:
    """Redirect to the next entry that matches the request's filters, or to the queue if there is none."""
    selection = context.parse_fields(QUEUE_FILTER_ADAPTER)
    next_entry_id = entries.find_next_entry(
        context.gallery, selection, context.operator.name, context.request.path_params["id"], context.time_zone
    )
    return context.redirect(
        build_entry_url(context, next_entry_id) if next_entry_id else f"/{_build_query_string(selection)}"
    )


def add_legal_hold(context: RequestContext) -> Response:
    """Place a legal hold on the entry's images."""
    retention.place_legal_hold(
        context.gallery, entry_id := load_requested_entry(context).id, context.get_field("reason")
    )
    return context.redirect(
        build_entry_url(context, entry_id), "The pictures are on hold, and will not be erased until it is released."
    )


def release_legal_hold(context: RequestContext) -> Response:
    """Release the entry's legal hold, unless the hold has changed since the page was rendered."""
    with context.gallery.transaction("IMMEDIATE"):
        entry = load_requested_entry(context)
        reject_if_stale(context.get_field("seen"), {"hold": _build_entry_page_state(entry)["hold"]})
        retention.release_legal_hold(context.gallery, entry.id)
    return context.redirect(build_entry_url(context, entry.id), "The hold is released.")


def load_requested_entry(context: RequestContext, for_export: bool = False) -> Entry:
    """Load the entry whose id is in the URL, as the operator may see it. Raise HTTP 404 if it does not exist."""
    if not (
        matching_entries := entries.load_entries(
            context.gallery, [context.request.path_params["id"]], context.operator.name, for_export
        )
    ):
        raise HTTPException(404, "there is no such entry")
    return matching_entries[0]


def list_accepted_photos(gallery: Gallery, name: str) -> list[Photo]:
    """Return the photos of person `name` by descending quality, without held photos, which may show someone else."""
    photos = [photo for person in list_people(gallery, name) for photo in person.photos if not photo.held]
    return sorted(photos, key=lambda photo: -(photo.quality or 0))


def _build_entry_page_state(entry: Entry) -> PageState:
    """Return the values that an entry's page watches. Verdicts and scores are omitted: a digest would leak them."""
    candidate_names = [candidate.person for candidate in entry.event.candidates]
    outcome_description = labels.OUTCOME_DESCRIPTIONS.get(entry.state, "")
    state_message = f"This entry is now marked “{labels.STATE_LABELS[entry.state]}”. {outcome_description}".strip()
    return {
        "evidence": WatchedValue(
            reviews.get_evidence_id(entry), "Newer pictures have come. Look again before you choose."
        ),
        "state": WatchedValue(entry.state, state_message),
        "candidates": WatchedValue(
            candidate_names,
            f"The candidates are now: {', '.join(candidate_names)}." if candidate_names else "No candidate is left.",
        ),
        "withdrawn": WatchedValue(
            entry.decision_status == "withdrawn", "The search has changed its decision on this candidate."
        ),
        "others": WatchedValue(
            [sibling.id for sibling in entry.confirmed_as_others],
            "What this track is confirmed as in another entry has changed.",
        ),
        "hold": WatchedValue(
            entry.legal_hold,
            "The pictures are not on hold now."
            if entry.legal_hold is None
            else f"The pictures are now on hold: “{entry.legal_hold}”.",
        ),
    }


def _build_query_string(selection: EntryFilter) -> str:
    """Return the non-default filters of `selection` as a query string, which every link and form propagates."""
    active_filters = {name: value for name, value in asdict(selection).items() if value != getattr(EntryFilter, name)}
    return f"?{urlencode(active_filters, errors='replace')}" if active_filters else ""


def build_entry_url(context: RequestContext, entry_id: int) -> str:
    """Return the URL of an entry's page, with the request's filters."""
    return f"/entries/{entry_id}{_build_query_string(context.parse_fields(QUEUE_FILTER_ADAPTER))}"
