"""An end-to-end demo on a synthetic clip of two public-domain portraits that ship in edgeface's dependencies."""

import logging
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from threading import Event as Flag

import av
import cv2
import numpy as np

from edgeface.api.gallery import enroll
from edgeface.api.live import run
from edgeface.bus.subscriber import listen
from edgeface.common.arrays import Image
from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Device
from edgeface.inference.packs import DEFAULT_PACK, load_pack
from edgeface.inference.weights import ModelUnavailableError, fetch_weights
from edgeface.media.images import encode_jpeg, read_photo
from edgeface.recognition.events import Event

ENROLLED_NAME = "Grace Hopper"
_FRAME_SIZE, _FRAME_RATE, _DURATION_SECONDS = (640, 360), 30, 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """The name of the pack that the demo used, and the events that its subscriber received."""

    pack: str
    received_events: list[Event]


def load_portraits() -> tuple[Image, Image]:
    """Return 220 x 220 head crops of Grace Hopper (US Navy) and Eileen Collins (NASA)."""
    hopper = read_photo(Path(str(resources.files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg")))
    collins = read_photo(Path(str(resources.files("skimage") / "data/astronaut.png")))
    return cv2.resize(hopper[10:410, 65:465], (220, 220), interpolation=cv2.INTER_AREA), collins[10:230, 115:335]


def write_clip(path: Path, frames: list[Image], frame_rate: int = _FRAME_RATE) -> None:
    """Encode RGB `frames` as an H.264 clip at `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def run_demo(models_directory: Path | None, device: Device, stop: Flag) -> DemoResult:
    """Enrol one portrait, search a clip of both with `run`, and collect the events with a subscriber."""
    pack_name, (enrolled_portrait, stranger_portrait) = _select_available_pack(models_directory), load_portraits()
    frames = []
    for frame_index in range(_FRAME_RATE * _DURATION_SECONDS):
        frame = np.full((_FRAME_SIZE[1], _FRAME_SIZE[0], 3), 120, np.uint8)
        x_offset, y_offset = round(25 * np.sin(frame_index / 6)), round(15 * np.sin(frame_index / 3))
        for portrait, left in ((enrolled_portrait, 60), (stranger_portrait, 360)):
            frame[70 + y_offset : 290 + y_offset, left + x_offset : left + x_offset + 220] = portrait
        frames.append(frame)

    with tempfile.TemporaryDirectory(prefix="edgeface-") as directory_name:
        directory = Path(directory_name)
        photo, clip, gallery = directory / f"{ENROLLED_NAME}.jpg", directory / "demo.mp4", directory / "gallery.db"
        photo.write_bytes(encode_jpeg(enrolled_portrait))
        write_clip(clip, frames)
        problems = enroll(photo, gallery, pack=pack_name, models=models_directory, device=device).problems
        messages = listen(endpoint := f"ipc://{directory}/events", timeout=0.3)
        problems += run(clip, gallery, publish=endpoint, models=models_directory, device=device, stop=stop).problems
        received_events = [message for message in messages if isinstance(message, Event)]
    if problems:
        raise EdgefaceError(problems[0])
    return DemoResult(pack_name, received_events)


def _select_available_pack(models_directory: Path | None) -> str:
    """Return the default pack's name if its weights can be obtained, and otherwise "dlib"."""
    pack = load_pack(DEFAULT_PACK, models_directory)
    try:
        for weights in (pack.manifest.detector, pack.manifest.embedder):
            fetch_weights(pack, weights)
    except ModelUnavailableError:
        log.warning("The sface models are not on this machine and could not be downloaded, so the demo uses dlib.")
        return "dlib"
    return pack.name
