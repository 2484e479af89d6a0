"""Lookup, download and checksum verification of a pack's model files."""

import logging
import shutil
from concurrent.futures import Future
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Thread

import numpy as np

from edgeface.common.arrays import Array
from edgeface.common.checksum import compute_sha256
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.inference.packs import Pack, Weights, get_built_in_directory

HUB_TIMEOUT_SECONDS = 5
_MAX_ETAG_TIMEOUT_SECONDS = 86_400

log = logging.getLogger(__name__)


class ModelUnavailableError(EdgefaceError):
    """A model file is not on this machine and cannot be downloaded."""


def find_local_weights(pack: Pack, weights: Weights) -> Path | None:
    """Return the verified path of `weights` on this machine, or None. This makes no network request."""
    directories = [
        pack.directory,
        *([pack.models_directory] if pack.models_directory else []),
        get_built_in_directory(),
    ]
    # The package is not imported, because face_recognition_models needs pkg_resources, which current setuptools lacks.
    if weights.package and (spec := find_spec(weights.package)) and spec.origin:
        directories.append(Path(spec.origin).parent / "models")
    for directory in directories:
        if (directory / weights.file).is_file():
            return _verify_checksum(directory / weights.file, weights)
    if weights.hub:
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached_path := try_to_load_from_cache(weights.hub, weights.file), str):
            return _verify_checksum(Path(cached_path), weights)
    return None


def fetch_weights(pack: Pack, weights: Weights) -> Path:
    """Return the verified path of `weights`, downloading the file if it is not on this machine."""
    if path := find_local_weights(pack, weights):
        return path
    cause = f"it is not in {pack.models_directory}" if pack.models_directory else "no models directory is set"
    remedies = [f"put {weights.file} in a directory, and name that with --models or EDGEFACE_MODELS"]
    if weights.hub:
        try:
            return _verify_checksum(_download_from_hub(weights.hub, weights.file), weights)
        except EdgefaceError:
            raise
        except Exception as error:  # The hub client also raises the exceptions of its HTTP library.
            cause += f", and the download failed ({describe_error(error).partition(chr(10))[0] or 'no response'})"
            remedies.append(f"try again where https://huggingface.co/{weights.hub} can be reached")
    remedies.append("enrol with --pack dlib, which needs no download but is slower and misses more")
    raise ModelUnavailableError(
        f"the {pack.name} pack needs {weights.file}: {cause}. You can:"
        + "".join(f"\n  - {remedy}" for remedy in remedies)
    )


def fetch_tuning(pack: Pack) -> Path | None:
    """Return the verified path of the embedder's tuning file, or None if `pack` has no tuning."""
    tuning = pack.manifest.embedder.tuning
    return fetch_weights(pack, tuning) if tuning else None


def export_weights(pack: Pack, weights: Weights, output_directory: Path, mode: int = 0o666) -> None:
    """Copy the verified file of `weights` to `output_directory`, for transfer to an offline machine."""
    source, target = fetch_weights(pack, weights), output_directory / Path(weights.file).name
    if target.exists():
        _verify_checksum(target, weights)  # A different file of the same name raises, and is not overwritten.
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    (temporary_path := target.with_name(f"{target.name}.part")).unlink(missing_ok=True)
    temporary_path.touch(mode, exist_ok=False)
    shutil.copyfile(source, temporary_path)
    temporary_path.replace(target)


def _download_from_hub(repository: str, file_name: str) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Some mirrors have users set this to decades, which overflows the HTTP client's poll timeout.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)

    # The client retries for minutes, and its timeouts exclude DNS lookup, so one request with a deadline comes first.
    metadata_future: Future[object] = Future()

    def request_metadata() -> None:
        try:
            metadata_future.set_result(
                get_hf_file_metadata(hf_hub_url(repository, file_name), timeout=HUB_TIMEOUT_SECONDS)
            )
        except Exception as error:
            metadata_future.set_exception(error)

    Thread(target=request_metadata, daemon=True).start()
    metadata_future.result(HUB_TIMEOUT_SECONDS)
    log.info("Downloading %s from %s", file_name, repository)
    return Path(hf_hub_download(repository, file_name))


def _verify_checksum(path: Path, weights: Weights) -> Path:
    """Return `path`, or raise `EdgefaceError` if its SHA-256 differs from `weights.sha256`."""
    if (actual_sha256 := compute_sha256(path)) != weights.sha256.lower():
        raise EdgefaceError(
            f"{path}: SHA-256 is {actual_sha256}, but the pack expects {weights.sha256}; "
            "the file is damaged or another model"
        )
    return path


@cache
def load_built_in_arrays(file_name: str) -> dict[str, Array]:
    """Return the float32 weights of a small network that ships with edgeface as the .npz file `file_name`."""
    with np.load(get_built_in_directory() / file_name) as arrays:
        return {key: array.astype(np.float32) for key, array in arrays.items()}
