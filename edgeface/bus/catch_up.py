"""The catch-up protocol, by which a subscriber fetches the stored events that it missed and restores their order."""

import logging
import math
import time
from collections.abc import Iterable, Iterator

from pydantic import BaseModel, Field

from edgeface.recognition.events import Event, StoredMessage

PAGE_SIZE = 1000  # Maximum number of events in a reply.
GAP_TIMEOUT_SECONDS = 10.0  # Maximum time that an alert waits for missing events that precede it.

log = logging.getLogger(__name__)


class CatchUpRequest(BaseModel):
    """A subscriber's request for a stream's stored events with a `seq` above `after`."""

    stream: str
    after: int = Field(ge=0, lt=2**63)


class CatchUpReply(BaseModel):
    """One page of stored events: all those with a `seq` above the request's `after`, up to and including `through`."""

    events: list[StoredMessage] = []
    through: int = 0
    last: int = 0  # The stream's highest `seq`.
    error: str | None = None


class ReorderBuffer:
    """A subscriber's state for one stream, which orders stored events by `seq` and drops duplicates.

    A `seq` alone does not identify an event. An event that was published before it could be stored gets its `seq`
    later, and a gallery that was restored from a backup may reuse a `seq`.
    """

    def __init__(self, delivered_seq: int = 0, delivered_events: Iterable[StoredMessage] = ()) -> None:
        # Every event up to and including `delivered_seq` has been delivered.
        self._start_seq = self.delivered_seq = self.last_seq = delivered_seq
        self._out_of_order_seqs: set[int] = set()  # These are above `delivered_seq`, and have also been delivered.
        self._pending_events: dict[int, tuple[float, StoredMessage]] = {}
        self._fetched_seq = delivered_seq  # No further event with a `seq` up to this value will arrive.
        self._seq_by_hash: dict[int, int | None] = {}  # The `seq` with which each event was delivered.
        self._latest_key: tuple[int, int] | None = None  # The `seq` and hash of the highest delivered event.
        self._key_to_verify: tuple[int, int | None] | None = None  # The `seq` and hash that a reply must confirm.
        self._min_heartbeat_seq = math.inf  # The lowest heartbeat `seq` that was below `delivered_seq`.
        for event in delivered_events:
            if event.seq in self._out_of_order_seqs:  # A repeated `seq` shows that the stream was rolled back here.
                self._out_of_order_seqs = {seq for seq in self._out_of_order_seqs if seq < (event.seq or 0)}
                self._latest_key = None
            self._out_of_order_seqs.update([event.seq] if event.seq else [])
            self.record_delivery(event)

    @property
    def needs_catch_up(self) -> bool:
        """Whether events are missing, or the stream's history must be verified."""
        return self.delivered_seq < self.last_seq or self._key_to_verify is not None

    @property
    def request_after_seq(self) -> int:
        """The `after` value of the next catch-up request."""
        return self._key_to_verify[0] - 1 if self._key_to_verify else self.delivered_seq

    def schedule_verification(self) -> None:
        """Make the next request verify that the publisher's history still matches the delivered events."""
        self._key_to_verify = (
            self._key_to_verify or self._latest_key or ((self.delivered_seq, None) if self.delivered_seq else None)
        )

    def add_heartbeat(self, last_seq: int) -> None:
        """Record `last_seq`, the highest `seq` that the publisher has stored."""
        self.last_seq = max(self.last_seq, last_seq)
        if last_seq < self.delivered_seq:  # The heartbeat is stale, or the stream was rolled back.
            self._min_heartbeat_seq = min(self._min_heartbeat_seq, last_seq)
            self.schedule_verification()

    def record_delivery(self, event: StoredMessage) -> bool:
        """Record that `event` is being delivered, and return False if it is a duplicate."""
        event_hash = _hash_event(event)
        if event.seq and event.seq >= (self._latest_key or (0,))[0]:
            self._latest_key = event.seq, event_hash
        is_duplicate = event_hash in self._seq_by_hash and (
            not event.seq or self._seq_by_hash[event_hash] in (None, event.seq)
        )
        self._seq_by_hash.setdefault(event_hash, event.seq)
        return not is_duplicate

    def add_event(self, event: StoredMessage) -> None:
        """Buffer an event that has a `seq`, for `drain_ready_events` to yield in order."""
        assert event.seq is not None
        self.last_seq = max(self.last_seq, event.seq)
        if event.seq > self.delivered_seq and event.seq not in self._out_of_order_seqs:
            self._pending_events.setdefault(event.seq, (time.monotonic(), event))

    def add_reply(self, after_seq: int, reply: CatchUpReply) -> None:
        """Apply the `reply` to a request for the events after `after_seq`."""
        if self._key_to_verify and after_seq == self.request_after_seq:
            (seq, expected_hash), self._key_to_verify = self._key_to_verify, None
            has_match = any((event.seq, _hash_event(event)) == (seq, expected_hash) for event in reply.events)
            if not (reply.last >= seq if expected_hash is None else has_match):
                self._rewind_stream(reply.last)
                return
        if after_seq > self.delivered_seq:
            return
        now = time.monotonic()
        # The gap timeouts restart, because this reply reduces the gap.
        self._pending_events = {seq: (now, event) for seq, (_, event) in self._pending_events.items()}
        for event in reply.events:
            self.add_event(event)
        self._fetched_seq, self.last_seq = max(self._fetched_seq, reply.through), max(self.last_seq, reply.last)

    def drain_ready_events(self, gap_timeout_seconds: float = GAP_TIMEOUT_SECONDS) -> Iterator[StoredMessage]:
        """Yield the events that are next in order, or all pending events once a gap exceeds `gap_timeout_seconds`."""
        has_timed_out = any(
            wait_start_time <= time.monotonic() - gap_timeout_seconds
            for wait_start_time, _ in self._pending_events.values()
        )
        for seq in sorted(self._pending_events):
            self._advance_delivered_seq()
            if seq <= max(self.delivered_seq + 1, self._fetched_seq) or has_timed_out:
                self._out_of_order_seqs.add(seq)
                if self.record_delivery(event := self._pending_events.pop(seq)[1]):
                    yield event
        self._advance_delivered_seq()
        if self._fetched_seq > self.delivered_seq:
            self.delivered_seq = self._fetched_seq
            self._out_of_order_seqs = {seq for seq in self._out_of_order_seqs if seq > self.delivered_seq}
            yield from self.drain_ready_events(gap_timeout_seconds)

    def _rewind_stream(self, last_seq: int) -> None:
        """Refetch a rolled-back stream, so that new events are not dropped as duplicates. None is delivered twice."""
        log.warning("The stream was rolled back; its gallery may have been restored from a backup")
        self._start_seq = self.delivered_seq = self._fetched_seq = int(
            min(self._start_seq, self._min_heartbeat_seq, last_seq)
        )
        self._out_of_order_seqs = set()
        self._pending_events = {}
        self._latest_key = None
        self.last_seq = last_seq

    def _advance_delivered_seq(self) -> None:
        while self.delivered_seq + 1 in self._out_of_order_seqs:
            self.delivered_seq += 1
            self._out_of_order_seqs.remove(self.delivered_seq)


def _hash_event(event: StoredMessage) -> int:
    """Return a hash that identifies `event` within its stream, and needs less memory than the event."""
    return hash(
        (event.id, event.final, event.utc) if isinstance(event, Event) else (event.id, event.entry, event.decided)
    )
