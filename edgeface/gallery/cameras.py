"""Storage of the cameras added with `edgeface cameras` or in the console. `run` loads them from the gallery."""

from collections.abc import Mapping

from pydantic import ValidationError

from edgeface.common.errors import EdgefaceError, UsageError, describe_error
from edgeface.media.streams.camera import MAX_CAMERAS, Camera
from edgeface.storage import audit
from edgeface.storage.database import Gallery
from edgeface.storage.validation import escape_invalid_bytes


def parse_camera(settings: Mapping[str, object]) -> Camera:
    """Validate user-supplied `settings` as a live camera. Error messages never include the address."""
    try:
        camera = Camera.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise UsageError(describe_error(error)) from None
    if not camera.name or camera.kind == "file":
        raise UsageError("a camera needs a name and an address, a device or a named pipe; `replay` searches files")
    return camera


def load_cameras(gallery: Gallery) -> list[Camera]:
    """Return the stored cameras, sorted by name."""
    try:
        return [
            Camera.model_validate_json(settings_json)
            for (settings_json,) in gallery.select("SELECT settings FROM cameras ORDER BY name")
        ]
    except ValidationError as error:
        raise EdgefaceError(f"{gallery.path}: its list of cameras is damaged: {describe_error(error)}") from None


def get_cameras_version(gallery: Gallery) -> object:
    """Return a cheap token that changes whenever the result of `load_cameras` does, even in a restored gallery."""
    return gallery.select("SELECT hash FROM audit WHERE action = 'camera' ORDER BY id DESC LIMIT 1")


def add_camera(gallery: Gallery, camera: Camera) -> None:
    """Store `camera`. Raise EdgefaceError if its name is in use or there are MAX_CAMERAS already."""
    with gallery.write_transaction(revision_increment=0) as db:
        if gallery.select("SELECT 1 FROM cameras WHERE name = ?", camera.name):
            raise EdgefaceError(f"there is a camera named {camera.name} already; remove it first")
        if gallery.select("SELECT count(*) FROM cameras")[0][0] >= MAX_CAMERAS:
            raise EdgefaceError(f"at most {MAX_CAMERAS} cameras can be listed")
        db.execute("INSERT INTO cameras VALUES (?, ?)", [camera.name, camera.model_dump_json(exclude_defaults=True)])
        audit.append_record(gallery, "camera", added=[camera.name], address=camera.address)


def remove_camera(gallery: Gallery, name: str) -> None:
    """Delete the stored camera called `name`. Raise EdgefaceError if there is none."""
    with gallery.write_transaction(revision_increment=0) as db:
        if not db.execute("DELETE FROM cameras WHERE name = ?", [escape_invalid_bytes(name)]).rowcount:
            raise EdgefaceError(
                f"no camera was added as {name!r}; one from a settings file is removed there, followed by a reload"
            )
        audit.append_record(gallery, "camera", removed=[name])
