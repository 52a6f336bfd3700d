"""The steps within a task: one generator each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, islice, repeat
from operator import length_hint
from typing import Any, TypeVar
from zlib import crc32

from numpy import ndarray

from feedline.producer.calls import checked_samples, name_of, on_field
from feedline.producer.context import NOW, Context, context
from feedline.producer.digest import digested
from feedline.producer.node import Traits
from feedline.producer.tasks import Guard, Ranges, Shards, Tasks, Trail
from feedline.protocol.order import GIVEN_SHIFT, YIELDED_SHIFT, Phase
from feedline.protocol.values import Sample, snapshot

T = TypeVar("T")
Placed = tuple[Sample, Any]  # A sample, and the trail's place when it was read.


@dataclass(eq=False)
class Step(Tasks):
    """Unless it says otherwise, it works row by row, and its function may keep what it returns."""

    @cached_property
    def columnar(self) -> bool:
        return False

    @cached_property
    def fresh(self) -> bool:
        return False

    def placed(self, task: int, epoch: int, trail: Trail) -> Iterator[Placed]:
        copy = not self.source.gives_copies(trail)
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
        fn, own, crc, checked = self.fn, context().branch(), 0, trail.checked
        copy = not self.source.gives_copies(trail)
        for made in self.source.samples(task, epoch, trail):
            sample = snapshot(made) if copy else made
            outer, NOW.context = NOW.context, own
            try:
                if not fn(sample):
                    crc = checked and crc32(b"-", crc)
                    continue
            except Exception as error:
                trail.excuse(self.guard, error)
                continue
            finally:
                NOW.context = outer
            if checked:
                crc = crc32(b"+", crc)
                trail.digest += crc
            yield sample


@dataclass(eq=False)
class Expanding(Step):
    """A step that may give its rows in another order each time, which only their content shows."""

    def given(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        samples = self.source.private(task, epoch, trail)
        return digested(samples, trail, GIVEN_SHIFT) if trail.checked and _is_remapped(self.source) else samples

    def yielded(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        raise NotImplementedError

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        samples = self.yielded(task, epoch, trail)
        return digested(samples, trail, YIELDED_SHIFT) if trail.checked else samples


def _is_remapped(node: Tasks) -> bool:
    """Whether its rows may have other content while the trail's other digests stay the same."""
    if isinstance(node, Expanding | Shards):
        return False
    return isinstance(node, Ranges) or node.traits().code is not None or any(map(_is_remapped, node.inputs))


@dataclass(eq=False)
class FlatMap(Expanding):
    fn: Callable[[Any], Iterable[Any]]
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"flat_map({name_of(self.fn)})", self.fn)

    def yielded(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        own, crc, checked = context().branch(), 0, trail.checked
        for sample in self.given(task, epoch, trail):
            crc = checked and crc32(b"-", crc)
            try:
                for result in _run_in(own, _results(self.fn, sample, "flat_map")):
                    if checked:
                        crc = crc32(b"+", crc)
                        trail.digest += crc
                    yield result
            except Exception as error:
                trail.excuse(self.guard, error)


@dataclass(eq=False)
class Apply(Expanding):
    fn: Callable[[Iterator[Any]], Iterable[Any]]

    def traits(self) -> Traits:
        return Traits(f"apply({name_of(self.fn)})", self.fn)

    def yielded(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        outer, crc, failures = context(), 0, []

        def taken() -> Iterator[Sample]:
            nonlocal crc
            try:
                for sample in _run_in(outer, self.given(task, epoch, trail)):
                    crc = trail.checked and crc32(b"-", crc)
                    yield sample
            except Exception as error:
                failures.append(error)
                raise

        for result in _run_in(outer.branch(), _results(self.fn, taken(), "apply")):
            if trail.checked:
                crc = crc32(b"+", crc)
                trail.digest += crc
            yield result
        if failures:  # `fn` caught it, and took the dead iterator for the task's end.
            raise failures[0]


def _results(fn: Callable[[Any], Iterable[Any]], argument: Any, step: str) -> Iterator[Sample]:
    yield from checked_samples(fn(argument), step)


def _run_in(inner: Context, items: Iterator[T]) -> Iterator[T]:
    """Each item, made with `inner` as the context."""
    outer: Context | None
    outer, NOW.context = NOW.context, inner
    try:
        for item in items:
            NOW.context, outer = outer, None
            yield item
            outer, NOW.context = NOW.context, inner
    finally:
        if outer:  # Not when it is dropped while suspended, under some other context.
            NOW.context = outer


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
        rows = in_turns(self.source.phases, self.turn, lambda task: repeat(self.placed(task, epoch, trail)))
        for sample, trail.place in islice(rows, self.rows):
            yield sample


def in_turns(phases: Iterable[Phase], turn: int, opened: Callable[[int], Iterator[Iterator[T]]]) -> Iterator[T]:
    """The order that readers walk. `opened(task)` gives the task's rows anew before each of its turns."""

    def turns() -> Iterator[Iterator[T]]:
        tasks = count()
        for phase in phases:
            waiting = map(opened, islice(tasks, phase.tasks))
            if phase.parallel == 1:
                yield from map(next, waiting)
                continue
            lanes: deque[Iterator[Iterator[T]] | None] = deque([None] * phase.parallel)  # None: for the next task.
            while lanes:
                begun = lanes.popleft()
                if lane := begun or next(waiting, None):
                    unused = repeat(True, turn)  # Counts the rows, with no Python frame between them.
                    yield compress(islice(next(lane), turn), unused)
                    lacking = length_hint(unused)
                    if begun and lacking == turn:  # It ended with its last turn, and made way then.
                        lanes.appendleft(None)
                    else:
                        lanes.append(None if lacking else lane)

    return chain.from_iterable(turns())
