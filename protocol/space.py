"""Which bytes of an arena are free."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import islice

from feedline.protocol.chunk import ALIGNMENT, aligned

_NEAR_FITS = 32  # How many runs of about the right size are tried, while a larger one is sure to fit.


class Space:
    """Takes a low run that fits, which keeps reusing pages that are already mapped and cached."""

    def __init__(self, size: int) -> None:
        self.size = size - size % ALIGNMENT
        self._stops: dict[int, int] = {}  # Of the free runs, which never touch, by their starts,
        self._starts: dict[int, int] = {}  # and the other way round.
        self._alike: dict[int, list[int]] = defaultdict(list)  # Their starts in order, by the bits in their sizes.
        self._add(0, self.size)

    @property
    def free(self) -> list[tuple[int, int]]:
        return sorted(self._stops.items())

    def take(self, size: int) -> int | None:
        size = aligned(size)
        bits = size.bit_length()
        fits = [starts[0] for its_bits, starts in self._alike.items() if its_bits > bits and starts]
        near = islice(self._alike[bits], _NEAR_FITS if fits else None)
        fits += islice((start for start in near if self._stops[start] - start >= size), 1)
        if not fits:
            return None
        start = min(fits)
        self._add(start + size, self._remove(start))
        return start

    def give(self, offset: int, size: int, keep: int = 0) -> None:
        """Free a run that was taken, but for its first `keep` bytes."""
        start, stop = offset + aligned(keep), offset + aligned(size)
        if start < stop:
            if start in self._starts:
                self._remove(start := self._starts[start])
            self._add(start, self._remove(stop) if stop in self._stops else stop)

    def _add(self, start: int, stop: int) -> None:
        if start < stop:
            self._stops[start], self._starts[stop] = stop, start
            insort(self._alike[(stop - start).bit_length()], start)

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        starts = self._alike[(stop - start).bit_length()]
        del self._starts[stop], starts[bisect_left(starts, start)]
        return stop
