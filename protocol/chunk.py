"""A table in one buffer, and checked views of it."""

from __future__ import annotations

import math
import struct
from operator import itemgetter
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from feedline.protocol.dtypes import Array, Dtype, name_of, named
from feedline.protocol.errors import FeedlineError, ProtocolError
from feedline.protocol.limits import MAX_MESSAGE_BYTES, MAX_NESTING
from feedline.protocol.table import CONTAINERS, Column, Form, Ragged, Scattered, Table
from feedline.protocol.values import named_tuple

ALIGNMENT = 64
_WHERE_LAYOUT = struct.Struct("<8xQQ")  # After the arena's stamp: the layout's offset and size.
_Size = Annotated[int, Meta(ge=0, le=2**48)]


class Buffer(Struct, array_like=True):
    dtype: str
    shape: Annotated[tuple[_Size, ...], Meta(min_length=1, max_length=32)]
    offset: _Size = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * named(self.dtype).itemsize


class Layout(Struct, array_like=True):
    """All about a table but its bytes."""

    form: Form
    rows: _Size
    columns: list[list[Buffer]]  # One buffer for a dense column. For a ragged one, its shapes and its data.

    @classmethod
    def of(cls, table: Table) -> Layout:
        parts = ((c.shapes, c.data) if isinstance(c, Ragged) else (c,) for c in table.columns)
        columns = [[Buffer(name_of(array.dtype) or "", array.shape) for array in part] for part in parts]
        return cls(table.form, table.rows, columns)

    def buffers(self) -> list[Buffer]:
        return [buffer for column in self.columns for buffer in column]


encode_layout = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Layout).decode


def decode_layout(data: bytes) -> Layout:
    try:
        layout = _decode(data)
    except Exception as error:
        raise ProtocolError(f"a damaged chunk layout: {error}") from None
    _check_form(layout.form, 0)
    dense_or_ragged = all(
        column[0].shape[0] == layout.rows
        and (len(column) == 1 or (column[0].dtype, len(column[0].shape), len(column[1].shape)) == ("int64", 2, 1))
        for column in layout.columns
        if len(column) in (1, 2)
    )
    counts = {len(column) for column in layout.columns}
    if not dense_or_ragged or not counts <= {1, 2} or len(layout.columns) != len(layout.form.leaves()):
        raise ProtocolError("a damaged chunk layout: its columns don't fit its form")
    return layout


def _check_form(form: Form, depth: int) -> None:
    keys = len(form.children) if form.kind in ("dict", "named") else 0
    one_key_each = len(form.keys) == len(set(form.keys)) == keys
    if depth > MAX_NESTING + 1 or not one_key_each or (form.children and form.kind not in CONTAINERS):
        raise ProtocolError(f"a chunk's form is damaged, or nested more than {MAX_NESTING} levels deep")
    if form.kind == "named":
        try:
            named_tuple(form.name, form.keys)
        except ValueError as error:
            raise ProtocolError(f"a damaged named tuple: {error}") from None
    for child in form.children:
        _check_form(child, depth + 1)


def check_shapes(table: Table) -> None:
    for column in table.columns:
        if isinstance(column, Ragged):
            shapes = column.shapes
            sizes = shapes.astype(np.float64).prod(axis=1)  # Integers would wrap.
            if not 0 < shapes.shape[1] < 32 or shapes.min(initial=0) < 0 or sizes.sum() != len(column.data):
                raise ProtocolError("a damaged chunk: a column's shapes don't add up to its data")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class NoRoom(FeedlineError):
    """The table doesn't fit its slot."""


class Slot:
    """The memory for one chunk. Columns may be built in it, and are then not copied again."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        self._address = memory.ctypes.data
        self._used = ALIGNMENT

    def _take(self, size: int) -> int:
        if self._used + size > len(self._memory):
            raise NoRoom
        self._used += aligned(size)
        return self._used - aligned(size)

    def empty(self, shape: tuple[int, ...], dtype: Dtype) -> Array:
        """An array in the slot if there is room, else on the heap."""
        try:
            return np.ndarray(shape, dtype, self._memory.data, self._take(math.prod(shape) * dtype.itemsize))
        except NoRoom:
            return np.empty(shape, dtype)

    def write(self, table: Table) -> int:
        """Make the slot hold `table` with no gaps, and return the bytes used. After NoRoom, `table` is as it was."""
        columns = [column.joined(self.empty) if isinstance(column, Scattered) else column for column in table.columns]
        table = Table(table.form, columns, table.rows)
        layout, moves, self._used = Layout.of(table), [], ALIGNMENT
        arrays = table.buffers()
        starts = [array.ctypes.data - self._address for array in arrays]
        # Those in the slot come first and in order, so that each only moves down, over room that rows didn't fill.
        places = [start if 0 < start < len(self._memory) else len(self._memory) for start in starts]
        for place, buffer, array in sorted(zip(places, layout.buffers(), arrays), key=itemgetter(0)):
            buffer.offset = self._take(array.nbytes)
            if place < len(self._memory) and not (array.flags.c_contiguous and buffer.offset <= place):
                moves.append((buffer.offset, array.copy()))
            elif buffer.offset != place:
                moves.append((buffer.offset, array))
        encoded = encode_layout(layout)
        offset = self._take(len(encoded))
        for to, array in moves:
            np.ndarray(array.shape, array.dtype, self._memory.data, to)[...] = array
        self._memory.data[offset : offset + len(encoded)] = encoded
        self._memory.data[8 : _WHERE_LAYOUT.size] = _WHERE_LAYOUT.pack(offset, len(encoded))[8:]
        return offset + len(encoded)


def chunk_bytes(table: Table) -> int:
    """The size of an empty slot that `table` fits."""
    layout_bytes = len(encode_layout(Layout.of(table)))
    return ALIGNMENT + aligned(layout_bytes) + sum(aligned(array.nbytes + 8) + 8 for array in table.buffers())


def read_chunk(memory: Array) -> Table:
    """Views of the table in `memory`."""
    offset, size = _WHERE_LAYOUT.unpack_from(memory.data) if len(memory) >= ALIGNMENT else (0, 0)
    layout = decode_layout(memory[offset : offset + min(size, MAX_MESSAGE_BYTES)].tobytes())
    columns: list[Column] = []
    for buffers in layout.columns:
        try:
            arrays = [np.ndarray(b.shape, named(b.dtype), memory.data, b.offset) for b in buffers]
        except (TypeError, ValueError):
            raise ProtocolError("a damaged chunk: a column lies outside it") from None
        # The shapes are copied because the holder may reuse the memory after they are checked.
        columns.append(arrays[0] if len(arrays) == 1 else Ragged(arrays[0].copy(), arrays[1]))
    table = Table(layout.form, columns, layout.rows)
    check_shapes(table)
    return table
