"""Live streams: the real Store, LiveStream, LiveWindow and Position, with stand-in writers, workers and disk."""

import os
from collections import Counter, defaultdict
from contextlib import nullcontext
from itertools import count

import numpy as np

from feedline.broker.online.kept import Change, Commons, Head, Part
from feedline.broker.online.store import Line, Store, file_name
from feedline.consumer.live_window import LiveWindow
from feedline.consumer.position import END_OF_EPOCH, NOT_YET, Position
from feedline.protocol import calls as c
from feedline.protocol import messages as m
from feedline.protocol.arena import ArenaReader
from feedline.protocol.channel import Letter
from feedline.protocol.chunk import Slot, chunk_bytes
from feedline.protocol.cut import Cut
from feedline.protocol.errors import Finished
from feedline.protocol.order import Cursor, Extent, Order, Phase
from feedline.protocol.stock import Parcel, Stock
from feedline.protocol.stream import StreamInfo
from feedline.protocol.unpack import Unpacker

from .network import Broker, Network, Peer, Reader
from .producers import table_of
from .world import World

NAME, PER_WRITER = "rows", 10**6
_UNPACKER = Unpacker(NAME, batched=True)
_decode_record = m.Decoder(Head | Change | Part)


class Arena:
    def __init__(self, world):
        self.stock = Stock(world.new_id(), 2**22)
        self.reader = ArenaReader(self.stock.fd)
        os.close(self.stock.fd)
        world.arenas[self.stock.holder] = self


class StoringBroker(Broker):
    def __init__(self, world):
        super().__init__(world, gate=world.new_id())
        stock, self._lines = Arena(world).stock, {}
        at = m.HolderAt(stock.holder, "store", "", 1, 1)
        streams, taken = self.state.online.streams, self.state.streams.__contains__
        self.store = Store(Commons(stock, at, 2**21, streams, nullcontext(), taken, world.new_id))
        self.state.online.store, self.damage, self.report = self, self.store.damage, self.store.report
        for file, log in world.disk.items():
            records = [(_decode_record(data), chunk and stock.adopt(chunk)) for data, chunk in log]
            self.store.recover(file, iter(records)).file_bytes = len(log)

    def successor(self):
        return StoringBroker(self.world)

    def check(self):
        for stream in self.state.online.streams.values():
            assert all(job.spared_bytes == sum(i.size for i in job.spared.values()) for job in stream.jobs.values())
        for producer in self.state.producers.values():
            assert producer.used_bytes == sum(share.size for share in (*producer.leases.values(), *producer.held))

    def invite(self, number):
        salt = self.world.rng.randbytes(16)
        self._lines[salt] = Line(), None
        return m.StoreAt(number, 1, 1, salt)

    def dismiss(self, salt):
        self.store.drop(self._lines.pop(salt)[0])

    def call(self, client, salt, letter):
        if salt in self._lines:
            self._lines[salt] = line, _ = self._lines[salt][0], client
            self.store.take(line, letter)

    def tick(self):
        super().tick()
        self.store.tick()

    def after_round(self):
        super().after_round()
        self.store.plan(self.world.now)
        for save in self.store.saves():
            records = [(m.encode(record), parcel and Parcel(parcel.memory.copy())) for record, parcel in save.records]
            if save.after_bytes:  # Some reach the disk before the sync.
                self._write(save, records[: self.world.rng.randrange(len(records) + 1)])
            self.after(self.world.pick(0.001, 0.001, 0.05), self._synced, save, records)
        for salt, (line, client) in self._lines.items():
            for letter in line.outbox:
                client.after(0.001, client.answered, salt, letter)
            line.outbox.clear()
        super().after_round()

    def _write(self, save, records):
        disk, file = self.world.disk, file_name(save.kept.name)
        disk[file] = disk.get(file, [])[: save.after_bytes] + records
        return len(disk[file])

    def _synced(self, save, records):
        if self.world.disk_full:
            self.world.seen["the disk is full"] += 1
            self.store.failed(save, "No space left", file_intact=True)
        else:
            self.store.saved(save, self._write(save, records))
            save.kept.file_bytes *= not self.world.chance(0.2)  # So that the next save writes the log afresh.


class Writer(Peer):
    """It has all its calls ready, and keeps a few on their way."""

    decode = m.Decoder(m.StoreAt)

    def __init__(self, world, index, settings, epochs):
        self.outbox, self._salt, self._known, self._id = [], None, 0, world.new_id()
        self._settings, self._index, rows, self.epoch_of = settings, index, count(index * PER_WRITER), {}
        calls = []
        for epoch in range(epochs):
            for _ in range(world.pick(3, 3, 6, 15)):
                table = table_of([next(rows) for _ in range(world.pick(1, 1, 2, 5))])
                self.epoch_of |= dict.fromkeys(table.columns[0].tolist(), epoch)
                Slot(memory := np.zeros(chunk_bytes(table), np.uint8)).write(table)
                calls.append((c.Push(), Parcel(memory)))
            calls += [(c.EndEpoch(), None)] * bool(settings.writers or epoch < epochs - 1 or not index)
        calls += [(c.Close(), None)] * bool(settings.writers)
        self.calls, self._sent = {n: Letter(n, *call) for n, call in enumerate(calls, 1)}, 0
        super().__init__(world, f"writer {index}", self)

    def greet(self):
        self._salt = None
        self.outbox.append(m.StoreHello())

    def handle(self, at):
        self._salt, self._broker, self._sent = at.salt, self.world.broker, 0
        self._post(Letter(0, c.OpenStream(self._id, NAME, self._known, self._settings, self._index)))

    def _post(self, letter):
        self._broker.after(0.001, self._broker.call, self, self._salt, letter)

    def answered(self, salt, letter):
        if salt != self._salt or isinstance(letter.message, c.Pending):
            return
        assert not isinstance(letter.message, m.Refused), letter.message
        self._known = getattr(letter.message, "id", self._known)
        self.calls.pop(letter.number, None)
        self.after(self.world.pick(0, 0.01, 0.2), self._send_more, salt)

    def _send_more(self, salt):
        for number in list(self.calls)[:3] if salt == self._salt else ():
            if number > self._sent:
                self._sent = number
                self._post(self.calls[number])


class Simulator(Peer):
    """A producer of fl.live, whose rows are all different."""

    decode = m.Decoder(m.ProducerWelcome | m.Lease | m.Drop | m.Cancel)

    def __init__(self, world, name):
        self.outbox, self._stock, self._held = [], Arena(world).stock, {}
        self.name = name
        super().__init__(world, name, self)

    def successor(self):
        Simulator(self.world, self.name)

    def greet(self):
        info = StreamInfo(NAME, Order((Phase(1, 1),), plain=True), live="endless")
        self._held.clear()
        self.outbox.append(m.ProducerHello(self._stock.holder, self.name, 2, 40_000, [info]))

    def handle(self, message):
        if isinstance(message, m.ProducerWelcome):
            self.outbox.append(m.Serving("", 1))
        elif isinstance(message, m.Drop):
            del self._held[message.stamp]
        elif isinstance(message, m.Lease):
            self.after(self.world.pick(0.001, 0.02), self._make, message, self.caller.session)

    def _make(self, lease, session):
        if session is self.caller.session:
            rows = [next(self.world.row_ids) for _ in range(self.world.pick(1, lease.rows))]
            parcel = self._stock.pack(table_of(rows))
            self._held[parcel.place.stamp] = parcel
            chunk = m.Chunk(lease.lane, Extent(0, len(rows)), parcel.place)
            self.outbox.append(m.Made(lease.id, NAME, chunk, 0.001))


class Rank(Reader):
    def __init__(self, world, job, cut, step_s, steps=-1, breaks_after=None, joins=False, prefetch=None):
        hello = m.ReaderHello(world.new_id(), job, NAME, job, cut.rank, cut.ranks, join=joins)
        super().__init__(world, f"{job}.{cut.rank}", LiveWindow(hello, prefetch))
        self.cut, self._step_s, self.breaks_after = cut, step_s, breaks_after
        self.position, self.epochs = None, defaultdict(list)
        self.began_at = None  # A row of the stream.
        self.read_on(steps)

    def read_on(self, steps=-1):
        """It is `finished` after so many, or at the stream's end."""
        self._left, self.finished = steps, False
        self.after(0, self._train)

    def receive(self, sender, frame):
        super().receive(sender, frame)
        if self.began_at is None and self.window._held.open:
            self.began_at = m.live_row(self.window._held)

    def after_round(self):
        for piece in self.window.pieces():
            arena = self.world.arenas[piece.place.holder].reader
            if arena.holds(piece.place):
                self.window.fetched(
                    piece, piece.filling.gather.copy(piece.span.at, arena.table(piece.place), piece.rows)
                )
            else:
                self.window.missed(piece, "gone")
        self.window.tell()
        super().after_round()

    def _train(self):
        if self.window.welcome and not self.position:
            first = self.window.welcome.cursor or Cursor()
            self.position = Position(self, self.cut, _UNPACKER, _UNPACKER.items, first)
        try:
            batch = self.position.next() if self.position else NOT_YET
        except Finished:
            self.finished = True
            return
        if batch is END_OF_EPOCH:
            self.position.next_epoch()
        elif batch is not NOT_YET:
            self.epochs[self.position.epoch].append(batch.tolist())
            self._left -= 1
            if len(self.epochs[self.position.epoch]) == self.breaks_after:
                self.position.next_epoch()
        self.finished = not self._left
        if self._left:
            self.after(0.03 if batch is NOT_YET else self._step_s, self._train)


def _fault(world, fault):
    """Each is over sooner than a job's grace."""
    victim = world.pick(world.broker, *world.living(Simulator))
    world.faults.append(fault)
    if fault == "kill":
        victim.kill()
        world.run_for(world.pick(0.01, 1))
        victim.successor()
    elif fault == "session":
        peer = world.pick(*world.living(Peer))
        peer.after(0, lambda: peer.caller.restart(peer.now))
    elif fault == "freeze":
        (frozen := world.pick(world.broker, *world.living(Peer))).freeze()
        world.run_for(world.pick(0.5, 5))
        frozen.thaw()
    else:
        world.disk_full, world.network.storms = fault == "disk", fault == "storm"
        world.run_for(1)
        world.disk_full, world.network.storms = False, 0


def online_world(seed):
    world = World(seed)
    world.network, world.tick_s = Network(world, (0.001, 0.001, 0.02)), 0.25
    world.disk, world.disk_full, world.row_ids = {}, False, count()
    StoringBroker(world)
    return world


def _start_job(world, name, size, step_s, *, endless, late):
    """Returns the list that its ranks appear in, each at a time and a pace of its own."""
    batch, joins, ranks = world.pick(2, 3, 7), late and name == "b" and world.chance(0.5), [None] * size
    steps, breaks_after = (40, None) if endless else (-1, world.pick(None, None, None, 2))

    def start(rank):
        its_step_s, prefetch = step_s * world.pick(1, 1, 5), world.pick(None, None, 1, 2)
        ranks[rank] = Rank(world, name, Cut(batch, size, rank), its_step_s, steps, breaks_after, joins, prefetch)

    for rank in range(size):
        world.after(world.pick(0, 0.1, 0.5) * late, start, rank)
    return ranks


def simulate_online(seed, *, lagging=False):
    """With `lagging`, a job of several ranks falls behind another under "drop", while brokers are killed."""
    world = online_world(seed)
    pick = (lambda *choices: choices[-1]) if lagging else world.pick
    kind = world.pick("declared", "declared", "open", *["endless"] * (not lagging))
    on_full, epochs, writers = "drop" if kind == "endless" else pick("wait", "drop"), pick(1, 2, 4), []
    how = {"endless": kind == "endless", "late": kind != "endless" and world.chance(0.2)}
    jobs = [_start_job(world, "a", pick(2, 3, 1), pick(0.3, 0.02, 0.001), **how)]
    if pick(False, True, True):
        jobs.append(_start_job(world, "b", pick(1, world.pick(2, 3)), pick(0.001, 0.02, world.pick(0.1, 0.3)), **how))
    if kind == "endless":
        for number in range(world.pick(1, 2)):
            Simulator(world, f"simulator {number}")
    else:
        declared = world.pick(1, 2, 3) if kind == "declared" else None
        settings = c.StreamSettings(declared, pick(None, world.pick(5, 12)), world.pick(4096, 2**30), on_full)
        writers = [Writer(world, index, settings, epochs) for index in range(declared or 1)]
    for _ in range(pick(0, 1, 3, 6)):
        world.run_for(world.pick(0.01, 0.1, 0.5) + 0.3 * lagging)
        _fault(world, pick("freeze", "session", "disk", "storm", "kill", "kill", "kill"))
    world.run_until(lambda: all(map(all, jobs)))
    ranks = [rank for job in jobs for rank in job]

    def done(rank):
        return rank.finished or (kind == "open" and rank.position and rank.position.epoch >= epochs)

    deadline = world.now + 120
    world.run_until(lambda: all(map(done, ranks)) or world.now > deadline)
    waits = {rank.name: rank.window.waiting.reason for rank in ranks if not done(rank)}
    assert not waits, f"seed {seed}: {kind}, {on_full}, {world.faults}: still waiting: {waits}"
    epoch_of = {row: epoch for writer in writers for row, epoch in writer.epoch_of.items()}
    for job in jobs:
        check_job(world, job, kind, on_full == "drop" and len(jobs) > 1, epoch_of)
    if kind != "endless" and not any(rank.window.welcome.cursor for rank in ranks):
        assert min(rank.began_at for rank in ranks) == 0, f"seed {seed}: rows went with no reader"
    return Counter([kind, on_full, *world.faults]) + world.seen


def check_job(world, job, kind, may_lose, epoch_of):
    story = f"seed {world.seed}: {kind}, {may_lose=}, {world.faults}, {job[0].cut}"
    read = [(row, epoch) for rank in job for epoch, steps in rank.epochs.items() for step in steps for row in step]
    dropped = {rank.window.stats()["rows_dropped"] for rank in job}
    assert len(read) == len(dict(read)), f"{story}: a row came twice"
    if kind == "endless":
        return
    world.seen["ranks lose rows and a broker"] += max(dropped) > 0 and len(job) > 1 and "kill" in world.faults
    assert len({tuple((e, len(steps)) for e, steps in rank.epochs.items()) for rank in job}) == 1, (
        f"{story}: steps differ"
    )
    assert all(epoch == epoch_of[row] or (kind == "open" and epoch > epoch_of[row]) for row, epoch in read), story
    steps = [step for epoch in job[0].epochs for step in zip(*(rank.epochs[epoch] for rank in job))]
    rows = [row for step in steps for batch in step for row in batch]
    for writer in {row // PER_WRITER for row in rows}:
        its = [row for row in rows if row // PER_WRITER == writer]
        assert its == sorted(its), f"{story}: out of order"
    assert len(dropped) == 1 and (may_lose or dropped == {0}), f"{story}: the ranks have lost {dropped}"
    unread = len(epoch_of) - job[0].began_at - len(rows) - dropped.pop() - job[0].position.rows_passed_over
    carried = 2 * (kind == "open")  # Fewer than some job's ranks, they wait for another epoch.
    assert unread >= 0 and (unread <= carried or job[0].breaks_after), f"{story}: {unread} rows aren't counted"
