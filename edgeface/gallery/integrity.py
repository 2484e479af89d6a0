"""Read-only checks of a gallery for corruption and for photos that may be mislabelled."""

import logging
import re
from collections import Counter
from dataclasses import astuple, dataclass
from typing import get_args

from edgeface.common.errors import InputError, UsageError
from edgeface.common.parallel import map_inputs
from edgeface.gallery.admission import find_suspected_mislabels, load_screening_calibration
from edgeface.gallery.extraction import detect_stored_subject
from edgeface.gallery.people import PHOTO_ID_LENGTH, describe_hold_cause, list_people
from edgeface.gallery.stored_photos import HoldCause, StoredPhoto, get_photo_owners, iter_stored_photos
from edgeface.inference.packs import Pack
from edgeface.inference.weights import find_local_weights
from edgeface.media.images import decode_photo
from edgeface.storage.database import Gallery
from edgeface.storage.validation import validate_name, validate_terms
from edgeface.vision.detectors import load_detector
from edgeface.vision.face_finder import FaceFinder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GalleryCheckResult:
    """The result of `gallery check`: the gallery's size and its problems."""

    people: int
    photos: int
    expired: int  # Number of people who have expired.
    format: int
    pack: str
    problems: list[str]  # One message per integrity error, and per photo that needs review.


def check_gallery(gallery: Gallery, pack: Pack) -> GalleryCheckResult:
    """Report corruption, photos that are not in use or not upright, and photos in use that would now be held."""
    problems, people = find_integrity_errors(gallery), list_people(gallery)
    rotated_hashes = set() if problems else _find_rotated_photos(gallery, pack)
    calibration = None if problems else load_screening_calibration(pack)
    mislabels = find_suspected_mislabels(gallery, calibration, recheck=True) if calibration else {}
    if gallery.select("SELECT erasing FROM gallery WHERE erasing"):
        problems.append("a removal has not finished erasing its traces; run `edgeface gallery compact`")
    for person in people:
        for photo in person.photos:
            if photo.sha256 in rotated_hashes:
                problems.append(
                    f"{person.name}, photo {photo.id}: upside down or on its side, so it cannot match them; "
                    "`edgeface gallery rebuild` turns it"
                )
            elif photo.obstacle:
                problems.append(f"{person.name}, photo {photo.id}: not matched, because {photo.obstacle}")
            elif mislabel := mislabels.get(photo.sha256):
                reason = describe_hold_cause(mislabel.cause, mislabel.similar_person)
                problems.append(f"{person.name}, photo {photo.id}: in use, though {reason}; accept it or remove it")
    photo_count, expired_count = sum(len(person.photos) for person in people), sum(person.expired for person in people)
    return GalleryCheckResult(
        len(people), photo_count, expired_count, gallery.get_format_version(), pack.name, problems
    )


def find_integrity_errors(gallery: Gallery) -> list[str]:
    """Return a message for each error in the database structure, a stored photo or a template."""
    with gallery.transaction() as db:
        if errors := [error for (error,) in db.execute("PRAGMA integrity_check(10)") if error != "ok"]:
            return errors
        orphan_counts = Counter(row[0] for row in db.execute("PRAGMA foreign_key_check"))
    errors = [
        f"{count} rows of `{table}` belong to a person or photo that is gone" for table, count in orphan_counts.items()
    ]
    inconsistent_count = gallery.select(
        "SELECT count(*) FROM photos LEFT JOIN intake ON intake.photo = id LEFT JOIN templates ON templates.photo = id"
        " WHERE intake.photo IS NULL OR templates.person != photos.person"
    )[0][0]
    if inconsistent_count:
        errors.append(f"{inconsistent_count} photos have no `intake` row, or a template under another person")
    embedding_sizes = dict(gallery.select("SELECT sha256, length(embedding) FROM templates JOIN photos ON id = photo"))
    most_common_size = max(size_counts := Counter(embedding_sizes.values()), key=size_counts.__getitem__, default=None)
    for photo in iter_stored_photos(gallery, list(get_photo_owners(gallery))):
        error = _find_photo_error(photo)
        if photo.sha256 in embedding_sizes and (
            not photo.template or embedding_sizes[photo.sha256] != most_common_size
        ):
            error = error or "its template is damaged; `edgeface gallery rebuild` makes it again"
        if error:
            errors.append(f"{photo.person}, photo {photo.sha256[:PHOTO_ID_LENGTH]}: {error}")
    return errors


def _find_rotated_photos(gallery: Gallery, pack: Pack) -> set[str]:
    """Return the SHA-256s of the photos that a rebuild would rotate upright.

    A check downloads nothing, so the result is empty if the detector's weights are not available locally.
    """
    if not find_local_weights(pack, pack.manifest.detector):
        log.warning("The %s pack's detector was not found, so photos are not checked for being upright.", pack.name)
        return set()
    finder = FaceFinder(load_detector(pack))

    def count_quarter_turns(photo: StoredPhoto) -> tuple[str, int]:
        subject = detect_stored_subject(photo, finder)
        return photo.sha256, subject.quarter_turns if subject else 0

    photos = iter_stored_photos(gallery, list(get_photo_owners(gallery)))
    return {sha256 for sha256, quarter_turns in map_inputs(count_quarter_turns, photos, [], None) if quarter_turns}


def _find_photo_error(photo: StoredPhoto) -> str | None:
    """Return a message about the first invalid field of `photo`, or None if it is valid."""
    try:
        if not re.fullmatch("[0-9a-f]{64}", photo.sha256) or photo.hold_cause not in (None, *get_args(HoldCause)):
            return "its record is damaged"
        if photo.uid is not None and not re.fullmatch("[0-9a-f]{16}", photo.uid):
            return "its person's id is damaged"
        if validate_name(photo.person) != photo.person or validate_terms(*astuple(photo.terms)) != photo.terms:
            return "its person's name or terms are not in their stored form"
        decode_photo(photo.region_jpeg)
    except (InputError, UsageError, TypeError) as error:
        return str(error)
    return None if photo.box else "its box is damaged"
