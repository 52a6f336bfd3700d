"""Copy many runs of bytes out of one array, end to end, with no Python call for each."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from feedline.protocol.dtypes import Array

_ARROW_ROWS = 64  # Fewer don't repay a call to Arrow.
_FEW_RUNS = 256  # Fewer don't repay the calls for each class of sizes.
_LONG_RUN_BYTES = 2048  # From here on, a second copy costs more than a Python call.


def at_each_byte(data: Any, dtype: str) -> Array:
    """A view of `data` whose item i starts at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=1)


def arrow_for(data: Array, rows: int) -> Any:
    """pyarrow, if it suits these rows and is loaded. It is three times as fast, but isn't worth loading for that."""
    pa = sys.modules.get("pyarrow")
    loaded = hasattr(pa, "Array")  # Another thread may be in the middle of that.
    return pa if loaded and rows >= _ARROW_ROWS and data.dtype == np.uint8 and data.flags.c_contiguous else None


def as_arrow(kind: Any, data: Array, offsets: Array) -> Any:
    """A view of the bytes between each two int64 offsets, which must rise and lie within `data`."""
    pa = sys.modules["pyarrow"]
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def joined_rows(data: Array, offsets: Array, rows: Array) -> Array:
    """`data[offsets[row] : offsets[row + 1]]` for each of at least one row."""
    if pa := arrow_for(data, len(rows)):
        _, ends, joined = as_arrow(pa.large_binary(), data, offsets).take(rows).buffers()
        return np.frombuffer(joined, np.uint8, np.frombuffer(ends, np.int64)[len(rows)])
    starts, stops = offsets.take(rows), offsets.take(rows + 1)
    apart = starts[1:] != stops[:-1]
    if 2 * np.count_nonzero(apart) < len(rows):  # Neighbouring rows are copied as one run.
        starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    return joined_runs(data, starts, stops - starts)


def joined_runs(data: Array, starts: Array, sizes: Array) -> Array:
    """`data[start : start + size]` for each of at least one run."""
    width = data.itemsize
    if len(starts) < _FEW_RUNS or sizes.sum() * width > _LONG_RUN_BYTES * len(starts) or not data.flags.c_contiguous:
        return np.concatenate(list(map(data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))))
    return _by_size(data.view(np.uint8), starts * width, sizes * width).view(data.dtype)


def _by_size(data: Array, starts: Array, sizes: Array) -> Array:
    """A run of n to 2n bytes is its first n and its last n, so runs of like size move as items of one dtype."""
    ends = sizes.cumsum()
    joined = np.empty(ends[-1], np.uint8)
    bits = np.frexp(sizes)[1]
    for length in range(max(1, bits.min()), bits.max() + 1):
        if len(runs := np.flatnonzero(bits == length)):
            piece = 1 << (length - 1)
            source, target = at_each_byte(data, f"V{piece}"), at_each_byte(joined, f"V{piece}")
            firsts, lasts, rest = starts[runs], ends[runs] - piece, sizes[runs] - piece
            target[lasts - rest] = source[firsts]
            target[lasts] = source[firsts + rest]
    return joined
