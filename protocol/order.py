"""An epoch's order of rows, and a place in it.

An epoch is a list of tasks, and a *lane* is the rows of one task in one epoch. A few lanes are open at a time and give
a *turn* of rows each, round and round; one that ends makes way for the next task. Plain data is a single lane. Chunks
are any runs of a lane's rows, so their sizes can follow time and bytes without touching the order.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from msgspec import Meta, Struct

from feedline.protocol.dtypes import Array
from feedline.protocol.errors import RemoteError
from feedline.protocol.limits import MAX_PARALLEL, MAX_ROWS, TURN_ROWS

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2 * MAX_ROWS)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2 * MAX_ROWS)]
MARK_BYTES = 8
Mark: TypeAlias = Annotated[int, Meta(ge=0, lt=2**52)]
# A task's digest is three sums in one integer: of the rows read and kept, and of what flat_map and apply yielded and
# were given.
YIELDED_SHIFT, GIVEN_SHIFT = 128, 256
NO_PARAMS = "{}"


class LaneId(NamedTuple):
    params: int  # See params_id.
    epoch: Count
    task: Count


@lru_cache(maxsize=64)
def params_id(params: str) -> int:
    return 0 if params == NO_PARAMS else int.from_bytes(hashlib.sha256(params.encode()).digest()[:7], "little")


def make_marks(digests: list[int]) -> bytes:
    """From a task's rising digests. A mark has 52 bits, so that any JSON reader keeps it."""
    if digests[-1] < 2**63:
        return (np.fromiter(digests, np.int64, len(digests)) & 0xFFFFFFFF).tobytes()
    marks = [(d ^ d >> YIELDED_SHIFT << 20) & 0xFFFFFFFF | (d >> GIVEN_SHIFT & 0xFFFFF) << 32 for d in digests]
    return array("Q", marks).tobytes()


def marks_differ(one: int, other: int) -> bool:
    """What steps yielded counts only if they were given the same, since a map before them may be edited or unseeded."""
    return one != other and (one >> 32 == other >> 32 or (one ^ other) & 0xFFFFF != 0)


class Phase(Struct, frozen=True, array_like=True):
    """Tasks that take turns. The next phase begins when all of them have ended."""

    tasks: Count
    parallel: Annotated[int, Meta(ge=1, le=MAX_PARALLEL)]
    short: bool = False  # Ranges of indexed rows, which are read one after another but made many at a time.


class Order(Struct, frozen=True, array_like=True):
    phases: tuple[Phase, ...]
    plain: bool = False  # One lane, of which any row can be made without those before it.
    length: Count | None = None  # Rows in an epoch, if known ahead.
    limit: Count | None = None  # An epoch ends here at the latest.
    turn: Positive = TURN_ROWS
    grain: Positive = 1  # Plain rows are made in whole runs of this many.

    @property
    def tasks(self) -> int:
        return sum(phase.tasks for phase in self.phases)

    def phase_of(self, task: int) -> tuple[Phase, int]:
        """The task's phase, and the first task after that phase."""
        stop = 0
        for phase in self.phases:
            stop += phase.tasks
            if task < stop:
                return phase, stop
        return Phase(0, 1), stop


class Cursor(Struct, frozen=True):
    """The first row not yet read. It has no rank or batch size in it."""

    epoch: Count = 0
    params: str = NO_PARAMS
    row: Count = 0
    next_task: Count = 0
    open: Annotated[tuple[tuple[Count, Count, Mark], ...], Meta(max_length=MAX_PARALLEL)] = ()  # Task, row, mark.
    skipped: tuple[tuple[Count, Count], ...] = ()  # For each skip_errors step, the errors so far.


class Failure(Struct, frozen=True, array_like=True):
    summary: str
    origin: str
    traceback: str = ""

    def error(self) -> RemoteError:
        return RemoteError(self.summary, self.origin, self.traceback)


class Skip(Struct, frozen=True, array_like=True):
    """`count` errors that skip_errors step number `step` let pass, just before `row` of a lane."""

    row: Count
    step: Count
    limit: Count
    count: Count
    first: Failure


class Extent(Struct, frozen=True, array_like=True):
    """What is known of a run of a lane's rows."""

    start: Count
    stop: Count
    last: bool = False
    failure: Failure | None = None  # Of row `stop`.
    # Unless the lane is plain: a digest of all that its generator has done, before each row and after the last.
    marks: bytes = b""
    skips: tuple[Skip, ...] = ()
    samples: tuple[Count, ...] = ()  # In each row, if rows are whole batches.

    @property
    def reach(self) -> int:
        """The row after the last that this tells about: a failed row and an empty lane's end each count as one."""
        return self.stop + (self.failure is not None or self.start == self.stop)

    def marks_between(self, start: int, stop: int) -> bytes:
        return self.marks[(start - self.start) * MARK_BYTES : (stop - self.start + 1) * MARK_BYTES]

    def mark(self, row: int) -> int:
        return int.from_bytes(self.marks_between(row, row), "little")


class Rounds(NamedTuple):
    """`times` rounds, in each of which every one of these lanes gives `rows` rows."""

    places: list[tuple[int, int]]  # Task and first row.
    rows: int
    times: int = 1


def runs_in(rounds: list[Rounds]) -> Array:
    """Task, first row and rows of each turn."""
    parts = [np.empty((0, 3), np.int64)]
    for single, some in groupby(rounds, lambda one: one.times == 1):
        if single:
            parts.append(np.array([(*place, one.rows) for one in some for place in one.places], np.int64))
            continue
        for places, rows, times in some:
            steps = np.arange(times)[:, None, None] * (0, rows, 0)
            parts.append((np.array([(*place, rows) for place in places], np.int64) + steps).reshape(-1, 3))
    return np.concatenate(parts)


class Walk:
    """Moves a cursor through the order, as far as the lanes are known."""

    def __init__(self, order: Order, cursor: Cursor) -> None:
        self.order = order
        self.epoch = cursor.epoch
        self.params = cursor.params
        self.row = cursor.row
        self.next_task = 1 if order.plain else cursor.next_task
        self.open = deque([[0, cursor.row]] if order.plain else ([task, row] for task, row, _ in cursor.open))
        self.skipped = dict(cursor.skipped)
        self.skips: list[Skip] = []  # Those that the last `advance` passed.
        self.failure: Failure | None = None
        self._first_marks = {task: mark for task, _, mark in cursor.open}
        self._open_tasks()

    @property
    def ended(self) -> bool:
        return not self.open or (self.order.limit is not None and self.row >= self.order.limit)

    def _open_tasks(self) -> None:
        phase, stop = self.order.phase_of(self.open[0][0] if self.open else self.next_task)
        while len(self.open) < phase.parallel and self.next_task < stop:
            self.open.append([self.next_task, 0])
            self.next_task += 1

    def advance(self, rows: int, lanes: Mapping[int, Extent]) -> list[Rounds]:
        """Pass up to `rows` rows. It stops early at the end, at a failure, and at a row that `lanes` don't reach."""
        self.skips = []
        if self.order.limit is not None:
            rows = min(rows, self.order.limit - self.row)
        runs: list[Rounds] = []
        open_lanes, turn, wanted = self.open, self.order.turn, rows
        single = 0  # Turns to take one by one before looking for whole rounds again.
        while rows > 0 and open_lanes and self.failure is None:
            single -= 1
            if single < 0 and rows >= turn * len(open_lanes) > turn:
                rows -= self._whole_rounds(rows, lanes, runs)
                single = len(open_lanes)
                continue
            place = open_lanes[0]
            task, row = place
            lane = lanes.get(task)
            if lane is None:
                break
            count = min(rows, lane.stop - row, turn - row % turn if len(open_lanes) > 1 else rows)
            if lane.skips:
                count = self._count_skips(lane, row, count)
            if count:
                runs.append(Rounds([(task, row)], count))
                place[1] = row = row + count
                rows -= count
            if lane.last and row == lane.stop and self.failure is None:
                open_lanes.popleft()
                self._open_tasks()
            elif not count:
                self.failure = self.failure or lane.failure
                break
            elif row % turn == 0:
                open_lanes.rotate(-1)
        self.row += max(0, wanted - rows)
        return runs

    def _whole_rounds(self, rows: int, lanes: Mapping[int, Extent], runs: list[Rounds]) -> int:
        """Pass the rounds in which each lane has a full turn and nothing else happens. Returns their rows."""
        turn, places = self.order.turn, self.open
        rounds = rows // (turn * len(places))
        for task, row in places:
            lane = lanes.get(task)
            if lane is None or lane.skips or row % turn or row + turn >= lane.stop:
                return 0
            rounds = min(rounds, (lane.stop - 1 - row) // turn)
        runs.append(Rounds([(task, row) for task, row in places], turn, rounds))
        for place in places:
            place[1] += rounds * turn
        return rounds * turn * len(places)

    def _count_skips(self, lane: Extent, row: int, count: int) -> int:
        """Count the skipped errors before these rows, and return how many rows come before one too many."""
        ends = row + count == lane.stop and (lane.last or (lane.failure is not None and not count))
        for skip in lane.skips:
            if row <= skip.row < row + count + ends:
                self.skipped[skip.step] = self.skipped.get(skip.step, 0) + skip.count
                if self.skipped[skip.step] > skip.limit:
                    summary = f"more errors in this epoch than skip_errors({skip.limit}) allows. {skip.first.summary}"
                    self.failure = Failure(summary, skip.first.origin, skip.first.traceback)
                    return skip.row - row
                self.skips.append(skip)
        return count

    def cursor(self, lanes: Mapping[int, Extent]) -> Cursor:
        if self.order.plain or not self.row:
            return Cursor(self.epoch, self.params, self.row)
        marked = tuple(
            (task, row, lanes[task].mark(row) if task in lanes else self._first_marks.get(task, 0))
            for task, row in self.open
        )
        return Cursor(self.epoch, self.params, self.row, self.next_task, marked, tuple(sorted(self.skipped.items())))
