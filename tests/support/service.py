"""Helpers that run the live service with a subscriber and simulated cameras."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import psutil
from conftest import COLLINS, EDGEFACE_COMMAND, HOPPER, compose_frame

import edgeface
from support.loopback_cameras import ClipSender, EventCollector, find_free_port, start_process, write_camera_clip


def write_portrait_clip(path, portrait=HOPPER, size=(256, 240)):
    """Write a one-second clip in which `portrait` drifts to the right, and return `path`."""
    return write_camera_clip(
        path, [compose_frame((portrait, 10 + offset, 10), size=size) for offset in range(10)], frame_rate=10, gop_size=5
    )


@contextmanager
def start_udp_camera(clip):
    """Stream `clip` in a loop over loopback UDP, and yield the stream's URL."""
    url = f"udp://127.0.0.1:{find_free_port()}"
    with ClipSender(f"{url}?pkt_size=1316", clip, "mpegts"):
        yield url


def send_raw_video(pipe_path):
    """Write YUV4MPEG2 frames of Hopper to a named pipe, ten a second, until the reader closes it."""
    planes = cv2.cvtColor(compose_frame((HOPPER, 10, 10), size=(256, 240)), cv2.COLOR_RGB2YUV_I420).tobytes()
    with suppress(BrokenPipeError), Path(pipe_path).open("wb", 0) as file:
        file.write(b"YUV4MPEG2 W256 H240 F10:1 Ip A1:1 C420\n")
        while file.write(b"FRAME\n" + planes):
            time.sleep(0.1)


def list_worker_processes():
    """Return the edgeface workers that are children of this process."""
    return [
        child for child in psutil.Process().children() if "edgeface.runtime.workers.worker" in " ".join(child.cmdline())
    ]


def list_renderer_processes():
    """Return the running excerpt renderers that are children of this process."""
    renderers = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "edgeface.common.parallel" in " ".join(child.cmdline()):
                renderers.append(child)
    return renderers


def write_stranger_clip(path):
    return write_portrait_clip(path, COLLINS)


@contextmanager
def start_service(*arguments, **options):
    """Run `edgeface.run` on a thread and yield an `EventCollector`, whose `result` attribute is set on exit."""
    stop_event = threading.Event()
    with EventCollector() as event_collector, ThreadPoolExecutor() as pool:
        future = pool.submit(edgeface.run, *arguments, stop=stop_event, **options)
        try:
            yield event_collector
        finally:
            stop_event.set()
            event_collector.result = future.result()


def start_cli(*arguments, **options):
    """Return a context manager that runs edgeface in a subprocess with piped output, and kills it on exit."""
    return start_process(
        [*EDGEFACE_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
