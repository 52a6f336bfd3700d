"""A table to batches: stacking, padding, and saying why rows won't stack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feedline.protocol.dtypes import Array, Dtype, bytes_of, travels
from feedline.protocol.errors import ShapeError
from feedline.protocol.limits import KIB
from feedline.protocol.listed import Listed, unpacked, values_of
from feedline.protocol.table import CONTAINERS, LARGE_BLOB_BYTES, WIDE_ROW, Form, Ragged, Table
from feedline.protocol.tensors import torch_converter
from feedline.protocol.text import a_type
from feedline.protocol.tree import Convert, converted, nested, strings, tabulate
from feedline.protocol.values import (
    Path,
    Sample,
    as_array,
    canonical,
    field_name,
    holds_tensor,
    kind_of,
    list_role,
    numbers_array,
    widened,
)

_DTYPE, _AXES = attrgetter("dtype"), attrgetter("ndim")
AS_LISTS = object()  # In place of a padding value: rows of differing shapes become a list.
# Smaller batches are copies, so that keeping one, as people keep labels, doesn't keep its whole block.
_VIEW_BYTES = 256 * KIB


class RowsDisagree(ShapeError):
    """`row` of the table differs from the rows before it in its batch."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem

    def __str__(self) -> str:
        return self.about(f"row {self.row}")

    def about(self, row_name: str) -> str:
        return f"can't stack a batch: in {row_name}, {self.problem}"


class _Stacking(Struct, frozen=True):
    bounds: Sequence[int]
    pad: Any
    convert: Convert | None
    share: bool
    path: Path = ()
    first_row: int = 0

    def step(self, start: int, stop: int) -> _Stacking:
        """For a table of just these rows, which has others' rows beside it in memory."""
        return replace(self, bounds=(0, stop - start), share=False, first_row=self.first_row + start)

    def disagree(self, row: int, problem: str) -> NoReturn:
        raise RowsDisagree(self.first_row + row, f"{field_name(self.path)} {problem}")


def batches(
    table: Table, bounds: Sequence[int], pad: Any = None, convert: Convert | None = None, *, share: bool = False
) -> Iterator[Any]:
    """A batch for the rows between each two `bounds`. With `share` the table is given away, and may be viewed."""
    how = _Stacking(bounds, pad, convert or _tensor_convert(table), share)
    if "any" in table.form.leaves():
        table = unpacked(table)
        if not how.convert and _hides_tensors(table):  # A tensor in one batch doesn't make tensors of the others.
            steps = ((table.select(range(a, b)), how.step(a, b)) for a, b in pairwise(bounds))
            return (next(_stack(rows, replace(step, convert=default_convert(rows)))) for rows, step in steps)
    return _stack(table, how)


def collate(rows: Sequence[Sample], pad: Any = None) -> Any:
    if are_tokens(rows, pad):  # With no table in between.
        return padded_bytes(list(map(np.ndarray.tobytes, rows)), rows[0].dtype, pad)
    table = tabulate(rows if _are_arrays(rows) else list(map(canonical, rows)))
    return next(batches(table, (0, len(rows)), pad, share=True))


def _are_arrays(rows: Sequence[Sample]) -> bool:
    return set(map(type, rows)) == {np.ndarray} and len(set(map(_DTYPE, rows))) == 1 and travels(rows[0].dtype)


def are_tokens(rows: Sequence[Sample], pad: Any) -> bool:
    """Whether they are arrays with one axis and one dtype, to be padded with a number."""
    return isinstance(pad, int | float) and _are_arrays(rows) and set(map(_AXES, rows)) == {1}


def padded_bytes(rows: list[Any], dtype: Dtype, pad: Any, path: Path = ()) -> Array:
    """A batch from the bytes of rows with one axis, in one pass."""
    sizes = list(map(len, rows))
    width, parts = max(sizes), rows
    if (gap := width - min(sizes)) > 0:
        value = _pad_value(pad, dtype, path)
        padding: Any = np.full(gap // dtype.itemsize, value, dtype).tobytes() if value else bytes(gap)
        if gap > LARGE_BLOB_BYTES:
            padding = memoryview(padding)
        parts = rows * 2
        parts[::2], parts[1::2] = rows, [padding[: width - size] for size in sizes]
    return np.frombuffer(bytearray().join(parts), dtype).reshape(len(rows), width // dtype.itemsize)


def default_convert(table: Table) -> Convert | None:
    return _tensor_convert(table) or (torch_converter() if _hides_tensors(table) else None)


def _tensor_convert(table: Table) -> Convert | None:
    return torch_converter() if "tensor" in table.form.leaves() else None


def _hides_tensors(table: Table) -> bool:
    """In fields whose rows are of several kinds."""
    odd = (column for kind, column in zip(table.form.leaves(), table.columns) if kind == "any")
    return any(holds_tensor(values_of(Table(Form("any"), [column], table.rows))) for column in odd)


def _stack(table: Table, how: _Stacking) -> Iterator[Any]:
    form, steps = table.form, pairwise(how.bounds)
    if form.kind in CONTAINERS:
        keys = form.keys or range(len(form.children))
        fields = [
            _stack(child, _Stacking(how.bounds, pad, how.convert, how.share, (*how.path, key), how.first_row))
            for child, key, pad in zip(table.children(), keys, _pads(how, keys))
        ]
        return nested(form, fields, len(how.bounds) - 1)
    if form.kind in ("str", "bytes"):
        blobs = Ragged.of(table.columns[0])
        if isinstance(blobs, Listed):
            return (blobs.values[a:b] for a, b in steps)
        return (strings(form.kind, blobs, a, b) for a, b in steps)
    if form.kind == "any":
        values = values_of(table)
        return (_stack_any(values[a:b], how.step(a, b)) for a, b in steps)
    column = table.columns[0]
    arrays: Iterator[Any]
    if isinstance(column, Ragged):
        arrays = _stack_ragged(column, how)
    else:
        arrays = map(column.__getitem__, map(slice, how.bounds, how.bounds[1:]))
        batch_bytes = column[how.bounds[0] : how.bounds[1]].nbytes
        if not (how.share and (batch_bytes == column.nbytes or batch_bytes >= _VIEW_BYTES)):
            arrays = map(np.ndarray.copy, arrays)
    if form.kind == "python" and (isinstance(column, Ragged) or not column.size):
        # Empty lists have no dtype of their own, and must not take one from rows outside their batch.
        arrays = (a if isinstance(a, list) or a.size else a.astype(np.int64) for a in arrays)
    if how.convert is None:
        return arrays
    return (converted(a, how.convert) for a in arrays) if how.pad is AS_LISTS else map(how.convert, arrays)


def _pads(how: _Stacking, keys: Sequence[Any]) -> list[Any]:
    pad = how.pad
    if isinstance(pad, dict) and pad.keys() <= set(keys):
        return [pad.get(key) for key in keys]
    if isinstance(pad, list | tuple) and len(pad) == len(keys):
        return list(pad)
    if isinstance(pad, dict | list | tuple):
        raise ShapeError(f"pad={pad!r} doesn't fit {field_name(how.path)}, whose fields are {list(keys)}")
    return [pad] * len(keys)


def _stack_ragged(column: Ragged, how: _Stacking) -> Iterator[Any]:
    shapes = column.shapes
    inner = shapes[0, 1:].tolist()
    if how.pad is None or how.pad is AS_LISTS or (shapes[:, 1:] != inner).any() or 0 in inner:
        steps = pairwise(how.bounds)
        return (_stack_shapes(column.select(range(start, stop)), start, how) for start, stop in steps)
    batches = _pad_first_axis(column, how)
    return (batch.reshape(len(batch), -1, *inner) for batch in batches) if inner else batches


def _pad_first_axis(column: Ragged, how: _Stacking) -> Iterator[Array]:
    """Each row flat. Tokens and frames are the common case, so they get as few NumPy calls as will do."""
    data, starts, stops = column.located()
    sizes = column.shapes.prod(axis=1, keepdims=True)
    lengths, source, item = sizes[:, 0].tolist(), bytes_of(data).data, data.itemsize
    for first, stop in pairwise(how.bounds):
        width = max(lengths[first:stop])
        if width < WIDE_ROW:
            pad = _pad_value(how.pad, data.dtype, how.path) if min(lengths[first:stop]) < width else 0
            batch = np.full((stop - first, width), pad, data.dtype)
            batch[np.arange(width) < sizes[first:stop]] = column.select(range(first, stop)).data
            yield batch
        else:
            rows = [source[a * item : b * item] for a, b in zip(starts[first:stop], stops[first:stop])]
            yield padded_bytes(rows, data.dtype, how.pad, how.path)


def _stack_shapes(rows: Ragged, start: int, how: _Stacking) -> Any:
    shapes, data = rows.shapes, rows.data
    widest = shapes.max(axis=0)
    batch_shape = (len(shapes), *widest.tolist())
    if (shapes == widest).all():
        return data.reshape(batch_shape).copy()
    if how.pad is AS_LISTS:
        return [row.copy() for row in rows.rows()]
    if how.pad is None:
        odd = int((shapes != shapes[0]).any(axis=1).argmax())
        how.disagree(
            start + odd,
            f"has shape {tuple(shapes[odd].tolist())}, but the rows before it have {tuple(shapes[0].tolist())}. "
            "Give the loader a collate_fn, or in a pipeline pad them with .batch(size, pad=0) or group them by "
            "length with .bucket(...).",
        )
    batch = np.full(batch_shape, _pad_value(how.pad, data.dtype, how.path), data.dtype)
    for padded, row in zip(batch, rows.rows()):
        padded[tuple(map(slice, row.shape))] = row
    return batch


def _pad_value(pad: Any, dtype: Dtype, path: Path) -> Any:
    if isinstance(pad, int | float):
        if dtype.kind not in "biu":
            return pad
        bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
        lowest = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
        if lowest <= pad < lowest + 2**bits and pad == int(pad):
            return pad
    raise ShapeError(f"can't pad {field_name(path)} with {pad!r}: it has dtype {dtype}")


def _role(value: Sample) -> str:
    role = list_role(value) if type(value) is list else kind_of(value)
    return "array" if role in ("python", "tensor") else role


def _stack_any(rows: list[Sample], how: _Stacking) -> Any:
    """One batch of a field whose rows differ within the table, and may yet agree here."""
    if type(None) in map(type, rows):
        return converted(rows, how.convert) if how.convert else rows
    rows = list(map(canonical, rows))
    table = tabulate(rows)
    return _stack_odd(rows, how) if table.form.kind == "any" else next(_stack(table, how))


def _stack_odd(rows: list[Sample], how: _Stacking) -> Any:
    """One batch of a field whose rows differ in type, dtype or nesting."""
    roles = list(map(_role, rows))
    if "whole" in roles or set(roles) <= {"str", "bytes"}:
        return converted(rows, how.convert) if how.convert else rows
    if set(roles) == {"array"}:
        python = [kind_of(row) in ("python", "list") for row in rows]
        arrays = [numbers_array(row, how.path) if plain else as_array(row) for row, plain in zip(rows, python)]
        table = tabulate(widened(arrays, how.path))
        if table.form.kind != "any":
            tensors = any(kind_of(row) == "tensor" for row in rows)
            return next(_stack(table, replace(how, convert=how.convert or (torch_converter() if tensors else None))))
    if how.pad is AS_LISTS:
        return rows
    first = rows[0]
    odd = next((index for index, row in enumerate(rows) if _outline(row) != _outline(first)), 0)
    if roles[0] == roles[odd] == "dict":
        key = next(key for key in (*rows[odd], *first) if (key in first) != (key in rows[odd]))
        has, others = ("has", "lack") if key in rows[odd] else ("lacks", "have")
        how.disagree(odd, f"{has} the key {key!r}, which the rows before it {others}. Use None for a missing value.")
    how.disagree(odd, f"is {_outline(rows[odd])}, but in the rows before it is {_outline(first)}. Give a collate_fn.")


def _outline(value: Sample) -> str:
    role = _role(value)
    if role == "array":
        return f"a {np.ndim(value)}-d array" if np.ndim(value) else "a number"
    if role == "dict":
        return f"a dict of {sorted(value, key=repr)}"
    return a_type(value) + (f" of {len(value)}" if role in CONTAINERS else "")
