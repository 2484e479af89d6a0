"""Admission of stored photos to matching. A photo is `unchecked`, and is never matched, until it has been screened."""

import logging
from collections.abc import Collection

import numpy as np

from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.mislabels import MislabelDetector, SuspectedMislabel
from edgeface.gallery.terms import apply_pending_terms, supersede_pending_terms
from edgeface.inference.packs import Pack
from edgeface.recognition.calibration import Calibration
from edgeface.storage.database import Gallery

log = logging.getLogger(__name__)


def load_screening_calibration(pack: Pack) -> Calibration | None:
    """Load the calibration for mislabel detection, or warn and return None: an uncalibrated `pack` may still enrol."""
    if pack.manifest.calibration:
        return load_calibration(pack)
    log.warning("The %s pack has no calibration, so photos are not checked for wrong names.", pack.name)
    return None


def admit_photos(
    gallery: Gallery, pack: Pack, calibration: Calibration | None, hashes: Collection[str], prescreened: bool = False
) -> None:
    """Admit each unchecked photo in `hashes` to matching, or hold it if it may be mislabelled.

    If `prescreened`, the photos passed the checks in another gallery, so they are compared only with those in use here.
    """
    while True:
        with gallery.transaction():
            gallery.require_compatible_pack(pack)
            revision = gallery.get_revision()
            unchecked_rows = gallery.select(
                "SELECT sha256 FROM photos JOIN intake ON photo = id WHERE held = 'unchecked'"
            )
        if not (pending_hashes := [sha256 for (sha256,) in unchecked_rows if sha256 in hashes]):
            return
        mislabels = (
            find_suspected_mislabels(gallery, calibration, set(pending_hashes) if prescreened else None)
            if calibration
            else {}
        )
        # The comparison runs without the write lock, so its result is valid only if the revision is unchanged.
        with gallery.transaction("IMMEDIATE"):
            if gallery.get_revision() == revision:
                with gallery.write_transaction(revision_increment=len(pending_hashes)) as db:
                    db.executemany(
                        "UPDATE intake SET held = ?, rival = (SELECT id FROM people WHERE name = ?)"
                        " WHERE photo = (SELECT id FROM photos WHERE sha256 = ?)",
                        ((*_to_intake_columns(mislabels.get(sha256)), sha256) for sha256 in pending_hashes),
                    )
                    for name, terms in apply_pending_terms(
                        gallery, [sha256 for sha256 in pending_hashes if sha256 not in mislabels]
                    ).items():
                        supersede_pending_terms(gallery, name, terms)
                return


def find_suspected_mislabels(
    gallery: Gallery, calibration: Calibration, prescreened_hashes: Collection[str] | None = None, recheck: bool = False
) -> dict[str, SuspectedMislabel]:
    """Return the photos that are not in use and may be mislabelled, keyed by SHA-256.

    With `recheck`, check the photos in use instead, as if all were new. With `prescreened_hashes`, check only those
    photos, and only against the photos in use.
    """
    rows = gallery.select(
        "SELECT sha256, name, quality, embedding, held IS NULL, accepted IS NOT NULL FROM templates"
        " JOIN intake USING (photo) JOIN photos ON photos.id = photo JOIN people ON people.id = photos.person"
        " ORDER BY photo"
    )
    if recheck or prescreened_hashes is not None:
        rows = [row for row in rows if row[4] or row[0] in (prescreened_hashes or ())]
    if not rows:
        return {}
    hashes, people, qualities, embeddings, in_use_flags, accepted_flags = zip(*rows, strict=True)
    trusted_mask = np.zeros(len(rows), bool) if recheck else np.array(in_use_flags, bool)
    detector = MislabelDetector(
        people, np.array(qualities), gallery.decode_embeddings(embeddings), trusted_mask, calibration
    )
    mislabels = detector.find_mislabels(prescreened_hashes is not None)
    if recheck:
        # A user has already reviewed each accepted photo, and the person whom it resembles.
        reviewed_people = {person for person, is_accepted in zip(people, accepted_flags, strict=True) if is_accepted}
        mislabels = {
            row: mislabel
            for row, mislabel in mislabels.items()
            if not accepted_flags[row] and (mislabel.similar_person or people[row]) not in reviewed_people
        }
    return {hashes[row]: mislabel for row, mislabel in mislabels.items()}


def _to_intake_columns(mislabel: SuspectedMislabel | None) -> tuple[str | None, str | None]:
    return (mislabel.cause, mislabel.similar_person) if mislabel else (None, None)
