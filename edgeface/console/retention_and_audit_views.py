"""Views for the retention page and the audit log page."""

import re
from dataclasses import dataclass
from typing import get_args

from pydantic import TypeAdapter
from starlette.responses import Response

from edgeface.common.errors import UsageError
from edgeface.console import labels
from edgeface.console.context import PAGE_SIZE, RequestContext
from edgeface.console.page_state import PageState, WatchedValue, reject_if_stale
from edgeface.console.queue_views import load_entry_list_variables
from edgeface.console.sessions import Notice
from edgeface.review import audit_queries, audit_verification, entries, retention
from edgeface.review.entries import EntryFilter
from edgeface.storage import audit

_MAX_PROBLEM_NOTICES = 10


@dataclass(frozen=True)
class _RetentionForm:
    """The fields of the retention page's form."""

    days: int | None = None


_RETENTION_FORM_ADAPTER = TypeAdapter(_RetentionForm)
_AUDIT_FILTER_ADAPTER = TypeAdapter(audit_queries.AuditFilter)


def render_retention_page(context: RequestContext) -> Response:
    """List the entries whose images are due for erasure, or that a shorter `days` field would erase immediately."""
    current_days = retention.get_retention_days(context.gallery)
    proposed_days = None if context.error else context.parse_fields(_RETENTION_FORM_ADAPTER).days
    if proposed_days is not None and not 0 <= proposed_days < current_days:
        proposed_days = None
    _, hold_count = entries.select_entry_ids(context.gallery, EntryFilter("held"), context.operator.name, limit=0)
    selection = EntryFilter(
        "due", within=entries.DUE_SOON_DAYS if proposed_days is None else current_days - proposed_days
    )
    variables = {
        "days": current_days,
        "proposed": proposed_days,
        "most": retention.MAX_RETENTION_DAYS,
        "soon": entries.DUE_SOON_DAYS,
        "on_hold": hold_count,
    }
    return context.render_page(
        "retention.html",
        None,
        _build_retention_page_state(current_days),
        **variables,
        **load_entry_list_variables(context, selection),
    )


def set_retention_days(context: RequestContext) -> Response:
    """Save the retention period. An unconfirmed shorter period redirects to a preview instead."""
    if (new_days := context.parse_fields(_RETENTION_FORM_ADAPTER).days) is None:
        raise UsageError(labels.FIELD_ERRORS["days"])
    with context.gallery.transaction("IMMEDIATE"):
        reject_if_stale(
            context.get_field("seen"),
            _build_retention_page_state(current_days := retention.get_retention_days(context.gallery)),
        )
        if 0 <= new_days < current_days and not context.get_field("sure"):
            return context.redirect(f"/retention?days={new_days}")
        retention.set_retention_days(context.gallery, new_days)
    return context.redirect("/retention", "Saved. Pictures whose time is now up will be erased within the hour.")


def render_audit_page(context: RequestContext) -> Response:
    """List the audit records that match the request's filters."""
    selection = context.parse_fields(_AUDIT_FILTER_ADAPTER)
    records, record_count = audit_queries.select_audit_records(
        context.gallery, selection, PAGE_SIZE, context.row_offset
    )
    is_name_reused = (
        selection.person
        and not selection.removed
        and audit_queries.has_earlier_holders(context.gallery, selection.person)
    )
    variables = {"selection": selection, "reused": is_name_reused, "actions": get_args(audit.AuditAction)}
    return context.render_page(
        "audit.html", None, None, records=records, pager=context.make_pagination(record_count), **variables
    )


def verify_audit_log(context: RequestContext) -> Response:
    """Verify the audit log, and report the result in notices."""
    result = audit_verification.verify_audit_log(context.gallery)
    if not (problems := result.problems):
        return context.redirect("/audit", f"The log is intact. Records: {result.records:,}. Last hash: {result.head}")
    for problem in problems[:_MAX_PROBLEM_NOTICES]:
        context.add_notice(Notice(f"The log has been tampered with: {problem}.", "error", _build_problem_link(problem)))
    if len(problems) > _MAX_PROBLEM_NOTICES:
        context.add_notice(Notice(f"Further faults found: {len(problems) - _MAX_PROBLEM_NOTICES:,}.", "error"))
    return context.redirect("/audit")


def _build_retention_page_state(days: int) -> PageState:
    return {"days": WatchedValue(days, f"The period in days is now {days}.")}


def _build_problem_link(problem: str) -> tuple[str, str] | None:
    """Return the (text, URL) of a link to the audit record or entry that `problem` mentions, or None."""
    if not (match := re.search(r"(record|entry)s? (\d+)", problem)):
        return None
    kind, row_id = match.groups()
    return f"Go to {kind} {row_id}", f"/audit?record={row_id}" if kind == "record" else f"/entries/{row_id}"
