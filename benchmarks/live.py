"""Benchmark `edgeface run` on RTSP cameras from a local mediamtx, which must be on the PATH. Each command prints JSON.

    uv run benchmarks/live.py load CLIPS --gallery G --cameras 4
    uv run benchmarks/live.py load CLIPS --gallery G --cameras 1 --seconds 3600 --warm-up 120
    uv run benchmarks/live.py latency --gallery G
    uv run benchmarks/live.py changes CLIPS

The RTSP server and the senders run on the same cores as the service. The gallery is copied first, and is not changed.
"""

import json
import time
from contextlib import ExitStack
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import typer
from live_environment import LiveEnvironment, compute_percentiles, measure_resource_usage
from support.loopback_cameras import wait_until

import edgeface
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths

app = typer.Typer(help=__doc__, rich_markup_mode=None, add_completion=False)


@app.command()
def load(
    clips: Path, gallery: Path | None = None, cameras: int = 4, seconds: int = 60, warm_up: int = 10, idle: int = 0
):
    """Measure load shedding, delay and memory while each camera loops a clip. --idle adds cameras that send nothing."""
    with ExitStack() as stack:
        environment = LiveEnvironment(stack, gallery)
        for camera_index, clip in zip(range(cameras), cycle(expand_paths([clips], CLIP_SUFFIXES)[0])):
            stack.enter_context(environment.server.create_camera(f"cam{camera_index}", clip))
        service = stack.enter_context(environment.start_service(cameras, idle))
        time.sleep(warm_up)
        start_index = len(environment.event_collector.received)
        memory_samples = []
        cpu_seconds = -measure_resource_usage(service)[0]
        for _ in range(seconds):
            memory_samples.append(measure_resource_usage(service)[1])
            time.sleep(1)
        cpu_seconds += measure_resource_usage(service)[0]
        heartbeats = environment.event_collector.find_messages(start_index, state="heartbeat")
    window_size = max(seconds // 10, 1)
    metrics = {
        "cameras": cameras,
        "frames": heartbeats[-1].frames - heartbeats[0].frames,
        "shed": heartbeats[-1].shed - heartbeats[0].shed,
        "shed_by_camera": [
            last_status.shed - first_status.shed
            for first_status, last_status in zip(heartbeats[0].sources[:cameras], heartbeats[-1].sources, strict=False)
        ],
        "on_demand": round(
            np.mean([source.on_demand for heartbeat in heartbeats for source in heartbeat.sources[:cameras]]), 2
        ),
        "shed_while_starting": heartbeats[0].shed,
        "delay": compute_percentiles(
            [source.delay for heartbeat in heartbeats for source in heartbeat.sources[:cameras]]
        ),
        "cores_busy": round(cpu_seconds / seconds, 2),
        "mb_first_tenth": round(np.mean(memory_samples[:window_size])),
        "mb_last_tenth": round(np.mean(memory_samples[-window_size:])),
    }
    print(json.dumps(metrics))


@app.command()
def latency(gallery: Path | None = None, visits: int = 40):
    """Measure the seconds from sending the first 1080p frame of an enrolled face until a subscriber gets the alert."""
    # The clip has 97 frames in all, so that appearances start at varying offsets from a scan.
    absent_frame_count, appearances, delays = 67, [], []
    with ExitStack() as stack:
        environment = LiveEnvironment(stack, gallery)

        def record_appearance(frame_index):
            if frame_index == absent_frame_count:
                appearances.append((time.monotonic(), len(environment.event_collector.received)))

        stack.enter_context(
            environment.server.create_camera(
                "cam0",
                environment.write_appearance_clip((1920, 1080), 30, absent_frame_count),
                on_frame=record_appearance,
            )
        )
        stack.enter_context(environment.start_service(1))
        time.sleep(4)
        appearances.clear()
        wait_until(lambda: len(appearances) > visits, 4 * visits + 10)
    for (send_time, start_index), (_, end_index) in pairwise(appearances[: visits + 1]):
        arrivals = zip(
            environment.event_collector.received[start_index:end_index],
            environment.event_collector.arrival_times[start_index:end_index],
            strict=True,
        )
        delays += [
            arrival_time - send_time
            for event, arrival_time in arrivals
            if event.topic == "candidate" and not event.final
        ][:1]
    print(json.dumps({"visits": visits, "alerts": len(delays), "seconds": compute_percentiles(delays)}))


@app.command()
def changes(clips: Path, count: int = 500):
    """Repeatedly add and remove a camera while another loops a clip. Memory is that of the main process."""
    with ExitStack() as stack:
        environment = LiveEnvironment(stack, None)
        stack.enter_context(environment.server.create_camera("cam0", expand_paths([clips], CLIP_SUFFIXES)[0][0]))
        stack.enter_context(
            environment.server.create_camera("extra", environment.write_appearance_clip((480, 270), 30, 0))
        )
        service = stack.enter_context(environment.start_service(1))
        time.sleep(3)
        start_index, start_time, usage_samples = len(environment.event_collector.received), time.monotonic(), []
        for iteration in range(count // 2):
            message_count, name = len(environment.event_collector.received), f"extra {iteration}"
            edgeface.add_camera(name, environment.server.get_url("extra"), environment.gallery)
            environment.event_collector.wait_for_message(message_count, source=name, state="started")
            edgeface.remove_camera(name, environment.gallery)
            environment.event_collector.wait_for_message(message_count, source=name, state="finished")
            usage_samples.append((service.memory_info().rss / 1e6, service.num_fds()))
        seconds = time.monotonic() - start_time
        heartbeats = environment.event_collector.find_messages(start_index, state="heartbeat")
    first_status = heartbeats[0].sources[0]
    last_status = heartbeats[-1].sources[0]
    window_size = max(len(usage_samples) // 10, 1)
    metrics = {
        "changes": count,
        "seconds": round(seconds),
        "other_camera": {
            "frames": last_status.frames - first_status.frames,
            "shed": last_status.shed - first_status.shed,
        },
        "its_statuses": [
            (status.state, status.detail)
            for status in environment.event_collector.find_messages(start_index, source="cam0", topic="status")
        ],
        "mb_and_files_first_tenth": np.median(usage_samples[:window_size], axis=0).round().tolist(),
        "mb_and_files_last_tenth": np.median(usage_samples[-window_size:], axis=0).round().tolist(),
    }
    print(json.dumps(metrics))


if __name__ == "__main__":
    app()
