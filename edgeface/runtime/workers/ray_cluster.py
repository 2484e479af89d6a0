"""Connection to an existing Ray cluster, or startup of a private local one."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from edgeface.common.errors import EdgefaceError, UsageError, describe_error
from edgeface.common.parallel import count_cores

LOCAL_ADDRESS = "local"
_COMMON_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would otherwise upload the working directory.
}
# A local cluster listens on loopback, runs at the caller's priority, and requires a token. Without the token, other
# users of this machine could run code as the current user.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0", "RAY_AUTH_MODE": "token"}


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. If Ray is already initialised, that connection is reused."""
    if not find_spec("ray"):
        raise EdgefaceError("--ray needs Ray; install it with `pip install '.[ray]'` or `uv sync --extra ray`")
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))  # Ray also sets environment variables.
        os.environ.update(
            _COMMON_ENVIRONMENT
            | (_LOCAL_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if address == LOCAL_ADDRESS else {})
        )
        import ray  # Ray reads the environment once, so it is imported after the environment is set.

        if not ray.is_initialized():
            if address not in (LOCAL_ADDRESS, "auto"):
                _check_reachable(address)
            options = _configure_local_cluster(stack) if address == LOCAL_ADDRESS else {}
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            stack.callback(ray.shutdown)
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
            except Exception as error:  # Ray's errors have no narrower common base class.
                raise EdgefaceError(f"--ray {address}: {describe_error(error)}") from error
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler would exit immediately.
        yield ray


def _restore_environment(saved_environment: dict[str, str]) -> None:
    for name in os.environ.keys() - saved_environment.keys():
        del os.environ[name]
    os.environ.update(saved_environment)


def _configure_local_cluster(stack: ExitStack) -> dict[str, Any]:
    """Patch Ray for a private cluster until `stack` closes, and return the options for `ray.init`.

    Ray has no options for the patched settings, so pyproject.toml allows only versions on which the patches work.
    """
    from ray._private import node, ray_constants

    for target, name, value in (
        # Even with usage reports off, this server queries cloud providers' metadata addresses to identify its host.
        (node.Node, "start_api_server", lambda *_, **__: None),
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        stack.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)
    # TMPDIR is not used, because it may exceed the length limit of the Unix socket paths that Ray creates in it.
    temp_directory = tempfile.TemporaryDirectory(prefix="edgeface-", dir="/tmp", ignore_cleanup_errors=True)
    return {"num_cpus": count_cores(), "include_dashboard": False, "_temp_dir": stack.enter_context(temp_directory)}


def _check_reachable(address: str) -> None:
    """Raise an error immediately if `address` accepts no connection. Ray would retry for many minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError
        socket.create_connection((url.hostname, url.port), timeout=5).close()
    except ValueError:
        raise UsageError(f"--ray must be HOST:PORT, auto or {LOCAL_ADDRESS}; got {address!r}") from None
    except OSError as error:
        raise EdgefaceError(f"--ray {address}: cannot connect to the cluster: {describe_error(error)}") from error
