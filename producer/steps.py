"""The steps within a task: one generator each."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from operator import index
from typing import Any

import numpy as np

from feedline.producer.calls import map_columns, name_of, on_field
from feedline.producer.context import derive
from feedline.producer.node import Blamed, Traits
from feedline.producer.permutation import hashed
from feedline.producer.tasks import Guard, Tasks, Trail
from feedline.protocol.batch import RowsDisagree, collate
from feedline.protocol.errors import UsageError
from feedline.protocol.table import Table
from feedline.protocol.tree import concat, samples, tabulate
from feedline.protocol.values import Sample, canonical, kind_of

_Placed = tuple[Sample, Any]  # A sample, and the trail's place when it was read.


@dataclass(eq=False)
class Step(Tasks):
    """Unless it says otherwise, it works row by row, and its function may keep what it returns."""

    @cached_property
    def columnar(self) -> bool:
        return False

    @cached_property
    def fresh(self) -> bool:
        return False

    def placed(self, task: int, epoch: int, trail: Trail) -> Iterator[_Placed]:
        return ((sample, trail.place) for sample in self.source.private(task, epoch, trail))


@dataclass(eq=False)
class Map(Step):
    fn: Callable[[Any], Any]
    field: Any = None
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"map({name_of(self.fn)})", code=(self.fn, self.field), reorders=False)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        call = on_field(self.fn, self.field)
        for sample in self.source.private(task, epoch, trail):
            try:
                result = call(sample)
            except Exception as error:
                trail.excuse(self.guard, error)
            else:
                yield result


@dataclass(eq=False)
class Filter(Step):
    fn: Callable[[Any], Any]
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"filter({name_of(self.fn)})", self.fn)

    @cached_property
    def fresh(self) -> bool:
        return True

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        for sample in self.source.private(task, epoch, trail):
            try:
                kept = bool(self.fn(sample))
            except Exception as error:
                trail.excuse(self.guard, error)
                continue
            trail.note(b"+" if kept else b"-")
            if kept:
                yield sample


@dataclass(eq=False)
class FlatMap(Step):
    fn: Callable[[Any], Iterable[Any]]
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"flat_map({name_of(self.fn)})", self.fn)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        for sample in self.source.private(task, epoch, trail):
            trail.note(b"-")
            try:
                yield from _noted(_iterable(self.fn(sample), "flat_map"), trail, b"+")
            except Exception as error:
                trail.excuse(self.guard, error)


@dataclass(eq=False)
class Apply(Step):
    fn: Callable[[Iterator[Any]], Iterable[Any]]

    def traits(self) -> Traits:
        return Traits(f"apply({name_of(self.fn)})", self.fn)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        taken = _noted(self.source.private(task, epoch, trail), trail, b"-")
        yield from _noted(_iterable(self.fn(taken), "apply"), trail, b"+")


def _iterable(result: Any, step: str) -> Iterable[Any]:
    if result is None or kind_of(result) in ("dict", "str", "bytes", "python"):
        raise UsageError(
            f"{step}'s function returned a {type(result).__name__}. Yield samples, or return a list of them."
        )
    return result  # type: ignore[no-any-return]


def _noted(items: Iterable[Sample], trail: Trail, event: bytes) -> Iterator[Sample]:
    for item in items:
        trail.note(event)
        yield item


@dataclass(eq=False)
class ColumnStep(Step):
    """A step that gives tables, or can."""

    @cached_property
    def fresh(self) -> bool:
        return True

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        return (sample for table in self.tables(task, epoch, trail) for sample in samples(table))


@dataclass(eq=False)
class MapColumns(ColumnStep):
    fn: Callable[[Any], Any]
    size: int

    def traits(self) -> Traits:
        return Traits(f"map_batches({name_of(self.fn)})", code=(self.fn, self.size), reorders=False)

    @cached_property
    def columnar(self) -> bool:
        return self.source.columnar

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        if self.columnar:
            for table in self.source.tables(task, epoch, trail):
                for start in range(0, table.rows, self.size):
                    yield map_columns(self.fn, table.select(range(start, min(start + self.size, table.rows))))
        else:
            rows = map(canonical, self.source.samples(task, epoch, trail))
            while group := list(islice(rows, self.size)):
                yield map_columns(self.fn, tabulate(group))


@dataclass(eq=False)
class BufferShuffle(ColumnStep):
    """`rows` is for all open tasks together."""

    rows: int
    seed: int

    def traits(self) -> Traits:
        return Traits(f"shuffle(seed={self.seed}, buffer={self.rows}){' by column' * self.columnar}")

    @cached_property
    def columnar(self) -> bool:
        return self.source.columnar

    def _size(self) -> int:
        return -(-self.rows // max([1, *(min(phase.tasks, phase.parallel) for phase in self.phases)]))

    def _numbers(self, how_many: int, *key: object) -> Any:
        return hashed(np.arange(how_many, dtype=np.uint64), derive("buffer", self.seed, *key))

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        if self.columnar:
            yield from super().samples(task, epoch, trail)
            return
        arrivals = self.placed(task, epoch, trail)
        held = list(islice(arrivals, self._size()))
        slots = ((self._numbers(1024, epoch, task, page) % len(held)).tolist() for page in count())
        for arrival, slot in zip(arrivals, chain.from_iterable(slots)):
            (sample, trail.place), held[slot] = held[slot], arrival
            yield sample
        for slot in self._numbers(len(held), epoch, task).argsort(kind="stable").tolist():
            sample, trail.place = held[slot]
            yield sample

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        size, held, rows = self._size(), list[Table](), 0
        for turn, arrival in enumerate(chain(self.source.tables(task, epoch, trail), [None])):
            if arrival is not None:
                held.append(arrival)
                rows += arrival.rows
            if rows and (arrival is None or rows > size + size // 2):
                pool, order = concat(held), self._numbers(rows, epoch, task, turn).argsort(kind="stable")
                rows = 0 if arrival is None else size
                held = [pool.select(order[:rows])]
                yield pool.select(order[rows:])


@dataclass(eq=False)
class Stacking(Step):
    """A step whose rows are stacks of its input's rows."""

    @cached_property
    def fresh(self) -> bool:
        return True

    @staticmethod
    def stack(rows: Iterable[_Placed], pad: Any) -> Sample:
        values, places = zip(*rows)
        try:
            return collate(values, pad)
        except RowsDisagree as error:
            describe, number = places[error.row]
            raise Blamed(describe(number)) from error


@dataclass(eq=False)
class Window(Stacking):
    size: int
    shift: int

    def traits(self) -> Traits:
        return Traits(f"window({self.size}, shift={self.shift})")

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        # Shards take turns, so each has its own window. The first item of a place stands for its shard.
        windows: dict[Any, deque[_Placed]] = defaultdict(lambda: deque(maxlen=self.size))
        seen: dict[Any, int] = defaultdict(int)
        for sample, place in self.placed(task, epoch, trail):
            shard = place[0]
            windows[shard].append((sample, place))
            seen[shard] += 1
            if seen[shard] >= self.size and (seen[shard] - self.size) % self.shift == 0:
                yield self.stack(windows[shard], None)


@dataclass(eq=False)
class Batch(Stacking):
    size: int
    pad: Any = None
    collate_fn: Callable[[list[Sample]], Any] | None = None

    def traits(self) -> Traits:
        return Traits(f"batch({self.size})", code=(self.pad, self.collate_fn))

    @cached_property
    def fresh(self) -> bool:
        return self.collate_fn is None

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        rows = self.placed(task, epoch, trail)
        while group := list(islice(rows, self.size)):
            yield self.collate_fn([sample for sample, _ in group]) if self.collate_fn else self.stack(group, self.pad)


@dataclass(eq=False)
class Bucket(Stacking):
    length: Callable[[Sample], int]
    boundaries: tuple[int, ...]
    size: int | None
    tokens: int | None
    pad: Any

    def traits(self) -> Traits:
        label = f"bucket({name_of(self.length)}, {list(self.boundaries)}, size={self.size}, tokens={self.tokens})"
        return Traits(label, self.length, self.pad)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        buckets: list[list[_Placed]] = [[] for _ in range(len(self.boundaries) + 1)]
        longest = [0] * len(buckets)

        def flush(number: int) -> Sample:
            rows, buckets[number], longest[number] = buckets[number], [], 0
            return self.stack(rows, self.pad)

        for row in self.placed(task, epoch, trail):
            length = index(self.length(row[0]))
            trail.note(b"%d" % length)
            number = bisect_left(self.boundaries, length)
            if self.tokens is not None:
                if length > self.tokens:
                    raise UsageError(
                        f"bucket: a sample of length {length} exceeds tokens={self.tokens}. Filter or cut it."
                    )
                if (len(buckets[number]) + 1) * max(longest[number], length) > self.tokens:
                    yield flush(number)
                longest[number] = max(longest[number], length)
            buckets[number].append(row)
            if len(buckets[number]) == self.size:
                yield flush(number)
        yield from (flush(number) for number, rows in enumerate(buckets) if rows)
