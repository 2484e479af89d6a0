"""Storage and loading of enrolled photos: each one's face region, template and metadata."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field
from itertools import islice
from typing import Literal

import numpy as np

from edgeface.common.arrays import Array, Image
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.inference.packs import Pack
from edgeface.media.images import decode_photo, encode_jpeg
from edgeface.recognition.templates import quantize_to_int8
from edgeface.storage import audit
from edgeface.storage.database import Gallery, PackRecord
from edgeface.storage.schema import NEW_UID, NOW
from edgeface.storage.validation import Terms, validate_terms
from edgeface.vision.face import Face
from edgeface.vision.occlusion import MAJOR_OCCLUSIONS
from edgeface.vision.transforms import build_square_transform, warp_crop

MAX_PHOTOS = 1_000_000
_PHOTOS_PER_TRANSACTION = 200  # Batches are small, so that a running service is blocked only briefly.
_CROP_SIZE_PIXELS, _CROP_JPEG_QUALITY = 288, 90
_CROP_EXTENT = 1.4  # Side of the crop in face sizes, which is about that of a crop from video.
_NORM_TOLERANCE = 1e-4  # A stored embedding is corrupt if its L2 norm differs from 1 by more than this.

# A photo is held if it is not screened yet, resembles another person, or differs from its person's other photos.
HoldCause = Literal["unchecked", "resembles", "differs"]


@dataclass(frozen=True, eq=False)
class Template:
    """The embeddings that represent one enrolled photo in a search, with the photo's quality from 0 to 1."""

    quality: float
    embedding: Array  # Shape (dimensions,), with unit length.
    # Shape (len(OCCLUSIONS), dimensions): one embedding per synthetic occlusion, not normalised to unit length.
    occluded: Array | None = None

    def to_columns(self) -> tuple[float, bytes, bytes | None]:
        """Return the quality, embedding and occluded embeddings as the `templates` table stores them."""
        occluded_blob = None if self.occluded is None else quantize_to_int8(self.occluded).tobytes()
        return self.quality, self.embedding.astype("<f4").tobytes(), occluded_blob


@dataclass(frozen=True)
class StoredPhoto:
    """All the data that a gallery stores for one photo. It is the unit of storage, export and rebuild."""

    person: str
    sha256: str  # SHA-256 of the original file.
    region_jpeg: bytes  # The face with a margin. It is not aligned, so that any pack can extract a template from it.
    box: list[int]  # The face's (left, top, right, bottom) in `region_jpeg`.
    template: Template | None  # None if the gallery's pack detects no usable face in `region_jpeg`.
    file_name: str | None = None
    terms: Terms = field(default_factory=Terms)  # These apply only if the person is not in the gallery yet.
    hold_cause: HoldCause | None = "unchecked"
    similar_person: str | None = None  # Name of the other person whom the photo resembles.
    enrolled_at: str | None = None
    accepted_at: str | None = None
    pending_terms: Terms = field(default_factory=Terms)  # These apply to the person when the photo is accepted.
    uid: str | None = None  # The person's uid in the source gallery.
    rotated: bool = False  # True if extraction has just rotated `region_jpeg` upright.


def render_face_crop(photo: StoredPhoto) -> bytes:
    """Return a JPEG of `photo`, cropped as tightly as a face from video so that the two can be compared."""
    if not photo.box:
        return photo.region_jpeg
    return encode_face_crop(decode_photo(photo.region_jpeg), Face(np.array(photo.box, float), np.zeros((5, 2)), 1))


def encode_face_crop(image: Image, face: Face) -> bytes:
    """Return a square JPEG of `face` in `image`."""
    transform = build_square_transform(face.center, _CROP_EXTENT * face.size, _CROP_SIZE_PIXELS)
    return encode_jpeg(warp_crop(image, transform, _CROP_SIZE_PIXELS), _CROP_JPEG_QUALITY)


def get_specified_terms(terms: Terms) -> dict[str, str]:
    """Return the fields of `terms` that are not None, keyed by field name."""
    return {name: value for name, value in asdict(terms).items() if value is not None}


def parse_pending_terms(text: str | None) -> Terms:
    """Parse a photo's pending terms from the JSON `text`. Return empty terms if it is missing or invalid."""
    try:
        terms = Terms(**json.loads(text or "{}"))
        validated_terms = validate_terms(
            terms.reason, terms.source, "never" if terms.expires == "" else terms.expires, terms.case
        )
    except (AttributeError, TypeError, ValueError, UsageError):
        return Terms()
    return validated_terms


def get_photo_owners(gallery: Gallery) -> dict[str, str]:
    """Return the name under which each photo is enrolled, keyed by SHA-256."""
    return dict(gallery.select("SELECT sha256, name FROM photos JOIN people ON people.id = person ORDER BY photos.id"))


def check_capacity(gallery: Gallery, added_count: int) -> None:
    """Raise EdgefaceError if `added_count` more photos would take the gallery over MAX_PHOTOS."""
    ((photo_count,),) = gallery.select("SELECT count(*) FROM photos")
    if photo_count + added_count > MAX_PHOTOS:
        raise EdgefaceError(
            f"{gallery.path}: a gallery holds up to {MAX_PHOTOS:,} photos, not {photo_count + added_count:,}"
        )


def store_photos(gallery: Gallery, pack: Pack | PackRecord, photos: Iterable[StoredPhoto]) -> None:
    """Insert `photos`, and skip those that the gallery already has.

    Each batch is committed separately, so an interrupted job keeps its progress.
    """
    photo_iterator, resemblances = iter(photos), []
    while batch := list(islice(photo_iterator, _PHOTOS_PER_TRANSACTION)):
        with gallery.write_transaction(revision_increment=sum(photo.hold_cause is None for photo in batch)):
            gallery.require_compatible_pack(pack)  # The gallery may have been rebuilt since the previous batch.
            inserted_photos = [photo for photo in batch if _insert_photo(gallery, photo)]
            resemblances += [(photo.similar_person, photo.sha256) for photo in inserted_photos if photo.similar_person]
            check_capacity(gallery, 0)
            for person, count in Counter(photo.person for photo in inserted_photos).items():
                audit.append_record(gallery, "enrol", person, photos=count)
    if resemblances:  # These references are set last, when every person has been inserted.
        with gallery.write_transaction(revision_increment=0) as db:
            db.executemany(
                "UPDATE intake SET rival = (SELECT id FROM people WHERE name = ?)"
                " WHERE photo = (SELECT id FROM photos WHERE sha256 = ?)",
                resemblances,
            )


def iter_stored_photos(gallery: Gallery, hashes: Sequence[str]) -> Iterator[StoredPhoto]:
    """Yield the photos with these SHA-256 `hashes` that still exist. No transaction stays open between batches."""
    for offset in range(0, len(hashes), _PHOTOS_PER_TRANSACTION):
        rows = gallery.select(
            "SELECT people.name, sha256, region, box, quality, embedding, disguised, file, people.reason,"
            " people.source, people.expires, held, rivals.name, enrolled, accepted, terms, people.uid,"
            " people.case_name FROM photos JOIN people ON people.id = photos.person"
            " JOIN intake ON intake.photo = photos.id"
            " LEFT JOIN templates ON templates.photo = photos.id LEFT JOIN people AS rivals ON rivals.id = rival"
            " WHERE sha256 IN (SELECT value FROM json_each(?)) ORDER BY photos.id",
            json.dumps(hashes[offset : offset + _PHOTOS_PER_TRANSACTION]),
        )
        for name, sha256, region, box, quality, embedding, occluded, file, reason, source, expires, *columns in rows:
            hold_cause, similar_person, enrolled_at, accepted_at, pending_terms_json, uid, case = columns
            template, terms = _decode_template(quality, embedding, occluded), Terms(reason, source, expires, case)
            metadata = (
                hold_cause,
                similar_person,
                enrolled_at,
                accepted_at,
                parse_pending_terms(pending_terms_json),
                uid,
            )
            yield StoredPhoto(name, sha256, region, _parse_box(box), template, file, terms, *metadata)


def _insert_photo(gallery: Gallery, photo: StoredPhoto) -> bool:
    """Insert `photo`, and its person if they are new. Return False if the photo is already stored."""
    if gallery.select("SELECT 1 FROM photos WHERE sha256 = ?", photo.sha256):
        return False
    with gallery.transaction() as db:
        term_values = [value or None for value in astuple(photo.terms)]
        uid_in_use = db.execute("SELECT 1 FROM people WHERE uid = ?", [photo.uid]).fetchone()
        db.execute(
            "INSERT OR IGNORE INTO people (name, reason, source, expires, case_name, since, uid)"
            f" SELECT ?, ?, ?, ?, ?, revision, coalesce(?, {NEW_UID}) FROM gallery",
            [photo.person, *term_values, None if uid_in_use else photo.uid],
        )
        (person_row_id,) = db.execute("SELECT id FROM people WHERE name = ?", [photo.person]).fetchone()
        photo_row_id = db.execute(
            f"INSERT INTO photos VALUES (NULL, ?, ?, coalesce(?, {NOW}), ?, ?)",
            [person_row_id, photo.sha256, photo.enrolled_at, json.dumps(photo.box), photo.region_jpeg],
        ).lastrowid
        db.execute(
            "INSERT INTO intake (photo, file, held, accepted, terms) VALUES (?, ?, ?, ?, nullif(?, '{}'))",
            [
                photo_row_id,
                photo.file_name,
                photo.hold_cause,
                photo.accepted_at,
                json.dumps(get_specified_terms(photo.pending_terms)),
            ],
        )
        if photo.template:
            db.execute(
                "INSERT INTO templates VALUES (?, ?, ?, ?, ?)",
                [photo_row_id, person_row_id, *photo.template.to_columns()],
            )
    return True


def _decode_template(quality: object, embedding: object, occluded: object) -> Template | None:
    """Decode a template from its columns. Return None if it is missing or corrupt, and so must be recomputed."""
    if isinstance(quality, float) and 0 <= quality <= 1 and isinstance(embedding, bytes) and not len(embedding) % 4:
        vector = np.frombuffer(embedding, "<f4")
        if np.isfinite(vector).all() and abs(np.linalg.norm(vector.astype(float)) - 1) < _NORM_TOLERANCE:
            if occluded is None:
                return Template(quality, vector)
            if isinstance(occluded, bytes) and len(occluded) == len(MAJOR_OCCLUSIONS) * len(vector):
                rows = np.frombuffer(occluded, np.int8).reshape(len(MAJOR_OCCLUSIONS), -1)
                return Template(quality, vector, rows.astype(np.float32)) if rows.any(axis=1).all() else None
    return None


def _parse_box(text: str) -> list[int]:
    """Parse [left, top, right, bottom] from the JSON `text`. Return an empty list if it is invalid."""
    try:
        left, top, right, bottom = map(int, json.loads(text))
    except (TypeError, ValueError):
        return []
    return [left, top, right, bottom] if left < right and top < bottom else []
