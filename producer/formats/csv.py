"""Read CSV files, and their kin with other separators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.producer.formats.columns import UNNAMED, Columns, Selection, match
from feedline.producer.formats.columns_arrow import arrow, arrow_types, whole
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.csv_layout import Layout, Options, find_layout
from feedline.producer.formats.csv_rows import whole_rows
from feedline.producer.formats.csv_seams import is_in_quotes, likely_row, next_row
from feedline.producer.formats.csv_values import MISSING, Column
from feedline.producer.formats.paths import FileError, Paths, expand, naming, open_binary
from feedline.producer.formats.text import Lines, Part, blocks, checked_encoding, line_shards
from feedline.protocol.errors import UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

TOTAL = re.compile(rb'(?i)"?(grand )?(totals?|sum):?"?[,;\t|]')


def read_csv(
    paths: Paths,
    *,
    columns: Columns = None,
    fill: Any = None,
    types: Mapping[str, Any] | None = None,
    missing: str | Sequence[str] = (),
    delimiter: str | None = None,
    header: bool | Sequence[str] | None = None,
    skip: int | None = None,
    decimal: str | None = None,
    quotes: bool = True,
    verbatim: bool = False,
    encoding: str = "utf-8",
    stream: bool | None = None,
    parallel: int = 16,
) -> Pipeline:
    """The rows of CSV files, plain or gzipped, as dicts by the header's names.

    A column is int64, float64, bool, a date, a time or text: the first that holds all its values, unless `types` says,
    as in {"zip": str}. `missing` adds spellings of a missing value, such as "?". The `delimiter`, the `decimal` mark
    and the lines to `skip` above the header are found from the first rows. For a file with no `header`, pass its
    names, or False: then rows of numbers are arrays, and others are dicts with the names f0, f1 and so on.
    `verbatim` keeps empty rows and the spaces around fields. The other options are as for `read_parquet`.
    """
    if not (delimiter is None or (isinstance(delimiter, str) and re.fullmatch(r"[\x01-\x09 !#-~]", delimiter))):
        raise UsageError(f"delimiter must be one ASCII character, such as ';' or '\\t', not {delimiter!r:.40}")
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal must be '.' or ',', not {decimal!r:.40}")
    if not (skip is None or (isinstance(skip, int) and skip >= 0)):
        raise UsageError(f"skip must be a number of lines, not {skip!r:.40}")
    if not (header is None or isinstance(header, bool) or _are_names(header)):
        raise UsageError(f"header must be True, False or a list of differing names, not {header!r:.80}")
    markers = list(map(str, missing)) if isinstance(missing, list | tuple) else [str(missing)]
    options = Options(delimiter, header, skip, quotes, decimal, verbatim)
    form = _Csv(Selection(columns, fill), options, arrow_types(types), markers, checked_encoding(encoding))
    return read_tables(expand(paths, (".csv", ".tsv")), form, stream, parallel)


def _are_names(header: Any) -> bool:
    is_list = isinstance(header, list | tuple) and all(isinstance(name, str) for name in header)
    return is_list and 0 < len(set(header)) == len(header)


class _Csv(Format):
    def __init__(
        self, selection: Selection, layout: Options, types: dict[str, Any], missing: list[str], encoding: str
    ) -> None:
        self.selection = selection
        self.options = layout, types, missing, encoding, selection.fill
        self._layout, self._types, self._missing, self._encoding = layout, types, missing, encoding
        self._names: list[str] | None = None  # Of the first file.
        self._columns: dict[str, Column] = {}

    def shards(self, path: str, shard_bytes: int) -> list[Any]:
        layout = functools.cache(lambda: self._layout_of(path))
        first, *others = line_shards(
            path, self._encoding, shard_bytes, lambda file: likely_row(file, layout(), self._layout)
        )
        return [first, *(part._replace(layout=dataclasses.replace(layout(), first_line=1)) for part in others)]

    def tables(self, shard: Any) -> Iterator[Any]:
        is_part = isinstance(shard, Part)
        if is_part and shard.start and self._layout.quotes:
            shard = self._from_its_first_row(shard)
        lines = blocks(shard, self._encoding)
        first = next(lines)
        layout = (is_part and shard.layout) or find_layout(first.text, shard, self._layout)
        places = self._places(layout, shard)
        rows, last = 0, b""
        overhang = functools.partial(self._overhang, shard, layout)
        for line, text in whole_rows(itertools.chain([first], lines), shard, layout, self._layout, overhang):
            arrays = self._parse_known(text, layout, places)
            if arrays is None:
                strings = self._parse_strings(text, layout, places, shard, line)
                arrays = {
                    name: self._columns[name].convert(strings[name], layout.decimal, shard, rows) for name in places
                }
            for name, array in arrays.items():
                self._columns[name].values_seen += len(array) - array.null_count
            table = self._table(arrays)
            rows += table.num_rows
            last = text[-4096:].rstrip(b"\n").rpartition(b"\n")[2] or last
            yield table
        if rows > 2 and TOTAL.match(last) and not (is_part and shard.end):
            warnings.warn(
                f"the last row of {shard!r} looks like totals, and is read as a row: {last!r:.80}", stacklevel=1
            )

    def _layout_of(self, path: str) -> Layout:
        return find_layout(next(blocks(path, self._encoding)).text, path, self._layout)

    def _from_its_first_row(self, part: Part) -> Part:
        """A row belongs to the part that it starts in, even where a cut has gone through one of its values."""
        with naming(part.path), open_binary(part.path) as file:
            if not is_in_quotes(file, part.start, part.layout, lambda: self._layout_of(part.path).first_line - 1):
                return part
            start = next_row(file, part.start, part.layout, part.path)
        return part._replace(start=min(start, part.end or start))

    def _overhang(self, shard: str | Part, layout: Layout) -> Iterator[Lines]:
        if isinstance(shard, Part) and shard.end is not None:
            with naming(shard.path), open_binary(shard.path) as file:
                end = next_row(file, shard.end, layout, shard.path)
            yield from blocks(Part(shard.path, shard.end, end), self._encoding)

    def _places(self, layout: Layout, path: str) -> dict[str, int]:
        """Where each column to give lies in this file's rows."""
        found = {name: place for place, name in enumerate(layout.names) if name}
        unnamed = {f"f{place}": place for place, name in enumerate(layout.names) if not name}
        everything = unnamed | found
        choices = found if self.selection.wanted is None else everything
        if self._names is None:
            names = self.selection.choose(choices, path)
            self._names = list(names)
            spelled = match(self._types, everything, path)
            self._types = {spelled[name].casefold(): kind for name, kind in self._types.items()}
        else:
            names = self.selection.choose_like(self._names, choices, path)
        places = {name: everything[stored] for name, stored in names.items()}
        if self.selection.wanted is None:
            places = dict(sorted((unnamed | places).items(), key=lambda item: item[1]))
        for name in places:
            if name not in self._columns:
                blank_is_missing = isinstance(self.selection.fill_for(name, str), str)
                self._columns[name] = Column(name, self._types.get(name.casefold()), self._missing, blank_is_missing)
        return places

    def _parse_known(self, text: bytes, layout: Layout, places: dict[str, int]) -> dict[str, Any] | None:
        """The quick way, for rows whose values have the types seen so far, plainly spelled."""
        pa = arrow()
        columns = [self._columns[name] for name in places]
        has_hex = (b"x" in text and b"0x" in text) or (b"X" in text and b"0X" in text)
        if layout.decimal == "," or has_hex:
            return None
        with contextlib.suppress(pa.ArrowException):
            arrays = self._parse(text, layout, places, {column.name: column.type for column in columns})
            for column in columns:
                if column.type == pa.string():
                    arrays[column.name] = column.convert(arrays[column.name], None, "", 0)
            return arrays
        return None

    def _parse_strings(self, text: bytes, layout: Layout, places: dict[str, int], path: str, line: int) -> Any:
        def refuse(row: Any) -> str:
            faults.append(row)
            return "error"

        faults: list[Any] = []
        try:
            return self._parse(text, layout, places, dict.fromkeys(places, arrow().string()), refuse)
        except arrow().ArrowException as error:
            if not faults:
                raise FileError(f"can't read {path!r} at or after line {line:,}: {error}") from None
            row = faults[0]
            line += text.count(b"\n", 0, max(0, (b"\n" + text).find(b"\n%b\n" % row.text.encode())))
            raise FileError(
                f"line {line:,} of {path!r} has {row.actual_columns} field(s), not {row.expected_columns}: "
                f"{row.text!r:.100}. The file is cut short, or a value with {layout.delimiter!r} lacks its quotes."
            ) from None

    def _parse(
        self, text: bytes, layout: Layout, places: dict[str, int], types: dict[str, Any], on_fault: Any = None
    ) -> dict[str, Any]:
        pa, parser = arrow(), arrow("csv")
        names = [str(place) for place in range(len(layout.names))]
        missing = MISSING if b"n" in text or b"N" in text else [""]  # The others all have one, and slow every number.
        table = parser.read_csv(
            pa.BufferReader(text or b"\n"),
            parser.ReadOptions(use_threads=False, block_size=len(text) + 2, column_names=names),
            parser.ParseOptions(
                delimiter=layout.delimiter,
                quote_char='"' if self._layout.quotes else False,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=not (self._layout.verbatim and len(names) == 1 and text),
                invalid_row_handler=on_fault,
            ),
            parser.ConvertOptions(
                check_utf8=False,
                column_types={str(place): types[name] for name, place in places.items()},
                include_columns=[str(place) for place in dict.fromkeys(places.values())],
                null_values=[*missing, *self._missing],
            ),
        )
        return {name: whole(table[str(place)]) for name, place in places.items()}

    def _table(self, arrays: dict[str, Any]) -> Any:
        pa = arrow()
        rows = len(next(iter(arrays.values())))
        # A column with neither a name nor a value is only a separator at the end of each row.
        named = set(self._names or ())
        kept = {name: column for name, column in self._columns.items() if name in named or column.type != pa.null()}
        arrays = {name: arrays[name] if name in arrays else pa.nulls(rows, one.type) for name, one in kept.items()}
        kinds = {array.type for array in arrays.values()} - {pa.null()}
        is_matrix = kinds and all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if self._layout.header is not False or self.selection.wanted is not None or not is_matrix:
            return pa.table(arrays)
        kind = kinds.pop() if len(kinds) == 1 else pa.float64()
        by_column = pa.concat_arrays([array.cast(kind, safe=False) for array in arrays.values()])
        by_row = by_column.take(np.arange(len(by_column)).reshape(len(arrays), rows).T.ravel())
        return pa.table({UNNAMED: pa.FixedSizeListArray.from_arrays(by_row, len(arrays))})
