"""Read text files by line."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns import UNNAMED, Selection
from feedline.producer.formats.columns_arrow import arrow
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.paths import FileError, Paths, expand, is_gzip, naming, open_binary
from feedline.protocol.errors import UsageError
from feedline.protocol.runs import as_arrow

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

BLOCK_CHARS = 1 << 20
MAX_ROW_BYTES = 256 << 20  # Far above any real row, and well below the 2 GiB of an Arrow string array.
LINE_END, SPACE = b"\n "


def read_text(
    paths: Paths, *, encoding: str = "utf-8", verbatim: bool = False, stream: bool | None = None, parallel: int = 16
) -> Pipeline:
    """The lines of text files, plain or gzipped, as strings without their line ends.

    Blank lines and spaces at the end of a line are left out, unless `verbatim`, which files that pair up
    line by line need. `stream` and `parallel` are as for `read_parquet`.
    """
    return read_tables(expand(paths, (".txt", ".text")), _Text(encoding, verbatim), stream, parallel)


class Part(NamedTuple):
    """Whole rows of a large file. Errors count lines and rows from its start."""

    path: str
    start: int
    end: int | None  # None for the file's end.
    layout: Any = None  # What a format has learned from the file's first lines.

    def __repr__(self) -> str:
        return f"{self.path!r} from byte {self.start:,}"


def line_shards(
    path: str, encoding: str, shard_bytes: int, next_row: Callable[[BinaryIO], int | None] = lambda file: file.tell()
) -> list[Any]:
    """The file, or its parts if it is large and a line's start can be found without reading all before it.

    `next_row` gets the file at a line's start. It says where a row starts, there or further on, if it can tell.
    """
    starts = [0]
    with naming(path), open_binary(path) as file:
        size = file.seek(0, io.SEEK_END)
        if size > shard_bytes and encoding in ("utf-8", "utf-8-sig") and not is_gzip(path):
            for offset in range(shard_bytes, size, shard_bytes):
                if file.seek(offset) < starts[-1]:
                    continue
                if not file.readline(MAX_ROW_BYTES).endswith(b"\n"):
                    break
                if (start := next_row(file)) is not None and start < size:
                    starts.append(start)
    return [Part(path, *ends) for ends in zip(starts, [*starts[1:], None])] if len(starts) > 1 else [path]


class _Until(io.RawIOBase):
    """A file that ends early."""

    def __init__(self, file: Any, end: int) -> None:
        self._file, self._end = file, end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._file.readinto(memoryview(buffer)[: self._end - self._file.tell()]))


def checked_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, TypeError):
        raise UsageError(f"{name!r} is not a text encoding that Python knows") from None


class Lines(NamedTuple):
    """Whole lines in UTF-8, each ending in "\\n"."""

    first: int  # The first one's number.
    text: bytes
    ends: NDArray[np.intp]  # Where each "\\n" is.


def blocks(path: str | Part, encoding: str) -> Iterator[Lines]:
    """The lines, a run at a time. At least one run, if empty."""
    runs, line = _runs(path, encoding), 1
    for text in chain([next(runs, b"").removeprefix("\ufeff".encode())], runs):
        if len(text) > MAX_ROW_BYTES:
            raise FileError(f"{path!r} has a line of over {MAX_ROW_BYTES >> 20} MiB, at or after line {line:,}")
        text += b"" if text.endswith(b"\n") or not text else b"\n"
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == LINE_END)
        yield Lines(line, text, ends)
        line += len(ends)


def _runs(path: str | Part, encoding: str) -> Iterator[bytes]:
    """Each is BLOCK_CHARS characters and the rest of a line. The order of a stream's rows rests on these cuts."""
    name, start, end, _ = path if isinstance(path, Part) else Part(path, 0, None)
    with open_binary(name, decompress=True) as file, naming(name):

        def from_start() -> Any:
            file.seek(start)
            return file if end is None else io.BufferedReader(_Until(file, end))

        if encoding == "utf-8":
            source = from_start()
            while run := _read_unchanged(source):
                yield run
                start += len(run)
            if run is not None:
                return
        yield from iter(partial(_read_decoded, io.TextIOWrapper(from_start(), encoding), path), b"")


def count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == LINE_END))  # Six times as quick as bytes.count.


def _read_unchanged(file: BinaryIO) -> bytes | None:
    """The next run of a UTF-8 file, or None if decoding would change or refuse it."""
    pieces, chars, is_ascii = [], BLOCK_CHARS, True
    while chars and (piece := file.read(chars)):
        pieces.append(piece)
        is_ascii = is_ascii and piece.isascii()
        chars = 0 if is_ascii else int(np.count_nonzero(np.frombuffer(piece, np.int8) < -64))  # These start none.
    pieces.append(file.readline(MAX_ROW_BYTES))
    run = b"".join(pieces)
    if not (is_ascii and pieces[-1].isascii()):
        try:
            _between(run, np.array([0, len(run)])).validate(full=True)
        except arrow().ArrowException:
            return None
    return None if b"\r" in run else run


def _between(text: bytes, offsets: NDArray[np.int64]) -> Any:
    return as_arrow(arrow().large_string(), np.frombuffer(text, np.uint8), offsets)


def _read_decoded(text: io.TextIOWrapper, path: str | Part) -> bytes:
    try:
        return (text.read(BLOCK_CHARS) + text.readline(MAX_ROW_BYTES)).encode()
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        near = getattr(error, "object", b"")[max(0, at - 20) : at + 10]
        raise FileError(
            f"{path!r} is not {text.encoding} text, near {near!r}. "
            'Pass its encoding, such as encoding="cp1252" or encoding="utf-16".'
        ) from None


class _Text(Format):
    def __init__(self, encoding: str, verbatim: bool) -> None:
        self.selection = Selection(None, None)
        self.options = checked_encoding(encoding), verbatim

    def shards(self, path: str, shard_bytes: int) -> list[Any]:
        return line_shards(path, self.options[0], shard_bytes)

    def tables(self, shard: Any) -> Iterator[Any]:
        pa, compute = arrow(), arrow("compute")
        encoding, verbatim = self.options
        for _, text, ends in blocks(shard, encoding):
            edges = np.zeros(2 * len(ends) + 1, np.int64)  # Lines and line ends take turns.
            edges[1::2], edges[2::2] = ends, ends + 1
            pieces, kept = _between(text, edges), np.arange(0, 2 * len(ends), 2)
            if not verbatim:
                kept = kept[edges[:-1:2] < ends]
            lines = pieces.take(kept)
            # Any kind of space ends in a byte that is at most 32, if taken as signed.
            if not verbatim and (np.frombuffer(text, np.int8)[edges[kept + 1] - 1] <= SPACE).any():
                lines = compute.ascii_rtrim(lines.filter(compute.invert(compute.utf8_is_space(lines))), " ")
            yield pa.table({UNNAMED: lines})
