"""The commands that search photos and recorded clips."""

import time
from pathlib import Path
from typing import Annotated

import typer

import edgeface
from edgeface.cli.jsonl import open_replacing_writer
from edgeface.cli.options import (
    DeviceOption,
    FpirOption,
    GalleryOption,
    JsonlOption,
    KeysOption,
    LocalTagsOption,
    ModelsOption,
    NamePatternOption,
    PackOption,
    PublishOption,
    StartTimeOption,
    TimeZoneOption,
    UpsideDownOption,
    localize_start_time,
    resolve_time_zone,
)
from edgeface.cli.terminal import (
    EXIT_INTERRUPTED,
    escape_text,
    exit_if_problems,
    get_output_console,
    install_stop_handler,
    log_error,
    show_progress_bar,
)
from edgeface.common.options import DEFAULT_FPIR, Decoder

app = typer.Typer()


@app.command()
def identify(
    photos: Annotated[list[str], typer.Argument(help="Photos, or directories of them.")],
    gallery: GalleryOption,
    fpir: FpirOption = DEFAULT_FPIR,
    jsonl: JsonlOption = None,
    pack: PackOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Search the gallery for the faces in photos."""
    from edgeface.cli.tables import print_events

    with open_replacing_writer(jsonl, photos) as event_writer, show_progress_bar("Searching") as progress:
        result = edgeface.identify(
            photos,
            gallery,
            fpir=fpir,
            pack=pack,
            models=models,
            device=device,
            on_event=event_writer.write_event,
            progress=progress,
        )
        event_writer.finish_search(is_complete=not result.problems)
    print_events(get_output_console(jsonl), result.events)
    exit_if_problems(result.problems)


@app.command()
def replay(
    clips: Annotated[list[str], typer.Argument(help="Clips, or directories of them.")],
    gallery: GalleryOption,
    fpir: FpirOption = DEFAULT_FPIR,
    jsonl: JsonlOption = None,
    person: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Offer only this person; may be repeated.")
    ] = None,
    publish: PublishOption = None,
    keys: KeysOption = None,
    truth: Annotated[Path | None, typer.Option(help="CSV of who appears when; prints error rates.")] = None,
    report: Annotated[Path | None, typer.Option(help="Directory for metrics.json and report.html.")] = None,
    groups: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Columns person,group: give --truth's rates by group too.")
    ] = None,
    annotate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the clips there, candidates boxed and others blurred.")
    ] = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Also see faces that are in view for under a second. Slower.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Do not read again the clips that were finished.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep searching clips as they arrive, until Ctrl-C.")] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread the clips over a Ray cluster: HOST:PORT, auto or local."),
    ] = None,
    time_zone: TimeZoneOption = None,
    name_pattern: NamePatternOption = None,
    local_tags: LocalTagsOption = False,
    start_time: StartTimeOption = None,
    upside_down: UpsideDownOption = False,
    decoder: Annotated[Decoder, typer.Option(help="Where video is decoded.")] = "cpu",
    pack: PackOption = None,
    models: ModelsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Analyse recorded clips as fast as possible."""
    replay_start_time, stop, console = time.monotonic(), install_stop_handler(), get_output_console(jsonl)
    from edgeface.cli.tables import print_replay_result, print_report

    def write_event(event: "edgeface.Event") -> None:
        try:
            event_writer.write_event(event)
        except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
            stop.set()

    def print_batch(batch_result: "edgeface.Result") -> None:
        if batch_result.clips:
            print_replay_result(console, batch_result, resolve_time_zone(time_zone))
        for problem in batch_result.problems:
            log_error(problem)

    with open_replacing_writer(jsonl, clips) as event_writer, show_progress_bar("Replaying") as progress:
        result = edgeface.replay(
            clips,
            gallery,
            fpir=fpir,
            person=person or (),
            publish=publish,
            keys=keys,
            truth=truth,
            report=report,
            groups=groups,
            annotate=annotate,
            thorough=thorough,
            resume=resume,
            watch=watch,
            ray=ray,
            time_zone=time_zone,
            name_pattern=name_pattern or (),
            local_tags=local_tags,
            start_time=localize_start_time(start_time, time_zone),
            upside_down=upside_down,
            decoder=decoder,
            pack=pack,
            models=models,
            device=device,
            on_event=write_event,
            on_batch=print_batch,
            progress=progress,
            stop=stop,
        )
        event_writer.finish_search(is_complete=not result.problems and not stop.is_set())
    if watch:
        exit_if_problems(result.problems)
        return
    print_replay_result(console, result, resolve_time_zone(time_zone))
    elapsed_seconds = time.monotonic() - replay_start_time
    console.print(
        f"{result.frames:,} frames in {elapsed_seconds:.1f} s: {result.frames / elapsed_seconds:.0f} frames/s."
    )
    if result.metrics:
        from edgeface.evaluation.scoring.summary import build_replay_tables, summarize_replay

        console.print()
        print_report(console, summarize_replay(result.metrics, result.problems), build_replay_tables(result.metrics))
        if report:
            console.print(escape_text(f"Report: {report / 'report.html'}"), soft_wrap=True)
    if annotate and not stop.is_set():
        console.print(escape_text(f"Annotated clips: {annotate}"), soft_wrap=True)
        console.print("Watch them before sharing: a face that was not found is not blurred.")
    if stop.is_set():
        exit_if_problems(
            [*result.problems, "interrupted: the rest of the footage was not analysed; `--resume` continues"],
            EXIT_INTERRUPTED,
        )
    exit_if_problems(result.problems)
