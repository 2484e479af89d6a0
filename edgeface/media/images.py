"""Decoding and encoding of photos."""

import io
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pillow_heif

from edgeface.common.arrays import Image
from edgeface.common.errors import InputError, describe_error

MAX_PHOTO_PIXELS = 110_000_000
MAX_PHOTO_SIDE = 32_000  # OpenCV cannot warp a larger image.
MAX_PHOTO_BYTES = 2**30
_LARGE_PHOTO_PIXELS = 16_000_000  # Larger photos are decoded serially, so that memory does not grow with core count.
_STRIP_PIXELS = 2**21  # A photo is converted to RGB in strips of this many pixels.
_BACKGROUND_RGBA = (128, 128, 128, 255)
_JPEG_END_MARKER = b"\xff\xd9"
# This arbitrary scan data includes each restart marker, so that it is decoded wherever a scan is incomplete.
_JPEG_PADDING = b"".join(bytes([*range(1, 255), 0xFF, marker]) for marker in range(0xD0, 0xD8))
_EXIF_ORIENTATION_TAG = 0x0112
# Each EXIF orientation maps to whether the stored image is mirrored, and its anticlockwise quarter turns from upright.
_ORIENTATION_TRANSFORMS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 1),
    7: (True, 3),
    8: (False, 3),
}

pillow_heif.register_heif_opener(thumbnails=False)
PIL.Image.init()
# Pillow's other formats are excluded, because some of them run external programs. Not every build supports AVIF.
_ALLOWED_FORMATS = sorted({"JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF", "PPM"} & PIL.Image.OPEN.keys())
# This module reports invalid files itself, with their paths, and warnings about unusual metadata are irrelevant.
warnings.filterwarnings("ignore", module=r"PIL\.")
_large_photo_lock = threading.Lock()


def read_photo(path: Path) -> Image:
    """Return the first image in the file at `path` as 8-bit RGB, with its EXIF orientation applied."""
    try:
        check_photo_file(path)
        return decode_photo(path)
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {describe_error(error)}") from error


def check_photo_file(path: Path) -> None:
    """Raise InputError if the file is empty or larger than `MAX_PHOTO_BYTES`, without reading it."""
    if not (file_size := path.stat().st_size):
        raise InputError("the file is empty")
    if file_size > MAX_PHOTO_BYTES:
        raise InputError(f"the file is larger than the {MAX_PHOTO_BYTES >> 30} GiB that a photo may have")


def decode_photo(source: Path | bytes) -> Image:
    """Decode a photo's file or bytes to an upright RGB image. Error messages do not include the path."""
    size_message = f"larger than a photo may be: {MAX_PHOTO_PIXELS // 10**6} megapixels, and {MAX_PHOTO_SIDE:,} a side"
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        try:
            with PIL.Image.open(file, formats=_ALLOWED_FORMATS) as photo:
                pixel_count = photo.width * photo.height
                if pixel_count > MAX_PHOTO_PIXELS or max(photo.size) > MAX_PHOTO_SIDE:
                    raise InputError(f"{photo.width} x {photo.height} is {size_message}")
                with _large_photo_lock if pixel_count > _LARGE_PHOTO_PIXELS else nullcontext():
                    try:
                        return _convert_to_upright_rgb(photo)
                    except OSError:
                        if photo.format != "JPEG":
                            raise
                    file.seek(0)
                    return _decode_unterminated_jpeg(file.read())
        except InputError:
            raise
        except PIL.Image.DecompressionBombError as error:
            raise InputError(size_message) from error
        except PIL.UnidentifiedImageError as error:
            format_names = "JPEG, PNG, WebP, HEIC, BMP, TIFF, GIF or PGM"
            raise InputError(f"the file is damaged, or not a {format_names} picture") from error
        except MemoryError as error:
            raise InputError("there is not enough memory to decode it") from error
        except Exception as error:  # Each of Pillow's decoders raises different exception types.
            raise InputError(f"the file is damaged or cut off ({str(error).strip()})") from error


def encode_jpeg(image: Image, quality: int = 95) -> bytes:
    """Encode an RGB `image` as JPEG."""
    _, data = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return data.tobytes()


def _decode_unterminated_jpeg(data: bytes) -> Image:
    """Decode a JPEG that lacks only its end marker. Raise OSError if any of its image data is missing.

    Given an end marker, libjpeg fills missing data with grey. The data is complete if padding changes no pixel.
    """
    image, padded_image = (
        _convert_to_upright_rgb(PIL.Image.open(io.BytesIO(data.rstrip(b"\xff") + suffix), formats=["JPEG"]))
        for suffix in (_JPEG_END_MARKER, _JPEG_PADDING + _JPEG_END_MARKER)
    )
    if not np.array_equal(image, padded_image):
        raise OSError("part of the image is missing")
    return image


def _convert_to_upright_rgb(photo: PIL.Image.Image) -> Image:
    """Convert `photo` to upright RGB in strips, because a full copy of a large photo takes hundreds of megabytes."""
    photo.load()  # Loading a TIFF applies its orientation and removes the tag.
    is_mirrored, quarter_turns = _ORIENTATION_TRANSFORMS.get(_get_exif_orientation(photo), (False, 0))
    width, height = photo.size
    upright_image = np.empty((width, height, 3) if quarter_turns % 2 else (height, width, 3), np.uint8)
    stored_view = np.rot90(upright_image[:, ::-1] if is_mirrored else upright_image, quarter_turns)
    white_level, strip_height = _estimate_white_level(photo), max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, strip_height):
        strip = photo.crop((0, top, width, min(top + strip_height, height)))
        if white_level:
            strip = PIL.Image.fromarray(cv2.convertScaleAbs(np.asarray(strip, np.float32), alpha=255 / white_level))
        elif strip.has_transparency_data:  # The colour values of transparent pixels are meant to stay hidden.
            strip = PIL.Image.alpha_composite(
                PIL.Image.new("RGBA", strip.size, _BACKGROUND_RGBA), strip.convert("RGBA")
            )
        stored_view[top : top + strip_height] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return upright_image


def _get_exif_orientation(photo: PIL.Image.Image) -> int:
    try:
        return int(photo.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    except (SyntaxError, TypeError, ValueError, OSError):  # The image may be valid even if its metadata is corrupt.
        return 1


def _estimate_white_level(photo: PIL.Image.Image) -> int | None:
    """Return the white level of a greyscale `photo` of more than 8 bits, which Pillow would clip, or else None."""
    if not photo.mode.startswith(("I", "F")):
        return None
    max_value = float(np.nanmax(np.asarray(photo)))
    return next((level for level in (1, 255, 1023, 4095, 65535) if max_value <= level), 2**31)
