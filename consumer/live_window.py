"""A window that can also read a live stream, whose rows are pushed at it in order and can't be made again. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline.consumer.live_plan import LiveBlock, LivePlanner, Tally
from feedline.consumer.pieces import Piece
from feedline.consumer.window import Window
from feedline.protocol import messages as m
from feedline.protocol.cut import Cut
from feedline.protocol.order import Cursor
from feedline.protocol.plan import Block

_News = m.Offer | m.Ended | m.Closed | m.Lost
_LEAST_STEPS_AHEAD = 3


class LiveWindow(Window):
    decode = m.Decoder(Window.decode.kinds | m.Found | _News)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._live: LivePlanner | None = None  # The planner, once it is known to be of a live stream.
        self._seeks = 0
        self._resuming = False  # Whether the broker has yet to accept a place that the trainer chose.
        self._held = Cursor()  # The first row that the trainer hasn't had,
        self._tally = Tally()  # and what it has missed before that.
        self._left: Cursor | None = None  # Where a break left its epoch, until the next is found.
        self._stop = 0  # Of the rows that it has wanted.
        self._offered_to = 0  # In earlier sessions.

    def stats(self) -> dict[str, int]:
        """From any thread. They are those of the trainer's place, so all ranks have the same."""
        if not (self.welcome and self.info.live):
            return {}
        block = _last_begun(tuple(self.ready))
        return (_tally_of(block) if block else self._tally)._asdict()

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        if self.info.live:
            self._note_trainer(self.ready)
            held = self._held
            if self.info.live == "endless" and held.open and not cursor.open:  # A break loses no rows.
                cursor = m.live_cursor(cursor, *held.open[0][1:])
            self._resuming = not (cursor.open and cursor.open == held.open) or self.error is not None
            broke = held.open and not cursor.open and cursor.epoch == held.epoch + 1
            self._held, self._left = cursor, held if broke else None
        super().seek(cursor, cut, next_params)

    def change_params(self, epoch: int, next_params: str) -> None:
        if not self.info.live:
            super().change_params(epoch, next_params)

    def _replan(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        if self.info.live:
            self._start(cursor, cut, self._tally)
        else:
            super()._replan(cursor, cut, next_params)

    def _start(self, cursor: Cursor, cut: Cut, tally: Tally) -> None:
        old = self._live
        self._offered_to = max(self._offered_to, old.known_to if old else 0)
        self._planner = self._live = LivePlanner(self.info, cut, cursor, tally, old.raised if old else set())
        self._blocked, self._told, self._seeks = None, None, self._seeks + 1
        self._chunks.clear()
        if self._seated:
            self.error = None
            self.outbox.append(m.Seek(self._seeks, cursor, self._left if self._resuming else self._held))

    def _unplan(self, planner: LivePlanner) -> None:
        """Give up the blocks that are being fetched."""
        while self._filling:
            filling = self._filling.pop()
            assert isinstance(filling.block, LiveBlock)
            filling.flying.clear()
            planner.rewind(filling.block)

    def _found(self, planner: LivePlanner, cursor: Cursor) -> None:
        sought, before = planner.cursor, self._left or self._held
        same_log = before.open and before.open[0][2] == cursor.open[0][2]
        planner.place(cursor)
        if self._left and cursor.epoch > sought.epoch:  # Whole epochs have gone, and no one knows where they began.
            planner.tally = planner.tally.plus(dropped=m.live_row(cursor) - m.live_row(self._left))
        elif not (same_log or self._resuming):  # The rows of fl.live went with its broker, or its last producer.
            planner.tally = planner.tally.plus(dropped=max(0, self._offered_to - m.live_row(sought)))
        if not same_log:
            planner.raised = set()
        if self._resuming or not same_log:
            self._held, self._offered_to = planner.cursor, 0
        if self._resuming:
            self._tally = planner.tally
        self._resuming, self._left, self._stop = False, None, self._offered_to

    def handle(self, message: m.Message) -> None:
        planner = self._live
        if planner and isinstance(message, m.Found):
            if message.number == self._seeks:
                self._found(planner, message.cursor)
        elif not (planner and isinstance(message, _News)):
            super().handle(message)
            if planner and isinstance(message, m.ReaderWelcome) and not self.error:
                if planner.stopped and not self._filling:  # The trainer has an error to meet first.
                    planner.placed = False
                else:
                    self._unplan(planner)
                    self._start(planner.cursor, planner.cut, planner.tally)
        elif planner.placed and isinstance(message, m.Offer):
            super().handle(message)
        elif planner.placed and not isinstance(message, m.Offer):
            planner.note(message)
            self.progress += 1
            if isinstance(message, m.Lost) and message.start < planner.at:
                self._unplan(planner)

    def _note_trainer(self, blocks: Sequence[Block]) -> None:
        planner, block = self._live, _last_begun(blocks)
        if planner is None or block is None:
            return
        self._tally = _tally_of(block)
        if block.error:
            planner.mark_raised()
        if planner.cursor.open and block.start.open[0][2] == planner.cursor.open[0][2]:
            steps = block.handed if block.handed < block.steps else len(block.step_rows)
            self._held = (_is_over(block) and block.following) or block.cursor_after(steps)

    def pieces(self) -> list[Piece]:
        planner, ready = self._live, tuple(self.ready)
        if planner is None:
            return super().pieces()
        planner.most_steps = max(1, self._advice.ahead // (4 * planner.cut.full))
        self._note_trainer(ready)
        pieces = super().pieces()
        self._note_trainer(ready)  # The trainer may have used up a block meanwhile, which has then been let go.
        return pieces

    def _plan(self) -> None:
        if self._live:  # Its epochs cost nothing to look into, and a loss may leap over many.
            self._epoch = self._live.cursor.epoch
        super()._plan()

    def tell(self) -> None:
        planner = self._live
        if planner is None:
            return super().tell()
        if not (planner.placed and self._seated) or self.error:
            return None
        unfetched = self._filling[0].block.start if self._filling else planner.cursor
        fetched, cut = m.live_row(unfetched), planner.cut
        planner.forget_before(unfetched)
        if chunks := self._chunks.get(m.LIVE_LANE):
            chunks[:] = [chunk for chunk in chunks if chunk.extent.reach > fetched]
        # Rows that wait here are out of the stream's reach and grow stale, so it holds no more than the broker advises.
        ahead = max(self._advice.ahead, (self._prefetch or _LEAST_STEPS_AHEAD) * cut.full)
        stop = min(m.live_row(self._held) + ahead, planner.at + 2 * planner.steps_in_a_block() * cut.full)
        need = self._need()
        self._stop = max(self._stop, stop, planner.at + cut.full if need else 0)
        self._stop = max(self._stop, planner.known_to + 1 if need and not self._filling else 0)
        want = m.Want(self._held, [(m.LIVE_LANE, fetched, self._stop)], need, planner.next_params)
        if want != self._told:
            self._told = want
            self.outbox.append(want)
        return None


def _last_begun(blocks: Sequence[Block]) -> LiveBlock | None:
    return next((block for block in reversed(blocks) if block.begun and isinstance(block, LiveBlock)), None)


def _is_over(block: Block) -> bool:
    """Whether the trainer has gone on from its end, and not left it by a break."""
    return block.used and block.handed == block.steps


def _tally_of(block: LiveBlock) -> Tally:
    return block.after if _is_over(block) else block.before
