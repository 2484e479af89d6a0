"""Tests of reading photos in every format and orientation, and of corrupt or oversized files."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from conftest import HOPPER
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from edgeface.common.errors import InputError
from edgeface.media.images import decode_photo, encode_jpeg, read_photo

RGB_IMAGE = np.ascontiguousarray(HOPPER[:200, 30:190])
GRAY_IMAGE = cv2.cvtColor(RGB_IMAGE, cv2.COLOR_RGB2GRAY)


def compute_read_error(path, expected=RGB_IMAGE):
    """Return the mean absolute difference between the photo at `path` and `expected`."""
    image = read_photo(path)
    assert (image.shape, image.dtype) == ((*expected.shape[:2], 3), np.uint8)
    return np.abs(image.astype(int) - np.atleast_3d(expected)).mean()


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *((suffix, "RGB") for suffix in ("JPG", "png", "webp", "heic", "bmp", "tiff", "gif", "ppm")),
        *(("jpg", "CMYK"), ("tiff", "CMYK"), ("png", "RGBA"), ("webp", "RGBA"), ("png", "P")),
        *(("jpg", "L"), ("pgm", "L"), ("png", "LA")),
    ],
)
def test_formats_and_color_modes_decode_to_same_image(tmp_path, suffix, mode):
    Image.fromarray(RGB_IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}", quality=95)
    assert compute_read_error(tmp_path / f"a.{suffix}", GRAY_IMAGE if mode[0] == "L" else RGB_IMAGE) < 4


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize("white_level", [4095, 65535])
def test_high_bit_depth_grayscale_is_scaled_not_clipped(tmp_path, suffix, white_level):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), (GRAY_IMAGE / 255 * white_level).round().astype(np.uint16))
    assert compute_read_error(tmp_path / f"a.{suffix}", GRAY_IMAGE) < 0.1


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_color_is_scaled_to_8_bits(tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), RGB_IMAGE[..., ::-1].astype(np.uint16) * 257)
    assert compute_read_error(tmp_path / f"a.{suffix}") == 0


@pytest.mark.parametrize("suffix", ["jpg", "tiff", "webp", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, monkeypatch, suffix, orientation):
    monkeypatch.setattr("edgeface.media.images._STRIP_PIXELS", 5000)
    photo = Image.fromarray(RGB_IMAGE[::2, ::2])
    photo.getexif()[0x0112] = orientation
    photo.info["exif"] = photo.getexif().tobytes()
    photo.save(tmp_path / f"a.{suffix}", exif=photo.info["exif"], quality=95)
    assert compute_read_error(tmp_path / f"a.{suffix}", np.asarray(ImageOps.exif_transpose(photo))) < 5


def test_transparent_pixels_are_replaced_by_background(tmp_path):
    Image.fromarray(np.dstack([RGB_IMAGE, GRAY_IMAGE * 0])).save(tmp_path / "a.png")
    assert np.ptp(read_photo(tmp_path / "a.png")) == 0


def test_wrong_extension_and_corrupt_exif_are_ignored(tmp_path):
    Image.fromarray(RGB_IMAGE).save(tmp_path / "a.jpg", "PNG", exif=b"Exif\0\0nonsense")
    assert compute_read_error(tmp_path / "a.jpg") == 0


def test_truncated_photo_is_rejected(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(RGB_IMAGE)[:6000])
    with pytest.raises(InputError, match=r"a\.jpg: the file is damaged or cut off"):
        read_photo(tmp_path / "a.jpg")


@pytest.fixture(params=[{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def jpeg_data(request):
    """A baseline JPEG, a progressive one, or one with restart markers."""
    Image.fromarray(RGB_IMAGE).save(file := io.BytesIO(), "JPEG", quality=90, **request.param)
    return file.getvalue()


@pytest.mark.parametrize("missing_byte_count", [1, 2])
def test_jpeg_without_end_marker_decodes_to_same_image(jpeg_data, missing_byte_count):
    assert np.array_equal(decode_photo(jpeg_data[:-missing_byte_count]), decode_photo(jpeg_data))


def test_jpeg_with_truncated_scan_is_rejected(jpeg_data):
    for length in range(700, len(jpeg_data) - 100, 397):
        with pytest.raises(InputError, match="damaged"):
            decode_photo(jpeg_data[:length])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (60_000, 60_000), (40_000, 10)])
def test_oversized_photo_is_rejected_from_its_header(size):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0), b"IDAT")
    png = b"".join(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    with pytest.raises(InputError, match="larger than a photo may be"):
        decode_photo(b"\x89PNG\r\n\x1a\n" + png)


@given(st.sampled_from([".jpg", ".png", ".webp", ".bmp", ".tiff"]), st.integers(0, 300), st.binary(max_size=8))
def test_corrupt_header_decodes_or_raises_input_error(suffix, offset, replacement):
    data = bytearray(cv2.imencode(suffix, RGB_IMAGE[:24, :24])[1])
    data[offset : offset + len(replacement)] = replacement
    try:
        outcome = decode_photo(bytes(data)).shape[2]
    except InputError as error:
        outcome = str(error)
    assert outcome == 3 or "damaged" in outcome or "larger than" in outcome
