"""Simulation of body-camera video from the face in a photo."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import av
import cv2
import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.vision.face import Face
from edgeface.vision.face_finder import FaceFinder, RegionOfInterest
from edgeface.vision.transforms import build_square_transform, warp_crop

FACE_SIZE_RANGE_PIXELS = (26, 170)
_SCENE_SCALE = 2.0  # The side of the scene is this multiple of the face size.
_MIN_SIZE_RATIO = 0.85  # The smallest face in an encounter is at least this fraction of the largest.
_ROLL_STD_DEGREES = 6
_TRACKING_ERROR_STD = 0.05  # This is the standard deviation of the tracker's predicted position, in face sizes.
_ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "tune": "zerolatency"}),
    "hevc": ("libx265", {"preset": "ultrafast", "tune": "zerolatency", "x265-params": "log-level=none:pools=none"}),
}
_JPEG_QUALITY_TO_QP = ((30, 85), (36, 22))  # These JPEG qualities and video quantisers cause similar distortion.
_MAX_CENTER_DISTANCE = 0.3  # A detection more than this many face sizes from the scene's centre is someone else.


@dataclass(frozen=True)
class SimulatedCamera:
    """A camera model with exposure, lens blur, motion blur, sensor noise and compression."""

    gains: Array  # There is one gain per colour channel, for exposure and white balance.
    gamma: float
    is_grayscale: bool  # This simulates an infrared camera.
    blur_sigma: float  # This is the lens blur, in pixels.
    max_motion_blur: float  # This is a length in pixels.
    noise: float  # This is the standard deviation of the sensor noise, in grey levels.
    jpeg_quality: int
    haze: float  # This is the fraction of the contrast that is lost to mist, glare or a dirty lens.
    codec: str  # The video codec is "h264" or "hevc".

    @classmethod
    def create_random(cls, rng: np.random.Generator) -> "SimulatedCamera":
        """Return a camera with plausible random parameters. Darker scenes get more motion blur and more noise."""
        darkness = rng.uniform()
        return cls(
            gains=1.15 * 0.3**darkness * rng.uniform(0.9, 1.1, 3),
            gamma=rng.uniform(0.8, 1.25),
            is_grayscale=rng.uniform() < 0.7 * darkness,
            blur_sigma=rng.uniform(0.4, 1.3),
            max_motion_blur=rng.uniform(1, 5 + 7 * darkness),
            noise=rng.uniform(1, 4 + 7 * darkness),
            jpeg_quality=int(rng.uniform(30, 85)),
            haze=rng.uniform(0.2, 0.7) * (rng.uniform() < 0.15),
            codec="hevc" if rng.uniform() < 0.25 else "h264",
        )

    def capture_photo(self, scene: Image, rng: np.random.Generator) -> Image:
        """Return `scene` after this camera's sensor and JPEG compression."""
        encode_result = cv2.imencode(
            ".jpg", self._simulate_sensor(scene, rng), [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality]
        )
        return np.asarray(cv2.imdecode(encode_result[1], cv2.IMREAD_COLOR))

    def record_video(self, scenes: Sequence[Image], rng: np.random.Generator) -> list[Image]:
        """Return `scenes` after this camera's sensor and video codec.

        All `scenes` must have the same size, with even sides of at least 32 pixels.
        """
        encoder_name, options = _ENCODERS[self.codec]
        encoder, decoder = av.VideoCodecContext.create(encoder_name, "w"), av.VideoCodecContext.create(self.codec, "r")
        assert isinstance(encoder, av.VideoCodecContext)
        assert isinstance(decoder, av.VideoCodecContext)
        encoder.height, encoder.width = scenes[0].shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 30)
        encoder.thread_count = decoder.thread_count = 1
        encoder.options = {**options, "qp": f"{np.interp(self.jpeg_quality, *_JPEG_QUALITY_TO_QP):.0f}"}
        yuv_images = (cv2.cvtColor(self._simulate_sensor(scene, rng), cv2.COLOR_RGB2YUV_I420) for scene in scenes)
        frames = [av.VideoFrame.from_ndarray(np.asarray(yuv_image, np.uint8), "yuv420p") for yuv_image in yuv_images]
        packets = [packet for frame in (*frames, None) for packet in encoder.encode(frame)]
        decoded_frames = [frame for packet in (*packets, None) for frame in decoder.decode(packet)]
        return [cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2RGB_I420) for frame in decoded_frames]

    def _simulate_sensor(self, scene: Image, rng: np.random.Generator) -> Image:
        """Apply motion blur, lens blur, the tone curve and sensor noise to `scene`."""
        motion_kernel = np.zeros((13, 13), np.float32)
        half_displacement = rng.uniform(0, self.max_motion_blur / 2) * np.exp(1j * rng.uniform(0, np.pi))
        for point in np.linspace(-half_displacement, half_displacement, 13):
            motion_kernel[6 + round(point.imag), 6 + round(point.real)] += 1 / 13
        blurred_image = cv2.GaussianBlur(cv2.filter2D(scene, -1, motion_kernel), (0, 0), self.blur_sigma)
        tone_curve = (1 - self.haze) * np.linspace(0, 1, 256) ** self.gamma + 0.6 * self.haze
        exposed_image: Array = cv2.LUT(blurred_image, (255 * tone_curve[:, None, None] * self.gains).astype(np.float32))
        if self.is_grayscale:
            exposed_image = cv2.cvtColor(cv2.cvtColor(exposed_image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        sensor_noise = self.noise * rng.standard_normal(exposed_image.shape[:2], np.float32)
        return cv2.add(exposed_image, cv2.merge([sensor_noise] * 3), dtype=cv2.CV_8U)


def simulate_track(
    photo: Image, face: Face, camera: SimulatedCamera, frame_count: int, finder: FaceFinder, rng: np.random.Generator
) -> Iterator[tuple[Image, Face]]:
    """Yield up to `frame_count` frames of a simulated encounter, each with the face that is detected in it."""
    max_face_size = np.exp(rng.uniform(*np.log(FACE_SIZE_RANGE_PIXELS)))
    scene_side = 2 * round(max_face_size * _SCENE_SCALE / 2)
    face_sizes = max_face_size * rng.uniform(_MIN_SIZE_RATIO, 1, frame_count)
    rolls = rng.normal(0, _ROLL_STD_DEGREES) + rng.normal(0, _ROLL_STD_DEGREES / 4, frame_count)
    scenes = [
        warp_crop(
            photo, build_square_transform(face.center, face.size * scene_side / face_size, scene_side, roll), scene_side
        )
        for face_size, roll in zip(face_sizes, rolls, strict=True)
    ]
    for face_size, image in zip(face_sizes, camera.record_video(scenes, rng), strict=True):
        predicted_center = scene_side / 2 + rng.normal(0, _TRACKING_ERROR_STD * face_size, 2)
        for detection in finder.detect_in_regions(image, [RegionOfInterest(predicted_center, face_size)])[:1]:
            if np.hypot(*(detection.center - scene_side / 2)) < _MAX_CENTER_DISTANCE * face_size:
                yield image, detection
