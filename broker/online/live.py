"""A live stream as its readers see it: a ring of chunks and epochs' ends, and how far each job has come. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.broker.peers import Reader
from feedline.protocol import messages as m
from feedline.protocol.errors import ProtocolError
from feedline.protocol.limits import SILENCE_S
from feedline.protocol.order import Cursor
from feedline.protocol.stream import StreamInfo

GRACE_S = 10.0  # How long a reader that has vanished still holds its rows.
RETURN_S = 1.5 * SILENCE_S  # After a restart, every reader that lives is back by then.
ITEM_BYTES = 512  # What the broker's record of a chunk counts for, beside the chunk.


@dataclass(eq=False, slots=True)
class Item:
    """A chunk, or an end, which has no rows."""

    number: int
    start: int
    stop: int
    epoch: int
    epoch_start: int
    message: m.Offer | m.Ended | m.Closed
    size: int = ITEM_BYTES
    owner: object = None  # Keeps its bytes.


class Hold(NamedTuple):
    """The first row that someone's trainer hasn't had."""

    row: int
    who: str
    starving: bool = False  # It can't go on without more rows.


@dataclass(eq=False)
class LiveJob:
    """Ranks must lose the same rows or none, so what one was offered is kept until all have fetched it."""

    name: str
    ranks: int
    members: dict[Reader, Follower] = field(default_factory=dict)
    seen: set[int] = field(default_factory=set)  # Ranks that have been placed.
    left: set[object] = field(default_factory=set)  # The seats of ranks that have vanished.
    asked: object = None  # What its ranks last sought,
    found: Cursor | None = None  # where the first of them was placed,
    told: dict[int, int] = field(default_factory=dict)  # and the reader of each rank that has been since.
    offered: dict[int, Item] = field(default_factory=dict)
    offered_bytes: int = 0


@dataclass(eq=False)
class Follower:
    reader: Reader
    job: LiveJob
    seek: m.Seek | None = None  # Until its epoch begins.
    held: int | None = None  # None until it is placed.
    fetched: int = 0
    stop: int = 0  # Of the rows that it wants.
    need: int | None = None
    next: int = 0  # The item to send it,
    row: int = 0  # and where those sent have brought it.
    epoch: int = 0


class LiveStream:
    def __init__(self, info: StreamInfo, log: int, max_bytes: int) -> None:
        self.info, self.log, self.max_bytes = info, log % 2**32, max_bytes  # As a cursor holds it.
        self.items: dict[int, Item] = {}  # By number. All that are kept are at least `first`.
        self.first = self.next = 0
        self.visible = 0  # Readers get the items before this one.
        self.head = self.epoch = self.epoch_start = self.size = 0
        self.closed = False
        self.followers: dict[Reader, Follower] = {}
        self.advice = m.Advice(0, 0)
        self.holders: dict[int, m.HolderAt] = {}
        self.rows_read = 0.0
        self.awaited = "a writer to push rows"
        self.changed = False  # Since `plan`.
        self._jobs: dict[object, LiveJob] = {}
        self._vanished: dict[object, tuple[Hold, float | None]] = {}  # With when each lapses, which a tick sets.
        self._floor = 0  # The last hold's row, which counts while there is none.

    # Growing and shrinking.

    def append(self, message: m.Offer | m.Ended | m.Closed, size: int = 0, owner: object = None) -> Item:
        stop = message.chunk.extent.reach if isinstance(message, m.Offer) else self.head
        item = Item(self.next, self.head, stop, self.epoch, self.epoch_start, message, size + ITEM_BYTES, owner)
        self.items[item.number] = item
        self.next, self.head, self.size = self.next + 1, stop, self.size + item.size
        self.closed = isinstance(message, m.Closed)
        if isinstance(message, m.Ended):
            self.epoch, self.epoch_start = self.epoch + 1, stop
        return item

    def reveal(self, number: int) -> None:
        self.visible, self.changed = number, True

    def evict(self, item: Item) -> None:
        del self.items[item.number]
        self.size -= item.size
        while self.first < self.next and self.first not in self.items:
            self.first += 1

    def oldest_first(self) -> Iterator[Item]:
        """The caller may evict them meanwhile."""
        return filter(None, map(self.items.get, range(self.first, self.next)))

    @property
    def oldest(self) -> Item:
        """The first item, or one that stands for the next."""
        return self.items.get(self.first) or self._coming()

    def _coming(self) -> Item:
        return Item(self.next, self.head, self.head, self.epoch, self.epoch_start, m.Closed(0))

    def holds(self) -> list[Hold]:
        holds = [hold for hold, _ in self._vanished.values()]
        for job in self._jobs.values():
            for reader, follower in job.members.items():
                who = job.name if job.ranks == 1 else f"rank {reader.hello.rank} of {job.name}"
                if follower.seek:
                    holds.append(Hold(self.head, who, True))
                elif follower.held is not None:
                    holds.append(Hold(follower.held, who, follower.need is not None and follower.need >= self.head))
            if job.found and len(job.seen) < job.ranks and job.members:
                missing = next(rank for rank in range(job.ranks) if rank not in job.seen)
                holds.append(Hold(m.live_row(job.found), f"rank {missing} of {job.name}, which hasn't come yet,"))
        if holds:
            self._floor = min(holds).row
        return holds or [Hold(max(self._floor, self.oldest.start), "a job, since none is subscribed,")]

    def expect_readers(self) -> None:
        """After a restart. Until they are back, no one knows what they have read."""
        self._vanished[None] = Hold(self.oldest.start, "the jobs from before the broker's restart"), None

    # Readers.

    def seat(self, reader: Reader) -> None:
        hello = reader.hello
        key = (hello.job, hello.ranks) if hello.job or hello.ranks > 1 else hello.reader
        job = self._jobs.setdefault(key, LiveJob(f"job {hello.job or hello.name}", hello.ranks))
        follower = self.followers[reader] = job.members[reader] = Follower(reader, job)
        joins = self._agreed(follower, "current", self._current()) if hello.join else None
        reader.live = self
        # Jobs that were waiting for the stream all get its first rows, whichever is quickest to say where it is.
        self._vanished.setdefault(_seat_of(reader), (Hold(self.oldest.start, f"{job.name}, which is joining,"), None))
        for message in (m.ReaderWelcome(self.info, joins), *self.holders.values(), self.advice):
            reader.peer.send(message)

    def unseat(self, reader: Reader, *, vanished: bool) -> None:
        self.holds()
        follower, reader.live = self.followers.pop(reader), None
        del follower.job.members[reader]
        if vanished and follower.held is not None:
            follower.job.left = {seat for seat in follower.job.left if seat in self._vanished} | {_seat_of(reader)}
            self._vanished[_seat_of(reader)] = Hold(follower.held, f"{follower.job.name}, which has vanished,"), None
        elif not vanished:
            self._vanished.pop(_seat_of(reader), None)
        self.changed = True

    def handle(self, reader: Reader, message: m.Seek | m.Want) -> None:
        follower, self.changed = self.followers[reader], True
        if isinstance(message, m.Seek):
            follower.seek, follower.need, reader.cursor = message, None, message.held or message.cursor
            self._place(follower, message)
        elif follower.held is not None and not follower.seek:
            if len(message.ranges) != 1 or len(message.cursor.open) != 1:
                raise ProtocolError("a live stream's reader wants one range, and says where it is")
            held = m.live_row(message.cursor) if message.cursor.open[0][2] == self.log else follower.held
            self.rows_read += max(0, held - follower.held) / follower.job.ranks
            follower.held, reader.cursor = held, message.cursor
            _, follower.fetched, follower.stop = message.ranges[0]
            follower.need = message.need[1] if message.need else None

    def _current(self) -> Cursor:
        cursors = [reader.cursor for reader, f in self.followers.items() if f.held is not None and reader.cursor]
        placed = [cursor for cursor in cursors if cursor.open and cursor.open[0][2] == self.log]
        coming = self.items.get(self.visible) or self._coming()
        return max(placed, key=m.live_row, default=self._cursor_at(coming))

    def _cursor_at(self, item: Item) -> Cursor:
        return m.live_cursor(Cursor(item.epoch, row=item.start - item.epoch_start), item.start, self.log)

    def _agreed(self, follower: Follower, asked: object, found: Cursor) -> Cursor:
        """All ranks of a job that ask alike get the first answer. A rank's successor begins another round."""
        job, hello = follower.job, follower.reader.hello
        again = hello.rank in job.told and (asked is None or job.told[hello.rank] != hello.reader)
        if job.found is None or job.asked != asked or again:
            job.asked, job.found, job.told = asked, found, {}
        job.told[hello.rank] = hello.reader
        return job.found

    def locate(self, follower: Follower, seek: m.Seek) -> Cursor | m.Refused | None:
        """Where a reader goes on, or None until its epoch begins."""
        cursor, oldest, name = seek.cursor, self.oldest, f"the stream {self.info.name!r}"
        if cursor.open:
            if cursor.open[0][2] != self.log or m.live_row(cursor) > self.head:
                why = "it has been made anew since: it was removed, or its broker restarted without having it on disk"
                return m.Refused("lost", f"{name} doesn't have the rows that this position names, because {why}")
            job = follower.job
            gone = m.live_row(cursor) < min([oldest.start, *(item.start for item in job.offered.values())])
            if not gone or seek.held or cursor == job.found:
                return cursor
        elif not cursor.epoch or (cursor.epoch, oldest.start) == (oldest.epoch, oldest.epoch_start):
            emptied = isinstance(oldest.message, m.Ended) and oldest.start > oldest.epoch_start
            first = (
                m.live_cursor(Cursor(oldest.epoch + 1), oldest.stop, self.log) if emptied else self._cursor_at(oldest)
            )
            return self._agreed(follower, cursor.epoch, first)
        elif cursor.epoch > oldest.epoch:
            for item in self.oldest_first():
                if item.number < self.visible and isinstance(item.message, m.Ended) and item.epoch + 1 == cursor.epoch:
                    return m.live_cursor(cursor, item.stop, self.log)
            return m.Refused("finished", f"{name} has finished: all its writers have closed") if self.closed else None
        return m.Refused(
            "lost",
            f"{name} no longer has row {cursor.row} of epoch {cursor.epoch}. Its oldest is row "
            f"{oldest.start - oldest.epoch_start} of epoch {oldest.epoch}. Subscribe without a state to start there, "
            "or give its writers a larger capacity and max_bytes.",
        )

    def _place(self, follower: Follower, seek: m.Seek) -> None:
        found, job, reader = self.locate(follower, seek), follower.job, follower.reader
        if found is None:
            return
        follower.seek = follower.held = None
        if isinstance(found, m.Refused):
            reader.peer.send(found)
            return
        row = m.live_row(found)
        placed = seek.held and seek.held.open and seek.held.open[0][2] == self.log
        follower.held = min(row, m.live_row(seek.held)) if seek.held and placed else row
        follower.row = follower.fetched = follower.stop = row
        follower.epoch = found.epoch if self.info.live != "endless" else 0
        items = (*job.offered.values(), *self.items.values())
        later = (
            item.number for item in items if item.stop > row or (item.start == item.stop and item.epoch >= found.epoch)
        )
        follower.next = min(later, default=self.next)
        job.found = job.found or m.live_cursor(found, follower.held, self.log)
        job.seen.add(reader.hello.rank)
        self._vanished.pop(_seat_of(reader), None)
        reader.peer.send(m.Found(seek.number, found))

    def plan(self, now: float) -> None:
        if not self.changed:
            return
        self.changed = False
        for job in self._jobs.values():
            for follower in job.members.values():
                if follower.seek and (self.closed or follower.seek.cursor.epoch <= self.epoch):
                    self._place(follower, follower.seek)
                if follower.held is not None and not follower.seek:
                    self._feed(follower)
            self._trim(job)

    def _feed(self, follower: Follower) -> None:
        job, send = follower.job, follower.reader.peer.send
        while follower.next < self.visible:
            item = job.offered.get(follower.next) or self.items.get(follower.next)
            if item is None:
                kept = (number for number in job.offered if number > follower.next)
                follower.next = min([max(follower.next + 1, self.first), *kept])
                continue
            if follower.row >= follower.stop + (item.start == item.stop):
                return
            if item.start > follower.row or item.epoch > follower.epoch:
                send(m.Lost(follower.row, item.start, item.epoch, item.epoch_start))
            send(item.message)
            follower.next, follower.row = item.number + 1, max(follower.row, item.stop)
            follower.epoch = max(follower.epoch, item.epoch + isinstance(item.message, m.Ended))
            if item.number not in job.offered and self.info.live != "endless":
                job.offered[item.number] = item
                job.offered_bytes += item.size
        if follower.next == self.next and follower.row < self.head:  # The newest rows went with their producer.
            send(m.Lost(follower.row, self.head, self.epoch, self.epoch_start))
            follower.row, follower.epoch = self.head, self.epoch

    def _trim(self, job: LiveJob) -> None:
        placed = [follower for follower in job.members.values() if follower.held is not None]
        fetched = min((follower.fetched for follower in placed), default=self.head)
        sent = min((follower.next for follower in placed), default=self.next)
        all_here = len(job.seen) == job.ranks and not any(seat in self._vanished for seat in job.left)
        while job.offered:
            item = next(iter(job.offered.values()))
            passed = all_here and item.stop <= fetched and item.number < sent
            if not passed and (job.offered_bytes <= 2 * self.max_bytes or job.ranks == 1):
                return
            job.offered_bytes -= job.offered.pop(item.number).size
            if not passed and item.number not in self.items:
                self.tell_of_loss(item, placed)

    @staticmethod
    def tell_of_loss(item: Item, followers: list[Follower]) -> None:
        for follower in followers:
            if follower.fetched < item.stop and item.number < follower.next and item.start < item.stop:
                follower.reader.peer.send(m.Lost(item.start, item.stop, item.epoch, item.epoch_start))

    def tick(self, now: float) -> None:
        for key, (hold, lapses_at) in list(self._vanished.items()):
            if lapses_at is None:
                self._vanished[key] = hold, now + (RETURN_S if key is None else GRACE_S)
            elif now > lapses_at:
                del self._vanished[key]
        if not self._vanished:
            self._jobs = {key: job for key, job in self._jobs.items() if job.members}
        self.changed = True

    def why_waiting(self, reader: Reader) -> m.Waiting | None:
        follower = self.followers[reader]
        if follower.seek:
            return m.Waiting(f"epoch {follower.seek.cursor.epoch} to begin, and so for {self.awaited}")
        return m.Waiting(self.awaited) if follower.need is not None else None


def _seat_of(reader: Reader) -> object:
    hello = reader.hello
    return (hello.job, hello.rank) if hello.job else hello.reader
