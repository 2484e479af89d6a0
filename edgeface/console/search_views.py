"""Views for the search page, on which an administrator starts a search of a directory and monitors its progress."""

from dataclasses import replace
from pathlib import Path

from starlette.responses import Response

from edgeface.common.datetimes import parse_zone
from edgeface.console.context import RequestContext
from edgeface.console.search_runner import SearchJob
from edgeface.gallery.people import find_person


def render_search_page(context: RequestContext) -> Response:
    search_runner = context.console.search_runner
    return context.render_page(
        "search.html",
        "/search",
        folders=search_runner.list_directories(),
        search=search_runner.latest_job,
        zone=context.console.conventions.zone,
    )


def start_search(context: RequestContext) -> Response:
    zone_name, person_name = context.get_field("zone").strip(), context.get_field("person").strip()
    conventions = replace(context.console.conventions, zone=parse_zone(zone_name) if zone_name else None)
    people = [find_person(context.gallery, person_name).name] if person_name else []
    directory = Path(context.get_field("folder"), context.get_field("inside").strip())
    context.console.search_runner.start_job(
        SearchJob(directory, context.operator.name, conventions, people, bool(context.get_field("thorough")))
    )
    return context.redirect("/search")


def stop_search(context: RequestContext) -> Response:
    if job := context.console.search_runner.latest_job:
        job.stop_event.set()
    return context.redirect("/search")
