"""Rows from several chunks into one private table, each copied once where their shapes agree."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from feedline.protocol.chunk import Layout
from feedline.protocol.dtypes import Array, Dtype, named
from feedline.protocol.limits import MIB
from feedline.protocol.table import (
    LARGE_BLOB_BYTES,
    WIDE_ROW,
    Allocator,
    Column,
    Picked,
    Ragged,
    Selection,
    Table,
    select_column,
)
from feedline.protocol.tree import concat, concat_columns


class Gather:
    """Parts may come in any order, and a part that was spoiled may come again."""

    def __init__(self, rows: int, empty: Allocator = np.empty) -> None:
        self._rows = rows
        self._empty = empty
        self._whole: dict[int, Array] = {}  # By leaf: an array for all rows, which the parts are slices of,
        self._apart: set[int] = set()  # unless the leaf is in here.
        self._parts: dict[int, Table] = {}
        self._runs: dict[int, tuple[Array, int]] = {}  # By ragged leaf: guessed room, and how much is used.

    def _room(self, leaf: int, at: int, shape: tuple[int, ...], dtype: Dtype) -> Array:
        whole = self._whole.get(leaf)
        if whole is None:
            whole = self._whole[leaf] = self._empty((self._rows, *shape[1:]), dtype)
        elif whole.dtype != dtype or whole.shape[1:] != shape[1:]:
            self._apart.add(leaf)
            return np.empty(shape, dtype)
        return whole[at : at + shape[0]]

    def _ragged_room(self, leaf: int, rows: int, size: int, dtype: Dtype) -> Array:
        """Room right after the last part's, so that parts which come in order need no joining."""
        if leaf not in self._runs:
            guess = size if rows == self._rows else min(2 * size * self._rows // max(rows, 1), size + 64 * MIB)
            self._runs[leaf] = self._empty((max(size, guess),), dtype), 0
        run, used = self._runs[leaf]
        if run.dtype != dtype or used + size > len(run):
            return np.empty(size, dtype)
        self._runs[leaf] = run, used + size
        return run[used : used + size]

    def _in_place(self, leaf: int, columns: list[Column]) -> Ragged | None:
        """The parts as one column, if they already lie end to end."""
        run, used = self._runs.get(leaf, (None, 0))
        parts = [column for column in columns if isinstance(column, Ragged)]
        if (
            run is None
            or any(type(column) is not Ragged for column in columns)
            or len({part.shapes.shape[1] for part in parts}) > 1
        ):
            return None
        *starts, end = accumulate((part.data.nbytes for part in parts), initial=run.ctypes.data)
        if [part.data.ctypes.data for part in parts] != starts or end != starts[0] + used * run.itemsize:
            return None
        return Ragged(np.concatenate([part.shapes for part in parts]), run[:used])

    def copy(self, at: int, table: Table, rows: Selection) -> Table:
        """Copy `rows` of `table` to position `at`. They count once they are given to `keep`."""
        columns: list[Column] = []
        for leaf, column in enumerate(table.columns):
            if isinstance(column, Ragged):
                self._apart.add(leaf)
                part = column.select(rows)
                if part.nbytes > LARGE_BLOB_BYTES * len(rows) and table.form.leaves()[leaf] == "bytes":
                    blobs = list(map(np.ndarray.tobytes, part.flat_rows()))  # The batch will hold these very objects.
                    part = Ragged.of_blobs(blobs)
                elif isinstance(rows, range):
                    data = self._ragged_room(leaf, len(rows), len(part.data), part.data.dtype)
                    data[...] = part.data
                    part = Ragged(part.shapes.copy(), data)
                columns.append(part)
                continue
            room = self._room(leaf, at, (len(rows), *column.shape[1:]), column.dtype)
            selected = select_column(column, rows, lambda shape, dtype, room=room: room)  # type: ignore[misc]
            if selected is not room:
                room[...] = selected
            columns.append(room)
        return Table(table.form, columns, len(rows))

    def reserve(self, at: int, layout: Layout) -> Table:
        """Unfilled room at position `at`, for rows that come over the network."""
        columns: list[Column] = []
        for leaf, buffers in enumerate(layout.columns):
            if len(buffers) == 1:
                columns.append(self._room(leaf, at, buffers[0].shape, named(buffers[0].dtype)))
            else:
                self._apart.add(leaf)
                columns.append(Ragged(*(np.empty(buffer.shape, named(buffer.dtype)) for buffer in buffers)))
        return Table(layout.form, columns, layout.rows)

    def keep(self, at: int, part: Table) -> None:
        self._parts[at] = part

    def finish(self, order: Array | None) -> Table:
        """All the parts, with their rows then taken in `order`."""
        parts = [self._parts[at] for at in sorted(self._parts)]
        table = self._joined(parts) or concat(parts)
        if order is None:
            return table
        columns: list[Column] = []
        for kind, column in zip(table.form.leaves(), table.columns):
            numbers = kind in ("array", "tensor", "python")
            if numbers and isinstance(column, Ragged) and len(column.data) >= WIDE_ROW * table.rows:
                columns.append(Picked(column, order))
            else:
                columns.append(select_column(column, order, self._empty))
        return Table(table.form, columns, table.rows)

    def _joined(self, parts: list[Table]) -> Table | None:
        if len(parts) < 2 or any(part.form != parts[0].form for part in parts):
            return None
        columns = []
        for leaf in range(len(parts[0].columns)):
            pieces = [part.columns[leaf] for part in parts]
            apart = leaf in self._apart
            column = self._in_place(leaf, pieces) or concat_columns(pieces, self._empty) if apart else self._whole[leaf]
            if column is None:
                return None
            columns.append(column)
        return Table(parts[0].form, columns, self._rows)
