"""Validation and derivation of the ZeroMQ endpoints that carry events."""

import errno
import fcntl
import os
import re
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgeface.common.errors import EdgefaceError, UsageError

_LOOPBACK_PATTERN = re.compile(r"tcp://(127(\.\d{1,3}){3}|localhost):\d+")
_CATCH_UP_SUFFIX = ".req"


def get_default_endpoint() -> str:
    """Return an IPC endpoint in a directory that only the current user can access, and create it if necessary."""
    directory = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"edgeface-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    stat_result = directory.lstat()
    if stat_result.st_uid != os.getuid() or not stat.S_ISDIR(stat_result.st_mode) or stat_result.st_mode & 0o077:
        raise EdgefaceError(f"{directory} is not a private directory that you own; remove it, or specify an endpoint")
    return f"ipc://{directory}/events"


def get_socket_path(endpoint: str) -> Path | None:
    """Return the path of an IPC `endpoint`, or None for another transport."""
    return Path(endpoint.removeprefix("ipc://")).absolute() if endpoint.startswith("ipc://") else None


def validate_bind_endpoint(endpoint: str, is_encrypted: bool) -> str:
    """Return `endpoint` in the form that ZeroMQ binds. Events name people, so a non-local one must be encrypted."""
    if _is_local(endpoint) or (is_encrypted and re.fullmatch(r"tcp://[^/@]+:\d+", endpoint)):
        return endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:")
    if is_encrypted:
        raise UsageError(f"{endpoint}: use ipc://PATH or tcp://ADDRESS:PORT")
    raise UsageError(
        f"{endpoint}: events are not encrypted, so use ipc://PATH or tcp://127.0.0.1:PORT; "
        "to reach other machines, make keys with `edgeface keys new` and pass their directory to --keys"
    )


def derive_catch_up_endpoint(endpoint: str) -> str:
    """Return the endpoint to which a publisher on `endpoint` binds its catch-up socket."""
    if get_socket_path(endpoint):
        return endpoint + _CATCH_UP_SUFFIX
    host, _, port = endpoint.rpartition(":")
    # A firewall needs a fixed port. On loopback the next port may belong to another instance, so any free one is used.
    return f"{host}:{'*' if _is_local(endpoint) else int(port) + 1}"


def resolve_catch_up_endpoint(advertised_endpoint: str, endpoint: str) -> str:
    """Return the catch-up endpoint for a subscriber to `endpoint`. Only the advertised port is used, never its host."""
    if get_socket_path(endpoint):
        return endpoint + _CATCH_UP_SUFFIX
    return f"{endpoint.rpartition(':')[0]}:{advertised_endpoint.rpartition(':')[2]}"


@contextmanager
def guard_bind(endpoint: str) -> Iterator[None]:
    """Check that an IPC `endpoint` is unused before the block binds it, and make the socket private afterwards.

    ZeroMQ would delete any file at an IPC path, even a socket that is in use.
    """
    if not (path := get_socket_path(endpoint)):
        yield
        return
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX)  # The lock prevents a race with an instance that starts concurrently.
        _check_path_unused(path)
        yield
        path.chmod(0o600)
    finally:
        os.close(directory_fd)


def _is_local(endpoint: str) -> bool:
    # Abstract sockets are excluded because they have no file permissions.
    return bool(_LOOPBACK_PATTERN.fullmatch(endpoint) or re.fullmatch(r"ipc://[^@*].*", endpoint))


def _check_path_unused(path: Path) -> None:
    """Raise `EdgefaceError` unless `path` does not exist or is a stale socket."""
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise EdgefaceError(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe_socket:
        probe_socket.setblocking(False)
        if probe_socket.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise EdgefaceError(f"another process is publishing on {path}; give this one its own endpoint")
