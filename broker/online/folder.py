"""The state folder: its lock, and a log of checksummed records for each stream, table and variable."""

from __future__ import annotations

import fcntl
import os
import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from zlib import crc32

import platformdirs

from feedline.broker.online.kept import Change, Head, Part, Record
from feedline.protocol.errors import DataLost, FeedlineError
from feedline.protocol.memory import STAMP
from feedline.protocol.messages import Decoder, encode
from feedline.protocol.stock import Parcel

FORMAT = 2
_READABLE = (1, 2)  # The second only adds records.
_MAGIC = b"feedline"
_FILE_HEAD = struct.Struct("<8sIQ")  # The magic, the format, and the bytes that had been synced at the last write.
_RECORD_HEAD = struct.Struct("<IQI")  # The sizes of its message and its chunk, and their checksum.
_SUM = struct.Struct("<I")  # Follows each head, and covers it.
_FIRST_RECORD = _FILE_HEAD.size + _SUM.size
_decode = Decoder(Head | Change | Part)


def default_folder(port: int) -> Path:
    """One for each port, so that brokers on one machine don't meet."""
    return platformdirs.user_state_path("feedline") / f"broker-{port}"


class Spoiled(OSError):
    """The old file has been replaced, and the new one may not be on disk."""


def _summed(head: bytes) -> bytes:
    return head + _SUM.pack(crc32(head))


def _read_head(file: BinaryIO, shape: struct.Struct) -> tuple[Any, ...] | None:
    data = file.read(shape.size + _SUM.size)
    return shape.unpack_from(data) if len(data) > shape.size and data == _summed(data[: shape.size]) else None


def _sync(fd: int) -> None:
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(fd, full)
    else:
        os.fsync(fd)


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _sync(fd)
    finally:
        os.close(fd)


class StateFolder:
    """It is made by the first write, so a broker that serves only pipelines needs none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BinaryIO | None = None
        self._opening = threading.Lock()

    def open(self) -> None:
        try:
            with self._opening:
                self._lock = self._lock or self._locked()
        except OSError as error:
            raise FeedlineError(f"can't use the state folder {self.path}: {error.strerror}") from None

    def _locked(self) -> BinaryIO:
        self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        file = (self.path / "FORMAT").open("a+b", buffering=0)
        try:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FeedlineError(f"another broker is using {self.path}. Give each its own --state.") from None
            file.seek(0)
            text = file.read(100).decode(errors="replace").strip()
            if text not in ("", *(f"feedline-state {number}" for number in _READABLE)):
                raise FeedlineError(f"{self.path} has the format {text!r}, and this Feedline reads 1 to {FORMAT}")
            if text != f"feedline-state {FORMAT}":
                file.truncate(0)
                file.write(f"feedline-state {FORMAT}\n".encode())
                _sync(file.fileno())
                _sync_folder(self.path.parent)
        except BaseException:
            file.close()
            raise
        for draft in self._named(".new"):
            draft.unlink()
        return file

    def _named(self, suffix: str) -> list[Path]:
        return sorted(p for p in self.path.glob(f"*{suffix}") if re.fullmatch("[0-9a-f]{32}", p.stem))

    def files(self) -> list[str]:
        return [path.name for path in self._named(".log")] if self._lock else []

    def read(self, name: str, room: Callable[[int], Parcel]) -> Iterator[Record]:
        """A bad record among those that were synced is damage. After them it is a torn tail, which is cut off."""
        path = self.path / name
        try:
            with path.open("r+b") as file:
                head, size = _read_head(file, _FILE_HEAD), os.fstat(file.fileno()).st_size
                if head is None or head[0] != _MAGIC or head[1] not in _READABLE:
                    raise DataLost(f"the head of {path} is damaged, or of another format")
                end = _FIRST_RECORD
                while record := _read_record(file, size, room):
                    end = file.tell()
                    yield record
                if end < head[2]:
                    problem = f"ends at byte {size} of {head[2]}" if size < head[2] else f"is damaged after byte {end}"
                    raise DataLost(f"{path} {problem}")
                file.truncate(end)
                _commit(file, end)
        except OSError as error:
            raise DataLost(f"{path} can't be read: {error.strerror}") from None

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def save(self, name: str, records: Iterable[Record] | None, after_bytes: int) -> int:
        """Returns the file's size, once it is on disk."""
        self.open()
        path = self.path / name
        if records is None:
            path.unlink(missing_ok=True)
            _sync_folder(self.path)
            return 0
        if after_bytes:
            with path.open("r+b") as file:
                file.truncate(after_bytes)  # A write that failed may have left some bytes.
                return _write(file, records, after_bytes)
        draft = path.with_suffix(".new")
        try:
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
                size = _write(new, records, _FIRST_RECORD)
                _sync(new.fileno())
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise
        try:
            _sync_folder(self.path)
        except OSError as error:
            raise Spoiled(error.errno, error.strerror) from None
        return size

    def close(self) -> None:
        if self._lock:
            self._lock.close()


def _read_record(file: BinaryIO, file_bytes: int, room: Callable[[int], Parcel]) -> Record | None:
    head = _read_head(file, _RECORD_HEAD)
    if head is None or file.tell() + head[0] + head[1] > file_bytes:
        return None
    message, parcel = file.read(head[0]), room(head[1] + STAMP.size) if head[1] else None
    checksum = crc32(message)
    if parcel:
        file.readinto(parcel.memory.data[STAMP.size :])  # type: ignore[attr-defined]
        checksum = crc32(parcel.memory.data[STAMP.size :], checksum)
    return (_decode(message), parcel) if checksum == head[2] else None


def _write(file: BinaryIO, records: Iterable[Record], offset: int) -> int:
    file.seek(offset)
    for record, parcel in records:
        message, chunk = encode(record), parcel.memory.data[STAMP.size :] if parcel else memoryview(b"")
        file.write(_summed(_RECORD_HEAD.pack(len(message), len(chunk), crc32(chunk, crc32(message)))) + message)
        file.write(chunk)
    file.flush()
    return _commit(file, file.tell())


def _commit(file: BinaryIO, size: int) -> int:
    """The head is written after the sync, so it never claims a byte that a power cut could take."""
    _sync(file.fileno())
    os.pwrite(file.fileno(), _summed(_FILE_HEAD.pack(_MAGIC, FORMAT, size)), 0)
    return size
