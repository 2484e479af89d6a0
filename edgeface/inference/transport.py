"""Transport of arrays between the inference server and a client through shared memory."""

import math
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.shared_memory import SharedMemorySegment

_MIN_SHARED_MEMORY_BYTES = 1 << 21  # Only the pages that are written use physical memory.


class ArrayChannel:
    """One end of a request-reply connection. The socket carries headers, and shared memory carries arrays.

    Each end writes to its own segment. Received arrays are views of the peer's segment,
    and are valid until this end next sends.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outgoing_memory: SharedMemorySegment | None = None
        self._incoming_memory: SharedMemorySegment | None = None

    def send(self, header: object, arrays: Sequence[Array | Sequence[Array]]) -> None:
        """Send a small `header` and `arrays`, each of which may be given as a non-empty sequence of its rows."""
        layouts = [((len(rows), *rows[0].shape), rows[0].dtype.str) for rows in arrays]
        byte_count = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts)
        if byte_count > (self._outgoing_memory.size if self._outgoing_memory else 0):
            self._outgoing_memory = SharedMemorySegment.create(max(2 * byte_count, _MIN_SHARED_MEMORY_BYTES))
        if not (shared_memory := self._outgoing_memory):
            self._connection.send((header, None, []))
            return
        for view, rows in zip(_create_views(shared_memory, layouts), arrays, strict=True):
            for index, row in enumerate(rows):
                view[index] = row
        self._connection.send((header, (shared_memory.id, shared_memory.size), layouts))

    def receive(self) -> tuple[Any, list[Array]]:
        """Block until the peer sends, and return its header and arrays."""
        header, memory_handle, layouts = self._connection.recv()
        if not layouts:
            return header, []
        if not self._incoming_memory or self._incoming_memory.id != memory_handle[0]:
            self._incoming_memory = SharedMemorySegment(*memory_handle)
        return header, _create_views(self._incoming_memory, layouts)

    def close(self) -> None:
        self._connection.close()


def _create_views(shared_memory: SharedMemorySegment, layouts: Sequence[tuple[tuple[int, ...], str]]) -> list[Array]:
    """Return consecutive arrays in `shared_memory`, one for each (shape, dtype) in `layouts`."""
    views: list[Array] = []
    for shape, dtype in layouts:
        views.append(np.ndarray(shape, dtype, shared_memory.data, sum(view.nbytes for view in views)))
    return views
