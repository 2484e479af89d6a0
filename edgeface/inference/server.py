"""The inference server: it batches the requests of many processes and threads for the models on one accelerator."""

import math
import selectors
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from threading import Thread

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError
from edgeface.inference.gpu import DeviceError
from edgeface.inference.onnx_model import Network, OnnxModel
from edgeface.inference.transport import ArrayChannel

# While the accelerator is idle, a request waits at most this long for others to join its batch.
MAX_QUEUE_DELAY_SECONDS = 0.001
# The call timeout is shorter than a replay worker's timeout, so that the GPU is reported as the cause.
CALL_TIMEOUT_SECONDS = 20.0


@dataclass(eq=False)
class _Client:
    """One connection, with the networks that it may call, by `OnnxModel.role`."""

    channel: ArrayChannel
    networks: dict[str, tuple[OnnxModel, Network]]


@dataclass(frozen=True)
class _Request:
    """One client's pending inference call."""

    client: _Client
    images: Array  # This is a view of the client's shared memory, with shape (count, height, width, 3).
    arrival_time: float


@dataclass
class _BatchQueue:
    """The waiting requests that can share a batch: those for one network and one image size."""

    network: Network
    max_batch_size: int
    requests: deque[_Request] = field(default_factory=deque)

    @property
    def is_full(self) -> bool:
        return sum(len(request.images) for request in self.requests) >= self.max_batch_size

    def pop_batch(self) -> list[_Request]:
        """Remove and return the oldest requests that fit in one batch, and at least one."""
        batch = [self.requests.popleft()]
        capacity = self.max_batch_size - len(batch[0].images)
        while self.requests and (capacity := capacity - len(self.requests[0].images)) >= 0:
            batch.append(self.requests.popleft())
        return batch


class InferenceServer:
    """Runs every client's requests on one thread, oldest first, in batches of equally sized images.

    A batch runs when it is full, when every client is waiting, or when its oldest request has waited `max_queue_delay`
    seconds. Requests also accumulate while the accelerator is busy. Each client has at most one request outstanding,
    and each message fits in its socket's buffer, so a client that stalls or dies never blocks the thread.
    """

    def __init__(self, max_queue_delay: float = MAX_QUEUE_DELAY_SECONDS, batching: bool = True) -> None:
        """Start the server thread. Without `batching`, each request runs alone, which is the benchmarks' baseline."""
        self._max_queue_delay, self._batching = max_queue_delay, batching
        self._selector = selectors.EpollSelector()  # Other threads can register sockets during an epoll wait.
        self._queues: dict[tuple[Network, tuple[int, ...]], _BatchQueue] = {}  # Empty queues are removed.
        self._call_start_time = math.inf  # The start time is infinite while no call is in progress.
        Thread(target=self._serve_forever, name="inference-server", daemon=True).start()

    def connect(self, networks: Sequence[tuple[OnnxModel, Network]]) -> Connection:
        """Return a connection through which an `InferenceClient`, in this process or a child, calls `networks`."""
        server_end, client_end = Pipe()
        client = _Client(ArrayChannel(server_end), {model.role: (model, network) for model, network in networks})
        self._selector.register(server_end, selectors.EVENT_READ, client)
        return client_end

    def check_responsive(self) -> None:
        """Raise a `DeviceError` if the accelerator has not returned from a call within `CALL_TIMEOUT_SECONDS`."""
        if time.monotonic() - self._call_start_time > CALL_TIMEOUT_SECONDS:
            raise DeviceError(
                f"the GPU has not answered for {CALL_TIMEOUT_SECONDS:g} s", "Check `nvidia-smi` and the kernel log"
            )

    def _serve_forever(self) -> None:
        while True:
            self._receive_requests()
            self._run_next_batch()

    def _receive_requests(self) -> None:
        """Wait for requests until a queue is due, and add those that arrive to their queues."""
        timeout = min((self._compute_wait_seconds(queue) for queue in self._queues.values()), default=None)
        for key, _ in self._selector.select(timeout):
            client: _Client = key.data
            try:
                role, (images,) = client.channel.receive()
            except EdgefaceError as error:  # The client's shared memory cannot be mapped, as after it exits.
                _send_reply(client, error, [])
                continue
            except (EOFError, OSError):  # The client has exited.
                self._selector.unregister(key.fileobj)
                client.channel.close()
                continue
            model, network = client.networks[role]
            max_batch_size = model.select_profile(images[0]).max_shape[0] if self._batching else 1
            queue = self._queues.setdefault((network, images.shape[1:]), _BatchQueue(network, max_batch_size))
            queue.requests.append(_Request(client, images, time.monotonic()))

    def _compute_wait_seconds(self, queue: _BatchQueue) -> float:
        """Return the seconds until `queue` is due to run."""
        waiting_count = sum(len(pending_queue.requests) for pending_queue in self._queues.values())
        if queue.is_full or waiting_count >= len(self._selector.get_map()):
            return 0
        return max(queue.requests[0].arrival_time + self._max_queue_delay - time.monotonic(), 0)

    def _run_next_batch(self) -> None:
        """Run one batch from the due queue with the oldest request, and reply to each of its clients."""
        due_keys = [key for key, queue in self._queues.items() if not self._compute_wait_seconds(queue)]
        if not due_keys:
            return
        key = min(due_keys, key=lambda key: self._queues[key].requests[0].arrival_time)
        queue = self._queues[key]
        batch, offset = queue.pop_batch(), 0
        if not queue.requests:
            del self._queues[key]
        try:
            self._call_start_time = time.monotonic()
            heads = queue.network.run([image for request in batch for image in request.images])
            while batch:
                end = offset + len(batch[0].images)
                _send_reply(batch[0].client, None, [head[offset:end] for head in heads])
                batch, offset = batch[1:], end
        except Exception as error:  # Whatever the failure, the waiting clients must get its cause.
            cause = error if isinstance(error, EdgefaceError) else DeviceError(f"inference failed: {error!r}")
            for request in batch:
                _send_reply(request.client, cause, [])
        self._call_start_time = math.inf


def _send_reply(client: _Client, error: EdgefaceError | None, heads: Sequence[Array]) -> None:
    with suppress(OSError):  # The client has exited; the selector reports that next.
        client.channel.send(error, heads)
