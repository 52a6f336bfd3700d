"""The steps within a task: one generator each."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import index
from typing import Any, TypeVar
from zlib import crc32

import numpy as np

from feedline.producer.calls import checked_samples, name_of, on_field
from feedline.producer.context import Context, context, switch
from feedline.producer.digest import digest
from feedline.producer.node import Blamed, Traits
from feedline.producer.tasks import Guard, Ranges, Shards, Tasks, Trail
from feedline.protocol.batch import RowsDisagree, collate
from feedline.protocol.errors import UsageError
from feedline.protocol.order import GIVEN_SHIFT, YIELDED_SHIFT, Phase
from feedline.protocol.values import Sample, snapshot

T = TypeVar("T")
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
        copy = not (self.source.fresh and (trail.apart or self.source.inputs))  # As `private` does, with a call less.
        ndarray = np.ndarray
        for sample in self.source.samples(task, epoch, trail):
            place = trail.place
            yield (sample.copy() if type(sample) is ndarray else snapshot(sample)) if copy else sample, place
            trail.place = place  # Later steps move it, and the next sample may be of the same block.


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
    """Steps that decide which rows there are get a context of their own, so that a map's draws can't move theirs.

    They add a running checksum of their decisions to the trail's digest.
    """

    fn: Callable[[Any], Any]
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"filter({name_of(self.fn)})", self.fn)

    @cached_property
    def fresh(self) -> bool:
        return True

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        fn, own, crc = self.fn, context().branch(), 0
        for sample in self.source.private(task, epoch, trail):
            outer = switch(own)
            try:
                crc = crc32(b"+" if (kept := bool(fn(sample))) else b"-", crc)
            except Exception as error:
                trail.excuse(self.guard, error)
                continue
            finally:
                switch(outer)
            if kept:
                trail.digest += crc
                yield sample


@dataclass(eq=False)
class Expanding(Step):
    """A step that may give its rows in another order each time, which only their content shows."""

    def given(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        samples = self.source.private(task, epoch, trail)
        return _digested(samples, trail) if _is_remapped(self.source) else samples


def _is_remapped(node: Tasks) -> bool:
    """Whether its rows may have other content while the trail's other digests stay the same."""
    if isinstance(node, Expanding | Shards):
        return False
    return isinstance(node, Ranges) or node.traits().code is not None or any(map(_is_remapped, node.inputs))


def _digested(samples: Iterator[Sample], trail: Trail) -> Iterator[Sample]:
    content = 0
    for sample in samples:
        content = digest(sample, content)
        trail.digest += content << GIVEN_SHIFT
        yield sample


@dataclass(eq=False)
class FlatMap(Expanding):
    fn: Callable[[Any], Iterable[Any]]
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"flat_map({name_of(self.fn)})", self.fn)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        own, crc, content = context().branch(), 0, 0
        for sample in self.given(task, epoch, trail):
            crc = crc32(b"-", crc)
            try:
                for result in _run_in(own, _yielded(self.fn, sample, "flat_map")):
                    crc, content = crc32(b"+", crc), digest(result, content)
                    trail.digest += crc + (content << YIELDED_SHIFT)
                    yield result
            except Exception as error:
                trail.excuse(self.guard, error)


@dataclass(eq=False)
class Apply(Expanding):
    fn: Callable[[Iterator[Any]], Iterable[Any]]

    def traits(self) -> Traits:
        return Traits(f"apply({name_of(self.fn)})", self.fn)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        outer, crc, content, failures = context(), 0, 0, []

        def taken() -> Iterator[Sample]:
            nonlocal crc
            try:
                for sample in _run_in(outer, self.given(task, epoch, trail)):
                    crc = crc32(b"-", crc)
                    yield sample
            except Exception as error:
                failures.append(error)
                raise

        for result in _run_in(outer.branch(), _yielded(self.fn, taken(), "apply")):
            crc, content = crc32(b"+", crc), digest(result, content)
            trail.digest += crc + (content << YIELDED_SHIFT)
            yield result
        if failures:  # `fn` caught it, and took the dead iterator for the task's end.
            raise failures[0]


def _yielded(fn: Callable[[Any], Iterable[Any]], argument: Any, step: str) -> Iterator[Sample]:
    yield from checked_samples(fn(argument), step)


def _run_in(inner: Context, items: Iterator[T]) -> Iterator[T]:
    """Each item, made with `inner` as the context."""
    outer = switch(inner)
    try:
        for item in items:
            switch(outer)
            outer = None  # type: ignore[assignment]
            yield item
            outer = switch(inner)
    finally:
        if outer:  # Not when it is dropped while suspended, under some other context.
            switch(outer)


@dataclass(eq=False)
class Taken(Step):
    """The first `rows` of an epoch as one task, so that other steps can follow a `take`."""

    rows: int
    turn: int

    def traits(self) -> Traits:
        return Traits(f"take({self.rows})")

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return (Phase(1, 1),)

    @cached_property
    def fresh(self) -> bool:
        return True

    def name(self, task: int, epoch: int) -> str:
        return f"the task of the first {self.rows} rows"

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        for sample, place in islice(self._in_turns(epoch, trail), self.rows):
            trail.place = place
            yield sample

    def _in_turns(self, epoch: int, trail: Trail) -> Iterator[_Placed]:
        """The order that readers walk. A lane makes way as soon as its last row is read, so each looks one ahead."""
        tasks = iter(range(self.source.count))
        for phase in self.source.phases:
            waiting = (self.placed(task, epoch, trail) for task in islice(tasks, phase.tasks))
            lanes = deque((lane, list[_Placed]()) for lane in islice(waiting, phase.parallel))
            while lanes:
                lane, ahead = lanes.popleft()
                yield from ahead
                yield from islice(lane, self.turn - len(ahead))
                if ahead := list(islice(lane, 1)):
                    lanes.append((lane, ahead))
                else:
                    lanes.extend((lane, []) for lane in islice(waiting, 1))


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
        interleaved = any(isinstance(part, Shards) and part.interleave > 1 for part in self.walk())
        for sample, place in self.placed(task, epoch, trail):
            shard = interleaved and place[0]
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
        longest, crc, chosen = [0] * len(buckets), 0, array("I")
        length_of, boundaries, size, tokens = self.length, self.boundaries, self.size, self.tokens

        def flush(number: int) -> Sample:
            nonlocal crc
            rows, buckets[number], longest[number] = buckets[number], [], 0
            crc = crc32(chosen, crc)
            trail.digest += crc
            del chosen[:]
            return self.stack(rows, self.pad)

        for row in self.placed(task, epoch, trail):
            length = length_of(row[0])
            if type(length) is not int:
                length = _whole_length(length)
            number = bisect_left(boundaries, length)
            chosen.append(number)
            bucket = buckets[number]
            if tokens is not None:
                most = longest[number]
                if (len(bucket) + 1) * (length if length > most else most) > tokens:
                    if length > tokens:
                        raise UsageError(
                            f"bucket: a sample of length {length} exceeds tokens={tokens}. Filter or cut it."
                        )
                    yield flush(number)
                    bucket, most = buckets[number], 0
                if length > most:
                    longest[number] = length
            bucket.append(row)
            if len(bucket) == size:
                yield flush(number)
        yield from (flush(number) for number, rows in enumerate(buckets) if rows)


def _whole_length(length: Any) -> int:
    try:
        return index(length)
    except TypeError:
        raise UsageError(f"bucket's length function must return a whole number, not {repr(length)[:80]}") from None
