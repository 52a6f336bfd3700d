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

from .network import Broker, Network, Peer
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


class Rank(Peer):
    def __init__(self, world, job, cut, step_s, most_steps):
        hello = m.ReaderHello(world.new_id(), job, NAME, job, cut.rank, cut.ranks)
        self.window = LiveWindow(hello, world.pick(None, None, 2))
        super().__init__(world, f"{job}.{cut.rank}", self.window)
        self.seek, self.cut, self._step_s, self._left = self.window.seek, cut, step_s, most_steps
        self.position, self.epochs, self.finished = None, defaultdict(list), False
        self.after(0, self._train)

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

    def next_block(self):
        block = next((block for block in self.window.ready if not block.used), None)
        if block:
            block.begun = True
        elif self.window.error:
            raise self.window.error
        return block

    def _train(self):
        if self.window.welcome and not self.position:
            self.position = Position(self, self.cut, _UNPACKER, _UNPACKER.items, Cursor())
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
        self.finished = not self._left
        if self._left:
            self.after(0.03 if batch is NOT_YET else self._step_s, self._train)


def _fault(world):
    """Each is over sooner than a job's grace."""
    fault = world.pick("kill", "kill", "kill", "freeze", "session", "disk", "storm")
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


def simulate_online(seed):
    world = World(seed)
    world.network, world.tick_s = Network(world, (0.001, 0.001, 0.02)), 0.25
    world.disk, world.disk_full, world.row_ids = {}, False, count()
    StoringBroker(world)
    kind, epochs, writers = world.pick("declared", "declared", "open", "endless"), world.pick(1, 2, 4), []
    on_full = "drop" if kind == "endless" else world.pick("wait", "wait", "drop")
    jobs = []
    for name in "ab"[: world.pick(1, 2, 2)]:
        size, batch, step_s = world.pick(1, 2, 3), world.pick(2, 3, 7), world.pick(0.001, 0.02, 0.3)
        steps = 40 if kind == "endless" else -1
        jobs.append([Rank(world, name, Cut(batch, size, rank), step_s, steps) for rank in range(size)])
    ranks = [rank for job in jobs for rank in job]
    if kind == "endless":
        for number in range(world.pick(1, 2)):
            Simulator(world, f"simulator {number}")
    else:
        number = world.pick(1, 2, 3) if kind == "declared" else 1
        settings = c.StreamSettings(number if kind == "declared" else None, world.pick(5, 12, None), on_full=on_full)
        writers = [Writer(world, index, settings, epochs) for index in range(number)]
    for _ in range(world.pick(0, 1, 3, 6)):
        world.run_for(world.pick(0.01, 0.1, 0.5))
        _fault(world)

    def done(rank):
        return rank.finished or (kind == "open" and rank.position and rank.position.epoch == epochs)

    deadline = world.now + 120
    world.run_until(lambda: all(map(done, ranks)) or world.now > deadline)
    waits = {rank.name: rank.window.waiting.reason for rank in ranks if not done(rank)}
    assert not waits, f"seed {seed}: {kind}, {on_full}, {world.faults}: still waiting: {waits}"
    for job in jobs:
        _check(world, job, kind, on_full, {row: e for writer in writers for row, e in writer.epoch_of.items()})
    return Counter([kind, on_full, *world.faults]) + world.seen


def _check(world, job, kind, on_full, epoch_of):
    story = f"seed {world.seed}: {kind}, {on_full}, {world.faults}, {job[0].cut}"
    read = [(row, epoch) for rank in job for epoch, steps in rank.epochs.items() for step in steps for row in step]
    dropped = {rank.window.stats()["rows_dropped"] for rank in job}
    world.seen["rows are dropped"] += max(dropped) > 0
    forgotten = (
        on_full == "drop" and "kill" in world.faults
    )  # What keeps ranks' losses alike is in the broker's memory.
    assert len(read) == len(dict(read)) or (forgotten and kind == "open" and job[1:]), f"{story}: a row came twice"
    if kind == "endless" or forgotten:
        return
    assert len({tuple((e, len(steps)) for e, steps in rank.epochs.items()) for rank in job}) == 1, (
        f"{story}: steps differ"
    )
    assert all(epoch == epoch_of[row] or (kind == "open" and epoch > epoch_of[row]) for row, epoch in read), story
    steps = [step for epoch in job[0].epochs for step in zip(*(rank.epochs[epoch] for rank in job))]
    rows = [row for step in steps for batch in step for row in batch]
    for writer in {row // PER_WRITER for row in rows}:
        its = [row for row in rows if row // PER_WRITER == writer]
        assert its == sorted(its), f"{story}: out of order"
    if on_full == "wait":
        assert dropped == {0} and len(epoch_of) - len(rows) < (len(job) if kind == "open" else 1), f"{story}: rows lost"
