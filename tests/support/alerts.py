"""Synthetic alerts that are sent through the real event sink, with no camera."""

import os
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

from edgeface.bus.endpoints import get_default_endpoint
from edgeface.bus.publisher import Publisher
from edgeface.recognition.events import Candidate, Event, GalleryState
from edgeface.runtime.event_builder import Sighting
from edgeface.runtime.output.event_sink import EventSink
from edgeface.runtime.output.sighting_writer import SightingWriter
from edgeface.runtime.search import GallerySearch
from edgeface.storage.database import Gallery
from support.loopback_cameras import wait_until

ALERT = Event(
    id="a-0.1",
    stream="",
    seq=None,
    mode="live",
    final=True,
    source="door",
    start=0,
    end=1,
    time=0.5,
    frame=15,
    utc=None,
    box=(0, 0, 9, 9),
    decision="candidate",
    quality=1,
    looks=1,
    reasons=(),
    candidates=(Candidate(1, "hopper", 1, 1e-9),),
    pack="dlib",
    gallery=GalleryState(1, 1),
)


@contextmanager
def start_event_sink(gallery, endpoint=None, keys=None):
    """Run the service's event sink on a thread, and yield a function that sends a given number of alerts through it."""
    pending_ids, ready_event, stop_event = [], threading.Event(), threading.Event()

    def run_sink():
        with (
            closing(Gallery(gallery)) as store,
            closing(Publisher(endpoint or get_default_endpoint(), keys)) as publisher,
        ):
            search = GallerySearch(store, store.resolve_pack(None, None), 0.001, "live")
            with closing(SightingWriter(search, [])) as writer:
                sink = EventSink(search, writer, publisher)
                ready_event.set()
                while not stop_event.wait(0.002):
                    sink.serve_subscribers()
                    while pending_ids:
                        sink.send(Sighting(replace(ALERT, stream=search.stream, id=pending_ids[0]), (), None))
                        pending_ids.pop(0)

    def send_alerts(count):
        pending_ids.extend(os.urandom(8).hex() for _ in range(count))
        wait_until(lambda: not pending_ids)

    thread = threading.Thread(target=run_sink)
    thread.start()
    try:
        assert ready_event.wait(30)
        yield send_alerts
    finally:
        stop_event.set()
        thread.join()


def read_sequence_numbers(messages, count):
    """Consume `count` messages and return the `seq` of each."""
    return [message.seq for message in islice(messages, count)]
