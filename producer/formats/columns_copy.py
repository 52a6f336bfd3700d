"""A copy of parsed tables in scratch files, laid out so that a row at random is few cache misses away.

A row's numbers lie side by side in "records". A column of strings lies end to end in a file of its own, with its
offsets in another. The rest is in Arrow's batches.
"""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from feedline.producer.formats.columns import Selection
from feedline.producer.formats.columns_arrays import Indices, Mapped
from feedline.producer.formats.columns_arrow import arrow, dtype_of, nulls_of, numbers_of, offsets_of, to_column, whole

BATCH_BYTES = 32 << 20  # Of strings and lists. A read makes a call for each batch that it touches.
_WRITE_BYTES = 8 << 20  # What is written in large pieces is cached in huge pages, which are quicker to reach.


def describe(folder: str) -> tuple[Indices, Any]:
    """Each source file's first row and then the total, and the schema."""
    with open(os.path.join(folder, "counts"), "rb") as counts, open(os.path.join(folder, "schema"), "rb") as schema:
        starts = np.cumsum([0, *json.load(counts)], dtype=np.int64)
        return starts, arrow().ipc.read_schema(arrow().py_buffer(schema.read()))


def _string_types(schema: Any) -> dict[int, Any]:
    """For each column of text or bytes, by its place, that type with 64-bit offsets."""
    pa = arrow()
    kinds = (pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())
    return {place: pair[1] for place, kind in enumerate(schema.types) for pair in kinds if kind in pair}


def _record_dtype(schema: Any) -> np.dtype[Any]:
    """A field for each column of numbers, named by its place. Where NaN can't mark a missing value, a flag does."""
    dtypes = {place: dtype for place, kind in enumerate(schema.types) if (dtype := dtype_of(kind)) is not None}
    values = [(f"value{place}", dtype) for place, dtype in sorted(dtypes.items(), key=lambda item: -item[1].itemsize)]
    flags = [(f"missing{place}", np.dtype(bool)) for place, dtype in dtypes.items() if dtype.kind != "f"]
    return np.dtype(values + flags, align=True)


class Writer:
    """Writes tables until one has wider types than the first. After that it only counts: the copy must start again."""

    def __init__(self, folder: str) -> None:
        os.mkdir(folder)
        self.outgrown = False
        self._schema: Any = None
        self._folder = folder
        self._records = open(os.path.join(folder, "records"), "wb", _WRITE_BYTES)  # noqa: SIM115
        self._batches: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = self._flushed_rows = 0

    def add(self, table: Any) -> int:
        if self._schema is None:
            self._schema, self._dtype = table.schema, _record_dtype(table.schema)
        self.outgrown = self.outgrown or table.schema != self._schema
        if self.outgrown or not table.num_rows:
            return int(table.num_rows)
        records = np.zeros(table.num_rows, self._dtype)
        fields = set(self._dtype.names or ())
        for place, column in enumerate(table.columns):
            if f"value{place}" in fields:
                values, array = records[f"value{place}"], whole(column)
                values[:] = numbers_of(array, values.dtype)
                if (missing := nulls_of(array)) is not None and values.dtype.kind == "f":
                    values[missing] = np.nan
                elif missing is not None:
                    records[f"missing{place}"] = missing
        if fields:
            self._records.write(records.view(np.uint8).data)
        rest = table.select([place for place in range(table.num_columns) if f"value{place}" not in fields])
        if rest.num_columns:
            self._waiting.append(rest)
            self._waiting_bytes += rest.get_total_buffer_size()
        if self._waiting_bytes >= BATCH_BYTES:
            self._flush()
        return int(table.num_rows)

    def close(self) -> None:
        with self._records:
            self._flush()
            if self._batches is not None:
                self._batches.close()

    def describe(self, counts: list[int]) -> None:
        with open(os.path.join(self._folder, "counts"), "w", encoding="ascii") as file:
            json.dump(counts, file)
        with open(os.path.join(self._folder, "schema"), "wb") as schema:
            schema.write(self._schema.serialize())

    def _flush(self) -> None:
        if not self._waiting:
            return
        table = arrow().concat_tables(self._waiting).combine_chunks()
        self._waiting, self._waiting_bytes = [], 0
        strings = {self._schema.names[place]: place for place in _string_types(self._schema)}
        for name, place in strings.items():
            self._append_strings(place, whole(table[name]))
        self._flushed_rows += table.num_rows
        if (table := table.drop_columns(list(strings))).num_columns:
            if self._batches is None:
                self._batches = arrow().ipc.new_file(os.path.join(self._folder, "batches"), table.schema)
            self._batches.write_table(table)

    def _append_strings(self, place: int, array: Any) -> None:
        offsets, start = offsets_of(array), os.path.join(self._folder, str(place))
        with open(f"{start}.strings", "ab") as strings, open(f"{start}.offsets", "ab") as ends:
            moved = offsets.astype(np.int64) + (strings.tell() - int(offsets[0]))
            ends.write(moved[1 if self._flushed_rows else 0 :].data)
            strings.write(array.buffers()[2][offsets[0] : offsets[-1]])
        if (missing := nulls_of(array)) is not None:
            with open(f"{start}.missing", "ab") as flags:
                flags.write(bytes(self._flushed_rows - flags.tell()) + missing.tobytes())


class Copy:
    """The files, mapped."""

    def __init__(self, folder: str) -> None:
        pa = arrow()
        self.starts, self._schema = describe(folder)
        self._dtype, rows = _record_dtype(self._schema), int(self.starts[-1])
        self._records = Mapped(os.path.join(folder, "records"), 0, self._dtype, (rows,)).open()
        self._strings = {
            place: _mapped_strings(os.path.join(folder, str(place)), kind, rows)
            for place, kind in _string_types(self._schema).items()
        }
        self._batches = []
        if os.path.exists(path := os.path.join(folder, "batches")):
            with pa.memory_map(path) as pages:
                reader = pa.ipc.open_file(pages, options=pa.ipc.IpcReadOptions(use_threads=False))
                self._batches = [reader.get_batch(number) for number in range(reader.num_record_batches)]
        self._batch_starts = np.cumsum([0, *map(len, self._batches)], dtype=np.int64)

    def take(self, indices: Indices, selection: Selection) -> dict[str, Any]:
        fields = set(self._dtype.names or ())
        records = self._records(indices)
        rest = self._take_rest(indices)
        columns = {}
        for place, name in enumerate(self._schema.names):
            if f"value{place}" in fields:
                missing = records[f"missing{place}"] if f"missing{place}" in fields else None
                columns[name] = selection.numbers(name, records[f"value{place}"].copy(), missing)
            elif place in self._strings:
                columns[name] = to_column(name, self._strings[place].take(indices), selection)
            else:
                columns[name] = to_column(name, whole(rest[name]), selection)
        return columns

    def _take_rest(self, indices: Indices) -> Any:
        if not self._batches:
            return self._schema.empty_table() if not len(indices) else None
        if len(self._batches) == 1 or not len(indices):
            return arrow().Table.from_batches([self._batches[0].take(indices)])
        order = indices.argsort()  # Rows are quicker to reach in the file's order, too.
        rising = indices.take(order)
        cuts = rising.searchsorted(self._batch_starts).tolist()
        pieces = [
            batch.take(rising[start:stop] - first)
            for batch, first, start, stop in zip(self._batches, self._batch_starts, cuts, cuts[1:])
            if start < stop
        ]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return arrow().Table.from_batches(pieces).take(places)


def _mapped_strings(start: str, kind: Any, rows: int) -> Any:
    """Arrow maps the files, since it keeps no descriptor open, and a table may have thousands of columns."""
    pa = arrow()

    def mapped(path: str) -> Any:
        with pa.memory_map(path) as pages:
            return pages.read_buffer() if pages.size() else pa.py_buffer(b"")

    if not rows:
        return pa.array([], kind)
    present, nulls = None, 0
    if os.path.exists(path := f"{start}.missing"):  # It ends with the last batch that had one.
        missing = np.frombuffer(mapped(path), bool)
        present = pa.py_buffer(np.packbits(np.append(~missing, np.ones(rows - len(missing), bool)), bitorder="little"))
        nulls = int(np.count_nonzero(missing))
    return pa.Array.from_buffers(kind, rows, [present, mapped(f"{start}.offsets"), mapped(f"{start}.strings")], nulls)
