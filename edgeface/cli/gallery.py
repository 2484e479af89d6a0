"""The commands for enrolment and gallery maintenance."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgeface.cli.options import DeviceOption, GalleryOption, ModelsOption, PackOption
from edgeface.cli.terminal import escape_text, exit_if_problems, get_output_console, show_progress_bar
from edgeface.common.errors import UsageError
from edgeface.storage.validation import Terms

if TYPE_CHECKING:
    from edgeface.gallery.enrollment import Enrolment
    from edgeface.gallery.people import Person

app = typer.Typer()
gallery_app = typer.Typer(no_args_is_help=True, help="List, change, check and move the people in a gallery.")
app.add_typer(gallery_app, name="gallery")

PersonNameArgument = Annotated[str, typer.Argument(help="The person, exactly as enrolled.")]
ReasonOption = Annotated[str | None, typer.Option(help="Why they are enrolled.")]
SourceOption = Annotated[str | None, typer.Option(help="Where the photos or the request came from.")]
CaseOption = Annotated[str | None, typer.Option(metavar="TEXT", help="The case that they belong to.")]
ExpiresOption = Annotated[
    str | None, typer.Option(metavar="WHEN", help="When matching stops: 2027-06-30, 2027-06-30T18:00Z or never.")
]
PhotoIdsOption = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="A photo's id or file name, from `show`; may be repeated.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def enroll(
    photos: Annotated[
        Path,
        typer.Argument(
            help="A directory of <person>/*.jpg or <person>.jpg; a spreadsheet; or one person's photos or video."
        ),
    ],
    gallery: GalleryOption,
    name: Annotated[str | None, typer.Option(help="Every photo given is of this one person.")] = None,
    face: Annotated[
        int | None, typer.Option(metavar="N", help="The face to enrol from one photo, counted from the left, from 1.")
    ] = None,
    case: CaseOption = None,
    reason: ReasonOption = None,
    source: SourceOption = None,
    expires: ExpiresOption = None,
    pack: Annotated[str | None, typer.Option(help="sface (for a new gallery), arcface, dlib or a manifest.")] = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Add photos of named people to a gallery."""
    from edgeface.api import gallery as api

    with show_progress_bar("Enrolling") as progress:
        result = api.enroll(
            photos,
            gallery,
            name=name,
            face=face,
            case=case,
            reason=reason,
            source=source,
            expires=expires,
            pack=pack,
            models=models,
            device=device,
            progress=progress,
        )
    _print_enrollment(result)


@gallery_app.command("list")
def list_people(
    gallery: GalleryOption,
    held: Annotated[bool, typer.Option("--held", help="Only people with a held photo.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List everyone who is enrolled."""
    from edgeface.api import gallery as api

    people = [person for person in api.list_people(gallery) if not held or any(photo.held for photo in person.photos)]
    if as_json:
        print(json.dumps([_serialize_person(person) for person in people]))
        return
    rows = (
        (
            person.name,
            len(person.photos),
            sum(bool(photo.held) for photo in person.photos),
            _format_search_status(person),
            person.expires,
            person.case,
            person.reason,
        )
        for person in people
    )
    print_table(("Name", "Photos", "Held", "Searched for", "Expires", "Case", "Reason"), rows)
    print_message(
        f"{_format_count(len(people), 'person', 'people')}; {sum(person.matched for person in people)} searched for."
    )


@gallery_app.command()
def show(
    name: PersonNameArgument,
    gallery: GalleryOption,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write their stored faces there, as <id>.jpg.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show one person's terms and photos."""
    from edgeface.api import gallery as api
    from edgeface.gallery.terms import describe_term_changes

    person, pending_terms = api.show_person(name, gallery, save=save), api.pending_terms(name, gallery)
    if as_json:
        serialized_terms = {sha256: asdict(terms) for sha256, terms in pending_terms.items()}
        print(json.dumps({**_serialize_person(person), "pending_terms": serialized_terms}))
        return
    print_message(
        f"Name: {person.name}\nSearched for: {_format_search_status(person)}\nExpires: {person.expires or 'never'}"
    )
    print_message(f"Case: {person.case or 'none given'}")
    print_message(f"Reason: {person.reason or 'none given'}\nSource: {person.source or 'none given'}")
    rows = []
    for photo in person.photos:
        usage_status = f"yes, accepted {photo.accepted}" if photo.accepted else "yes"
        usage_status = f"{'held' if photo.held else 'no'}: {photo.obstacle}" if photo.obstacle else usage_status
        rows.append((photo.id, photo.file, photo.enrolled, photo.quality and f"{photo.quality:.2f}", usage_status))
    print_table(("Photo", "File", "Enrolled", "Quality", "In use"), rows)
    for photo in person.photos:
        if changes := describe_term_changes(person.terms, pending_terms.get(photo.sha256, Terms())):
            print_message(f"Accepting {photo.id} would change {changes}.")


@gallery_app.command()
def accept(
    name: PersonNameArgument,
    gallery: GalleryOption,
    photo: PhotoIdsOption = None,
    every: Annotated[bool, typer.Option("--all", help="Every held photo of theirs.")] = False,
) -> None:
    """Enable a held photo for matching, after you have confirmed that its name is correct."""
    from edgeface.api import gallery as api
    from edgeface.gallery.terms import describe_term_changes

    person_before = api.show_person(name, gallery)
    accepted_photos = api.accept_photos(name, gallery, photos=photo or (), every=every)
    print_message(f"Accepted {_format_count(len(accepted_photos), 'photo', 'photos')} of {name}.")
    person_after = api.show_person(name, gallery)
    if changes := describe_term_changes(
        person_before.terms,
        Terms(
            person_after.reason or "", person_after.source or "", person_after.expires or "", person_after.case or ""
        ),
    ):
        print_message(f"That changed {changes}.")


@gallery_app.command()
def rename(
    name: PersonNameArgument,
    new_name: Annotated[str, typer.Argument(help="Their name from now.")],
    gallery: GalleryOption,
) -> None:
    """Change a person's name, in their stored sightings too."""
    from edgeface.api import gallery as api

    api.rename_person(name, new_name, gallery)
    print_message(f"Renamed {name} to {new_name}.")


@gallery_app.command("set")
def set_terms(
    name: PersonNameArgument,
    gallery: GalleryOption,
    reason: ReasonOption = None,
    source: SourceOption = None,
    expires: ExpiresOption = None,
    case: CaseOption = None,
) -> None:
    """Change a person's reason, source, expiry or case."""
    from edgeface.api import gallery as api

    api.set_terms(name, gallery, reason=reason, source=source, expires=expires, case=case)
    show(name, gallery)


@gallery_app.command()
def remove(
    gallery: GalleryOption,
    names: Annotated[list[str] | None, typer.Argument(help="The people, exactly as enrolled.")] = None,
    photo: PhotoIdsOption = None,
    expired: Annotated[bool, typer.Option("--expired", help="Everyone who has expired.")] = False,
) -> None:
    """Permanently erase people with their photos and sighting images, or only some photos."""
    from edgeface.api import gallery as api

    if photo:
        if not names or len(names) > 1 or expired:
            raise UsageError("--photo goes with one name, and without --expired")
        print_message(
            f"Erased {_format_count(len(api.remove_photos(names[0], photo, gallery)), 'photo', 'photos')} "
            f"of {names[0]}."
        )
    elif names or expired:
        print_message(f"Erased {', '.join(api.remove_people(names or (), gallery, expired=expired)) or 'nobody'}.")
    else:
        raise UsageError("name someone to remove, or give --expired")


@gallery_app.command()
def check(gallery: GalleryOption, pack: PackOption = None, models: ModelsOption = None) -> None:
    """Look for damage, and for photos that are held, are not upright or may be mislabelled."""
    from edgeface.api import gallery as api

    result = api.check_gallery(gallery, pack=pack, models=models)
    row = (result.people, result.photos, result.expired, len(result.problems), result.format, result.pack)
    print_table(("People", "Photos", "Expired", "Problems", "Format", "Pack"), [row])
    exit_if_problems(result.problems)


@gallery_app.command("export")
def export_people(
    out: Annotated[Path, typer.Argument(help="A new file.")],
    gallery: GalleryOption,
    person: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this one; may be repeated.")] = None,
) -> None:
    """Copy people to a new gallery file, without sightings."""
    from edgeface.api import gallery as api

    print_message(
        f"Exported {_format_count(api.export_people(out, gallery, names=person or ()), 'person', 'people')} to {out}."
    )


@gallery_app.command("import")
def import_people(
    export: Annotated[Path, typer.Argument(help="An export, or any other gallery.")],
    gallery: GalleryOption,
    pack: PackOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Add the people of another gallery, with the checks of an enrolment."""
    from edgeface.api import gallery as api

    with show_progress_bar("Importing") as progress:
        result = api.import_people(export, gallery, pack=pack, models=models, device=device, progress=progress)
    _print_enrollment(result)


@gallery_app.command()
def rebuild(
    gallery: GalleryOption, pack: PackOption = None, models: ModelsOption = None, device: DeviceOption = "auto"
) -> None:
    """Change to another pack, or repair templates and upside-down photos, without the original photos."""
    from edgeface.api import gallery as api

    with show_progress_bar("Rebuilding") as progress:
        result = api.rebuild_gallery(gallery, pack=pack, models=models, device=device, progress=progress)
    row = (result.photos, result.turned, len(result.problems), result.pack)
    print_table(("Photos rebuilt", "Turned upright", "Unusable", "Pack"), [row])
    exit_if_problems(result.problems)


@gallery_app.command()
def use(
    pack: Annotated[str, typer.Argument(help="A built-in pack, or a manifest such as `calibrate` and `adapt` write.")],
    gallery: GalleryOption,
) -> None:
    """Choose the pack that this gallery uses whenever --pack is left out."""
    from edgeface.api import gallery as api

    pack_record = api.use_pack(pack, gallery)
    print_message(f"{gallery} now uses the {pack_record.name} pack whenever --pack is left out.")
    if Path(pack_record.reference).is_absolute():
        print_message(f"It is read from {pack_record.reference} each time, so do not move that directory.")
    print_message("An `edgeface run` that is under way keeps its pack until it is started again.")


@gallery_app.command()
def compact(gallery: GalleryOption) -> None:
    """Rewrite the gallery file, which completes an interrupted removal."""
    from edgeface.api import gallery as api

    api.compact_gallery(gallery)
    print_message(f"Compacted {gallery}.")


@gallery_app.command()
def retention(
    gallery: GalleryOption,
    days: Annotated[int | None, typer.Option(help="The new period; 30 in a new gallery.")] = None,
) -> None:
    """Show or set the retention period for images of unconfirmed candidates."""
    from edgeface.api import console as api

    retention_period = _format_count(api.retention_days(gallery, days=days), "day", "days")
    print_message(
        f"Pictures of candidates who are not confirmed are erased after {retention_period}, unless they are on hold."
    )


@gallery_app.command()
def purge(gallery: GalleryOption) -> None:
    """Erase the images whose retention period has ended, as `run`, `replay` and `console` do automatically."""
    from edgeface.api import console as api

    print_message(f"Erased the pictures of {_format_count(api.purge(gallery), 'candidate', 'candidates')}.")


def _print_enrollment(result: "Enrolment") -> None:
    """Print the names and counts of an enrolment, and exit with status 1 if it had problems."""
    if result.names:
        print_message(
            f"Added photos of {_format_count(len(result.names), 'person', 'people')}: {', '.join(result.names)}"
        )
    row = (result.added, result.unchanged, result.held, len(result.problems) - result.held, result.people, result.pack)
    print_table(("Photos added", "Already enrolled", "Held", "Refused", "People in gallery", "Pack"), [row])
    exit_if_problems(result.problems)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table to standard output, with every cell as plain text."""
    from edgeface.cli.tables import print_rows

    print_rows(get_output_console(), headers, rows)


def print_message(text: str) -> None:
    """Print `text` to standard output as plain text, without wrapping."""
    get_output_console().print(escape_text(text), soft_wrap=True)


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


def _format_search_status(person: "Person") -> str:
    return "yes" if person.matched else "no: expired" if person.expired else "no: no photo in use"


def _serialize_person(person: "Person") -> dict[str, object]:
    return {**asdict(person), "matched": person.matched}
