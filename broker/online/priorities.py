"""Drawing rows in proportion to their weights, many at a time."""

from __future__ import annotations

import numpy as np

from feedline.protocol.dtypes import Array

_FAN = 32  # Wide, so that a draw takes few NumPy calls and the sums take little memory.
_MOST_AT_TOP = 2048


class Weights:
    """A sum tree. Each sum is worked out afresh from those below it, so no error builds up."""

    def __init__(self, slots: int) -> None:
        self.leaves = np.zeros(_padded(slots), np.float32)
        self._sums: list[Array] = [self.leaves]
        self._least: list[Array] = [self.leaves]  # Above the leaves, the least weight over 0, or 0 if there is none.
        while len(self._sums) == 1 or len(self._sums[-1]) > _MOST_AT_TOP:
            size = _padded(len(self._sums[-1]) // _FAN)
            self._sums.append(np.zeros(size))
            self._least.append(np.zeros(size, np.float32))

    @staticmethod
    def bytes_for(slots: int) -> int:
        return int(4.5 * slots)

    def set(self, slots: Array, weights: Array | float) -> None:
        """A row that is gone has -0.0, which adds up like 0 and can still be told from it."""
        self.leaves[slots] = weights
        for level in range(1, len(self._sums)):
            slots = distinct(slots // _FAN)
            self._sums[level][slots] = self._sums[level - 1].reshape(-1, _FAN)[slots].sum(axis=1, dtype=np.float64)
            self._least[level][slots] = _least_over_zero(self._least[level - 1].reshape(-1, _FAN)[slots])

    @property
    def least(self) -> float:
        """The least weight over 0, or 0 if there is none."""
        return float(_least_over_zero(self._least[-1][None])[0])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Some weight must be over 0. Each level has a random number of its own, so no slot of 0 is ever drawn."""
        shares = rng.random((len(self._sums), count)) * (1 - 2**-50)
        running = self._sums[-1].cumsum()
        slots: Array = running.searchsorted(shares[0] * running[-1], "right")
        for level, share in zip(self._sums[-2::-1], shares[1:]):
            running = level.reshape(-1, _FAN)[slots].cumsum(axis=1, dtype=np.float64)
            slots = slots * _FAN + (running > (share * running[:, -1])[:, None]).argmax(axis=1)
        return slots


def distinct(numbers: Array) -> Array:
    """As `np.unique`, which hashes, and so takes ten times as long."""
    ordered = np.sort(numbers)
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]


def _padded(size: int) -> int:
    return -(-size // _FAN) * _FAN


def _least_over_zero(rows: Array) -> Array:
    """Floats over 0 are in the order of their bits. Less one, and with no sign, the bits of a zero are the highest."""
    bits = (rows.view(np.uint32) & np.uint32(2**31 - 1)) - np.uint32(1)
    least: Array = (np.ascontiguousarray(bits.T).min(axis=0) + np.uint32(1)).view(np.float32)
    return least
