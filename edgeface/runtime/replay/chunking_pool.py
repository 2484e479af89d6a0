"""Parallel search of one long clip in chunks, with the same events as a single worker produces.

Each chunk's worker starts at the first scan point in its time range that follows an interval with no face. It reads
past the end of its range until its frame processor is idle, and the next chunk continues from that point.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from edgeface.gallery.snapshot import GallerySnapshot
from edgeface.media.decoding.timeline import DamageReport
from edgeface.runtime.messages import (
    Assignment,
    ClipChunk,
    FramesProcessed,
    SourceCounters,
    SourceEnded,
    WorkerDied,
    WorkerMessage,
)
from edgeface.runtime.supervisor import WorkerPool

# This applies to the entire job. Faces are unevenly distributed, so one chunk per core would leave some cores idle.
_CHUNKS_PER_CORE = 2
_MIN_CHUNK_BYTES = 1 << 20
_MAX_CHUNKS_PER_CLIP = 64  # The count is limited because each chunk's worker also reads all preceding packets.
# The last clip on each core is split further, so that a worker that finishes early takes over some of another's clip.
_MAX_TAIL_CHUNKS, _MIN_TAIL_CHUNK_BYTES = 4, 8 << 20


def compute_chunk_counts(clips: Sequence[Path], core_count: int) -> dict[str, int]:
    """Return the number of chunks for each clip path, chosen so that no clip leaves the other cores idle."""
    file_sizes = {str(clip): clip.stat().st_size if clip.is_file() else 0 for clip in clips}
    target_chunk_bytes = (
        max(sum(file_sizes.values()) / (_CHUNKS_PER_CORE * core_count), _MIN_CHUNK_BYTES)
        if core_count > 1
        else math.inf
    )
    chunk_counts = {
        clip: min(max(round(size / target_chunk_bytes), 1), _MAX_CHUNKS_PER_CLIP) for clip, size in file_sizes.items()
    }
    for clip in list(file_sizes)[-core_count:] if core_count > 1 else ():
        chunk_counts[clip] = max(chunk_counts[clip], min(file_sizes[clip] // _MIN_TAIL_CHUNK_BYTES, _MAX_TAIL_CHUNKS))
    return chunk_counts


@dataclass
class _ChunkState:
    """The messages of one chunk, which are buffered until the preceding chunks have ended."""

    is_past_overlap: bool  # True once the worker has passed the frames that preceding chunks reported.
    pending_messages: deque[WorkerMessage | WorkerDied] = field(default_factory=deque)
    # The offset is the clip's counters minus this chunk's counters, at the end of the overlap.
    counter_offset: SourceCounters = field(default_factory=SourceCounters)


@dataclass(eq=False)
class _ChunkMerger:
    """Merges the messages of one clip's chunks into a single ordered sequence."""

    source_id: int
    source_name: str
    chunks: list[_ChunkState]
    current_index: int = 0  # Index of the chunk being forwarded, or `len(chunks)` after the clip has ended.
    counters: SourceCounters = field(default_factory=SourceCounters)
    damaged_ranges: tuple[tuple[float, float], ...] = ()  # Corrupt time ranges in the chunks that have ended.

    def drain_messages(self) -> Iterator[WorkerMessage | WorkerDied]:
        """Yield the buffered messages that are next in order, adjusted to describe the entire clip."""
        while self.current_index < len(self.chunks) and (chunk := self.chunks[self.current_index]).pending_messages:
            message = chunk.pending_messages.popleft()
            if isinstance(message, FramesProcessed):
                yield from self._merge_counters(chunk, message)
            elif isinstance(message, SourceEnded) and message.is_handover:
                self.current_index = self.current_index + 1
                self.damaged_ranges = self.damaged_ranges + (message.damage or DamageReport()).spans
            elif isinstance(message, SourceEnded | WorkerDied):
                self.current_index = len(self.chunks)
                if isinstance(message, SourceEnded) and message.damage and self.damaged_ranges:
                    damage = replace(message.damage, spans=self.damaged_ranges + message.damage.spans)
                    message = SourceEnded(f"{self.source_name}: {damage.describe()}")
                yield message
            elif chunk.is_past_overlap:
                yield message

    def _merge_counters(self, chunk: _ChunkState, message: FramesProcessed) -> Iterator[WorkerMessage]:
        """Yield `message` with the entire clip's counters, unless a preceding chunk has reported its frames."""
        chunk_counters, offset = message.counters, chunk.counter_offset
        if not chunk.is_past_overlap:
            if chunk_counters.frame_count <= self.counters.frame_count:
                chunk.counter_offset = SourceCounters(
                    dark_seconds=self.counters.dark_seconds - chunk_counters.dark_seconds,
                    blurred_seconds=self.counters.blurred_seconds - chunk_counters.blurred_seconds,
                )
                return
            chunk.is_past_overlap = True
        self.counters = replace(
            chunk_counters,
            dark_seconds=offset.dark_seconds + chunk_counters.dark_seconds,
            blurred_seconds=offset.blurred_seconds + chunk_counters.blurred_seconds,
        )
        yield replace(message, counters=self.counters)


class ChunkingWorkerPool:
    """A worker pool that splits each assignment into chunks, runs them on `pool`, and merges their messages."""

    def __init__(self, pool: WorkerPool, chunk_counts: Mapping[str, int]) -> None:
        self.capacity, self._pool, self._chunk_counts = pool.capacity, pool, chunk_counts
        self._queued_chunks: list[tuple[_ChunkMerger, int, Assignment]] = []
        self._running_chunks: dict[int, tuple[_ChunkMerger, int]] = {}  # Keys are the task IDs given to `pool`.
        self._task_ids = count()

    def set_index(self, snapshot: GallerySnapshot) -> None:
        self._pool.set_index(snapshot)

    def assign_source(self, source_id: int, assignment: Assignment) -> None:
        chunk_count = self._chunk_counts[assignment.camera.source]
        merger = _ChunkMerger(
            source_id,
            assignment.camera.source,
            [_ChunkState(is_past_overlap=not index) for index in range(chunk_count)],
        )
        self._queued_chunks += [
            (merger, index, replace(assignment, chunk=ClipChunk(index, chunk_count))) for index in range(chunk_count)
        ]

    def receive_messages(self, timeout: float) -> list[tuple[int, WorkerMessage | WorkerDied]]:
        """Start queued chunks on the free workers, and return the merged messages that are next in order."""
        while self._queued_chunks and len(self._running_chunks) < self.capacity:
            # In a crowd a chunk never hands over, which wastes the next chunk's work. So later chunks start last.
            merger, chunk_index, assignment = queue_item = min(
                self._queued_chunks, key=lambda item: item[1] - item[0].current_index
            )
            self._queued_chunks.remove(queue_item)
            if chunk_index >= merger.current_index:
                self._running_chunks[task_id := next(self._task_ids)] = merger, chunk_index
                self._pool.assign_source(task_id, assignment)
        messages: list[tuple[int, WorkerMessage | WorkerDied]] = []
        for task_id, message in self._pool.receive_messages(timeout):
            merger, chunk_index = (
                self._running_chunks.pop(task_id)
                if isinstance(message, SourceEnded | WorkerDied)
                else self._running_chunks[task_id]
            )
            if isinstance(message, WorkerDied) and message.error and merger.current_index < len(merger.chunks):
                merger.current_index = len(merger.chunks)  # The error ends the job, so it is forwarded out of order.
                messages.append((merger.source_id, message))
            elif chunk_index >= merger.current_index:
                merger.chunks[chunk_index].pending_messages.append(message)
                messages += [(merger.source_id, merged_message) for merged_message in merger.drain_messages()]
        return messages

    def stop(self) -> None:
        self._queued_chunks.clear()
        self._pool.stop()

    def close(self) -> None:
        self._pool.close()
