"""Rows held by column: what a chunk, a block and a batch are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from feedline.protocol.dtypes import Array, Dtype
from feedline.protocol.runs import joined_rows

Selection: TypeAlias = "range | Array"  # Row numbers.
Allocator: TypeAlias = Callable[[tuple[int, ...], Dtype], Array]
LARGE_BLOB_BYTES = 8192  # From here on, a copy costs more than a Python call.
WIDE_ROW = 128  # From this many items on, copying row by row beats a mask.
CONTAINERS = ("tuple", "named", "list", "dict")


class Form(Struct, frozen=True, array_like=True, cache_hash=True):
    """A sample's nesting. A leaf's kind says what its rows were; "any" is rows of several kinds, each packed."""

    kind: Literal["tuple", "named", "list", "dict", "array", "tensor", "python", "str", "bytes", "any"]
    children: tuple[Form, ...] = ()
    keys: tuple[str | int, ...] = ()
    name: str = ""

    def leaves(self) -> list[str]:
        """The kind of each leaf, in the order of a table's columns."""
        if self.kind in CONTAINERS:
            return [kind for child in self.children for kind in child.leaves()]
        return [self.kind]


class Ragged:
    """Rows of one dtype and number of axes, end to end."""

    def __init__(self, shapes: Array, data: Array) -> None:
        self.shapes = shapes  # int64, rows × axes.
        self.data = data
        self._offsets: Array | None = None

    @classmethod
    def of(cls, column: Column) -> Ragged:
        if isinstance(column, Ragged):
            return column
        return cls(np.tile(np.array(column.shape[1:], np.int64), (len(column), 1)), column.reshape(-1))

    @classmethod
    def of_blobs(cls, blobs: Sequence[bytes | memoryview]) -> Ragged:
        """The blobs may be kept, so they must never change."""
        sizes = np.fromiter(map(len, blobs), np.int64, len(blobs))
        if sizes.sum() > LARGE_BLOB_BYTES * len(blobs):
            return Scattered(sizes[:, None], [np.frombuffer(blob, np.uint8) for blob in blobs])
        return cls(sizes[:, None], np.frombuffer(b"".join(blobs), np.uint8))

    @property
    def offsets(self) -> Array:
        if self._offsets is None:
            shapes, self._offsets = self.shapes, np.zeros(len(self.shapes) + 1, np.int64)
            (shapes[:, 0] if shapes.shape[1] == 1 else shapes.prod(axis=1)).cumsum(out=self._offsets[1:])
        return self._offsets

    @property
    def nbytes(self) -> int:
        return self.shapes.nbytes + self.data.nbytes

    def located(self) -> tuple[Array, list[int], list[int]]:
        """An array, and where each row starts and stops in it."""
        offsets = self.offsets.tolist()
        return self.data, offsets[:-1], offsets[1:]

    def flat_rows(self) -> Iterator[Array]:
        data, starts, stops = self.located()
        return map(data.__getitem__, map(slice, starts, stops))

    def rows(self) -> Iterator[Array]:
        flat = self.flat_rows()
        return flat if self.shapes.shape[1] == 1 else map(np.ndarray.reshape, flat, self.shapes.tolist())

    def dense(self) -> Column:
        """One array if all rows have one shape."""
        shapes = self.shapes
        if len(shapes) and (shapes == shapes[0]).all():
            return self.data.reshape(len(shapes), *shapes[0].tolist())
        return self

    def select(self, rows: Selection) -> Ragged:
        offsets = self.offsets
        if isinstance(rows, range):
            return Ragged(self.shapes[rows.start : rows.stop], self.data[offsets[rows.start] : offsets[rows.stop]])
        if not len(rows):
            return self.select(range(0))
        return Ragged(self.shapes.take(rows, axis=0), joined_rows(self.data, offsets, rows))


class Scattered(Ragged):
    """Large blobs that are joined only when needed, so that they can be copied once, straight into a chunk."""

    def __init__(self, shapes: Array, blobs: list[Array]) -> None:
        self.shapes, self.blobs, self._offsets = shapes, blobs, None

    @cached_property
    def data(self) -> Array:  # type: ignore[override]
        return self.joined(np.empty).data

    @property
    def nbytes(self) -> int:
        return self.shapes.nbytes + sum(map(len, self.blobs))

    def joined(self, empty: Allocator) -> Ragged:
        data = empty((int(self.offsets[-1]),), np.dtype(np.uint8))
        return Ragged(self.shapes, np.concatenate(self.blobs, out=data) if self.blobs else data)

    def flat_rows(self) -> Iterator[Array]:
        return iter(self.blobs)

    def select(self, rows: Selection) -> Ragged:
        if isinstance(rows, range):
            return Scattered(self.shapes[rows.start : rows.stop], self.blobs[rows.start : rows.stop])
        return Scattered(self.shapes[rows], [self.blobs[row] for row in rows.tolist()])


class Picked(Ragged):
    """Rows of a private column in another order, moved only when needed: padding reads them where they are."""

    def __init__(self, source: Ragged, rows: Array) -> None:
        self.shapes, self._source, self._rows, self._offsets = source.shapes[rows], source, rows, None

    @cached_property
    def data(self) -> Array:  # type: ignore[override]
        return self._source.select(self._rows).data

    @property
    def nbytes(self) -> int:
        return self.shapes.nbytes + int(self.offsets[-1]) * self._source.data.itemsize

    def located(self) -> tuple[Array, list[int], list[int]]:
        offsets = self._source.offsets
        return self._source.data, offsets[self._rows].tolist(), offsets[self._rows + 1].tolist()

    def select(self, rows: Selection) -> Ragged:
        return Picked(self._source, self._rows[slice(rows.start, rows.stop) if isinstance(rows, range) else rows])


Column: TypeAlias = "Array | Ragged"


def select_column(column: Column, rows: Selection, empty: Allocator = np.empty) -> Column:
    """A view for a range of rows, and a copy for a list of them."""
    if isinstance(column, Ragged):
        return column.select(rows)
    if isinstance(rows, range):
        return column[rows.start : rows.stop]
    if not (column.flags.c_contiguous and column.flags.aligned):  # `take` would first copy all of it.
        return column[rows]
    return column.take(rows, axis=0, out=empty((len(rows), *column.shape[1:]), column.dtype), mode="clip")


class Table(Struct, eq=False):
    form: Form
    columns: list[Column]  # One for each leaf.
    rows: int

    @classmethod
    def nest(cls, form: Form, children: Sequence[Table], rows: int) -> Table:
        """A container like `form` around `children`."""
        form = Form(form.kind, tuple(child.form for child in children), form.keys, form.name)
        return cls(form, [column for child in children for column in child.columns], rows)

    def children(self) -> list[Table]:
        children, start = [], 0
        for form in self.form.children:
            stop = start + len(form.leaves())
            children.append(Table(form, self.columns[start:stop], self.rows))
            start = stop
        return children

    @property
    def nbytes(self) -> int:
        return sum([column.nbytes for column in self.columns])

    def buffers(self) -> list[Array]:
        """Every array: a ragged column gives its shapes and then its data."""
        parts = ((column.shapes, column.data) if isinstance(column, Ragged) else (column,) for column in self.columns)
        return [array for part in parts for array in part]

    def probes(self) -> tuple[Array, ...]:
        """For digests: like `buffers`, but with only the middle of each scattered blob."""

        def middles(column: Scattered) -> Ragged:
            return Ragged(column.shapes, np.concatenate([blob[len(blob) // 2 :][:32] for blob in column.blobs]))

        columns = [middles(c) if isinstance(c, Scattered) and c.blobs else c for c in self.columns]
        return tuple(Table(self.form, columns, self.rows).buffers())

    def select(self, rows: Selection, empty: Allocator = np.empty) -> Table:
        return Table(self.form, [select_column(column, rows, empty) for column in self.columns], len(rows))

    def copy(self, empty: Allocator = np.empty) -> Table:
        def copied(array: Array) -> Array:
            room = empty(array.shape, array.dtype)
            room[...] = array
            return room

        columns = [
            Ragged(c.shapes.copy(), copied(c.data)) if isinstance(c, Ragged) else copied(c) for c in self.columns
        ]
        return Table(self.form, columns, self.rows)


NO_ROWS = Table(Form("tuple"), [], 0)
