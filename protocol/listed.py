"""A column of strings, or of mixed values, that holds the objects themselves, for rows that stay in this process."""

from __future__ import annotations

from functools import cached_property
from operator import length_hint

from feedline.protocol import oddities
from feedline.protocol.dtypes import Array
from feedline.protocol.table import Form, Ragged, Selection, Table
from feedline.protocol.tree import samples, tabulate
from feedline.protocol.values import ATOMS, Sample

_SIZED_ROWS = 16


class Listed(Ragged):
    """Batches are slices of `values`. Whatever needs the bytes has them made."""

    def __init__(self, kind: str, values: list[Sample]) -> None:
        self.values, self._kind, self._offsets = values, kind, None

    @cached_property
    def _encoded(self) -> Ragged:
        if self._kind == "any":
            return Ragged.of_blobs(oddities.pack_each(self.values))
        return Ragged.of(tabulate(self.values, one_type=True).columns[0]) if self.values else Ragged.of_blobs([])

    @property
    def shapes(self) -> Array:  # type: ignore[override]
        return self._encoded.shapes

    @property
    def data(self) -> Array:  # type: ignore[override]
        return self._encoded.data

    @property
    def nbytes(self) -> int:
        """Judged by a few rows."""
        some = self.values[:: len(self.values) // _SIZED_ROWS + 1]
        return len(self.values) * (8 + sum(map(length_hint, some)) // max(1, len(some)))

    def select(self, rows: Selection) -> Ragged:
        return (
            Listed(self._kind, self.values[rows.start : rows.stop]) if isinstance(rows, range) else super().select(rows)
        )


def listed(atoms: list[Sample], types: set[type]) -> Table | None:
    """A table that holds `atoms` as they are, if their batches are lists. They have no other types than those."""
    if types == {str} or types == {bytes}:
        form = Form("str" if str in types else "bytes")
    elif type(None) in types and types <= ATOMS:
        form = Form("any")
    else:
        return None
    return Table(form, [Listed(form.kind, atoms)], len(atoms))


def values_of(leaf: Table) -> list[Sample]:
    """The rows of a table with one column."""
    column = leaf.columns[0]
    return column.values if isinstance(column, Listed) else list(samples(leaf))


def unpacked(table: Table) -> Table:
    """With each field of mixed rows as objects, so that it is decoded only once."""
    columns = [
        Listed(kind, values_of(Table(Form("any"), [column], table.rows))) if kind == "any" else column
        for kind, column in zip(table.form.leaves(), table.columns)
    ]
    return Table(table.form, columns, table.rows)
