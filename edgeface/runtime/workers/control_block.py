"""The shared control block, from which workers read the current index version without waiting for a message."""

from dataclasses import dataclass

import numpy as np

from edgeface.common.shared_memory import ALIGNMENT, SharedMemoryError, SharedMemorySegment, load_shared_object
from edgeface.recognition.gallery_index import GalleryIndex

# Slots are aligned 64-bit words, so each write is atomic. The index slot packs a segment's id and size for that reason.
_INDEX_SLOT, _SPARE_CORE_SLOT = 0, 1
_ID_BITS = 31
_CONTROL_BYTES = 16


@dataclass(frozen=True)
class FixedControl:
    """The control state of a worker that cannot read the supervisor's shared memory, such as a Ray task."""

    index: GalleryIndex

    def get_index(self) -> GalleryIndex:
        return self.index

    def has_spare_core(self) -> bool:
        return False


class ControlWriter:
    """Creates and updates the control block in the supervisor. Workers pass `segment_id` to `ControlReader`."""

    def __init__(self) -> None:
        shared_memory = SharedMemorySegment.create(_CONTROL_BYTES)
        self.segment_id, self._slots = shared_memory.id, shared_memory.data.view(np.uint64)
        self._index_shared_memory: SharedMemorySegment | None = (
            None  # This reference keeps the current index allocated.
        )

    def set_index(self, shared_memory: SharedMemorySegment) -> None:
        """Make the index in `shared_memory` the one that every worker searches from its next frame on."""
        self._slots[_INDEX_SLOT] = shared_memory.size // ALIGNMENT << _ID_BITS | shared_memory.id
        self._index_shared_memory = shared_memory

    def set_spare_core(self, is_available: bool) -> None:
        self._slots[_SPARE_CORE_SLOT] = is_available


class ControlReader:
    """Reads the control block in a worker. It maps one index at a time; the kernel frees unmapped versions."""

    def __init__(self, segment_id: int) -> None:
        self._slots = SharedMemorySegment(segment_id, _CONTROL_BYTES).data.view(np.uint64)
        self._cached_index: tuple[int, GalleryIndex] | None = (
            None  # The index slot's value, and the index it refers to.
        )

    def get_index(self) -> GalleryIndex:
        """Return the current index. It is the same object until the supervisor sets another."""
        while True:
            slot_value = int(self._slots[_INDEX_SLOT])
            if self._cached_index and self._cached_index[0] == slot_value:
                return self._cached_index[1]
            size, segment_id = divmod(slot_value, 1 << _ID_BITS)
            try:
                self._cached_index = slot_value, load_shared_object(SharedMemorySegment(segment_id, size * ALIGNMENT))
            except SharedMemoryError:
                # If the slot has changed, the segment was replaced and freed after the slot was read.
                if self._slots[_INDEX_SLOT] == slot_value:
                    raise

    def has_spare_core(self) -> bool:
        """Return whether a core is idle, so that the worker may use it to decode frames that it may not need."""
        return bool(self._slots[_SPARE_CORE_SLOT])
