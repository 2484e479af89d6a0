"""The sequence of diagnostic checks. No check downloads anything or reports who is enrolled."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Decoder, Device
from edgeface.doctor.check_result import CheckResult, CheckState, redact_paths, run_check
from edgeface.doctor.system_checks import REINSTALL_REMEDY, check_machine
from edgeface.inference.gpu import NotInstalledError
from edgeface.inference.packs import DEFAULT_PACK, Backend, Pack, Weights, load_pack
from edgeface.inference.weights import find_local_weights

_BUG_REPORT_REMEDY = "If nothing above explains it, report it with this output"


def run_diagnostics(
    gallery: Path | None = None, pack: str | None = None, models: Path | None = None, device: Device = "auto"
) -> Iterator[CheckResult]:
    """Yield each check's redacted result as it completes. A missing GPU backend fails only if `device` names it."""
    return (redact_paths(result, gallery) for result in _iter_check_results(gallery, pack, models, device))


def _iter_check_results(
    gallery_path: Path | None, pack_reference: str | None, models_directory: Path | None, device: Device
) -> Iterator[CheckResult]:
    """Run the checks in order, skipping those whose prerequisites failed."""
    passed_subjects = set()
    for result in check_machine(device):
        if result.state == "ok":
            passed_subjects.add(result.subject)
        yield result
    if "libraries" not in passed_subjects:
        return
    yield run_check(
        "video speed",
        partial(_check_decoding_speed, ["cpu", "nvdec"] if "nvdec" in passed_subjects else ["cpu"]),
        _BUG_REPORT_REMEDY,
    )

    packs: list[Pack] = []  # The gallery check or the pack check appends the pack that the later checks use.
    if gallery_path:
        yield run_check(
            "gallery",
            partial(_check_gallery, gallery_path, pack_reference, models_directory, packs),
            "See docs/gallery.md",
        )
    else:
        yield CheckResult("gallery", "absent", "none was named", "Check one with --gallery")
    is_pack_required = bool(packs or pack_reference)
    if not packs:
        yield run_check(
            "pack", partial(_check_pack, pack_reference or DEFAULT_PACK, models_directory, packs), "See docs/models.md"
        )
        if not packs:
            return
    pack = packs[0]
    weights_results = [
        run_check(
            role,
            partial(_check_weights, pack, weights),
            "Replace the file with a good copy",
            is_required=is_pack_required,
        )
        for role, weights in (("detector", pack.manifest.detector), ("embedder", pack.manifest.embedder))
    ]
    yield from weights_results
    yield run_check("calibration", partial(_check_calibration, pack))
    if all(result.state == "ok" for result in weights_results):
        yield from _check_backends(pack, device)
        return
    state: CheckState = "absent" if device in ("auto", "cpu") else "failed"
    yield CheckResult("device", state, f"{pack.name} cannot be tried without its model files")
    yield from _check_backends(load_pack("dlib"), "cpu")  # The dlib pack is always installed, so it can be benchmarked.


def _check_backends(pack: Pack, device: Device) -> Iterator[CheckResult]:
    """Compare each GPU backend that `device` allows with the CPU, then benchmark every usable backend."""
    from edgeface.inference.devices import GPU_BACKENDS

    usable_backends: list[Backend] = []
    for backend in GPU_BACKENDS:
        if device in ("auto", backend):
            yield (
                result := run_check(
                    backend,
                    partial(_compare_with_cpu, pack, backend),
                    _BUG_REPORT_REMEDY,
                    is_required=device == backend,
                )
            )
            if result.state == "ok":
                usable_backends.append(backend)
    usable_backends.append("cpu")
    for backend in usable_backends:
        yield run_check(
            f"{backend} speed", partial(_check_model_speed, replace(pack, device=backend)), REINSTALL_REMEDY
        )
    if device == "auto":
        yield CheckResult("device", "ok", f"--device auto uses {usable_backends[0]}")


def _check_gallery(path: Path, pack_reference: str | None, models_directory: Path | None, packs: list[Pack]) -> str:
    """Open the gallery at `path`, append its pack to `packs`, and return a summary of its contents."""
    from edgeface.storage.database import Gallery

    with closing(Gallery(path)) as gallery:
        packs.append(pack := gallery.resolve_pack(pack_reference, models_directory))
        templates = gallery.load_templates()
    if not templates.person_names:
        raise EdgefaceError("nobody can be matched; see `edgeface gallery list`, or add people with `edgeface enroll`")
    counts = f"people {len(set(templates.person_names)):,}, photos {len(templates.person_names):,}"
    return f"{counts}, revision {templates.revision}, pack {pack.name}"


def _check_pack(pack_reference: str, models_directory: Path | None, packs: list[Pack]) -> str:
    """Load the pack, append it to `packs`, and return its name."""
    packs.append(load_pack(pack_reference, models_directory))
    return packs[-1].name


def _check_weights(pack: Pack, weights: Weights) -> str:
    """Verify that the `weights` file is on this machine and has the expected SHA-256."""
    if not find_local_weights(pack, weights):
        remedy_prefix = f"Run `edgeface models fetch --pack {pack.reference}`, or put" if weights.hub else "Put"
        raise NotInstalledError(
            f"{weights.file} is not on this machine",
            f"{remedy_prefix} it in the directory that --models or EDGEFACE_MODELS names",
        )
    return f"{weights.file}, SHA-256 verified"


def _check_calibration(pack: Pack) -> str:
    from edgeface.gallery.calibration_file import load_calibration

    return f"fitted on {load_calibration(pack).people:,} people"


def _compare_with_cpu(pack: Pack, backend: Backend) -> str:
    """Start `backend`, and report the lowest cosine similarity between each model's outputs and the CPU's."""
    from edgeface.inference.devices import find_gpu_for_pack, start_backend
    from edgeface.inference.gpu_libraries import describe_backend

    cosines = start_backend(pack, backend, gpu := find_gpu_for_pack(pack))
    agreement = ", ".join(f"{role} {cosine:.6f}" for role, cosine in cosines.items())
    return f"{describe_backend(backend, gpu)}; lowest cosine to the CPU: {agreement}"


def _check_decoding_speed(decoders: list[Decoder]) -> str:
    from edgeface.doctor.stage_benchmarks import benchmark_decoding

    return f"1080p H.264, one thread: {benchmark_decoding(decoders)}"


def _check_model_speed(pack: Pack) -> str:
    from edgeface.doctor.stage_benchmarks import benchmark_models

    return f"{pack.name}: {benchmark_models(pack)}"
