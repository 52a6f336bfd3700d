"""Cheap digests of samples, which tell whether a generator yielded the same twice."""

from __future__ import annotations

from typing import Any
from zlib import crc32

import numpy as np

from feedline.protocol.dtypes import bytes_of
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.table import CONTAINERS
from feedline.protocol.tensors import from_torch
from feedline.protocol.values import kind_of

SMALL_BYTES = 8192  # Larger values are sampled.


def holds_pointers(value: Any, depth: int = 0) -> bool:
    """Whether it has an array of objects, whose bytes differ in every process."""
    kind = kind_of(value) if depth <= MAX_NESTING else "unknown"
    if kind in CONTAINERS:
        return any(holds_pointers(item, depth + 1) for item in (value.values() if kind == "dict" else value[:64]))
    return kind == "array" and value.dtype.hasobject


def digest(value: Any, crc: int = 0, depth: int = 0) -> int:
    kind = kind_of(value) if depth <= MAX_NESTING else "unknown"
    if kind in CONTAINERS:
        items = value.values() if kind == "dict" else value
        if kind == "list" and len(value) > 64:
            items = value[:: len(value) // 32]
        for item in items:
            crc = digest(item, crc, depth + 1)
        return crc32(b"%d" % len(value), crc)
    if kind in ("array", "tensor"):
        array = from_torch(value) if kind == "tensor" else np.asarray(value)
        some = array.flat[:: array.size // 1021 + 1] if array.nbytes > SMALL_BYTES else array
        crc = crc32(repr(array.shape).encode(), crc)
        return digest(some.tolist(), crc, depth + 1) if array.dtype.hasobject else crc32(bytes_of(some).data, crc)
    if kind in ("str", "bytes"):
        value = value[:: len(value) // SMALL_BYTES + 1]
        return crc32(value.encode("utf-8", "surrogatepass") if kind == "str" else bytes(value), crc)
    if kind == "image":
        return crc32(repr((value.size, value.mode)).encode(), crc)
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return digest([getattr(value, name) for name in value.__dataclass_fields__], crc, depth + 1)
    text = repr(value) if kind == "python" else getattr(value, "name", "") if hasattr(value, "__fspath__") else ""
    return crc32(ascii(text).encode(), crc)
