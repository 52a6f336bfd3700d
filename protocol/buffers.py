"""Large arrays from a pool. Fresh pages fill several times slower than used ones."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from feedline.protocol.dtypes import Array, Dtype
from feedline.protocol.limits import KIB, MIB

_SMALLEST_BYTES = 256 * KIB  # Below this, malloc recycles well by itself.
_MOST_IDLE = 8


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
        self._idle: deque[mmap.mmap | memoryview] = deque(maxlen=_MOST_IDLE)

    def empty(self, shape: tuple[int, ...], dtype: Dtype) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        memory = self._reuse(size) or self.allocate(size)
        owner = np.frombuffer(memory, np.uint8)  # Views point at this array, not at slices of it.
        weakref.finalize(owner, self._idle.append, memory).atexit = False
        return owner[:size].view(dtype).reshape(shape)

    def _reuse(self, size: int) -> mmap.mmap | memoryview | None:
        # Finalizers append from any thread, so only single deque operations are safe here.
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
        try:
            memory.madvise(mmap.MADV_HUGEPAGE)
        except OSError:  # The kernel was built without them.
            return memory
    return memory
