"""From what has come of a live stream to a reader's next steps.

Every rank gets the same rows, ends and losses in the same order, and the steps depend on nothing else. A step that
touches a lost row is left out whole, so ranks keep equal steps and never share a row.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline.protocol import messages as m
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError, Finished, UsageError
from feedline.protocol.order import NO_PARAMS, Cursor, Extent, Failure, LaneId
from feedline.protocol.plan import Block, Planner, Span
from feedline.protocol.stream import StreamInfo


class Tally(NamedTuple):
    """Up to some place in the stream, since the loader began."""

    rows_dropped: int = 0
    rows_carried_over: int = 0

    def plus(self, dropped: int = 0, carried_over: int = 0) -> Tally:
        return Tally(self.rows_dropped + dropped, self.rows_carried_over + carried_over)


@dataclass(eq=False)
class LiveBlock(Block):
    taken: list[int] = field(default_factory=list)  # The stream's rows that each step uses up.
    before: Tally = field(default_factory=Tally)
    after: Tally = field(default_factory=Tally)

    def cursor_after(self, steps: int) -> Cursor:
        _, at, log = self.start.open[0]
        cursor = Cursor(self.start.epoch, row=self.start.row + sum(self.step_rows[:steps]))
        return m.live_cursor(cursor, at + sum(self.taken[:steps]), log)


class LivePlanner(Planner):
    def __init__(self, info: StreamInfo, cut: Cut, cursor: Cursor, tally: Tally, raised: set[int]) -> None:
        super().__init__(info.order, cut, Cursor(), NO_PARAMS)
        self._name, self._kind = info.name, info.live
        self.cursor, self.tally, self.placed = cursor, tally, False
        self.raised = raised  # Failed rows that the trainer has had the error of, which are passed over.
        self.most_steps = 1  # In a block. Set by the owner.
        self.known_to = 0
        self._ends: dict[int, m.Ended | m.Lost] = {}  # By epoch. A loss may have taken an end with it.
        self._epoch = 0  # Of the next row to come.
        self._closed_at: int | None = None
        self._lost: list[m.Lost] = []
        self._failures: dict[int, Failure] = {}

    @property
    def at(self) -> int:
        return m.live_row(self.cursor)

    def place(self, cursor: Cursor) -> None:
        self.cursor, self.placed, self._epoch = cursor, True, cursor.epoch
        self.known_to = self.at
        if self._kind == "endless":  # On one grid, ranks share no row wherever each of them joins.
            self._move(0, -self.at % self.cut.full)

    def rewind(self, block: LiveBlock) -> None:
        self.cursor, self.tally, self.stopped = block.start, block.before, False

    def forget_before(self, cursor: Cursor) -> None:
        row = m.live_row(cursor)
        self._ends = {epoch: end for epoch, end in self._ends.items() if epoch >= cursor.epoch}
        self._lost = [lost for lost in self._lost if lost.stop > row]
        self._failures = {at: failure for at, failure in self._failures.items() if at >= row}

    def learn(self, lane: LaneId, new: Extent, name: str = "") -> bool:
        self.known_to = max(self.known_to, new.reach)
        if new.failure and new.stop in self.raised:
            self.note(m.Lost(new.stop, new.reach, 0, 0))
        elif new.failure:
            self._failures[new.stop] = new.failure
        return True

    def note(self, news: m.Ended | m.Closed | m.Lost) -> None:
        if isinstance(news, m.Closed):
            self._closed_at = news.epoch
        elif isinstance(news, m.Ended):
            self._ends[news.epoch], self._epoch = news, max(self._epoch, news.epoch + 1)
        else:
            self.known_to = max(self.known_to, news.stop)
            if news.epoch > self._epoch:
                self._ends[self._epoch], self._epoch = news, news.epoch
                news = m.Lost(news.epoch_start, news.stop, 0, 0)
            if news.start < news.stop:
                self._lost.append(news)

    def blocked_at(self) -> tuple[LaneId, int]:
        return m.LIVE_LANE, self.known_to

    def steps_in_a_block(self) -> int:
        return min(super().steps_in_a_block(), self.most_steps)

    def _left(self) -> int | None:
        end, limit = self._ends.get(self.cursor.epoch), self.order.limit
        if end:
            return max(0, (end.row if isinstance(end, m.Ended) else end.start) - self.at)
        return None if limit is None else limit - self.cursor.row

    def _steps(self, left: int | None) -> tuple[int, list[int]]:
        """Actors may be waiting for the weights that a step makes, so only declared writers are waited for to see
        whether the epoch ends in it. Without them there is no borrowing from the step before."""
        cut = self.cut
        borrows = self._kind == "declared" and cut.tail == "even" and cut.ranks > 1
        if left is None or isinstance(self._ends.get(self.cursor.epoch), m.Lost):  # Its true end is unknown.
            rows = self.known_to - self.at if left is None else left
            return max(0, rows - cut.ranks * borrows) // cut.full, []
        if self._kind == "open":
            return left // cut.full, cut.steps(left % cut.full)[1]
        return cut.steps(left)

    def _move(self, rows: int, taken: int) -> None:
        cursor = self.cursor
        self.cursor = m.live_cursor(Cursor(cursor.epoch, row=cursor.row + rows), self.at + taken, cursor.open[0][2])

    def _pass_losses(self) -> int:
        """Returns the first row ahead that can't be read."""
        while True:
            lost = min((lost for lost in self._lost if lost.stop > self.at), key=lambda lost: lost.start, default=None)
            if lost is None:
                return self.known_to
            endless, full = self._kind == "endless", self.cut.full
            whole, rest = (2**60, []) if endless else self._steps(self._left())
            size = full if whole else rest[0] if rest else 0
            if not size or lost.start >= self.at + size:
                return lost.start
            rows = size * max(1, min(whole, -(-(lost.stop - self.at) // full)))
            self.tally = self.tally.plus(dropped=rows)
            self._move(0 if endless else rows, rows)

    def next_block(self, most_steps: int) -> Block | None:
        if not self.placed:
            return None
        readable = self._pass_losses()
        cut, at, left = self.cut, self.at, self._left()
        failed = min((row for row in self._failures if at <= row < readable), default=None)
        room = (readable if failed is None else failed) - at
        whole, rest = self._steps(left)
        sizes = [cut.full] * max(0, min(whole, most_steps, room // cut.full))
        # With no epochs of its own to start from, a short step uses up a full one, so that ranks stay aligned.
        taken, endless = list(sizes), self._kind == "endless"
        for size in rest:
            if whole <= len(sizes) < most_steps and sum(taken) + (cut.full if endless else size) <= room:
                sizes.append(size)
                taken.append(cut.full if endless else size)
            else:
                break
        last = left is not None and len(sizes) == whole + len(rest)
        over = (left or 0) - sum(sizes) if last and cut.tail == "even" else 0
        last = last and not (over and sizes)  # So that a break at the last batch means the same on every rank.
        cut_short = isinstance(self._ends.get(self.cursor.epoch), m.Lost)
        error = None if sizes or last else self._error(failed)
        if self._kind != "open" and not self.cursor.row and left and left < cut.ranks and not cut_short:
            try:
                cut.check(left, resumed=False)
            except UsageError as refusal:
                sizes, taken, last, error = [], [], False, refusal
        if not (sizes or last or error):
            return None
        block = LiveBlock(self.order, cut, self.cursor, {}, sizes, sizes, last=last, error=error, taken=taken)
        block.before = self.tally
        self._deal(block, at)
        self.stopped = error is not None
        self._move(sum(sizes), sum(taken))
        if last:
            self._next_epoch(block, over)
        block.after = self.tally
        return block

    def _error(self, failed: int | None) -> FeedlineError | None:
        if self._closed_at is not None and self.cursor.epoch >= self._closed_at:
            return Finished(f"the stream {self._name!r} has finished: all its writers have closed")
        return self._failures[failed].error() if failed is not None and failed < self.at + self.cut.full else None

    def mark_raised(self) -> None:
        """The trainer has had the error that stopped this planner."""
        step = range(self.at, self.at + self.cut.full)
        self.raised = {row for row in (*self.raised, *self._failures) if row in step}

    def _next_epoch(self, block: Block, over: int) -> None:
        end, epoch, at = self._ends.get(self.cursor.epoch), self.cursor.epoch + 1, self.at
        if isinstance(end, m.Lost):
            self.tally = self.tally.plus(dropped=end.epoch_start - at)
            epoch, at = end.epoch, end.epoch_start
        elif end and over and self._kind == "open":
            self.tally = self.tally.plus(carried_over=over)
        elif end:
            block.passed_over, at = over, end.row
        self.cursor = block.following = m.live_cursor(Cursor(epoch), at, self.cursor.open[0][2])

    def _deal(self, block: LiveBlock, at: int) -> None:
        """Note which of the block's rows are this rank's."""
        cut, whole = self.cut, block.step_rows.count(self.cut.full)
        block.bounds = list(range(0, (whole + 1) * cut.batch, cut.batch))
        if cut.ranks == 1:
            rows: range | np.ndarray[tuple[int], np.dtype[np.int64]] = range(at, at + sum(block.step_rows))
            block.bounds += [len(rows)] * (len(rows) > block.bounds[-1])
        else:
            parts = [(at + cut.full * np.arange(whole)[:, None] + np.array(cut.share(cut.full))).ravel()]
            first = at + whole * cut.full
            for size, taken in zip(block.step_rows[whole:], block.taken[whole:]):
                parts.append(first + np.array(cut.share(size), np.int64))
                block.bounds += [block.bounds[-1] + len(parts[-1])] * bool(len(parts[-1]))
                first += taken
            rows = np.concatenate(parts)
        block.spans = [Span(m.LIVE_LANE, rows, 0)] if len(rows) else []
