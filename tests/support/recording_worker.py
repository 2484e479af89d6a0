"""A worker that records every crop that it embeds, so that a test can check that none was stored."""

import os
import pickle
import uuid
from pathlib import Path

from edgeface.runtime.workers import worker_process
from edgeface.tracking.samples import FaceSample
from edgeface.vision.embedder import Embedder

_DIRECTORY_VARIABLE = "EDGEFACE_TEST_EMBEDDINGS"


def record_embeddings(monkeypatch, directory):
    """Make this process and its workers write each (crop, embedding) pair to `directory`."""
    monkeypatch.setenv(_DIRECTORY_VARIABLE, str(directory))
    monkeypatch.setattr("edgeface.runtime.workers.local_pool.run_worker", serve)
    _install_recorder(monkeypatch.setattr)


def load_embeddings(directory):
    """Return every (crop, embedding) pair that was recorded in `directory`."""
    return [pair for path in directory.iterdir() for pair in pickle.loads(path.read_bytes())]


def serve(*connections):
    """Run a worker process with the recorder installed."""
    _install_recorder(setattr)
    worker_process.run_worker(*connections)


def _install_recorder(set_attribute):
    compute_features = Embedder.extract_features

    def compute_and_record(self, crops):
        vectors = compute_features(self, crops)
        path = Path(os.environ[_DIRECTORY_VARIABLE], uuid.uuid4().hex)
        path.write_bytes(pickle.dumps(list(zip(crops, vectors, strict=True))))
        return vectors

    set_attribute(Embedder, "extract_features", compute_and_record)
    set_attribute(FaceSample, "embedder_input", property(lambda sample: sample.crop))  # Only `crop` could be stored.
