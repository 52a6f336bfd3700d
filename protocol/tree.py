"""Samples to tables and back. Nothing is widened or refused here, so where chunks are cut never shows in a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import chain, repeat, starmap
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from feedline.protocol import oddities
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import ProtocolError, ShapeError, UsageError
from feedline.protocol.runs import arrow_for, as_arrow
from feedline.protocol.table import (
    CONTAINERS,
    LARGE_BLOB_BYTES,
    NO_ROWS,
    Allocator,
    Column,
    Form,
    Ragged,
    Scattered,
    Table,
)
from feedline.protocol.tensors import torch_converter
from feedline.protocol.values import (
    ATOMS,
    NUMBERS,
    Path,
    Sample,
    as_array,
    canonical,
    checked_key,
    field_name,
    kind_of,
    list_role,
    named_tuple,
    numbers_array,
)

Convert: TypeAlias = Callable[[Array], Any]
_UTF_8 = repeat("utf-8"), repeat("surrogatepass")  # As arguments for `map`.


def container_form(value: Sample, path: Path = ()) -> Form:
    """A container's form, as yet without children."""
    kind = kind_of(value)
    if kind == "dict":
        return Form("dict", keys=tuple(checked_key(key, path) for key in value))
    if kind == "named":
        return Form("named", keys=value._fields, name=type(value).__name__)
    return Form("tuple" if kind == "tuple" else "list")


def tabulate(values: Sequence[Sample], *, one_type: bool = False) -> Table:
    """Canonical samples as a table. `one_type` says that the caller has checked that."""
    if not values:
        return NO_ROWS
    table = _regular(values) if one_type or len(set(map(type, values))) == 1 else None
    if table is None and all(kind_of(value) == "array" for value in values):
        table = _arrays("array", list(map(np.asarray, values)))
    return table or Table(Form("any"), [Ragged.of_blobs(oddities.pack_each(values))], len(values))


def _regular(values: Sequence[Sample]) -> Table | None:
    first, rows = values[0], len(values)
    kind = kind_of(first)
    if kind == "python":
        with suppress(OverflowError):
            return Table(Form("python"), [np.fromiter(values, NUMBERS[type(first)], rows)], rows)
    elif kind == "str":
        return Table(Form("str"), [Ragged.of_blobs(list(map(str.encode, values, *_UTF_8)))], rows)
    elif kind == "bytes":
        return Table(Form("bytes"), [Ragged.of_blobs(values)], rows)
    elif kind == "array":
        if isinstance(first, np.generic) and first.dtype.kind in "biufc":
            return Table(Form("array"), [np.fromiter(values, first.dtype, rows)], rows)
        return _arrays("array", values if type(first) is np.ndarray else list(map(np.asarray, values)))
    elif kind == "tensor":
        return _arrays("tensor", list(map(as_array, values)))
    elif kind == "list":
        return _lists(values)
    elif kind == "dict":
        if all(value.keys() == first.keys() for value in values):
            children = [tabulate(list(map(itemgetter(key), values))) for key in first]
            return Table.nest(container_form(first), children, rows)
    elif kind != "none":
        return _fields(values)
    return None


def _fields(values: Sequence[Sample]) -> Table | None:
    if len(set(map(len, values))) > 1:
        return None
    return Table.nest(container_form(values[0]), [tabulate(field) for field in zip(*values)], len(values))


def _lists(values: Sequence[list[Any]]) -> Table | None:
    flat = list(chain.from_iterable(values))
    types = set(map(type, flat)) or {int}
    with suppress(OverflowError, ShapeError):
        if len(types) == 1 and types <= NUMBERS.keys():
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            column = Ragged(lengths[:, None], np.fromiter(flat, NUMBERS[types.pop()], len(flat)))
            return Table(Form("python"), [column.dense()], len(values))
        roles = set(map(list_role, values))
        if roles == {"python"}:
            return _arrays("python", list(map(numbers_array, values)))
        if roles == {"list"}:
            return _fields(values)
    return None


def _arrays(kind: Any, arrays: Sequence[Array]) -> Table | None:
    shapes = [array.shape for array in arrays]
    if len({array.dtype for array in arrays}) > 1 or len(set(map(len, shapes))) > 1:
        return None
    rows, axes = len(arrays), len(shapes[0])
    data = np.concatenate(arrays, axis=0 if axes == 1 else None)
    if shapes.count(shapes[0]) == rows:
        return Table(Form(kind), [data.reshape(rows, *shapes[0])], rows)
    sizes = np.fromiter(chain.from_iterable(shapes), np.int64, rows * axes).reshape(rows, axes)
    return Table(Form(kind), [Ragged(sizes, data)], rows)


def holds_columns(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict | tuple) or getattr(item, "ndim", 0) > 0 for item in items)


def holds_fields(items: list[Any], path: Path) -> bool:
    """Of a list in a user's batch. Like items could as well be samples, and fields would then be transposed."""
    if not holds_columns(items):
        return False
    if len(items) > 1 and len(set(map(_likeness, items))) == 1:
        where = field_name(path) if path else "the list"
        raise UsageError(
            f"can't tell whether the {len(items):,} like items of {where} are rows or fields. For rows, stack each "
            "field with np.stack, or give them one by one, to push or fl.indexed. For fields, use a tuple or a dict."
        )
    return True


def _likeness(item: Any) -> object:
    if isinstance(item, dict | tuple):
        return frozenset(item) if isinstance(item, dict) else len(item)
    return str(getattr(item, "dtype", "")), item.ndim


def from_columns(tree: Any, nests: Callable[[list[Any], Path], bool], path: Path = ()) -> Table:
    """Nested columns as a table that shares their memory. `nests` tells a list of columns from a column."""
    if isinstance(tree, Table):  # From a reader that holds its strings or lists end to end already.
        return tree
    kind = kind_of(tree)
    if kind == "foreign" and hasattr(tree, "columns"):  # A data frame.
        return from_columns({name: np.asarray(tree[name]) for name in tree.columns}, nests, path)
    if kind in CONTAINERS and (kind != "list" or nests(tree, path)):
        items = dict(tree.items() if kind == "dict" else enumerate(tree))
        children = {key: from_columns(item, nests, (*path, key)) for key, item in items.items()}
        lengths = {child.rows: key for key, child in children.items()}
        if len(lengths) != 1:
            found = ", ".join(f"{field_name((*path, key))} has {rows}" for rows, key in lengths.items())
            raise ShapeError(f"columns must have the same number of rows, but {found or 'there are no columns'}")
        return Table.nest(container_form(tree, path), list(children.values()), next(iter(lengths)))
    if kind == "foreign" or isinstance(tree, range):
        tree, kind = np.asarray(tree), "array"
    if kind == "array" and tree.dtype.names:
        return from_columns({name: tree[name] for name in tree.dtype.names}, nests, path)
    if kind == "list" or (kind == "array" and tree.ndim and tree.dtype.kind in "USTO"):
        return tabulate([canonical(item, path) for item in (tree if kind == "list" else tree.tolist())])
    if kind not in ("array", "tensor") or not tree.ndim:
        raise ShapeError(f"{field_name(path)} is a single {type(tree).__name__}, not an array or a list of rows")
    return Table(Form("tensor" if kind == "tensor" else "array"), [as_array(tree, path)], len(tree))


def concat(tables: Sequence[Table], empty: Allocator = np.empty) -> Table:
    tables = [table for table in tables if table.rows]
    if len(tables) <= 1:
        return tables[0] if tables else NO_ROWS
    form, rows = tables[0].form, sum(table.rows for table in tables)
    if form.kind in CONTAINERS and all(table.form == form for table in tables):
        leaves = [concat_columns(leaf, empty) for leaf in zip(*(table.columns for table in tables))]
        if len(columns := [leaf for leaf in leaves if leaf is not None]) == len(leaves):
            return Table(form, columns, rows)
    if len({(t.form.kind, t.form.keys, t.form.name, len(t.form.children)) for t in tables}) == 1:
        if form.kind in CONTAINERS:
            fields = zip(*(table.children() for table in tables))
            return Table.nest(form, [concat(field, empty) for field in fields], rows)
        if (column := concat_columns([table.columns[0] for table in tables], empty)) is not None:
            return Table(form, [column], rows)
    return tabulate([sample for table in tables for sample in samples(table)])


def concat_columns(columns: Sequence[Column], empty: Allocator = np.empty) -> Column | None:
    """One column, or None if their dtypes or numbers of axes differ."""
    dense = [column for column in columns if not isinstance(column, Ragged)]
    if len(dense) == len(columns) and len({(column.dtype, column.shape[1:]) for column in dense}) == 1:
        return _joined(dense, empty)
    scattered = [column for column in columns if isinstance(column, Scattered)]
    if len(scattered) == len(columns):
        blobs = [blob for column in scattered for blob in column.blobs]
        return Scattered(np.concatenate([column.shapes for column in scattered]), blobs)
    parts = list(map(Ragged.of, columns))
    if len({(part.data.dtype, part.shapes.shape[1]) for part in parts}) > 1:
        return None
    return Ragged(np.concatenate([part.shapes for part in parts]), _joined([part.data for part in parts], empty))


def _joined(arrays: list[Array], empty: Allocator) -> Array:
    return np.concatenate(arrays, out=empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))


def nested(form: Form, fields: list[Iterator[Any]], count: int) -> Iterator[Any]:
    """`count` containers like `form`, each with the next item of every field."""
    rows: Iterator[tuple[Any, ...]] = zip(*fields) if fields else repeat((), count)
    if form.kind == "dict":
        return map(dict, map(zip, repeat(form.keys), rows))
    if form.kind == "named":
        return starmap(named_tuple(form.name, form.keys), rows)
    return map(list, rows) if form.kind == "list" else rows


def samples(table: Table, convert: Convert | None = None) -> Iterator[Sample]:
    """Each row as a private sample. Arrays and tensors go through `convert`, or else come back as they were."""
    kind = table.form.kind
    if kind in CONTAINERS:
        return nested(table.form, [samples(child, convert) for child in table.children()], table.rows)
    column = table.columns[0]
    if kind == "any":
        values = oddities.unpack_each(Ragged.of(column).data.tobytes(), table.rows)
        return iter(values) if convert is None else (converted(value, convert) for value in values)
    if kind in ("str", "bytes"):
        return iter(strings(kind, Ragged.of(column), 0, table.rows))
    if kind == "python":
        return map(np.ndarray.tolist, column.rows()) if isinstance(column, Ragged) else iter(column.tolist())
    rows: Iterator[Any]
    if isinstance(column, Ragged):
        rows = map(np.ndarray.copy, column.rows())
    else:
        rows = map(np.ndarray.copy, column) if column.ndim > 1 else iter(column)
    convert = convert or (torch_converter() if kind == "tensor" else None)
    return map(convert, rows) if convert else rows


def strings(kind: str, column: Ragged, start: int, stop: int) -> list[Any]:
    """Those rows of a "str" or "bytes" column."""
    offsets = column.offsets[start : stop + 1]
    if offsets[-1] - offsets[0] > LARGE_BLOB_BYTES * (stop - start):
        blobs = list(map(_blob, column.select(range(start, stop)).flat_rows()))
        return _texts(blobs) if kind == "str" else blobs
    if kind == "str" and (pa := arrow_for(column.data, stop - start)):
        with suppress(pa.ArrowException):  # It refuses lone surrogates.
            texts: list[str] = as_arrow(pa.large_string(), column.data, offsets).to_numpy(zero_copy_only=False).tolist()
            return texts
    joined = BytesIO(column.data[offsets[0] : offsets[-1]].tobytes())
    blobs = list(map(joined.read, np.diff(offsets).tolist()))
    return _texts(blobs) if kind == "str" else blobs


def _blob(row: Array) -> bytes:
    """With no copy, if the row is a view of a whole byte string."""
    base: Any = row.base
    return base if type(base) is bytes and len(base) == len(row) else row.tobytes()


def _texts(blobs: list[bytes]) -> list[str]:
    with suppress(UnicodeDecodeError):  # Quicker with no arguments.
        return list(map(bytes.decode, blobs))
    try:
        return list(map(bytes.decode, blobs, *_UTF_8))
    except UnicodeDecodeError:
        raise ProtocolError("a damaged string") from None


def converted(value: Any, convert: Convert) -> Any:
    """`value` with each array and tensor in it put through `convert`."""
    if type(value) is list and ATOMS.issuperset(map(type, value)):
        return value
    kind = kind_of(value)
    if kind in ("array", "tensor"):
        array = as_array(value)
        return convert(array if array.ndim else array[()])  # A number, as a row of a plain column is.
    if kind == "dict":
        return {key: converted(item, convert) for key, item in value.items()}
    if kind in CONTAINERS:
        items = [converted(item, convert) for item in value]
        return type(value)(*items) if kind == "named" else type(value)(items)
    return value
