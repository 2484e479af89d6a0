"""Tone mapping of high dynamic range (HDR) video, which has low contrast and saturation if it is read as SDR."""

from functools import cache

import cv2
import numpy as np

from edgeface.common.arrays import Array, Image

# These are the ITU-T H.273 codes for the two transfer functions and the primaries of ITU-R BT.2100.
TRANSFER_PQ, TRANSFER_HLG = 16, 18
_PRIMARIES_BT2020 = 9
_BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408 defines this luminance for diffuse white.
_KNEE_POINT = 0.5  # Highlights above this fraction of reference white are compressed. Skin tones are below it.
_SDR_GAMMA = 2.4


def convert_to_sdr(image: Image, transfer: int, primaries: int) -> Image:
    """Tone-map an RGB `image` with these H.273 `transfer` and `primaries` codes. An SDR image is returned unchanged."""
    if transfer not in (TRANSFER_PQ, TRANSFER_HLG):
        return image
    image = cv2.LUT(image, _build_tone_curve(transfer))
    # The matrix is defined for linear light, but also holds for gamma-encoded values near grey, such as skin tones.
    return cv2.transform(image, _BT2020_TO_BT709) if primaries == _PRIMARIES_BT2020 else image


@cache
def _build_tone_curve(transfer: int) -> Array:
    """Return the 256-entry lookup table from 8-bit HDR signal values to SDR values."""
    signal = np.linspace(0, 1, 256)
    relative_luminance = (
        _compute_pq_luminance(signal) if transfer == TRANSFER_PQ else _compute_hlg_luminance(signal)
    ) / _REFERENCE_WHITE_NITS
    excess = np.maximum(relative_luminance - _KNEE_POINT, 0)
    compressed_luminance = relative_luminance - excess + excess / (1 + excess / (1 - _KNEE_POINT))
    curve: Array = (255 * compressed_luminance ** (1 / _SDR_GAMMA)).round().astype(np.uint8)
    return curve


def _compute_pq_luminance(signal: Array) -> Array:
    """Return the luminance in cd/m2 of a PQ `signal` between 0 and 1."""
    root = signal ** (1 / 78.84375)
    luminance: Array = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    return luminance


def _compute_hlg_luminance(signal: Array) -> Array:
    """Return the luminance in cd/m2 of an HLG `signal` between 0 and 1, on the 1,000 cd/m2 reference display."""
    scene_light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    luminance: Array = 1000 * scene_light**1.2
    return luminance
