"""The console's HTTP server. It requires TLS unless it listens on a loopback address."""

import logging
import re
import socket
import threading
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from edgeface.common.errors import EdgefaceError, UsageError, describe_error
from edgeface.console.context import ConsoleState
from edgeface.console.routes import make_app

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")

log = logging.getLogger(__name__)


class ConsoleServer:
    """Owns the console's listening socket, and runs a Uvicorn server on it."""

    def __init__(
        self, host: str, port: int, host_names: Sequence[str], cert_path: Path | None, key_path: Path | None
    ) -> None:
        """Bind the socket. A request's Host header must be `host`, one of `host_names` or a loopback name."""
        self._cert_path, self._key_path, host = cert_path, key_path, host.strip("[]")
        if key_path and not cert_path:
            raise UsageError("--tls-key requires --tls-cert")
        try:
            family, *_, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise UsageError(f"--host {host}: {describe_error(error)}") from error
        host_ip = ip_address(socket_address[0])
        if not cert_path and not host_ip.is_loopback:
            raise UsageError(f"--host {host} is not loopback, so it needs TLS: give --tls-cert and --tls-key")
        if (
            host_names
            and not cert_path
            and any(_normalize_host_name(name) not in _LOOPBACK_HOSTS for name in host_names)
        ):
            raise UsageError("--name is for browsers on other machines, so it needs --tls-cert and --tls-key")
        if host_ip.is_unspecified and not host_names:
            raise UsageError(f"--host {host} requires --name HOST, the host name that browsers will use")
        bound_hosts = [] if host_ip.is_unspecified else [host]
        self._allowed_hosts = [*map(_normalize_host_name, [*host_names, *bound_hosts]), *_LOOPBACK_HOSTS]
        try:
            self._socket = socket.create_server(socket_address, family=family)
        except OSError as error:
            cause = describe_error(error).partition(" (while")[0]
            raise EdgefaceError(f"cannot serve on {host} port {port}: {cause}") from error
        # With Nagle's algorithm, the last packet of each response waits 40 ms for the browser's delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"{'https' if cert_path else 'http'}://{self._allowed_hosts[0]}:{self._socket.getsockname()[1]}/"

    def run(self, console: ConsoleState, on_ready: Callable[[str], None] | None, stop_event: threading.Event) -> None:
        """Serve until `stop_event` is set. `on_ready` is called with the console's URL."""
        config = uvicorn.Config(
            make_app(console, self._allowed_hosts),
            ssl_certfile=self._cert_path,
            ssl_keyfile=self._key_path,
            log_config=None,
            log_level="error",
            access_log=False,  # URLs can contain people's names.
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=5,
        )
        try:
            config.load()
        except OSError as error:
            raise EdgefaceError(
                f"{self._cert_path}: cannot use this certificate with its key: {describe_error(error)}"
            ) from error
        server = uvicorn.Server(config)
        # Outside the main thread Uvicorn installs no signal handlers, so the caller keeps control of signals.
        thread = threading.Thread(target=server.run, args=[[self._socket]], daemon=True)
        thread.start()
        try:
            log.info("The console is at %s", self.url)
            if on_ready:
                on_ready(self.url)
            while not stop_event.wait(0.2):
                if not thread.is_alive():
                    raise EdgefaceError("the web server has stopped")
        finally:
            console.shutdown_event.set()
            server.should_exit = True
            thread.join()

    def close(self) -> None:
        self._socket.close()


def _normalize_host_name(name: str) -> str:
    """Validate `name` and return it as a Host header spells it: in lower case, with brackets around IPv6."""
    name = name.strip("[]").lower()
    if re.fullmatch(r"[0-9a-f.]*:[0-9a-f.]*:[0-9a-f.:]*", name):
        return f"[{name}]"
    if not re.fullmatch(r"[a-z0-9_.-]+", name):
        raise UsageError(f"--name must be a host name or an IP address, with no port or wildcard; got {name!r}")
    return name
