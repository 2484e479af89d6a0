"""The configuration of `run`, from its options and its settings file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import tomli
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgeface.common.errors import UsageError, describe_error
from edgeface.common.options import DEFAULT_FPIR, Decoder, Device, check_fpir
from edgeface.common.text_files import read_text
from edgeface.inference.packs import BUILT_IN_PACKS
from edgeface.media.file_discovery import CLIP_SUFFIXES, expand_paths
from edgeface.media.streams.camera import MAX_CAMERAS, Camera

MAX_ACTIVE_SOURCES = 32  # Each active source has a worker process.


class LiveSettings(BaseModel):
    """The settings of `run`, as docs/live.md describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    gallery: Path | None = None
    fpir: float = DEFAULT_FPIR
    publish: str | None = None
    keys: Path | None = None
    metrics: Annotated[int, Field(ge=1, le=65535, strict=True)] | None = None
    pack: str | Path | None = None
    models: Path | None = None
    device: Device = "auto"
    decoder: Decoder = "cpu"
    camera: list[Camera] = []

    @property
    def gallery_path(self) -> Path:
        if not self.gallery:
            raise UsageError("name the gallery, with --gallery or in the settings file")
        return self.gallery


def read_settings(config_path: Path | None, options: Mapping[str, object]) -> LiveSettings:
    """Return the settings in the file at `config_path`, overridden by the values in `options` that are not None."""
    file_values = _read_settings_file(config_path) if config_path else {}
    try:
        settings = LiveSettings.model_validate(
            {**file_values, **{key: value for key, value in options.items() if value is not None}}
        )
    except ValidationError as error:
        raise UsageError(describe_error(error)) from None
    check_fpir(settings.fpir, is_publishing=True)
    return settings


def resolve_cameras(
    settings: LiveSettings, sources: Iterable[str | Path] | Mapping[str, str | Path], upside_down: bool
) -> tuple[list[Camera], list[str]]:
    """Return a uniquely named camera for each source in `settings` and `sources`, and a message per missing file."""
    requested_cameras = list(settings.camera)
    named_sources = sources.items() if isinstance(sources, Mapping) else ((None, source) for source in sources)
    for source_number, (name, source) in enumerate(named_sources, 1):
        try:
            requested_cameras.append(Camera(source=str(source), name=name, upside_down=upside_down))
        except ValidationError as error:
            raise UsageError(f"source {source_number}: {describe_error(error).removeprefix('source: ')}") from None
    cameras, problems = dict[object, Camera](), list[str]()
    for camera in requested_cameras:
        if camera.kind != "file":
            cameras.setdefault((camera.source, camera.name), camera)
            continue
        paths, path_problems = expand_paths([camera.source], CLIP_SUFFIXES)
        problems += path_problems
        for path in paths:
            file_camera = camera.model_copy(update={"source": str(path)})
            cameras.setdefault((path.parent.resolve() / path.name, camera.name), file_camera)
    if (file_count := sum(camera.kind == "file" for camera in cameras.values())) > MAX_ACTIVE_SOURCES:
        raise UsageError(f"`run` plays at most {MAX_ACTIVE_SOURCES} files, not {file_count}; `replay` takes any number")
    if len(cameras) > MAX_CAMERAS:
        raise UsageError(f"`run` takes at most {MAX_CAMERAS} cameras, not {len(cameras)}")
    return list(_assign_unique_names(cameras.values())), problems


def _assign_unique_names(cameras: Iterable[Camera]) -> Iterable[Camera]:
    """Yield `cameras` with a numeric suffix on each repeated label. A repeated explicit name is an error."""
    label_counts = Counter[str]()
    for camera in cameras:
        label_counts[camera.label] += 1
        if label_counts[camera.label] > 1 and camera.name:
            raise UsageError(f"two sources are named {camera.name}")
        suffix = f" ({label_counts[camera.label]})" if label_counts[camera.label] > 1 else ""
        yield camera.model_copy(update={"name": camera.label + suffix})


def _read_settings_file(path: Path) -> dict[str, Any]:
    """Return the values in a settings file, with relative paths resolved against its directory.

    The file is validated separately from the options, so that an error can name it.
    """
    try:
        values = tomli.loads(read_text(path))
        LiveSettings.model_validate(values)
    except (tomli.TOMLDecodeError, RecursionError, ValidationError) as error:
        raise UsageError(f"{path}: {describe_error(error)}") from None
    for table in (values, *values.get("camera", [])):
        for key in {"gallery", "keys", "pack", "models", "source", "ca_file"} & set(table):
            if "://" not in table[key] and not (key == "pack" and table[key] in BUILT_IN_PACKS):
                table[key] = str(path.parent / Path(table[key]).expanduser())
    return values
