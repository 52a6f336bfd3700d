"""`fl.live`: a generator that never ends, run by every worker."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from feedline.producer.board import Board
from feedline.producer.calls import checked_samples, name_of
from feedline.producer.context import Context, within
from feedline.producer.maker import Maker, Request, failure_from
from feedline.producer.node import Node, Traits
from feedline.producer.tasks import Ranges, Shards, Tasks, Trail
from feedline.protocol.errors import UsageError
from feedline.protocol.order import Extent
from feedline.protocol.table import Table
from feedline.protocol.values import Sample, snapshot

log = logging.getLogger("feedline")
_MOST_EMPTY_RUNS = 1000  # In a row. An episode may well yield nothing now and then.


@dataclass(eq=False)
class Endless(Shards):
    """One shard, whose function takes no argument and is run again whenever it returns."""

    def traits(self) -> Traits:
        return Traits(f"live({name_of(self.fn)})", code=self.fn)

    def samples(self, task: int, epoch: int, trail: Trail) -> Iterator[Sample]:
        fn: Callable[..., Iterable[Any]] = self.fn
        empty_runs = 0
        for run in count():

            def describe(row: int, run: int = run) -> str:
                return f"sample {row} of run {run} of {name_of(fn)}"

            trail.place, empty_runs = (describe, 0), empty_runs + 1
            trail.board.reading(trail)
            try:
                for row, sample in enumerate(checked_samples(fn(), "live")):
                    trail.place, empty_runs = (describe, row), 0
                    yield snapshot(sample) if trail.apart else sample
                    trail.place = (describe, row + 1)
                    trail.board.reading(trail)
            except Exception as error:
                trail.excuse(self.guard, error)
            if empty_runs >= _MOST_EMPTY_RUNS:
                raise UsageError(f"{name_of(fn)} has returned {empty_runs} times in a row without yielding a sample")


def is_endless(node: Node) -> bool:
    sources = [isinstance(part, Endless) for part in node.walk() if isinstance(part, Shards | Ranges)]
    if any(sources) and not (all(sources) and isinstance(node, Tasks) and node.count == 1):
        raise UsageError(
            "fl.live never ends, so it can't be joined with other sources in this way. Combine them inside its "
            "generator, or serve them as two streams."
        )
    return any(sources)


class LiveMaker(Maker):
    """Gives its generator's next rows, whichever are asked for."""

    def __init__(self, node: Tasks, board: Board) -> None:
        super().__init__(node, board)
        self._node = node
        self._run: tuple[Iterator[Sample], Trail, Context] | None = None

    def _make(self, request: Request) -> tuple[Extent, Table]:
        if self._run is None:
            trail = Trail(self.dice, self.board, secrets.randbits(64), apart=bool(self._node.inputs))
            self._run = self._samples(trail), trail, Context()
        samples, trail, context = self._run
        with within(context):
            # For each chunk, since other streams' rows seed the same generators in between, and alike in each worker.
            self.dice.seeder(secrets.randbits(64))(0)
            table, error = self.pack(samples, request)
        for _, skipped in trail.skipped:
            log.warning("skipped %r: %r", skipped.origin, skipped.summary)
        trail.skipped.clear()
        failure = None
        if error:
            self._run, failure = None, failure_from(error, trail.origin)
        return Extent(request.start, request.start + table.rows, failure=failure), table

    def _samples(self, trail: Trail) -> Iterator[Sample]:
        while True:  # A step such as `apply` may end by itself.
            empty = True
            for sample in self._node.samples(0, 0, trail):
                empty = False
                yield sample
            if empty:
                raise UsageError("the steps after fl.live ended without giving a sample")
