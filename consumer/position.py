"""Where a loader is: it moves only when a batch is handed out."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy as duplicate
from typing import Any

from feedline.consumer.adapters.ahead import Items
from feedline.consumer.feed import Feed
from feedline.consumer.meter import Progress
from feedline.protocol.batch import RowsDisagree
from feedline.protocol.cut import Cut
from feedline.protocol.order import Cursor
from feedline.protocol.plan import Block
from feedline.protocol.unpack import Unpacker

NOT_YET: Any = object()
END_OF_EPOCH: Any = object()


class Position:
    def __init__(self, feed: Feed, cut: Cut, unpacker: Unpacker, items_of: Items, cursor: Cursor) -> None:
        self._feed, self._cut, self._unpacker, self._items_of = feed, cut, unpacker, items_of
        self.next_params = cursor.params
        self.skipped_errors = self.rows_passed_over = 0
        self._cursor = cursor  # Counts while there is no block.
        self._sought = False  # Whether the feed is bringing what comes next.
        self._block: Block | None = None
        self._index = 0  # Of the block's next step.
        self._items: Iterator[Any] | None = None  # From that step on.
        self._steps_before = self._samples_before = 0  # The block.

    @property
    def cursor(self) -> Cursor:
        block = self._block
        if block is None:
            return self._cursor
        return block.cursor_after(self._index if self._index < block.steps else len(block.step_rows))

    @property
    def epoch(self) -> int:
        return (self._block.start if self._block else self._cursor).epoch

    @property
    def at_start(self) -> bool:
        return not (self._block.start.row or self._index) if self._block else not self._cursor.row

    @property
    def at_end(self) -> bool:
        return self._block is not None and self._block.last and self._index == self._block.steps

    @property
    def step(self) -> int:
        return self._steps_before + self._index

    @property
    def samples(self) -> int:
        block = self._block
        done = block.step_samples[: self._index if self._index < block.steps else None] if block else []
        return self._samples_before + sum(done)

    def progress(self) -> Progress:
        """From any thread."""
        now = duplicate(self)
        row = now._block.start.row + sum(now._block.step_rows[: now._index]) if now._block else now._cursor.row
        return now.epoch, row, now.step, now.samples

    def _go(self, cursor: Cursor, block: Block | None, counts: tuple[int, int] | None = None) -> None:
        """In one update, since a signal handler may save the state, or raise, between any two statements."""
        left, (steps, samples) = self._block, counts or (self.step, self.samples)
        vars(self).update(
            _cursor=cursor,
            _block=block,
            _sought=block is not None,
            _index=0,
            _items=None,
            _steps_before=steps,
            _samples_before=samples,
        )
        if left:
            left.used = True

    def move_to(self, cursor: Cursor, counts: tuple[int, int] | None = None) -> None:
        self._go(cursor, None, counts)

    def next_epoch(self) -> None:
        finished = self.at_end and self._sought
        following = self._block.following if self._block and self.at_end else None
        self.move_to(following or Cursor(self.epoch + 1, self.next_params))
        self._sought = finished

    def set_params(self, params: str, *, this_epoch: bool) -> None:
        self.next_params = params
        if this_epoch and self.cursor.params != params:
            self.move_to(Cursor(self.epoch, params))
        elif self._sought:
            self._feed.change_params(self.epoch, params)

    def undo(self) -> None:
        """Take back the batch just handed out, which must have been a copy."""
        self._index, self._items = self._index - 1, None

    def seek(self) -> None:
        if not self._sought:
            self._feed.seek(self._cursor, self._cut, self.next_params)
            self._sought = True

    def next(self, *, copy: bool = False) -> Any:
        """The next batch, NOT_YET or END_OF_EPOCH. After an error, the position is as it was."""
        block = self._block
        while block is None or self._index == block.steps:
            if block and block.last:
                return END_OF_EPOCH
            if block and block.error:
                self.move_to(self.cursor)  # The next call tries again.
                raise block.error
            if block:
                block.used = True
            self.seek()
            if (block := self._feed.next_block()) is None:
                return NOT_YET
            self._enter(block)
        items, self._items = self._items or self._items_of(block, self._index, share=not copy), None
        try:
            item = next(items)
        except RowsDisagree as error:
            raise self._unpacker.explain(error, block) from None
        self._index, self._items = self._index + 1, None if copy else items
        block.handed = self._index
        return item

    def _enter(self, block: Block) -> None:
        self._go(block.start, block)
        self._unpacker.report_losses(block)
        self.skipped_errors += sum(skip.count for skip in block.skips)
        self.rows_passed_over += block.passed_over
