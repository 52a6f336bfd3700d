"""Nodes whose rows come in tasks, each a generator that must be run from its start."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from copy import copy as shallow_copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle
from typing import Any, TypeVar

import numpy as np

from feedline.producer.board import READS, Board
from feedline.producer.calls import checked_samples, name_of, reader_columns
from feedline.producer.context import Dice, context, derive
from feedline.producer.digest import digest, digested
from feedline.producer.node import Node, Traits, failure_of
from feedline.producer.permutation import permute
from feedline.producer.rows import Rows
from feedline.protocol.limits import MIB, RANGE_TASK_ROWS
from feedline.protocol.order import Failure, Phase
from feedline.protocol.table import Ragged, Table
from feedline.protocol.tree import samples
from feedline.protocol.values import SHARED, Sample, size_of, snapshot

T = TypeVar("T")
_NOTHING: Any = object()
_PULL_S, _PULL_BYTES, _PULL_ROWS = 0.0005, MIB, 64  # How far a source runs before the steps have their turn.


@dataclass(eq=False)
class Guard:
    """One skip_errors step."""

    limit: int


class Trail:
    """What one run of a task has done, for its digest and for error messages."""

    def __init__(self, dice: Dice, board: Board, key: int, *, apart: bool, checked: bool = True) -> None:
        self.dice = dice
        self.board = board
        self.key = key
        # Whether other user code runs too. A source then has its own random numbers, and gives copies.
        self.apart = apart
        self.checked = checked  # Unless in plain iteration: its rows get digests, and its progress is on the board.
        self.sources = 0  # Started so far.
        self.digest = 0  # A sum over what the sources yielded and what the steps decided.
        self.place: tuple[Callable[[int], str], int] = (lambda row: "its first sample", 0)  # Of the row in hand.
        self.skipped: list[tuple[Guard, Failure]] = []
        self._skip_counts: dict[Guard, int] = {}

    def seed_source(self) -> None:
        self.dice.seeder(derive(self.key, "source", self.sources))(0)
        self.sources += 1

    def origin(self) -> str:
        return self.place[0](self.place[1])

    def excuse(self, guard: Guard | None, error: Exception) -> None:
        """Skip the row in hand if `guard` allows."""
        if guard is None:
            raise error
        self.digest += 1
        self.skipped.append((guard, failure_of(error, self.origin)))
        self._skip_counts[guard] = self._skip_counts.get(guard, 0) + 1
        if self._skip_counts[guard] > guard.limit:
            raise error


@dataclass(eq=False)
class Tasks(Node):
    @property
    def source(self) -> Tasks:
        return self.inputs[0]  # type: ignore[no-any-return]

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return self.source.phases

    @cached_property
    def fresh(self) -> bool:
        """Whether nothing else holds its samples."""
        return all(source.fresh for source in self.inputs)

    @cached_property
    def count(self) -> int:
        return sum(phase.tasks for phase in self.phases)

    @cached_property
    def columnar(self) -> bool:
        """Whether `tables` works."""
        return all(source.columnar for source in self.inputs)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        raise NotImplementedError

    def private(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        """Samples that a step may hold or change."""
        made = self.samples(task, epoch, trail)
        return made if self.gives_copies(trail) else map(snapshot, made)

    def gives_copies(self, trail: Trail) -> bool:
        return self.fresh and bool(trail.apart or self.inputs)

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        raise NotImplementedError

    def name(self, task: int, epoch: int) -> str:
        return self.source.name(task, epoch)


@dataclass(eq=False)
class Ranges(Tasks):
    """Indexed rows in tasks, for steps that change how many rows there are."""

    task_rows: int = RANGE_TASK_ROWS
    guard: Guard | None = None

    def traits(self) -> Traits:
        return Traits(f"in tasks of {self.task_rows}")

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return (Phase(-(-self.inputs[0].length // self.task_rows), 1, short=True),)

    @cached_property
    def columnar(self) -> bool:
        return False

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        rows: Rows = self.inputs[0]
        position, stop = task * self.task_rows, min((task + 1) * self.task_rows, rows.length)

        def describe(position: int) -> str:
            return rows.origin(min(position, stop - 1), epoch)

        board, cells, checked = trail.board, trail.board.cells, trail.checked
        while position < stop:
            last = min(stop, position + max(RANGE_TASK_ROWS, rows.grain))
            picked, items = rows.picks(np.arange(position, last), epoch)
            trail.place = (describe, position)
            board.reading(trail)
            try:
                for one in picked:
                    yield one if items is None else items[one]
                    position += 1
                    trail.place = (describe, position)
                    if checked:
                        cells[READS] = position  # As `board.reading` would, without the call.
                        if board.careful:
                            board.reading(trail)
            except Exception as error:
                trail.excuse(self.guard, error)
                position += 1

    def name(self, task: int, epoch: int) -> str:
        return f"the task of rows {task * self.task_rows} and on"


@dataclass(eq=False)
class Shards(Tasks):
    fn: Callable[[Any], Iterable[Any]]
    shards: tuple[Any, ...]
    interleave: int
    parallel: int
    blocks: bool = False  # Whether `fn` yields columns of many rows.
    seed: int | None = None
    buffer: int | None = None  # For a shuffle that names none, where a reader has chosen to stream by itself.
    spread: bool = True  # Whether few shards get a task each, so that more workers can read them.
    guard: Guard | None = None

    def traits(self) -> Traits:
        shuffled = "" if self.seed is None else f", shuffled with seed {self.seed}"
        settings = f"interleave={self.interleave}, parallel={self.parallel}{shuffled}"
        return Traits(f"sharded({name_of(self.fn)}, {len(self.shards)} shards, {settings})", (self.fn, self.shards))

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        tasks = max(-(-len(self.shards) // self.interleave), min(len(self.shards), self.parallel) * self.spread)
        return (Phase(tasks, self.parallel),)

    @cached_property
    def columnar(self) -> bool:
        return self.blocks

    def _shards_of(self, task: int, epoch: int) -> list[Any]:
        total = len(self.shards)
        at = np.arange(task * total // self.count, (task + 1) * total // self.count)
        if self.seed is not None:
            at = permute(at, total, derive("shards", self.seed, epoch))
        return [self.shards[index] for index in at.tolist()]

    def name(self, task: int, epoch: int) -> str:
        return "shard " + " or ".join(str(shard)[:200] for shard in self._shards_of(task, epoch))

    def _read(self, shard: Any, trail: Trail) -> Iterator[Any]:
        def describe(row: int) -> str:
            return f"{'block' if self.blocks else 'sample'} {row} of shard {str(shard)[:500]}"

        board, cells, checked = trail.board, trail.board.cells, trail.checked
        trail.place = (describe, 0)
        board.reading(trail)
        base = id(describe)  # So that shards which take turns don't write the same number.
        try:
            items = checked_samples(self.fn(shard), "sharded")
            items = map(reader_columns, items) if self.blocks else items
            if checked:
                items = (_digested_tables if self.blocks else digested)(items, trail)
            for row, item in enumerate(items, 1):
                yield item
                trail.place = (describe, row)
                if checked:
                    cells[READS] = row + base  # As `board.reading` would, without the call.
                    if board.careful:
                        board.reading(trail)
        except Exception as error:
            if self.guard:
                trail.place = (lambda row: f"{describe(row)}, and so the rest of that shard", trail.place[1])
            trail.excuse(self.guard, error)

    def _items(self, task: int, epoch: int, trail: Trail) -> Iterator[Any]:
        readers = [self._read(shard, trail) for shard in self._shards_of(task, epoch)]
        items = readers[0] if len(readers) == 1 else _in_turn(readers)
        if trail.apart:
            return _apart(items, trail, _private if self.blocks else snapshot)
        trail.seed_source()
        return items

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        items = self.tables(task, epoch, trail) if self.blocks else self._items(task, epoch, trail)
        return (sample for table in items for sample in samples(table)) if self.blocks else items

    def tables(self, task: int, epoch: int, trail: Trail) -> Iterator[Table]:
        tables = self._items(task, epoch, trail)
        return tables if trail.apart else map(_private, tables)


def _digested_tables(tables: Iterable[Table], trail: Trail) -> Iterator[Table]:
    running = 0
    for table in tables:
        running = digest(table.probes(), running)
        trail.digest += running
        yield table


def _private(table: Table) -> Table:
    """A reader may reuse its arrays. Strings and ragged rows were copied as they were joined."""
    return Table(table.form, [c if isinstance(c, Ragged) else c.copy() for c in table.columns], table.rows)


def _in_turn(readers: list[Any]) -> Iterator[Any]:
    """An item from each generator, round and round. No Python frame runs between one item and the next."""

    def rounds(readers: list[Any]) -> Iterator[Iterator[Any]]:
        while readers:
            yield map(next, cycle(readers))  # Until one of them ends.
            ended = [reader.gi_frame for reader in readers].index(None)
            readers = readers[ended + 1 :] + readers[:ended]

    return chain.from_iterable(rounds(readers))


def _apart(items: Iterator[T], trail: Trail, copy: Callable[[T], T]) -> Iterator[T]:
    """Run a source with random numbers of its own, so that editing a later step can't change its rows.

    Swapping generators' states is slow, so it runs ahead for a while. What it did to the trail is played back with
    each item, so how far it ran never shows.
    """
    dice, states, clock = trail.dice, None, time.perf_counter
    while True:
        outer, outer_states = (trail.digest, trail.skipped), dice.save()
        skipped: list[tuple[Guard, Failure]] = []
        trail.digest, trail.skipped = 0, skipped
        pulled: list[tuple[T, int, Any, int]] = []
        end, ended = None, False
        try:
            if states is None:
                trail.seed_source()
            else:
                dice.restore(states)
            deadline, shared, wanted = clock() + _PULL_S, SHARED.objects, 0
            for item in items:
                pulled.append((item := copy(item), trail.digest, trail.place, len(skipped)))
                if not wanted:
                    size = item.nbytes if isinstance(item, Table) else size_of(item)
                    wanted = 1 if trail.board.careful else min(_PULL_ROWS, 1 + _PULL_BYTES // max(1, size))
                # Copying takes time, so the deadline also stops at rows that are far larger than the first.
                if len(pulled) == wanted or SHARED.objects != shared or clock() > deadline:
                    break
            else:
                ended = True
            states = dice.save()
        except Exception as error:
            end, ended = error, True
        finally:
            dice.restore(outer_states)
        last = _NOTHING, trail.digest, trail.place, len(skipped)
        (trail.digest, trail.skipped), played_digest, played_skips = outer, 0, 0
        for item, its_digest, trail.place, its_skips in [*pulled, last] if ended else pulled:
            if its_digest != played_digest:  # As it is after any skip.
                trail.digest += its_digest - played_digest
                played_digest = its_digest
                if its_skips > played_skips:
                    trail.skipped += skipped[played_skips:its_skips]
                    played_skips = its_skips
            if item is not _NOTHING:
                yield item
        if end:
            raise end
        if ended:
            return


@dataclass(eq=False)
class TorchShards:
    """Runs a torch IterableDataset as one of `count` DataLoader workers would: on its own copy, with a new seed."""

    dataset: Any
    count: int

    def __call__(self, shard: int) -> Iterator[Sample]:
        worker: Any = sys.modules["torch.utils.data._utils.worker"]
        dataset, seed = shallow_copy(self.dataset), derive(context().epoch) >> 33
        info = worker.WorkerInfo(id=shard, num_workers=self.count, seed=seed + shard, dataset=dataset)
        rows: Iterator[Sample] | None = None
        while True:
            outer, worker._worker_info = worker._worker_info, info
            try:
                rows = iter(dataset) if rows is None else rows
                row = next(rows, _NOTHING)  # Not islice, which would call `__iter__` again.
            finally:
                worker._worker_info = outer
            if row is _NOTHING:
                return
            yield row
