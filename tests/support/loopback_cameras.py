"""Simulated cameras on loopback for live tests and benchmarks: a real RTSP server, and senders with fault injection."""

import json
import random
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from fractions import Fraction

import av

from edgeface.bus.subscriber import Subscriber

USER, PASSWORD = "viewer", "s3cret-Word"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` and return its first truthy value. Raise `AssertionError` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after a timeout of {timeout_seconds} s"
        time.sleep(0.05)
    return value


def is_port_open(port):
    """Return whether the loopback TCP `port` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_process(command, **options):
    """Start `command`, yield its `Popen`, and kill it on exit."""
    with subprocess.Popen([str(argument) for argument in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


class EventCollector:
    """A subscriber on a thread that records every message, heartbeats included, and its monotonic arrival time."""

    def __init__(self, endpoint=None, key=None, new=False):
        self.received, self.arrival_times, self._stop_event = [], [], threading.Event()
        self._thread = threading.Thread(target=self._receive_messages, args=[Subscriber(endpoint, key, {}, new)])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def _receive_messages(self, subscriber):
        with closing(subscriber):
            while not self._stop_event.is_set():
                for message in subscriber.iter_messages(0.1, include_heartbeats=True):
                    self.arrival_times.append(time.monotonic())
                    self.received.append(message)

    def find_messages(self, start_index=0, **fields):
        """Return the messages received from `start_index` on whose attributes equal `fields`."""

        def is_match(message):
            return all(getattr(message, name, ...) == value for name, value in fields.items())

        return list(filter(is_match, self.received[start_index:]))

    def wait_for_message(self, start_index=None, **fields):
        """Wait for and return the first message that matches `fields`, from `start_index` or by default from now."""
        start_index = len(self.received) if start_index is None else start_index
        with suppress(AssertionError):
            return wait_until(lambda: self.find_messages(start_index, **fields))[0]
        raise AssertionError(
            f"no message matches {fields}; got {[m for m in self.received if not hasattr(m, 'catch_up')]}"
        )


class RtspServer:
    """A mediamtx process that serves only RTSP over TCP. Publishing is anonymous, and reading requires a password."""

    def __init__(self, directory, certificate=None):
        """Write the configuration to `directory`. A `certificate` of (certificate path, key path) enables RTSPS."""
        self.port, self.tls_port = find_free_port(), find_free_port()
        settings = {
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False),
            "logLevel": "error",
            "readTimeout": "30s",
            "writeQueueSize": 4096,
            "rtspTransports": ["tcp"],
            "rtspAddress": f"127.0.0.1:{self.port}",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        if certificate:
            settings |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{self.tls_port}"}
            settings |= {"rtspServerCert": str(certificate[0]), "rtspServerKey": str(certificate[1])}
        self._config_path = directory / "mediamtx.yml"
        self._config_path.write_text(json.dumps(settings))

    def __enter__(self):
        self._stack = ExitStack()
        command = ["mediamtx", self._config_path]
        self._stack.enter_context(start_process(command, cwd=self._config_path.parent, stdout=subprocess.DEVNULL))
        wait_until(lambda: is_port_open(self.port), 20)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def get_url(self, path, password=PASSWORD):
        """Return the URL, with credentials, for reading the stream at `path`."""
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{path}"

    def create_camera(self, path, clip, **options):
        """Return a `ClipSender` that publishes `clip` at `path` once it is started."""
        return ClipSender(f"rtsp://127.0.0.1:{self.port}/{path}", clip, "rtsp", {"rtsp_transport": "tcp"}, **options)


def write_camera_clip(path, frames, frame_rate=30, gop_size=30):
    """Write RGB `frames` as H.264 in MPEG-TS, as cameras send it: no B-frames, and headers with every key frame."""
    with av.open(str(path), "w", "mpegts") as container:
        x264_params = f"keyint={gop_size}:bframes=0:scenecut=0:vbv-maxrate=8000:vbv-bufsize=8000"
        stream = container.add_stream("libx264", frame_rate, {"preset": "superfast", "x264-params": x264_params})
        for frame_index, frame in enumerate(frames):
            if not frame_index:
                stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


class ClipSender:
    """A simulated camera that sends a clip's packets in a loop at the clip's frame rate, without decoding them.

    While it runs, set `clip` to switch clips, `stalled` to drop all packets, `skew` to shift timestamps by that many
    seconds, and `damaged` to corrupt packets. `on_frame` is called with each packet's index before it is sent.
    """

    def __init__(self, url, clip, container_format, options=None, on_frame=None):
        self.clip = clip
        self.stalled = False
        self.skew = 0
        self.damaged = False
        self._url = url
        self._container_format = container_format
        self._options = options
        self._on_frame = on_frame
        self._stop_event, self._thread = threading.Event(), None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._stop_event.clear()
        self._thread = threading.Thread(target=self._send_packets, daemon=True)
        self._thread.start()
        return self

    def stop(self):
        self._stop_event.set()
        self._thread.join(10)

    def _send_packets(self):
        with av.open(str(self.clip)) as template, suppress(BrokenPipeError):
            frame_period, rng = 1 / template.streams.video[0].guessed_rate, random.Random(0)
            with av.open(self._url, "w", self._container_format, container_options=self._options or {}) as output:
                stream, start_time = output.add_stream_from_template(template.streams.video[0]), time.monotonic()
                for packet_count, (frame_index, packet) in enumerate(self._iter_packets()):
                    if self._stop_event.wait(max(0, start_time + packet_count * frame_period - time.monotonic())):
                        return
                    if self.stalled:
                        continue
                    if self.damaged and packet.size > 200:
                        payload = bytes(packet)
                        packet = av.Packet(payload[:-100] + bytes(rng.randrange(4, 256) for _ in range(100)))
                    packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 90000), 0
                    packet.pts = packet.dts = round((packet_count * frame_period + self.skew) * 90000)
                    if self._on_frame:
                        self._on_frame(frame_index)
                    output.mux(packet)

    def _iter_packets(self):
        """Yield (index in the clip, packet) indefinitely, restarting when the clip ends or `clip` is reassigned."""
        while True:
            with av.open(str(clip := self.clip)) as container:
                for frame_index, packet in enumerate(container.demux(video=0)):
                    if self.clip != clip:
                        break
                    if packet.size:
                        yield frame_index, packet
