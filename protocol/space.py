"""Which bytes of an arena are free."""

from __future__ import annotations

from bisect import insort

from feedline.protocol.chunk import ALIGNMENT, aligned


class Space:
    """Takes the lowest run that fits, which keeps reusing pages that are already mapped and cached."""

    def __init__(self, size: int) -> None:
        self.size = size - size % ALIGNMENT
        self.free: list[tuple[int, int]] = [(0, self.size)]  # Start and stop, in order, never touching.

    def take(self, size: int) -> int | None:
        size = aligned(size)
        for index, (start, stop) in enumerate(self.free):
            if stop - start >= size:
                self.free[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give(self, offset: int, size: int, keep: int = 0) -> None:
        """Free a run that was taken, but for its first `keep` bytes."""
        run = offset + aligned(keep), offset + aligned(size)
        if run[0] >= run[1]:
            return
        insort(self.free, run)
        index = self.free.index(run)
        for left in (index, index - 1):
            if 0 <= left < len(self.free) - 1 and self.free[left][1] == self.free[left + 1][0]:
                self.free[left : left + 2] = [(self.free[left][0], self.free[left + 1][1])]
