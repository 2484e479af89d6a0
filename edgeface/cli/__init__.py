"""The entry point of the `edgeface` command."""

import logging
import os
import sys

from edgeface.cli.app import app
from edgeface.cli.terminal import StderrLogHandler, log_error
from edgeface.common.errors import EdgefaceError, UsageError, describe_error


def main() -> None:
    """Run the CLI, and convert an expected exception into an error message and an exit status."""
    # edgeface's processes and threads use every core, so idle OpenBLAS threads would only waste CPU by spinning.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    log = logging.getLogger("edgeface")
    log.setLevel(logging.INFO)
    log.addHandler(StderrLogHandler())
    try:
        app(prog_name="edgeface")
    except EdgefaceError as error:
        log_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        log_error(f"{error.filename}: {describe_error(error)}" if error.filename else describe_error(error))
        sys.exit(1)
