"""The environment of the live benchmarks: a local mediamtx, a gallery, a subscriber and the service."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
import psutil
from command import EDGEFACE_COMMAND
from support.loopback_cameras import EventCollector, RtspServer, start_process, wait_until, write_camera_clip

import edgeface
from edgeface.demo import load_portraits
from edgeface.media.images import encode_jpeg

FACE_WIDTH_FRACTION = 0.44  # The face spans this fraction of the portrait's width.


class LiveEnvironment:
    """An RTSP server, a gallery copy with Grace Hopper added, and a subscriber, whose cleanup is left to `stack`."""

    def __init__(self, stack, gallery, gallery_directory=None):
        self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.gallery = (gallery_directory or self.directory) / "gallery.db"
        self.endpoint = f"ipc://{self.directory}/events"
        if gallery:
            shutil.copy(gallery, self.gallery)
        (photo := self.directory / "Grace Hopper.jpg").write_bytes(encode_jpeg(load_portraits()[0]))
        edgeface.enroll(photo, self.gallery)
        self.server = stack.enter_context(RtspServer(self.directory))
        self.event_collector = stack.enter_context(EventCollector(self.endpoint, new=True))

    def write_config(self, *camera_names):
        tables = (f'[[camera]]\nname = "{name}"\nsource = "{self.server.get_url(name)}"\n' for name in camera_names)
        (self.directory / "live.toml").write_text("".join(tables))

    @contextmanager
    def start_service(self, camera_count, idle_count=0):
        """Start `edgeface run`, wait until `camera_count` cameras have started, and yield its `psutil.Process`."""
        self.write_config(*(f"cam{index}" for index in range(camera_count + idle_count)))
        command = [
            *EDGEFACE_COMMAND,
            "run",
            "--config",
            self.directory / "live.toml",
            "--gallery",
            self.gallery,
            "--publish",
            self.endpoint,
        ]
        start_index = len(self.event_collector.received)
        with start_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            wait_until(
                lambda: (
                    len({status.source for status in self.event_collector.find_messages(start_index, state="started")})
                    >= camera_count
                ),
                120,
            )
            yield psutil.Process(process.pid)
            process.terminate()
            process.wait()

    def write_appearance_clip(self, size, present_frame_count, absent_frame_count):
        """Write a noisy 30 fps clip that is first empty and then shows a face 80 pixels wide. Return its path."""
        rng, portrait_size = np.random.default_rng(0), round(80 / FACE_WIDTH_FRACTION)
        background = cv2.resize(rng.integers(60, 180, (9, 16, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
        portrait = cv2.resize(load_portraits()[0], (portrait_size, portrait_size))
        noise_frames = rng.integers(0, 12, (7, *background.shape), np.uint8)

        def generate_frames():
            for frame_index, noise in zip(range(absent_frame_count + present_frame_count), cycle(noise_frames)):
                frame = background.copy()
                if frame_index >= absent_frame_count:
                    frame[40 : 40 + portrait_size, frame_index : frame_index + portrait_size] = portrait
                yield cv2.add(frame, noise)

        return write_camera_clip(self.directory / "visits.ts", generate_frames())


def measure_resource_usage(process):
    """Return the total CPU seconds, resident megabytes and open file descriptors of `process` and its descendants."""
    totals = np.zeros(3)
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):  # A child may exit at any time.
            totals += sum(member.cpu_times()[:4]), member.memory_info().rss / 1e6, member.num_fds()
    return totals


def is_alive(process):
    with suppress(psutil.NoSuchProcess):  # The process may exit during the query.
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def compute_percentiles(values):
    """Return the median, 95th percentile and maximum of `values`, as a dict."""
    return dict(zip(("median", "p95", "most"), np.percentile(values, [50, 95, 100]).round(3).tolist(), strict=True))
