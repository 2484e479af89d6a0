"""Simulated night and backlit scenes, made by relighting an evenly lit frame."""

from functools import partial

import cv2
import numpy as np


def _make_spot_mask(image, faces, diameter):
    """Return a (height, width, 1) mask that is 1 around each (center, size) of `faces`. `diameter` is in face sizes."""
    mask = np.zeros(image.shape[:2], np.float32)
    for center, size in faces:
        axes = round(diameter * size / 2), round(0.65 * diameter * size)
        cv2.ellipse(mask, np.round(center).astype(int).tolist(), axes, 0, 0, 360, 1, cv2.FILLED)
    return cv2.blur(mask, (15, 15))[..., None]


def _light_faces(image, faces, diameter, face_gain, surround_gain):
    return image * (surround_gain + (np.float32(face_gain) - surround_gain) * _make_spot_mask(image, faces, diameter))


def _add_lamp(image, faces):
    dark_image = 0.08 * image
    dark_image[: len(image) // 8, : len(image) // 4] = 255
    return dark_image


def _add_lamps_beside_faces(image, faces):
    dark_image = 0.04 * image
    for center, size in faces:
        lamp_center = np.round(center + np.array([size / 2 + 70, -size / 2])).astype(int).tolist()
        cv2.circle(dark_image, lamp_center, 28, (255, 255, 255), cv2.FILLED)
    return dark_image


LIGHTINGS = {
    "day": lambda image, faces: image,
    "dark": lambda image, faces: 0.08 * image,
    "dark, with a lamp": _add_lamp,
    "dark, beside a lamp": _add_lamps_beside_faces,
    "narrow beam, black surround": partial(_light_faces, diameter=1.5, face_gain=1, surround_gain=0),
    "wide beam, dark surround": partial(_light_faces, diameter=3.5, face_gain=1, surround_gain=0.04),
    "bright beam, dim surround": partial(_light_faces, diameter=2.2, face_gain=1.4, surround_gain=0.25),
    "weak beam, black surround": partial(_light_faces, diameter=2.2, face_gain=0.3, surround_gain=0.02),
    "backlight": partial(_light_faces, diameter=1.6, face_gain=0.15, surround_gain=1.6),
    "blue flash": partial(_light_faces, diameter=3, face_gain=(0.25, 0.3, 1.3), surround_gain=0.05),
    "red flash": partial(_light_faces, diameter=3, face_gain=(1.3, 0.25, 0.2), surround_gain=0.05),
    "fog": lambda image, faces: 0.15 * image + 150,
}


def relight_frame(image, faces, lighting):
    """Return `image` under the named `lighting`, with sensor noise. `faces` has each face's (center, size)."""
    noise = 2 * np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return np.clip(LIGHTINGS[lighting](image.astype(np.float32), faces) + noise, 0, 255).astype(np.uint8)
