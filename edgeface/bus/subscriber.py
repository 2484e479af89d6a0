"""The subscriber, which receives every stored event exactly once and in order, even if it starts late or is slow."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import zmq
from pydantic import ValidationError
from zmq.utils.monitor import recv_monitor_message

from edgeface.bus.catch_up import CatchUpReply, CatchUpRequest, ReorderBuffer
from edgeface.bus.endpoints import get_default_endpoint, resolve_catch_up_endpoint
from edgeface.bus.events import MESSAGE_ADAPTER, BusMessage, Heartbeat
from edgeface.bus.keys import read_key_pair
from edgeface.common.errors import EdgefaceError
from edgeface.recognition.events import Event, Outcome, get_review_stream

HEARTBEAT_TIMEOUT_SECONDS = 5.0  # The publisher is considered down after this long without a heartbeat.
_REQUEST_RETRY_SECONDS = 2.0
_HANDSHAKE_ERRORS: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused this key: it was revoked, or never listed",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "and this subscriber differ on encryption: give --key if it has --keys",
}

log = logging.getLogger(__name__)


class Subscriber:
    """A connection to a publisher. It fetches missed stored events, and has a `ReorderBuffer` for each stream."""

    def __init__(
        self,
        endpoint: str | None,
        key_path: Path | None,
        reorder_buffers: dict[str, ReorderBuffer],
        skip_history: bool,
        include_reviews: bool = False,
    ) -> None:
        self._include_reviews = include_reviews
        self._endpoint = endpoint or get_default_endpoint()
        self._key_pair = key_path and read_key_pair(key_path)
        self._buffers = reorder_buffers
        self._skip_history = skip_history
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._last_heartbeat: Heartbeat | None = None
        self._unnumbered_events: list[Event] = []  # Events with no `seq` that arrived before their stream had a buffer.
        self._pending_request: tuple[zmq.Socket[bytes], CatchUpRequest] | None = None
        self._next_request_time, self._last_receive_time, self._is_publisher_down = 0.0, time.monotonic(), False
        self._event_socket = self._create_socket(zmq.SUB)
        self._event_socket.subscribe(b"")
        self._monitor_socket = self._event_socket.get_monitor_socket(
            sum(_HANDSHAKE_ERRORS) | zmq.EVENT_HANDSHAKE_SUCCEEDED
        )
        self._poller.register(self._monitor_socket, zmq.POLLIN)
        self._connect_socket(self._event_socket, self._endpoint)

    def iter_messages(self, timeout: float | None, include_heartbeats: bool) -> Iterator[BusMessage]:
        """Yield messages until there has been none to yield for `timeout` seconds."""
        timeout_seconds = math.inf if timeout is None else timeout
        deadline = time.monotonic() + timeout_seconds
        while True:
            self._send_catch_up_request()
            ready_sockets = dict(self._poller.poll(math.ceil(1000 * min(max(deadline - time.monotonic(), 0), 0.25))))
            try:
                messages = self._receive_messages(ready_sockets)
            except ValidationError as error:
                raise EdgefaceError(f"{self._endpoint} sent something that is not an edgeface event") from error
            for message in messages:
                if include_heartbeats or not isinstance(message, Heartbeat):
                    yield message
                    deadline = time.monotonic() + timeout_seconds
            if not ready_sockets and time.monotonic() >= deadline:
                break
        for buffer in self._buffers.values():
            yield from buffer.drain_ready_events(gap_timeout_seconds=0)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _receive_messages(self, ready_sockets: Mapping[object, int]) -> list[BusMessage]:
        """Read from `ready_sockets`, and return the messages that can be delivered."""
        messages: list[BusMessage] = []
        if self._monitor_socket in ready_sockets:
            if handshake_error := _HANDSHAKE_ERRORS.get(recv_monitor_message(self._monitor_socket)["event"]):
                raise EdgefaceError(f"{self._endpoint} {handshake_error}")
            self._close_request_socket()
            self._last_heartbeat, self._next_request_time = None, 0
            for buffer in self._buffers.values():  # The gallery may have been restored while the connection was down.
                buffer.schedule_verification()
        if self._pending_request and self._pending_request[0] in ready_sockets:
            self._handle_reply(
                self._pending_request[1], CatchUpReply.model_validate_json(self._pending_request[0].recv())
            )
        elif self._event_socket in ready_sockets:
            messages += self._handle_message(MESSAGE_ADAPTER.validate_json(self._event_socket.recv_multipart()[-1]))
        self._update_liveness(has_received=self._event_socket in ready_sockets)
        return [event for buffer in self._buffers.values() for event in buffer.drain_ready_events()] + messages

    def _handle_message(self, message: BusMessage) -> list[BusMessage]:
        """Return `[message]` if it can be delivered immediately, or an empty list if it is buffered or dropped."""
        if isinstance(message, Heartbeat):
            self._last_heartbeat = message
            self._get_or_create_buffer(message.stream, message.seq).add_heartbeat(message.seq)
            if self._include_reviews and message.review_seq is not None:
                self._get_or_create_buffer(get_review_stream(message.stream), message.review_seq).add_heartbeat(
                    message.review_seq
                )
        elif isinstance(message, Outcome):
            if self._include_reviews:
                self._get_or_create_buffer(message.stream, message.seq - 1).add_event(message)
            return []
        elif isinstance(message, Event) and message.seq:
            self._get_or_create_buffer(message.stream, message.seq - 1).add_event(message)
            return []
        elif isinstance(message, Event) and message.topic == "candidate":  # The event gets a `seq` when it is stored.
            if message.stream not in self._buffers:
                self._unnumbered_events.append(message)
            elif not self._buffers[message.stream].record_delivery(message):
                return []
        return [message]

    def _get_or_create_buffer(self, stream: str, seq: int) -> ReorderBuffer:
        """Return the buffer of `stream`. With `skip_history`, a new buffer starts after `seq`."""
        if stream not in self._buffers:
            delivered_events = [event for event in self._unnumbered_events if event.stream == stream]
            self._unnumbered_events = [event for event in self._unnumbered_events if event.stream != stream]
            self._buffers[stream] = ReorderBuffer(seq if self._skip_history else 0, delivered_events)
        return self._buffers[stream]

    def _send_catch_up_request(self) -> None:
        """Send a request for the first stream that needs to catch up, if a request is due."""
        if not self._last_heartbeat or time.monotonic() < self._next_request_time:
            return
        streams = [
            self._last_heartbeat.stream,
            *[get_review_stream(self._last_heartbeat.stream)] * self._include_reviews,
        ]
        for stream in [
            stream_id for stream_id in streams if stream_id in self._buffers and self._buffers[stream_id].needs_catch_up
        ][:1]:
            # Each request has a new socket, so that a late reply cannot be matched to the next request.
            self._close_request_socket()
            socket = self._create_socket(zmq.REQ)
            request = CatchUpRequest(stream=stream, after=self._buffers[stream].request_after_seq)
            self._connect_socket(socket, resolve_catch_up_endpoint(self._last_heartbeat.catch_up, self._endpoint))
            socket.send(request.model_dump_json().encode())
            self._pending_request = (socket, request)
            self._next_request_time = time.monotonic() + _REQUEST_RETRY_SECONDS

    def _handle_reply(self, request: CatchUpRequest, reply: CatchUpReply) -> None:
        self._close_request_socket()
        if reply.error:
            log.warning("Cannot catch up: %s", reply.error)
            return
        self._next_request_time = 0
        self._buffers[request.stream].add_reply(request.after, reply)

    def _close_request_socket(self) -> None:
        if self._pending_request:
            self._poller.unregister(self._pending_request[0])
            self._pending_request[0].close(linger=0)
        self._pending_request = None

    def _update_liveness(self, has_received: bool) -> None:
        """Log a warning when the publisher's heartbeat times out, and when it resumes."""
        if has_received:
            if self._is_publisher_down:
                log.warning("%s is publishing", self._endpoint)
            self._last_receive_time, self._is_publisher_down = time.monotonic(), False
        elif not self._is_publisher_down and time.monotonic() - self._last_receive_time > HEARTBEAT_TIMEOUT_SECONDS:
            log.warning(
                "No heartbeat from %s for %.0f s: nothing is publishing there",
                self._endpoint,
                HEARTBEAT_TIMEOUT_SECONDS,
            )
            self._is_publisher_down = True

    def _create_socket(self, socket_type: zmq.SocketType) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(socket_type)
        socket.ipv6 = "[" in self._endpoint
        # TCP keepalive is needed because a publisher that loses power never closes the connection.
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 1
        if key_pair := self._key_pair:
            socket.curve_publickey, socket.curve_secretkey = key_pair.public.encode(), key_pair.secret.encode()
            socket.curve_serverkey = key_pair.server.encode()
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _connect_socket(self, socket: "zmq.Socket[bytes]", endpoint: str) -> None:
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise EdgefaceError(f"cannot listen on {endpoint}: {error.strerror}") from error


def listen(
    endpoint: str | None = None,
    *,
    timeout: float | None = None,
    key: str | Path | None = None,
    after: Mapping[str, int] | None = None,
    new: bool = False,
    heartbeats: bool = False,
    reviews: bool = False,
) -> Iterator[BusMessage]:
    """Subscribe immediately, and yield messages until there has been none to yield for `timeout` seconds.

    Missed stored events are yielded first. `after` maps a stream to the `seq` after which to start. Other streams
    start from their first event or, with `new`, from the present. With `reviews`, review outcomes are also yielded,
    including missed ones.
    """
    reorder_buffers = {stream: ReorderBuffer(seq) for stream, seq in (after or {}).items()}
    subscriber = Subscriber(endpoint, Path(key) if key else None, reorder_buffers, new, reviews)

    def iter_messages() -> Iterator[BusMessage]:
        with closing(subscriber):
            yield from subscriber.iter_messages(timeout, heartbeats)

    return iter_messages()
