"""Makes the rows of tasks, and keeps their generators suspended between chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from feedline.producer.board import ROW, Board
from feedline.producer.context import Context, derive, within
from feedline.producer.maker import Fatal, Maker, Request, failure_from, rows_that_fit
from feedline.producer.node import Node, sendable
from feedline.producer.steps import Step
from feedline.producer.tasks import Guard, Tasks, Trail
from feedline.protocol.order import Extent, Failure, LaneId, Skip, make_marks
from feedline.protocol.table import NO_ROWS, Table
from feedline.protocol.tree import concat, samples
from feedline.protocol.values import Sample, snapshot

_REPLAY_ROWS = 4096  # Rows passed over at a time, so that their marks don't pile up.
_SKIP_TRACEBACK_CHARS = 2000


class TaskMaker(Maker):
    def __init__(self, node: Tasks, board: Board) -> None:
        super().__init__(node, board)
        self.node = node
        self.checked = True  # See Trail.
        parts = list(node.walk())
        self.apart = any(map(_may_draw, parts))
        guards = dict.fromkeys(guard for part in parts if (guard := getattr(part, "guard", None)))
        self.guard_numbers: dict[Guard, int] = {guard: number for number, guard in enumerate(guards)}
        self._suspended: dict[LaneId, dict[int, _Run]] = {}  # Then by the next row that each will give.

    def name(self, lane: LaneId) -> str:
        return sendable(self.node.name(lane.task, lane.epoch), 300)

    def trail(self, lane: LaneId) -> Trail:
        key = derive(self.seed, lane.epoch, lane.task)
        return Trail(self.dice, self.board, key, apart=self.apart, checked=self.checked)

    def skips(self, skipped: list[tuple[Guard, Failure]], row: int, earlier: int) -> list[Skip]:
        """Empties `skipped`. Only a chunk's first few keep a traceback, so that its report stays small."""
        skips = []
        for guard in dict.fromkeys(guard for guard, _ in skipped):
            failures = [failure for its_guard, failure in skipped if its_guard is guard]
            first = failures[0]
            traceback = first.traceback[-_SKIP_TRACEBACK_CHARS:] if earlier < 16 else ""
            first = Failure(first.summary[:200], first.origin[-200:], traceback)
            skips.append(Skip(row, self.guard_numbers[guard], guard.limit, len(failures), first))
        skipped.clear()
        return skips

    def forget(self, lane: LaneId | None, row: int | None = None) -> None:
        for one in list(self._suspended) if lane is None else [lane]:
            for at in list(self._suspended.get(one, ())):
                if row in (None, at):
                    self._resumed(one, at).close()

    def _resumed(self, lane: LaneId, row: int) -> _Run:
        run = self._suspended[lane].pop(row)
        if not self._suspended[lane]:
            del self._suspended[lane]
        return run

    def _make(self, request: Request) -> tuple[Extent, Table]:
        """A generator is never rewound: the nearest one at or before the row goes on, or another is opened."""
        lane, opened = request.lane, _TableRun if self.node.columnar else _SampleRun
        row = max((row for row in self._suspended.get(lane, ()) if row <= request.start), default=None)
        run = opened(self, request) if row is None else self._resumed(lane, row)
        extent, table = run.make(request)
        if not (extent.last or extent.failure):
            self._suspended.setdefault(lane, {})[extent.stop] = run
        return extent, table


def _may_draw(node: Node) -> bool:
    """Whether the node brings code that could take random numbers from a source."""
    calls_user = isinstance(node, Step) and any(getattr(node, name, None) for name in ("fn", "collate_fn"))
    return calls_user or len(node.inputs) > 1 or hasattr(node, "blend")


class _Run:
    """One run of a task. It stays a row ahead, so that the chunk with a lane's last row says so."""

    def __init__(self, maker: TaskMaker, request: Request) -> None:
        self._maker = maker
        self._lane = lane = request.lane
        self._trail = maker.trail(lane)
        self._context = Context(lane.epoch, request.params)
        self._states: list[Any] | None = None
        self._row = 0  # The next to be handed out.
        self._digests = [0]  # Before that row, and after each that has been made since.
        self._skips: list[Skip] = []
        self._error: Exception | None = None  # Comes after the rows that have been made.
        self._fatal: tuple[int, Failure] | None = None
        self._made = self._marked()

    def _marked(self) -> Iterator[Any]:
        raise NotImplementedError

    def close(self) -> None:
        """Now, since its generator refers to it, and would otherwise keep files open until a collection."""
        self._made = iter(())

    def _take(self, request: Request) -> Table:
        raise NotImplementedError

    def _pass_over(self, rows: int) -> int:
        raise NotImplementedError

    def _has_more(self) -> bool:
        raise NotImplementedError

    def make(self, request: Request) -> tuple[Extent, Table]:
        dice, start = self._maker.dice, request.start
        self._fatal = request.fatal
        with within(self._context):
            if self._states is None:
                dice.seeder(self._trail.key)(0)
            else:
                dice.restore(self._states)
            while self._row < start and (passed := self._pass_over(min(start - self._row, _REPLAY_ROWS))):
                self._move(passed)
            reached = self._row == start
            table = self._take(request) if reached else NO_ROWS
            more = self._has_more()
            self._states = dice.save() if more else None
        failure = None if more or not self._error else failure_from(self._error, self._trail.origin)
        stop = start + table.rows
        self._note_skips(stop)
        # A lane that ends before `start` gets a mark that no reader of that row can hold.
        marks = make_marks(self._digests[: table.rows + 1] if reached else [self._digests[0] ^ 0x5BD1E995])
        skips = tuple(skip for skip in self._skips if skip.row < stop + (not more))
        self._move(table.rows)
        return Extent(start, stop, not (more or failure), failure, marks * (reached or not failure), skips), table

    def _move(self, rows: int) -> None:
        self._row += rows
        del self._digests[:rows]
        self._skips = [skip for skip in self._skips if skip.row >= self._row]

    def _note_skips(self, row: int) -> None:
        if self._trail.skipped:
            self._skips += self._maker.skips(self._trail.skipped, row, len(self._skips))

    def _about_to_make(self, row: int) -> None:
        self._maker.board.cells[ROW] = row
        if self._fatal and self._fatal[0] == row:
            raise Fatal(self._fatal[1])


class _SampleRun(_Run):
    def __init__(self, maker: TaskMaker, request: Request) -> None:
        super().__init__(maker, request)
        self._ahead: deque[Sample] = deque()

    def _marked(self) -> Iterator[Sample]:
        trail, mark, cells = self._trail, self._digests.append, self._maker.board.cells
        try:
            self._about_to_make(0)
            for made, sample in enumerate(self._maker.node.samples(self._lane.task, self._lane.epoch, trail), 1):
                mark(trail.digest)
                if trail.skipped:
                    self._note_skips(made - 1)
                yield sample
                cells[ROW] = made
                if self._fatal:
                    self._about_to_make(made)
        except Exception as error:
            self._error = error

    def _rest(self) -> Iterator[Sample]:
        return chain((self._ahead.popleft() for _ in range(len(self._ahead))), self._made)

    def _pass_over(self, rows: int) -> int:
        return sum(1 for _ in islice(self._rest(), rows))

    def _take(self, request: Request) -> Table:
        table, error = self._maker.pack(self._rest(), request)
        if error:  # A row that can't be sent.
            self._error = error
            self.close()
            self._ahead.clear()
        rows = rows_that_fit(table, request.most_bytes)
        if rows < table.rows:
            self._ahead.extendleft(reversed(list(samples(table.select(range(rows, table.rows))))))
        return table.select(range(rows))

    def _has_more(self) -> bool:
        if not self._ahead:
            with suppress(StopIteration):
                self._ahead.append(snapshot(next(self._made)))
        return bool(self._ahead)


class _TableRun(_Run):
    def __init__(self, maker: TaskMaker, request: Request) -> None:
        super().__init__(maker, request)
        self._ahead = NO_ROWS

    def _marked(self) -> Iterator[Table]:
        trail, made = self._trail, 0
        try:
            self._about_to_make(0)
            for table in self._maker.node.tables(self._lane.task, self._lane.epoch, trail):
                self._digests += [trail.digest] * table.rows
                self._note_skips(made)
                made += table.rows
                if table.rows:
                    yield table
                self._about_to_make(made)
        except Exception as error:
            self._error = error

    def _has_more(self) -> bool:
        if not self._ahead.rows:
            self._ahead = next(self._made, NO_ROWS)
        return self._ahead.rows > 0

    def _next(self, rows: int) -> Table:
        table = self._ahead
        rows = min(rows, table.rows)
        self._ahead = table.select(range(rows, table.rows))
        return table.select(range(rows))

    def _pass_over(self, rows: int) -> int:
        return self._next(rows).rows if self._has_more() else 0

    def _take(self, request: Request) -> Table:
        parts: list[Table] = []
        rows, room = request.rows, request.most_bytes
        while rows and 2 * room > request.most_bytes and self._has_more():
            some = self._ahead.select(range(min(rows, self._ahead.rows)))
            parts.append(self._next(rows_that_fit(some, request.most_bytes // 2)))
            rows, room = rows - parts[-1].rows, room - parts[-1].nbytes
        return concat(parts, request.empty)
