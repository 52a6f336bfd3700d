"""A live stream as its readers see it: a ring of chunks and epochs' ends, and who is offered which. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from feedline.broker.online.followers import ITEM_BYTES, Follower, Hold, Item, JobKey, JobState, LiveJob, Start
from feedline.broker.peers import Reader
from feedline.protocol import messages as m
from feedline.protocol.errors import ProtocolError
from feedline.protocol.order import Cursor
from feedline.protocol.stream import StreamInfo

GRACE_S = 10.0  # How long a reader that is joining, or has vanished, holds its rows.


class LiveStream:
    def __init__(
        self, info: StreamInfo, log: int, max_bytes: int, *, drops: bool = False, durable: bool = False
    ) -> None:
        self.info, self.log, self.max_bytes = info, log % 2**32, max_bytes  # As a cursor holds it.
        self._drops, self._durable = drops, durable
        self.items: dict[int, Item] = {}  # By number. All that are kept are at least `first`.
        self.first = self.next = 0
        self.visible = 0  # Readers get the items before this one.
        self.head = self.epoch = self.epoch_start = self.size = 0
        self.closed = False
        self.jobs: dict[JobKey, LiveJob] = {}
        self.followers: dict[Reader, Follower] = {}  # Those that are here.
        self.unlogged: dict[LiveJob, None] = {}  # For the store to write down.
        self.advice = m.Advice(0, 0)
        self.holders: dict[int, m.HolderAt] = {}
        self.rows_read = 0.0
        self.awaited = "a writer to push rows"
        self.changed = False  # Since `plan`.
        self._floor = 0  # How far the last jobs had read, which counts while there is none.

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

    def evict_before(self, row: int) -> None:
        """What a job has been offered, and hasn't read on every rank, is spared for it."""
        read = {job: job.slowest()[0] for job in self.jobs.values()}
        for job in read:
            job.trim()
        for item in self.oldest_first():
            if not item.is_before(row) or item.number >= self.visible:
                return
            self.evict(item)
            for job, its_row in read.items():
                if item.number < job.frontier and not item.is_before(its_row):
                    job.spare(item)
                    self._note(job)

    def oldest_first(self, number: int = 0) -> Iterator[Item]:
        """The caller may evict them meanwhile."""
        return filter(None, map(self.items.get, range(max(number, self.first), self.next)))

    def _kept_for(self, job: LiveJob, number: int = 0) -> Iterator[Item]:
        spared = (item for item in job.spared.values() if number <= item.number < self.first)
        return chain(spared if number < self.first else (), self.oldest_first(number))

    @property
    def oldest(self) -> Item:
        """The first item, or one that stands for the next."""
        return self.items.get(self.first) or self._coming()

    def _coming(self) -> Item:
        return Item(self.next, self.head, self.head, self.epoch, self.epoch_start, m.Closed(0))

    def holds(self) -> list[list[Hold]]:
        """Rows may go once all of one list have had them. A stream that drops has a list for each job."""
        groups = [holds for job in self.jobs.values() if (holds := self._holds_of(job))]
        if not groups:
            return [[Hold(max(self._floor, self.oldest.start), "a job, since none is subscribed,")]]
        if not self._drops or any(f.expected for job in self.jobs.values() for f in job.followers.values()):
            groups = [list(chain(*groups))]
        self._floor = max(map(min, groups)).row
        return groups

    def read_to(self) -> int:
        return max(map(min, self.holds())).row

    def _holds_of(self, job: LiveJob) -> list[Hold]:
        holds = []
        for follower in job.followers.values():
            who = job.who(follower.rank)
            if follower.seek:
                ahead = follower.seek.cursor.epoch > self.epoch
                holds.append(Hold(self.head if ahead else self.oldest.start, who, ahead))
            elif follower.held is not None:
                holds.append(Hold(follower.held, who, follower.need is not None and follower.need >= self.head))
            elif follower.kept:
                holds.append(follower.kept)
        return [*holds, absentee] if (absentee := job.absentee()) else holds

    # On disk. After a restart the broker knows whom to wait for, where each job began, and what it has lost.

    def _note(self, job: LiveJob) -> None:
        if self._durable:
            self.unlogged[job] = None

    def _decided(self, job: LiveJob) -> None:
        """Its ranks hear nothing more until this is saved, along with every eviction so far."""
        job.version += self._durable
        self._note(job)

    def restore(self, state: JobState) -> None:
        job = self.jobs.setdefault(state.key, LiveJob(state.key, state.name))
        job.followers = {its_id: Follower(its_id, rank, job) for its_id, rank in state.readers.items()}
        job.seen, job.start, job.frontier = set(state.seen), state.start, state.frontier
        first, stop = state.spared
        while job.spared and not first <= next(iter(job.spared)) < stop:
            job.release_first()
        for number in range(max(first, self.first), min(stop, self.next)):  # The next record evicts these.
            job.spare(self.items[number])
        if not job.followers:
            del self.jobs[job.key]

    def expect_readers(self) -> None:
        for job in self.jobs.values():
            for follower in job.followers.values():
                who = f"{job.who(follower.rank)}, which isn't back since the broker's restart,"
                follower.kept = Hold(self.oldest.start, who)
                if follower.rank in job.seen:
                    follower.expected, follower.reached = True, 0

    def _stop_expecting(self, follower: Follower) -> None:
        """It won't say what it was offered, so that may have been anything."""
        if follower.expected:
            follower.expected, follower.job.frontier = False, self.next
            self._note(follower.job)

    # Readers.

    def seat(self, reader: Reader) -> None:
        hello = reader.hello
        key = hello.job or "", hello.ranks, 0 if hello.job or hello.ranks > 1 else hello.reader
        job = self.jobs.setdefault(key, LiveJob(key, f"job {hello.job or hello.name}"))
        follower = job.followers.get(hello.reader) or self._newcomer(job, hello)
        self.followers[reader], reader.live = follower, self
        follower.reader, follower.lapses_at = reader, None
        joins = self._agreed(follower, "current", self._current()) if hello.join else None
        for message in (m.ReaderWelcome(self.info, joins), *self.holders.values(), self.advice):
            follower.send(message)

    def _newcomer(self, job: LiveJob, hello: m.ReaderHello) -> Follower:
        if hello.rank in job.seen and not any(other.reader for other in job.followers.values()):
            job.seen, job.start = set(), None  # The job has been started again.
        # Jobs that were waiting for the stream all get its first rows, whichever is quickest to say where it is.
        joining = Hold(self.oldest.start, f"{job.name}, which is joining,")
        follower = job.followers[hello.reader] = Follower(hello.reader, hello.rank, job, None, joining)
        follower.first = self._beginning()
        self._decided(job)
        return follower

    def unseat(self, reader: Reader, *, vanished: bool) -> None:
        self.holds()
        follower, reader.live = self.followers.pop(reader), None
        if follower.held is not None:
            follower.kept = Hold(follower.held, f"{follower.job.name}, which has vanished,")
        follower.reader = follower.seek = follower.held = follower.need = None
        follower.mail.clear()
        if not vanished:
            self._forget(follower)
        self.changed = True

    def _forget(self, follower: Follower) -> None:
        job = follower.job
        self._stop_expecting(follower)
        del job.followers[follower.id]
        if not job.followers:
            del self.jobs[job.key]
        self._note(job)

    def handle(self, reader: Reader, message: m.Seek | m.Want) -> None:
        follower, self.changed = self.followers[reader], True
        if isinstance(message, m.Seek):
            follower.seek, follower.need, reader.cursor = message, None, message.held or message.cursor
            self._place(follower, message)
        elif follower.held is not None and not follower.seek:
            if len(message.ranges) != 1 or len(message.cursor.open) != 1:
                raise ProtocolError("a live stream's reader wants one range, and says where it is")
            held = m.live_row(message.cursor) if self._is_placed(message.cursor) else follower.held
            self.rows_read += max(0, held - follower.held) / follower.job.ranks
            follower.held, follower.reached, reader.cursor = held, held, message.cursor
            _, follower.fetched, follower.stop = message.ranges[0]
            follower.need = message.need[1] if message.need else None
            if follower.expected:  # Its first Want reaches as far as it had been offered.
                self._feed(follower)
                follower.expected = False

    def _is_placed(self, cursor: Cursor | None) -> bool:
        return bool(cursor and cursor.open and cursor.open[0][2] == self.log)

    def _current(self) -> Cursor:
        cursors = [reader.cursor for reader, f in self.followers.items() if f.held is not None and reader.cursor]
        coming = self.items.get(self.visible) or self._coming()
        return max(filter(self._is_placed, cursors), key=m.live_row, default=self._cursor_at(coming))

    def _beginning(self) -> Cursor:
        oldest = self.oldest
        if isinstance(oldest.message, m.Ended) and oldest.start > oldest.epoch_start:
            return m.live_cursor(Cursor(oldest.epoch + 1), oldest.stop, self.log)
        return self._cursor_at(oldest)

    def _cursor_at(self, item: Item) -> Cursor:
        return m.live_cursor(Cursor(item.epoch, row=item.start - item.epoch_start), item.start, self.log)

    def _agreed(self, follower: Follower, asked: int | str | None, found: Cursor) -> Cursor:
        """All ranks of a job that ask alike get the first answer. A rank's successor begins another round."""
        job, start = follower.job, follower.job.start
        told = start and start.told.get(follower.rank)
        if start is None or start.asked != asked or (told and (asked is None or told != follower.id)):
            start = job.start = Start(asked, found)
        if start.told.get(follower.rank) != follower.id:
            start.told[follower.rank] = follower.id
            self._decided(job)
        return start.found

    def locate(self, follower: Follower, seek: m.Seek) -> Cursor | m.Refused | None:
        """Where a reader goes on, or None until its epoch begins."""
        cursor, job, name = seek.cursor, follower.job, f"the stream {self.info.name!r}"
        if cursor.open:
            if not self._is_placed(cursor) or m.live_row(cursor) > self.head:
                why = "it has been made anew since: it was removed, or its broker restarted without having it on disk"
                return m.Refused("lost", f"{name} doesn't have the rows that this position names, because {why}")
            gone = m.live_row(cursor) < next(self._kept_for(job), self.oldest).start
            if not gone or seek.held or (job.start and cursor == job.start.found):
                return cursor
        elif not cursor.epoch:
            return self._agreed(follower, 0, follower.first or self._beginning())
        elif cursor.epoch > self.epoch:
            return m.Refused("finished", f"{name} has finished: all its writers have closed") if self.closed else None
        else:
            item = next((item for item in self._kept_for(job) if item.epoch_after >= cursor.epoch), None)
            if item is None or item.number >= self.visible:
                return None
            epoch, row = (cursor.epoch, item.stop) if item.epoch < cursor.epoch else (item.epoch, item.epoch_start)
            # After a break, a job that lags loses rows as it would have without one.
            if seek.held or (epoch == cursor.epoch and row >= item.start):
                job.frontier = max(job.frontier, item.number + 1)
                self._decided(job)
                return m.live_cursor(Cursor(epoch), row, self.log)
        oldest = self.oldest
        return m.Refused(
            "lost",
            f"{name} no longer has row {cursor.row} of epoch {cursor.epoch}. Its oldest is row "
            f"{oldest.start - oldest.epoch_start} of epoch {oldest.epoch}. Subscribe without a state to start there, "
            "or give its writers a larger capacity and max_bytes.",
        )

    def _place(self, follower: Follower, seek: m.Seek) -> None:
        found, job = self.locate(follower, seek), follower.job
        if not isinstance(found, Cursor):
            self._stop_expecting(follower)
            if found:
                follower.seek = follower.held = follower.kept = follower.reached = None
                follower.send(found)
            return
        if follower.reached is None and job.key[0]:  # It takes the place of a process that has died.
            for other in [other for other in job.followers.values() if other.rank == follower.rank]:
                if other.reader is None:
                    self._forget(other)
        row = follower.row = follower.fetched = follower.stop = m.live_row(found)
        follower.seek = follower.kept = follower.first = follower.lapses_at = None
        follower.held = min(row, m.live_row(seek.held)) if seek.held and self._is_placed(seek.held) else row
        follower.reached = follower.held
        follower.epoch = found.epoch if self.info.live != "endless" else 0
        later = (i for i in self._kept_for(job) if i.stop > row or (i.start == i.stop and i.epoch >= found.epoch))
        follower.next = next(later, self._coming()).number
        job.frontier = max(job.frontier, follower.next)
        if follower.rank not in job.seen:
            job.seen.add(follower.rank)
            job.start = job.start or Start(None, m.live_cursor(found, follower.held, self.log))
            self._decided(job)
        follower.send(m.Found(seek.number, found))

    def plan(self, now: float) -> None:
        if not self.changed:
            return
        self.changed = False
        for job in self.jobs.values():
            job.trim()
        for follower in self.followers.values():
            follower.deliver()
            if follower.seek and (self.closed or follower.seek.cursor.epoch <= self.epoch):
                self._place(follower, follower.seek)
            if follower.held is not None and not follower.seek:
                self._feed(follower)

    def _waits_for(self, follower: Follower) -> str | None:
        """A slower rank of its job, for which as much is spared as the stream holds."""
        if follower.job.spared_bytes <= self.max_bytes or follower.expected:
            return None
        row, who = follower.job.slowest()
        return who if row < (follower.reached or 0) else None

    def _feed(self, follower: Follower) -> None:
        job, stop = follower.job, follower.stop
        visible = min(self.visible, job.frontier) if self._waits_for(follower) else self.visible
        for item in self._kept_for(job, follower.next) if follower.row <= stop else ():
            if item.number >= visible or follower.row >= stop + (item.start == item.stop):
                return
            if item.start > follower.row or item.epoch > follower.epoch:
                if item.number >= job.frontier:  # Or a job whose step spans chunks might never catch a whole one.
                    stop += max(0, item.start - follower.row)
                self._decided(job)
                follower.send(m.Lost(follower.row, item.start, item.epoch, item.epoch_start))
            follower.send(item.message)
            follower.next, follower.row = item.number + 1, max(follower.row, item.stop)
            follower.epoch = max(follower.epoch, item.epoch_after)
            job.frontier = max(job.frontier, follower.next)

    def tick(self, now: float) -> None:
        for follower in [follower for job in self.jobs.values() for follower in job.followers.values()]:
            if follower.reader and not follower.kept:
                continue
            if follower.lapses_at is None:
                follower.lapses_at = now + GRACE_S
            elif now > follower.lapses_at and follower.reader:
                self._stop_expecting(follower)
                follower.kept = follower.first = follower.lapses_at = None
            elif now > follower.lapses_at:
                self._forget(follower)
        self.changed = True

    def why_waiting(self, reader: Reader) -> m.Waiting | None:
        follower = self.followers[reader]
        if follower.mail:
            return m.Waiting("the broker to note this job's place on its disk")
        if follower.seek:
            return m.Waiting(f"epoch {follower.seek.cursor.epoch} to begin, and so for {self.awaited}")
        if follower.need is None:
            return None
        slower = self._waits_for(follower)
        return m.Waiting(f"{slower} to read on, so that all ranks lose the same rows" if slower else self.awaited)
