"""Parallel, order-preserving maps over a job's inputs, on threads or child processes."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeAlias, TypeVar

from edgeface.common.child_process import ChildProcess
from edgeface.common.errors import EdgefaceError, InputError

ProgressCallback: TypeAlias = Callable[[float], None]  # The argument is the completed fraction of the job.
_T = TypeVar("_T")
_R = TypeVar("_R")

_MAX_PENDING_PER_CORE = 32  # This keeps memory bounded, without letting one slow input leave the other cores idle.
_MIN_PHOTOS_FOR_PROCESSES = 40  # Starting a process takes as long as processing ten photos.


class PartialInputError(InputError):
    """An input produced a `result`, but part of the input was skipped."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


def count_cores() -> int:
    """Return the number of CPU cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0))


def try_process_input(function: Callable[[_T], _R], item: _T) -> tuple[list[Any], list[str]]:
    """Call `function` on `item`. Return a list of at most one result, and a list of at most one InputError message."""
    try:
        return [function(item)], []
    except InputError as error:  # Only the message is kept, because the traceback references the image.
        return [error.result] if isinstance(error, PartialInputError) else [], [str(error)]


def map_inputs(
    function: Callable[[_T], _R],
    inputs: Iterable[_T],
    problems: list[str],
    progress: ProgressCallback | None,
    input_count: int | None = None,
) -> Iterator[_R]:
    """Yield the result of `function` for each input, in order, and append each InputError's message to `problems`.

    `input_count` is used for progress if `inputs` has no length. Threads are sufficient, because decoders and ONNX
    models release the GIL.
    """
    input_count = len(inputs) if isinstance(inputs, Sized) else input_count
    for completed_count, (results, messages) in enumerate(
        map_in_order(partial(try_process_input, function), inputs, _MAX_PENDING_PER_CORE), 1
    ):
        problems += messages
        yield from results
        if progress and input_count:
            progress(completed_count / input_count)


def map_in_order(function: Callable[[_T], _R], inputs: Iterable[_T], max_pending_per_core: int) -> Iterator[_R]:
    """Map `function` over `inputs` in order, with one thread and at most `max_pending_per_core` inputs per core."""
    executor, remaining_inputs = ThreadPoolExecutor(count_cores()), iter(inputs)
    try:
        futures = deque(
            executor.submit(function, item) for item in islice(remaining_inputs, max_pending_per_core * count_cores())
        )
        while futures:
            result = futures.popleft().result()
            futures.extend(executor.submit(function, item) for item in islice(remaining_inputs, 1))
            yield result
    finally:
        executor.shutdown(cancel_futures=True)


class ProcessPoolFunction(Generic[_T, _R]):
    """A callable for `map_inputs` that runs a GIL-bound function in one child process per calling thread.

    Each child calls `function_factory` once to create the function.
    """

    def __init__(self, function_factory: Callable[[], Callable[[_T], _R]]) -> None:
        self._function_factory, self._children_by_thread = function_factory, dict[int, ChildProcess]()

    def __call__(self, item: _T) -> _R:
        if not (child := self._children_by_thread.get(threading.get_ident())):
            child = self._children_by_thread[threading.get_ident()] = ChildProcess(_serve_requests)
            child.send(self._function_factory)
        child.send(item)
        try:
            result: _R | EdgefaceError = child.connection.recv()
        except (EOFError, ConnectionError) as error:
            if self._children_by_thread.pop(threading.get_ident(), None):  # The next call starts a new child.
                child.kill()
            raise EdgefaceError("a worker process died; the machine may be out of memory") from error
        if isinstance(result, EdgefaceError):
            raise result
        return result

    def close(self) -> None:
        """Kill the child processes. A later call starts a new one."""
        children, self._children_by_thread = self._children_by_thread, {}
        for child in list(children.values()):
            child.kill()


def should_use_processes(photo_count: int) -> bool:
    """Return whether `photo_count` photos justify the start-up cost of a `ProcessPoolFunction`."""
    return photo_count >= _MIN_PHOTOS_FOR_PROCESSES and count_cores() > 1


def _serve_requests(connection: Connection) -> None:
    """Receive a function factory, then reply to each received input with its result or its EdgefaceError."""
    function = connection.recv()()
    while True:
        try:
            connection.send(function(connection.recv()))
        except EdgefaceError as error:
            connection.send(error)
