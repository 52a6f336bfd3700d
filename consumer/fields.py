"""A replay table's fields: samples and batches to its flat columns, or a refusal that names the field."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from feedline.protocol.chunk import Layout, decode_layout, encode_layout
from feedline.protocol.dtypes import Array, Dtype, named
from feedline.protocol.errors import ShapeError
from feedline.protocol.table import CONTAINERS, Form, Ragged, Table
from feedline.protocol.text import a_type
from feedline.protocol.tree import holds_fields
from feedline.protocol.values import NUMBERS, Path, Sample, as_array, field_name, kind_of, numbers_array

_Collect: TypeAlias = Callable[[Any, list[Any]], None]
_FITS = {np.dtype(dtype): cls for cls, dtype in NUMBERS.items() if cls is not int}


def declared(table: Table) -> bytes:
    """The fields of a table that holds such rows."""
    _check_dense(table, ())
    if not table.columns:
        raise ShapeError("a table's rows need at least one field")
    return encode_layout(Layout.of(table.select(range(0))))


def _check_dense(table: Table, path: Path) -> None:
    if table.form.kind in CONTAINERS:
        for key, child in zip(table.form.keys or range(len(table.form.children)), table.children()):
            _check_dense(child, (*path, key))
    elif isinstance(table.columns[0], Ragged):
        raise ShapeError(
            f"{field_name(path)} holds text, None or rows that differ, and a table's fields are numbers and arrays of "
            "one shape and dtype. Encode and pad it, or push it through a Writer."
        )


class Fields:
    def __init__(self, encoded: bytes) -> None:
        layout = decode_layout(encoded)
        self.encoded, self.form = encoded, layout.form
        self.shapes = [(buffer.shape[1:], named(buffer.dtype)) for buffer in layout.buffers()]
        self.row_bytes = sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.shapes)
        self._of_sample, self._of_batch = (self._collector(self.form, (), iter(self.shapes), leaf) for leaf in _LEAVES)

    def of_sample(self, sample: Sample) -> list[Any]:
        """Each leaf, checked, and not yet copied."""
        leaves: list[Any] = []
        self._of_sample(sample, leaves)
        return leaves

    def of_batch(self, batch: Any) -> list[Array]:
        columns: list[Array] = []
        self._of_batch(batch, columns)
        if len(lengths := set(map(len, columns))) > 1:
            raise ShapeError(f"a batch's fields must have the same number of rows, but they have {sorted(lengths)}")
        return columns

    def _collector(self, form: Form, path: Path, shapes: Any, leaf: Callable[..., _Collect]) -> _Collect:
        if form.kind not in CONTAINERS:
            return leaf(path, *next(shapes))
        keys = form.keys if form.kind == "dict" else range(len(form.children))
        names = form.keys or keys
        children = [
            (key, self._collector(child, (*path, name), shapes, leaf))
            for key, name, child in zip(keys, names, form.children)
        ]
        key_set = set(keys)

        def of_dict(value: Any, leaves: list[Any]) -> None:
            if not (type(value) is dict or isinstance(value, Mapping)) or value.keys() != key_set:
                found = f"has {list(value)}" if isinstance(value, Mapping) else f"is {a_type(value)}"
                raise ShapeError(f"{field_name(path)} {found}, but in the table it is a dict of {list(keys)}")
            for key, collect in children:
                collect(value[key], leaves)

        def of_sequence(value: Any, leaves: list[Any]) -> None:
            if type(value) is list and leaf is _batch_leaf and form.kind != "list":
                holds_fields(value, path)
            fits = isinstance(value, tuple | list) and len(value) == len(children)
            if not fits or getattr(value, "_fields", form.keys) != (form.keys or getattr(value, "_fields", ())):
                found = a_type(value) + (f" of {len(value)}" if isinstance(value, tuple | list) else "")
                raise ShapeError(f"{field_name(path)} is {found}, but in the table it has the fields {list(names)}")
            for key, collect in children:
                collect(value[key], leaves)

        return of_dict if form.kind == "dict" else of_sequence


def _checked(value: Any, path: Path, shape: tuple[int, ...], dtype: Dtype, axes: int) -> Array:
    """`axes` is 1 for a batch's column, and 0 for a sample's leaf."""
    kind = kind_of(value)
    if kind in ("python", "list") and _only_python(value):
        array = numbers_array(value, path)
        if array.dtype == np.int64 and dtype == np.float64 and np.abs(array.astype(dtype)).max(initial=0) < 2**53:
            array = array.astype(dtype)  # A reward of 0 among those of 0.5.
    elif kind in ("array", "tensor", "image", "foreign", "list"):
        array = as_array(value, path)
    else:
        raise ShapeError(f"{field_name(path)} is {a_type(value)}, but in the table it holds {dtype}")
    if array.ndim < axes or array.shape[axes:] != shape or array.dtype != dtype:
        wanted = f"rows of shape {shape}" if axes else f"shape {shape}"
        raise ShapeError(
            f"{field_name(path)} has shape {array.shape} and dtype {array.dtype}, but the table has {wanted} and dtype "
            f"{dtype}, as its first push had"
        )
    return array


def _only_python(value: Any) -> bool:
    return all(map(_only_python, value)) if type(value) is list else type(value) in NUMBERS


def _sample_leaf(path: Path, shape: tuple[int, ...], dtype: Dtype) -> _Collect:
    scalars = set() if shape or dtype.kind in "mM" else {dtype.type, _FITS.get(dtype)}
    takes_int = dtype == np.int64 and not shape

    def collect(value: Any, leaves: list[Any]) -> None:
        cls = type(value)
        if cls is np.ndarray:
            fits = value.shape == shape and value.dtype == dtype
        else:
            fits = cls in scalars or (cls is int and takes_int and -(2**63) <= value < 2**63)
        leaves.append(value if fits else _checked(value, path, shape, dtype, 0))

    return collect


def _batch_leaf(path: Path, shape: tuple[int, ...], dtype: Dtype) -> _Collect:
    return lambda value, columns: columns.append(_checked(value, path, shape, dtype, 1))


_LEAVES = (_sample_leaf, _batch_leaf)
