"""Nodes with several inputs: zip, concat and mix, over indexed rows and over tasks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice, zip_longest

import numpy as np

from feedline.producer.context import derive
from feedline.producer.node import Traits
from feedline.producer.permutation import hashed, permute
from feedline.producer.rows import Rows
from feedline.producer.tasks import Tasks, Trail
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import UsageError
from feedline.protocol.limits import DEFAULT_PARALLEL
from feedline.protocol.order import Phase
from feedline.protocol.table import Allocator, Form, Table
from feedline.protocol.tree import concat
from feedline.protocol.values import Sample

_MIX_PAGE = 256  # Within this many rows a mix's order is random. At their end its proportions are exact.
_END = object()


@dataclass(eq=False)
class ZippedRows(Rows):
    def traits(self) -> Traits:
        return Traits(f"zip of {len(self.inputs)}")

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        # Copies, because two inputs may fill the same buffer.
        return zip(*[source.private(at, epoch) for source in self.inputs])

    @cached_property
    def fresh(self) -> bool:
        return True

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        return Table.nest(Form("tuple"), [source.table(at, epoch, empty) for source in self.inputs], len(at))

    def origin(self, position: int, epoch: int) -> str:
        return " zipped with ".join(source.origin(position, epoch) for source in self.inputs)


@dataclass(eq=False)
class Routed(Rows):
    """Each row comes from one of the inputs."""

    def route(self, at: Array, epoch: int) -> tuple[Array, Array]:
        """Each position's input, and how many rows that input gave before it."""
        raise NotImplementedError

    def _groups(self, at: Array, epoch: int) -> Iterator[tuple[Array, Rows, Array, int]]:
        """For each pass over an input: which of `at` it gives, the input, its rows, and the epoch that orders it."""
        which, given = self.route(at, epoch)
        for number in np.unique(which).tolist():
            source = self.inputs[number]
            places = np.flatnonzero(which == number)
            passes, indices = np.divmod(given[places], source.length)
            for again in np.unique(passes).tolist():
                yield places[passes == again], source, indices[passes == again], _epoch_of_pass(epoch, again)

    def samples(self, at: Array, epoch: int) -> Iterator[Sample]:
        group, rows = np.empty(len(at), np.int64), list[Iterator[Sample]]()
        for places, source, indices, its_epoch in self._groups(at, epoch):
            group[places] = len(rows)
            rows.append(source.samples(indices, its_epoch))
        return (next(rows[number]) for number in group.tolist())

    def table(self, at: Array, epoch: int, empty: Allocator = np.empty) -> Table:
        groups = list(self._groups(at, epoch))
        table = concat([source.table(indices, its_epoch) for _, source, indices, its_epoch in groups])
        return table if len(groups) == 1 else table.select(np.concatenate([g[0] for g in groups]).argsort(), empty)

    def origin(self, position: int, epoch: int) -> str:
        _, source, indices, its_epoch = next(self._groups(np.array([position]), epoch))
        return source.origin(int(indices[0]), its_epoch)


def _epoch_of_pass(epoch: int, again: int) -> int:
    """A source that is repeated within an epoch is shuffled anew."""
    return derive("again", epoch, again) >> 33 if again else epoch


@dataclass(eq=False)
class ChainedRows(Routed):
    def traits(self) -> Traits:
        return Traits(f"concat of {len(self.inputs)}")

    @cached_property
    def length(self) -> int:
        return sum(source.length for source in self.inputs)

    def route(self, at: Array, epoch: int) -> tuple[Array, Array]:
        starts = np.cumsum([0, *(source.length for source in self.inputs)])
        which = starts.searchsorted(at, "right") - 1
        return which, at - starts[which]


@dataclass(frozen=True)
class Blend:
    """Which input gives each row of a mix."""

    weights: tuple[float, ...]
    seed: int

    def given(self, rows: int) -> list[int]:
        """How many of the first `rows` each input gives. None of the counts ever falls as `rows` grows."""
        counts = []
        for number, weight in enumerate(self.weights):
            top, bottom = (weight / sum(self.weights[number:])).as_integer_ratio()
            counts.append((2 * rows * top + bottom) // (2 * bottom))
            rows -= counts[-1]
        return counts

    def page(self, start: int, stop: int, key: object) -> tuple[Array, Array]:
        """For each of these rows: its input, and how many rows that input gave before it."""
        before, after = self.given(start), self.given(stop)
        which = np.repeat(np.arange(len(before)), np.subtract(after, before))
        which = which[hashed(np.arange(start, stop, dtype=np.uint64), derive(self.seed, key)).argsort(kind="stable")]
        given = np.empty_like(which)
        given[which.argsort(kind="stable")] = np.concatenate(list(map(np.arange, before, after)))
        return which, given

    def label(self, size: int | None) -> str:
        return f"mix(weights={list(self.weights)}, size={size}, seed={self.seed})"


@dataclass(eq=False)
class MixedRows(Routed):
    blend: Blend
    size: int | None

    def traits(self) -> Traits:
        return Traits(self.blend.label(self.size))

    @cached_property
    def length(self) -> int:
        if self.size is not None:
            return self.size
        lengths = [source.length for source in self.inputs]
        totals = range(sum(lengths) + 1)
        return bisect_right(totals, False, key=lambda n: any(map(int.__gt__, self.blend.given(n), lengths))) - 1

    def route(self, at: Array, epoch: int) -> tuple[Array, Array]:
        which, given = np.empty_like(at), np.empty_like(at)
        by_page = at.argsort(kind="stable")
        for places in np.split(by_page, np.flatnonzero(np.diff(at[by_page] // _MIX_PAGE)) + 1):
            start = int(at[places[0]]) // _MIX_PAGE * _MIX_PAGE
            page = self.blend.page(start, min(start + _MIX_PAGE, self.length), epoch)
            which[places], given[places] = (column[at[places] - start] for column in page)
        return which, given


def _parallel(phase: Phase) -> int:
    """How many of its tasks may be open once their order no longer matters."""
    return DEFAULT_PARALLEL if phase.short else phase.parallel


@dataclass(eq=False)
class ChainedTasks(Tasks):
    seed: int | None = None  # If shuffled, all the inputs' tasks take turns.

    def traits(self) -> Traits:
        return Traits(
            f"concat of {len(self.inputs)}" + ("" if self.seed is None else f", shuffled with seed {self.seed}")
        )

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        phases = tuple(phase for source in self.inputs for phase in source.phases)
        if self.seed is None:
            return phases
        widest = max(map(_parallel, phases))
        return (Phase(sum(phase.tasks for phase in phases), widest),)

    def _locate(self, task: int, epoch: int) -> tuple[Tasks, int]:
        if self.seed is not None:
            task = int(permute(np.array([task]), self.count, derive("tasks", self.seed, epoch))[0])
        for source in self.inputs:
            if task < source.count:
                break
            task -= source.count
        return source, task

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        source, task = self._locate(task, epoch)
        return source.samples(task, epoch, trail)

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        source, task = self._locate(task, epoch)
        return source.tables(task, epoch, trail)

    def name(self, task: int, epoch: int) -> str:
        source, task = self._locate(task, epoch)
        return source.name(task, epoch)


@dataclass(eq=False)
class ZippedTasks(Tasks):
    def traits(self) -> Traits:
        return Traits(f"zip of {len(self.inputs)}")

    @cached_property
    def columnar(self) -> bool:
        return False

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        for row in zip_longest(*(source.private(task, epoch, trail) for source in self.inputs), fillvalue=_END):
            if any(item is _END for item in row):
                names = " and ".join(source.name(task, epoch) for source in self.inputs)
                raise UsageError(f"zip: {names} have different numbers of rows")
            yield row


@dataclass(eq=False)
class MixedTasks(Tasks):
    """Each task mixes its own share of every input's tasks."""

    blend: Blend
    size: int | None

    def traits(self) -> Traits:
        return Traits(self.blend.label(self.size))

    @cached_property
    def columnar(self) -> bool:
        return False

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        widest = max(_parallel(phase) for source in self.inputs for phase in source.phases)
        tasks = max(1, min(widest, *(source.count for source in self.inputs)))
        return (Phase(tasks, tasks),)

    def _share(self, source: Tasks, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        def rows(tasks: Iterable[int], again: int) -> Iterator[Sample]:
            return chain.from_iterable(source.samples(one, _epoch_of_pass(epoch, again), trail) for one in tasks)

        empty = True
        for again in count():
            # Later passes go through all tasks, so that a small or empty share isn't repeated while others wait.
            tasks = chain(range(task, source.count), range(task)) if again else range(task, source.count, self.count)
            for sample in rows(tasks, again):
                if again and self.size is None:
                    return  # Only this task's share was empty.
                empty, place = False, trail.place
                yield sample
                trail.place = place
            if empty and again:
                raise UsageError(
                    f"mix has a source with no rows: {source.traits().label}. Leave it out, or give it a weight of 0."
                )
            if self.size is None and not empty:
                return
            empty = True

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        shares = [self._share(source, task, epoch, trail) for source in self.inputs]
        if self.size is None:
            first, stop = 0, 2**62
        else:
            first, stop = (self.size * number // self.count for number in (task, task + 1))
        for start in range(first, stop, _MIX_PAGE):
            for which in self.blend.page(start, min(start + _MIX_PAGE, stop), (epoch, task))[0].tolist():
                row = list(islice(shares[which], 1))
                if not row:
                    return
                yield row[0]

    def name(self, task: int, epoch: int) -> str:
        return f"part {task} of the mix"
