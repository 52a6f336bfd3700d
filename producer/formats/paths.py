"""Find and open the files that a reader's `paths` argument names, on disk or behind an fsspec URL."""

from __future__ import annotations

import contextlib
import glob
import io
import logging
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

from feedline.producer.formats.export_note import check_complete
from feedline.protocol.errors import FeedlineError, UsageError
from feedline.protocol.extras import need

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

RETRY_PAUSES_S = (0.0, 0.25, 1.0, 4.0, 10.0)  # Rides out a store's restart; starts afresh after any progress.
REMOTE_BLOCK_BYTES = 4 << 20  # Large enough to hide a request's latency.
MAX_BRACE_NAMES = 10_000_000  # Far above any real count of shards.
GZIP_MAGIC = b"\x1f\x8b\x08"

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# What Spark and others leave beside data. Not every name with "_": cameras write _DSC0001.JPG.
_MARKERS = ("_SUCCESS", "_temporary", "_metadata", "_common_metadata", "_delta_log", "__MACOSX")
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}")

log = logging.getLogger("feedline")


class FileError(FeedlineError):
    """A file that is missing, damaged, or not in the format that its reader expects."""


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def expand(paths: Paths, suffixes: Sequence[str] | None = None) -> list[str]:
    """The files that `paths` names, as absolute paths or URLs: a list's in its order, a folder's or pattern's sorted.

    A folder gives every file below it, except hidden ones and markers such as _SUCCESS. With `suffixes`
    (such as ".csv"), it gives those that end so, in any letter case, gzipped or not; if none does, numbered files with
    no extension. `{000..127}` stands for each number of that range.
    """
    entries = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    found: list[str] = []
    for entry in sorted(entries, key=str) if isinstance(entries, set | frozenset) else entries:
        if not isinstance(entry, str | os.PathLike) or entry == "":
            raise UsageError(f"paths must be a path, a pattern, a folder, a URL or a list of those, not {entry!r:.80}")
        for name in _unbrace(os.fspath(entry)):
            with naming(name):
                found += _expand_url(name, suffixes) if is_url(name) else _expand_local(name, suffixes)
    if not found:
        raise UsageError("the list of paths is empty. If it came from glob(), that pattern matches nothing.")
    for folder in {file.rpartition("/")[0] for file in found if not is_url(file)}:
        check_complete(folder)
    return found


def open_binary(path: str, *, decompress: bool = False) -> BinaryIO:
    """Open a file for buffered, seekable reading. With `decompress`, one that starts as gzip does is unpacked.

    A missing file, damaged gzip data and a remote read that keeps failing each raise a FileError.
    """
    with naming(path):
        file = io.BufferedReader(_Remote(path), REMOTE_BLOCK_BYTES) if is_url(path) else open(path, "rb")  # noqa: SIM115
        if decompress and file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC):
            return cast(BinaryIO, io.BufferedReader(_Gunzipped(file, path), 1 << 16))
    return cast(BinaryIO, file)


def is_gzip(path: str) -> bool:
    with open_binary(path) as file:
        return file.read(len(GZIP_MAGIC)) == GZIP_MAGIC


def is_plain(path: str) -> bool:
    """Whether a file can be read in place: it is local, and not gzipped."""
    return not (is_url(path) or is_gzip(path))


def file_size(path: str) -> int:
    """The bytes that a file takes as it is stored."""
    with open_binary(path) as file:
        return file.seek(0, os.SEEK_END)


def relative_names(files: Sequence[str]) -> list[str]:
    """The files' names below their common folder, which are the same for a copy in another place."""
    start = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071 (commonpath would rewrite "://")
    return [file[start:] for file in files]


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Turn the system's and gzip's errors into a FileError that names the file."""
    try:
        yield
    except FeedlineError:
        raise
    except FileNotFoundError:
        raise FileError(f"{path!r} doesn't exist") from None
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"can't read {path!r}: {error}") from error


def _unbrace(name: str) -> Iterator[str]:
    match = _BRACES.search(name)
    if match is None or os.path.exists(name):
        yield name
        return
    first, last = match.groups()
    if not 0 <= int(last) - int(first) < MAX_BRACE_NAMES:
        raise UsageError(f"the range in {name!r} must rise, over at most {MAX_BRACE_NAMES:,} numbers")
    for number in range(int(first), int(last) + 1):
        yield from _unbrace(f"{name[: match.start()]}{number:0{len(first)}}{name[match.end() :]}")


def _expand_local(name: str, suffixes: Sequence[str] | None) -> list[str]:
    name = os.path.expanduser(name)
    if os.path.exists(name) or not glob.has_magic(name):
        os.stat(name)
        path = os.path.abspath(name)
        return _choose(path, _walk(path), suffixes) if os.path.isdir(path) else [path]
    matches = sorted(os.path.abspath(match) for match in glob.glob(name, recursive=True))
    matches = [match for match in matches if not os.path.basename(match).startswith(_MARKERS)]
    files = [match for match in matches if not os.path.isdir(match)]
    if not matches:
        raise FileError(f"no file matches {os.path.abspath(name)!r}")
    return files or _choose(name, sorted({file for folder in matches for file in _walk(folder)}), suffixes)


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link to one of its own parents.
        return
    for entry in list(os.scandir(folder)):
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        else:
            yield entry.path


def _is_hidden(name: str) -> bool:
    return name.startswith((".", *_MARKERS))


def _choose(folder: str, files: Iterable[str], suffixes: Sequence[str] | None) -> list[str]:
    chosen = everything = sorted(files)
    if suffixes is not None:
        ending = re.compile(rf"({'|'.join(map(re.escape, suffixes))})(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
        chosen = [file for file in everything if ending.search(file)]
        chosen = chosen or [file for file in everything if _is_unmarked_shard(os.path.basename(file))]
    if not chosen:
        wanted = "files" if suffixes is None else f"{', '.join(suffixes)} files"
        advice = f" To read others, give a pattern, such as {folder + '/*'!r}." if everything else ""
        raise FileError(f"the folder {folder!r} holds no {wanted}.{advice}")
    return chosen


def _is_unmarked_shard(name: str) -> bool:
    """As in train-00000-of-01024 or part-00000.gz, but not README."""
    return "." not in name.removesuffix(".gz") and any(map(str.isdigit, name))


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        return cast(tuple[Any, str], need("fsspec", "formats").url_to_fs(url))
    except (ImportError, ValueError) as error:
        raise FileError(f"can't open {url!r}: {error}") from None


def _expand_url(url: str, suffixes: Sequence[str] | None) -> list[str]:
    filesystem, path = _filesystem(url)
    web = url.startswith(("http://", "https://"))  # There, "?" starts a query, and any page passes for a folder.
    if "*" in url.partition("?")[0] if web else glob.has_magic(path) and not filesystem.exists(path):
        found = sorted(name for name, facts in filesystem.glob(path, detail=True).items() if facts["type"] == "file")
        found = [name for name in found if not _is_hidden(name.rpartition("/")[2])]
        if not found:
            raise FileError(f"no file matches {url!r}")
    elif url.endswith("/") if web else filesystem.info(path)["type"] == "directory":
        below = (name for name in filesystem.find(path) if not any(map(_is_hidden, name[len(path) :].split("/"))))
        found = _choose(url, below, suffixes)
    else:
        return [url]
    first, chain, rest = url.partition("::")
    root = first.rstrip("/")
    # Keep the URL's own start, which may hold a host or a user that the listing leaves out.
    start = root.removesuffix(path.rstrip("/")) if root.endswith(path.rstrip("/")) else None
    return [(filesystem.unstrip_protocol(name) if start is None else start + name) + chain + rest for name in found]


class _Remote(io.RawIOBase):
    """A file behind a URL. A read that breaks is tried again from the same byte, on a new connection."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._position = 0
        self._file: Any = None
        self._size: int | None = None
        self._retrying(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size is None:
            raise FileError(f"the server doesn't give the size of {self.name!r}. Download the file first.")
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._retrying(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(REMOTE_BLOCK_BYTES), b""))

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _retrying(self, count: int) -> bytes:
        pauses = iter(RETRY_PAUSES_S)
        while True:
            try:
                return self._fetch(count)
            except FeedlineError:
                raise
            except Exception as error:  # Each store's client has errors of its own.
                self._disconnect()
                # fsspec reports a web server that is down or busy as a missing file.
                cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
                if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
                    raise FileError(f"{self.name!r} doesn't exist") from None
                problem = f"can't read {self.name!r} at byte {self._position:,}: {cause!r:.300}"
                final = isinstance(cause, PermissionError | ValueError) or getattr(cause, "status", None) in (401, 403)
                if final or (pause := next(pauses, None)) is None:
                    raise FileError(problem) from error
                log.warning("%s. Trying again.", problem)
                time.sleep(pause)

    def _fetch(self, count: int) -> bytes:
        if self._file is None:
            filesystem, path = _filesystem(self.name)
            self._file = filesystem.open(path, "rb", cache_type="none")
            size = getattr(self._file, "size", None)
            if size is None and self._file.seekable():
                size = self._file.seek(0, os.SEEK_END)
            if self._size not in (None, size):
                raise FileError(f"{self.name!r} changed while it was being read")
            self._size = size
        if self._size is not None:
            count = min(count, self._size - self._position)
        if count <= 0:
            return b""
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        data: bytes = self._file.read(count)
        if not data and self._size is not None:
            raise EOFError(f"the answer ended before byte {self._size:,}")
        return data

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):
                file.close()


class _Gunzipped(io.RawIOBase):
    """The contents of a gzip file. It owns `packed`."""

    def __init__(self, packed: io.BufferedReader[Any], path: str) -> None:
        self.name = path
        self._packed = packed
        self._gzip = need("isal.igzip", "formats").IGzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._checked():
            return int(self._gzip.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._checked():
            return int(self._gzip.readinto(buffer))

    def close(self) -> None:
        self._packed.close()
        super().close()

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, need("isal.isal_zlib").error) as error:
            raise FileError(f"{self.name!r} is damaged or cut short: gzip says {error}") from None
