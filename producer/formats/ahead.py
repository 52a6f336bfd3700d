"""Read a shard's next blocks on another thread, while this one's rows are used."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from feedline.protocol.memory import usable_cores

T = TypeVar("T")
_BLOCKS = 2  # A shuffle buffer often takes two at once.
_MOST_THREADS = 4  # More would only wait for the thread that makes batches.
# By process, since threads don't survive a fork. They end with the last open shard.
_pools: WeakValueDictionary[int, ThreadPoolExecutor] = WeakValueDictionary()


def ahead(blocks: Iterator[T]) -> Iterator[T]:
    """The same blocks, and the same error after them."""
    threads = _threads()
    return blocks if threads is None else _Ahead(blocks).each(threads)


def _threads() -> ThreadPoolExecutor | None:
    """A worker has no core to spare, and OMP_NUM_THREADS says so."""
    if (pool := _pools.get(os.getpid())) is None and os.environ.get("OMP_NUM_THREADS") != "1" and usable_cores() > 1:
        pool = _pools[os.getpid()] = ThreadPoolExecutor(min(usable_cores() - 1, _MOST_THREADS), "feedline-reader")
    return pool


class _Ahead(Generic[T]):
    def __init__(self, blocks: Iterator[T]) -> None:
        self._blocks = blocks
        self._ready: deque[T] = deque()
        self._reading = threading.Lock()
        self._end: Exception | None = None

    def each(self, threads: ThreadPoolExecutor) -> Iterator[T]:
        try:
            while True:
                if not self._ready:
                    self._read(1)
                if not self._ready:
                    break
                block = self._ready.popleft()
                with suppress(RuntimeError):  # The main thread has ended.
                    for _ in range(_BLOCKS - len(self._ready)):
                        threads.submit(self._read, _BLOCKS)
                yield block
            if self._end and not isinstance(self._end, StopIteration):
                raise self._end
        finally:
            self._end = StopIteration()

    def _read(self, wanted: int) -> None:
        """One more block, unless that many are ready."""
        with self._reading:
            if self._end is None and len(self._ready) < wanted:
                try:
                    self._ready.append(next(self._blocks))
                except Exception as end:
                    self._end = end
