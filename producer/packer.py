"""Samples to a table as they are made, each copied before the next is asked for, since user code may reuse a buffer.

This loop runs for every row of every pipeline, and walking a nesting in Python costs several times what a tiny row
does. So, as `dataclasses` does for `__init__`, it writes out a flat function for the nesting of the first sample. The
source text holds only numbered names: keys, types and shapes are passed in as values.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice
from types import CodeType
from typing import Any

import numpy as np

from feedline.protocol.dtypes import travels
from feedline.protocol.limits import KIB, MAX_NESTING
from feedline.protocol.table import Allocator, Form, Ragged, Scattered, Table
from feedline.protocol.tensors import from_torch
from feedline.protocol.tree import concat, container_form, tabulate
from feedline.protocol.values import ATOMS, Path, Sample, as_array, canonical, kind_of, size_of

_IN_PLACE_BYTES = KIB  # From here on, writing each array straight to its place beats joining them afterwards.

_FUNCTION = """
def fill(samples):
    row = 0
    try:
        for v0 in samples:
            {body}
            row += 1
    finally:
        filled.append(row)
"""


class Packer:
    """Remembers which fields have turned out to vary, so that later chunks expect it."""

    def __init__(self) -> None:
        self.ragged: set[Path] = set()  # In shape.
        self.loose: set[Path] = set()  # In type.

    def pack(
        self, samples: Iterator[Sample], rows: int, most_bytes: int, empty: Allocator = np.empty
    ) -> tuple[Table, Exception | None]:
        """Up to `rows` samples, and the error that cut them short, if one did."""
        tables: list[Table] = []
        try:
            first = list(islice(samples, 1))
            while first:
                rows = max(1, min(rows, most_bytes // max(1, size_of(first[0]))))
                filler = _Filler(self, first[0], rows, np.empty if tables else empty)
                try:
                    first = filler.fill(chain(first, islice(samples, rows - 1)))
                finally:
                    tables.append(filler.table())
                rows -= tables[-1].rows
        except Exception as error:
            return concat(tables), error
        return concat(tables), None


class _Filler:
    """Takes samples for as long as they are like the first."""

    def __init__(self, packer: Packer, first: Sample, rows: int, empty: Allocator) -> None:
        self._packer, self._rows, self._empty = packer, rows, empty
        self._filled: list[int] = []
        self._names: dict[str, Any] = {"filled": self._filled, "canonical": canonical}
        self._checks: list[str] = []  # All come first, so that a row is stored whole or not at all.
        self._stores: list[str] = []
        self._paths: list[Path] = [()]
        self._dense: set[int] = set()
        self._finish = self._field(0, first)

    def fill(self, samples: Iterator[Sample]) -> list[Sample]:
        """Returns the sample that differed, if one did."""
        exec(_compiled("\n            ".join(self._checks + self._stores)), self._names)
        stopped = self._names.pop("fill")(samples)
        if stopped is None:
            return []
        number, sample = stopped
        (self._packer.ragged if number in self._dense else self._packer.loose).add(self._paths[number])
        return [sample]

    def table(self) -> Table:
        rows = sum(self._filled)
        return self._finish(rows) if rows else tabulate([])

    def _field(self, n: int, value: Sample) -> Callable[[int], Table]:
        path, kind, cls = self._paths[n], kind_of(value), type(value)
        self._names[f"type{n}"], self._names[f"path{n}"] = cls, path
        if path not in self._packer.loose and len(path) < MAX_NESTING:
            if kind in ("tuple", "named") or cls in (dict, OrderedDict):
                return self._container(n, value)
            if kind in ("tensor", "image") or (cls is np.ndarray and travels(value.dtype)):
                return self._array(n, value)
        values: list[Sample] = []
        self._names[f"add{n}"] = values.append
        immutable = cls in ATOMS or isinstance(value, np.integer | np.float32 | np.float64 | np.bool_)
        self._checks.append(f"{f'if type(v{n}) is not type{n}: ' if immutable else ''}w{n} = canonical(v{n}, path{n})")
        if immutable:
            self._checks.append(f"else: w{n} = v{n}")
        self._stores.append(f"add{n}(w{n})")
        return lambda rows: tabulate(values)

    def _container(self, n: int, value: Sample) -> Callable[[int], Table]:
        form = container_form(value, self._paths[n])
        numbers = range(len(self._paths), len(self._paths) + len(value))
        self._paths += [(*self._paths[n], key) for key in form.keys or range(len(value))]
        if form.kind == "dict":
            self._names[f"keys{n}"] = set(value)
            self._names.update({f"key{child}": key for child, key in zip(numbers, value)})
            self._checks.append(f"if type(v{n}) is not type{n} or v{n}.keys() != keys{n}: return {n}, v0")
            self._checks += [f"v{child} = v{n}[key{child}]" for child in numbers]
        else:
            self._checks.append(f"if type(v{n}) is not type{n} or len(v{n}) != {len(value)}: return {n}, v0")
            self._checks.append(f"[{', '.join(f'v{child}' for child in numbers)}] = v{n}")
        fields = list(map(self._field, numbers, value.values() if form.kind == "dict" else value))
        return lambda rows: Table.nest(form, [field(rows) for field in fields], rows)

    def _array(self, n: int, value: Sample) -> Callable[[int], Table]:
        path, form = self._paths[n], Form("tensor" if kind_of(value) == "tensor" else "array")
        array = as_array(value, path)
        dtype, shape, ragged = array.dtype, array.shape, path in self._packer.ragged
        if ragged and not shape:
            self._packer.loose.add(path)
            return self._field(n, value)
        self._names.update({f"dtype{n}": dtype, f"shape{n}": shape})
        self._checks.append(f"if type(v{n}) is not type{n}: return {n}, v0")
        a = f"v{n}" if type(value) is np.ndarray else f"a{n}"
        if a != f"v{n}":
            self._checks.append(f"{a} = convert{n}(v{n})")
            self._names[f"convert{n}"] = from_torch if form.kind == "tensor" else np.asarray
        same = f"{a}.ndim != {len(shape)}" if ragged else f"{a}.shape != shape{n}"
        self._checks.append(f"if {same} or {a}.dtype != dtype{n}: return {n}, v0")
        if not ragged:
            self._dense.add(n)
            if array.nbytes >= _IN_PLACE_BYTES:
                column = self._names[f"column{n}"] = self._empty((self._rows, *shape), dtype)
                self._stores.append(f"column{n}[row] = {a}")
                return lambda rows: Table(form, [column[:rows]], rows)
        blobs: list[bytes] = []
        sizes: list[int] = []
        self._names.update({f"add{n}": blobs.append, f"measure{n}": sizes.extend})
        self._stores += [f"add{n}({a}.tobytes())", *[f"measure{n}({a}.shape)"] * (ragged and len(shape) > 1)]

        def finish(rows: int) -> Table:
            if not ragged:
                return Table(form, [np.frombuffer(b"".join(blobs), np.uint8).view(dtype).reshape(rows, *shape)], rows)
            flat = Ragged.of_blobs(blobs)
            data = (flat.joined(self._empty) if isinstance(flat, Scattered) else flat).data.view(dtype)
            shapes = np.array(sizes, np.int64).reshape(rows, -1) if sizes else flat.shapes // dtype.itemsize
            column = Ragged(shapes, data).dense()
            if rows > 8 and not isinstance(column, Ragged):
                self._packer.ragged.discard(path)
            return Table(form, [column], rows)

        return finish


@lru_cache(maxsize=64)
def _compiled(body: str) -> CodeType:
    return compile(_FUNCTION.format(body=body), __file__, "exec")
