"""Make a pipeline from files that can only be parsed in order: unpacked once for random reading, or streamed."""

from __future__ import annotations

import copy
import dataclasses
import functools
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.producer.formats.ahead import ahead
from feedline.producer.formats.columns import Selection
from feedline.producer.formats.columns_arrays import Indices, TableReader
from feedline.producer.formats.columns_arrow import arrow, to_column, whole
from feedline.producer.formats.columns_copy import Copy, Writer, describe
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
    return ahead(_samples(form, schema, shard))


def _samples(form: Format, schema: Any, shard: Any) -> Iterator[Any]:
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
    """Rows from a copy in scratch files."""

    def __init__(self, files: list[str], form: Format) -> None:
        self.files = files
        self.scratch = Scratch(files, (type(form).__name__, form.options, form.selection.wanted))
        self.selection = form.selection
        self._form = form
        self._copy: Copy | None = None
        self.starts, schema = describe(self._unpack())
        form.selection.check_fill(schema.names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None}

    def columns(self, indices: Indices) -> Any:
        if self._copy is None:
            self._copy = Copy(self._unpack())
            if not np.array_equal(self._copy.starts, self.starts):
                self._copy = None
                raise FileError(f"{self.files[0]!r}, or a file read with it, has changed since the pipeline was made")
        return self.selection.sample(self._copy.take(indices, self.selection))

    def _unpack(self) -> str:
        # A copy learns the types, so that this object is the same whichever process did the work.
        return self.scratch.entry(self.files[0], lambda folder: _write(folder, self.files, copy.deepcopy(self._form)))


def _write(folder: str, files: list[str], form: Format) -> None:
    while True:
        with closing(Writer(folder)) as writer:
            counts = [sum(map(writer.add, form.tables(path))) for path in files]
        form.check(files, seen_all=True)
        if not writer.outgrown:
            break
        shutil.rmtree(folder)
    writer.describe(counts)
    arrow().default_memory_pool().release_unused()
