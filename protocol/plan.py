"""From what is known of the lanes to a reader's next steps. Served loaders and in-process ones both plan here."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise

import numpy as np

from feedline.protocol.cut import Cut
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import FeedlineError, Mismatch, UsageError
from feedline.protocol.limits import BLOCK_BYTES, KIB, MARK_ROWS, MAX_BLOCK_STEPS, MAX_RANGES
from feedline.protocol.order import (
    MARK_BYTES,
    Cursor,
    Extent,
    LaneId,
    Order,
    Skip,
    Walk,
    marks_differ,
    params_id,
    runs_in,
)
from feedline.protocol.table import NO_ROWS, Selection, Table

_RUN_BYTES = 128 * KIB  # Turns this big are fetched one by one, which saves putting their rows in order afterwards.


@dataclass(eq=False, slots=True)
class Span:
    """Rising `rows` of a lane, which belong at position `at` and on among a block's rows."""

    lane: LaneId
    rows: Selection
    at: int


@dataclass(eq=False)
class Block:
    """Neighbouring steps of one epoch, which are fetched together."""

    order: Order
    cut: Cut
    start: Cursor
    lanes: dict[int, Extent]
    step_rows: list[int] = field(default_factory=list)  # For all ranks together.
    step_samples: list[int] = field(default_factory=list)  # The same, unless rows are whole batches.
    bounds: list[int] = field(default_factory=lambda: [0])  # Of this rank's batches in `table`.
    spans: list[Span] = field(default_factory=list)
    permutation: Array | None = None  # From the order of `spans` to the order of the steps.
    last: bool = False  # The end-of-epoch message.
    error: FeedlineError | None = None  # Raised after the steps.
    passed_over: int = 0  # Rows that a resume left, being fewer than the ranks.
    skips: list[Skip] = field(default_factory=list)
    table: Table = field(default_factory=lambda: NO_ROWS)
    first_step: Table | None = None  # A copy of an epoch's first rows, for a loader that may have to undo a peek.
    begun: bool = False  # Set by the loader when it takes the block,
    used: bool = False  # and when it is done with it.
    handed: int = 0  # Steps that the trainer has had.
    following: Cursor | None = None  # Where the next epoch of a live stream begins.

    @property
    def steps(self) -> int:
        """For this rank, which under tail="uneven" may have no rows in an epoch's last step."""
        return len(self.bounds) - 1

    def epoch_row(self, row: int) -> int:
        """Where a row of `table` is in the epoch."""
        step = bisect_right(self.bounds, row) - 1
        return (
            self.start.row + sum(self.step_rows[:step]) + self.cut.share(self.step_rows[step])[row - self.bounds[step]]
        )

    def cursor_after(self, steps: int) -> Cursor:
        walk = Walk(self.order, self.start)
        walk.advance(sum(self.step_rows[:steps]), self.lanes)
        return walk.cursor(self.lanes)


def unrepeatable(lane: LaneId, name: str) -> Mismatch:
    return Mismatch(
        f"{name or f'task {lane.task}'} is unrepeatable: made again for epoch {lane.epoch}, it gave other rows, so the "
        "epoch can't be exact. Draw random numbers from fl.context().rng, and read files that don't change. "
        "For data that never repeats, use fl.live."
    )


class Planner:
    def __init__(self, order: Order, cut: Cut, cursor: Cursor, next_params: str) -> None:
        self.order = order
        self.cut = cut
        self.next_params = next_params
        self.row_bytes = 0.0  # Set by the owner as it learns.
        self.block_bytes = BLOCK_BYTES
        self.stopped = False  # By an error.
        self._known: dict[tuple[int, int], dict[int, Extent]] = {}  # By params and epoch, then by task.
        self._enter(cursor)

    def _enter(self, cursor: Cursor) -> None:
        self._known = {key: lanes for key, lanes in self._known.items() if key[1] >= cursor.epoch}
        self.cursor = cursor
        self._walk = Walk(self.order, cursor)
        self._scout = Walk(self.order, cursor)  # Runs ahead to see how many rows there are.
        self._lanes = self._known.setdefault((params_id(cursor.params), cursor.epoch), {})
        if self.order.plain:
            self._lanes.setdefault(0, Extent(cursor.row, cursor.row))
        for task, row, mark in cursor.open:
            if row:
                self._lanes[task] = Extent(row, row, marks=mark.to_bytes(MARK_BYTES, "little"))

    def known(self, lane: LaneId) -> Extent | None:
        return self._known.get(lane[:2], {}).get(lane.task)

    def learn(self, lane: LaneId, new: Extent, name: str = "") -> bool:
        """Take in a chunk, unless rows before it are unknown. Raises Mismatch if it contradicts an earlier one."""
        if lane.epoch < self.cursor.epoch:
            return True
        lanes = self._known.setdefault(lane[:2], {})
        old = lanes.get(lane.task) or Extent(0, 0, marks=new.marks[:MARK_BYTES])
        if new.start > old.stop:
            return False
        if contradicts(old, new):
            raise unrepeatable(lane, name)
        if new.stop < old.stop or old.last or old.failure:
            return True
        start = old.start
        if lanes is self._lanes and old.stop - start > MARK_ROWS:  # Forget what every later cursor has passed.
            start = next((row for task, row in self._walk.open if task == lane.task), start)
        marks = old.marks_between(start, old.stop) + new.marks_between(old.stop + 1, new.stop)
        skips = (*(s for s in old.skips if start <= s.row < old.stop), *(s for s in new.skips if s.row >= old.stop))
        samples = old.samples[start - old.start :] + new.samples[old.stop - new.start :]
        lanes[lane.task] = Extent(start, new.stop, new.last, new.failure, marks, skips, samples)
        return True

    def blocked_at(self) -> tuple[LaneId, int]:
        """The row that must be known before `next_block` can give more."""
        task, row = self._scout.open[0]
        return LaneId(params_id(self.cursor.params), self.cursor.epoch, task), row

    def knows(self, rows: int) -> bool:
        """Whether the next `rows` rows are known, or else that the epoch ends or fails before them."""
        scout, stop = self._scout, self._walk.row + rows
        scout.advance(max(0, stop - scout.row), self._lanes)
        return scout.row >= stop or scout.ended or scout.failure is not None

    def steps_in_a_block(self) -> int:
        step_bytes = max(self.row_bytes * self.cut.batch, 1)
        return max(1, min(round(self.block_bytes / step_bytes), MAX_BLOCK_STEPS, 2**18 // self.cut.full))

    def next_block(self, most_steps: int) -> Block | None:
        """The next steps, or None until more is known. Each rank waits for all of a step, so all fail together."""
        cut, walk, scout, length = self.cut, self._walk, self._scout, self.order.length
        look_ahead = cut.ranks if length is None else 0
        scout.advance(walk.row + most_steps * cut.full + look_ahead - scout.row, self._lanes)
        seen = scout.row - walk.row
        left = seen if scout.ended and scout.failure is None else None if length is None else length - walk.row
        if left is None:
            whole, rest = max(0, seen - (0 if scout.failure else look_ahead)) // cut.full, list[int]()
        else:
            whole, rest = cut.steps(left)
        step_rows = [cut.full] * min(whole, most_steps, seen // cut.full)
        for size in rest:
            if whole <= len(step_rows) < most_steps and sum(step_rows) + size <= seen:
                step_rows.append(size)
            else:
                break
        last = left is not None and len(step_rows) == whole + len(rest)
        error: FeedlineError | None = scout.failure.error() if scout.failure and not step_rows and not last else None
        try:
            cut.check(left, resumed=walk.row > 0)
        except UsageError as refusal:
            step_rows, last, error = [], False, refusal
        if not (step_rows or last or error):
            return None
        block = Block(self.order, cut, self.cursor, dict(self._lanes), step_rows, last=last, error=error)
        self._fill(block)
        self.stopped = error is not None
        if last:
            block.passed_over = (left or 0) - sum(step_rows) if cut.tail == "even" else 0
            self._enter(Cursor(walk.epoch + 1, self.next_params))
        else:
            self.cursor = walk.cursor(self._lanes)
            for task in [task for task in self._lanes if task < walk.next_task and self._lanes[task].last]:
                if all(task != open_task for open_task, _ in walk.open):
                    del self._lanes[task]
        return block

    def _fill(self, block: Block) -> None:
        """Walk through the block's steps, and note which rows are this rank's."""
        cut, rows = self.cut, sum(block.step_rows)
        runs, block.skips = runs_in(self._walk.advance(rows, self._lanes)), self._walk.skips
        if block.last:  # Shards that failed before their first row may follow the last row.
            self._walk.advance(cut.full, self._lanes)
            block.skips += self._walk.skips
        block.step_samples = block.step_rows
        if len(runs) and self._lanes[int(runs[0, 0])].samples:
            each = chain.from_iterable(
                self._lanes[t].samples[r - self._lanes[t].start :][:n] for t, r, n in runs.tolist()
            )
            block.step_samples = [sum(islice(each, size)) for size in block.step_rows]
        whole = block.step_rows.count(cut.full)
        shares = [cut.share(size) for size in block.step_rows[whole:]]
        block.bounds = list(range(0, (whole + 1) * cut.batch, cut.batch))
        for share in filter(None, shares):
            block.bounds.append(block.bounds[-1] + len(share))
        if not block.bounds[-1]:
            return
        mine = None
        if cut.ranks > 1:
            firsts = np.cumsum([0, *block.step_rows])
            parts = [(firsts[:whole, None] + np.array(cut.share(cut.full))).ravel()]
            mine = np.concatenate(parts + [first + np.array(s, np.int64) for first, s in zip(firsts[whole:], shares)])
        by_run = self.row_bytes * min(self.order.turn, cut.batch) >= _RUN_BYTES
        params = params_id(block.start.params)
        selections, block.permutation = _select(runs, mine, by_run=by_run)
        at = 0
        for task, selection in selections:
            block.spans.append(Span(LaneId(params, block.start.epoch, task), selection, at))
            at += len(selection)

    def ahead(self, rows: int, short_task_rows: int, last_epoch: int) -> Iterator[tuple[LaneId, int, int]]:
        """The ranges of lanes that the next `rows` rows will probably come from, most urgent first."""
        walk, count, order = self._walk, 0, self.order
        budget = rows = rows + self.cut.full + self.cut.ranks
        while budget > 0 and walk.epoch <= last_epoch and not self.stopped:
            room = budget if order.limit is None else min(budget, order.limit - walk.row)
            share = max(1 if order.plain else order.turn, -(-rows // max(1, len(walk.open))))
            params = params_id(walk.params)
            lanes = self._known.get((params, walk.epoch), {})
            for task, row in chain(walk.open, ((task, 0) for task in range(walk.next_task, order.tasks))):
                if room <= 0 or count >= MAX_RANGES // 2:
                    break
                lane = lanes.get(task)
                wanted = cost = min(share, room) if order.plain else share
                if lane and (lane.last or lane.failure):
                    wanted = cost = min(wanted, lane.stop - row)
                elif order.phase_of(task)[0].short:
                    cost = min(share, max(short_task_rows, lane.stop - row if lane else 0))
                if wanted:
                    yield LaneId(params, walk.epoch, task), row, row + wanted
                count, room, budget = count + 1, room - cost, budget - cost
            walk = Walk(order, Cursor(walk.epoch + 1, self.next_params))


def contradicts(old: Extent, new: Extent) -> bool:
    """Whether two makings of a generator's rows differ where they overlap, or about where the lane ends."""
    if not (old.marks and new.marks):
        return False
    start, stop = max(old.start, new.start), min(old.stop, new.stop)
    same = start > stop or old.marks_between(start, stop) == new.marks_between(start, stop)
    if not same and any(marks_differ(old.mark(row), new.mark(row)) for row in range(start, stop + 1)):
        return True
    return (old.last and new.stop > old.stop) or (new.last and new.stop < old.stop)


def _select(runs: Array, mine: Array | None, *, by_run: bool) -> tuple[list[tuple[int, Selection]], Array | None]:
    """Positions `mine` among the runs' rows, grouped by task, and the permutation that undoes the grouping."""
    if mine is None and (by_run or len(runs) == 1):
        return [(task, range(row, row + count)) for task, row, count in runs.tolist()], None
    run_tasks, firsts, counts = runs.T
    ends = counts.cumsum()
    if mine is None:  # A task's runs follow each other, so it gives one range.
        grouping, starts = run_tasks.argsort(kind="stable"), np.empty_like(ends)
        starts[grouping] = counts[grouping].cumsum() - counts[grouping]
        groups = np.split(grouping, np.flatnonzero(np.diff(run_tasks[grouping])) + 1)
        ranges = [(int(run_tasks[g[0]]), range(firsts[g[0]], firsts[g[-1]] + counts[g[-1]])) for g in groups]
        shifts = starts + counts - ends
        return list(ranges), np.arange(ends[-1]) + shifts.repeat(counts) if shifts.any() else None
    run = ends.searchsorted(mine, "right")
    tasks, rows, permutation = run_tasks[run], mine + (firsts + counts - ends)[run], None
    if not by_run and (tasks[1:] < tasks[:-1]).any():
        grouping = tasks.argsort(kind="stable")
        tasks, rows, permutation = tasks[grouping], rows[grouping], np.empty_like(grouping)
        permutation[grouping] = np.arange(len(grouping))
    cuts = [0, *(np.flatnonzero(tasks[1:] != tasks[:-1]) + 1).tolist(), len(tasks)]
    selections: list[tuple[int, Selection]] = []
    for a, b in pairwise(cuts):
        first, last = int(rows[a]), int(rows[b - 1])
        selections.append((int(tasks[a]), range(first, last + 1) if last - first == b - a - 1 else rows[a:b]))
    return selections, permutation


def within_chunk(rows: Selection, chunk: Extent) -> tuple[int, Selection]:
    """How many of a lane's rising `rows` come before the chunk, and those in it, counted from its start."""
    if isinstance(rows, range):
        first = max(rows.start, chunk.start)
        return first - rows.start, range(first - chunk.start, max(first, min(rows.stop, chunk.stop)) - chunk.start)
    before, through = rows.searchsorted((chunk.start, chunk.stop)).tolist()
    return before, rows[before:through] - chunk.start
