"""The publisher: one socket for events, and one for catch-up requests."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import zmq

from edgeface.bus.catch_up import CatchUpReply, CatchUpRequest
from edgeface.bus.endpoints import derive_catch_up_endpoint, get_socket_path, guard_bind, validate_bind_endpoint
from edgeface.bus.events import BusMessage
from edgeface.bus.keys import Keyring
from edgeface.common.errors import EdgefaceError, describe_error

_SEND_HIGH_WATER_MARK = 100_000  # Maximum number of messages queued for a slow subscriber.
# The first send waits this long after binding, because a running subscriber reconnects every 0.1 to 0.2 s.
_RECONNECT_WAIT_SECONDS = 0.3
_MAX_REQUEST_BYTES = 4096
_KEY_RELOAD_INTERVAL_SECONDS = 1.0
_REPLY_WAIT_SECONDS = 0.02  # If a reply takes longer than this, a later call of `serve_requests` sends it.

log = logging.getLogger(__name__)


class Publisher:
    """The two bound sockets of one endpoint. Use it from one thread, and call `serve_requests` frequently."""

    def __init__(self, endpoint: str, keys_directory: Path | None = None) -> None:
        self._endpoint = validate_bind_endpoint(endpoint, is_encrypted=keys_directory is not None)
        self.catch_up_endpoint = derive_catch_up_endpoint(self._endpoint)
        self._keyring = Keyring(keys_directory) if keys_directory else None
        self._server_key = self._keyring and self._keyring.read_server_key()
        self._authorized_keys: set[bytes] = set()
        self._pending_reply: Future[bytes] | None = None
        self._open_sockets()
        self._next_key_reload_time, self._earliest_send_time = 0.0, time.monotonic() + _RECONNECT_WAIT_SECONDS

    def send(self, message: BusMessage) -> None:
        time.sleep(max(0, self._earliest_send_time - time.monotonic()))
        self._event_socket.send_multipart([message.topic.encode(), message.to_json().encode()])

    def serve_requests(self, handle_request: Callable[[CatchUpRequest], CatchUpReply]) -> bool:
        """Handle a pending catch-up request, if there is one, and return whether a subscriber has just subscribed.

        `handle_request` runs on another thread, so that it blocks no event. Call this many times per second.
        """
        self._reload_client_keys()
        if not self._pending_reply and self._request_socket.poll(0):
            self._pending_reply = Future()
            Thread(
                target=_compute_reply,
                args=[self._request_socket.recv_multipart()[-1], handle_request, self._pending_reply],
                daemon=True,
            ).start()
            wait([self._pending_reply], _REPLY_WAIT_SECONDS)
        if self._pending_reply and self._pending_reply.done():
            self._request_socket.send(self._pending_reply.result())
            self._pending_reply = None
        has_new_subscriber = False
        for _ in range(100):
            if self._event_socket.poll(0):
                has_new_subscriber |= self._event_socket.recv().startswith(b"\x01")
            else:
                break
        return has_new_subscriber

    def close(self, linger_ms: int = 2000) -> None:
        for path in self._socket_paths:
            path.unlink(missing_ok=True)
        self._socket_paths.clear()
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy(linger=linger_ms)

    def _open_sockets(self) -> None:
        self._context, self._socket_paths, self._authenticator = zmq.Context(), list[Path](), None
        self._pending_reply = None
        if self._keyring:
            from zmq.auth.thread import ThreadAuthenticator  # This import is lazy because it loads asyncio.

            self._authorized_keys = set(self._keyring.read_client_keys().values())
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.configure_curve_callback(
                "*", SimpleNamespace(callback=lambda _, key: key in self._authorized_keys)
            )
            self._authenticator.start()
        try:
            self._event_socket = self._bind_socket(zmq.XPUB, self._endpoint, _SEND_HIGH_WATER_MARK)
            self._event_socket.xpub_verbose = True
            self._request_socket = self._bind_socket(zmq.REP, self.catch_up_endpoint, high_water_mark=4)
        except EdgefaceError:
            self.close(linger_ms=0)
            raise
        self.catch_up_endpoint = self._request_socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _bind_socket(self, socket_type: zmq.SocketType, endpoint: str, high_water_mark: int) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(socket_type)
        socket.sndhwm, socket.maxmsgsize, socket.tcp_keepalive = high_water_mark, _MAX_REQUEST_BYTES, 1
        socket.ipv6 = "[" in endpoint
        if self._server_key:
            socket.curve_secretkey, socket.curve_server = self._server_key.secret.encode(), True
        try:
            with guard_bind(endpoint):
                socket.bind(endpoint)
        except (zmq.ZMQError, OSError) as error:
            socket.close()
            raise EdgefaceError(f"cannot publish on {endpoint}: {describe_error(error)}") from error
        if path := get_socket_path(endpoint):
            self._socket_paths.append(path)
        return socket

    def _reload_client_keys(self) -> None:
        """Reload the authorised keys if a reload is due, and reopen the sockets if a key was revoked."""
        if not self._keyring or time.monotonic() < self._next_key_reload_time:
            return
        self._next_key_reload_time = time.monotonic() + _KEY_RELOAD_INTERVAL_SECONDS
        previous_keys, self._authorized_keys = self._authorized_keys, set(self._keyring.read_client_keys().values())
        if previous_keys - self._authorized_keys:
            # Keys are checked only at connection time. Authorised subscribers reconnect automatically and catch up.
            log.warning("A key was revoked, so every subscriber must connect again")
            self.close(linger_ms=0)
            self._open_sockets()
            self._earliest_send_time = time.monotonic() + _RECONNECT_WAIT_SECONDS


def _compute_reply(
    request_json: bytes, handle_request: Callable[[CatchUpRequest], CatchUpReply], reply_future: "Future[bytes]"
) -> None:
    """Handle one request, and set the JSON reply as the result of `reply_future`."""
    try:
        reply = handle_request(CatchUpRequest.model_validate_json(request_json))
    except Exception as error:  # Every error needs a reply, because a REP socket accepts no request until it replies.
        reply = CatchUpReply(error=describe_error(error))
    reply_future.set_result(reply.model_dump_json().encode())
