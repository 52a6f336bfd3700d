"""How user functions are called, the same over indexed rows and within tasks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from feedline.protocol.batch import AS_LISTS, batches
from feedline.protocol.errors import ShapeError, UsageError
from feedline.protocol.table import CONTAINERS, Form, Table
from feedline.protocol.text import a_type
from feedline.protocol.tree import from_columns, holds_columns
from feedline.protocol.values import Path, Sample, kind_of


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", type(fn).__name__))


def checked_samples(result: Iterable[Sample], step: str) -> Iterable[Sample]:
    """Refuses one sample in place of many: a dict would give its keys as rows, and a string its letters."""
    if kind_of(result) in ("none", "dict", "str", "bytes", "python"):
        raise UsageError(f"{step}'s function returned {a_type(result)}. Yield samples, or return a list of them.")
    return result


def on_field(fn: Callable[[Any], Any], field: Any) -> Callable[[Sample], Sample]:
    """`fn` as a function of the whole sample."""
    if field is None:
        return fn

    def call(sample: Sample) -> Sample:
        changed: Any
        kind = kind_of(sample)
        key = sample._fields.index(field) if kind == "named" and field in sample._fields else field
        if kind == "dict" and key in sample:
            changed = copy.copy(sample) if isinstance(sample, dict) else dict(sample)
        elif kind in ("tuple", "named", "list") and isinstance(key, int) and -len(sample) <= key < len(sample):
            changed = list(sample)
        else:
            fields = list(sample if kind == "dict" else range(len(sample))) if kind in CONTAINERS else "no fields"
            raise UsageError(f"map(field={field!r}): the sample is {a_type(sample)} with {fields}")
        changed[key] = fn(sample[key])
        return sample._make(changed) if kind == "named" else tuple(changed) if kind == "tuple" else changed

    return call


def reader_columns(tree: Any) -> Table:
    return from_columns(tree, lambda items, path: False)


def map_columns(fn: Callable[[Any], Any], table: Table) -> Table:
    """Call a vectorised function on a private table. Rows of differing shapes reach it as a list."""

    def nests(items: list[Any], path: Path) -> bool:
        if not holds_columns(items):
            return False
        could_be_rows = len(items) == table.rows
        fits = all(kind_of(item) not in ("array", "tensor") or item.shape[:1] == (table.rows,) for item in items)
        return not could_be_rows or (fits and _kind_at(table.form, path) in ("list", "tuple"))

    result = from_columns(fn(next(batches(table, (0, table.rows), AS_LISTS, share=True))), nests)
    if result.rows != table.rows:
        raise ShapeError(
            f"map_batches({name_of(fn)}) was given {table.rows} rows and returned {result.rows}. "
            "To change the number of rows, use filter, flat_map or apply."
        )
    return result.copy()  # `fn` may reuse its arrays.


def _kind_at(form: Form, path: Path) -> str | None:
    for key in path:
        child = dict(zip(form.keys or range(len(form.children)), form.children)).get(key)
        if child is None:
            return None
        form = child
    return form.kind
