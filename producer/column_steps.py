"""The steps that read many rows at a time, and pass tables on as tables: map_batches and the shuffle buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.producer.calls import map_columns, name_of
from feedline.producer.context import derive
from feedline.producer.node import Traits
from feedline.producer.permutation import hashed
from feedline.producer.steps import Step
from feedline.producer.tasks import Trail
from feedline.protocol.dtypes import Array
from feedline.protocol.table import NO_ROWS, Table
from feedline.protocol.tree import concat, samples, tabulate
from feedline.protocol.values import Sample, canonical

T = TypeVar("T")


class _Effect(NamedTuple):
    """What reading one item did to a trail."""

    digest: int
    skipped: list[Any]
    place: Any

    def play(self, trail: Trail) -> None:
        trail.digest += self.digest
        trail.skipped += self.skipped
        trail.place = self.place


def _read_ahead(
    items: Iterator[T], trail: Trail, enough: Callable[[T], bool]
) -> Iterator[tuple[list[T], list[_Effect]]]:
    """Groups of items, each closed by one that is `enough`. Its effects are played as its rows are passed on.

    So how far a step reads ahead never shows in a saved state's marks.
    """
    while True:
        group: list[T] = []
        effects: list[_Effect] = []
        digest, skipped = trail.digest, trail.skipped
        trail.digest, trail.skipped = 0, []
        closed, failure = False, None
        try:
            for item in items:
                group.append(item)
                effects.append(_Effect(trail.digest, trail.skipped, trail.place))
                trail.digest, trail.skipped = 0, []
                if closed := enough(item):
                    break
        except Exception as error:
            failure = error
        rest = _Effect(trail.digest, trail.skipped, trail.place)
        trail.digest, trail.skipped = digest, skipped
        if group:
            yield group, effects
        rest.play(trail)
        if failure:
            raise failure
        if not closed:
            return


@dataclass(eq=False)
class ColumnStep(Step):
    """A step that gives tables where its source does."""

    @cached_property
    def fresh(self) -> bool:
        return True

    @cached_property
    def columnar(self) -> bool:
        return self.source.columnar

    def by_row(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        raise NotImplementedError

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        if not self.columnar:
            return self.by_row(task, epoch, trail)
        return (sample for table in self.tables(task, epoch, trail) for sample in samples(table))


@dataclass(eq=False)
class MapColumns(ColumnStep):
    fn: Callable[[Any], Any]
    size: int

    def traits(self) -> Traits:
        return Traits(f"map_batches({name_of(self.fn)})", code=(self.fn, self.size), reorders=False)

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        for table in self.source.tables(task, epoch, trail):
            for start in range(0, table.rows, self.size):
                yield map_columns(self.fn, table.select(range(start, min(start + self.size, table.rows))))

    def by_row(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        rows, counter = map(canonical, self.source.samples(task, epoch, trail)), count(1)
        for group, effects in _read_ahead(rows, trail, lambda _: next(counter) % self.size == 0):
            trail.place = effects[0].place
            for sample, effect in zip(samples(map_columns(self.fn, tabulate(group))), effects):
                effect.play(trail)
                yield sample


@dataclass(eq=False)
class BufferShuffle(ColumnStep):
    """Each arrival takes the place of a held row, which leaves. `rows` is for all open tasks together.

    Rows and tables come out in the same order, so a map before it, which turns tables into rows, changes nothing.
    """

    rows: int
    seed: int

    def traits(self) -> Traits:
        return Traits(f"shuffle(seed={self.seed}, buffer={self.rows})")

    def _size(self) -> int:
        return -(-self.rows // max([1, *(min(phase.tasks, phase.parallel) for phase in self.phases)]))

    def _slots(self, key: int, first: int, how_many: int) -> Array:
        return (hashed(np.arange(first, first + how_many, dtype=np.uint64), key) % self._size()).astype(np.int64)

    def _last_order(self, key: int, held: int) -> Array:
        return hashed(np.arange(held, dtype=np.uint64), derive(key)).argsort(kind="stable")

    def _key(self, task: int, epoch: int) -> int:
        return derive("buffer", self.seed, epoch, task, sum(isinstance(p, BufferShuffle) for p in self.walk()))

    def by_row(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        arrivals, key = self.placed(task, epoch, trail), self._key(task, epoch)
        held = list(islice(arrivals, self._size()))
        slots = (self._slots(key, first, 1024).tolist() for first in count(0, 1024))
        for arrival, slot in zip(arrivals, chain.from_iterable(slots)):
            (sample, trail.place), held[slot] = held[slot], arrival
            yield sample
        for slot in self._last_order(key, len(held)).tolist():
            sample, trail.place = held[slot]
            yield sample

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        size, key = self._size(), self._key(task, epoch)
        held, swaps, waiting = NO_ROWS, 0, 0
        place = (lambda _: f"a shuffled row of {self.name(task, epoch)}", 0)

        def enough(table: Table) -> bool:
            """Each round copies the held rows, so it waits for as many new ones."""
            nonlocal waiting
            waiting += table.rows
            return waiting >= size

        for group, effects in _read_ahead(self.source.tables(task, epoch, trail), trail, enough):
            pool, waiting = concat([held, *group]), 0
            cuts = [max(0, rows - size) for rows in accumulate((table.rows for table in group), initial=held.rows)]
            leaving, staying = _swapped(self._slots(key, swaps, cuts[-1]), min(size, pool.rows))
            left, held, swaps = pool.select(leaving), pool.select(staying), swaps + cuts[-1]
            del pool, group[:]  # While still in the cache, their memory can serve the next task.
            for (start, stop), effect in zip(pairwise(cuts), effects):
                effect.play(trail)
                trail.place = place
                yield left.select(range(start, stop))
        trail.place = place
        yield held.select(self._last_order(key, held.rows))


def _swapped(slots: Array, size: int) -> tuple[Array, Array]:
    """Rows 0 to `size` are held, and the next ones take `slots` in turn. Which leave, in order, and which stay."""
    takers = np.concatenate([np.arange(size), slots])
    by_slot = takers.astype(np.min_scalar_type(size)).argsort(kind="stable")
    before = np.empty_like(by_slot)
    before[by_slot[1:]] = by_slot[:-1]
    return before[size:], by_slot[np.bincount(takers).cumsum() - 1]
