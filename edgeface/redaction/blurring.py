"""Full-frame blurring that preserves a scene's layout and makes every face unrecognisable, detected or not."""

from collections.abc import Sequence

import cv2

from edgeface.common.arrays import Array, Image
from edgeface.vision.drawing import blur_region, expand_box
from edgeface.vision.face_finder import FaceFinder, select_rolls
from edgeface.vision.transforms import resize_image

BLUR_PADDING_FRAMES = 3  # A large face's box is also blurred in this many frames before and after its detection.
# A frame is downsampled to this many pixels on its longer side, so a face a tenth of that length keeps under six.
_DOWNSAMPLED_SIDE = 56
_GAUSSIAN_SIGMA = 0.7  # The unit is downsampled pixels.
# Faces that are too large for downsampling to hide are detected in a thumbnail with this longer side, in pixels.
_THUMBNAIL_SIDE = 4 * _DOWNSAMPLED_SIDE
_BLUR_MARGIN = 0.35  # This margin around a large face, in face sizes, is blurred with it.


def make_thumbnail(image: Image) -> Image:
    """Resize `image` to the resolution that `detect_large_faces` and `render_blurred_frame` take."""
    return resize_image(image, _THUMBNAIL_SIDE / max(image.shape))


def detect_large_faces(finder: FaceFinder, thumbnail: Image, frame_index: int) -> list[Array]:
    """Return the boxes of the face proposals in `thumbnail`.

    `frame_index` selects two rolls to scan besides upright, so that all are tried within `BLUR_PADDING_FRAMES`.
    """
    return [face.box for face in finder.scan(thumbnail, select_rolls(2 * frame_index, roll_count=2))]


def render_blurred_frame(thumbnail: Image, face_boxes: Sequence[Array], output_size: tuple[int, int]) -> Image:
    """Return a blurred image of `output_size` (width, height) from `thumbnail`, with extra blur in `face_boxes`."""
    thumbnail = thumbnail.copy()
    for box in face_boxes:
        blur_region(thumbnail, box, expand_box(box, _BLUR_MARGIN))
    downsampled_image = resize_image(thumbnail, _DOWNSAMPLED_SIDE / _THUMBNAIL_SIDE)
    blurred_image = cv2.resize(
        cv2.GaussianBlur(downsampled_image, (0, 0), _GAUSSIAN_SIGMA),
        thumbnail.shape[1::-1],
        interpolation=cv2.INTER_CUBIC,
    )
    return cv2.resize(blurred_image, output_size)
