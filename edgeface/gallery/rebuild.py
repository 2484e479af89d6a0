"""Recomputation of a gallery's templates from its stored face regions."""

import json
from dataclasses import dataclass, replace

from edgeface.common.errors import EdgefaceError
from edgeface.common.parallel import ProgressCallback
from edgeface.gallery.admission import admit_photos
from edgeface.gallery.calibration_file import load_calibration
from edgeface.gallery.extraction import TemplateExtractor
from edgeface.gallery.people import list_people
from edgeface.gallery.stored_photos import StoredPhoto, Template, get_photo_owners, iter_stored_photos
from edgeface.inference.packs import Pack
from edgeface.storage import audit
from edgeface.storage.database import Gallery, PackRecord


@dataclass(frozen=True)
class RebuildResult:
    """The result of rebuilding a gallery's templates."""

    photos: int  # Number of photos that have a template.
    pack: str
    problems: list[str]  # One message per photo that has no template, or is held after it was rotated upright.
    turned: int = 0  # Number of photos that were stored sideways or upside down.


def rebuild_templates(
    gallery: Gallery, extractor: TemplateExtractor, progress: ProgressCallback | None = None
) -> RebuildResult:
    """Switch `gallery` to the pack of `extractor`, and replace all templates in one final transaction.

    If the pack has the same models, only missing, corrupt and incomplete templates are recomputed.
    """
    pack, new_templates, rotated_photos = extractor.pack, dict[str, Template | None](), list[StoredPhoto]()
    calibration = load_calibration(pack)  # Without a valid calibration, the rebuilt gallery could not be searched.
    previous_pack, fallback_templates = gallery.get_pack_record(), dict[str, Template]()

    def clear_stale_template(photo: StoredPhoto) -> StoredPhoto:
        """Return `photo`, without its template if that must be recomputed."""
        if photo.template and previous_pack.fingerprint == pack.fingerprint:
            if photo.template.occluded is not None or not pack.manifest.embedder.occlusion:
                return photo
            fallback_templates[photo.sha256] = photo.template  # This template is kept if extraction fails.
        return replace(photo, template=None)

    while True:
        with gallery.transaction("IMMEDIATE"):
            gallery.require_compatible_pack(previous_pack)
            # After the first iteration, `hashes` has only the photos that were enrolled concurrently.
            if not (hashes := [sha256 for sha256 in get_photo_owners(gallery) if sha256 not in new_templates]):
                _replace_templates(gallery, pack, new_templates)
                # If the pack is unchanged, a default pack that was selected concurrently is preserved.
                if PackRecord(pack.name, pack.reference, pack.fingerprint) != previous_pack:
                    gallery.record_pack(pack)
                _store_rotated_photos(gallery, rotated_photos)
                admit_photos(gallery, pack, calibration, {photo.sha256 for photo in rotated_photos})
                break
        for photo in extractor.extract_all(
            map(clear_stale_template, iter_stored_photos(gallery, hashes)), len(hashes), [], progress
        ):
            new_templates[photo.sha256] = photo.template or (
                None if photo.rotated else fallback_templates.get(photo.sha256)
            )
            if photo.rotated:
                rotated_photos.append(photo)
        if unreadable_hashes := [
            sha256 for sha256 in get_photo_owners(gallery).keys() & set(hashes) if sha256 not in new_templates
        ]:
            raise EdgefaceError(
                f"{gallery.path}: photo {unreadable_hashes[0]} cannot be read; see `edgeface gallery check`"
            )
    photos = [(person, photo) for person in list_people(gallery) for photo in person.photos]
    rotated_hashes = {photo.sha256 for photo in rotated_photos}
    problems = [
        f"{person.name}, photo {photo.id}: kept but not matched, because {photo.obstacle}"
        for person, photo in photos
        if photo.quality is None or (photo.held and photo.sha256 in rotated_hashes)
    ]
    return RebuildResult(
        sum(photo.quality is not None for _, photo in photos), pack.name, problems, len(rotated_photos)
    )


def _store_rotated_photos(gallery: Gallery, photos: list[StoredPhoto]) -> None:
    """Store the upright regions of `photos`, and mark them for mislabel detection unless a user has accepted them."""
    with gallery.write_transaction(revision_increment=0) as db:
        for photo in photos:
            parameters = [photo.region_jpeg, json.dumps(photo.box), photo.sha256]
            db.execute("UPDATE photos SET region = ?, box = ? WHERE sha256 = ?", parameters)
            db.execute(
                "UPDATE intake SET held = 'unchecked', rival = NULL"
                " WHERE accepted IS NULL AND photo = (SELECT id FROM photos WHERE sha256 = ?)",
                [photo.sha256],
            )


def _replace_templates(gallery: Gallery, pack: Pack, new_templates: dict[str, Template | None]) -> None:
    if new_templates and not any(new_templates.values()):
        raise EdgefaceError(f"{gallery.path}: the {pack.name} pack finds no usable face in it, so nothing was changed")
    with gallery.write_transaction() as db:
        db.execute("DELETE FROM templates")
        db.executemany(
            "INSERT INTO templates SELECT id, person, ?, ?, ? FROM photos WHERE sha256 = ?",
            ((*template.to_columns(), sha256) for sha256, template in new_templates.items() if template),
        )
        audit.append_record(gallery, "rebuild", pack=pack.name)
