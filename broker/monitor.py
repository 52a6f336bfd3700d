"""The broker's recent past: rates, waits and errors, and each job's verdict. No I/O and no clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from feedline.broker import sizing
from feedline.broker.bottleneck import Appetite, Supply, judge
from feedline.broker.directory import Stream
from feedline.broker.peers import Producer, Reader
from feedline.protocol.gauges import GAUGE_S, MAX_STEPS, Pulse, Spent, Verdict, largest_first
from feedline.protocol.messages import Made

_KEPT = 11  # Readings, a second apart.
_LEAST_S = 1.5  # Figures over less time say little.
_ERRORS_KEPT = 20


class Trouble(NamedTuple):
    at: float
    stream: str
    summary: str
    origin: str
    skipped: bool


class _Reading(NamedTuple):
    at: float
    rows: int
    busy_s: float


@dataclass(eq=False)
class Work:
    """Of a stream or a producer."""

    rows: int = 0
    busy_s: float = 0.0
    errors: int = 0
    workers: int = 0
    readings: deque[_Reading] = field(default_factory=lambda: deque(maxlen=_KEPT))
    steps: dict[str, float] = field(default_factory=dict)  # Seconds, fading.
    queued_s: float = 0.0

    def read(self, now: float) -> None:
        self.readings.append(_Reading(now, self.rows, self.busy_s))

    def rates(self, readings: int = _KEPT) -> tuple[float, float]:
        """Rows a second, and workers' worth of time, over the last readings."""
        if len(self.readings) < 2:
            return 0.0, 0.0
        first, last = self.readings[-max(2, min(readings, len(self.readings)))], self.readings[-1]
        return (last.rows - first.rows) / (last.at - first.at), (last.busy_s - first.busy_s) / (last.at - first.at)


@dataclass
class JobView:
    stream: str
    name: str
    readers: list[Reader]
    appetite: Appetite | None  # Of the rank that waits most, since the others wait for it.
    verdict: Verdict


class Monitor:
    def __init__(self, streams: dict[str, Stream], producers: dict[int, Producer], readers: dict[int, Reader]) -> None:
        self.streams, self.producers, self.readers = streams, producers, readers
        self.work: dict[Stream | Producer, Work] = defaultdict(Work)
        self.pulses: dict[Reader, deque[Pulse]] = {}
        self.troubles: deque[Trouble] = deque(maxlen=_ERRORS_KEPT)
        self.now = self._read_at = 0.0
        self._verdicts: dict[Reader, Verdict] = {}

    def made(self, stream: Stream, producer: Producer, made: Made) -> None:
        extent = made.chunk.extent
        for work in self.work[stream], self.work[producer]:
            work.rows += extent.stop - extent.start
            work.busy_s += made.seconds
        if extent.failure or extent.skips:
            self.work[stream].errors += bool(extent.failure) + sum(skip.count for skip in extent.skips)
            failure = extent.failure or extent.skips[-1].first
            name, summary, origin = stream.info.name, failure.summary[:2000], failure.origin[:1000]
            for same in [old for old in self.troubles if old[1:4] == (name, summary, origin)]:
                self.troubles.remove(same)
            self.troubles.append(Trouble(self.now, name, summary, origin, not extent.failure))

    def spent(self, spent: Spent) -> None:
        if stream := self.streams.get(spent.stream):
            work = self.work[stream]
            for step, seconds in spent.steps.items():
                work.steps[step] = work.steps.get(step, 0.0) + seconds
            work.queued_s += spent.queued_s

    def pulse(self, reader: Reader, pulse: Pulse) -> None:
        pulses = self.pulses.setdefault(reader, deque(maxlen=_KEPT))
        # The wait for the first batch isn't a bottleneck, and a loaded state may move the counts back.
        if pulses and not (pulses[-1].step and pulse.step >= pulses[-1].step and pulse.clock_s > pulses[-1].clock_s):
            pulses.clear()
        pulses.append(pulse)
        reader.peer.send(self._verdicts.get(reader, Verdict()))

    def tick(self, now: float) -> None:
        self.now = now
        if now - self._read_at < 0.9 * GAUGE_S:
            return
        self._read_at = now
        present: list[Stream | Producer] = [*self.streams.values(), *self.producers.values()]
        self.work = defaultdict(Work, {each: self.work[each] for each in present})
        self.pulses = {reader: self.pulses[reader] for reader in self.readers.values() if reader in self.pulses}
        for stream in self.streams.values():
            self._age(stream)
        for work in self.work.values():
            work.read(now)
        self._verdicts = {reader: job.verdict for job in self.jobs() for reader in job.readers} if self.pulses else {}

    def _age(self, stream: Stream) -> None:
        work, workers, fade = self.work[stream], _workers(stream), 1 - 1 / _KEPT
        work.steps = {step: seconds * fade for step, seconds in largest_first(work.steps)[: MAX_STEPS + 1]}
        work.queued_s *= fade
        if workers != work.workers:  # The past would ask again for workers that have come.
            work.workers = workers
            for each in (work, *(self.work[producer] for producer in stream.producers)):
                each.readings.clear()
            for reader in self.pulses:
                if reader.hello.stream == stream.info.name:
                    self.pulses[reader] = deque(list(self.pulses[reader])[-1:], _KEPT)

    def appetite(self, reader: Reader) -> Appetite | None:
        pulses = self.pulses.get(reader)
        if not pulses or (seconds := pulses[-1].clock_s - pulses[0].clock_s) < _LEAST_S:
            return None
        first, last = pulses[0], pulses[-1]

        def rate(name: str) -> float:
            return max(0.0, float(getattr(last, name) - getattr(first, name)) / seconds)

        return Appetite(rate("samples"), min(1.0, rate("wait_s")), rate("fetch_wait_s"), rate("network_bytes"))

    def supply(self, stream: Stream, readings: int = _KEPT) -> Supply:
        work, total_s = self.work[stream], sum(self.work[stream].steps.values()) or 1.0
        rows_per_s, busy = work.rates(readings)
        all_busy = sum(self.work[producer].rates(readings)[1] for producer in stream.producers)
        room = sum(map(sizing.job_share_bytes, stream.producers))
        ahead_bytes = (stream.advice.ahead + 1) * stream.row_bytes
        cramped = ahead_bytes > 0.75 * room or any(producer.cramped for producer in stream.producers)
        steps = {step: seconds / total_s for step, seconds in largest_first(work.steps)}
        elsewhere = max(0.0, all_busy - busy)
        return Supply(_workers(stream), rows_per_s, 0.0, busy, elsewhere, steps, work.queued_s / total_s, cramped)

    def jobs(self) -> list[JobView]:
        ranks: dict[tuple[str, str], list[Reader]] = defaultdict(list)
        for reader in self.readers.values():
            ranks[reader.hello.stream, reader.hello.job or reader.hello.name].append(reader)
        hungriest = {job: self._hungriest(readers) for job, readers in ranks.items()}
        read_per_s: dict[str, float] = defaultdict(float)
        for (name, _), (appetite, _) in hungriest.items():
            read_per_s[name] += appetite.rows_per_s if appetite else 0.0

        @cache
        def supply(stream: Stream, readings: int) -> Supply:
            return replace(self.supply(stream, readings), read_per_s=read_per_s[stream.info.name])

        return [JobView(*job, ranks[job], its[0], self._verdict(*its, supply)) for job, its in hungriest.items()]

    def _hungriest(self, readers: list[Reader]) -> tuple[Appetite | None, Reader]:
        measured = [(appetite, reader) for reader in readers if (appetite := self.appetite(reader))]
        return max(measured, key=lambda pair: pair[0].waiting, default=(None, readers[0]))

    def _verdict(self, appetite: Appetite | None, reader: Reader, supply: Callable[[Stream, int], Supply]) -> Verdict:
        stream, pulses = self.streams.get(reader.hello.stream), self.pulses.get(reader, ())
        stuck = not (appetite.fed or appetite.rows_per_s) if appetite else not any(pulse.step for pulse in pulses)
        if stream is None and reader.live is None:
            return Verdict("no producer", "no producer serves this stream; start one, or check its name", 1)
        if stuck and reader.waiting:
            return Verdict("stalled", f"it waits for {reader.waiting.reason}")
        if appetite is None or (stream and len(self.work[stream].readings) < 3):
            return Verdict()
        if stream is None:
            return judge(appetite, None, None)
        # Over the same seconds as the job, which may have just begun.
        return judge(appetite, supply(stream, len(pulses)), _open_shards(stream, reader))

    def workers_wanted(self, stream: Stream, jobs: Iterable[JobView]) -> int:
        """Enough for its hungriest job, and as many as there are while that is unclear."""
        supply, wanted = self.supply(stream), 0
        for job in jobs:
            settled = job.verdict.cause in ("trainer", "network")
            wanted = max(wanted, supply.workers_for(1) if settled else supply.workers + job.verdict.more_workers)
        return wanted


def _workers(stream: Stream) -> int:
    return max(1, sum(producer.hello.workers for producer in stream.producers if producer.at))


def _open_shards(stream: Stream, reader: Reader) -> int | None:
    order, cursor = stream.info.order, reader.cursor
    if order.plain or stream.info.live or cursor is None or not order.tasks:
        return None
    phase = order.phase_of(min(cursor.open[0][0] if cursor.open else cursor.next_task, order.tasks - 1))[0]
    return None if phase.short else min(phase.tasks, phase.parallel)
