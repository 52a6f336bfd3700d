"""The real Host, with stand-ins for its workers and its arena."""

import zlib
from collections import deque

import numpy as np

from feedline.producer.host import Death, Host
from feedline.producer.pipe import Done, Grant, Make, NeedRoom, Release
from feedline.protocol.errors import Mismatch
from feedline.protocol.limits import DEATHS_FOR_AN_ERROR
from feedline.protocol.messages import ProducerHello, Working
from feedline.protocol.order import MARK_BYTES, Extent, Failure, Skip
from feedline.protocol.table import Form, Table

from . import invariants
from .network import Peer

CHUNK_OVERHEAD_BYTES = 128
HANG_S = 2.0
_FORM = Form("array")


def table_of(rows):
    return Table(_FORM, [np.array(rows, np.int64)], len(rows))


class Arena:
    """Knows who may write where, and what a reader would find there."""

    def __init__(self, size):
        self.size = size
        self.stamps = {}  # By offset.
        self.contents = {}  # By offset: the size and the rows.
        self.writers = {}  # By worker: an offset and a size.

    def stamp(self, offset, stamp):
        if stamp:
            self.stamps[offset] = stamp
        else:
            del self.stamps[offset]

    def claim(self, worker, offset, size):
        assert offset + size <= self.size, "a slot lies outside the arena"
        stamped = [(start, self.contents[start][0]) for start in self.stamps]
        for start, length in (*self.writers.values(), *stamped):
            assert start + length <= offset or offset + size <= start, "a slot has two writers, or a stamped chunk"
        self.writers[worker] = offset, size

    def read(self, place):
        return self.contents[place.offset][1] if self.stamps.get(place.offset) == place.stamp else None


class Worker:
    """Follows the pipe's protocol as the real worker does. It stays a row ahead in a generator, as that does."""

    def __init__(self, producer, number):
        self._producer, self._world, self._number = producer, producer.world, number
        self.alive = True
        self.generators = {}  # The variant, by stream, lane and next row.
        self._orders = deque()
        self._busy = False
        self._homeless = None  # A chunk that waits for a Grant.
        self.row = 0
        self._later(self._world.pick(0.001, 0.05), producer.host.worker_ready, number)

    def _later(self, delay_s, action, *arguments):
        self._producer.after(delay_s, lambda: self.alive and action(*arguments))

    def order(self, order):
        self._orders.append(order)
        self._go_on()

    def _go_on(self):
        while self._orders and not self._busy:
            order = self._orders.popleft()
            if isinstance(order, Release):
                self.generators.pop((order.stream, order.lane, order.row), None)
            elif isinstance(order, Grant):
                (lease, *chunk), self._homeless = self._homeless, None
                if order.size:
                    self._occupy(order, 0.001, self._finish, order, lease, *chunk)
                else:
                    self.generators.pop((lease.stream, lease.lane, chunk[0].stop), None)
            elif self._homeless is None:
                self._make(order)

    def _occupy(self, slot, seconds, then, *arguments):
        self._busy = True
        self._producer.arena.claim(self, slot.offset, slot.size)
        self._later(max(0.001, seconds), then, *arguments)

    def _resume(self, lease):
        """The row and variant of the nearest generator, or of a new one."""
        mine = [key for key in self.generators if key[:2] == (lease.stream, lease.lane) and key[2] <= lease.start]
        return (max(mine)[2], self.generators.pop(max(mine))) if mine else (0, self._world.pick(0, 1))

    def _make(self, order: Make):
        lease, stream = order.lease, self._producer.streams[order.lease.stream]
        (_, epoch, task), start = lease.lane, lease.start
        from_row, variant = (start, 0) if stream.plain else self._resume(lease)
        rows = stream.lane(lease.params, epoch, task, variant)
        stop, size = start, CHUNK_OVERHEAD_BYTES
        most_bytes = min(lease.most_bytes, 2 * stream.bytes_of(start)) if self._world.chance(0.1) else lease.most_bytes
        while stop < min(start + lease.rows, len(rows)):
            if stop > start and size + stream.bytes_of(stop) > most_bytes + CHUNK_OVERHEAD_BYTES:
                break
            stop, size = stop + 1, size + stream.bytes_of(stop)
        self.row, failure = from_row, None
        bad, how = stream.poison_row(epoch, task), stream.poison and stream.poison[3]
        if order.fatal and (bad is None or order.fatal[0] <= bad):
            bad, how = order.fatal[0], "raises"
        if bad is not None and from_row <= bad < stop + (not stream.plain):
            if how != "raises":
                self.row = bad if order.careful else 0
                blame = DEATHS_FOR_AN_ERROR - 1 if how == "hangs" else 1
                self._occupy(order, HANG_S if how == "hangs" else 0.001, self.die, blame)
                return
            stop, failure = max(start, bad), Failure("poison", f"row {bad}")
        extent = Extent(start, stop, failure=failure)
        if not stream.plain:
            extent = _generated(stream, task, rows, start, stop, failure)
            if not (extent.last or failure):
                self.generators[lease.stream, lease.lane, stop] = variant
        size = CHUNK_OVERHEAD_BYTES + sum(map(stream.bytes_of, range(start, stop))) if stop > start else 0
        seconds = stream.row_s * max(1, stop - from_row) * self._producer.slowness
        self._occupy(order, seconds, self._finish, order, lease, extent, rows[start:stop], size, seconds)

    def _finish(self, slot, lease, extent, rows, size, seconds):
        host, arena = self._producer.host, self._producer.arena
        del arena.writers[self]
        self._busy = False
        if size > slot.size:
            self._world.seen["a chunk outgrows its slot"] += 1
            self._homeless = lease, extent, rows, size, seconds
            host.need_room(self._number, NeedRoom(size, lease.start))
        else:
            self._world.made.update(rows)
            arena.contents[slot.offset] = size, table_of(rows)
            host.done(self._number, Done(extent, size, "", seconds))
        self._go_on()

    def die(self, blame):
        producer = self._producer
        self._world.note(producer.name, f"loses worker {self._number}")
        self.alive = False
        producer.arena.writers.pop(self, None)
        producer.host.worker_died(self._number, Death("died", self.row, blame=blame))
        producer.workers[self._number] = Worker(producer, self._number)


def _generated(stream, task, rows, start, stop, failure):
    def mark(row):
        done = "".join(map(str, rows[:row])) if row <= len(rows) else "ended early"
        return zlib.crc32(done.encode()).to_bytes(MARK_BYTES, "little")

    last = stop >= len(rows) and not failure
    skips = tuple(
        Skip(row, 0, stream.most_skips, count, Failure("skipped", f"row {row}"))
        for (its_task, row), count in sorted(stream.skips.items())
        if its_task == task and start <= row < stop + last
    )
    return Extent(start, stop, last, failure, b"".join(map(mark, range(start, stop + 1))), skips)


class Producer(Peer):
    def __init__(self, world, name, streams, workers, arena_bytes):
        self.streams = {stream.name: stream for stream in streams}
        self.arena = world.arenas[holder := world.new_id()] = Arena(arena_bytes)
        self.arena.owner, self.slowness = self, world.pick(1, 1, 1, 5)
        hello = ProducerHello(holder, name, workers, arena_bytes, [stream.info for stream in streams])
        self.host = Host(hello, self.arena.stamp, lambda welcome: ("", 1))
        super().__init__(world, name, self.host)
        self.workers = [Worker(self, number) for number in range(workers)]

    def receive(self, sender, frame):
        try:
            super().receive(sender, frame)
        except Mismatch:
            assert self.world.seen["impostor"], "a producer was refused with no other pipeline about"
            self.leave()
            if not any(stream.edition for stream in self.streams.values()):
                self.world.after(1, self.successor)

    def tick(self):
        super().tick()
        self.host.tick()
        for worker, record in zip(self.workers, self.host.workers):
            if record.jobs and record.jobs[0].current:
                self.host.outbox.append(Working(record.jobs[0].lease.id, worker.row, 1))

    def after_round(self):
        host = self.host
        host.plan()
        for number, order in host.orders:
            self.workers[number].order(order)
        host.orders.clear()
        super().after_round()

    def check(self):
        for invariant in invariants.OF_A_HOST:
            invariant(self.host)

    def check_idle(self):
        invariants.host_is_idle(self.host)
        assert not self.arena.stamps, "a dropped chunk is still stamped"
        assert not any(worker.generators for worker in self.workers), "a worker keeps a generator for ever"

    def successor(self, edition=0, name=None):
        hello = self.host.hello
        streams = [stream.edited(edition) for stream in self.streams.values()]
        return Producer(self.world, name or self.name, streams, hello.workers, hello.arena_bytes)
