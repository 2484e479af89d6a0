"""The commands for live recognition, event subscription, health checks and subscriber keys."""

import json
import logging
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

import edgeface
from edgeface.cli.jsonl import open_appending_writer
from edgeface.cli.options import JsonlOption, KeysOption, ModelsOption, PackOption, PublishOption, UpsideDownOption
from edgeface.cli.terminal import (
    enable_json_logging,
    escape_text,
    exit_if_problems,
    get_output_console,
    install_stop_handler,
    log_in_background,
    schedule_forced_exit,
)
from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.common.options import DEFAULT_METRICS_PORT, Decoder, Device

app = typer.Typer()
keys_app = typer.Typer(no_args_is_help=True, help="Make and revoke the keys of subscribers on other machines.")
app.add_typer(keys_app, name="keys")

KeysDirectoryOption = Annotated[Path, typer.Option("--keys", help="The service's directory of keys.")]
SubscriberNameArgument = Annotated[str, typer.Argument(help="The subscriber's name.")]

_SHUTDOWN_TIMEOUT_SECONDS = 5.0  # A stopped run waits at most this long for its output to be read.

log = logging.getLogger(__name__)


@app.command()
def run(
    sources: Annotated[
        list[str] | None, typer.Argument(help="rtsp(s)://, srt://, udp://, http(s)://, /dev/videoN, pipes or files.")
    ] = None,
    gallery: Annotated[Path | None, typer.Option(help="The gallery file.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of cameras and settings.")] = None,
    fpir: Annotated[
        float | None, typer.Option(help="Fraction of strangers who may be named: 0.001, up to 0.05.")
    ] = None,
    jsonl: JsonlOption = None,
    publish: PublishOption = None,
    keys: KeysOption = None,
    metrics: Annotated[int | None, typer.Option(metavar="PORT", help="Serve /metrics and /health on loopback.")] = None,
    logs: Annotated[Literal["text", "json"], typer.Option("--log", help="The form of log lines.")] = "text",
    upside_down: UpsideDownOption = False,
    decoder: Annotated[Decoder | None, typer.Option(help="Where video is decoded; cpu by default.")] = None,
    pack: PackOption = None,
    models: ModelsOption = None,
    device: Annotated[Device | None, typer.Option(help="Where models run; auto by default.")] = None,
) -> None:
    """Watch cameras and publish events. SIGHUP reads the cameras of --config again."""
    stop, reload, console = install_stop_handler(), threading.Event(), get_output_console(jsonl)
    signal.signal(signal.SIGHUP, lambda *_: reload.set())
    if logs == "json":
        enable_json_logging()
    from edgeface.api.common import MAX_RETAINED_EVENTS
    from edgeface.cli.tables import print_events

    with log_in_background(), open_appending_writer(jsonl) as write_event:
        result = edgeface.run(
            sources or [],
            gallery,
            config=config,
            fpir=fpir,
            publish=publish,
            keys=keys,
            metrics=metrics,
            upside_down=upside_down,
            decoder=decoder,
            pack=pack,
            models=models,
            device=device,
            on_event=write_event,
            stop=stop,
            reload=reload,
        )
        if stop.is_set():  # All events are handled, so a stalled output reader must not block the exit.
            schedule_forced_exit(_SHUTDOWN_TIMEOUT_SECONDS)
    # The summary is omitted if the event list is at its limit, because it would count only the most recent events.
    if logs == "text" and len(result.events) != MAX_RETAINED_EVENTS:
        print_events(console, result.events)
    log.info(f"{result.frames:,} frames, {result.shed:,} shed to keep up.")
    exit_if_problems(result.problems)


@app.command()
def listen(
    endpoint: Annotated[str | None, typer.Argument(help="By default, where `run` publishes.")] = None,
    key: Annotated[Path | None, typer.Option(help="This subscriber's key, from `edgeface keys new`.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append to this file, resuming from the last event in it.")
    ] = None,
    new: Annotated[bool, typer.Option("--new", help="Leave out the candidates stored before now.")] = False,
    heartbeats: Annotated[bool, typer.Option("--heartbeats", help="Print heartbeats too.")] = False,
    reviews: Annotated[bool, typer.Option("--reviews", help="Print the outcomes of reviews too.")] = False,
) -> None:
    """Print published events as JSON Lines, starting with the candidates that were missed."""
    from edgeface.bus.journal import Journal
    from edgeface.bus.subscriber import Subscriber

    journal = resume and Journal(resume)
    with closing(
        Subscriber(endpoint, key, journal.restore_reorder_buffers(new) if journal else {}, new, reviews)
    ) as subscriber:
        for message in subscriber.iter_messages(None, heartbeats):
            if journal:
                journal.write(message)
            else:
                sys.stdout.write(f"{message.to_json()}\n")
                sys.stdout.flush()


@app.command()
def health(
    metrics: Annotated[int, typer.Option(metavar="PORT", min=1, max=65535, help="As given to `run`.")] = (
        DEFAULT_METRICS_PORT
    ),
) -> None:
    """Query the health of a running service. Exits with 1 if it is failing."""
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection("127.0.0.1", metrics, timeout=3)) as connection:
            connection.request("GET", "/health")
            health_report = json.load(connection.getresponse())
        lines = [health_report["status"], *health_report["problems"]]
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise EdgefaceError(f"no `edgeface run --metrics {metrics}` answers: {describe_error(error)}") from error
    get_output_console().print(escape_text("\n".join(lines)), soft_wrap=True)
    raise typer.Exit(health_report["status"] == "failing")


@keys_app.command("new")
def create_key(
    name: SubscriberNameArgument,
    keys: KeysDirectoryOption,
    out: Annotated[Path | None, typer.Option(help="Where the subscriber's key goes; NAME.key by default.")] = None,
) -> None:
    """Create a subscriber's key. The first use also creates the service's key."""
    from edgeface.bus.keys import Keyring

    Keyring(keys).issue_key(name, out := out or Path(f"{name}.key"))
    instructions = f"Move {out} to the subscriber, and there: edgeface listen tcp://HOST:PORT --key {out.name}"
    get_output_console().print(escape_text(instructions), soft_wrap=True)


@keys_app.command("list")
def list_keys(keys: KeysDirectoryOption) -> None:
    """List the authorised subscribers, with their public keys."""
    from edgeface.bus.keys import Keyring

    keyring = Keyring(keys)
    keyring.read_server_key()  # This raises for a wrong directory, which would otherwise appear to be empty.
    for name, key in keyring.read_client_keys().items():
        get_output_console().print(escape_text(f"{name}  {key.decode(errors='replace')}"), soft_wrap=True)


@keys_app.command()
def revoke(name: SubscriberNameArgument, keys: KeysDirectoryOption) -> None:
    """Revoke a subscriber's key, including on a running service."""
    from edgeface.bus.keys import Keyring

    Keyring(keys).revoke_key(name)
    get_output_console().print(escape_text(f"Revoked {name}."))
