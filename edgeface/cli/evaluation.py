"""The commands for evaluation, calibration and adaptation."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import edgeface
from edgeface.cli.options import DeviceOption, ModelsOption
from edgeface.cli.terminal import escape_text, exit_if_problems, get_output_console, log_error, show_progress_bar
from edgeface.common.errors import EdgefaceError, UsageError
from edgeface.common.options import DEFAULT_FINETUNE_STEPS, DEFAULT_FPIR, Device, Loss
from edgeface.evaluation.studies.options import (
    BASELINES,
    COVARIATES,
    DEFAULT_CMC_PROBES,
    DEFAULT_GALLERY_SIZE,
    DEFAULT_SENSITIVITY_PEOPLE,
    DEFAULT_SENSITIVITY_STEP,
)

if TYPE_CHECKING:
    from edgeface.api.evaluation import StudyOptions
    from edgeface.evaluation.studies.study import EvaluationResult

EXIT_PARTIAL_SUCCESS = 3  # This exit status means that a pack was written, but some inputs were unusable.
_NO_PACK_WRITTEN_MESSAGE = "no pack was written"

app = typer.Typer()
evaluate_app = typer.Typer(no_args_is_help=True)
app.add_typer(evaluate_app, name="evaluate", help="Run a published study on your own photos or clips.")

FacesArgument = Annotated[Path, typer.Argument(help="A directory of <person>/ directories with photos or clips.")]
StandalonePackOption = Annotated[str, typer.Option(help="A built-in pack or a manifest.")]
ReportOption = Annotated[Path, typer.Option(metavar="DIR", help="Directory for metrics.json and report.html.")]
BaselinesOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help=f"Also run any of {', '.join(BASELINES)}, or all. Needs edgeface[lab]."),
]
UnoccludedFacesOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Other people's uncovered faces, for anavrta to learn from.")
]
DemographicGroupsOption = Annotated[
    Path | None, typer.Option(metavar="CSV", help="Columns person,group: give the rates by group too.")
]
SeedOption = Annotated[int, typer.Option(help="Decides which images are used, and what is drawn on them.")]
CacheOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Reuse embeddings between runs. It is biometric data: delete it after."),
]
GallerySizeOption = Annotated[int, typer.Option(help="Maximum gallery images per person.")]
ProbesOption = Annotated[int, typer.Option(help="Maximum probes per person.")]
PeopleOption = Annotated[int | None, typer.Option(help="Maximum people to search for; the rest are only enrolled.")]
DistractorsOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="More people to enrol, with one image each.")
]
MaxDistractorsOption = Annotated[int | None, typer.Option(help="Maximum number of distractors; the first are used.")]
StudyFpirOption = Annotated[
    float, typer.Option(help="Report edgeface's own search at this rate too, beside its default.")
]


@app.command()
def calibrate(
    faces: FacesArgument,
    out: Annotated[Path, typer.Option(help="Directory for the calibrated pack.")],
    pack: StandalonePackOption = "sface",
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start from nothing, rather than tighten the pack's calibration.")
    ] = False,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Measure how strangers score in your own footage."""
    with show_progress_bar("Calibrating") as progress, _note_unwritten_pack_on_error():
        result = edgeface.calibrate(faces, out, pack=pack, fresh=fresh, models=models, device=device, progress=progress)
    _print_fitting_result(result.summary, result.problems)


@app.command()
def adapt(
    faces: FacesArgument,
    out: Annotated[Path, typer.Option(help="Directory for the adapted pack.")],
    pack: StandalonePackOption = "sface",
    loss: Annotated[
        Loss, typer.Option(help="The loss function. A projection with any but ridge needs the lab extra.")
    ] = "ridge",
    finetune: Annotated[
        bool, typer.Option("--finetune", help="Train the embedder itself, not a projection. Needs the finetune extra.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option(help="Training steps for --finetune.", show_default=str(DEFAULT_FINETUNE_STEPS))
    ] = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Fit a pack to your own camera, if that does better on people held out."""
    with show_progress_bar("Adapting") as progress, _note_unwritten_pack_on_error():
        result = edgeface.adapt(
            faces,
            out,
            pack=pack,
            loss=loss,
            finetune=finetune,
            steps=steps,
            models=models,
            device=device,
            progress=progress,
        )
    if not result.manifest:
        get_output_console().print(escape_text(result.summary), soft_wrap=True)
        exit_if_problems([*result.problems, f"the adapted pack is no better; {_NO_PACK_WRITTEN_MESSAGE}"])
    _print_fitting_result(result.summary, result.problems)


@contextmanager
def _note_unwritten_pack_on_error() -> Iterator[None]:
    """Append "no pack was written" to the message of any `EdgefaceError` except a `UsageError`."""
    try:
        yield
    except UsageError:
        raise
    except EdgefaceError as error:
        raise EdgefaceError(f"{error}; {_NO_PACK_WRITTEN_MESSAGE}") from error


def _print_fitting_result(summary: str, problems: list[str]) -> None:
    """Print `problems` and then `summary`, so that the last line gives the location of the new pack."""
    for problem in problems:
        log_error(problem)
    get_output_console().print(escape_text(summary), soft_wrap=True)
    if problems:
        raise typer.Exit(EXIT_PARTIAL_SUCCESS)


@evaluate_app.command()
def pairs(
    faces: Annotated[Path, typer.Argument(help="A directory of <name>/<name>_0001.jpg.")],
    pairs: Annotated[Path, typer.Option(metavar="FILE", help="The pairs, in the format of LFW's pairs.txt.")],
    report: ReportOption,
    pack: StandalonePackOption = "sface",
    baseline: BaselinesOption = None,
    bare: UnoccludedFacesOption = None,
    groups: DemographicGroupsOption = None,
    seed: SeedOption = 0,
    cache: CacheOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Verify pairs of photos, by LFW's protocol."""
    from edgeface.api.evaluation import evaluate_pairs

    with _create_study_options(pack, baseline, bare, groups, seed, cache, models, device) as options:
        result = evaluate_pairs(faces, pairs, report, **options)
    _print_evaluation(result, report)


@evaluate_app.command()
def cmc(
    faces: Annotated[
        list[Path], typer.Argument(help="A directory of <condition>/<person>/, or one of <person>/ for each condition.")
    ],
    report: ReportOption,
    gallery_size: GallerySizeOption = DEFAULT_GALLERY_SIZE,
    probes: ProbesOption = DEFAULT_CMC_PROBES,
    distractors: DistractorsOption = None,
    max_distractors: MaxDistractorsOption = None,
    fpir: StudyFpirOption = DEFAULT_FPIR,
    pack: StandalonePackOption = "sface",
    baseline: BaselinesOption = None,
    bare: UnoccludedFacesOption = None,
    groups: DemographicGroupsOption = None,
    seed: SeedOption = 0,
    cache: CacheOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Rank people within and across conditions, as in BWCFace."""
    from edgeface.api.evaluation import evaluate_cmc

    with _create_study_options(pack, baseline, bare, groups, seed, cache, models, device) as options:
        result = evaluate_cmc(
            faces,
            report,
            gallery_size=gallery_size,
            probes=probes,
            distractors=distractors,
            max_distractors=max_distractors,
            fpir=fpir,
            **options,
        )
    _print_evaluation(result, report)


@evaluate_app.command()
def covariates(
    faces: FacesArgument,
    report: ReportOption,
    condition: Annotated[
        list[str] | None,
        typer.Option(metavar="A+B", help=f"Of {', '.join(COVARIATES)}. By default each one and each two."),
    ] = None,
    gallery_size: GallerySizeOption = DEFAULT_GALLERY_SIZE,
    probes: ProbesOption = 1,
    people: PeopleOption = None,
    distractors: DistractorsOption = None,
    max_distractors: MaxDistractorsOption = None,
    fpir: StudyFpirOption = DEFAULT_FPIR,
    pack: StandalonePackOption = "sface",
    baseline: BaselinesOption = None,
    bare: UnoccludedFacesOption = None,
    groups: DemographicGroupsOption = None,
    seed: SeedOption = 0,
    cache: CacheOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Search with covered, blurred, small and dark probes."""
    from edgeface.api.evaluation import evaluate_covariates

    with _create_study_options(pack, baseline, bare, groups, seed, cache, models, device) as options:
        result = evaluate_covariates(
            faces,
            report,
            conditions=condition or (),
            gallery_size=gallery_size,
            probes=probes,
            people=people,
            distractors=distractors,
            max_distractors=max_distractors,
            fpir=fpir,
            **options,
        )
    _print_evaluation(result, report)


@evaluate_app.command()
def sensitivity(
    faces: FacesArgument,
    report: ReportOption,
    step: Annotated[int, typer.Option(help="Pixels between moves: 1, 3, 5 or 15.")] = DEFAULT_SENSITIVITY_STEP,
    gallery_size: GallerySizeOption = 1,
    probes: ProbesOption = 1,
    people: PeopleOption = DEFAULT_SENSITIVITY_PEOPLE,
    distractors: DistractorsOption = None,
    max_distractors: MaxDistractorsOption = None,
    pack: StandalonePackOption = "sface",
    baseline: BaselinesOption = None,
    bare: UnoccludedFacesOption = None,
    groups: DemographicGroupsOption = None,
    seed: SeedOption = 0,
    cache: CacheOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Find how far each landmark may be misplaced."""
    from edgeface.api.evaluation import evaluate_sensitivity

    with _create_study_options(pack, baseline, bare, groups, seed, cache, models, device) as options:
        result = evaluate_sensitivity(
            faces,
            report,
            step=step,
            gallery_size=gallery_size,
            probes=probes,
            people=people,
            distractors=distractors,
            max_distractors=max_distractors,
            **options,
        )
    _print_evaluation(result, report)


@contextmanager
def _create_study_options(
    pack: str,
    baselines: list[str] | None,
    unoccluded_directory: Path | None,
    groups: Path | None,
    seed: int,
    cache: Path | None,
    models: Path | None,
    device: Device,
) -> Iterator["StudyOptions"]:
    """Yield the keyword arguments that every study accepts, and show a progress bar while the study runs."""
    with show_progress_bar("Evaluating") as progress:
        yield {
            "pack": pack,
            "baselines": baselines or (),
            "bare": unoccluded_directory,
            "groups": groups,
            "seed": seed,
            "cache": cache,
            "models": models,
            "device": device,
            "progress": progress,
        }


def _print_evaluation(result: "EvaluationResult", report_directory: Path) -> None:
    from edgeface.cli.tables import print_report

    console = get_output_console()
    print_report(console, [result.summary], result.tables)
    console.print(escape_text(f"The full report is {report_directory / 'report.html'}"), soft_wrap=True)
    exit_if_problems(result.problems)
