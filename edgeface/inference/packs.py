"""Model packs and their manifests, which specify the detector, the embedder, their files and their preprocessing."""

import hashlib
import os
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Literal, TypeAlias

import tomli
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.common.text_files import read_text

BUILT_IN_PACKS = ("sface", "arcface", "dlib")
DEFAULT_PACK = "sface"
Backend: TypeAlias = Literal["cpu", "cuda", "tensorrt"]


class _ManifestTable(BaseModel):
    """A table of a manifest, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Weights(_ManifestTable):
    """A model file's name, checksum, licence and source."""

    file: str
    sha256: str = Field(pattern="^[0-9a-fA-F]{64}$")
    licence: str = "not stated"
    hub: str | None = None  # The file can be downloaded from this Hugging Face repository.
    package: str | None = None  # The file is in the `models` directory of this installed package.


class DetectorSpec(Weights):
    """A manifest's `[detector]` table."""

    kind: Literal["yunet", "hog"]


class EmbedderSpec(Weights):
    """A manifest's `[embedder]` table, which also specifies the preprocessing of aligned crops."""

    kind: Literal["onnx", "dlib"] = "onnx"
    size: int = Field(112, ge=32, le=512)
    # The region is (left, top, side length) within the standard aligned face.
    region: tuple[float, float, PositiveFloat] = (0, 0, 112)
    colour: Literal["rgb", "bgr"] = "rgb"
    mean: float = 0
    std: PositiveFloat = 1
    centre: bool = True  # Use false for a model trained on distances, whose embeddings are not centred on the origin.
    batch: int = Field(1, ge=1, le=256)
    occlusion: bool = False  # If true, sunglasses and masks are detected, and occluded templates are enrolled too.
    tuning: Weights | None = None  # A tuning corrects the weights without moving a high-quality photo's embedding.

    @model_validator(mode="after")
    def _check_field_compatibility(self) -> "EmbedderSpec":
        if self.occlusion and self.region != (0, 0, 112):
            raise ValueError("occlusion needs the standard region, [0, 0, 112]")
        if self.tuning and self.kind != "onnx":
            raise ValueError("only an ONNX embedder can have a tuning")
        return self


class Manifest(_ManifestTable):
    """A pack's TOML file."""

    name: str = Field(pattern=r"^\w[\w.-]{0,63}$")
    calibration: str | None = None
    detector: DetectorSpec
    embedder: EmbedderSpec


@dataclass(frozen=True)
class Pack:
    """A detector, an embedder and their calibration, with the location of their files and the device that runs them."""

    manifest: Manifest
    directory: Path  # This directory contains the manifest, whose file names are relative to it.
    reference: str  # `load_pack` reloads the pack from this built-in name or manifest path.
    models_directory: Path | None  # The user sets this with --models or EDGEFACE_MODELS.
    device: Backend = "cpu"  # `use_device` sets this.

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def holds_gil(self) -> bool:
        """Whether inference holds the global interpreter lock and so blocks other threads, as dlib's models do."""
        return self.device == "cpu" and (self.manifest.detector.kind == "hog" or self.manifest.embedder.kind == "dlib")

    @property
    def weight_files(self) -> list[Weights]:
        embedder = self.manifest.embedder
        return [self.manifest.detector, embedder, *([embedder.tuning] if embedder.tuning else [])]

    @property
    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each weight file, by file name."""
        return {Path(spec.file).name: spec.sha256 for spec in self.weight_files}

    @property
    def tuning_sha256(self) -> str | None:
        """The checksum of the embedder's tuning. A different tuning invalidates a calibration, but not a gallery."""
        return self.manifest.embedder.tuning.sha256.lower() if self.manifest.embedder.tuning else None

    @property
    def fingerprint(self) -> str:
        """A digest that is equal for packs whose embeddings are comparable. It does not depend on the tuning."""
        detector, embedder = self.manifest.detector, self.manifest.embedder
        preprocessing = [float(value) for value in (embedder.size, *embedder.region, embedder.mean, embedder.std)]
        digest_input = f"{detector.sha256} {embedder.sha256} {embedder.colour} {preprocessing}"
        return hashlib.sha256(digest_input.lower().encode()).hexdigest()

    def replace_tuning(self, tuning: Weights | None) -> "Pack":
        """Return a copy of this pack that uses `tuning`. The existing calibration is not valid for the copy."""
        embedder = self.manifest.embedder.model_copy(update={"tuning": tuning})
        return replace(self, manifest=self.manifest.model_copy(update={"embedder": embedder}))


def get_built_in_directory() -> Path:
    """Return the directory of the manifests, calibrations and weights that ship with edgeface."""
    return Path(str(resources.files("edgeface.models")))


def load_pack(reference: str | Path, models_directory: str | Path | None = None) -> Pack:
    """Load the pack at `reference`, which is a built-in pack's name or a manifest's path."""
    if reference in BUILT_IN_PACKS:
        path = get_built_in_directory() / f"{reference}.toml"
    else:
        reference = path = Path(reference).resolve()
        if not path.is_file():
            raise EdgefaceError(f"{path}: no such manifest; the built-in packs are {', '.join(BUILT_IN_PACKS)}")
    try:
        manifest = Manifest.model_validate(tomli.loads(read_text(path)))
    except (tomli.TOMLDecodeError, ValidationError) as error:
        raise EdgefaceError(f"{path}: not a valid pack manifest: {describe_error(error)}") from error
    models_directory = models_directory or os.environ.get("EDGEFACE_MODELS")
    return Pack(
        manifest,
        path.parent,
        str(reference),
        Path(models_directory).expanduser().absolute() if models_directory else None,
    )
