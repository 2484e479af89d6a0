"""A worker pool on a Ray cluster. Each clip or chunk is one task, from decoding to decisions."""

import faulthandler
import sys
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2

from edgeface import __version__
from edgeface.common.errors import EdgefaceError
from edgeface.common.options import Decoder, Device
from edgeface.gallery.snapshot import GallerySnapshot
from edgeface.inference.devices import use_device
from edgeface.inference.packs import Pack, load_pack
from edgeface.media.decoding.decoders import check_decoder
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.recognition.gallery_index import GalleryIndex
from edgeface.runtime.messages import Assignment, FramesProcessed, SourceEnded, WorkerDied, WorkerMessage
from edgeface.runtime.workers.control_block import FixedControl
from edgeface.runtime.workers.local_pool import HANG_TIMEOUT_SECONDS
from edgeface.runtime.workers.worker import Worker

MAX_TASK_RETRIES = 3  # A task is retried when its worker or node is lost.
_GPU_FRACTION_PER_TASK = 0.25  # Tasks share a GPU because decoding leaves it idle most of the time.


@dataclass(frozen=True)
class _NodeConfig:
    """The configuration that a node needs to load the same models and make the same decisions as the driver."""

    pack_reference: str
    models_directory: Path | None
    fingerprint: str
    device: Device
    version: str = __version__


class RayWorkerPool:
    """Executes assignments as Ray tasks. A task's messages all arrive together, when it finishes."""

    capacity = 2000  # Maximum number of tasks in Ray's queue.

    def __init__(self, ray: Any, pack: Pack, decoder: Decoder, device: Device) -> None:
        uses_gpu = device in ("cuda", "tensorrt")
        gpu_fraction = _GPU_FRACTION_PER_TASK if uses_gpu or decoder == "nvdec" else 0
        if gpu_fraction and not ray.cluster_resources().get("GPU"):
            raise EdgefaceError(f"--ray: {device if uses_gpu else decoder} needs a GPU, and the cluster has none")
        self._ray, self._index_ref = ray, None
        self._node_config = _NodeConfig(
            pack.reference, pack.models_directory, pack.fingerprint, device if uses_gpu else "cpu"
        )
        self._remote_function = ray.remote(
            num_cpus=1, num_gpus=gpu_fraction, max_retries=MAX_TASK_RETRIES, max_calls=0
        )(_run_task)
        self._source_id_by_task: dict[Any, int] = {}

    def set_index(self, snapshot: GallerySnapshot) -> None:
        self._index_ref = self._ray.put(snapshot.index)

    def assign_source(self, source_id: int, assignment: Assignment) -> None:
        self._source_id_by_task[
            self._remote_function.remote(assignment, Path.cwd(), self._node_config, self._index_ref)
        ] = source_id

    def receive_messages(self, timeout: float) -> list[tuple[int, WorkerMessage | WorkerDied]]:
        for task in self._ray.wait(list(self._source_id_by_task), timeout=timeout)[0]:
            source_id = self._source_id_by_task.pop(task)
            try:
                return [(source_id, message) for message in self._ray.get(task)]
            except self._ray.exceptions.RayTaskError as error:  # The node is misconfigured, so a retry would fail too.
                raise EdgefaceError(f"--ray: a node cannot run the task: {error.cause}") from error
            except self._ray.exceptions.RayError as error:
                return [
                    (
                        source_id,
                        WorkerDied(f"was lost by the cluster {MAX_TASK_RETRIES + 1} times ({type(error).__name__})"),
                    )
                ]
        return []

    def stop(self) -> None:
        while self._source_id_by_task:
            self._ray.cancel(self._source_id_by_task.popitem()[0], force=True)

    close = stop


def _run_task(
    assignment: Assignment, working_directory: Path, config: _NodeConfig, index: GalleryIndex
) -> list[WorkerMessage]:
    """Run a worker on a node, and return all its messages atomically, so that a retry duplicates no event."""
    models, messages = _load_models(config, assignment.decoder), list[WorkerMessage]()
    source_name, absolute_path = assignment.camera.source, str(working_directory / assignment.camera.source)

    def collect_message(message: WorkerMessage) -> None:
        # No supervisor monitors this worker, so a watchdog terminates it if it hangs. Ray then retries the task.
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__ or 2)
        if isinstance(message, FramesProcessed):  # A task that returns has closed its encounters.
            message = replace(message, previews={})
        elif isinstance(message, SourceEnded) and message.problem:
            message = replace(message, problem=message.problem.replace(absolute_path, source_name))
        messages.append(message)

    try:
        collect_message(FramesProcessed(assignment.counters))
        file_camera = assignment.camera.model_copy(update={"source": absolute_path})
        Worker(
            replace(assignment, camera=file_camera, decoder_thread_count=1),
            models,
            FixedControl(index),
            collect_message,
        ).run()
    finally:
        faulthandler.cancel_dump_traceback_later()
    return messages


@lru_cache(maxsize=1)
def _load_models(config: _NodeConfig, decoder: Decoder) -> PipelineModels:
    """Check that this node matches `config` and supports `decoder`, and load the models."""
    if config.version != __version__:
        raise EdgefaceError(f"the node has edgeface {__version__}; expected {config.version}")
    pack = load_pack(config.pack_reference, config.models_directory)
    if pack.fingerprint != config.fingerprint:
        raise EdgefaceError(f"the node's pack {config.pack_reference} has a different fingerprint from the gallery's")
    check_decoder(decoder)
    cv2.setNumThreads(1)
    return PipelineModels.load(use_device(pack, config.device))
