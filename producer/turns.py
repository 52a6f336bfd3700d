"""All of an epoch's tasks as one lane, for plain iteration."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from feedline.producer.context import NOW, Context, within
from feedline.producer.maker import Maker, Request, failure_from
from feedline.producer.running import TaskMaker
from feedline.producer.steps import in_turns
from feedline.producer.tasks import Guard, Trail
from feedline.protocol.errors import FeedlineError
from feedline.protocol.order import Extent, Failure, LaneId, Order, Skip
from feedline.protocol.table import Table
from feedline.protocol.values import Sample


@dataclass(slots=True)
class _Task:
    trail: Trail
    context: Context
    states: list[Any]  # Of the dice, while it is suspended.


class TurnMaker(Maker):
    """Each task has the random numbers that it would have in a worker."""

    def __init__(self, tasks: TaskMaker, order: Order) -> None:
        super().__init__(tasks.node, tasks.board)
        self._tasks, self._order = tasks, order
        self.forget(None)

    def forget(self, lane: LaneId | None, row: int | None = None) -> None:
        self._tasks.dice = self.dice
        self._row, self._ended = 0, False
        self._skips: list[Skip] = []
        self._skipped: list[tuple[Guard, Failure]] = []  # Since the last row, by any task.
        self._current = _Task(self._tasks.trail(LaneId(0, 0, 0)), Context(), self.dice.save())
        rows = in_turns(self._order.phases, self._order.turn, self._turns_of)
        self._samples = chain(self._noting_skips(rows) if self._tasks.guard_numbers else rows, self._end())

    def _make(self, request: Request) -> tuple[Extent, Table]:
        with within(self._current.context):
            self.dice.restore(self._current.states)
            if self._row < request.start:  # It was started again.
                self._row, self._skips = sum(1 for _ in islice(self._samples, request.start)), []
            table, error = self.pack(self._samples, request)
            self._current.states = self.dice.save()
            failure = None if error is None else failure_from(error, self._current.trail.origin)
        self._row += table.rows
        skips, self._skips = (*self._skips, *self._tasks.skips(self._skipped, self._row, 0)), []
        return Extent(request.start, self._row, self._ended and not error, failure, skips=skips), table

    def _end(self) -> Iterator[Sample]:
        self._ended = True
        yield from ()

    def _noting_skips(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        for row, sample in enumerate(samples):
            if self._skipped:
                self._skips += self._tasks.skips(self._skipped, row, 0)
            yield sample

    def _turns_of(self, number: int) -> Iterator[Iterator[Sample]]:
        if len(self._skipped) > sum(guard.limit for guard in self._tasks.guard_numbers):
            raise FeedlineError("too many errors were skipped")  # The reader counts them, and says which step's.
        dice, task = self.dice, _Task(self._tasks.trail(LaneId(0, 0, number)), Context(), [])
        task.trail.skipped, samples = self._skipped, None
        while True:
            self._current.states = dice.save()
            self._current, NOW.context = task, task.context
            if samples is None:
                dice.seeder(task.trail.key)(0)
                samples = self._tasks.node.samples(number, 0, task.trail)
            else:
                dice.restore(task.states)
            yield samples
