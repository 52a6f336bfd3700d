"""Large arrays from a pool. Fresh pages fill several times slower than used ones."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from feedline.protocol.dtypes import Array, Dtype
from feedline.protocol.limits import KIB, MIB

_SMALLEST_BYTES = 256 * KIB  # Below this, malloc recycles well by itself.
_IDLE_BUFFERS, _IDLE_BYTES = 8, 128 * MIB  # Either many is kept. A table has a buffer for each column.


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's strings and temporaries to the kernel, only to fault them in again.

    It keeps twice the size of the largest block, up to 32 MiB, that it has seen freed. This one is never touched.
    """
    np.empty(31 * MIB, np.uint8)


class BufferPool:
    """Memory comes back only when the last array or tensor that views it is gone."""

    def __init__(self) -> None:
        keep_freed_memory()
        self.allocate: Callable[[int], mmap.mmap | memoryview] = _fresh  # At least that many bytes, at most twice.
        self._idle: deque[mmap.mmap | memoryview] = deque()

    def empty(self, shape: tuple[int, ...], dtype: Dtype) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        memory = self._reuse(size) or self.allocate(size)
        owner = np.frombuffer(memory, np.uint8)  # Views point at this array, not at slices of it.
        weakref.finalize(owner, self._take_back, memory).atexit = False
        return owner[:size].view(dtype).reshape(shape)

    # Finalizers run on any thread, so only single deque operations are safe here.

    def _take_back(self, memory: mmap.mmap | memoryview) -> None:
        idle = self._idle
        idle.append(memory)
        with suppress(IndexError):
            while len(idle) > _IDLE_BUFFERS and sum(map(len, idle.copy())) > _IDLE_BYTES:
                idle.popleft()

    def _reuse(self, size: int) -> mmap.mmap | memoryview | None:
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                memory = self._idle.pop()
                if size <= len(memory) <= 2 * size:
                    return memory
                self._idle.appendleft(memory)
        return None


def _fresh(size: int) -> mmap.mmap:
    step = 1 << (size.bit_length() - 3)  # Nearby sizes share buffers.
    memory = mmap.mmap(-1, -(-size // step) * step, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
