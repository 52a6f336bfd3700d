"""Rows from several chunks into one private table, each copied once where their shapes agree."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate

import numpy as np

from feedline.protocol.chunk import Layout
from feedline.protocol.dtypes import Array, Dtype, bytes_of, named
from feedline.protocol.limits import KIB, MIB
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

_COPY_BYTES = 128 * KIB
_ORDERED_ROW_BYTES = KIB  # Narrower rows are quicker to put in order afterwards, in one call.


class Gather:
    """Parts may come in any order, and a part that was spoiled may come again."""

    def __init__(self, rows: int, order: Array | None = None, empty: Allocator = np.empty) -> None:
        """The table will have the parts' rows in `order`."""
        self._rows, self._order, self._empty = rows, order, empty
        self._whole: dict[int, Array] = {}  # By leaf: an array for all rows, which the parts are slices of,
        self._apart: set[int] = set()  # unless the leaf is in here.
        self._ordered: set[int] = set()  # Leaves whose rows go straight to their last place. Their slices only wait.
        self._parts: dict[int, Table] = {}
        self._reserved: set[int] = set()
        self._runs: dict[int, tuple[Array, int]] = {}  # By ragged leaf: guessed room, and how much is used.

    @cached_property
    def _places(self) -> Array:
        assert self._order is not None
        places = np.empty_like(self._order)
        places[self._order] = np.arange(self._rows)
        return places

    def _room(self, leaf: int, at: int, shape: tuple[int, ...], dtype: Dtype) -> Array:
        whole = self._whole.get(leaf)
        if whole is None:
            whole = self._whole[leaf] = self._empty((self._rows, *shape[1:]), dtype)
            if self._order is not None and whole.nbytes >= _ORDERED_ROW_BYTES * self._rows:
                self._ordered.add(leaf)
        elif whole.dtype != dtype or whole.shape[1:] != shape[1:]:
            self._apart.add(leaf)
            return np.empty(shape, dtype)
        return whole[at : at + shape[0]]

    def _goes_in_order(self, leaf: int, part: Array) -> bool:
        whole = self._whole[leaf]
        return leaf in self._ordered and whole.dtype == part.dtype and whole.shape[1:] == part.shape[1:]

    def _put(self, leaf: int, at: int, column: Array, rows: Selection) -> Array:
        room = self._room(leaf, at, (len(rows), *column.shape[1:]), column.dtype)
        if self._goes_in_order(leaf, room):
            self._whole[leaf][self._places[at : at + len(rows)]] = select_column(column, rows)
        elif isinstance(rows, range):
            _copy(column[rows.start : rows.stop], room)
        elif (selected := select_column(column, rows, lambda shape, dtype: room)) is not room:
            room[...] = selected
        return room

    def _ragged_room(self, leaf: int, part: Ragged, row_items: float) -> Array:
        """Room right after the last part's, so that parts which come in order need no joining."""
        size, dtype = len(part.data), part.data.dtype
        if leaf not in self._runs:
            guess = size + min(int(1.5 * row_items * (self._rows - len(part.shapes))), 64 * MIB)
            self._runs[leaf] = self._empty((guess,), dtype), 0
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
                    data = self._ragged_room(leaf, part, int(column.offsets[-1]) / table.rows)
                    _copy(part.data, data)
                    part = Ragged(part.shapes.copy(), data)
                columns.append(part)
            else:
                columns.append(self._put(leaf, at, column, rows))
        self._reserved.discard(at)
        return Table(table.form, columns, len(rows))

    def reserve(self, at: int, layout: Layout) -> Table:
        """Unfilled room at position `at`, for rows that come over the network."""
        columns: list[Column] = []
        for leaf, buffers in enumerate(layout.columns):
            if len(buffers) == 1:
                room = self._room(leaf, at, buffers[0].shape, named(buffers[0].dtype))
                columns.append(np.empty_like(room) if self._goes_in_order(leaf, room) else room)
            else:
                self._apart.add(leaf)
                columns.append(Ragged(*(np.empty(buffer.shape, named(buffer.dtype)) for buffer in buffers)))
        self._reserved.add(at)
        return Table(layout.form, columns, layout.rows)

    def keep(self, at: int, part: Table) -> None:
        for leaf, column in enumerate(part.columns if self._ordered and at in self._reserved else ()):
            if leaf in self._ordered and not isinstance(column, Ragged):
                part.columns[leaf] = self._put(leaf, at, column, range(part.rows))
        self._parts[at] = part

    def finish(self) -> Table:
        parts, order = [self._parts[at] for at in sorted(self._parts)], self._order
        alike = all(part.form == parts[0].form for part in parts)
        if self._ordered & self._apart:
            self._undo_the_order()
        if (table := self._joined(parts) if alike else None) is None:
            self._undo_the_order()
            table = concat(parts)
        if order is None:
            return table
        columns: list[Column] = []
        for leaf, (kind, column) in enumerate(zip(table.form.leaves(), table.columns)):
            numbers = kind in ("array", "tensor", "python")
            if leaf in self._ordered:
                columns.append(column)
            elif numbers and isinstance(column, Ragged) and len(column.data) >= WIDE_ROW * table.rows:
                columns.append(Picked(column, order))
            else:
                columns.append(select_column(column, order, self._empty))
        return Table(table.form, columns, table.rows)

    def _undo_the_order(self) -> None:
        """Make the parts' slices hold their own rows, since the parts turned out to differ."""
        while self._ordered:
            whole = self._whole[self._ordered.pop()]
            whole[...] = whole[self._places]

    def _joined(self, parts: list[Table]) -> Table | None:
        if len(parts) < 2:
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


def _copy(source: Array, into: Array) -> None:
    """Megabytes go in pieces, for which libc has a quicker way, but in one call, since each waits for the GIL."""
    pieces = source.nbytes // _COPY_BYTES
    if pieces < 4 or not source.flags.c_contiguous:
        into[...] = source
        return
    flat, room, most = bytes_of(source), bytes_of(into), pieces * _COPY_BYTES
    flat[:most].reshape(pieces, -1).take(np.arange(pieces), 0, room[:most].reshape(pieces, -1), "clip")
    room.data[most:] = flat.data[most:]
