"""A stream that writers push into: when there is room, and when an epoch ends. No I/O."""

from __future__ import annotations

from functools import partial
from itertools import islice
from typing import Any

from msgspec import Struct, convert

from feedline.broker.online.followers import ITEM_BYTES, Item, JobState, LiveJob
from feedline.broker.online.kept import Change, Commons, Kept, Part, Record, needed
from feedline.broker.online.live import LiveStream
from feedline.protocol import calls as c
from feedline.protocol import messages as m
from feedline.protocol.errors import FeedlineError, Finished, ProtocolError
from feedline.protocol.limits import MAX_CHUNK_ROWS
from feedline.protocol.order import Extent, Order, Phase
from feedline.protocol.stock import Parcel
from feedline.protocol.stream import Part as Fingerprint
from feedline.protocol.stream import StreamInfo
from feedline.protocol.text import show_bytes


class StreamState(Struct):
    settings: c.StreamSettings
    oldest: tuple[int, int, int, int] = (0, 0, 0, 0)  # Its number, its row, its epoch, and that epoch's first row.
    epochs: list[int] = []  # That each declared writer is in.
    closed: list[int] = []
    has_jobs: bool = False  # Whether the log names its readers, which one of format 1 doesn't.


class Pushed(Kept):
    kind = "stream"

    def __init__(self, commons: Commons, name: str, its_id: int, state: StreamState) -> None:
        settings = self.settings = state.settings
        super().__init__(commons, name, its_id, durable=settings.durable)
        order, parts = Order((Phase(1, 1),), plain=True), (Fingerprint("a Writer's rows", "", {}),)
        info = StreamInfo(name, order, parts=parts, live="declared" if settings.writers else "open")
        max_bytes, drops = min(settings.max_bytes, commons.memory_bytes // 2), settings.on_full == "drop"
        live = self.live = LiveStream(info, its_id, max_bytes, drops=drops, durable=settings.durable)
        live.first, live.head, live.epoch, live.epoch_start = state.oldest
        live.next = live.visible = live.first
        live.holders[commons.at.holder] = commons.at
        live.advice = m.Advice((settings.capacity or c.NO_LIMIT) // 2, 0)
        self._epochs, self._closed = state.epochs or [0] * (settings.writers or 0), set(state.closed)
        self._owners: dict[int, int] = {}  # The client that last opened each index.
        self._early: dict[int, list[tuple[Parcel, int]]] = {}  # By epoch: chunks from writers that are ahead.
        self._early_rows = self._early_bytes = 0
        self._has_jobs = state.has_jobs
        self._note_awaited()

    def open(self, opening: c.OpenStream) -> c.Opened:
        self.check_same(self.settings, opening.settings)
        index, epoch = opening.index, self.live.epoch
        if self._epochs:
            if index >= len(self._epochs):
                raise FeedlineError(f"{self} has {len(self._epochs)} writers, so there is no index {index}")
            if not opening.known and self.live.closed:
                raise Finished(f"{self} has finished. Use another name, or delete it with `feedline remove`.")
            if not opening.known and index in self._closed:
                raise FeedlineError(f"writer {index} of {self} has closed, and can't be opened again")
            if not opening.known or index not in self._owners:
                self._owners[index] = opening.client
            epoch = self._epochs[index]
        self.when_saved(self._admit_readers)
        return c.Opened(self.id, epoch, self._room(index), self.live.max_bytes)

    def prepare(self, opening: c.OpenStream, change: Change, parcel: Parcel | None) -> str | None:
        index = change.index = opening.index
        if not isinstance(change.write, c.Push | c.EndEpoch | c.Close):
            raise ProtocolError(f"a {type(change.write).__name__} is out of place")
        if self._epochs and (self._owners[index] != opening.client or index in self._closed):
            raise FeedlineError(
                f"index {index} of {self} has been closed, or taken over by a newer writer. "
                "Each writer needs its own index=."
            )
        if isinstance(change.write, c.Push):
            rows, size = needed(parcel).table().rows, needed(parcel).size + ITEM_BYTES
            if not 0 < rows <= MAX_CHUNK_ROWS:
                raise ProtocolError(f"a push has from 1 to {MAX_CHUNK_ROWS} rows")
            with self.commons.lock:
                if reason := (self._wait_early if self._is_early(index) else self._make_room)(rows, size):
                    return reason
        change.first = self.live.first
        return None

    def _is_early(self, index: int) -> bool:
        return bool(self._epochs) and self._epochs[index] > self.live.epoch

    def _wait_early(self, rows: int, size: int) -> str | None:
        """Later epochs' rows have room of their own, or they could keep this epoch from ever ending."""
        over = self._early_rows + rows > (self.settings.capacity or c.NO_LIMIT)
        over |= self._early_bytes + size > min(self.live.max_bytes, self._early_bytes + self.commons.free_bytes)
        return self.live.awaited if over and self._early else None

    def _make_room(self, rows: int, size: int) -> str | None:
        live = self.live
        row = live.head + rows - (self.settings.capacity or c.NO_LIMIT)  # Those before it have to go.
        excess = max(live.size + size - live.max_bytes, size - self.commons.free_bytes)
        for item in live.oldest_first():
            if excess <= 0:
                break
            row, excess = max(row, item.stop), excess - item.size
        row = min(row, live.head)
        if row <= live.oldest.start:
            return None
        groups = live.holds()
        slow = [[hold for hold in holds if hold.row < row and not hold.starving] for holds in groups]
        if all(slow):
            hold = max(map(min, slow))
            unread = f"{live.head - hold.row} unread rows, in {show_bytes(live.size)}"
            return f"{hold.who} to read on: the stream is full, with {unread}"
        live.evict_before(min(row, max(map(min, groups)).row))  # One step may need more rows than the stream holds.
        self.catch_up()  # What was spared goes on disk before the eviction does.
        return None

    def catch_up(self) -> None:
        if self.live.unlogged:
            with self.commons.lock:
                for job in self.live.unlogged:
                    self.log(Part("job", state=job.state()))
                    self.when_saved(partial(self._job_saved, job, job.version))
                self.live.unlogged.clear()

    def _job_saved(self, job: LiveJob, version: int) -> None:
        with self.commons.lock:
            job.saved, self.live.changed = version, True

    def _room(self, index: int) -> int:
        if self.settings.capacity is None:
            return c.NO_LIMIT
        with self.commons.lock:
            unread = self._early_rows if self._is_early(index) else self.live.head - self.live.read_to()
        return max(0, self.settings.capacity - unread)

    def done(self, change: Change, value: int) -> c.Done:
        return c.Done(value, self._room(change.index))

    def apply(self, change: Change, parcel: Parcel | None) -> int:
        live, index = self.live, change.index
        parcel = parcel and self.commons.stock.adopt(parcel)
        with self.commons.lock:
            while live.first < change.first:
                live.evict(live.oldest)
            if parcel and isinstance(change.write, c.Push):
                self._add(parcel, self._epochs[index] if self._epochs else live.epoch)
            elif self._epochs:
                if isinstance(change.write, c.Close):
                    self._closed.add(index)
                else:
                    self._epochs[index] += 1
                self._end_epochs()
            elif isinstance(change.write, c.EndEpoch):
                live.append(m.Ended(live.epoch, live.head))
        self.when_saved(partial(self._reveal, live.next))
        return self._epochs[index] if self._epochs else live.epoch

    def _reveal(self, number: int) -> None:
        with self.commons.lock:
            self.live.reveal(number)

    def _add(self, parcel: Parcel, epoch: int, rows: int = 0) -> None:
        live, rows = self.live, rows or parcel.table().rows
        if epoch > live.epoch:
            self._early.setdefault(epoch, []).append((parcel, rows))
            self._early_rows += rows
            self._early_bytes += parcel.size + ITEM_BYTES
        else:
            live.append(_offer(parcel, live.head, rows), parcel.size, parcel)

    def _behind(self) -> list[int]:
        return [i for i, epoch in enumerate(self._epochs) if epoch <= self.live.epoch and i not in self._closed]

    def _end_epochs(self) -> None:
        live = self.live
        while not (self._behind() or live.closed):
            if live.head == live.epoch_start and max(self._epochs) <= live.epoch:
                live.append(m.Closed(live.epoch))
                break
            live.append(m.Ended(live.epoch, live.head))
            for parcel, rows in self._early.pop(live.epoch, ()):
                self._early_rows -= rows
                self._early_bytes -= parcel.size + ITEM_BYTES
                self._add(parcel, live.epoch, rows)
        self._note_awaited()

    def _note_awaited(self) -> None:
        if behind := self._behind():
            who = ", ".join(map(str, islice(behind, 8))) + (f" and {len(behind) - 8} more" if len(behind) > 8 else "")
            self.live.awaited = f"writer {who} (of {len(self._epochs)}) to push rows or to end epoch {self.live.epoch}"

    def state(self) -> StreamState:
        item = self.live.oldest
        oldest = item.number, item.start, item.epoch, item.epoch_start
        return StreamState(self.settings, oldest, list(self._epochs), sorted(self._closed), has_jobs=True)

    def parts(self) -> list[Record]:
        records: list[Record] = []
        with self.commons.lock:
            for job in self.live.jobs.values():
                records.append((Part("job", state=job.state()), None))
                for item in job.spared.values():
                    numbers = item.number, item.start, item.epoch, item.epoch_start
                    records.append((Part("spared", numbers), _parcel_of(item)))
        for item in self.live.items.values():
            parcel = _parcel_of(item)
            records.append((Part("rows" if parcel else type(item.message).__name__.lower(), (item.epoch,)), parcel))
        return records + [(Part("rows", (epoch,)), p) for epoch, chunks in self._early.items() for p, _ in chunks]

    def restore(self, part: Part, parcel: Parcel | None) -> None:
        live = self.live
        if part.label == "job":
            live.restore(convert(part.state, JobState))
        elif part.label == "spared":
            number, start, epoch, epoch_start = part.numbers
            rows, size = (parcel.table().rows, parcel.size) if parcel else (0, 0)
            message = _offer(parcel, start, rows) if parcel else m.Ended(epoch, start)
            item = Item(number, start, start + rows, epoch, epoch_start, message, size + ITEM_BYTES, parcel)
            next(reversed(live.jobs.values())).spare(item)
        elif parcel:
            self._add(parcel, part.numbers[0])
        else:
            live.append(m.Closed(live.epoch) if part.label == "closed" else m.Ended(live.epoch, live.head))

    def recovered(self) -> None:
        if not self._has_jobs:
            self.live.restore(JobState(("", 1, 0), "any job", {0: 0}, seen=[0]))
        self._note_awaited()
        self.live.reveal(self.live.next)
        self.live.expect_readers()
        self._admit_readers()

    def _admit_readers(self) -> None:
        with self.commons.lock:
            if not self.removed and self.commons.streams.get(self.name) is not self.live:
                self.commons.streams[self.name], self.live.changed = self.live, True

    def release(self) -> None:
        with self.commons.lock:
            self.commons.streams.pop(self.name, None)
            for reader in list(self.live.followers):
                reader.peer.send(m.Refused("lost", f"{self} has been removed"))
                self.live.unseat(reader, vanished=False)

    @property
    def held_bytes(self) -> int:
        return self.live.size + self._early_bytes + sum(job.spared_bytes for job in list(self.live.jobs.values()))

    def report(self) -> dict[str, Any]:
        live = self.live
        return {"rows": live.head - live.oldest.start, "pushed": live.head + self._early_rows, "epoch": live.epoch}


def _offer(parcel: Parcel, start: int, rows: int) -> m.Offer:
    return m.Offer(m.Chunk(m.LIVE_LANE, Extent(start, start + rows), parcel.place))


def _parcel_of(item: Item) -> Parcel | None:
    return item.owner if isinstance(item.owner, Parcel) else None
