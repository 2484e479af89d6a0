"""Tests of what a worker retains from one clip to the next."""

import gc
from contextlib import closing

from edgeface.media.decoding.decoders import PacketDecoder
from edgeface.media.streams.camera import Camera
from edgeface.pipeline.source_pipeline import PipelineModels
from edgeface.runtime.messages import Assignment
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.workers.control_block import FixedControl
from edgeface.runtime.workers.worker import Worker
from edgeface.storage.database import Gallery


def test_decoders_do_not_accumulate_over_clips(gallery, clips):
    with closing(Gallery(gallery)) as store:
        search = GallerySearch(store, store.resolve_pack(None, None), 0.001, "replay")
    assignment = Assignment(Camera(source=str(clips / "stranger.mp4")), "cpu", search.criteria, False)
    models, decoder_counts = PipelineModels.load(search.pack), []
    gc.disable()  # Automatic collection goes by the number of objects, and is rare in a real worker.
    try:
        for _ in range(3):
            Worker(assignment, models, FixedControl(search.index), lambda _: None).run()
            decoder_counts.append(sum(type(item) is PacketDecoder for item in gc.get_objects()))
    finally:
        gc.enable()
    assert decoder_counts[-1] <= decoder_counts[0]
