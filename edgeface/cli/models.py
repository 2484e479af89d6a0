"""The commands for models and devices."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from edgeface.cli.options import ModelsOption
from edgeface.cli.terminal import escape_text, exit_if_problems, get_output_console
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.common.options import Device

app = typer.Typer()


@app.command("models")
def manage_models(
    action: Annotated[
        Literal["list", "fetch", "build"],
        typer.Argument(help="fetch downloads what is missing; build makes TensorRT engines for this GPU."),
    ] = "list",
    pack: Annotated[str | None, typer.Option(help="One pack or manifest; to fetch or build, sface by default.")] = None,
    models: ModelsOption = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help="With fetch: also copy the files there.")] = None,
) -> None:
    """List the packs and verify their files, download one, or build its engines."""
    from edgeface.cli.tables import create_table
    from edgeface.inference.packs import BUILT_IN_PACKS, DEFAULT_PACK, load_pack
    from edgeface.inference.weights import export_weights, fetch_weights, find_local_weights

    if to and action != "fetch":
        raise UsageError("--to goes with `edgeface models fetch`")
    if action == "build":
        _build_engines(pack or DEFAULT_PACK, models)
        return
    table, problems = create_table("Pack", "File", "Licence", "State"), []
    for pack_reference in [pack] if pack else [DEFAULT_PACK] if action == "fetch" else BUILT_IN_PACKS:
        selected_pack = load_pack(pack_reference, models)
        for weights in (selected_pack.manifest.detector, selected_pack.manifest.embedder):
            if to:
                export_weights(selected_pack, weights, to)
            elif action == "fetch":
                fetch_weights(selected_pack, weights)
            try:
                missing_state = "downloads on first use" if weights.hub else "missing: add it to --models"
                state = "verified" if find_local_weights(selected_pack, weights) else missing_state
            except EdgefaceError as error:
                state = "wrong SHA-256"
                problems.append(str(error))
            table.add_row(*map(escape_text, (selected_pack.name, weights.file, weights.licence, state)))
    get_output_console().print(table)
    exit_if_problems(list(dict.fromkeys(problems)))


@app.command()
def doctor(
    gallery: Annotated[Path | None, typer.Option(help="A gallery to check as well.")] = None,
    pack: Annotated[str | None, typer.Option(help="A pack or manifest; by default the gallery's, or sface.")] = None,
    models: ModelsOption = None,
    device: Annotated[Device, typer.Option(help="Check only this one, and fail if it is missing.")] = "auto",
) -> None:
    """Check the installation, time each stage, and suggest a fix for each failure."""
    from edgeface.doctor.diagnostics import run_diagnostics

    console, failed_checks, printed_remedies = get_output_console(), [], set()
    for check_result in run_diagnostics(gallery, pack, models, device):
        style = {"ok": "green", "absent": "dim", "failed": "bold red"}[check_result.state]
        line = escape_text(f"{check_result.state:7}", style) + escape_text(
            f"{check_result.subject:15}{check_result.detail}"
        )
        console.print(line, soft_wrap=True)
        if check_result.remedy and check_result.remedy not in printed_remedies:
            printed_remedies.add(check_result.remedy)
            console.print(escape_text(f"{'':22}{check_result.remedy}."), soft_wrap=True)
        if check_result.state == "failed":
            failed_checks.append(check_result.subject)
    exit_if_problems([f"these checks failed: {', '.join(failed_checks)}"] if failed_checks else [])


def _build_engines(reference: str, models_directory: Path | None) -> None:
    """Build a pack's TensorRT engines, and print each model's minimum cosine similarity to the CPU."""
    from edgeface.cli.tables import create_table
    from edgeface.inference.devices import find_gpu_for_pack, start_backend
    from edgeface.inference.packs import load_pack
    from edgeface.inference.trt_engine_cache import get_engine_cache_directory

    pack = load_pack(reference, models_directory)
    cosine_by_role = start_backend(pack, "tensorrt", gpu := find_gpu_for_pack(pack))
    table = create_table("Pack", "Model", "GPU", "Lowest cosine to the CPU")
    for role, cosine in cosine_by_role.items():
        table.add_row(*map(escape_text, (pack.name, role, gpu.name, f"{cosine:.6f}")))
    get_output_console().print(table)
    get_output_console().print(escape_text(f"The engines are in {get_engine_cache_directory()}."), soft_wrap=True)
