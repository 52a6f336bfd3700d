"""The steps within a task: one generator each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar
from zlib import crc32

from numpy import ndarray

from feedline.producer.calls import checked_samples, name_of, on_field
from feedline.producer.context import Context, context, switch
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
        return digested(samples, trail, GIVEN_SHIFT) if _is_remapped(self.source) else samples

    def yielded(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        raise NotImplementedError

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        return digested(self.yielded(task, epoch, trail), trail, YIELDED_SHIFT)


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
        own, crc = context().branch(), 0
        for sample in self.given(task, epoch, trail):
            crc = crc32(b"-", crc)
            try:
                for result in _run_in(own, _results(self.fn, sample, "flat_map")):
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
                    crc = crc32(b"-", crc)
                    yield sample
            except Exception as error:
                failures.append(error)
                raise

        for result in _run_in(outer.branch(), _results(self.fn, taken(), "apply")):
            crc = crc32(b"+", crc)
            trail.digest += crc
            yield result
        if failures:  # `fn` caught it, and took the dead iterator for the task's end.
            raise failures[0]


def _results(fn: Callable[[Any], Iterable[Any]], argument: Any, step: str) -> Iterator[Sample]:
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

    def _in_turns(self, epoch: int, trail: Trail) -> Iterator[Placed]:
        """The order that readers walk. A lane makes way as soon as its last row is read, so each looks one ahead."""
        tasks = iter(range(self.source.count))
        for phase in self.source.phases:
            waiting = (self.placed(task, epoch, trail) for task in islice(tasks, phase.tasks))
            lanes = deque((lane, list[Placed]()) for lane in islice(waiting, phase.parallel))
            while lanes:
                lane, ahead = lanes.popleft()
                yield from ahead
                yield from islice(lane, self.turn - len(ahead))
                if ahead := list(islice(lane, 1)):
                    lanes.append((lane, ahead))
                else:
                    lanes.extend((lane, []) for lane in islice(waiting, 1))
