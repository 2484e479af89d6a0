"""Python child processes. This module is the only way in which edgeface runs its own code in a new process.

The pools of multiprocessing and loky are unsuitable: the first runs the caller's script again, and the children of both
import modules from the working directory, which may hold untrusted photos or footage.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

_CHILD_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # By default glibc returns each frame's memory to the kernel, and then page-faults it in again for the next frame.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_BOOTSTRAP_TEMPLATE = (
    "import sys; sys.path[:] = {!r}; from edgeface.common.child_process import run_child; run_child({!r}, {!r}, {})"
)
_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """A process that calls `target` with a connection to its parent, followed by any `extra_connections`.

    It is killed when the thread that created it exits. Its input is sent over the connection and not on the command
    line, because a camera's address may contain a password.
    """

    def __init__(self, target: Callable[..., None], extra_connections: Sequence[Connection] = ()) -> None:
        self.connection, child_connection = Pipe()
        descriptors = [connection.fileno() for connection in (child_connection, *extra_connections)]
        bootstrap_script = _BOOTSTRAP_TEMPLATE.format(sys.path, target.__module__, target.__name__, os.getpid())
        self.process = subprocess.Popen(
            [sys.executable, "-c", bootstrap_script, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**os.environ, **_CHILD_ENVIRONMENT},
            start_new_session=True,  # Ctrl-C then signals only the parent, which terminates its children.
        )
        for connection in (child_connection, *extra_connections):
            connection.close()

    def send(self, message: object) -> None:
        """Send `message` to the child. If the child has exited, the next read reports it."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def kill(self) -> int:
        """Kill the process and return its exit status."""
        self.process.kill()
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):  # A process that is blocked in a driver is reaped later.
            return self.process.wait(2)
        return -signal.SIGKILL


def lower_priority(niceness: int) -> None:
    """Add `niceness` to this process's nice value."""
    niceness = os.nice(niceness)
    # With autogrouping, Linux divides CPU time among sessions, and each child process has its own session.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(niceness))


def release_free_memory() -> None:
    """Return the heap's free pages to the kernel."""
    ctypes.CDLL(None).malloc_trim(0)


def run_child(module_name: str, function_name: str, parent_pid: int) -> None:
    """Run in the child: import the target function and call it with its connections, until the parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent_pid:  # The parent exited before the signal was requested.
        return
    target = getattr(import_module(module_name), function_name)
    with suppress(EOFError, ConnectionError):
        target(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
