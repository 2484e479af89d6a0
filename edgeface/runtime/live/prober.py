"""Detection of idle cameras that start sending video. One process probes all of them, and loads no model."""

import os
import random
import select
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Literal

from edgeface.common.child_process import ChildProcess, lower_priority
from edgeface.common.errors import EdgefaceError, SourceOfflineError, describe_error
from edgeface.media.streams.camera import Camera
from edgeface.media.streams.live_stream import LiveStream
from edgeface.runtime.messages import SourceLost

_MAX_PROBES_PER_SECOND = 100  # The limit applies to all cameras together, before jitter.
_MIN_PROBE_INTERVAL_SECONDS = 0.7  # The interval applies to each camera, before jitter.
_NICENESS = 5

ProbeResult = SourceLost | Literal["sending"]


class CameraProber:
    """The supervisor's handle on the prober process, which runs only while it has cameras and restarts if it dies."""

    def __init__(self) -> None:
        self._camera_by_source_id: dict[int, Camera] = {}
        self._child: ChildProcess | None = None
        self._commands = SimpleQueue[tuple[int, Camera | None] | None]()

    def add_camera(self, source_id: int, camera: Camera) -> None:
        """Probe `camera` until it sends video. A pipe then stays open until `remove_camera` is called."""
        self._camera_by_source_id[source_id] = camera
        self._commands.put((source_id, camera))

    def remove_camera(self, source_id: int) -> None:
        if self._camera_by_source_id.pop(source_id, None):
            self._commands.put((source_id, None))

    def poll_results(self) -> Iterator[tuple[int, ProbeResult]]:
        """Yield the source ID and probe result of each camera whose state changed. Call it many times per second."""
        if not self._camera_by_source_id:
            self.close()
            return
        if not self._child:
            self._start_process()
        assert self._child
        try:
            while self._child.connection.poll():
                if (message := self._child.connection.recv())[0] in self._camera_by_source_id:
                    yield message
        except (EOFError, OSError):
            self.close()

    def close(self) -> None:
        if self._child:
            self._commands.put(None)
            self._child.kill()
        self._child, self._commands = None, SimpleQueue()

    def _start_process(self) -> None:
        self._child, self._commands = ChildProcess(run_prober), SimpleQueue()
        for command in self._camera_by_source_id.items():
            self._commands.put(command)

        def send_commands(child: ChildProcess, commands: "SimpleQueue[tuple[int, Camera | None] | None]") -> None:
            with suppress(OSError, TypeError):  # These are raised if the connection has been closed.
                while command := commands.get():
                    child.send(command)

        # A thread sends the commands, because hundreds of cameras fill the connection before the process reads it.
        threading.Thread(target=send_commands, args=[self._child, self._commands], daemon=True).start()


def run_prober(connection: Connection) -> None:
    """Run the prober process, with one mostly idle thread per camera."""
    lower_priority(_NICENESS)
    stop_events, send_lock = dict[int, threading.Event](), threading.Lock()

    def send_result(source_id: int, result: ProbeResult) -> None:
        with send_lock, suppress(OSError):
            connection.send((source_id, result))

    def probe_until_sending(source_id: int, camera: Camera, stop_event: threading.Event) -> None:
        last_result = None
        with ExitStack() as pipe_stack:
            while not stop_event.wait(
                random.uniform(0.5 if last_result else 0, 1)
                * max(_MIN_PROBE_INTERVAL_SECONDS, len(stop_events) / _MAX_PROBES_PER_SECOND)
            ):
                if (result := _probe_camera(camera, pipe_stack)) != last_result and not stop_event.is_set():
                    send_result(source_id, last_result := result)
                if result == "sending":
                    stop_event.wait()

    while True:
        source_id, camera = connection.recv()
        if previous_stop_event := stop_events.pop(source_id, None):
            previous_stop_event.set()
        if camera:
            stop_events[source_id] = threading.Event()
            threading.Thread(
                target=probe_until_sending, args=[source_id, camera, stop_events[source_id]], daemon=True
            ).start()


def _probe_camera(camera: Camera, pipe_stack: ExitStack) -> ProbeResult:
    """Check once whether `camera` is sending video. A pipe is left open, and `pipe_stack` closes it."""
    try:
        if camera.kind != "pipe":
            with closing(LiveStream(camera)) as stream:
                next(stream.iter_frames(lambda *_: False))
            return "sending"
        # A pipe is polled because a read would consume data. It stays open because its writer exits without a reader.
        pipe_fd = os.open(camera.source, os.O_RDONLY | os.O_NONBLOCK)
        pipe_stack.close()
        pipe_stack.callback(os.close, pipe_fd)
        (poller := select.poll()).register(pipe_fd, select.POLLIN)
        if any(event & select.POLLIN for _, event in poller.poll(1000 * camera.timeout)):
            return "sending"
        return SourceLost(f"no video for {camera.timeout:g} s", is_absent=True)
    except (EdgefaceError, OSError) as error:
        return SourceLost(describe_error(error), is_absent=isinstance(error, SourceOfflineError | FileNotFoundError))
