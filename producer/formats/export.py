"""Fill a folder with shards, so that it reads as complete only once it is."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.producer.formats import export_encoders
from feedline.producer.formats.export_note import write_note
from feedline.producer.formats.export_shards import ParquetShard, Shard, TarShard
from feedline.producer.formats.paths import FileError
from feedline.protocol.errors import UsageError

SHARD_BYTES = 128 << 20  # When no count is given: small enough to shuffle by, large enough for an object store.
MAX_HELD_BYTES = 256 << 20  # Among all the shards that are filled in turn.
MAX_SHARDS = 99_999  # Five digits keep the names in order.
STAGING = ".unfinished"


class Format(NamedTuple):
    suffix: str
    encode: Callable[[Any], Any]
    shard: type[Shard]


FORMATS = {
    "tfrecord": Format(".tfrecord", export_encoders.tfrecord, Shard),
    "webdataset": Format(".tar", export_encoders.webdataset, TarShard),
    "parquet": Format(".parquet", export_encoders.parquet, ParquetShard),
}
_OUR_SHARD = re.compile(rf"part-\d{{5,}}-of-\d{{5,}}({'|'.join(re.escape(each.suffix) for each in FORMATS.values())})")


@contextlib.contextmanager
def claimed(folder: str, overwrite: bool) -> Iterator[None]:
    """Lock the folder, and give it an empty, hidden folder to write in. That goes when the block ends."""
    staging = os.path.join(folder, STAGING)
    with contextlib.ExitStack() as stack:
        try:
            os.makedirs(folder, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another export is writing to {folder!r}. Wait for it, or choose another.") from None
            present = sorted(name for name in os.listdir(folder) if not name.startswith((".", "lost+found")))
            if present and not overwrite:
                raise UsageError(
                    f"{folder!r} isn't empty: it holds {present[0]!r}. Choose another folder, or pass overwrite=True "
                    "(--overwrite), which replaces an earlier export's shards and leaves other files."
                )
            shutil.rmtree(staging, ignore_errors=True)  # What a killed export left.
            os.mkdir(staging)
        except OSError as error:
            raise FileError(f"can't write to {folder!r}: {error}") from None
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield


def write_shards(rows: Iterable[Any], folder: str, format: Format, count: int | None, total: int | None) -> list[str]:
    """Write encoded rows into a claimed folder, as `count` shards or as many as they need. Return their paths.

    Shards hold consecutive rows, unless `count` is given and `total` isn't known: then rows are dealt out in turn.
    """
    shards: list[Shard] = []
    dealing = count is not None and total is None
    written = 0
    try:
        for number, row in enumerate(rows):
            if count is None:
                slot = len(shards) - (1 if shards and shards[-1].size < SHARD_BYTES else 0)
            else:
                slot = number % count if total is None else number * min(count, total) // total
            with _writing(folder):
                if slot == len(shards):
                    if shards and not dealing:
                        shards[-1].close()
                    shards.append(format.shard(os.path.join(folder, STAGING, f".{slot}")))
                shard = shards[slot]
                shard.add(row, number)
                if shard.is_due() or (dealing and shard.held_bytes * len(shards) > MAX_HELD_BYTES):
                    shard.flush()
            written += 1
        if not shards:
            raise UsageError("the pipeline gave no samples, so there is nothing to export")
        with _writing(folder):
            for shard in shards if dealing else shards[-1:]:
                shard.close()
            staged = [shard.path for shard in shards]
            format.shard.reconcile(staged)
            return _publish(staged, folder, format.suffix, written)
    finally:
        for shard in shards:
            with contextlib.suppress(OSError):
                shard.abandon()


@contextlib.contextmanager
def _writing(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"can't write to {folder!r}: {error}") from None


def _publish(staged: list[str], folder: str, suffix: str, rows: int) -> list[str]:
    """Replace the folder's shards. Feedline's readers refuse the folder from the first change to the last."""
    paths = [os.path.join(folder, f"part-{number:05}-of-{len(staged):05}{suffix}") for number in range(len(staged))]
    for path in staged:
        _sync(path)
    write_note(folder, rows=rows, complete=False)
    _sync(folder)
    for name in filter(_OUR_SHARD.fullmatch, os.listdir(folder)):
        os.unlink(os.path.join(folder, name))
    for source, path in zip(staged, paths):
        os.rename(source, path)
    _sync(folder)
    write_note(folder, rows=rows, complete=True)
    return paths


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
