"""The subscriber catch-up job of suite.py.

`fill GALLERY N PHOTO` stores N live candidate events. `fetch GALLERY N` starts the service and receives them.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import islice

from command import EDGEFACE_COMMAND
from support.loopback_cameras import find_free_port, start_process

import edgeface


def insert_events(gallery, count, photo):
    """Store `count` live sightings that are copies of the event that `identify` gives for `photo`."""
    template_event = edgeface.identify(photo, gallery).events[0]
    with closing(sqlite3.connect(gallery)) as db, db:
        (stream,) = db.execute("SELECT live_stream FROM gallery").fetchone()
        for seq in range(1, count + 1):
            event = replace(template_event, id=str(seq), stream=stream, seq=seq, mode="live")
            db.execute(
                "INSERT INTO sightings (stream, seq, track, event, version, checksums, threshold)"
                " VALUES (?, ?, ?, ?, '', '{}', 0.001)",
                [stream, seq, event.id, event.to_json()],
            )


def fetch_events(gallery, count):
    """Start the service on an idle source, and check that a subscriber receives `count` stored events in order."""
    with tempfile.TemporaryDirectory() as directory:
        endpoint, idle_source = f"ipc://{directory}/events", f"udp://127.0.0.1:{find_free_port()}"
        with start_process(
            [*EDGEFACE_COMMAND, "run", idle_source, "--gallery", gallery, "--publish", endpoint]
        ) as service:
            events = (message for message in edgeface.listen(endpoint) if isinstance(message, edgeface.Event))
            assert [event.seq for event in islice(events, count)] == list(range(1, count + 1))
            service.terminate()
            service.wait()


if __name__ == "__main__":
    {"fill": insert_events, "fetch": fetch_events}[sys.argv[1]](sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
