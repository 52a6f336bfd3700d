"""Find where a row starts in the middle of a CSV file, so that its parts can be read apart.

Only an odd number of quotes in a row can open or close a field. After ordinary text, they either close one or are text
in an unquoted one: whatever came before, no field is open after them. After a separator or a line end, they open a
field or close the one that is open.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from feedline.producer.formats.csv_layout import Layout, Options
from feedline.producer.formats.csv_rows import MAX_QUOTED_BYTES, never_closed, quoted_field
from feedline.producer.formats.text import LINE_END, MAX_ROW_BYTES

SEAM_BYTES = 1 << 20  # What is looked at, at a time.


def likely_row(file: BinaryIO, layout: Layout, options: Options) -> int | None:
    """From a line's start: where a row starts soon after, if the next lines show that.

    Lines that neither open nor close a field are taken for rows if they all have the table's width. They may be one
    long value after all, which costs more to rule out, so that is left to their reader: see `is_in_quotes`.
    """
    at, lines = file.tell(), file.read(SEAM_BYTES)
    lines, mark = lines[: lines.rfind(b"\n") + 1], layout.delimiter.encode()
    if not options.quotes:
        return at
    if b'"' not in lines.replace(b'""', b""):
        widths = {line.count(mark) + 1 for line in lines.splitlines() if line.strip()}
        return at if widths == {len(layout.names)} != {1} else None
    closed = re.search(rb'"(?<=[^"%b\r\n ]")(?:"")*(?!")' % re.escape(mark), lines)
    end = None if closed is None else _row_end(lines, closed.end(), layout)
    return None if end is None else at + end


def is_in_quotes(file: BinaryIO, at: int, layout: Layout, head_lines: Callable[[], int]) -> bool:
    """Whether the line that starts there is within a value. It looks back, as far as the longest value could reach."""
    inside, quiet_bytes = False, 0
    for start, lines in _backwards(file, at):
        quiet_bytes += len(lines)
        if b'"' in lines:
            if start == 0:  # A quote in a title opens nothing.
                lines = re.sub(rb"\A(\xef\xbb\xbf)?([^\r\n]*(\r\n?|\n)){%d}" % head_lines(), b"", lines)
            lines = lines.replace(b'""', b"")
            quote = len(lines)
            while (quote := lines.rfind(b'"', 0, quote)) >= 0:
                before = quote - 1
                while layout.spaced and before >= 0 and lines[before : before + 1] == b" ":
                    before -= 1
                if before >= 0 and chr(lines[before]) not in f"{layout.delimiter}\r\n":
                    return inside
                inside, quiet_bytes = not inside, 0
        if quiet_bytes > MAX_QUOTED_BYTES:
            break
    return inside


def next_row(file: BinaryIO, at: int, layout: Layout, path: str) -> int:
    """Where the row ends that has a value open at `at`."""
    file.seek(at)
    text = b'"'
    while len(text) <= MAX_ROW_BYTES:
        more = file.read(max(SEAM_BYTES, len(text))) + file.readline(MAX_ROW_BYTES)
        text += more or b"\n"
        if (end := _row_end(text, 0, layout)) is not None:
            return min(at + end - 1, file.tell())
        if not more:
            break
    raise never_closed(f"before byte {at:,} of {path!r}")


def _row_end(lines: bytes, start: int, layout: Layout) -> int | None:
    """Just after the first "\\n" outside quotes. No field is open at `start`."""
    for piece in re.compile(rb"%b|(\n)" % quoted_field(layout)).finditer(lines.replace(b"\r", b"\n"), start):
        if piece[1] and lines[piece.start()] == LINE_END:
            return piece.end()
    return None


def _backwards(file: BinaryIO, end: int) -> Iterator[tuple[int, bytes]]:
    """Runs of the whole lines before `end`, the last run first, each with its place. The file's first is a long one."""
    size = SEAM_BYTES
    while end:
        start = file.seek(end - size if end >= size + SEAM_BYTES else 0)
        start += len(file.readline(end - start)) if start else 0
        if start < end:
            yield start, file.read(end - start)
        end, size = start, SEAM_BYTES if start < end else 2 * size
