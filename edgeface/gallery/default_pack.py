"""Selection of the gallery's default pack, which a command uses when it is given no `--pack`."""

from edgeface.common.errors import EdgefaceError
from edgeface.gallery.calibration_file import load_calibration
from edgeface.inference.packs import Pack
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import escape_invalid_bytes


def set_default_pack(gallery: Gallery, pack: Pack) -> None:
    """Make `pack` the gallery's default, provided that it produces the same embeddings and has a valid calibration."""
    if escape_invalid_bytes(pack.reference) != pack.reference:
        raise EdgefaceError(
            f"{escape_invalid_bytes(pack.reference)}: a path with invalid bytes cannot be stored; rename it"
        )
    with gallery.write_transaction():
        gallery.require_compatible_pack(pack)
        load_calibration(pack)  # Without a valid calibration, every search would fail.
        previous_pack = gallery.get_pack_record()
        gallery.record_pack(pack)
        audit.append_record(gallery, "use-pack", pack=pack.name, manifest=pack.reference, was=previous_pack.name)
