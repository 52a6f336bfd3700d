"""A supervisor's decisions: which worker, which slot, and what to do when a worker dies. No I/O and no clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.producer.pipe import Done, Grant, Make, NeedRoom, Release
from feedline.protocol import messages as m
from feedline.protocol.errors import ProtocolError
from feedline.protocol.limits import DEATHS_FOR_AN_ERROR, MAX_GENERATORS
from feedline.protocol.order import Extent, Failure, LaneId
from feedline.protocol.space import Space
from feedline.protocol.text import show_bytes

_MOST_DEATHS = 10  # On one lease, wherever in it they were.
_TICKS_BEHIND_ANOTHER = 4  # A lease that has waited so long for another stream's sample goes to another worker,
_TICKS_TO_REPLAY = 40  # or so long, if its generator would be slow to replay there.
_TICKS_TO_FINISH = 3  # How long a new session waits for work from the last, so that its generators are reported.


class Death(NamedTuple):
    how: str
    row: int  # This and the origin are exact only if the worker was being careful.
    origin: str = ""
    stack: str = ""
    blame: int = 1  # How much it counts against the row: a hang more than a crash, and an outside freeze not at all.


@dataclass(eq=False)
class Job:
    lease: m.Lease
    size: int
    offset: int | None = None
    current: bool = True  # Whether the broker of this session knows of it.
    short: bool = False  # Whether the broker has been asked for room.
    made: bool = False  # Whether its worker has made the rows, which may still lack a slot.
    ticks_queued: int = 0
    deaths: list[Death] = field(default_factory=list)
    fatal: tuple[int, Failure] | None = None


@dataclass(eq=False)
class Worker:
    number: int
    ready: bool = False
    jobs: deque[Job] = field(default_factory=deque)  # The first is being made.
    generators: int = 0
    only: str | None = None  # The stream that it was added for, when other streams held all the workers.

    @property
    def stalled(self) -> bool:
        """Whether it holds a finished chunk that has no slot."""
        return bool(self.jobs) and self.jobs[0].offset is None


class Host:
    decode = m.Decoder(m.ProducerWelcome | m.Lease | m.Drop | m.Cancel | m.Forget | m.Refused)

    def __init__(
        self,
        hello: m.ProducerHello,
        stamp: Callable[[int, int], None],
        listen: Callable[[m.ProducerWelcome], tuple[str, int]],
    ) -> None:
        """`stamp` writes a number at an offset of the arena. `listen` opens the data port, and says where it is."""
        self.hello, self._stamp, self._listen = hello, stamp, listen
        self.outbox: list[m.Message] = []
        self.orders: list[tuple[int, Make | Grant | Release]] = []  # For workers, by number.
        self.workers = [Worker(number) for number in range(hello.workers)]
        self.space = Space(hello.arena_bytes)
        self.queue: list[Job] = []
        self.held: dict[int, m.Made] = {}  # By stamp.
        self.generators: dict[tuple[str, LaneId], dict[int, Worker]] = {}  # Then by row. Least recently used first.
        self._row_orders = {info.name: info.order for info in hello.streams}
        self._plain = {info.name for info in hello.streams if info.order.plain}
        self._last_stamp = hello.holder  # Random, so that a stamp isn't a number that rows are likely to hold.
        self._address = "", 0
        self._welcomed = False  # And yet to answer.
        self._patience = 0
        self.serving = self._returning = False

    def greet(self) -> None:
        self.outbox.append(self.hello)
        self.queue, self._welcomed, self.serving = [], False, False
        for worker in self.workers:
            for job in worker.jobs:
                job.current = False

    def handle(self, message: m.Message) -> None:
        if isinstance(message, m.Lease):
            self._check(message)
            self.queue.append(Job(message, min(message.size, self.space.size)))
        elif isinstance(message, m.Drop):
            if (made := self.held.pop(message.stamp, None)) and (place := made.chunk.place):
                self._stamp(place.offset, 0)
                self.space.give(place.offset, place.size)
            self._ask_again()  # If that wasn't enough.
        elif isinstance(message, m.Cancel):
            self._cancel(message.lease)
        elif isinstance(message, m.Forget):
            for row in list(self.generators.get((message.stream, message.lane), ())):
                self._close(message.stream, message.lane, row)
        elif isinstance(message, m.ProducerWelcome):
            self._address, self._welcomed, self._patience = self._listen(message), True, _TICKS_TO_FINISH
        elif isinstance(message, m.Refused):
            raise message.error()

    def _ask_again(self) -> None:
        for job in (*self.queue, *(worker.jobs[0] for worker in self.workers if worker.jobs)):
            job.short = False

    def _check(self, lease: m.Lease) -> None:
        order = self._row_orders.get(lease.stream)
        if order is None or lease.lane.task >= order.tasks or (order.plain and lease.start >= (order.length or 1)):
            raise ProtocolError("the broker asks for rows that this producer doesn't have")

    def tick(self) -> None:
        self._patience -= 1
        for job in self.queue:
            job.ticks_queued += 1

    def add_worker_if_starved(self) -> Worker | None:
        """For a stream that waits while other streams' samples, which may hang, hold every worker."""
        for stream in {job.lease.stream for job in self.queue if job.ticks_queued >= _TICKS_BEHIND_ANOTHER}:
            if all(w.jobs and w.jobs[0].lease.stream != stream for w in self.workers if w.only in (None, stream)):
                self.workers.append(Worker(len(self.workers), only=stream))
                return self.workers[-1]
        return None

    def _cancel(self, lease: int) -> None:
        for job in [job for job in self.queue if job.lease.id == lease]:
            self.queue.remove(job)
            self.outbox.append(m.Returned(lease))
        for worker in self.workers:
            if worker.stalled and worker.jobs[0].current and worker.jobs[0].lease.id == lease:
                self._give_up(worker)
                self.outbox.append(m.Returned(lease))

    def _give_up(self, worker: Worker) -> Job:
        self.orders.append((worker.number, Grant(0, 0)))
        return worker.jobs.popleft()

    # From workers.

    def worker_ready(self, number: int) -> None:
        self.workers[number].ready = True

    def done(self, number: int, done: Done) -> None:
        worker = self.workers[number]
        job, extent, place = worker.jobs.popleft(), done.extent, None
        lease = job.lease
        assert job.offset is not None
        self.space.give(job.offset, job.size, keep=done.size)
        if done.size:
            self._last_stamp += 1
            self._stamp(job.offset, self._last_stamp)
            place = m.Place(self.hello.holder, job.offset, done.size, self._last_stamp)
        suspended_at = None if extent.last or extent.failure or lease.stream in self._plain else extent.stop
        self._use_generator(worker, job)
        if suspended_at is not None:
            self._suspend(worker, lease, suspended_at)
        chunk = m.Chunk(lease.lane, extent, place, done.name)
        if place:
            self.held[place.stamp] = m.Made(0, lease.stream, chunk, done.seconds)
        if self.serving:
            self.outbox.append(m.Made(lease.id * job.current, lease.stream, chunk, done.seconds))
            if not job.current and suspended_at is not None:
                self.outbox.append(m.Serving(*self._address, True, [(lease.stream, lease.lane, suspended_at)]))

    def need_room(self, number: int, need: NeedRoom) -> None:
        worker = self.workers[number]
        job = worker.jobs[0]
        self._take_back(worker, keep=1)  # Their slots may be what stands in the way.
        self._free(job)
        self._ask_again()  # The broker may be counting on these leases to free some room.
        job.size = need.size
        self._use_generator(worker, job)
        if need.size > self.space.size:
            summary = (
                f"one row takes {show_bytes(need.size)}, and this producer has only {show_bytes(self.space.size)} "
                "for rows. Start it with a larger --memory."
            )
            self._fail(self._give_up(worker), Failure(summary, f"row {need.row} of epoch {job.lease.lane.epoch}"))

    def worker_died(self, number: int, death: Death) -> None:
        worker = self.workers[number]
        worker.ready, worker.generators = False, 0
        self.orders = [order for order in self.orders if order[0] != number]
        for key, rows in list(self.generators.items()):
            self.generators[key] = {row: owner for row, owner in rows.items() if owner is not worker}
            if not self.generators[key]:
                del self.generators[key]
        job = worker.jobs[0] if worker.jobs else None
        self._take_back(worker, keep=0)
        if job is None or not job.current or not death.blame:
            return
        # The first run wasn't careful, so its row is unknown and counts for whichever row comes next.
        job.deaths.append(death)
        blame = job.deaths[0].blame + sum(other.blame for other in job.deaths[1:] if other.row == death.row)
        if len(job.deaths) > 1 and (blame >= DEATHS_FOR_AN_ERROR or len(job.deaths) >= _MOST_DEATHS):
            origin = death.origin or f"row {death.row} of epoch {job.lease.lane.epoch}"
            failure = Failure(
                f"a worker {death.how}, and did so again when the sample was retried", origin, death.stack
            )
            if job.fatal or death.row <= job.lease.start:
                self.queue.remove(job)
                self._fail(job, failure)
            else:
                job.fatal = death.row, failure  # The rows before it are still made.

    def _fail(self, job: Job, failure: Failure) -> None:
        lease = job.lease
        if job.current:
            chunk = m.Chunk(lease.lane, Extent(lease.start, lease.start, failure=failure), None)
            self.outbox.append(m.Made(lease.id, lease.stream, chunk))

    def _free(self, job: Job) -> None:
        if job.offset is not None:
            self.space.give(job.offset, job.size)
        job.offset = None

    def _take_back(self, worker: Worker, keep: int) -> None:
        while len(worker.jobs) > keep:
            job = worker.jobs.pop()
            self._free(job)
            job.short = job.made = False
            if job.current:
                self.queue.insert(0, job)

    # Generators.

    def _use_generator(self, worker: Worker, job: Job) -> None:
        """The worker has gone on with its nearest generator, if it had one."""
        key = job.lease.stream, job.lease.lane
        rows = {} if job.made else self.generators.get(key, {})
        job.made = True
        used = max((row for row, owner in rows.items() if owner is worker and row <= job.lease.start), default=None)
        if used is not None:
            self._unlist(*key, used)

    def _suspend(self, worker: Worker, lease: m.Lease, row: int) -> None:
        key = lease.stream, lease.lane
        if (other := self.generators.get(key, {}).get(row)) is not None:
            (self._unlist if other is worker else self._close)(*key, row)
        self.generators[key] = {**self.generators.pop(key, {}), row: worker}
        worker.generators += 1
        if len(self.generators) > MAX_GENERATORS:
            self.handle(m.Forget(*next(iter(self.generators))))

    def _unlist(self, stream: str, lane: LaneId, row: int) -> Worker:
        worker = self.generators[stream, lane].pop(row)
        worker.generators -= 1
        if not self.generators[stream, lane]:
            del self.generators[stream, lane]
        return worker

    def _close(self, stream: str, lane: LaneId, row: int) -> None:
        worker = self._unlist(stream, lane, row)
        self.orders.append((worker.number, Release(stream, lane, row)))
        later = [at for at, owner in self.generators.get((stream, lane), {}).items() if owner is worker and at > row]
        for job in worker.jobs:
            its_lane = (job.lease.stream, job.lease.lane) == (stream, lane)
            if its_lane and not job.made and row <= job.lease.start < min(later, default=job.lease.start + 1):
                job.made = True  # It goes on with this generator before the Release arrives, and with no other.
                break

    # Deciding.

    def plan(self) -> None:
        """After any number of events."""
        busy = any(worker.jobs for worker in self.workers)
        if (
            self._welcomed
            and (self._patience <= 0 or not busy)
            and (self._returning or all(w.ready for w in self.workers))
        ):
            generators = [(*key, row) for key, rows in self.generators.items() for row in rows]
            self.outbox += [m.Serving(*self._address, self._returning, generators), *self.held.values()]
            self._welcomed, self.serving, self._returning = False, True, True
        for worker in self.workers if busy else ():
            if worker.stalled:
                job = worker.jobs[0]
                if not job.current:
                    self._give_up(worker)
                elif self._find_room(job):
                    self.orders.append((worker.number, Grant(job.offset or 0, job.size)))
                else:
                    return
        for job in list(self.queue):
            if chosen := self._worker_for(job):
                if not self._find_room(job):
                    return
                self.queue.remove(job)
                chosen.jobs.append(job)
                order = Make(job.lease, job.offset or 0, job.size, bool(job.deaths), job.fatal)
                self.orders.append((chosen.number, order))

    def _find_room(self, job: Job) -> bool:
        job.offset = self.space.take(job.size)
        if job.offset is None and not job.short:
            running = [j.lease.id for w in self.workers for j in w.jobs if j.current and j.offset is not None]
            self.outbox.append(m.Short(job.lease.id, job.size, running))
        job.short = job.offset is None
        return not job.short

    def _worker_for(self, job: Job) -> Worker | None:
        lease = job.lease

        def can_take(worker: Worker) -> bool:
            # A second job waits in the worker's pipe, but never behind another stream's, which might hang.
            behind = worker.jobs[0] if worker.jobs else None
            follows = behind is None or (behind.lease.stream == lease.stream and not behind.deaths)
            return worker.ready and len(worker.jobs) < lease.depth and follows and worker.only in (None, lease.stream)

        free = filter(can_take, self.workers)
        if lease.stream in self._plain:
            return min(free, key=lambda worker: len(worker.jobs), default=None)
        rows = self.generators.get((lease.stream, lease.lane), {})
        nearest = max((row for row in rows if row <= lease.start), default=None)
        if nearest is None:
            if not job.ticks_queued:  # A short wait for the right worker costs less than moving the generator later.
                fewest = min(worker.generators for worker in self.workers if not worker.only)
                free = filter(lambda worker: worker.generators <= fewest + 1 + fewest // 8, free)
            return min(free, key=lambda worker: (bool(worker.jobs), worker.generators), default=None)
        owner = rows[nearest]
        patience = _TICKS_BEHIND_ANOTHER if lease.movable else _TICKS_TO_REPLAY
        held_up = job.ticks_queued >= patience and owner.jobs and owner.jobs[0].lease.stream != lease.stream
        idle = next((w for w in free if not w.jobs and (held_up or 1.25 * w.generators + 2 <= owner.generators)), None)
        if idle and (held_up or (lease.movable and owner.jobs and all(j.lease.lane != lease.lane for j in owner.jobs))):
            self._close(lease.stream, lease.lane, nearest)
            return idle
        return owner if can_take(owner) else None
