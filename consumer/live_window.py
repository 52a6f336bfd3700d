"""A window that can also read a live stream, whose rows are pushed at it in order and can't be made again. No I/O."""

from __future__ import annotations

from typing import Any

from feedline.consumer.live_plan import LivePlanner, Tally
from feedline.consumer.window import Piece, Window
from feedline.protocol import messages as m
from feedline.protocol.cut import Cut
from feedline.protocol.order import Cursor

_News = m.Offer | m.Ended | m.Closed | m.Lost
_LEAST_STEPS_AHEAD = 3


class LiveWindow(Window):
    decode = m.Decoder(Window.decode.kinds | m.Found | _News)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._live: LivePlanner | None = None  # The planner, once it is known to be of a live stream.
        self._tally = Tally()
        self._seeks = 0
        self._resuming = False  # Whether the broker has yet to accept a place that the trainer chose.
        self._held = Cursor()  # The first row that the trainer hasn't had.
        self._stop = 0

    def stats(self) -> dict[str, int]:
        counted = ("rows_dropped", "rows_carried_over") if self.welcome and self.info.live else ()
        return {name: self._tally.counts[name] for name in counted}

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        if self.info.live:
            self._note_trainer()
            if self.info.live == "endless" and self._held.open and not cursor.open:  # A break loses no rows.
                cursor = m.live_cursor(cursor, *self._held.open[0][1:])
            self._resuming = not (cursor.open and cursor.open == self._held.open) or self.error is not None
            self._held = cursor
        super().seek(cursor, cut, next_params)

    def change_params(self, epoch: int, next_params: str) -> None:
        if not self.info.live:
            super().change_params(epoch, next_params)

    def _replan(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        if not self.info.live:
            return super()._replan(cursor, cut, next_params)
        self._planner = self._live = LivePlanner(self.info, cut, cursor, self._tally)
        self._blocked, self._told, self._seeks = None, None, self._seeks + 1
        self._chunks.clear()
        if self._seated:
            self.error = None
            self.outbox.append(m.Seek(self._seeks, cursor, None if self._resuming else self._held))
        return None

    def _unfetched(self) -> Cursor:
        """Give up the blocks that are being fetched, and return where the first began."""
        assert self._live
        cursor = self._filling[0].block.start if self._filling else self._live.cursor
        while self._filling:
            self._filling.pop().flying.clear()
        return cursor

    def handle(self, message: m.Message) -> None:
        planner = self._live
        if planner and isinstance(message, m.Found):
            if message.number == self._seeks:
                planner.place(message.cursor)
                same_log = self._held.open and self._held.open[0][2] == message.cursor.open[0][2]
                if not same_log:
                    self._tally.counted_to, self._tally.raised = 0, set()
                self._held = self._held if same_log and not self._resuming else planner.cursor
                self._resuming, self._stop = False, 0
        elif not (planner and isinstance(message, _News)):
            super().handle(message)
            if planner and isinstance(message, m.ReaderWelcome) and not self.error:
                if not (planner.stopped and not self._filling):  # Else the trainer has an error to meet first.
                    self._replan(self._unfetched(), planner.cut, planner.next_params)
                else:
                    planner.placed = False
        elif planner.placed and isinstance(message, m.Offer):
            super().handle(message)
        elif planner.placed and not isinstance(message, m.Offer):
            planner.note(message)
            self.progress += 1
            if isinstance(message, m.Lost) and self._filling and message.start < planner.at:
                planner.rewind(self._unfetched())

    def _note_trainer(self) -> None:
        block = next((block for block in reversed(self.ready) if block.begun), None)
        if block and block.error and self._live:
            self._live.mark_raised()
        if block and self._live and self._live.placed and block.start.open[0][2] == self._live.cursor.open[0][2]:
            steps = block.handed if block.handed < block.steps else len(block.step_rows)
            self._held = (block.used and block.following) or block.cursor_after(steps)

    def pieces(self) -> list[Piece]:
        if planner := self._live:
            self._note_trainer()
            planner.most_steps = max(1, self._advice.ahead // (4 * planner.cut.full))
        return super().pieces()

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
