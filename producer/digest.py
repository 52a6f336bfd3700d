"""Cheap digests of samples, which tell whether a generator yielded the same twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from marshal import dumps
from typing import Any, Protocol

import numpy as np
from numpy import ndarray
from xxhash import xxh3_64_intdigest

from feedline.protocol.dtypes import bytes_of
from feedline.protocol.limits import KIB, MAX_NESTING
from feedline.protocol.table import CONTAINERS
from feedline.protocol.tensors import from_torch
from feedline.protocol.values import kind_of

_MARSHALLED_BYTES = 64 * KIB
_WHOLE_BYTES = 16 * KIB  # Larger values are sampled,
_RUNS, _RUN_BYTES = 64, 64  # in so many runs.


class _Sum(Protocol):
    digest: int


def digested(samples: Iterable[Any], total: _Sum, shift: int = 0) -> Iterator[Any]:
    """Pass samples on. Each adds 32 bits to `total`, which rest on it and on all before it."""
    running = 0
    whole: bool | None = None  # Until a sample is too large or too odd.
    for sample in samples:
        if whole or (whole is None and (whole := not _holds_pointers(sample))):
            try:  # marshal walks a sample and its arrays in one call. Nothing ever loads these bytes.
                dump: Any = sample if type(sample) is ndarray and sample.ndim == 1 else dumps(sample, 2)
                running, whole = xxh3_64_intdigest(dump, running) >> 32, len(dump) < _MARSHALLED_BYTES
            except (ValueError, BufferError):
                running, whole = digest(sample, running), False
        else:
            running = digest(sample, running)
        total.digest += running << shift if shift else running
        yield sample


def _holds_pointers(value: Any, depth: int = 0) -> bool:
    """Whether it has an array of objects, whose bytes differ in every process."""
    kind = kind_of(value) if depth <= MAX_NESTING else "unknown"
    if kind in CONTAINERS:
        return any(_holds_pointers(item, depth + 1) for item in (value.values() if kind == "dict" else value[:64]))
    return kind == "array" and value.dtype.hasobject


def digest(value: Any, seed: int = 0, depth: int = 0) -> int:
    kind = kind_of(value) if depth <= MAX_NESTING else "unknown"
    if kind in CONTAINERS:
        items = value.values() if kind == "dict" else value
        if kind == "list" and len(value) > 64:
            items = value[:: len(value) // 32]
        for item in items:
            seed = digest(item, seed, depth + 1)
        return _hash(b"%d" % len(value), seed)
    if kind in ("array", "tensor"):
        array = from_torch(value) if kind == "tensor" else np.asarray(value)
        seed = _hash(dumps(array.shape, 2), seed)
        if array.dtype.hasobject or not array.flags.c_contiguous:
            array = array.flat[:: array.size // 1021 + 1]
        if array.dtype.hasobject:
            return digest(array.tolist(), seed, depth + 1)
        return _hash(_some_of(bytes_of(array)), seed)
    if kind == "str":
        return _hash(value[:: len(value) // _WHOLE_BYTES + 1].encode("utf-8", "surrogatepass"), seed)
    if kind == "bytes":
        return _hash(_some_of(bytes(value)), seed)
    if kind == "image":
        return _hash(repr((value.size, value.mode)).encode(), seed)
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return digest([getattr(value, name) for name in value.__dataclass_fields__], seed, depth + 1)
    text = repr(value) if kind == "python" else getattr(value, "name", "") if hasattr(value, "__fspath__") else ""
    return _hash(ascii(text).encode(), seed)


def _hash(data: Any, seed: int) -> int:
    return xxh3_64_intdigest(data, seed) >> 32


def _some_of(data: Any) -> Any:
    if len(data) <= _WHOLE_BYTES:
        return data
    step = (len(data) - _RUN_BYTES) // (_RUNS - 1)
    return ndarray(_RUNS, f"V{_RUN_BYTES}", data, 0, step).tobytes()
