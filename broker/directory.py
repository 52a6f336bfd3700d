"""Which chunks exist or are being made, who holds them, and who wants them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from msgspec import Raw

from feedline.broker.peers import Producer, Reader
from feedline.protocol.limits import MIB, SPARE_S
from feedline.protocol.messages import Advice, Chunk, Drop, Forget, Gone, Offer, Refused, Working, encode
from feedline.protocol.order import Extent, Failure, LaneId, marks_differ, params_id
from feedline.protocol.plan import unrepeatable
from feedline.protocol.stream import StreamInfo

# A chunk that took this long for each byte is kept for jobs that may yet come. For a cheaper one, the page faults and
# cache misses of going through more of the arena cost more than making it again.
_DEAR_S_PER_BYTE = 10e-9
_CHEAP_SPARE_BYTES = 4 * MIB
_MARKS_KEPT = 256
_reach = attrgetter("reach")


@dataclass(eq=False)
class Stream:
    info: StreamInfo
    private: bool = False  # Whether no other job can come.
    producers: dict[Producer, None] = field(default_factory=dict)
    readers: dict[Reader, None] = field(default_factory=dict)
    lanes: dict[LaneId, Lane] = field(default_factory=dict)
    hungry: dict[Reader, None] = field(default_factory=dict)  # Readers that may want rows that aren't leased.
    jobs: float = 0.0  # Each reader counts as one over its ranks.
    workers: int = 0
    row_bytes: float = 0.0
    row_spread: float = 0.25  # By how much that has lately differed between chunks, as a fraction.
    short_task_rows: float = 0.0
    advice: Advice = field(default_factory=lambda: Advice(0, 0))
    reach: float = 1.0  # How many times further than usual its readers look ahead.
    held_up: bool = False  # Whether, since the last tick, a trainer waited while there was nothing to lease.
    measured: bool = False  # Since the advice was worked out.
    settles_at: float = 0.0  # Until then, producers from before a restart are coming back with their generators.
    rows_made: int = 0
    rows_read: float = 0.0
    last_failure: Failure | None = None

    @cached_property
    def open_lanes(self) -> int:
        return max([1, *(min(phase.tasks, phase.parallel) for phase in self.info.order.phases)])

    def lane(self, lane_id: LaneId) -> Lane:
        lane = self.lanes.get(lane_id)
        if lane is None:
            lane = self.lanes[lane_id] = Lane(self, lane_id)
        return lane

    def awaits(self, lane: LaneId, reach: int, among: Iterable[Reader] | None = None) -> bool:
        """Whether a reader is still to come to the lane's rows before `reach`."""
        for reader in self.readers if among is None else among:
            cursor = reader.cursor
            if cursor is None or cursor.epoch > lane.epoch or lane.params not in reader.params:
                continue
            if cursor.epoch < lane.epoch:
                return True
            if not self.info.order.plain and (wish := reader.ranges.get(lane)):  # Quicker than searching the cursor.
                if wish.start < reach:
                    return True
            elif params_id(cursor.params) == lane.params and (
                cursor.row < reach
                if self.info.order.plain
                else lane.task >= cursor.next_task or any(t == lane.task and row < reach for t, row, _ in cursor.open)
            ):
                return True
        return False

    def expire_lanes(self, now: float) -> None:
        for lane in [lane for lane in self.lanes.values() if not (lane.ranges or lane.entries)]:
            if (lane.generators or lane.marks) and now - lane.touched_at < SPARE_S:
                continue
            if self._some_ranks_lack(lane):
                lane.touched_at = now
            elif not (lane.generators and self.awaits(lane.id, max(lane.generators) + 1)):
                lane.close_generators()
                del self.lanes[lane.id]

    def _some_ranks_lack(self, lane: Lane) -> bool:
        """Whether a job that has yet to finish the lane's epoch was offered its rows on only some of its ranks."""
        users = [reader for reader in self.readers if reader.hello.reader in lane.users] if lane.users else []
        offered = Counter(job for job, _ in {(_job_of(reader), reader.hello.rank) for reader in users})
        return any((r.begun_epoch or 0) <= lane.id.epoch and offered[_job_of(r)] < r.hello.ranks for r in users)

    def ranks_with(self, reader: Reader) -> list[Reader]:
        return [other for other in self.readers if _job_of(other) == _job_of(reader)]


def _job_of(reader: Reader) -> tuple[str | None, int]:
    return reader.hello.job, reader.hello.ranks


@dataclass(eq=False, slots=True)
class Entry:
    """Rows `start` to `reach` of a lane: leased to a producer, and then held by it."""

    lane: Lane
    start: int
    reach: int
    producer: Producer
    size: int
    lease: int = 0
    resumes: int | None = None  # The row of the generator that the lease goes on with.
    chunk: Chunk | None = None
    offer: Raw | None = None  # Encoded once for all readers.
    seconds: float = 0.0
    wanted_by: dict[Range, None] = field(default_factory=dict)
    spare_since: float | None = None
    working: Working | None = None
    leased_at: float = 0.0

    @property
    def pinned(self) -> bool:
        """Whether a reader's trainer waits for it."""
        return any(self.is_needed_by(wish.reader) for wish in self.wanted_by)

    def is_needed_by(self, reader: Reader) -> bool:
        need = reader.need
        return need is not None and need[0] == self.lane.id and self.start <= need[1] < self.reach

    def fill(self, chunk: Chunk, seconds: float, now: float) -> None:
        """The chunk has been made, perhaps with fewer rows than were leased."""
        producer, size = self.producer, chunk.place.size if chunk.place else 0
        producer.leases.pop(self.lease, None)
        producer.short.pop(self, None)
        producer.held[self] = None
        producer.used_bytes += size - self.size
        shrunk = chunk.extent.reach < self.reach
        self.chunk, self.offer, self.size, self.seconds = chunk, Raw(encode(Offer(chunk))), size, seconds
        grown, self.reach = chunk.extent.reach > self.reach, chunk.extent.reach
        if grown:
            self.lane.link(self)
        for wish in list(self.wanted_by):
            if wish.start < self.reach:
                self.offer_to(wish)
            else:
                del self.wanted_by[wish]
        if shrunk or not self.lane.stream.info.order.plain:
            self.lane.reopen(self.start)
        if not self.wanted_by:
            self.release(now)

    def offer_to(self, wish: Range) -> None:
        if self.offer is None or self.chunk is None:
            return
        lane, reader = self.lane, wish.reader
        if wish.making != lane.making and self.chunk.extent.marks and reader.hello.ranks > 1:
            lane.users[reader.hello.reader] = None
            wish.making = lane.making_by_job.setdefault(_job_of(reader), lane.making)
            if wish.making != lane.making:
                reader.peer.send(Refused("mismatch", str(unrepeatable(lane.id, self.chunk.name))))
        reader.peer.send(self.offer)

    def release(self, now: float) -> None:
        """No reader wants it now."""
        if self.chunk is None:
            return
        producer, stream = self.producer, self.lane.stream
        alone = stream.private and all(reader.hello.ranks == 1 for reader in stream.readers)
        dear = not alone and self.seconds > _DEAR_S_PER_BYTE * self.size
        room = producer.hello.arena_bytes // 2 if dear else _CHEAP_SPARE_BYTES
        # A failure isn't kept, since it may not happen again.
        if self.chunk.extent.failure or not (self.size <= room or stream.awaits(self.lane.id, self.reach)):
            self.remove(now)
            return
        self.spare_since = now
        producer.spare[not stream.info.order.plain][self] = None
        producer.spare_bytes += self.size
        trim_spare(producer, now, room)

    def unspare(self) -> None:
        if self.spare_since is not None:
            self.spare_since = None
            del self.producer.spare[not self.lane.stream.info.order.plain][self]
            self.producer.spare_bytes -= self.size

    def remove(self, now: float) -> None:
        lane, producer = self.lane, self.producer
        self.unspare()
        index = bisect_left(lane.starts, self.start)
        del lane.starts[index], lane.entries[index]
        lane.touched_at = now
        producer.used_bytes -= self.size
        if self.chunk is None:
            del producer.leases[self.lease]
            producer.short.pop(self, None)
            if self.resumes is not None:
                lane.suspend(self.resumes, producer)
        else:
            del producer.held[self]
            if self.chunk.place:
                producer.peer.send(Drop(self.chunk.place.stamp))
                producer.cramped = False
            for wish in self.wanted_by:
                wish.reader.peer.send(Gone(lane.id, self.start))
        if self.wanted_by or self.chunk is None:
            lane.reopen(self.start)


def trim_spare(producer: Producer, now: float, room: int) -> None:
    """Drop the oldest spare chunks that no reader is coming to, while they are old or more than `room` bytes."""
    for spare in producer.spare:
        while spare:
            entry = next(iter(spare))
            if producer.spare_bytes <= room and now - (entry.spare_since or 0) < SPARE_S:
                break
            if entry.lane.stream.awaits(entry.lane.id, entry.reach):
                spare[entry] = spare.pop(entry)  # So that those behind it get their turn.
                break
            entry.remove(now)


@dataclass(eq=False, slots=True)
class Range:
    """What one reader wants of one lane."""

    reader: Reader
    lane: Lane
    start: int = 0
    stop: int = 0
    place: int = 0  # Among its reader's, most urgent first.
    covered: int = 0  # Its rows before this are leased or held.
    making: int | None = None  # Of the lane, that its job is known to read.

    def move(self, start: int, stop: int, now: float) -> None:
        """Only the chunks at either edge can enter or leave. This runs for every range of every Want."""
        old_start, old_stop, entries, starts = self.start, self.stop, self.lane.entries, self.lane.starts
        self.start, self.stop = start, stop
        if not (old_start <= start <= self.covered < old_stop and self.covered < stop):  # Else it has no new gap.
            self.covered = start if start < old_start else min(max(start, self.covered), stop)
            self.reader.lacking[self] = None
        old_first, first = bisect_right(entries, old_start, key=_reach), bisect_right(entries, start, key=_reach)
        old_end, end = bisect_left(starts, old_stop), bisect_left(starts, stop)
        if first == old_first and end == old_end:
            return
        for entry in entries[first : min(end, old_first)] + entries[max(first, old_end) : end]:
            entry.wanted_by[self] = None
            entry.unspare()
            entry.offer_to(self)
        for entry in entries[old_first : min(old_end, first)] + entries[max(old_first, end) : old_end]:
            del entry.wanted_by[self]
            if not entry.wanted_by:
                entry.release(now)

    def first_gap(self) -> int | None:
        """The first of its rows that could be leased now."""
        while self.covered < self.stop:
            entry = self.lane.at(self.covered)
            if entry is None:
                return self.covered
            extent = entry.chunk.extent if entry.chunk else None
            if (extent.last or extent.failure) if extent else not self.lane.stream.info.order.plain:
                break  # The lane ends here, or may.
            self.covered = min(entry.reach, self.stop)
        return None


@dataclass(eq=False)
class Lane:
    stream: Stream
    id: LaneId
    starts: list[int] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # In order, and never overlapping.
    ranges: dict[Range, None] = field(default_factory=dict)
    generators: dict[int, Producer] = field(default_factory=dict)  # By the row that each would give next.
    hosts: dict[Producer, None] = field(default_factory=dict)  # All that may have a generator, known of or not.
    marks: dict[int, tuple[int, bool]] = field(default_factory=dict)  # At recent chunks' ends, and whether it ended.
    users: dict[int, None] = field(default_factory=dict)  # Readers with other ranks that were offered its chunks.
    making: int = 0  # How often its generator has given other rows.
    making_by_job: dict[tuple[str | None, int], int] = field(default_factory=dict)  # For ranks that come late.
    touched_at: float = 0.0

    def at(self, row: int) -> Entry | None:
        index = bisect_right(self.starts, row) - 1
        return self.entries[index] if index >= 0 and row < self.entries[index].reach else None

    def overlapping(self, start: int, stop: int) -> list[Entry]:
        first = bisect_right(self.entries, start, key=_reach)
        return self.entries[first : bisect_left(self.starts, stop)] if start < stop else []

    def next_start(self, row: int) -> int | None:
        index = bisect_right(self.starts, row)
        return self.starts[index] if index < len(self.starts) else None

    def add(self, entry: Entry) -> None:
        index = bisect_left(self.starts, entry.start)
        self.starts.insert(index, entry.start)
        self.entries.insert(index, entry)
        entry.producer.used_bytes += entry.size
        self.link(entry)

    def link(self, entry: Entry) -> None:
        for wish in self.ranges:
            if wish.start < entry.reach and entry.start < wish.stop:
                entry.wanted_by[wish] = None

    def reopen(self, row: int) -> None:
        """Rows from here on may need a lease."""
        for wish in self.ranges:
            if row < wish.covered:
                wish.covered = max(row, wish.start)
            wish.reader.lacking[wish] = self.stream.hungry[wish.reader] = None

    def suspend(self, row: int, producer: Producer) -> None:
        self.resume(row)
        self.generators[row] = producer
        self.hosts[producer] = None
        producer.generators += 1

    def resume(self, row: int) -> None:
        if producer := self.generators.pop(row, None):
            producer.generators -= 1

    def close_generators(self) -> None:
        for producer in self.hosts:
            producer.peer.send(Forget(self.stream.info.name, self.id))
        self.hosts.clear()
        for row in list(self.generators):
            self.resume(row)

    def repeats(self, extent: Extent) -> bool:
        """Whether a generator's chunk agrees with those made before. Readers check what they saw; this is for two
        ranks that each saw only one of the makings. A chunk that agrees is remembered."""
        ended = extent.last
        for row, (mark, last) in self.marks.items():
            differs = extent.start <= row <= extent.stop and marks_differ(extent.mark(row), mark)
            if (
                differs
                or (last and extent.stop > row)
                or (ended and (extent.stop < row or (extent.stop == row and not last)))
            ):
                return False
        if not extent.failure:
            self.marks[extent.stop] = (extent.mark(extent.stop), ended)
        if len(self.marks) > _MARKS_KEPT:
            del self.marks[next(iter(self.marks))]
        return True

    def witness(self, reader: Reader, end: Extent, name: str) -> None:
        """Take in what a rank was offered before, perhaps by another broker."""
        job = _job_of(reader)
        if self.repeats(end):
            self.users[reader.hello.reader] = None
            self.making_by_job.setdefault(job, self.making)
        elif self.making_by_job.setdefault(job, -1) == self.making:  # Else its next offer is refused.
            for rank in self.stream.ranks_with(reader):
                rank.peer.send(Refused("mismatch", str(unrepeatable(self.id, name))))
