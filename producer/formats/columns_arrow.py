"""Turn Arrow arrays into columns of samples. What a row becomes follows from its type and its own values alone."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns import Selection, rows_of
from feedline.protocol.errors import UsageError
from feedline.protocol.extras import need
from feedline.protocol.table import Form, Ragged, Table

# JSON values of no one type are kept as text, in a struct with this one field.
AS_JSON = "feedline:json"


def arrow(part: str = "") -> Any:
    return need(f"pyarrow.{part}" if part else "pyarrow", "formats")


def arrow_types(types: Mapping[str, Any] | None) -> dict[str, Any]:
    """A reader's `types` argument, such as {"zip": str, "price": "float32"}, as Arrow's types."""
    try:
        return {name: arrow().from_numpy_dtype(np.dtype(kind)) for name, kind in dict(types or {}).items()}
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(f"types must give str or a NumPy dtype for each column name: {error}") from None


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """The dtype for an Arrow type whose values are single numbers or times."""
    types = arrow().types
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_time(kind) or types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}") if types.is_floating(kind) or types.is_integer(kind) else None


def is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def numbers_of(array: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The values, perhaps read-only, with anything at all in the place of a null."""
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False))
    width = array.type.byte_width
    stored = dtype if width == dtype.itemsize else np.dtype(np.int32)
    return np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width).astype(dtype, copy=False)


def nulls_of(array: Any) -> NDArray[np.bool_] | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def offsets_of(strings: Any) -> NDArray[Any]:
    """Where each starts in the array's data, and where the last one ends."""
    is_large = strings.type in (arrow().large_string(), arrow().large_binary())
    offsets = np.frombuffer(strings.buffers()[1], np.int64 if is_large else np.int32, strings.offset + len(strings) + 1)
    return offsets[strings.offset :]


def whole(column: Any) -> Any:
    """A table's column as one array."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_column(name: str, array: Any, selection: Selection) -> Any:
    """An array, a list or a Table, with an item for each row; for a struct, a dict of those."""
    pa, kind = arrow(), array.type
    if (dtype := dtype_of(kind)) is not None:
        return selection.numbers(name, numbers_of(array, dtype).copy(), nulls_of(array))
    if pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), array.flatten()))
        if list(fields) == [AS_JSON]:
            values = json.loads(f"[{','.join(fields[AS_JSON].fill_null('null').to_pylist())}]")
            return _filled(name, values, array, selection, ())
        return {key: to_column(f"{name}.{key}", field, selection) for key, field in fields.items()}
    if isinstance(kind, pa.FixedShapeTensorType):
        rows = to_column(name, array.storage, selection)
        axes = kind.permutation or range(len(kind.shape))
        if isinstance(rows, np.ndarray):
            return rows.reshape(len(rows), *kind.shape).transpose(0, *(axis + 1 for axis in axes))
        return [None if row is None else np.reshape(row, kind.shape).transpose(axes) for row in rows]
    if is_list(kind):
        return _lists(name, array, selection)
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if len(array) and not array.null_count and (is_text or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)):
        # Arrow's layout is a chunk's, so no Python string is made before the trainer.
        ends, data = offsets_of(array), np.frombuffer(array.buffers()[2], np.uint8)
        return _ragged("str" if is_text else "bytes", np.diff(ends), data[ends[0] : ends[-1]])
    kinds = object if pa.types.is_null(kind) else str if is_text else bytes
    return _filled(name, array.to_numpy(zero_copy_only=False).tolist(), array, selection, kinds)


def _ragged(kind: Any, lengths: NDArray[Any], values: NDArray[Any]) -> Table:
    return Table(Form(kind), [Ragged(lengths.astype(np.int64, copy=False)[:, None], values)], len(lengths))


def _filled(name: str, items: list[Any], array: Any, selection: Selection, kinds: Any) -> list[Any]:
    missing = nulls_of(array)
    return items if missing is None else selection.objects(name, items, missing, kinds)


def _lists(name: str, array: Any, selection: Selection) -> Any:
    lengths = arrow("compute").list_value_length(array).fill_null(0).to_numpy()
    flat = array.flatten()
    items = to_column(name, flat, selection)
    if isinstance(items, np.ndarray) and len(items) and (lengths == lengths[0]).all():
        return items.reshape(len(array), lengths[0], *items.shape[1:])
    if isinstance(items, np.ndarray) and items.ndim == 1 and len(array) and not array.null_count:
        return _ragged("array", lengths, items)
    if isinstance(items, dict | Table):
        items = rows_of(items, len(flat))
    ends = np.cumsum(lengths).tolist()
    rows: list[Any] = [items[start:end] for start, end in zip([0, *ends], ends)]
    if (empty := _empty_row(array.type)) is not None:
        if isinstance(items, list):
            rows = [_stacked(row) for row in rows]
        for at in np.flatnonzero(lengths == 0).tolist():
            rows[at] = empty.copy()
    if (missing := nulls_of(array)) is not None:
        for at in np.flatnonzero(missing).tolist():
            rows[at] = None
    return rows


def _empty_row(kind: Any) -> NDArray[Any] | None:
    """What an empty list becomes, if the innermost values are numbers."""
    shape = []
    while is_list(kind):
        shape.append(getattr(kind, "list_size", 0))
        kind = kind.value_type
    dtype = dtype_of(kind)
    return None if dtype is None else np.empty((0, *shape[1:]), dtype)


def _stacked(items: list[Any]) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return np.array(items) if len(shapes) == 1 and None not in shapes else items
