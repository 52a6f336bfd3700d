"""Read Parquet files."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from feedline.producer.formats.columns import Columns, Selection
from feedline.producer.formats.columns_arrow import arrow, is_list
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.paths import FileError, Paths, expand, is_url, open_binary, relative_names

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

TABLE_BYTES = 1 << 20
TABLE_ROWS = 8192  # The footer gives sizes after encoding, and repeated values take many times as much when read.
READ_BYTES = 1 << 16  # Buffered for each column. With no buffer, Arrow reads a column's whole row group at once.
REMOTE_READ_BYTES = 1 << 20
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(
    paths: Paths, *, columns: Columns = None, fill: Any = None, stream: bool | None = None, parallel: int = 16
) -> Pipeline:
    """The rows of Parquet files, as dicts. Structs are dicts too, and lists of numbers are arrays.

    `columns` chooses among the names; a single name gives that value alone. A missing value is NaN among floats
    and None elsewhere, unless `fill` (a value, or a dict of them by column) replaces it.

    Up to 2 GiB of files are unpacked into a temporary folder and indexed. More are streamed, as `parallel` tasks.
    `stream` makes that choice for any size.
    """
    files = expand(paths, (".parquet", ".parq", ".pq"))
    return read_tables(files, _Parquet(files, Selection(columns, fill)), stream, parallel)


class _Parquet(Format):
    def __init__(self, files: list[str], selection: Selection) -> None:
        pa = arrow()
        self.selection = selection
        self._partitions = _partitions(files)
        self._schema: Any = None
        for path in files:
            with _opened(path) as file:
                found = {field.name: field.type for field in file.schema_arrow}
                if len(found) < len(file.schema_arrow):
                    raise FileError(f"{path!r} has two columns of the same name")
                found = {key: value.type for key, value in self._partitions[path].items()} | found
            if self._schema is None:
                names = selection.choose(found, path)
            else:
                names = selection.choose_like(self._schema.names, found, path)
            schema = pa.schema({name: _plain(found[stored]) for name, stored in names.items()})
            try:
                self._schema = pa.unify_schemas([self._schema or schema, schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise FileError(f"a column of {path!r} has another type in the files before it: {error}") from None

    def shards(self, path: str, shard_bytes: int) -> list[Any]:
        shards = []
        with _opened(path) as file:
            first = size = 0
            for group in range(file.num_row_groups):
                if size >= shard_bytes:
                    shards.append((path, first, group))
                    first, size = group, 0
                size += file.metadata.row_group(group).total_byte_size
            return [*shards, (path, first, file.num_row_groups)]

    def tables(self, shard: Any) -> Iterator[Any]:
        pa = arrow()
        path, first, end = (shard, 0, None) if isinstance(shard, str) else shard
        yield pa.Table.from_batches([], self._schema)
        with _opened(path) as file:
            inside = file.schema_arrow.names
            partition = {key: value for key, value in self._partitions[path].items() if key not in inside}
            names = self.selection.choose_like(self._schema.names, [*inside, *partition], path)
            stored = [name for name in dict.fromkeys(names.values()) if name not in partition]
            for group in range(file.num_row_groups)[first:end]:
                facts = file.metadata.row_group(group)
                rows = min(TABLE_ROWS, 1 + facts.num_rows * TABLE_BYTES // (1 + facts.total_byte_size))
                for batch in file.iter_batches(rows, [group], stored, use_threads=False):
                    batch.validate(full=True)
                    arrays = (
                        pa.repeat(partition[name], len(batch)) if name in partition else batch[name]
                        for name in names.values()
                    )
                    yield pa.Table.from_arrays(list(map(_cast, arrays, self._schema.types)), schema=self._schema)


def _cast(array: Any, kind: Any) -> Any:
    return array if array.type == kind else array.cast(kind)


def _plain(kind: Any) -> Any:
    """The nearest type that a sample can hold."""
    pa = arrow()
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return kind if isinstance(kind, pa.FixedShapeTensorType) else _plain(kind.storage_type)
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if types.is_map(kind):
        return pa.list_(_plain(pa.struct([kind.key_field, kind.item_field])))
    if is_list(kind):
        return pa.list_(_plain(kind.value_type), getattr(kind, "list_size", -1))
    if types.is_struct(kind):
        return pa.struct({field.name: _plain(field.type) for field in kind})
    if types.is_decimal(kind):
        return pa.float64()
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _partitions(files: list[str]) -> dict[str, dict[str, Any]]:
    """The columns that folders such as `year=2024` stand for, as Arrow scalars by file."""
    pa = arrow()
    found = [dict(re.findall(r"([^/=]+)=([^/]*)/", name)) for name in relative_names(files)]
    columns = {}
    for key in (key for key in found[0] if all(key in pairs for pairs in found)):
        values = pa.array([None if pairs[key] == HIVE_NULL else unquote(pairs[key]) for pairs in found], pa.string())
        is_whole = all(re.fullmatch(rf"-?[0-9]{{1,18}}|{HIVE_NULL}", pairs[key]) for pairs in found)
        columns[unquote(key)] = values.cast(pa.int64()) if is_whole else values
    return {path: {key: values[at] for key, values in columns.items()} for at, path in enumerate(files)}


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    options = {
        "buffer_size": REMOTE_READ_BYTES if is_url(path) else READ_BYTES,
        "pre_buffer": False,
        "page_checksum_verification": True,
    }
    source: Any = open_binary(path)
    faults = OSError, UnicodeError, arrow().ArrowException  # Not looked up later, when Python may be shutting down.
    with io.BufferedReader(source.detach()) as file:  # A URL's large buffer would be refilled at each change of column.
        try:
            yield arrow("parquet").ParquetFile(file, **options)
        except faults as error:
            raise FileError(f"{path!r} is damaged, cut short, or not a Parquet file: {error}") from None
