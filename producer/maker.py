"""Makes any run of a lane's rows, the same each time. Workers and in-process iteration both use it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from feedline.producer.board import READS, ROW, Board
from feedline.producer.context import Context, Dice, derive, within
from feedline.producer.node import Node, failure_of
from feedline.producer.packer import Packer
from feedline.producer.reach import kept_generators
from feedline.producer.rows import Rows
from feedline.protocol.dtypes import Array
from feedline.protocol.limits import CHUNK_S
from feedline.protocol.order import Extent, Failure, LaneId
from feedline.protocol.table import NO_ROWS, Allocator, Ragged, Table
from feedline.protocol.tree import concat
from feedline.protocol.values import Sample

_FAST_ROW_S = 5e-3  # For slower rows, seeding every generator is too cheap to be worth avoiding.


@dataclass
class Request:
    lane: LaneId
    params: str
    start: int
    rows: int  # At most. At least one is made, unless the lane ends or fails.
    most_bytes: int
    empty: Allocator = np.empty
    fatal: tuple[int, Failure] | None = None  # A row that has killed workers, to be reported in place of making it.
    most_s: float = 8 * CHUNK_S


class Fatal(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Maker:
    def __init__(self, node: Node, board: Board) -> None:
        self.board = board
        self.packer = Packer()
        self.whole = False  # Whether rows are whole batches.
        # Generators are seeded by their place in this list. Maps come last, so adding one moves no other step's.
        parts = sorted((part.traits() for part in node.walk()), key=lambda traits: not traits.reorders)
        self._kept = list({id(one): one for t in parts for one in kept_generators((t.order, t.code))}.values())
        self.dice = Dice(self._kept)
        seeds = (getattr(getattr(part, "blend", part), "seed", None) for part in node.walk())
        self.seed = derive(*(seed for seed in seeds if seed is not None))

    def make(self, request: Request) -> tuple[Extent, Table]:
        while True:
            self.board.cells[READS] += 1
            extent, table = self._make(request)
            if self.dice.knows_torch or "torch" not in sys.modules:
                return (replace(extent, samples=_samples_in(table)) if self.whole else extent), table
            self.dice = Dice(self._kept)  # User code has just imported torch, and may have drawn from it unseeded.
            self.forget(None)

    def _make(self, request: Request) -> tuple[Extent, Table]:
        raise NotImplementedError

    def name(self, lane: LaneId) -> str:
        """What to call the lane if it turns out not to repeat."""
        return ""

    def forget(self, lane: LaneId | None, row: int | None = None) -> None:
        """Let go of what is kept for a row of a lane, for all its rows, or for all lanes."""

    def pack(self, samples: Iterator[Sample], request: Request, items: Any = None) -> tuple[Table, Exception | None]:
        deadline, cells = time.perf_counter() + request.most_s, self.board.cells

        def in_time() -> bool:
            cells[READS] += 1
            return time.perf_counter() < deadline

        return self.packer.pack(samples, request.rows, request.most_bytes, request.empty, in_time, items)


def _samples_in(batches: Table) -> tuple[int, ...]:
    """The length of each row's first array."""
    for kind, column in zip(batches.form.leaves(), batches.columns):
        if kind in ("array", "tensor", "python") and (shapes := Ragged.of(column).shapes).shape[1]:
            return tuple(shapes[:, 0].tolist())
    return (1,) * batches.rows


def failure_from(error: BaseException, origin: Callable[[], str]) -> Failure:
    return error.failure if isinstance(error, Fatal) else failure_of(error, origin)


def rows_that_fit(table: Table, most_bytes: int) -> int:
    rows = table.rows
    while rows > 1 and table.select(range(rows)).nbytes > most_bytes:
        rows //= 2
    return rows


class RowMaker(Maker):
    """For plain data. Each row, or each grain of rows, is seeded from its position."""

    def __init__(self, node: Rows, board: Board) -> None:
        super().__init__(node, board)
        self._node = node
        self._drawn: set[str] = set()  # The dice that user code has been seen to use.
        self._fast = False
        self._last_grain: tuple[object, tuple[Table, Exception | None]] | None = None

    def forget(self, lane: LaneId | None, row: int | None = None) -> None:
        self._last_grain = None

    def _make(self, request: Request) -> tuple[Extent, Table]:
        node, start, epoch = self._node, request.start, request.lane.epoch
        request.rows = min(request.rows, node.length - start)
        with within(Context(epoch, request.params)):
            table, error = self._grains(request) if node.grain > 1 else self._rows(request)
            if (rows := rows_that_fit(table, request.most_bytes)) < table.rows:
                table, error = table.select(range(rows)), None
            failure = None if error is None else failure_from(error, lambda: node.origin(start + rows, epoch))
        return Extent(start, start + rows, failure=failure), table

    def _whole(self, at: Array, request: Request, empty: Allocator) -> Table | None:
        """All rows in one call, if that works. If it raises, going row by row finds the one at fault."""
        if not self._node.columnar or self.board.careful:
            return None
        try:
            return self._node.table(at, request.lane.epoch, empty)
        except Exception:
            return None

    def _rows(self, request: Request) -> tuple[Table, Exception | None]:
        at = np.arange(request.start, request.start + request.rows)
        if table := self._whole(at, request, request.empty):
            return table, None
        key, began = derive(self.seed, request.lane.epoch), time.perf_counter()
        while True:
            unused = [name for name in self.dice.all if name not in self._drawn]
            if not self._fast or self.board.careful:
                result = self.pack(self._seeded(at, request, self.dice.seeder(key), unused), request)
                break
            # Seeding costs more than a tiny row does, so seed only the dice in use, and check that no other was.
            drawn_from = self.dice.watch(self.dice.seeder(key, unused), request.start, unused)
            if self._drawn:
                result = self.pack(self._seeded(at, request, self.dice.seeder(key, self._drawn), []), request)
            else:
                result = self._unseeded(at, request)
            if not (surprises := drawn_from()):
                break
            self._drawn |= surprises
        self._fast = time.perf_counter() - began < _FAST_ROW_S * result[0].rows
        return result

    def _unseeded(self, at: Array, request: Request) -> tuple[Table, Exception | None]:
        try:
            samples, items = self._node.picks(at, request.lane.epoch)
        except Exception as error:
            return NO_ROWS, error
        return self.pack(samples, request, items)

    def _seeded(
        self, at: Array, request: Request, seed: Callable[[int], object], watched: list[str]
    ) -> Iterator[Sample]:
        samples, cells, careful = self._node.lazily(at, request.lane.epoch), self.board.cells, self.board.careful
        for position in range(request.start, request.start + request.rows):
            cells[ROW] = position
            if careful:
                self._about_to_make(position, request)
            if watched:
                drawn_from, watched = self.dice.watch(seed, position, watched), []
                sample = next(samples)
                self._drawn |= drawn_from()
                yield sample
            else:
                seed(position)
                yield next(samples)

    def _about_to_make(self, position: int, request: Request) -> None:
        self.board.cells[ROW] = position
        if self.board.careful:
            if request.fatal and request.fatal[0] == position:
                raise Fatal(request.fatal[1])
            self.board.note(lambda: self._node.origin(position, request.lane.epoch))

    def _grains(self, request: Request) -> tuple[Table, Exception | None]:
        grain, stop = self._node.grain, request.start + request.rows
        deadline, tables, error = time.perf_counter() + request.most_s, [], None
        for first in range(request.start - request.start % grain, stop, grain):
            table, error = self._grain(first, request)
            tables.append(
                table.select(range(min(max(0, request.start - first), table.rows), min(stop - first, table.rows)))
            )
            if first + table.rows >= stop:
                error = None
            if error or time.perf_counter() > deadline:
                break
        return concat(tables), error

    def _grain(self, first: int, request: Request) -> tuple[Table, Exception | None]:
        if self._last_grain and self._last_grain[0] == (request.lane, first):
            return self._last_grain[1]
        at = np.arange(first, min(first + self._node.grain, self._node.length))
        seed = self.dice.seeder(derive(self.seed, request.lane.epoch))

        def samples() -> Iterator[Sample]:
            seed(first)
            made = self._node.samples(at, request.lane.epoch)
            for position in at.tolist():
                self._about_to_make(position, request)
                yield next(made)

        self.board.cells[READS] += 1
        seed(first)
        table = self._whole(at, request, np.empty)
        result = (table, None) if table else self.packer.pack(samples(), len(at), sys.maxsize)
        self._last_grain = ((request.lane, first), result) if result[1] is None else None
        return result
