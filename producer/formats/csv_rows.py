"""Find where a CSV file's rows end, which is not at every line end, and tidy them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.csv_layout import Layout, Options
from feedline.producer.formats.paths import FileError
from feedline.producer.formats.text import LINE_END, MAX_ROW_BYTES, SPACE, Lines, count_lines

QUOTED = b"\xff"  # Stands for a quoted field. UTF-8 never has this byte.
QUOTE = ord('"')
MAX_QUOTED_BYTES = MAX_ROW_BYTES // 4  # A quote that stays open for longer is taken for one that is never closed.


def whole_rows(
    blocks: Iterable[Lines], path: str, layout: Layout, options: Options, overhang: Callable[[], Iterable[Lines]]
) -> Iterator[tuple[int, bytes]]:
    """Cut runs of lines anew, below the header and outside quotes. Unless verbatim, padding and empty rows go.

    `overhang` gives the rest of a row that the blocks leave open.
    """

    def runs() -> Iterator[Lines]:
        yield from blocks
        if rest:
            yield from (lines._replace(first=layout.first_line) for lines in overhang())

    rest, line = b"", layout.first_line
    for first, block, _ in runs():
        if first < layout.first_line:
            block = block.split(b"\n", layout.first_line - first)[-1]
        if not rest:
            line = max(first, layout.first_line)
        text = rest + block
        rows, rest = _cut_if_tidy(text, layout, options) or _cut_and_tidy(text, layout, options, path, line)
        yield line, rows
        if rest:
            line += count_lines(text) - count_lines(rest)
        if len(rest) > MAX_QUOTED_BYTES:
            break
    if rest:
        raise never_closed(f"in the row on line {line:,} of {path!r}")


def never_closed(where: str) -> FileError:
    return FileError(
        f"a quote {where} is never closed, or only after more than {MAX_QUOTED_BYTES >> 20} MiB. "
        "The file is cut short or, if quotes are ordinary text in it, needs quotes=False."
    )


def _cut_if_tidy(text: bytes, layout: Layout, options: Options) -> tuple[bytes, bytes] | None:
    """The quick way to whole rows and the rest, where quotes only enclose fields and there is nothing to tidy."""
    if layout.spaced or not text:
        return None
    codes, mark = np.frombuffer(text, np.uint8), layout.delimiter.encode()
    is_end, is_mark = codes == LINE_END, codes == ord(mark)
    quotes = np.flatnonzero(codes == QUOTE) if options.quotes and b'"' in text else np.empty(0, np.intp)
    beside = np.append(quotes[::2] - 1, quotes[1::2] + 1)  # Before the first byte comes the last, a line end.
    if not (is_end[beside] | is_mark[beside] | (codes[beside] == QUOTE)).all():
        return None

    def unquoted(chosen: NDArray[np.bool_], first: int = 0) -> NDArray[np.intp]:
        places = np.flatnonzero(chosen) + first if chosen.any() else quotes[:0]
        return places.compress(np.searchsorted(quotes, places) % 2 == 0)

    if not options.verbatim:
        starts = [0] * text.startswith(mark) + unquoted(is_end[:-1] & is_mark[1:], 1).tolist()
        if not all(text[start : text.index(b"\n", start)].strip(mark) for start in starts):
            return None
        if b" " in text:
            is_edge = is_end | is_mark
            if text.startswith(b" ") or len(unquoted((codes[1:-1] == SPACE) & (is_edge[:-2] | is_edge[2:]), 1)):
                return None
    end = len(text) if len(quotes) % 2 == 0 else unquoted(is_end).max(initial=-1) + 1
    return text[:end], text[end:]


def _cut_and_tidy(text: bytes, layout: Layout, options: Options, path: str, line: int) -> tuple[bytes, bytes]:
    mark = layout.delimiter.encode()
    pieces = re.split(rb"(%b)" % quoted_field(layout), text) if options.quotes and b'"' in text else [text]
    outside, inside = QUOTED.join(pieces[::2]), pieces[1::2]
    if inside and (stray := re.search(rb"\xff *[^ %b\n]" % re.escape(mark), outside)):
        field = outside.count(QUOTED, 0, stray.start())
        line += count_lines(b"".join(pieces[: 2 * field + 1]))
        raise FileError(
            f"on line {line:,} of {path!r}, a field starts with a quote but doesn't end with its partner. "
            "If quotes are ordinary text in this file, pass quotes=False."
        )
    end = outside.rfind(b"\n") + 1
    done = len(inside) - outside.count(QUOTED, end)
    tidy = outside[:end] if options.verbatim else _tidied(outside[:end], mark)
    fields = [field.lstrip(b" ") for field in inside[:done]] if layout.spaced else inside[:done]
    return _joined(tidy, fields), _joined(outside[end:], inside[done:])


def quoted_field(layout: Layout) -> bytes:
    """A pattern for one, also if it is still open at the end."""
    opening = rb'(?<![^%b\n]) *"' if layout.spaced else rb'"(?<![^%b\n]")'
    return opening % re.escape(layout.delimiter.encode()) + rb'[^"]*(?:""[^"]*)*(?:"|\Z)'


def _joined(outside: bytes, inside: list[bytes]) -> bytes:
    pieces = [b""] * (2 * len(inside) + 1)
    pieces[::2], pieces[1::2] = outside.split(QUOTED), inside
    return b"".join(pieces)


def _tidied(text: bytes, delimiter: bytes) -> bytes:
    """Without spaces around fields, and with lines of nothing but separators made blank."""
    text = b"\n" + text
    if b" " in text:
        for edge in {delimiter, b"\n"} - {b" "}:
            if edge + b" " in text or b" " + edge in text:
                text = edge.join([piece.strip(b" ") for piece in text.split(edge)])
    return re.sub(rb"\n[%b]+(?=\n)" % re.escape(delimiter), b"\n", text)[1:]
