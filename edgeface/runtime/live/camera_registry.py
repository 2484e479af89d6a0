"""The cameras of a live run: those in its options and settings file, and those stored in the gallery."""

import logging
import threading
from collections.abc import Callable, Sequence

from edgeface.common.errors import EdgefaceError
from edgeface.media.streams.camera import MAX_CAMERAS, Camera
from edgeface.runtime.output.event_sink import EventSink

log = logging.getLogger(__name__)


class CameraRegistry:
    """The current set of cameras. It calls `read_configured_cameras` each time that `reload_event` is set."""

    def __init__(
        self,
        configured_cameras: list[Camera],
        read_configured_cameras: Callable[[], list[Camera]],
        reload_event: threading.Event,
        get_gallery_cameras: Callable[[], Sequence[Camera]],
        sink: EventSink,
    ) -> None:
        self._configured_cameras = configured_cameras
        self._read_configured_cameras = read_configured_cameras
        self._reload_event = reload_event
        self._get_gallery_cameras = get_gallery_cameras
        self._sink = sink
        self._gallery_cameras: Sequence[Camera] | None = None

    def poll_cameras(self) -> list[Camera] | None:
        """Return all cameras on the first call and whenever they may have changed, and otherwise None."""
        was_reloaded = self._reload_event.is_set() and self._reload_settings()
        if (gallery_cameras := self._get_gallery_cameras()) == self._gallery_cameras and not was_reloaded:
            return None
        self._gallery_cameras, cameras = gallery_cameras, {camera.label: camera for camera in self._configured_cameras}
        for camera in gallery_cameras:
            if camera.label in cameras or len(cameras) >= MAX_CAMERAS:
                cause = "the settings have one of that name" if camera.label in cameras else f"{MAX_CAMERAS} are listed"
                self._report_error(f"the added camera {camera.label} is left out, because {cause}")
            else:
                cameras[camera.label] = camera
        return list(cameras.values())

    def _reload_settings(self) -> bool:
        """Read the configured cameras again, and return whether that succeeded."""
        self._reload_event.clear()
        try:
            previous_cameras, self._configured_cameras = set(self._configured_cameras), self._read_configured_cameras()
        except EdgefaceError as error:
            self._report_error(f"the settings were not reloaded, and the cameras stay as they were: {error}")
            return False
        added_labels, removed_labels = (
            sorted(camera.label for camera in cameras)
            for cameras in (
                set(self._configured_cameras) - previous_cameras,
                previous_cameras - set(self._configured_cameras),
            )
        )
        log.info("Reloaded the settings: %d cameras added, %d removed", len(added_labels), len(removed_labels))
        if added_labels or removed_labels:
            self._sink.write_audit_record("camera", added=added_labels, removed=removed_labels, by="reload")
        return True

    def _report_error(self, detail: str) -> None:
        log.error("%s", detail)
        self._sink.send_service_status("degraded", detail)
