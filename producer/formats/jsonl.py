"""Read JSON lines. Arrow parses the blocks that fit the types seen so far; Python's parser, the others."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from feedline.producer.formats.columns import UNNAMED, Columns, Selection, listed
from feedline.producer.formats.columns_arrow import AS_JSON, arrow, arrow_types, is_list
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.paths import FileError, Paths, expand
from feedline.producer.formats.text import blocks, checked_encoding, line_shards
from feedline.protocol.errors import UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

# What the values in one place have been: None, the name of an Arrow type, MIXED, a list of one Kind, or a dict of them.
Kind = Any
MIXED = "mixed"
NUMBERS = ("int64", "uint64", "float64")  # Each takes over from those before it.

MAX_KEYS = 4096  # Every row gets every key, so objects whose keys are data would grow as the square of the file.
MAX_INNER_KEYS = 256  # An inner object with more is kept as it is written.
MAX_DEPTH = 32  # Arrow's files hold 64 levels.


def read_jsonl(
    paths: Paths,
    *,
    columns: Columns = None,
    fill: Any = None,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    stream: bool | None = None,
    parallel: int = 16,
) -> Pipeline:
    """The lines of JSON Lines files, plain or gzipped. Lists of numbers are arrays.

    Every row has every key, and a key has one dtype: float64 if any of its numbers has a fraction. `types` gives a
    column another, as in {"tokens": "int32"}. The other options are as for `read_parquet`.
    """
    form = _JsonLines(Selection(columns, fill), arrow_types(types), checked_encoding(encoding))
    return read_tables(expand(paths, (".jsonl", ".ndjson", ".json")), form, stream, parallel)


class _JsonLines(Format):
    def __init__(self, selection: Selection, types: dict[str, Any], encoding: str) -> None:
        self.selection = selection
        self.options = types, encoding
        self._kinds: dict[str, Kind] = {}
        self._named: bool | None = None  # Whether the lines are objects.

    def shards(self, path: str, shard_bytes: int) -> list[Any]:
        return line_shards(path, self.options[1], shard_bytes)

    def tables(self, shard: Any) -> Iterator[Any]:
        for line, block, ends in blocks(shard, self.options[1]):
            table = self._parse_known(block, len(ends))
            try:
                table = self._chosen(self._parse_learning(block, line, shard) if table is None else table)
            except (arrow().ArrowException, OverflowError) as error:
                raise FileError(f"in {shard!r}, at or after line {line:,}, a value doesn't fit: {error}") from None
            yield table

    def check(self, files: list[str], *, seen_all: bool) -> None:
        if not self._kinds:
            raise FileError(f"{files[0]!r} is empty: it has no line with a value")
        for name in (*(self.selection.wanted or ()), *self.options[0]):
            if name not in self._kinds and (seen_all or name not in self.options[0]):
                raise UsageError(f"no row read from {files[0]!r} has the key {name!r}: they have {listed(self._kinds)}")

    def _parse_known(self, block: bytes, lines: int) -> Any:
        if not self._named or _has_mixed(self._kinds):
            return None
        pa, parser = arrow(), arrow("json")
        known = parser.ParseOptions(pa.schema(_arrow_type(self._kinds)), unexpected_field_behavior="error")
        with contextlib.suppress(pa.ArrowException):
            at_once = parser.ReadOptions(use_threads=False, block_size=len(block) + 1)
            table = parser.read_json(pa.BufferReader(block), at_once, known)
            table.validate()
            if table.num_rows == lines:
                return table
        return None

    def _parse_learning(self, block: bytes, first_line: int, path: str) -> Any:
        rows = []
        for line, text in enumerate(block.decode().split("\n"), first_line):
            if text and not text.isspace():
                try:
                    rows.append(self._learn(json.loads(text), line, path))
                except (ValueError, RecursionError) as error:
                    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                    raise FileError(
                        f"can't read line {line:,} of {path!r}: {cause}. It starts {text[:60]!r}. "
                        "Each line must be one whole JSON value: no comments, and nothing spread over several lines."
                    ) from None
        if _has_mixed(self._kinds):
            rows = [_packed(row, self._kinds) for row in rows]
        return arrow().Table.from_struct_array(arrow().array(rows, _arrow_type(self._kinds)))

    def _learn(self, value: Any, line: int, path: str) -> dict[str, Any]:
        is_object = isinstance(value, dict)
        if self._named not in (None, is_object):
            raise ValueError("some lines are objects and some aren't")
        if self._named is None and isinstance(value, list) and value and isinstance(value[0], dict) and line == 1:
            warnings.warn(f"line 1 of {path!r} is a JSON array of objects, which is one row, not many", stacklevel=1)
        self._named = is_object
        row = value if is_object else {UNNAMED: value}
        for key, item in row.items():
            before = self._kinds.get(key)
            self._kinds[key] = _widened(before, item, 1)
            is_new_mix = self._kinds[key] == MIXED and before in (*NUMBERS, "string", "bool")
            if is_new_mix and key in (self.selection.wanted or row):
                warnings.warn(
                    f"line {line:,} of {path!r} has {item!r:.40} for {key!r}, which was {before} until then. "
                    "Its values stay as they are written, so convert them with map before batching.",
                    stacklevel=1,
                )
        if len(self._kinds) > MAX_KEYS:
            raise FileError(f"by line {line:,}, {path!r} has over {MAX_KEYS:,} keys. Use read_text and json.loads.")
        return row

    def _chosen(self, table: Any) -> Any:
        pa = arrow()
        columns = {}
        for name in self.selection.wanted or (*self._kinds, *self.options[0]):
            column = table[name] if name in self._kinds else pa.nulls(table.num_rows)
            wanted = self.options[0].get(name)
            columns[name] = column if wanted is None else column.cast(_with_leaves(column.type, wanted))
        return pa.table(columns)


def _widened(kind: Kind, value: Any, depth: int) -> Kind:
    """The kind that also holds `value`."""
    if value is None or kind == MIXED:
        return kind
    if isinstance(value, list | dict):
        if depth > MAX_DEPTH or not (kind is None or type(kind) is type(value)):
            return MIXED
        if isinstance(value, list):
            inner = kind[0] if kind else None
            for item in value:
                inner = _widened(inner, item, depth + 1)
            return [inner]
        fields: Kind = kind or {}
        for key, item in value.items():
            fields[key] = _widened(fields.get(key), item, depth + 1)
        return MIXED if len(fields) > MAX_INNER_KEYS or AS_JSON in fields else fields
    new = _scalar_kind(value)
    if kind is None or kind == new:
        return new
    return max(kind, new, key=NUMBERS.index) if kind in NUMBERS and new in NUMBERS else MIXED


def _scalar_kind(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # Raises for half of a surrogate pair, while the line is known.
        return "string"
    if isinstance(value, bool | float):
        return "bool" if isinstance(value, bool) else "float64"
    return "int64" if -(2**63) <= value < 2**63 else "uint64" if 0 <= value < 2**64 else MIXED


def _has_mixed(kind: Kind) -> bool:
    inner = kind.values() if isinstance(kind, dict) else kind if isinstance(kind, list) else ()
    return kind == MIXED or any(map(_has_mixed, inner))


def _packed(value: Any, kind: Kind) -> Any:
    if value is None:
        return None
    if isinstance(kind, list):
        return [_packed(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {key: _packed(item, kind[key]) for key, item in value.items()}
    return {AS_JSON: json.dumps(value)} if kind == MIXED else value


def _arrow_type(kind: Kind) -> Any:
    pa = arrow()
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({key: _arrow_type(inner) for key, inner in kind.items()})
    return pa.struct({AS_JSON: pa.string()}) if kind == MIXED else pa.type_for_alias(kind or "null")


def _with_leaves(kind: Any, leaves: Any) -> Any:
    return arrow().list_(_with_leaves(kind.value_type, leaves)) if is_list(kind) else leaves
