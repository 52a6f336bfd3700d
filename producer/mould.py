"""A writer's short cut: what is built just like an earlier sample or batch is copied straight into columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from feedline.protocol.dtypes import Array
from feedline.protocol.table import CONTAINERS, Form, Ragged, Table
from feedline.protocol.values import NUMBERS

_Match: TypeAlias = Callable[[Any, list[Any]], bool]  # Whether a value fits. It adds the value's leaves to the list.


class Unfit(Exception):
    """Only dicts and tuples of NumPy arrays and numbers have a mould."""


class Mould:
    """What fits has the very types, dtypes and shapes of `first`, a sample or a batch that `table` holds."""

    def __init__(self, first: Any, table: Table, most_rows: int, *, batched: bool) -> None:
        self._form, self._batched = table.form, batched
        self._match = _matcher(first, table.form, iter(table.columns), batched)
        self._columns = [np.empty((most_rows, *column.shape[1:]), column.dtype) for column in table.buffers()]
        self.most_rows, self.row_bytes, self.rows = most_rows, table.nbytes // table.rows, 0

    def leaves_of(self, value: Any) -> list[Any] | None:
        leaves: list[Any] = []
        if not self._match(value, leaves) or (self._batched and len(set(map(len, leaves))) != 1):
            return None
        return leaves

    def pour(self, leaves: list[Any], rows: int) -> None:
        where = slice(self.rows, self.rows + rows) if self._batched else self.rows
        for column, leaf in zip(self._columns, leaves):
            column[where] = leaf
        self.rows += rows

    def table(self) -> Table:
        """A view of the rows so far."""
        return Table(self._form, [column[: self.rows] for column in self._columns], self.rows)


def _matcher(first: Any, form: Form, columns: Iterator[Any], batched: bool) -> _Match:
    cls = type(first)
    if form.kind not in CONTAINERS:
        column = next(columns)
        if isinstance(column, Ragged):
            raise Unfit
        if cls in NUMBERS:
            return _number(cls)
        if (cls is np.ndarray or isinstance(first, np.generic)) and first.dtype == column.dtype:
            return _array(cls, column, batched)
        raise Unfit
    if not (cls is dict or isinstance(first, tuple)):
        raise Unfit
    keys = form.keys if cls is dict else range(len(first))
    children = [(key, _matcher(first[key], child, columns, batched)) for key, child in zip(keys, form.children)]
    key_set = set(keys)

    def match(value: Any, leaves: list[Any]) -> bool:
        if type(value) is not cls or (value.keys() != key_set if cls is dict else len(value) != len(children)):
            return False
        for key, child in children:  # noqa: SIM110 - a generator would double the time.
            if not child(value[key], leaves):
                return False
        return True

    return match


def _number(cls: Any) -> _Match:
    def match(value: Any, leaves: list[Any]) -> bool:
        leaves.append(value)
        return type(value) is cls and (cls is not int or -(2**63) <= value < 2**63)

    return match


def _array(cls: Any, column: Array, batched: bool) -> _Match:
    dtype, shape, axes = column.dtype, column.shape[1:], column.ndim - 1 + batched

    def match(value: Any, leaves: list[Any]) -> bool:
        leaves.append(value)
        return type(value) is cls and value.dtype == dtype and value.ndim == axes and value.shape[batched:] == shape

    return match
