"""Seeded orders that are computed, not stored. Saved states rest on this arithmetic, so tests pin its values."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from feedline.producer.context import derive
from feedline.protocol.dtypes import Array

_SORTED_ROWS = 2**14  # A Feistel network mixes few rows poorly, so these are sorted by hash.
_PAGE_ROWS = 2**12  # Short requests share one computation.
_ROUNDS = 4


def hashed(numbers: Array, key: int) -> Array:
    """32 well-mixed bits for each of the uint64 `numbers`."""
    mixed: Array = numbers + np.uint64(key)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed >>= np.uint64(32)
    return mixed


@lru_cache(maxsize=16)
def permutation(length: int, key: int) -> Array:
    """All of a short permutation."""
    return hashed(np.arange(length, dtype=np.uint64), key).argsort(kind="stable")


def permute(positions: Array, length: int, key: int) -> Array:
    """Where `positions` go in the permutation of range(length) that `key` picks."""
    if length <= _SORTED_ROWS:
        return permutation(length, key)[positions]
    if 0 < len(positions) < _PAGE_ROWS // 4:
        page = int(positions.min()) // _PAGE_ROWS
        if page == positions.max() // _PAGE_ROWS:
            return _page(page, length, key)[positions - page * _PAGE_ROWS]  # type: ignore[no-any-return]
    return _feistel(positions, length, key)


@lru_cache(maxsize=16)
def _page(page: int, length: int, key: int) -> Array:
    return _feistel(np.arange(page * _PAGE_ROWS, min(length, (page + 1) * _PAGE_ROWS)), length, key)


def _feistel(positions: Array, length: int, key: int) -> Array:
    """Permutes the cells of a grid just larger than `length`, and goes again for those that land outside."""
    width = np.uint64(math.isqrt(length - 1) + 1)
    height = np.uint64(-(-length // int(width)))
    other = positions.astype(np.uint64)
    moved = other // width
    other -= moved * width
    for number in range(_ROUNDS):
        size = width if number % 2 else height
        step = hashed(other, derive(key, number))
        step *= size
        step >>= np.uint64(32)
        moved += step
        moved, other = other, np.minimum(moved, moved - size)  # Below `size`, the difference wraps to a huge number.
    result: Array = (moved * width + other).view(np.int64)
    outside = np.flatnonzero(result >= length)
    if len(outside):
        result[outside] = _feistel(result[outside], length, key)
    return result
