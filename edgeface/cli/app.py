"""The root Typer application. Each command parses its options, calls the Python API and prints the result.

Commands import their dependencies lazily, so that `--help` is fast.
"""

from typing import Annotated

import typer

import edgeface
from edgeface.cli import cameras_and_entries, evaluation, gallery, live, models, reports, search
from edgeface.cli import console as console_commands
from edgeface.cli.options import DeviceOption, ModelsOption
from edgeface.cli.terminal import EXIT_INTERRUPTED, get_output_console, install_stop_handler
from edgeface.common.errors import EdgefaceError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for command_module in (gallery, search, reports, live, cameras_and_entries, console_commands, evaluation, models):
    app.add_typer(command_module.app)


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Search body-camera video for enrolled people, and offer candidates for a person to review."""
    if version:
        print(f"edgeface {edgeface.__version__}")
        raise typer.Exit


@app.command()
def demo(models: ModelsOption = None, device: DeviceOption = "auto") -> None:
    """Run the whole pipeline on a synthetic clip."""
    from edgeface.cli.tables import print_events
    from edgeface.demo import ENROLLED_NAME, run_demo

    console, stop_event = get_output_console(), install_stop_handler()
    console.print(f"Enrolling {ENROLLED_NAME}, then playing a clip of her and a stranger to a ZeroMQ subscriber.")
    demo_result = run_demo(models, device, stop_event)
    if stop_event.is_set():
        raise typer.Exit(EXIT_INTERRUPTED)
    print_events(console, demo_result.received_events)
    console.print(
        f"Pack: {demo_result.pack}. This shows the plumbing, not accuracy: the clip is of the enrolled photo."
    )
    if sorted(event.decision for event in demo_result.received_events if event.final) != ["candidate", "unknown"]:
        raise EdgefaceError("the subscriber should have received one candidate and one unknown")
