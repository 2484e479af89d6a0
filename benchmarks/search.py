"""Measure a gallery's load time, search time and memory as a function of its size.

    uv run benchmarks/search.py [--pack P] [--people 100000 1000000]

The galleries are real files with one random template for each person. They have no images, which are in a table that a
search does not read. Each is measured in its own process. The ranking is checked against a full sort.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from edgeface.common.arrays import normalize_vectors
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.snapshot import take_snapshot
from edgeface.gallery.stored_photos import Template
from edgeface.inference.packs import load_pack
from edgeface.recognition.calibration import FusedEmbedding, apply_t_norm
from edgeface.recognition.gallery_index import MAX_RANK
from edgeface.runtime.workers.control_block import ControlReader, ControlWriter
from edgeface.storage.database import Gallery

SEARCH_COUNT = 30


def populate_gallery(path, pack, person_count):
    """Create a gallery at `path` with one random template for each of `person_count` people."""
    rng, calibration = np.random.default_rng(0), load_calibration(pack)
    with closing(Gallery(path, create_for=pack)) as gallery, gallery.write_transaction() as db:
        for row_id in range(1, person_count + 1):
            vectors = normalize_vectors(rng.standard_normal((3, len(calibration.centres[0])), np.float32))
            template = Template(rng.uniform(0.6, 0.9), vectors[0], vectors[1:] if calibration.occlusions else None)
            db.execute("INSERT INTO people (id, name, uid) VALUES (?1, ?2, ?2)", [row_id, rng.bytes(8).hex()])
            db.execute(
                "INSERT INTO photos (id, person, sha256, box, region) VALUES (?, ?, ?, '', '')",
                [row_id, row_id, f"{row_id:064x}"],
            )
            db.execute("INSERT INTO intake (photo) VALUES (?)", [row_id])
            db.execute("INSERT INTO templates VALUES (?, ?, ?, ?, ?)", [row_id, row_id, *template.to_columns()])


def measure_search(path, pack):
    """Return the values of one table row, except for the number of people, in the order of the columns."""
    calibration, rng = load_calibration(pack), np.random.default_rng(1)
    baseline_kib, start_time = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with closing(Gallery(path)) as gallery:
        snapshot = take_snapshot(gallery, pack, calibration, shared=True)
    index = snapshot.index
    load_seconds = time.perf_counter() - start_time
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_kib
    vectors, durations_by_occlusion = index.get_fused_embeddings(), {None: [], "mouth": []}
    for occlusion in ("mouth", None) * SEARCH_COUNT:
        probe = FusedEmbedding(normalize_vectors(rng.standard_normal(vectors.shape[1], np.float32)), 0.6, occlusion)
        start_time = time.perf_counter()
        ranking = index.search(probe)
        durations_by_occlusion[occlusion].append(time.perf_counter() - start_time)
    z_scores = apply_t_norm(
        calibration.standardize_scores(vectors @ calibration.project_probe(probe), probe.quality, index.qualities)
    )
    is_exact = [match.person for match in ranking] == [
        index.person_names[row] for row in np.argsort(-z_scores / index.inflations)[:MAX_RANK]
    ]
    (control := ControlWriter()).set_index(snapshot.shared_memory)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        worker_bytes = pool.submit(measure_worker_memory, control.segment_id, probe).result()
    sizes_mib = snapshot.shared_memory.size / 2**20, peak_kib / 2**10, worker_bytes / 2**20
    return (
        load_seconds,
        *(1000 * np.median(durations) for durations in durations_by_occlusion.values()),
        *sizes_mib,
        is_exact,
    )


def measure_worker_memory(control_id, probe):
    """Return the bytes of private memory that a process gains by mapping the index and searching it."""
    baseline_bytes = psutil.Process().memory_full_info().uss
    reader = ControlReader(control_id)
    reader.get_index().search(probe)
    return psutil.Process().memory_full_info().uss - baseline_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pack", default="sface")
    parser.add_argument("--people", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()

    pack = load_pack(args.pack)
    print("   people  open, s  search, ms  masked, ms      index, MiB  peak, MiB  each worker, MiB  exact")
    for person_count in args.people:
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as pool:
            populate_gallery(path := Path(directory, "gallery.db"), pack, person_count)
            load_seconds, search_ms, masked_ms, index_mib, peak_mib, worker_mib, is_exact = pool.submit(
                measure_search, path, pack
            ).result()
        print(
            f"{person_count:>9,}{load_seconds:>9.2f}{search_ms:>12.1f}{masked_ms:>12.1f}{index_mib:>16.0f}"
            f"{peak_mib:>11.0f}{worker_mib:>18.0f}{is_exact!s:>7}"
        )


if __name__ == "__main__":
    main()
