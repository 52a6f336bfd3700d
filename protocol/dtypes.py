"""The dtypes that can travel, by name. A peer's string never reaches `np.dtype` unchecked."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.protocol.errors import ProtocolError

Array: TypeAlias = NDArray[Any]
Dtype: TypeAlias = "np.dtype[Any]"

_NUMPY = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)"
    r"|(datetime64|timedelta64)(\[([1-9]\d{0,5})?(Y|M|W|D|h|m|s|ms|us|ns)\])?"
)
ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@lru_cache(maxsize=256)
def name_of(dtype: Dtype) -> str | None:
    """The name that `dtype` travels under, or None if it can't travel."""
    name = dtype.name
    return name if name in ML_DTYPES or _NUMPY.fullmatch(name) else None


def travels(dtype: Dtype) -> bool:
    """Whether arrays of `dtype` can be sent as they are."""
    return dtype.isnative and name_of(dtype) is not None


@lru_cache(maxsize=256)
def named(name: str) -> Dtype:
    if name in ML_DTYPES:
        import ml_dtypes

        dtype: Dtype = np.dtype(getattr(ml_dtypes, name))
        return dtype
    if not _NUMPY.fullmatch(name):
        raise ProtocolError(f"unknown dtype {name[:40]!r}")
    return np.dtype(name)


def bytes_of(array: Array) -> Array:
    """A flat uint8 view of a C-ordered array, or a copy of any other. `memoryview` refuses many dtypes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
