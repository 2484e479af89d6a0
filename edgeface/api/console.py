"""The API for the review console, its operators, the audit log and retention."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import cast, get_args

from edgeface.api.common import PathLike, Paths, to_path_list, to_string_list
from edgeface.common.errors import UsageError
from edgeface.common.options import DEFAULT_CONSOLE_PORT, Device, Role
from edgeface.inference.packs import DEFAULT_PACK, load_pack
from edgeface.review import audit_queries, operators, retention
from edgeface.review.audit_queries import AuditRecord
from edgeface.review.audit_verification import AuditVerification, verify_audit_log
from edgeface.storage import audit
from edgeface.storage.database import Gallery, is_missing_or_empty, open_gallery

log = logging.getLogger(__name__)


def serve_console(
    gallery: PathLike,
    *,
    port: int = DEFAULT_CONSOLE_PORT,
    host: str = "127.0.0.1",
    names: str | Sequence[str] = (),
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    listen: str | None = None,
    key: PathLike | None = None,
    footage: Paths = (),
    time_zone: str | None = None,
    name_pattern: str | Sequence[str] = (),
    local_tags: bool = False,
    pack: PathLike | None = None,
    models: PathLike | None = None,
    device: Device = "auto",
    on_ready: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Serve the review console until `stop` is set. `on_ready` receives its address; `port` 0 selects a free port.

    Administrators may search the directories under `footage`. `time_zone`, `name_pattern` and `local_tags` have the
    same meaning as in `replay`.
    """
    from edgeface.console.camera_monitor import CameraMonitor
    from edgeface.console.context import ConsoleState
    from edgeface.console.search_runner import SearchJob, SearchRunner
    from edgeface.console.server import ConsoleServer
    from edgeface.media.metadata.recording import Conventions
    from edgeface.reports.excerpt_provider import ExcerptProvider

    def run_search(search: SearchJob) -> None:
        from edgeface.api.replay_job import run_console_search

        run_console_search(search, Path(gallery), pack, models, device)

    stop = stop or threading.Event()
    conventions = Conventions.from_options(time_zone, to_string_list(name_pattern), local_tags)
    tls_cert_path, tls_key_path, subscriber_key_path = (
        Path(path) if path else None for path in (tls_cert, tls_key, key)
    )
    with (
        closing(ConsoleServer(host, port, to_string_list(names), tls_cert_path, tls_key_path)) as server,
        closing(SearchRunner([Path(directory) for directory in to_path_list(footage)], run_search)) as searches,
        _open_or_create_gallery(gallery) as store,
        retention.run_periodic_purge(store),
        closing(CameraMonitor(listen, subscriber_key_path, store)) as cameras,
    ):
        excerpts = ExcerptProvider(pack, models)
        excerpts.preload_models(store)
        console = ConsoleState(
            store.path,
            cameras,
            searches,
            excerpts,
            conventions,
            str(pack) if pack else None,
            Path(models) if models else None,
            device,
        )
        if not operators.list_operators(store):
            log.warning("Nobody can log in yet: add an operator with `edgeface operators add`.")
        server.run(console, on_ready, stop)


def add_operator(name: str, password: str, gallery: PathLike, *, role: Role = "reviewer") -> None:
    """Add a console account. A missing gallery is created, so that the first enrolment can be done in the console."""
    # Validation comes first, so that invalid arguments do not leave an empty gallery file.
    operator = operators.build_operator(name, _validate_role(role), password)
    with _open_or_create_gallery(gallery) as store:
        operators.add_operator(store, operator)


def set_operator_password(name: str, password: str, gallery: PathLike) -> None:
    """Set an operator's password. This ends their sessions, and clears any lockout."""
    with open_gallery(gallery) as store:
        operators.set_password(store, name, password)


def set_operator_role(name: str, role: Role, gallery: PathLike) -> None:
    """Change an operator's role, with effect from their next request."""
    with open_gallery(gallery) as store:
        operators.set_role(store, name, _validate_role(role))


def remove_operator(name: str, gallery: PathLike) -> None:
    """Remove an operator and end their sessions. Their reviews are retained."""
    with open_gallery(gallery) as store:
        operators.remove_operator(store, name)


def list_operators(gallery: PathLike) -> dict[str, Role]:
    """Return each operator's role, keyed by name."""
    with open_gallery(gallery) as store:
        return {operator.name: operator.role for operator in operators.list_operators(store)}


def audit_log(
    gallery: PathLike,
    *,
    action: str = "",
    actor: str = "",
    person: str = "",
    removed: bool = False,
    since: date | None = None,
    until: date | None = None,
    last: int | None = None,
) -> list[AuditRecord]:
    """Return the audit records that match the filters, oldest first.

    `person` is a name or an ID, and also matches a removed person. If the name has been reused, `removed` selects
    the records of its previous holders.
    """
    if action and action not in get_args(audit.AuditAction):
        raise UsageError(f"--action is one of {', '.join(get_args(audit.AuditAction))}; not {action!r}")
    if removed and not person:
        raise UsageError("--removed goes with --person")
    selection = audit_queries.AuditFilter(cast(audit.AuditAction, action) or None, actor, person, removed, since, until)
    with open_gallery(gallery) as store:
        if person and not removed and audit_queries.has_earlier_holders(store, person):
            log.warning("Someone else had this name before; --removed shows their records.")
        return audit_queries.select_audit_records(store, selection, last or -1)[0][::-1]


def verify_audit(gallery: PathLike, *, expect: str | None = None) -> AuditVerification:
    """Verify the log's hash chain, and the reviews against it. `expect` is the `head` of a previous verification."""
    with open_gallery(gallery) as store:
        return verify_audit_log(store, expect)


def retention_days(gallery: PathLike, *, days: int | None = None) -> int:
    """Return the retention period, in days, for images of unconfirmed candidates. With `days`, set it first."""
    with open_gallery(gallery) as store:
        if days is not None:
            retention.set_retention_days(store, days)
        return retention.get_retention_days(store)


def purge(gallery: PathLike) -> int:
    """Erase the images whose retention period has ended, and return the number of affected entries."""
    with open_gallery(gallery) as store:
        return retention.purge_expired_images(store)


def _open_or_create_gallery(gallery: PathLike) -> "closing[Gallery]":
    """Open `gallery`, or create it. A new gallery's pack is only a default, which the first enrolment may change."""
    if not is_missing_or_empty(Path(gallery)):
        return open_gallery(gallery)
    store = Gallery(Path(gallery), create_for=load_pack(DEFAULT_PACK))
    log.warning("There was no gallery at %s, so an empty one has been made.", gallery)
    return closing(store)


def _validate_role(role: Role) -> Role:
    if role not in get_args(Role):
        raise UsageError(f"the role is reviewer or administrator, not {role!r}")
    return role
