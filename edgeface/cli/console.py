"""The commands for the review console, its operators and the audit log."""

import json
import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from edgeface.cli.gallery import JsonOption, print_message, print_table
from edgeface.cli.options import (
    DeviceOption,
    GalleryOption,
    LocalTagsOption,
    ModelsOption,
    NamePatternOption,
    PackOption,
    TimeZoneOption,
)
from edgeface.cli.terminal import exit_if_problems, install_stop_handler
from edgeface.common.options import DEFAULT_CONSOLE_PORT, Role

app = typer.Typer()
operators_app = typer.Typer(no_args_is_help=True, help="Manage the console's accounts.")
audit_app = typer.Typer(no_args_is_help=True, help="Read and verify the audit log.")
app.add_typer(operators_app, name="operators")
app.add_typer(audit_app, name="audit")

OperatorNameArgument = Annotated[str, typer.Argument(help="The operator's name.")]
_DATE_FORMATS = ["%Y-%m-%d"]
_ROLE_HELP = "An administrator may also change the gallery, hold pictures and read the audit log."


@app.command()
def console(
    gallery: GalleryOption,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = DEFAULT_CONSOLE_PORT,
    host: Annotated[str, typer.Option(help="The address to serve on. Beyond loopback it needs TLS.")] = "127.0.0.1",
    name: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="A name that browsers reach it by; may be repeated.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, in PEM.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="Where `run` publishes, if not at its default.")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="A subscriber's key, if `run` has --keys.")] = None,
    footage: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A directory that administrators may search; may be repeated."),
    ] = None,
    time_zone: TimeZoneOption = None,
    name_pattern: NamePatternOption = None,
    local_tags: LocalTagsOption = False,
    pack: PackOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Serve the web page on which people review candidates."""
    stop = install_stop_handler()
    from edgeface.api import console as api

    api.serve_console(
        gallery,
        port=port,
        host=host,
        names=name or (),
        tls_cert=tls_cert,
        tls_key=tls_key,
        listen=listen,
        key=key,
        footage=footage or (),
        time_zone=time_zone,
        name_pattern=name_pattern or (),
        local_tags=local_tags,
        pack=pack,
        models=models,
        device=device,
        stop=stop,
    )


@operators_app.command()
def add(
    name: OperatorNameArgument,
    gallery: GalleryOption,
    role: Annotated[Role, typer.Option(help=_ROLE_HELP)] = "reviewer",
) -> None:
    """Add an operator, creating the gallery if needed. The password is prompted for, or read from standard input."""
    from edgeface.api import console as api
    from edgeface.storage.database import is_missing_or_empty

    if not is_missing_or_empty(gallery):
        api.list_operators(gallery)  # This rejects a file that is not a gallery before the password prompt.
    api.add_operator(name, _read_password(), gallery, role=role)
    print_message(f"Added {name} as {'an' if role == 'administrator' else 'a'} {role}.")


@operators_app.command("list")
def list_operators(gallery: GalleryOption) -> None:
    """List the operators."""
    from edgeface.api import console as api

    print_table(("Name", "Role"), api.list_operators(gallery).items())


@operators_app.command()
def password(name: OperatorNameArgument, gallery: GalleryOption) -> None:
    """Give an operator a new password, read as for `add`. This ends their sessions and clears any lockout."""
    from edgeface.api import console as api

    api.set_operator_password(name, _read_password(), gallery)
    print_message(f"Changed the password of {name}.")


@operators_app.command("role")
def set_role(
    name: OperatorNameArgument, role: Annotated[Role, typer.Argument(help=_ROLE_HELP)], gallery: GalleryOption
) -> None:
    """Change an operator's role."""
    from edgeface.api import console as api

    api.set_operator_role(name, role, gallery)
    print_message(f"The role of {name} is now {role}.")


@operators_app.command()
def remove(name: OperatorNameArgument, gallery: GalleryOption) -> None:
    """Remove an operator and end their sessions. Their reviews stay."""
    from edgeface.api import console as api

    api.remove_operator(name, gallery)
    print_message(f"Removed {name}.")


@audit_app.command()
def verify(
    gallery: GalleryOption,
    expect: Annotated[str | None, typer.Option(metavar="HASH", help="A last hash that an earlier check gave.")] = None,
) -> None:
    """Check that no record or review has been altered, added or deleted."""
    from edgeface.api import console as api

    verification = api.verify_audit(gallery, expect=expect)
    exit_if_problems(verification.problems)
    print_message(f"The audit log is intact. Records: {verification.records:,}.")
    if verification.head:
        print_message(
            f"Last hash: {verification.head}\nKeep it somewhere else, and give it to a later check with --expect."
        )


@audit_app.command()
def show(
    gallery: GalleryOption,
    action: Annotated[str, typer.Option(help="Only this kind, such as enrol, remove, search, review or export.")] = "",
    actor: Annotated[str, typer.Option(help="Only what this operator or system user did.")] = "",
    person: Annotated[str, typer.Option(help="Only about this person, enrolled or removed: a name or an id.")] = "",
    removed: Annotated[
        bool, typer.Option("--removed", help="Those who had the name before whoever has it now.")
    ] = False,
    since: Annotated[datetime | None, typer.Option(formats=_DATE_FORMATS, help="From this day on, in UTC.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DATE_FORMATS, help="Up to the end of this day.")] = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the latest N.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the log."""
    from edgeface.api import console as api

    records = api.audit_log(
        gallery,
        action=action,
        actor=actor,
        person=person,
        removed=removed,
        since=since.date() if since else None,
        until=until.date() if until else None,
        last=last,
    )
    if as_json:
        print(json.dumps([asdict(record) for record in records]))
        return
    rows = (
        (record.id, record.at, f"{record.actor} ({record.via})", record.action, record.about, record.summary)
        for record in records
    )
    print_table(("Record", "When", "Who", "Action", "Person", "Details"), rows)


def _read_password() -> str:
    """Read a password from the terminal or standard input. A command-line argument would be visible to other users."""
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
    return sys.stdin.buffer.readline(8192).decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
