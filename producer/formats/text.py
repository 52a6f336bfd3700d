"""Read text files by line."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from feedline.producer.formats.columns import UNNAMED, Selection
from feedline.producer.formats.columns_arrow import arrow
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.paths import FileError, Paths, expand, is_gzip, naming, open_binary
from feedline.protocol.errors import UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

BLOCK_CHARS = 1 << 20
MAX_ROW_BYTES = 256 << 20  # Far above any real row, and well below the 2 GiB of an Arrow string array.
LINE_END = ord("\n")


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


def blocks(path: str | Part, encoding: str) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines in UTF-8, each line ending in "\\n", with the first one's number. At least one, if empty."""
    with open_binary(path if isinstance(path, str) else path.path, decompress=True) as file:
        source: Any = file
        if isinstance(path, Part):
            file.seek(path.start)
            source = file if path.end is None else io.BufferedReader(_Until(file, path.end))
        text = io.TextIOWrapper(source, encoding)
        line = 1
        block = _read(text, path).removeprefix("\ufeff".encode())
        while True:
            if len(block) > MAX_ROW_BYTES:
                raise FileError(f"{path!r} has a line of over {MAX_ROW_BYTES >> 20} MiB, at or after line {line:,}")
            yield line, block if block.endswith(b"\n") or not block else block + b"\n"
            line += count_lines(block)
            if not (block := _read(text, path)):
                return


def count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == LINE_END))  # Six times as quick as bytes.count.


def _read(text: io.TextIOWrapper, path: str | Part) -> bytes:
    try:
        with naming(path if isinstance(path, str) else path.path):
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
        for _, block in blocks(shard, encoding):
            lines = compute.split_pattern(pa.array([block], pa.string()), "\n").flatten()[:-1]
            if not verbatim:
                is_blank = compute.or_(compute.utf8_is_space(lines), compute.equal(lines, ""))
                lines = compute.ascii_rtrim(lines.filter(compute.invert(is_blank)), " ")
            yield pa.table({UNNAMED: lines})
