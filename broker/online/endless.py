"""The stream behind `fl.live`: chunks are leased as the leading job reads, and numbered as they are made. No I/O."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from feedline.broker import sizing
from feedline.broker.demand import free_slots
from feedline.broker.directory import Entry, Lane, Stream
from feedline.broker.online.followers import Follower, Item
from feedline.broker.online.live import LiveStream
from feedline.broker.peers import Producer, Reader
from feedline.protocol import messages as m
from feedline.protocol.errors import ProtocolError
from feedline.protocol.order import NO_PARAMS, Cursor

_lease_ids = count(2**59)  # Above those of any pipeline's leases.


@dataclass(eq=False)
class Share(Entry):
    """A lease of some rows, which have no numbers until they are made. Its producer accounts for it like any other."""

    endless: Endless | None = None
    item: Item | None = None

    @property
    def pinned(self) -> bool:
        assert self.endless
        return self.endless.pins(self.item)

    def remove(self, now: float) -> None:
        assert self.endless
        producer = self.producer
        producer.used_bytes -= self.size
        producer.leases.pop(self.lease, None)
        producer.short.pop(self, None)
        producer.held.pop(self, None)
        if self.chunk and self.chunk.place:
            producer.peer.send(m.Drop(self.chunk.place.stamp))
            producer.cramped = False
        self.endless.removed(self)


class Endless(LiveStream):
    def __init__(self, stream: Stream, log: int) -> None:
        super().__init__(stream.info, log, 0)
        self._stream, self._lane = stream, Lane(stream, m.LIVE_LANE)
        self._leases: dict[Share, None] = {}
        self._leader_was = 0  # At the last tick.
        self._starved_at = -1  # The row that a trainer last had to wait for.

    def _placed(self) -> list[Follower]:
        return [follower for follower in self.followers.values() if follower.held is not None]

    def locate(self, follower: Follower, seek: m.Seek) -> Cursor:
        """Rows have no order worth keeping, so a resume goes on with what is being made now."""
        cursor = seek.cursor
        if seek.held and self._is_placed(cursor):
            return cursor
        leader = max((other.held or 0 for other in self._placed()), default=self.oldest.start)
        row = leader if follower.held is None else max(leader, follower.row)
        return m.live_cursor(cursor, m.live_row(self._agreed(follower, None, m.live_cursor(cursor, row, 0))), self.log)

    def pins(self, item: Item | None) -> bool:
        """Whether a waiting trainer needs that chunk, or for None, one that is yet to be made."""
        waiting = [follower for follower in self._placed() if follower.need is not None]
        if item is None:
            return any((follower.need or 0) >= self.head for follower in waiting)
        return any(follower.fetched < item.stop for follower in waiting)

    def made(self, producer: Producer, made: m.Made) -> None:
        share, chunk = producer.leases.get(made.lease), made.chunk
        if not isinstance(share, Share):  # Work from an earlier session.
            if chunk.place:
                producer.peer.send(m.Drop(chunk.place.stamp))
            return
        if share.endless is not self or chunk.extent.start or chunk.extent.last:
            raise ProtocolError("a chunk doesn't match its lease")
        del self._leases[share], producer.leases[share.lease]
        producer.short.pop(share, None)
        size = chunk.place.size if chunk.place else 0
        producer.used_bytes += size - share.size
        producer.held[share] = None
        extent = replace(chunk.extent, start=self.head, stop=self.head + chunk.extent.stop)
        share.chunk, share.size = replace(chunk, extent=extent), size
        share.item = self.append(m.Offer(share.chunk), size, share)
        self.reveal(self.next)

    def removed(self, share: Share) -> None:
        self._leases.pop(share, None)
        if item := share.item:
            self.evict(item)
            for follower in self._placed():
                if follower.fetched < item.stop and item.number < follower.next:
                    follower.send(m.Lost(item.start, item.stop, 0, 0))
        self.changed = True

    def _feed(self, follower: Follower) -> None:
        super()._feed(follower)
        if follower.row < self.head and not any(self.oldest_first(follower.next)):  # They went with their producer.
            follower.send(m.Lost(follower.row, self.head, 0, 0))
            follower.next, follower.row = self.next, self.head

    def plan(self, now: float) -> None:
        if not self.changed:
            return
        placed = self._placed()
        if self.pins(None) and (row := max(follower.held or 0 for follower in placed)) > self._starved_at:
            self._starved_at = row
            self._advise(2 * max(self.advice.ahead, max(follower.stop - (follower.held or 0) for follower in placed)))
        super().plan(now)
        self._evict(placed, now)
        self._lease(max((follower.stop for follower in placed), default=0))

    def _advise(self, ahead: int) -> None:
        """Rows made ahead come from an older policy, so they are no more than the leader reads in a moment."""
        advice = m.Advice(min(ahead, sizing.advise(self._stream).ahead), 0)
        if advice != self.advice:
            self.advice = advice
            for reader in self.followers:
                reader.peer.send(advice)

    def _evict(self, placed: list[Follower], now: float) -> None:
        """What all have had goes at once. What a laggard lacks stays while it takes no more than half an arena."""
        had = self.read_to() if placed else self.head if not self.followers else 0
        leader = max((follower.fetched for follower in placed), default=0)
        for item in self.oldest_first():
            share = item.owner
            assert isinstance(share, Share)
            crowded = any(2 * p.used_bytes > p.hello.arena_bytes for p in self._stream.producers)
            if item.stop > had and not (crowded and item.stop <= leader):
                return
            share.remove(now)

    def _lease(self, stop: int) -> None:
        """In rounds of one for each worker, so that every worker's generator runs even when few rows are read."""
        stream = self._stream
        workers = sum(producer.hello.workers for producer in stream.producers)
        lacking = stop - self.head - sum(share.reach for share in self._leases)
        each = -(-max(lacking, self.advice.ahead // 2) // (2 * workers))
        while lacking > 0:
            before = lacking
            for producer in stream.producers:
                for _ in range(producer.hello.workers):
                    if free_slots(producer) and (not producer.cramped or self.pins(None)):
                        lacking -= self._lease_to(producer, min(each, sizing.chunk_rows(stream, producer)))
            if lacking == before:
                return

    def _lease_to(self, producer: Producer, rows: int) -> int:
        stream = self._stream
        size, most_bytes = sizing.slot_bytes(stream, producer, rows), 2 * sizing.chunk_bytes(stream, producer)
        share = Share(self._lane, 0, rows, producer, size, next(_lease_ids), endless=self)
        self._leases[share], producer.leases[share.lease] = None, share
        producer.used_bytes += size
        producer.peer.send(m.Lease(share.lease, stream.info.name, m.LIVE_LANE, NO_PARAMS, 0, rows, size, most_bytes))
        return rows

    def tick(self, now: float) -> None:
        super().tick(now)
        leader = max((follower.held or 0 for follower in self._placed()), default=0)
        if self._starved_at < self._leader_was:
            self._advise(max(0, leader - self._leader_was))
        self._leader_was = leader

    def why_waiting(self, reader: Reader) -> m.Waiting | None:
        if self.followers[reader].need is None:
            return None
        if short := next((share.producer for share in self._leases if share in share.producer.short), None):
            return m.Waiting(f"room in the --memory of producer {short.hello.name}, which must hold a whole step")
        return m.Waiting("the producers' generators to yield rows", self.head)
