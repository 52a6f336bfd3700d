"""Make a pipeline from files that can only be parsed in order: unpacked once for random reading, or streamed."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.producer.formats.columns import Selection
from feedline.producer.formats.columns_arrays import Indices, Mapped, TableReader, groups
from feedline.producer.formats.columns_arrow import arrow, dtype_of, nulls_of, numbers_of, to_column, whole
from feedline.producer.formats.columns_scratch import UNPACK_LIMIT_BYTES, Scratch
from feedline.producer.formats.paths import FileError, file_size
from feedline.producer.sources import indexed, sharded_columns
from feedline.protocol.errors import whole_number

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

_BUFFER_ROWS = 100_000
SAMPLE_BYTES = 32 << 20  # Of parsed rows, from which a stream takes its types.
# A stream cuts files into shards, where the format allows: one for each task, but between these sizes.
SMALLEST_SHARD_BYTES, SHARD_BYTES = 12 << 20, 128 << 20
BATCH_BYTES = 32 << 20  # Of strings and lists in a scratch file. A read makes a call for each batch that it touches.


class Format(ABC):
    """Parses files into Arrow tables. It may learn as it goes: each table's types hold all the values before it."""

    selection: Selection
    options: Any = None  # Whatever else decides the tables, as data with a steady `repr`.

    @abstractmethod
    def tables(self, shard: Any) -> Iterator[Any]:
        """The rows of a path, or of one of `shards`, in tables of about a megabyte. At least one, if empty."""

    @abstractmethod
    def shards(self, path: str, shard_bytes: int) -> list[Any]:
        """Pieces of a file, of about that size, that can be read apart."""

    def check(self, files: list[str], *, seen_all: bool) -> None:  # noqa: B027
        """Raise for what can only be judged once the files, or their first rows, have been seen."""


def read_tables(files: list[str], form: Format, stream: bool | None, parallel: int) -> Pipeline:
    if not (_are_large(files) if stream is None else stream):
        return indexed(_Unpacked(files, form))
    shard_bytes = SHARD_BYTES
    if len(files) < whole_number("parallel", parallel):
        shard_bytes = min(SHARD_BYTES, max(SMALLEST_SHARD_BYTES, sum(map(file_size, files)) // parallel + 1))
    shards = [shard for path in files for shard in form.shards(path, shard_bytes)]
    seen = rows = 0
    for table in (table for shard in shards for table in form.tables(shard)):
        seen, rows = seen + table.nbytes, rows + table.num_rows
        if seen >= SAMPLE_BYTES:
            break
    form.check(files, seen_all=seen < SAMPLE_BYTES)
    form.selection.check_fill(table.column_names)
    streamed = sharded_columns(functools.partial(_stream, form, table.schema), shards, parallel=parallel)
    # A script that shuffled rows while its files were small must not shuffle only shards once they have grown.
    buffer = max(1, min(_BUFFER_ROWS, SAMPLE_BYTES * rows // max(1, seen)))
    return streamed if stream else streamed.then(lambda node: dataclasses.replace(node, buffer=buffer))


def _are_large(files: list[str]) -> bool:
    total = 0
    return any((total := total + file_size(path)) > UNPACK_LIMIT_BYTES for path in files)


def _stream(form: Format, schema: Any, shard: Any) -> Iterator[Any]:
    for table in copy.deepcopy(form).tables(shard):
        if table.schema != schema and (changed := set(table.schema) - set(schema)):
            name = min(field.name for field in changed)
            before = schema.field(name).type if name in schema.names else "absent"
            raise FileError(
                f"in {shard!r}, the column {name!r} needs the type {table.schema.field(name).type}, but it was "
                f"{before} in the first rows, from which a stream takes its types. State it with types={{...}}, "
                "leave it out with columns=[...], or pass stream=False to have every row looked at first."
            )
        if table.num_rows:
            columns = {name: to_column(name, whole(table[name]), form.selection) for name in schema.names}
            yield form.selection.sample(columns)


class _Unpacked(TableReader):
    """A copy in scratch files. A row's numbers lie side by side, one cache miss away; the rest is in Arrow batches."""

    def __init__(self, files: list[str], form: Format) -> None:
        self.files = files
        self.scratch = Scratch(files, (type(form).__name__, form.options, form.selection.wanted))
        self.selection = form.selection
        self._form = form
        self._copy: _Copy | None = None
        self.starts, schema = _describe(self._unpack())
        form.selection.check_fill(schema.names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def columns(self, indices: Indices) -> Any:
        if self._copy is None:
            self._copy = _Copy(self._unpack())
            if not np.array_equal(self._copy.starts, self.starts):
                self._copy = None
                raise FileError(f"{self.files[0]!r}, or a file read with it, has changed since the pipeline was made")
        return self.selection.sample(self._copy.take(indices, self.selection))

    def _unpack(self) -> str:
        # A copy learns the types, so that this object is the same whichever process did the work.
        return self.scratch.entry(self.files[0], lambda folder: _write(folder, self.files, copy.deepcopy(self._form)))


def _write(folder: str, files: list[str], form: Format) -> None:
    os.mkdir(folder)
    while True:
        writer = _Writer(folder)
        try:
            counts = [sum(map(writer.add, form.tables(path))) for path in files]
        finally:
            writer.close()
        form.check(files, seen_all=True)
        if not writer.outgrown:
            break
    with open(os.path.join(folder, "counts"), "w", encoding="ascii") as file:
        json.dump(counts, file)
    with open(os.path.join(folder, "schema"), "wb") as schema:
        schema.write(writer.schema.serialize())
    arrow().default_memory_pool().release_unused()


def _describe(folder: str) -> tuple[Indices, Any]:
    with open(os.path.join(folder, "counts"), "rb") as counts, open(os.path.join(folder, "schema"), "rb") as schema:
        starts = np.cumsum([0, *json.load(counts)], dtype=np.int64)
        return starts, arrow().ipc.read_schema(arrow().py_buffer(schema.read()))


def _record_dtype(schema: Any) -> np.dtype[Any]:
    """A field for each column of numbers, named by its place. Where NaN can't mark a missing value, a flag does."""
    dtypes = {place: dtype for place, kind in enumerate(schema.types) if (dtype := dtype_of(kind)) is not None}
    values = [(f"value{place}", dtype) for place, dtype in sorted(dtypes.items(), key=lambda item: -item[1].itemsize)]
    flags = [(f"missing{place}", np.dtype(bool)) for place, dtype in dtypes.items() if dtype.kind != "f"]
    return np.dtype(values + flags, align=True)


class _Writer:
    """Writes tables until one has wider types than the first. After that it only counts: the copy must start again."""

    def __init__(self, folder: str) -> None:
        self.outgrown = False
        self.schema: Any = None
        self._folder = folder
        self._records = open(os.path.join(folder, "records"), "wb")  # noqa: SIM115
        self._batches: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def add(self, table: Any) -> int:
        if self.schema is None:
            self.schema, self._dtype = table.schema, _record_dtype(table.schema)
        self.outgrown = self.outgrown or table.schema != self.schema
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

    def _flush(self) -> None:
        if self._waiting:
            table = arrow().concat_tables(self._waiting).combine_chunks()
            self._waiting, self._waiting_bytes = [], 0
            if self._batches is None:
                self._batches = arrow().ipc.new_file(os.path.join(self._folder, "batches"), table.schema)
            self._batches.write_table(table)


class _Copy:
    """The scratch files, mapped."""

    def __init__(self, folder: str) -> None:
        pa = arrow()
        self.starts, self._schema = _describe(folder)
        self._dtype = _record_dtype(self._schema)
        self._records = Mapped(os.path.join(folder, "records"), 0, self._dtype, (int(self.starts[-1]),)).open()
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
            else:
                columns[name] = to_column(name, whole(rest[name]), selection)
        return columns

    def _take_rest(self, indices: Indices) -> Any:
        if not self._batches:
            return self._schema.empty_table() if not len(indices) else None
        if len(self._batches) == 1 or not len(indices):
            return arrow().Table.from_batches([self._batches[0].take(indices)])
        parts = list(groups(self._batch_starts, indices))
        pieces = [self._batches[part].take(indices[places] - self._batch_starts[part]) for part, places in parts]
        order = np.empty_like(indices)
        order[np.concatenate([places for _, places in parts])] = np.arange(len(indices))
        return arrow().Table.from_batches(pieces).take(order)
