"""Views for the cameras page, on which an administrator adds and removes cameras."""

from starlette.responses import Response

from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.console.context import RequestContext
from edgeface.gallery import cameras


def render_cameras_page(context: RequestContext) -> Response:
    address_by_label = {camera.label: camera.address for camera in cameras.load_cameras(context.gallery)}
    return context.render_page(
        "cameras.html", "/cameras", endpoint=context.console.camera_monitor.endpoint, added=address_by_label
    )


def add_camera(context: RequestContext) -> Response:
    """Add a network camera. The submitted URL is never echoed, because it may contain a password."""
    if "://" not in (source := context.get_field("source").strip()):
        raise UsageError("give an address such as rtsp://host/path; devices and pipes are added with the command")
    flags = {flag: bool(context.get_field(flag)) for flag in ("upside_down", "always_on")}
    camera = cameras.parse_camera({"name": context.get_field("name").strip() or None, "source": source, **flags})
    heartbeat = context.console.camera_monitor.get_status().heartbeat
    stored_labels = {stored_camera.label for stored_camera in cameras.load_cameras(context.gallery)}
    if heartbeat and camera.label in {health.source for health in heartbeat.sources} - stored_labels:
        raise EdgefaceError(f"the live service has a camera named {camera.label} already")
    cameras.add_camera(context.gallery, camera)
    return context.redirect("/cameras", f"Added {camera.label}.")


def remove_camera(context: RequestContext) -> Response:
    cameras.remove_camera(context.gallery, name := context.get_field("name"))
    return context.redirect("/cameras", f"Removed {name}.")
