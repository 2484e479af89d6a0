"""Terminal output, logging, progress bars and signal handling for the CLI."""

import logging
import os
import signal
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.text import Text

EXIT_INTERRUPTED = 130
stderr_console = Console(stderr=True, highlight=False)


def escape_text(text: str, style: str = "") -> Text:
    """Return `text` as literal Rich text: markup is not interpreted, and terminal control codes are escaped."""
    unsafe_categories = ("Cc", "Cs")
    return Text(
        "".join(
            repr(char)[1:-1] if char != "\n" and unicodedata.category(char) in unsafe_categories else char
            for char in text
        ),
        style,
    )


def get_output_console(jsonl_target: str | None = None) -> Console:
    """Return the console for results: standard output, or standard error if `jsonl_target` sends events to stdout."""
    return stderr_console if jsonl_target == "-" else Console(highlight=False)


def log_error(message: str) -> None:
    logging.getLogger("edgeface").error("%s", message)


def exit_if_problems(problems: Sequence[str], exit_status: int = 1) -> None:
    """Log each of `problems` as an error, and exit with `exit_status` if there are any."""
    for problem in problems:
        log_error(problem)
    if problems:
        raise typer.Exit(exit_status)


class StderrLogHandler(logging.Handler):
    """A log handler that writes plain text to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        label = Text("error: " if record.levelno >= logging.ERROR else "", "bold red")
        with suppress(OSError):  # A failed log write, as on a full disk, must not stop the job.
            stderr_console.print(label, escape_text(record.getMessage()), sep="", soft_wrap=True)


def enable_json_logging() -> None:
    """Replace the log handlers with one that writes a JSON object per line, for a log collector."""
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter("%(levelname)s %(message)s", rename_fields={"levelname": "level"}, timestamp=True)
    )
    logging.getLogger("edgeface").handlers[:] = [handler]


@contextmanager
def log_in_background() -> Iterator[None]:
    """Write log records on a background thread, so that a stalled reader of standard error does not delay alerts."""
    logger, record_queue = logging.getLogger("edgeface"), SimpleQueue[logging.LogRecord]()
    original_handlers, logger.handlers = logger.handlers, [QueueHandler(record_queue)]
    (listener := QueueListener(record_queue, *original_handlers)).start()
    try:
        yield
    finally:
        logger.handlers = original_handlers
        listener.stop()


@contextmanager
def show_progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if standard error is a terminal. Yield a callback that takes the completed fraction."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    is_hidden = not stderr_console.is_terminal
    with Progress(
        *columns, console=stderr_console, transient=True, redirect_stdout=False, disable=is_hidden
    ) as progress_bar:
        task = progress_bar.add_task(title, total=1)
        yield lambda fraction: progress_bar.update(task, completed=fraction)


def schedule_forced_exit(timeout_seconds: float) -> None:
    """Terminate the process with status 1 if it is still running after `timeout_seconds`."""
    timer = threading.Timer(timeout_seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def install_stop_handler() -> threading.Event:
    """Return an event that the first SIGINT or SIGTERM sets, so that the job can finalise its open encounters.

    A second signal raises `KeyboardInterrupt`, which ends the job immediately.
    """
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return stop_event
