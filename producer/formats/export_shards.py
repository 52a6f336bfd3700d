"""Writers of one shard in each export format. They take what export_encoders makes."""

from __future__ import annotations

import os
import tarfile
from typing import Any

import msgpack
import numpy as np

from feedline.producer.formats.webdataset_tar import BLOCK
from feedline.protocol.errors import ShapeError
from feedline.protocol.extras import need
from feedline.protocol.values import widened

ROW_GROUP_BYTES = 16 << 20  # Some readers hold a whole row group in memory.
ROW_GROUP_ROWS = 65_536


class Shard:
    """Rows are held until `flush`, so that any number of shards can be filled with one file open."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self.held: list[Any] = []
        self.held_bytes = 0

    def add(self, row: Any, number: int) -> None:
        self._hold(row, len(row))

    def is_due(self) -> bool:
        return self.held_bytes >= 1 << 20

    def flush(self) -> None:
        self._write()
        self.held, self.held_bytes = [], 0

    def close(self) -> None:
        self.flush()

    def abandon(self) -> None:
        """Let go of the file, which is about to be deleted."""

    @classmethod
    def reconcile(cls, paths: list[str]) -> None:
        """Make closed shards agree with each other."""

    def _hold(self, row: Any, size: int) -> None:
        self.held.append(row)
        self.held_bytes += size
        self.size += size

    def _write(self) -> None:
        with open(self.path, "ab") as file:
            file.write(b"".join(self.held))


class TarShard(Shard):
    last_key = ""

    def add(self, row: Any, number: int) -> None:
        key, members = msgpack.unpackb(row, unicode_errors="surrogatepass")
        if key is None:
            key = f"{number:09}"
        elif key == self.last_key:  # The two would read as one sample.
            key = f"{key}_{number}"
        self.last_key = key
        for extension, data in members.items():
            member = tarfile.TarInfo(f"{key}.{extension}")
            member.size = len(data)
            for part in (member.tobuf(tarfile.PAX_FORMAT), data, bytes(-len(data) % BLOCK)):
                self._hold(part, len(part))

    def close(self) -> None:
        self._hold(bytes(2 * BLOCK), 2 * BLOCK)
        self.flush()


class ParquetShard(Shard):
    """A column's type comes from its values. When later ones need a wider type, the earlier ones are written again."""

    writer: Any = None

    def add(self, row: Any, number: int) -> None:
        self._hold(row, sum(map(_weight, row.values())))

    def is_due(self) -> bool:
        return self.held_bytes >= ROW_GROUP_BYTES or len(self.held) >= ROW_GROUP_ROWS

    def close(self) -> None:
        self.flush()
        self.writer.close()

    def abandon(self) -> None:
        if self.writer is not None:
            self.writer.close()

    @classmethod
    def reconcile(cls, paths: list[str]) -> None:
        schemas = [_parquet().read_schema(path) for path in paths]
        widest = _widest(schemas)
        for path, schema in zip(paths, schemas):
            if schema != widest:
                _rewritten(path, widest).close()

    def _write(self) -> None:
        names = dict.fromkeys(name for row in self.held for name in row)
        table = _arrow().table({name: _column(name, [row.get(name) for row in self.held]) for name in names})
        if self.writer is None:
            self.writer = _parquet().ParquetWriter(self.path, table.schema)
        elif (widest := _widest([self.writer.schema, table.schema])) != self.writer.schema:
            self.writer.close()
            self.writer = _rewritten(self.path, widest)
        if self.held:
            self.writer.write_table(_fitted(table, self.writer.schema))


def _arrow() -> Any:
    return need("pyarrow", "formats")


def _parquet() -> Any:
    return need("pyarrow.parquet", "formats")


def _weight(value: Any) -> int:
    if isinstance(value, list | dict):
        return 8 + sum(map(_weight, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 8))


def _column(name: str, values: list[Any]) -> Any:
    arrow = _arrow()
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    try:
        if any(isinstance(value, np.datetime64 | np.timedelta64) for value in values):
            times = np.array([value for value in values if value is not None])
            return arrow.array(np.array(values, times.dtype))
        if not any(array.ndim > 1 for array in arrays):
            return arrow.array(values)
        if len({array.ndim for array in arrays}) > 1 or len(arrays) + sum(v is None for v in values) < len(values):
            raise ValueError("its rows have different numbers of axes")
        column = arrow.array(np.concatenate(widened(arrays, (name,)), axis=None))
        shapes = np.array([array.shape for array in arrays])
        for axis in reversed(range(shapes.shape[1])):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            column = arrow.ListArray.from_arrays(arrow.array(np.append(0, lengths.cumsum()), arrow.int32()), column)
        if len(arrays) == len(values):
            return column
        present = np.array([value is not None for value in values])
        return column.take(arrow.array(present.cumsum() - 1, mask=~present))
    except (ValueError, TypeError, OverflowError, arrow.ArrowException) as error:
        raise ShapeError(f"field {name!r} can't be one Parquet column: {error}. Convert it in a .map(...).") from None


def _widest(schemas: list[Any]) -> Any:
    try:
        return _arrow().unify_schemas(schemas, promote_options="permissive")
    except _arrow().ArrowException as error:
        raise ShapeError(f"a field changes its type between rows, which Parquet can't hold: {error}") from None


def _fitted(table: Any, schema: Any) -> Any:
    arrow = _arrow()
    columns = [table[name] if name in table.schema.names else arrow.nulls(len(table)) for name in schema.names]
    try:
        return arrow.table(columns, names=schema.names).cast(schema)
    except arrow.ArrowException as error:
        raise ShapeError(f"a field mixes types, and no Parquet column holds all its values: {error}") from None


def _rewritten(path: str, schema: Any) -> Any:
    """An open writer that has the file's rows so far, in a wider schema."""
    with _parquet().ParquetFile(path) as narrow:
        os.unlink(path)
        writer = _parquet().ParquetWriter(path, schema)
        for group in range(narrow.num_row_groups):
            writer.write_table(_fitted(narrow.read_row_group(group), schema))
    return writer
