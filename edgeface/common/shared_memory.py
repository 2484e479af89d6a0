"""Shared memory that several processes map, and that is never backed by a file.

System V segments are used because they are not files. `multiprocessing.shared_memory` is limited by the size of
/dev/shm (64 MB in a container) and leaks its file when a process is killed; a memfd is limited by `ulimit -f`.
"""

import ctypes
import os
import pickle
import weakref
from typing import Any, TypeVar

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.errors import EdgefaceError

_IPC_PRIVATE, _IPC_RMID, _SHM_RDONLY = 0, 0, 0o10000  # These are defined in <sys/ipc.h> and <sys/shm.h>.
_ATTACH_FAILED = ctypes.c_void_p(-1).value
ALIGNMENT = 64  # `dump_shared_object` aligns each array, and the size of the segment, to this many bytes.
_HEADER_BYTES = 8  # The header holds the length of the pickle that follows it.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmget.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_int]
_libc.shmat.argtypes, _libc.shmat.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int], ctypes.c_void_p
_libc.shmdt.argtypes = [ctypes.c_void_p]

_T = TypeVar("_T")


class SharedMemoryError(EdgefaceError):
    """A segment could not be created, or no longer exists."""


class SharedMemorySegment:
    """A mapped segment. The kernel frees it when no process holds its `data`, or a view of it, any longer."""

    def __init__(self, segment_id: int, size: int, writable: bool = False) -> None:
        """Map the existing segment that has this `segment_id` and `size` in bytes."""
        self.id, self.size = segment_id, size
        address = _libc.shmat(segment_id, None, 0 if writable else _SHM_RDONLY)
        if address == _ATTACH_FAILED:
            raise SharedMemoryError(f"cannot map shared memory segment {segment_id}: {os.strerror(ctypes.get_errno())}")
        buffer = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(buffer, _libc.shmdt, address).atexit = False  # Daemon threads may still read it at exit.
        self.data: Array = np.frombuffer(buffer, np.uint8)
        self.data.flags.writeable = writable

    @classmethod
    def create(cls, size: int) -> "SharedMemorySegment":
        """Create a writable, zeroed segment of `size` bytes that only this user's processes can map."""
        if (segment_id := _libc.shmget(_IPC_PRIVATE, size, 0o600)) < 0:
            raise SharedMemoryError(
                f"cannot allocate {size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}; "
                "check the free memory and the kernel.shmmax, kernel.shmall and kernel.shmmni settings"
            )
        try:
            return cls(segment_id, size, writable=True)
        finally:
            # Linux lets other processes map a removed segment for as long as one process has it mapped.
            _libc.shmctl(segment_id, _IPC_RMID, None)


def dump_shared_object(value: _T) -> tuple[SharedMemorySegment, _T]:
    """Pickle `value` into a new segment. Return the segment, and a copy of `value` whose arrays are views of it."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    sizes = [buffer.raw().nbytes for buffer in buffers]
    header = pickle.dumps((sizes, body))
    *offsets, total_size = _compute_offsets(len(header), sizes)
    shared_memory = SharedMemorySegment.create(total_size)
    memory = shared_memory.data.data
    memory[: _HEADER_BYTES + len(header)] = len(header).to_bytes(_HEADER_BYTES, "little") + header
    for offset, size, buffer in zip(offsets, sizes, buffers, strict=True):
        memory[offset : offset + size] = buffer.raw()
    shared_memory.data.flags.writeable = False
    return shared_memory, load_shared_object(shared_memory)


def load_shared_object(shared_memory: SharedMemorySegment) -> Any:
    """Unpickle the object that `dump_shared_object` wrote to `shared_memory`, without copying its arrays."""
    header_size = int.from_bytes(shared_memory.data[:_HEADER_BYTES].tobytes(), "little")
    sizes, body = pickle.loads(shared_memory.data[_HEADER_BYTES : _HEADER_BYTES + header_size].data)
    offsets = _compute_offsets(header_size, sizes)[:-1]
    views = [shared_memory.data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
    return pickle.loads(body, buffers=views)


def _compute_offsets(header_size: int, sizes: list[int]) -> list[int]:
    """Return the aligned byte offset of each buffer, followed by the segment's total size."""
    offsets = [0]
    for size in (_HEADER_BYTES + header_size, *sizes):
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets[1:]
