"""The rules for passes: where each `for`, `async for` and `steps` begins, after a whole pass, a break or a peek."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from feedline.consumer import checkpoint
from feedline.consumer.connection import Connection
from feedline.consumer.position import END_OF_EPOCH, NOT_YET, Position
from feedline.protocol.errors import FeedlineError, UsageError
from feedline.protocol.order import Cursor


class Passes:
    """All of one loader's. At most one is open."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._open: weakref.ref[Pass] | None = None
        self._handed = 0  # By that pass.
        self.interrupted = False  # Whether its last `next` raised.
        self._peeked = False  # Whether the pass before it stopped after one batch.
        self.broke = False  # Whether the next pass leaves out the rest of this epoch.
        self._begun: int | None = None  # The epoch that the broker was last told of.
        self.trained_up_to: dict[str, Any] | None = None  # The state to save, while a trainer holds a batch for later.

    def settled(self) -> Position:
        """The position, once a pass whose iterator has been dropped is closed."""
        position = self.connection.opened()
        if self._open and self._open() is None:
            self.close(position)
        return position

    def state_now(self) -> dict[str, Any]:
        """Past every batch handed out, even one that a trainer holds for later."""
        at = self.settled()
        return checkpoint.saved(self.connection.info, at.cursor, at.next_params, at.step, at.samples)

    def close(self, position: Position) -> None:
        """Close the open pass, if there is one."""
        was_open, self._open = self._open, None
        if not was_open or not self._handed or self.interrupted:
            return
        peek = self._handed == 1 and not position.at_end
        if position.at_end:
            position.next_epoch()
        elif peek and not self._peeked:
            position.undo()
        else:
            self.broke = True
        self._peeked = peek

    def leave_a_finished_epoch(self) -> None:
        """For a trainer that saves its state after an epoch's last batch, without asking for another."""
        position, current = self.connection.opened(), self._open and self._open()
        if current and position.at_end:
            self.close(position)
            current.ended = True

    def jump(self, cursor: Cursor, counts: tuple[int, int]) -> None:
        position = self.settled()
        if self._open and (current := self._open()):
            current.ended = True
        self._open, self.broke, self._peeked, self._begun, self.trained_up_to = None, False, False, None, None
        position.move_to(cursor, counts)

    def _start(self, new: Pass, position: Position) -> None:
        self.close(position)
        if self.broke:
            position.next_epoch()
        self._open, self._handed, self.broke = weakref.ref(new), 0, False

    def _advance(self, position: Position, *, copy: bool = False) -> Any:
        """The next batch, NOT_YET, or END_OF_EPOCH, after which the position is in the next epoch."""
        connection = self.connection
        feed = connection.connected()
        if self._begun != position.epoch:
            self._begun = position.epoch
            feed.begin(position.epoch, position.step if position.at_start and connection.cut.tail != "uneven" else None)
        connection.ranks_behind = self.trained_up_to = None
        item = position.next(copy=copy)
        if item is END_OF_EPOCH:
            connection.ranks_behind = feed.ranks_behind(position.epoch)
            if connection.ranks_behind is not None:
                return NOT_YET
            position.next_epoch()
        return item

    def next_of(self, current: Pass) -> Any:
        """The pass's next batch, NOT_YET or END_OF_EPOCH."""
        if current.ended:
            return END_OF_EPOCH
        position = self.connection.position or self.connection.try_to_open()
        if position is NOT_YET:
            return NOT_YET
        if not self._open or self._open() is not current:
            if current.started:
                raise UsageError("another pass over this loader has begun since. Use a loader for each loop.")
            self._start(current, position)
            current.started = True
        self.interrupted = True
        # The first batch is a copy, so that it can be handed out again if this was only a peek.
        item = self._advance(position, copy=not self._handed)
        if item is END_OF_EPOCH:
            self._open, self._peeked, current.ended = None, False, True
        elif item is not NOT_YET:
            self._handed, self.interrupted = self._handed + 1, False
        return item

    def steps(self, left: int | None) -> Iterator[Any]:
        connection = self.connection
        while left is None or left > 0:
            position = connection.opened()
            if self._open or self.broke:
                self.close(position)
                self.broke = False
            at_start, epoch = position.at_start, position.epoch
            item = self._advance(position)
            if item is NOT_YET:
                item = connection.wait_for(lambda: self._advance(connection.opened()))
            if item is not END_OF_EPOCH:
                left, self._peeked = left and left - 1, False
                yield item
            elif at_start and connection.info.live in (None, "endless"):
                cut = connection.cut
                raise FeedlineError(
                    f"epoch {epoch} of {connection.name} has no batch for this rank, so steps() would never end. "
                    f"The pipeline gives no rows, or too few for {cut.ranks} × {cut.batch} a step."
                )


class Pass:
    """One epoch's batches. It moves nothing until its first `next`, and can go on after a Timeout or an interrupt."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self.started = self.ended = False

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        item = self._passes.next_of(self)
        if item is NOT_YET:
            item = self._passes.connection.wait_for(self._attempt)
        if item is END_OF_EPOCH:
            raise StopIteration
        return item

    def _attempt(self) -> Any:
        return self._passes.next_of(self)

    def __aiter__(self) -> Pass:
        return self

    async def __anext__(self) -> Any:
        """Threads only wait, and a batch is taken after the last `await`, so that a cancellation can't lose one."""
        import asyncio

        self._passes.interrupted |= self.started and not self.ended
        connection = self._passes.connection
        if connection.feed is None:
            await asyncio.to_thread(connection.connected)
        await asyncio.sleep(0)  # Other tasks run even when batches are always ready.
        waits = connection.waits()
        while (item := self._attempt()) is NOT_YET:
            await asyncio.to_thread(next(waits))
        if item is END_OF_EPOCH:
            raise StopAsyncIteration
        return item
