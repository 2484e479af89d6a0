"""Tests that footage too dark or blurred to search is distinguished from footage with no faces."""

from contextlib import closing

import av
import cv2
import numpy as np
import pytest
from conftest import HOPPER, compose_frame

from edgeface.demo import write_clip
from edgeface.media.decoding.clip import Clip
from edgeface.media.decoding.frames import Frame
from edgeface.media.visibility import VisibilityMeter

FRAME_SIZE = (640, 480)
LIT_IMAGE = compose_frame((HOPPER, 220, 120), size=FRAME_SIZE).astype(np.float32)
NOISE = np.random.default_rng(0).standard_normal((*FRAME_SIZE[::-1], 1), np.float32)


def overlay_timestamps(image):
    image = np.clip(image, 0, 255).astype(np.uint8)
    for y in (22, 50, 465):
        cv2.putText(image, "2031-05-06 T21:14:09Z X6031", (120, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255,) * 3, 2)
    return image


def create_wall_image(door_contrast):
    image = np.linspace(150, 190, FRAME_SIZE[0], dtype=np.float32)[None, :, None] + np.zeros_like(LIT_IMAGE)
    image[150:, 380:500] -= door_contrast
    return image + NOISE


def create_torchlit_image():
    image = np.zeros_like(LIT_IMAGE)
    image[200:270, 300:370] = cv2.resize(HOPPER, (70, 70), interpolation=cv2.INTER_AREA)
    return image + 6 + 3 * NOISE


# Each scene has an image and its expected defect.
SCENES = {
    "lit": (overlay_timestamps(LIT_IMAGE), None),
    "dusk": (0.35 * LIT_IMAGE + 3 * NOISE, None),
    "slightly soft": (cv2.GaussianBlur(LIT_IMAGE, (0, 0), 1.5), None),
    "plain wall": (create_wall_image(20), None),
    "face in torchlight": (create_torchlit_image(), None),
    "black": (0 * LIT_IMAGE, "dark"),
    "underexposed": (0.08 * LIT_IMAGE, "dark"),
    "underexposed, with a lamp": (cv2.circle(0.08 * LIT_IMAGE, (500, 150), 25, (255,) * 3, cv2.FILLED), "dark"),
    "sensor noise": (0 * LIT_IMAGE + 40 + 20 * NOISE, "dark"),
    "timestamp on black": (overlay_timestamps(0 * LIT_IMAGE + 8 + 4 * NOISE), "dark"),
    "pocket": (cv2.GaussianBlur(0.2 * LIT_IMAGE, (0, 0), 40) + 6 * NOISE, "dark"),
    "covered in daylight": (overlay_timestamps(create_wall_image(0) + 4 * NOISE), "blurred"),
    "fogged": (170 + 0.15 * (cv2.GaussianBlur(LIT_IMAGE, (0, 0), 3) - 170), "blurred"),
    "defocused": (overlay_timestamps(cv2.GaussianBlur(LIT_IMAGE, (0, 0), 6)), "blurred"),
    "shaken": (cv2.blur(LIT_IMAGE, (1, 30)), "blurred"),
}


def get_scene_image(name):
    return np.clip(SCENES[name][0], 0, 255).round().astype(np.uint8)


def classify_frame(frame):
    meter = VisibilityMeter()
    meter.add_frame(Frame(0, 0.0, frame))
    meter.accumulate_until(1.0)
    return {(0, 0): None, (1, 0): "dark", (0, 1): "blurred"}[meter.dark_seconds, meter.blurred_seconds]


def measure_clip(path):
    """Return the clip's dark, blurred and total seconds."""
    meter = VisibilityMeter()
    with closing(Clip(path)) as clip:
        for frame in clip.iter_frames(0.115):
            meter.add_frame(frame)
        meter.accumulate_until(clip.elapsed_seconds)
        return meter.dark_seconds, meter.blurred_seconds, clip.elapsed_seconds


@pytest.mark.parametrize(
    ("pixel_format", "color_range"),
    [
        *((name, "MPEG") for name in ("yuv420p", "nv12", "yuv422p10le", "p010le", "yuyv422", "yuv420p10be")),
        *((name, "JPEG") for name in ("yuv420p", "yuvj422p", "yuv420p10le", "gray", "gray12le", "bgr24", "gbrp")),
    ],
)
def test_classification_is_independent_of_pixel_format(pixel_format, color_range):
    frames = {name: av.VideoFrame.from_ndarray(get_scene_image(name), format="rgb24") for name in SCENES}
    defects = {
        name: classify_frame(frame.reformat(format=pixel_format, dst_color_range=color_range))
        for name, frame in frames.items()
    }
    assert defects == {name: expected for name, (_, expected) in SCENES.items()}


@pytest.mark.parametrize("size", [(322, 242), (1920, 1080), (1080, 1920)])
def test_classification_is_independent_of_frame_size(size):
    for name in ("lit", "plain wall", "timestamp on black", "defocused"):
        frame = av.VideoFrame.from_ndarray(cv2.resize(get_scene_image(name), size), format="rgb24").reformat(
            format="yuv420p"
        )
        assert classify_frame(frame) == SCENES[name][1], name


@pytest.mark.parametrize("size", [(2, 2), (8, 256), (256, 8)])
def test_frame_too_small_to_assess_has_no_defect(size):
    assert classify_frame(av.VideoFrame.from_ndarray(np.zeros(size, np.uint8), format="gray")) is None


def test_defect_seconds_accumulate_until_end_of_clip(tmp_path):
    frame_counts = {"timestamp on black": 20, "lit": 10, "defocused": 10, "black": 10}
    write_clip(
        tmp_path / "a.mp4", [get_scene_image(name) for name, count in frame_counts.items() for _ in range(count)]
    )
    dark_seconds, blurred_seconds, duration = measure_clip(tmp_path / "a.mp4")
    assert (dark_seconds, blurred_seconds) == pytest.approx((0.6 * duration, 0.2 * duration), abs=0.25)


def test_isolated_blurred_frame_is_not_counted():
    meter = VisibilityMeter()
    for index, name in enumerate(["lit", "shaken", "lit", "shaken", "black", "black", "lit"]):
        meter.add_frame(Frame(index, index / 4, av.VideoFrame.from_ndarray(get_scene_image(name), format="rgb24")))
    meter.accumulate_until(1.75)
    assert (meter.dark_seconds, meter.blurred_seconds) == (0.5, 0.25)


@pytest.mark.parametrize("name", ["video/gopro-walk.mp4", "video/david.mpg", "signers/clips/night.mkv"])
def test_searchable_real_footage_has_no_defect_seconds(shared_directory, name):
    assert measure_clip(shared_directory / "data" / name)[:2] == (0, 0)
