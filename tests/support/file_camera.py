"""A live stream that reads a file, so that a test does not depend on timing."""

import math
import threading
from contextlib import closing, contextmanager, suppress

import av

from edgeface.common.errors import SourceOfflineError
from edgeface.media.streams import live_stream
from edgeface.media.streams.camera import Camera


class FileCamera:
    """An input container that sets `drained` after its last packet."""

    def __init__(self, container):
        self._container, self.drained = container, threading.Event()
        self.streams, self.format = container.streams, container.format

    def demux(self, video_stream):
        try:
            yield from (packet for packet in self._container.demux(video_stream) if packet.size)
        finally:
            self.drained.set()


@contextmanager
def open_file_as_live_stream(monkeypatch, path):
    """Yield a `LiveStream` that has received every packet of `path`. The error that ends it is suppressed."""
    with av.open(str(path)) as container:
        camera = FileCamera(container)
        monkeypatch.setattr(live_stream, "open_camera", lambda *_: camera)
        monkeypatch.setattr(live_stream, "_MAX_BACKLOG_SECONDS", math.inf)
        with closing(live_stream.LiveStream(Camera(source=str(path)))) as stream, suppress(SourceOfflineError):
            camera.drained.wait()
            yield stream
