"""A reader's steps in flight: what to want from the broker, what to fetch, and what to try again. No I/O."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from typing import Literal

import numpy as np

from feedline.consumer.pieces import Filling, Piece, start_of
from feedline.protocol import messages as m
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError, Mismatch
from feedline.protocol.gather import Gather
from feedline.protocol.gauges import Verdict
from feedline.protocol.limits import BLOCK_BYTES, EPOCHS_AHEAD, MAX_RANGES, MIB, WANTS_IN_A_WINDOW, WITNESSED_LANES
from feedline.protocol.order import Cursor, Extent, LaneId, params_id
from feedline.protocol.plan import Block, Planner, contradicts, unrepeatable
from feedline.protocol.stream import StreamInfo
from feedline.protocol.table import Allocator, Table

_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 32  # The one in use is among them.
_LONGEST_BLOCK_BYTES = 48 * MIB  # However many steps `least_steps` asks for.
_MANY_RANGES = 1024  # Over all of a job's ranks. Past this they report half as often, to spare the broker.
_AboutRows = m.HolderAt | m.HolderGone | m.Offer | m.Gone


class Window:
    decode = m.Decoder(_AboutRows | m.ReaderWelcome | m.Advice | m.Waiting | m.Together | m.Refused | Verdict)

    def __init__(self, hello: m.ReaderHello, prefetch: int | None = None, empty: Allocator = np.empty) -> None:
        self._hello, self._prefetch, self._empty = hello, prefetch, empty
        self.outbox: list[m.Message] = []
        self.welcome: m.ReaderWelcome | None = None  # The first.
        self.holders: dict[int, m.HolderAt] = {}
        self.ready: deque[Block] = deque()  # In order. The loader marks each as used, without taking a lock.
        self.error: FeedlineError | None = None  # Comes after the blocks that are ready.
        self.waiting = m.Waiting("the broker to answer")
        self.together = m.Together(-1)
        self.verdict = Verdict()
        self.block_bytes = BLOCK_BYTES
        self.transit_bytes = 0.0  # What far links hold, which is fetched on top of what is kept ready.
        self.least_steps = 1  # In a block. The loader sets it, without taking a lock.
        self.finished = 0  # Blocks so far.
        self.progress = 0  # Rises whenever anything moves.
        self._begun: m.Begun | None = None
        self._seated = False
        self._advice = m.Advice(0, 1)
        self._planner: Planner | None = None
        self._filling: deque[Filling] = deque()
        self._chunks: dict[LaneId, list[m.Chunk]] = {}  # In order.
        self._witnessed: dict[LaneId, m.Chunk] = {}  # The last chunk of each recent generator, if it has other ranks.
        self._row_bytes = 0.0
        self._epoch = 0  # The trainer's.
        self._blocked: tuple[LaneId, int] | None = None
        self._told: m.Want | None = None
        self._untold_rows = 0  # Planned since.
        self._evicted = False  # Whether a chunk that it wanted has ever been dropped.
        self._moved = True  # Whether the ranges may differ from those last told.

    @property
    def info(self) -> StreamInfo:
        assert self.welcome
        return self.welcome.info

    @property
    def only_fetching(self) -> bool:
        """Whether all the rows of the next block are made, and on their way. From any thread."""
        return any(first.flying and not first.waiting for first in tuple(self._filling)[:1])

    # From the loader.

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        """Go on from `cursor`, keeping what has been fetched if it starts there."""
        planner = self._planner
        starts = [block.start for block in self._blocks() if not block.begun]
        if planner and not (self.error or planner.stopped) and cursor in (*starts, planner.cursor):
            while self.ready and (self.ready[0].begun or self.ready[0].start != cursor):
                self.ready.popleft()
            while not self.ready and self._filling and self._filling[0].block.start != cursor:
                self._filling.popleft().flying.clear()
            self.change_params(cursor.epoch, next_params)
        else:
            self._drop_from(0)
            self._replan(cursor, cut, next_params)
        self._epoch, self._moved = cursor.epoch, True

    def change_params(self, epoch: int, next_params: str) -> None:
        """Use other params after `epoch`."""
        planner = self._planner
        if planner and planner.next_params != next_params:
            planner.next_params, self._moved = next_params, True
            if planner.cursor.epoch > epoch and not self.error:  # An error stands for the rows that it has cost.
                self._drop_from(epoch + 1)
                self._replan(Cursor(epoch + 1, next_params), planner.cut, next_params)

    def begin(self, epoch: int, step: int | None) -> None:
        self._begun = m.Begun(epoch, step)
        self.outbox.append(self._begun)

    def _blocks(self) -> list[Block]:
        return [*self.ready, *(filling.block for filling in self._filling)]

    def _drop_from(self, epoch: int) -> None:
        while self._filling and self._filling[-1].block.start.epoch >= epoch:
            self._filling.pop().flying.clear()
        while self.ready and self.ready[-1].start.epoch >= epoch:
            self.ready.pop()

    def _replan(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        self._planner, self._blocked = Planner(self.info.order, cut, cursor, next_params), None
        self.error = self.error if not self._seated else None
        for lane, chunks in self._chunks.items():
            self._learn(lane, chunks)

    # From the broker.

    def greet(self) -> None:
        self.outbox += [self._hello, *([self._begun] if self._begun else [])]
        self._seated = False
        self._forget_chunks(None)

    def handle(self, message: m.Message) -> None:
        if isinstance(message, m.Offer):
            self._offered(message.chunk)
        elif isinstance(message, m.Gone):
            self._evicted = True
            for chunk in self._chunks.get(message.lane, []):
                if chunk.extent.start == message.start:
                    self._forget(chunk)
                    break
        elif isinstance(message, m.Advice):
            self._advice, self._moved = message, True
        elif isinstance(message, m.Waiting):
            self.progress += message.progress not in (0, self.waiting.progress)
            self.waiting = message
        elif isinstance(message, m.Together):
            # A new broker never heard from ranks that have finished and left, so what the last one said stands.
            if not (self._begun and message.epoch < self._begun.epoch <= self.together.epoch):
                self.together = message
        elif isinstance(message, m.HolderAt):
            self.holders[message.holder] = message
        elif isinstance(message, m.HolderGone):
            self._forget_chunks(message.holder)
        elif isinstance(message, m.ReaderWelcome):
            self._welcomed(message)
        elif isinstance(message, Verdict):
            self.verdict = message
        elif isinstance(message, m.Refused):
            self._fail(message.error())

    def _fail(self, error: FeedlineError) -> None:
        self.error, self._moved = self.error or error, True
        while self._filling:
            self._filling.pop().flying.clear()

    def _welcomed(self, welcome: m.ReaderWelcome) -> None:
        self.welcome = self.welcome or welcome
        self._forget_chunks(None)
        difference = self.info.difference(welcome.info)
        self._seated, self._told, self._moved = not difference, None, True
        self.waiting = m.Waiting("the producers to make rows")
        if difference:
            self._fail(
                Mismatch(
                    f"the stream {self.info.name!r} is now served from another pipeline: {difference}. "
                    "Subscribe again, and load this loader's state_dict to go on from here."
                )
            )
        elif self._witnessed:
            self.outbox.append(m.Witness([(c.lane, _end_of(c.extent), c.name) for c in self._witnessed.values()]))

    def _offered(self, chunk: m.Chunk) -> None:
        extent, lane = chunk.extent, chunk.lane
        chunks = self._chunks.setdefault(lane, [])
        for old in [old for old in chunks if old.extent.start < extent.reach and extent.start < old.extent.reach]:
            self._forget(old)
        index = bisect_right(chunks, extent.start, key=start_of)
        chunks.insert(index, chunk)
        if chunk.place:
            self._row_bytes = chunk.place.size / (extent.stop - extent.start)
        if extent.marks and self._hello.ranks > 1:
            self._witnessed[lane] = chunk
            if len(self._witnessed) > WITNESSED_LANES:
                del self._witnessed[next(iter(self._witnessed))]
        for block in (filling.block for filling in self._filling if extent.marks):
            planned_on = block.lanes.get(lane.task) if lane[:2] == _epoch_of(block) else None
            if planned_on and contradicts(planned_on, extent):
                self._fail(unrepeatable(lane, chunk.name))
                return
        self._moved |= extent.last or extent.failure is not None
        self.progress += 1
        self._learn(lane, chunks[index:])

    def _learn(self, lane: LaneId, chunks: list[m.Chunk]) -> None:
        try:
            for chunk in chunks:
                if not (self._planner and self._planner.learn(lane, chunk.extent, chunk.name)):
                    break
        except Mismatch as error:
            self._fail(error)

    def _forget(self, chunk: m.Chunk) -> None:
        chunks = self._chunks.get(chunk.lane, [])
        chunks[:] = [other for other in chunks if other is not chunk]
        for filling in self._filling:
            for piece in [piece for piece in filling.flying if piece.chunk is chunk]:
                self.missed(piece, "retry")

    def _forget_chunks(self, holder: int | None) -> None:
        """Those of one holder, or all."""
        self.holders = {key: at for key, at in self.holders.items() if holder not in (None, key)}
        for chunks in self._chunks.values():
            chunks[:] = [c for c in chunks if holder is not None and not (c.place and c.place.holder == holder)]
        for filling in self._filling:
            for piece in [piece for piece in filling.flying if holder in (None, piece.place.holder)]:
                self.missed(piece, "retry")

    # Fetching.

    def pieces(self) -> list[Piece]:
        """What can be fetched now. Answer each with `fetched` or `missed`."""
        while self.ready and self.ready[0].used:
            block = self.ready.popleft()
            self._moved |= block.last
            self._epoch = block.start.epoch + block.last
        self._plan()
        waiting = (filling for filling in self._filling if filling.waiting)
        pieces = [piece for filling in waiting for piece in filling.launch(self._chunks, self.holders)]
        self._finish()
        return pieces

    def _plan(self) -> None:
        planner, self._blocked = self._planner, None
        if planner is None or self.error:
            return
        planner.row_bytes, planner.block_bytes = self._row_bytes, self.block_bytes
        blocks = self._blocks()
        while not planner.stopped and planner.cursor.epoch <= self._epoch + EPOCHS_AHEAD:
            fit = int(_LONGEST_BLOCK_BYTES / max(1, self._row_bytes * planner.cut.batch))
            most_steps = max(planner.steps_in_a_block(), min(self.least_steps, fit))
            if self._prefetch is None:
                planned_bytes = sum(block.bounds[-1] for block in blocks[1:]) * self._row_bytes
                full = planned_bytes >= 2 * self.block_bytes + self.transit_bytes
                if len(blocks) >= (_FEWEST_BLOCKS if full else _MOST_BLOCKS):
                    return
            else:
                most_steps = min(most_steps, max(1, self._prefetch // 2))
                if blocks and sum(max(1, block.steps) for block in blocks[1:]) + most_steps > self._prefetch:
                    return
            block = planner.next_block(most_steps)
            if block is None:
                self._blocked = planner.blocked_at()
                return
            blocks.append(block)
            self._filling.append(
                Filling(block, Gather(block.bounds[-1], block.permutation, self._empty), list(block.spans))
            )
            self._untold_rows += sum(block.step_rows)
            self._moved |= block.last or planner.stopped

    def fetched(self, piece: Piece, part: Table) -> None:
        if piece.wanted:
            del piece.filling.flying[piece]
            piece.filling.gather.keep(piece.span.at, part)
            self.progress += 1
            self._finish()

    def missed(self, piece: Piece, why: Literal["gone", "retry"]) -> None:
        if piece.wanted:
            del piece.filling.flying[piece]
            piece.filling.waiting.insert(0, piece.span)
            if why == "gone":
                self._evicted = True
                self._forget(piece.chunk)

    def _finish(self) -> None:
        while self._filling and not (self._filling[0].waiting or self._filling[0].flying):
            filling = self._filling.popleft()
            block = filling.block
            block.table = filling.gather.finish()
            if block.steps and not block.start.row:
                block.first_step = block.table.select(range(block.bounds[1])).copy(self._empty)
            self.ready.append(block)
            self.finished += 1
            many = self._told and len(self._told.ranges) * self._hello.ranks > _MANY_RANGES
            wants = WANTS_IN_A_WINDOW / 2 if many else WANTS_IN_A_WINDOW
            self._moved |= block.last or self._untold_rows >= self._advice.ahead / wants

    # To the broker.

    def tell(self) -> None:
        """Say what is wanted, if that has changed. Call it after `pieces`."""
        planner, told = self._planner, self._told
        if planner is None or not self._seated:
            return
        need = self._need()
        if need and not self._evicted and self._has(need):
            need = None  # A pin costs a message for each block, and matters only in a full arena.
        if (
            told
            and not self._moved
            and (need is None or need == told.need)
            and not (told.need and self._has(told.need))
        ):
            return
        self._moved, self._untold_rows = False, 0
        ranges = self._ranges(planner)
        cursor = self._filling[0].block.start if self._filling else planner.cursor
        want = m.Want(cursor, [(lane, *rows) for lane, rows in ranges.items()], need, planner.next_params)
        if want != told:
            self._told = want
            self.outbox.append(want)
        # The broker offers a chunk again only if it has been outside these ranges, so keep exactly those inside.
        for lane, chunks in list(self._chunks.items()):
            if lane not in ranges:
                del self._chunks[lane]
            elif chunks and (chunks[0].extent.reach <= ranges[lane][0] or chunks[-1].extent.start >= ranges[lane][1]):
                chunks[:] = [c for c in chunks if ranges[lane][0] < c.extent.reach and c.extent.start < ranges[lane][1]]

    def _has(self, row: tuple[LaneId, int]) -> bool:
        return any(chunk.extent.start <= row[1] < chunk.extent.reach for chunk in self._chunks.get(row[0], ()))

    def _need(self) -> tuple[LaneId, int] | None:
        """The row that the next batch waits for. A trainer that has one ready needs nothing pinned."""
        if self.error or (self.ready and not self.ready[-1].begun):
            return None
        if not self._filling:
            return self._blocked
        first = self._filling[0]
        span = min([*(piece.span for piece in first.flying), *first.waiting], key=lambda span: span.at)
        return span.lane, int(span.rows[0])

    def _ranges(self, planner: Planner) -> dict[LaneId, tuple[int, int]]:
        ranges: dict[LaneId, tuple[int, int]] = {}

        def add(lane: LaneId, start: int, stop: int) -> None:
            if old := ranges.get(lane):
                ranges[lane] = min(start, old[0]), max(stop, old[1])
            elif len(ranges) < MAX_RANGES:
                ranges[lane] = start, stop

        if self.error:
            return ranges
        if need := self._need():
            add(need[0], need[1], need[1] + 1)
        for filling in self._filling:
            for span in (*(piece.span for piece in filling.flying), *filling.waiting):
                add(span.lane, int(span.rows[0]), int(span.rows[-1]) + 1)
        for lane, start, stop in planner.ahead(
            self._advice.ahead, self._advice.short_task_rows, self._epoch + EPOCHS_AHEAD
        ):
            add(lane, start, stop)
        if self._blocked:
            add(self._blocked[0], self._blocked[1], self._blocked[1] + 1)
        return ranges


def _end_of(extent: Extent) -> Extent:
    return Extent(extent.stop, extent.stop, extent.last, marks=extent.marks_between(extent.stop, extent.stop))


def _epoch_of(block: Block) -> tuple[int, int]:
    return params_id(block.start.params), block.start.epoch
