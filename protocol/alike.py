"""Stacks samples that are known to be alike, with no table in between. Windows see each sample many times."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import ndarray

from feedline.protocol.dtypes import travels
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.values import NUMBERS, Sample

_SCALARS = {float, bool, np.bool_, np.float32, np.float64, np.int32, np.int64, np.uint8}


def likeness(value: Sample, depth: int = 0) -> Any:
    """Equal for samples that `stack_alike` can stack together, and None for one that it can't."""
    cls = type(value)
    if cls is ndarray:
        return (value.dtype, value.shape) if value.flags.c_contiguous and travels(value.dtype) else None
    if cls in _SCALARS or (cls is int and -(2**63) <= value < 2**63):
        return cls.__name__ if cls in NUMBERS else value.dtype.str
    if depth < MAX_NESTING and (cls is tuple or (cls is dict and all(type(key) is str for key in value))):
        fields = [likeness(item, depth + 1) for item in (value if cls is tuple else value.values())]
        return None if None in fields else [cls is dict and list(value), *fields]
    return None


def stack_alike(rows: Sequence[Sample]) -> Sample:
    first = rows[0]
    cls = type(first)
    if cls is ndarray:
        return ndarray((len(rows), *first.shape), first.dtype, bytearray().join(rows))
    if cls is tuple:
        return tuple(map(stack_alike, zip(*rows)))
    if cls is dict:
        return {key: stack_alike(list(map(itemgetter(key), rows))) for key in first}
    return np.fromiter(rows, NUMBERS.get(cls, cls), len(rows))
