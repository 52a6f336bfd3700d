"""The iterator of one pass over a loader, for `for` and `async for`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.consumer.position import END_OF_EPOCH, NOT_YET

if TYPE_CHECKING:
    from feedline.consumer.loader import Loader


class Pass:
    """One epoch's batches. It moves nothing until its first `next`, and can go on after a Timeout or an interrupt."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.started = self.ended = False

    def _attempt(self) -> Any:
        return END_OF_EPOCH if self.ended else self._loader._next_of(self)

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        item = self._attempt()
        if item is NOT_YET:
            item = self._loader._wait_for(self._attempt)
        if item is END_OF_EPOCH:
            raise StopIteration
        return item

    def __aiter__(self) -> Pass:
        return self

    async def __anext__(self) -> Any:
        """Threads only wait, and a batch is taken after the last `await`, so that a cancellation can't lose one."""
        import asyncio

        loader = self._loader
        loader._interrupted |= self.started and not self.ended
        if loader._feed is None:
            await asyncio.to_thread(loader._connected)
        await asyncio.sleep(0)  # Other tasks run even when batches are always ready.
        waits = loader._waits()
        while (item := self._attempt()) is NOT_YET:
            await asyncio.to_thread(next(waits))
        if item is END_OF_EPOCH:
            raise StopAsyncIteration
        return item
