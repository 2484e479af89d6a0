"""Tests of the index in shared memory: one copy for all workers, replaced by version, and freed when unmapped."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.embeddings import build_synthetic_index, fit_synthetic_calibration, generate_identities, simulate_embedding
from support.loopback_cameras import wait_until
from support.service import (
    list_worker_processes,
    start_service,
    start_udp_camera,
    write_portrait_clip,
    write_stranger_clip,
)

import edgeface
from edgeface.common.shared_memory import SharedMemoryError, SharedMemorySegment, dump_shared_object, load_shared_object
from edgeface.recognition.calibration import FusedEmbedding
from edgeface.recognition.string_table import StringTable
from edgeface.runtime.workers.control_block import ControlReader, ControlWriter


def create_index(seed, person_count=50):
    """Return a synthetic index, and a probe embedding of the person at position 3."""
    rng = np.random.default_rng(seed)
    identities = generate_identities(rng, person_count)
    return build_synthetic_index(rng, identities, fit_synthetic_calibration()), FusedEmbedding(
        simulate_embedding(rng, identities[3], 0.8), 0.8
    )


def get_read_only_segment_ids(process):
    return set(re.findall(r"r--s \S+ \S+ (\d+) +/SYSV", Path(f"/proc/{process.pid}/maps").read_text()))


@given(st.lists(st.text(st.characters(codec="utf-8"))))
def test_string_table_round_trips_through_shared_memory(strings):
    table = dump_shared_object(StringTable(strings))[1]
    assert (len(table), list(table)) == (len(strings), strings)


def test_shared_index_gives_same_results_without_copying_arrays():
    index, probe = create_index(0)
    shared_memory, _ = dump_shared_object(index)
    mapping = SharedMemorySegment(shared_memory.id, shared_memory.size)
    shared_index = load_shared_object(mapping)
    assert shared_index.search(probe) == index.search(probe)
    assert shared_index.search(probe)[0].person == "p0003"
    assert np.shares_memory(shared_index.get_fused_embeddings(), mapping.data)
    assert not shared_index.get_fused_embeddings().flags.writeable


def test_shared_memory_is_freed_with_last_array_view():
    shared_memory, array = dump_shared_object(np.arange(1000))
    id_and_size = shared_memory.id, shared_memory.size
    del shared_memory
    gc.collect()
    assert array.sum() == load_shared_object(SharedMemorySegment(*id_and_size)).sum() == 499_500
    del array
    with pytest.raises(SharedMemoryError):
        SharedMemorySegment(*id_and_size)


def test_control_reader_skips_to_latest_index_version():
    writer, indexes = ControlWriter(), [create_index(seed)[0] for seed in range(3)]
    reader = ControlReader(writer.segment_id)
    writer.set_index(dump_shared_object(indexes[0])[0])
    first_index = reader.get_index()
    assert reader.get_index() is first_index
    for index in indexes[1:]:
        writer.set_index(dump_shared_object(index)[0])
    assert (first_index.version, reader.get_index().version) == (indexes[0].version, indexes[2].version)


def test_live_workers_map_same_index_and_unmap_it_when_person_is_removed(gallery, tmp_path):
    clip = write_stranger_clip(tmp_path / "a.ts")
    with (
        start_udp_camera(clip) as first_url,
        start_udp_camera(clip) as second_url,
        start_service([first_url, second_url], gallery) as event_collector,
    ):
        wait_until(lambda: len({status.source for status in event_collector.find_messages(state="started")}) == 2)
        initial_ids, second_worker_ids = map(get_read_only_segment_ids, list_worker_processes())
        assert initial_ids == second_worker_ids
        assert len(initial_ids) == 2  # Each worker maps the control block and the index.
        edgeface.remove_people("hopper", gallery)
        wait_until(
            lambda: all(len(get_read_only_segment_ids(worker) & initial_ids) == 1 for worker in list_worker_processes())
        )


def test_run_fails_if_shared_memory_allocation_fails_on_reload(gallery, tmp_path, monkeypatch):
    def fail_allocation(_):
        raise SharedMemoryError("cannot allocate shared memory")

    def remove_person(_):
        monkeypatch.setattr(SharedMemorySegment, "create", fail_allocation)
        edgeface.remove_people("hopper", gallery)

    with (
        start_udp_camera(write_portrait_clip(tmp_path / "a.ts")) as camera_url,
        pytest.raises(edgeface.EdgefaceError, match="cannot allocate"),
    ):
        edgeface.run(camera_url, gallery, on_event=lambda event: event.final or remove_person(event))
