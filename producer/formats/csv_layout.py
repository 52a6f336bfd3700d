"""Find a CSV file's separator and header."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.producer.formats.columns import listed
from feedline.producer.formats.csv_values import NUMBER
from feedline.producer.formats.paths import FileError

SEPARATORS = "\t;,|"  # On a tie the earlier wins: commas are the likelier to be inside values.
HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Options:
    """The arguments of `read_csv` that say how a file is laid out."""

    delimiter: str | None
    header: bool | Sequence[str] | None
    skip: int | None
    quotes: bool
    decimal: str | None
    verbatim: bool


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # "" where the header has none.
    first_line: int  # Of the values.
    decimal: str | None  # Set if numbers may have separators between their thousands.
    spaced: bool  # Whether a space follows each separator, so that a quote may open after it.


@dataclass(frozen=True)
class _Row:
    line: int
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(block: bytes, path: str, options: Options) -> Layout:
    """Work out from a file's first rows what the options leave open."""
    skip = options.skip or 0
    lines = block.split(b"\n", skip)
    head = lines[-1] if len(lines) > skip else b""
    text = head[: head.find(b"\n", HEAD_BYTES) + 1 or None].decode()
    delimiter = options.delimiter
    if hint := re.match(r'"?sep=([ -~\t])"?\n', text):  # Excel's.
        delimiter, text, skip = delimiter or hint[1], text[hint.end() :], skip + 1
    if delimiter is None:
        delimiter = max(SEPARATORS, key=lambda one: _regularity(_split(text, one, skip, options.quotes)))
        if not _regularity(_split(text, delimiter, skip, options.quotes)):
            delimiter = ","
    rows = _split(text, delimiter, skip, options.quotes)
    if not any(row.filled for row in rows):
        raise FileError(f"{path!r} is empty" + (f" after line {skip}" if skip else ""))
    width = _usual_width(rows)
    has_header = options.header in (None, True)
    if options.skip is None:
        rows = _below_title(rows, width, has_header)
    top, *body = (row for row in rows if row.filled)
    names = _names(top, body, width, path, options)
    first_line = top.next_line if has_header else top.line
    spaced = delimiter != " " and f"{delimiter} " in text.split("\n")[top.line - skip - 1]
    cells = (cell for row in (top, *body) for cell in row.cells)
    return Layout(delimiter, names, first_line, options.decimal or _decimal_mark(cells, delimiter), spaced)


def _split(text: str, delimiter: str, skipped: int, quotes: bool) -> list[_Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    short = re.sub(rf'([^"\n{re.escape(delimiter)}]{{1000}})[^"\n{re.escape(delimiter)}]+', r"\1", text)
    lines = io.StringIO(short.replace("\0", "?"))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", quoting=quoting)
    rows: list[_Row] = []
    try:
        for cells in reader:
            line = rows[-1].next_line if rows else skipped + 1
            rows.append(_Row(line, skipped + reader.line_num + 1, [cell.strip() for cell in cells]))
    except csv.Error:  # A field too long for this parser. The rows before it will do.
        pass
    return rows


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows if row.filled and not row.cells[0].startswith("#"))
    return max(widths, key=widths.__getitem__) if widths else len(rows[0].cells) if rows else 0


def _regularity(rows: list[_Row]) -> float:
    """The share of rows that have the commonest number of fields, among those that have several."""
    widths = Counter(len(row.cells) for row in rows if row.filled)
    several = max((count for width, count in widths.items() if width > 1), default=0)
    first = next((row for row in rows if row.filled), None)
    if first is None or (len(first.cells) == 1 and several <= widths[1] - 2):
        return 0
    return several / widths.total()


def _below_title(rows: list[_Row], width: int, has_header: bool) -> list[_Row]:
    """Leave out comments, and narrow lines that a blank one parts from the table."""
    start = 0
    for at, row in enumerate(rows):
        is_narrow = row.filled < width if len(row.cells) != width else has_header and row.filled <= width // 2
        if not row.filled or (at == start and is_narrow and row.cells[0].startswith("#")):
            start = at + 1
        elif not is_narrow:
            return rows[start:]
    return rows


def _names(top: _Row, body: list[_Row], width: int, path: str, options: Options) -> list[str]:
    if options.header is False:
        return [f"f{place}" for place in range(len(top.cells))]
    if not (options.header is None or options.header is True):
        return list(options.header)
    names = [top.cells[0].removeprefix("# "), *top.cells[1:]]  # As np.savetxt starts a header.
    if len(names) == width - 1 and not any(row.cells[-1] for row in body):  # Only the rows end in a separator.
        names = [*names, ""]
    where = f"line {top.line} of {path!r} ({listed(top.cells[:8])})"
    nameless = {place for row in body for place, (name, cell) in enumerate(zip(names, row.cells)) if cell and not name}
    if len(names) != width:
        raise FileError(
            f"{where} should name the columns, but it has {len(names)} field(s) and most rows have {width}. "
            "Pass skip= for the number of lines above the header, or delimiter= if the separator was mistaken."
        )
    if options.header is None and (nameless - {0} and top.filled <= (width + 1) // 2):
        raise FileError(
            f"{where} leaves columns without a name, as a title or a row of group names does. "
            f"Pass skip={top.line} to start below it, or header=True if it is the header."
        )
    if options.header is None and _looks_like_values(names, body):
        raise FileError(
            f"{where} looks like values, not names. Pass header=False or a list of names if the file has no header, "
            "or header=True if that line is one."
        )
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise FileError(
            f"{where} has the name {twice[0]!r} twice. If it is no header, pass header=False; "
            f"else give other names with header=[...] and skip={top.line}."
        )
    return names


def _looks_like_values(names: list[str], body: list[_Row]) -> bool:
    filled = [name for name in names if name]
    if body and filled == [str(place) for place in range(len(filled))]:  # As pandas names columns.
        return False
    below = body[0].cells if body else names
    numbers = [name for name, cell in zip(names, below) if name and re.match(NUMBER, cell)]
    return bool(numbers) and all(re.match(NUMBER, name) for name in numbers)


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The decimal mark, where some number shows it beyond doubt, as 1,234.5 does and 1,234 doesn't."""
    text = "\n".join(cells)
    point = re.search(r"(?m)^[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+$", text)
    comma = re.search(r"(?m)^[-+]?[1-9]\d{0,2}([. \xa0\u202f]\d{3})+,\d+$", text)
    if delimiter == ";":  # Elsewhere, 8,20 may as well be a list of labels.
        comma = comma or re.search(r"(?m)^[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)$", text)
        point = point or (comma and re.search(r"(?m)^[-+]?\d+\.(\d{1,2}|\d{4,})$", text))
    return None if bool(point) == bool(comma) else "." if point else ","
