"""Temporary files that hold unpacked data: written once on a machine, and removed when their last user has gone."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import IO, Any

from feedline.producer.formats.paths import FileError, is_url, naming, open_binary, relative_names

LAYOUT_VERSION = 2
UNPACK_LIMIT_BYTES = 2 << 30  # What a reader copies unasked where it has another way: seconds of work at the start.
STAMP_BYTES = 1 << 14
COPY_BYTES = 1 << 20


def stamps(files: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each file's name, its size and a checksum of its two ends: cheap, and the same for a copy elsewhere."""
    found = []
    for name, path in zip(relative_names(files), files):
        with naming(path), open_binary(path) as file:
            head = file.read(STAMP_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - STAMP_BYTES))
            found.append((name, size, zlib.crc32(head + file.read())))
    return found


class Scratch:
    """A folder shared by all the processes that unpack the same files in the same way.

    Each holds a shared lock on it. A folder that nobody has locked is removed by whoever
    passes next, so that even killed processes leave nothing for long.
    """

    def __init__(self, files: Sequence[str], recipe: Any) -> None:
        self.stamps = stamps(files)
        self.recipe = ascii(recipe)
        changed = [0 if is_url(path) else os.stat(path).st_mtime_ns for path in files]
        self._key = hashlib.sha256(
            ascii((LAYOUT_VERSION, files, self.stamps, changed, self.recipe)).encode()
        ).hexdigest()
        self._folder: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_folder": None}

    def hold(self) -> str:
        """The folder, which stays for as long as this object lives."""
        while self._folder is None:
            root = _root()
            folder = os.path.join(root, self._key[:32])
            os.makedirs(folder, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Swept before we had it locked.
                lock = os.open(folder, os.O_RDONLY)
                weakref.finalize(self, _release, lock, root)
                fcntl.flock(lock, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(lock), os.stat(folder)):
                    self._folder = folder
                    _sweep(root)
        return self._folder

    def entry(self, name: str, write: Callable[[str], object]) -> str:
        """The path of a file or folder, which `write(path)` makes unless another process has."""
        path = os.path.join(self.hold(), hashlib.sha256(ascii(name).encode()).hexdigest()[:32])
        if os.path.exists(path):
            return path
        try:
            with open(os.path.join(self.hold(), "writer"), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not os.path.exists(path):
                    with tempfile.TemporaryDirectory(dir=self.hold()) as draft:
                        write(os.path.join(draft, "entry"))
                        os.rename(os.path.join(draft, "entry"), path)
        except OSError as error:
            raise FileError(
                f"can't unpack {name!r} into {tempfile.gettempdir()!r}: {error}. "
                "If that disk is full, set TMPDIR to a folder with more room."
            ) from error
        return path

    def copy_of(self, name: str, open_source: Callable[[], IO[bytes]]) -> str:
        """The path of an entry with the bytes that `open_source()` gives."""

        def write(path: str) -> None:
            with open_source() as source, open(path, "wb") as target:
                shutil.copyfileobj(source, target, COPY_BYTES)

        return self.entry(name, write)

    def plain(self, path: str) -> str:
        """The path of a local, unpacked copy of a remote or gzipped file."""
        return self.copy_of(path, lambda: open_binary(path, decompress=True))


def _root() -> str:
    root = os.path.join(tempfile.gettempdir(), f"feedline-tables-{os.getuid()}")
    os.makedirs(root, 0o700, exist_ok=True)
    facts = os.lstat(root)
    if facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise FileError(f"{root!r} is open to other users. Remove it, or set TMPDIR to another folder.")
    return root


def _release(lock: int, root: str) -> None:
    os.close(lock)
    with contextlib.suppress(OSError):
        _sweep(root)


def _sweep(root: str) -> None:
    for name in os.listdir(root):
        folder = os.path.join(root, name)
        with contextlib.suppress(OSError):  # In use, or already gone.
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(lock), os.stat(folder)):
                    shutil.rmtree(folder)
            finally:
                os.close(lock)
