"""Measure the inference server's batching on a fake accelerator that takes a fixed time for each call.

    uv run benchmarks/batching.py
    uv run benchmarks/batching.py CLIPS --gallery G

Each measurement runs with batching, and then with one request per call. Without CLIPS, `--sources` processes only send
region-detection requests (close-ups). With CLIPS, that many clips are replayed at once, each by its own worker; one
core per worker is needed to measure the server's limit and not the CPU's. A first pass computes every output on the CPU
and caches it, so that the timed passes give the real events. Start-up is not timed.
"""

import argparse
import shutil
import statistics
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from support.fake_accelerator import FixedLatencyNetwork, send_region_requests

import edgeface
from edgeface.common.child_process import ChildProcess
from edgeface.inference.loader import load_network
from edgeface.inference.onnx_model import create_yunet_model
from edgeface.inference.server import InferenceServer
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths
from edgeface.runtime.workers.local_pool import LocalWorkerPool
from edgeface.vision.detectors import YuNet

STARTUP_SECONDS_PER_WORKER = 0.7
SEND_DURATION_SECONDS = 5
REGION_ANCHOR_COUNT = 336  # YuNet outputs this many rows for one region.


def measure_region_throughput(source_count, latency, batching):
    """Return the requests per second and the mean batch size, for processes that send one region at a time."""
    heads = [np.zeros((1, REGION_ANCHOR_COUNT * width), np.float32) for width in (1, 1, 4, 10)]
    server, network = InferenceServer(batching=batching), FixedLatencyNetwork(lambda _: heads, latency)
    sources = [
        ChildProcess(send_region_requests, [server.connect([(create_yunet_model(Path()), network)])])
        for _ in range(source_count)
    ]
    for source in sources:
        source.connection.recv()
    start_time = time.monotonic()
    for source in sources:
        source.send(start_time + SEND_DURATION_SECONDS)
    for source in sources:
        source.connection.recv()
    seconds, (batch_sizes,) = time.monotonic() - start_time, network.batch_sizes.values()
    for source in sources:
        source.kill()
    return sum(batch_sizes) / seconds, statistics.mean(batch_sizes)


class ReplayBenchmark:
    """A replay of clips with every GPU model replaced by a `FixedLatencyNetwork`."""

    def __init__(self, clips, gallery, latency):
        self._clips, self._gallery, self._latency = clips, gallery, latency
        self._networks, self._start_time = {}, None

    def measure_replay(self, batching):
        """Return the replay's result, its duration in seconds, and the mean batch size of region detection."""
        server, set_index = InferenceServer(batching=batching), LocalWorkerPool.set_index

        def wait_for_workers(workers, snapshot):
            time.sleep(STARTUP_SECONDS_PER_WORKER * len(self._clips))
            set_index(workers, snapshot)
            self._start_time = time.perf_counter()

        with (
            patch("edgeface.inference.loader.get_server", lambda: server),
            patch("edgeface.inference.loader.load_on_gpu", lambda model, _: (self._get_network(model), 1)),
            patch("edgeface.api.replay_job.use_device", lambda pack, _: replace(pack, device="cuda")),
            patch("edgeface.api.replay_job.count_cores", lambda: len(self._clips)),
            patch("edgeface.api.replay_job.compute_chunk_counts", lambda clips, _: dict.fromkeys(map(str, clips), 1)),
            patch.object(LocalWorkerPool, "set_index", wait_for_workers),
        ):
            result = edgeface.replay(self._clips, self._gallery)
        seconds = time.perf_counter() - self._start_time
        return (
            result,
            seconds,
            statistics.mean(self._networks["detector"].batch_sizes.pop((YuNet.region_input_side,) * 2)),
        )

    def _get_network(self, model):
        if model.role not in self._networks:
            cpu_network, outputs = load_network(model, "cpu"), {}

            def compute_cached(image):
                if (key := (image.shape, zlib.crc32(image))) not in outputs:
                    outputs[key] = cpu_network.run([image])
                return outputs[key]

            self._networks[model.role] = FixedLatencyNetwork(compute_cached, self._latency)
        return self._networks[model.role]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, nargs="?")
    parser.add_argument("--gallery", type=Path)
    parser.add_argument("--sources", type=int, default=16)
    parser.add_argument("--latency", type=float, default=0.003, help="seconds for each call")
    args = parser.parse_args()
    if not args.clips:
        for batching in (True, False):
            rate, batch_size = measure_region_throughput(args.sources, args.latency, batching)
            print(f"{'batched' if batching else 'unbatched':<10}{rate:>8,.0f} close-ups/s, mean batch {batch_size:.1f}")
        return
    if not args.gallery:
        parser.error("CLIPS needs --gallery")
    clips = expand_paths([args.clips], CLIP_SUFFIXES)[0][: args.sources]
    if len(clips) < args.sources:
        parser.error(f"--sources is {args.sources}, but there are only {len(clips)} clips")

    with tempfile.TemporaryDirectory() as directory:
        benchmark = ReplayBenchmark(clips, shutil.copy(args.gallery, directory), args.latency)
        benchmark.measure_replay(batching=True)
        for batching in (True, False):
            result, seconds, batch_size = benchmark.measure_replay(batching)
            print(
                f"{'batched' if batching else 'unbatched':<10}{result.frames / seconds:>8,.0f} frames/s,"
                f" mean close-up batch {batch_size:.1f}, {len(result.events)} events"
            )


if __name__ == "__main__":
    main()
