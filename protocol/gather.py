"""Rows from several chunks into one private table, each copied once where their shapes agree."""

from __future__ import annotations

import numpy as np

from feedline.protocol.chunk import Layout
from feedline.protocol.dtypes import Array, Dtype, named
from feedline.protocol.table import Allocator, Column, Ragged, Selection, Table, select_column
from feedline.protocol.tree import concat, concat_columns


class Gather:
    """Parts may come in any order, and a part that was spoiled may come again."""

    def __init__(self, rows: int, empty: Allocator = np.empty) -> None:
        self._rows = rows
        self._empty = empty
        self._whole: dict[int, Array] = {}  # By leaf: an array for all rows, which the parts are slices of,
        self._apart: set[int] = set()  # unless the leaf is in here.
        self._parts: dict[int, Table] = {}

    def _room(self, leaf: int, at: int, shape: tuple[int, ...], dtype: Dtype) -> Array:
        whole = self._whole.get(leaf)
        if whole is None:
            whole = self._whole[leaf] = self._empty((self._rows, *shape[1:]), dtype)
        elif whole.dtype != dtype or whole.shape[1:] != shape[1:]:
            self._apart.add(leaf)
            return np.empty(shape, dtype)
        return whole[at : at + shape[0]]

    def copy(self, at: int, table: Table, rows: Selection) -> Table:
        """Copy `rows` of `table` to position `at`. They count once they are given to `keep`."""
        columns: list[Column] = []
        for leaf, column in enumerate(table.columns):
            if isinstance(column, Ragged):
                self._apart.add(leaf)
                part = column.select(rows)
                columns.append(Ragged(part.shapes.copy(), part.data.copy()) if isinstance(rows, range) else part)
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
        return table if order is None else table.select(order, self._empty)

    def _joined(self, parts: list[Table]) -> Table | None:
        if len(parts) < 2 or any(part.form != parts[0].form for part in parts):
            return None
        columns = []
        for leaf in range(len(parts[0].columns)):
            apart = leaf in self._apart
            column = concat_columns([part.columns[leaf] for part in parts]) if apart else self._whole[leaf]
            if column is None:
                return None
            columns.append(column)
        return Table(parts[0].form, columns, self._rows)
