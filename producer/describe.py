"""A pipeline's fields, dtypes, shapes and statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from feedline.protocol.table import CONTAINERS, Ragged, Table
from feedline.protocol.tree import samples, tabulate
from feedline.protocol.values import Path, canonical


@dataclass
class Field:
    name: str
    dtype: str = ""  # Several are joined by " | ".
    shape: tuple[int | None, ...] | None = None  # None for an axis that varies.
    missing: int = 0  # Rows that hold None, and values that are NaN or infinite.
    count: int = 0  # The values behind the statistics.
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    _squares: float = field(default=0.0, repr=False)

    @property
    def std(self) -> float:
        return math.sqrt(self._squares / self.count) if self.count else math.nan

    def add(self, leaf: Table) -> None:
        column = Ragged.of(leaf.columns[0])
        text = leaf.form.kind in ("str", "bytes")
        dtype = leaf.form.kind if text else column.data.dtype.name
        self.dtype = " | ".join(sorted({*filter(None, self.dtype.split(" | ")), dtype}))
        shape = () if text else tuple(int(axis[0]) if (axis == axis[0]).all() else None for axis in column.shapes.T)
        self.shape = tuple(a if a == b else None for a, b in zip(shape, shape if self.shape is None else self.shape))
        if text or column.data.dtype.kind in "cmM":
            return
        values = column.data.astype(np.float64)
        values = values[np.isfinite(values)]
        self.missing += len(column.data) - len(values)
        if len(values):
            total, shift = self.count + len(values), float(values.mean()) - self.mean
            self._squares += float(values.var()) * len(values) + shift**2 * self.count * len(values) / total
            self.mean += shift * len(values) / total
            self.count, self.min, self.max = (
                total,
                min(self.min, float(values.min())),
                max(self.max, float(values.max())),
            )


@dataclass
class Description:
    rows: int | None  # In an epoch, if known.
    rows_seen: int
    fields: dict[str, Field]

    def __repr__(self) -> str:
        lines = [["field", "dtype", "shape", "min", "max", "mean", "std", "missing"]]
        for one in self.fields.values():
            numbers = [f"{value:.4g}" if one.count else "" for value in (one.min, one.max, one.mean, one.std)]
            name = one.name if one.name.isprintable() else ascii(one.name)
            lines.append([name, one.dtype, str(one.shape or ()), *numbers, str(one.missing or "")])
        widths = [max(map(len, column)) for column in zip(*lines)]
        table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return f"{self.rows_seen} rows of {'an unknown number' if self.rows is None else self.rows}\n{table}"


def describe(tables: Iterable[Table], rows: int | None) -> Description:
    description = Description(rows, 0, {})
    for table in tables:
        description.rows_seen += table.rows
        for path, leaf in _leaves(table, ()) if table.rows else ():
            name = ".".join(map(str, path)) or "sample"
            one = description.fields.setdefault(name, Field(name))
            if leaf is None:
                one.missing += 1
            elif leaf.form.kind == "any":
                one.dtype = "object"
            else:
                one.add(leaf)
    return description


def _leaves(table: Table, path: Path) -> Iterator[tuple[Path, Table | None]]:
    if table.form.kind in CONTAINERS:
        for key, child in zip(table.form.keys or range(len(table.form.children)), table.children()):
            yield from _leaves(child, (*path, key))
    elif table.form.kind != "any":
        yield path, table
    else:
        for sample in samples(table):
            row = None if sample is None else tabulate([canonical(sample)])
            yield from [(path, row)] if row is None or row.form.kind == "any" else _leaves(row, path)
