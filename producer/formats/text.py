"""Read text files by line."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from feedline.producer.formats.columns import UNNAMED, Selection
from feedline.producer.formats.columns_arrow import arrow
from feedline.producer.formats.columns_tables import Format, read_tables
from feedline.producer.formats.paths import FileError, Paths, expand, naming, open_binary
from feedline.protocol.errors import UsageError

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

BLOCK_CHARS = 1 << 20
MAX_ROW_BYTES = 256 << 20  # Far above any real row, and well below the 2 GiB of an Arrow string array.


def read_text(
    paths: Paths, *, encoding: str = "utf-8", verbatim: bool = False, stream: bool | None = None, parallel: int = 16
) -> Pipeline:
    """The lines of text files, plain or gzipped, as strings without their line ends.

    Blank lines and spaces at the end of a line are left out, unless `verbatim`, which files that pair up
    line by line need. `stream` and `parallel` are as for `read_parquet`.
    """
    return read_tables(expand(paths, (".txt", ".text")), _Text(encoding, verbatim), stream, parallel)


def blocks(path: str, encoding: str) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines in UTF-8, each line ending in "\\n", with the first one's number. At least one, if empty."""
    with open_binary(path, decompress=True) as file:
        try:
            text = io.TextIOWrapper(file, encoding)
        except (LookupError, TypeError):
            raise UsageError(f"{encoding!r} is not a text encoding that Python knows") from None
        line = 1
        block = _read(text, path).removeprefix("\ufeff".encode())
        while True:
            if len(block) > MAX_ROW_BYTES:
                raise FileError(f"{path!r} has a line of over {MAX_ROW_BYTES >> 20} MiB, at or after line {line:,}")
            yield line, block if block.endswith(b"\n") or not block else block + b"\n"
            line += block.count(b"\n")
            if not (block := _read(text, path)):
                return


def _read(text: io.TextIOWrapper, path: str) -> bytes:
    try:
        with naming(path):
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
        self.options = encoding, verbatim

    def tables(self, shard: Any) -> Iterator[Any]:
        pa, compute = arrow(), arrow("compute")
        encoding, verbatim = self.options
        for _, block in blocks(shard, encoding):
            lines = compute.split_pattern(pa.array([block], pa.string()), "\n").flatten()[:-1]
            if not verbatim:
                is_blank = compute.or_(compute.utf8_is_space(lines), compute.equal(lines, ""))
                lines = compute.ascii_rtrim(lines.filter(compute.invert(is_blank)), " ")
            yield pa.table({UNNAMED: lines})
