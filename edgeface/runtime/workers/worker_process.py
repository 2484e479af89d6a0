"""The entry point of a local worker process."""

import gc
import signal
import socket
from functools import partial
from multiprocessing.connection import Connection

import cv2

from edgeface.common.child_process import lower_priority, release_free_memory
from edgeface.common.errors import EdgefaceError
from edgeface.inference.loader import create_remote_loader, load_network
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.runtime.messages import ExcerptFootage, WorkerDied, WorkerMessage
from edgeface.runtime.workers.control_block import ControlReader
from edgeface.runtime.workers.worker import StopRequestedError, Worker

_GPU_WORKER_NICENESS = 3  # Under overload, the inference server that every worker waits for must get a core first.
_LIVE_SEND_BUFFER_BYTES = 2048  # Limit on a live worker's messages that the supervisor has not read yet.
_FOOTAGE_SEND_BUFFER_BYTES = 4 << 20  # Linux reduces this to `net.core.wmem_max`.


def run_worker(connection: Connection, inference_connection: Connection | None = None) -> None:
    """Run a worker process: load a pack's models, and then execute assignments in sequence until stopped.

    With `inference_connection`, the pack's ONNX models run in the supervisor's `InferenceServer`, not in this process.
    """
    cv2.setNumThreads(1)
    try:
        pack, control_id = connection.recv()
        models = PipelineModels.load(
            pack, create_remote_loader(inference_connection) if inference_connection else load_network
        )
        gc.collect()
        gc.freeze()  # The collection before each clip then skips the modules and models.
        release_free_memory()  # Loading the embedder leaves about 90 MB of freed buffers in the heap.
        control = ControlReader(control_id)
        while assignment := connection.recv():
            send_message = partial(_send_live_message, connection) if assignment.is_live else connection.send
            worker = Worker(assignment, models, control, send_message)
            signal.signal(signal.SIGTERM, lambda *_, worker=worker: setattr(worker, "stop_requested", True))
            if assignment.is_live:
                lower_priority(_GPU_WORKER_NICENESS if inference_connection else 0)
                # A small send buffer gives backpressure: if the supervisor is behind, the worker blocks and sheds.
                set_socket_option(connection, socket.SO_SNDBUF, _LIVE_SEND_BUFFER_BYTES)
            worker.run()
    except StopRequestedError:
        pass
    except EdgefaceError as error:  # A model has failed, not this source.
        connection.send(WorkerDied(str(error), error))


def _send_live_message(connection: Connection, message: WorkerMessage) -> None:
    """Send `message`. Footage gets a large send buffer, because the supervisor blocks until it has read all of it."""
    if not isinstance(message, ExcerptFootage):
        connection.send(message)
        return
    set_socket_option(connection, socket.SO_SNDBUF, _FOOTAGE_SEND_BUFFER_BYTES)
    connection.send(message)
    set_socket_option(connection, socket.SO_SNDBUF, _LIVE_SEND_BUFFER_BYTES)


def set_socket_option(connection: Connection, option: int, value: int | bytes) -> None:
    """Set a `SOL_SOCKET` option on the Unix socket that underlies `connection`."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate_socket:
        duplicate_socket.setblocking(True)
        duplicate_socket.setsockopt(socket.SOL_SOCKET, option, value)
