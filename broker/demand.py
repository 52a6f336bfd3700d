"""What to lease next, to whom, and what to drop to make room.

The chunk that a waiting trainer needs next is pinned, and may evict any that isn't. Prefetching evicts only what no
reader wants. That can't deadlock, down to an arena of one chunk.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from itertools import chain, count, takewhile

from feedline.broker import sizing
from feedline.broker.directory import Entry, Lane, Range, Stream
from feedline.broker.peers import Producer, Reader
from feedline.protocol.limits import CHUNK_S
from feedline.protocol.messages import Cancel, Lease

_OVERDUE_S = 2.0  # A lease this old may hang, and no longer keeps other streams from its producer.
_ROOM_SOON_S = 0.25  # A prefetch that was leased since then will be made, or handed back.
_QUICK_REPLAY_S = 1.0  # A generator moves to a less busy producer only if catching up there takes less.


class Demand:
    def __init__(self) -> None:
        self._lease_ids = count(1)
        self._served_s = 0.0  # Of the reader last served. None counts as further behind, or an idle one would save up.

    def plan(self, streams: Iterable[Stream], now: float) -> None:
        """Lease for the reader that has been served least, again and again, until nothing more can be."""
        queue: list[tuple[float, int, Reader]] = []
        for stream in streams:
            if stream.hungry and now >= stream.settles_at and any(_takes(p, stream, now, 2) for p in stream.producers):
                least_s = self._served_s - 8 * CHUNK_S * sizing.stretch(stream)
                for reader in stream.hungry:
                    reader.served_s = max(reader.served_s, least_s)
                    queue.append((reader.served_s, len(queue), reader))
        heapq.heapify(queue)
        while queue:
            served_s, tie, reader = heapq.heappop(queue)
            if served_s == reader.served_s:
                if not self._lease_for(reader, now):
                    continue
                self._served_s = max(self._served_s, served_s)
            heapq.heappush(queue, (reader.served_s, tie, reader))

    def _lease_for(self, reader: Reader, now: float) -> bool:
        assert reader.stream
        need, sated = reader.need, True
        wish = reader.ranges.get(need[0]) if need else None
        if need and wish and wish.start <= need[1] < wish.stop and wish.lane.at(need[1]) is None:
            # Only the needed row may evict: an earlier one wouldn't be pinned, and two such could take turns for ever.
            earlier = _earliest_nearby(wish.lane, need[1])
            if earlier < need[1] and self._lease(wish, earlier, now, urgent=False):
                return True
            if self._lease(wish, need[1], now, urgent=True):
                return True
            sated = False
        for wish in _by_urgency(reader):
            if wish.covered < wish.stop and (row := wish.first_gap()) is not None:
                if self._lease(wish, _earliest_nearby(wish.lane, row), now, urgent=False):
                    return True
                sated = False
                if reader.stream.info.order.plain or not any(
                    _takes(p, reader.stream, now, 2) for p in reader.stream.producers
                ):
                    break
        if sated:
            del reader.stream.hungry[reader]
            reader.stream.held_up |= need is not None and any(map(free_slots, reader.stream.producers))
        return False

    def _lease(self, wish: Range, row: int, now: float, *, urgent: bool) -> bool:
        lane, stream = wish.lane, wish.lane.stream
        order, suspended = stream.info.order, None
        if not order.plain:
            suspended = max((at for at in lane.generators if at <= row), default=None)
            if any(entry.chunk is None for entry in lane.overlapping(suspended or 0, row)):
                return False  # The generator nearest to the row is at work.
        for producer in _candidates(lane, suspended, now):
            stop = row + sizing.lease_rows(lane, producer)
            stop = min(stop + -stop % order.grain, lane.next_start(row) or stop + order.grain)
            if order.limit is not None and row < order.limit:
                stop = min(stop, order.limit)
            size = sizing.slot_bytes(stream, producer, stop - row)
            if (urgent or not producer.cramped) and _make_room(producer, size, now, urgent=urgent):
                break
            producer.cramped |= urgent  # Or prefetching would take each bit of room as it came free.
        else:
            return False
        entry = Entry(lane, row, stop, producer, size, next(self._lease_ids), leased_at=now)
        if suspended is not None:
            if lane.generators[suspended] is producer:
                lane.resume(suspended)
                entry.resumes = suspended
            else:
                lane.close_generators()
        lane.add(entry)
        producer.leases[entry.lease] = entry
        row_s, most_bytes = producer.streams[stream].row_s, 2 * sizing.chunk_bytes(stream, producer)
        params, movable = wish.reader.params[lane.id.params], _movable(lane, row, producer)
        lease = Lease(entry.lease, stream.info.name, lane.id, params, row, stop - row, size, most_bytes, movable)
        lease.most_s, lease.depth = lease.most_s * sizing.stretch(stream), producer.depth
        producer.peer.send(lease)
        # Jobs that read together are charged together, and so count as one. But in a full arena, a chunk will be gone
        # before those who only prefetch it get there.
        full = urgent and producer.used_bytes - producer.spare_bytes + size > producer.hello.arena_bytes
        cost_s = row_s * (stop - row) or CHUNK_S
        for sharer in entry.wanted_by:
            if not full or entry.is_needed_by(sharer.reader):
                sharer.reader.served_s += cost_s / sharer.reader.weight
        return True


def _by_urgency(reader: Reader) -> Iterable[Range]:
    """Lanes that take turns are read at one pace, so the one with the fewest rows in hand runs out first."""
    assert reader.stream
    if reader.stream.open_lanes == 1:
        return reader.ranges.values()
    reader.lacking = {wish: None for wish in reader.lacking if wish.first_gap() is not None}
    return sorted(reader.lacking, key=lambda wish: (wish.lane.id.epoch, wish.covered - wish.start, wish.place))


def free_slots(producer: Producer, stretch: int = 1) -> bool:
    return producer.at is not None and len(producer.leases) < stretch * producer.depth * producer.hello.workers


def _takes(producer: Producer, stream: Stream, now: float, stretch: int = 1) -> bool:
    if (free := free_slots(producer, stretch)) or len(producer.streams) == 1:
        return free
    overdue = takewhile(lambda entry: now - entry.leased_at > _OVERDUE_S, producer.leases.values())
    others = sum(entry.lane.stream is not stream for entry in overdue)
    return others > 0 and len(producer.leases) - others < stretch * producer.depth * producer.hello.workers


def _movable(lane: Lane, row: int, producer: Producer) -> bool:
    return len(lane.generators) <= 1 and row * producer.streams[lane.stream].row_s < _QUICK_REPLAY_S


def _earliest_nearby(lane: Lane, row: int) -> int:
    """A generator can't go back, so start where the nearby reader that is furthest behind needs it."""
    if row in lane.generators or lane.stream.info.order.plain:
        return row
    gaps = (wish.first_gap() for wish in lane.ranges if wish.stop >= row)
    return min([row, *(gap for gap in gaps if gap is not None)])


def _candidates(lane: Lane, suspended: int | None, now: float) -> list[Producer]:
    """Producers that could take the lease, best first. A faster one frees its slots sooner, and so gets more."""
    stream = lane.stream
    able = stream.producers if suspended is None else [p for p in stream.producers if _movable(lane, suspended, p)]
    free = [producer for producer in able if _takes(producer, stream, now)]
    if stream.info.order.plain:
        return sorted(free, key=lambda producer: len(producer.leases) / producer.hello.workers)
    slowest = max(producer.streams[stream].row_s for producer in stream.producers) or 1.0

    def load(producer: Producer, more: int = 1) -> float:
        lanes = producer.generators + len(producer.leases) + more
        return lanes * (producer.streams[stream].row_s or slowest) / producer.hello.workers

    free.sort(key=load)
    if suspended is None:
        return free
    owner = lane.generators[suspended]
    idle = [other for other in free if 2 * load(other) <= load(owner, 0)]
    # The owner gets more slots, since a lease that waits for one worker's generator does nothing for the others.
    return idle + [owner] * _takes(owner, stream, now, 2)


def _evict_one(producer: Producer, now: float, *, urgent: bool) -> bool:
    victims: Iterable[Entry] = chain(*producer.spare)
    if urgent and not producer.spare_bytes:
        unpinned = [entry for entry in reversed(producer.held) if entry.size and not entry.pinned]
        # A generator's chunk costs a replay, so it stays while room may come free by itself.
        moving = (e for e in producer.leases.values() if not producer.short or e.lease in producer.running)
        patient = any(now - entry.leased_at < _ROOM_SOON_S and not entry.pinned for entry in moving)
        plain = [entry for entry in unpinned if entry.lane.stream.info.order.plain]
        victims = plain if plain or patient else unpinned
    victim = next((entry for entry in victims if entry.size), None)
    if victim:
        victim.remove(now)
    return victim is not None


def _make_room(producer: Producer, size: int, now: float, *, urgent: bool) -> bool:
    while producer.used_bytes + size > producer.hello.arena_bytes:
        if not _evict_one(producer, now, urgent=urgent):
            return False
    return True


def answer_shortages(producer: Producer, now: float) -> None:
    """Drop at least one chunk for each lease that found no room: the bytes may be there, but not in one run."""
    for entry in list(producer.short):
        urgent = entry.pinned
        if _evict_one(producer, now, urgent=urgent):
            _make_room(producer, 0, now, urgent=urgent)
        elif urgent:
            continue  # Pinned chunks will be read, and leases finished.
        else:
            producer.peer.send(Cancel(entry.lease))
            producer.cramped = True
        del producer.short[entry]


def weigh(stream: Stream) -> None:
    """A job a little behind another gets twice the share, so that they merge. Strict priority would stop the leader."""
    leaders: dict[str, tuple[int, int]] = {}
    cursors = {reader: reader.cursor for reader in stream.readers if reader.cursor}
    for cursor in cursors.values():
        leaders[cursor.params] = max(leaders.get(cursor.params, (0, 0)), (cursor.epoch, cursor.row))
    for reader, cursor in cursors.items():
        epoch, row = leaders[cursor.params]
        apart = (cursor.epoch, cursor.row + 2 * stream.advice.ahead) < (epoch, row)
        reader.weight = 2 if apart and (cursor.epoch + 1, cursor.row) >= (epoch, row) else 1
