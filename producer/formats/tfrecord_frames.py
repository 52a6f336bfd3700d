"""TFRecord's framing: each record is a length, the length's checksum, the data, and the data's checksum."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.paths import FileError, is_url, naming, open_binary
from feedline.protocol.extras import need
from feedline.protocol.runs import at_each_byte

BLOCK_BYTES = 1 << 20  # Large enough for numpy to pay, and small enough to hold for each open shard.
MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.
FEW_RECORDS = 64  # In a block. Checking so few one by one costs less than the copy that checking all at once needs.
HEAD, TAIL = 12, 4

_MASK = 0xA282EAD8
_RESET = 0x9BE09BAB  # The four bytes whose CRC-32C is 0, which is also that of no bytes.
_LENGTH = struct.Struct("<Q")

Offsets = NDArray[np.int64]


class Block(NamedTuple):
    """Records whose data lie in `data` from `starts` to `ends`. The first is record `first` of its file."""

    data: bytes
    starts: Offsets
    ends: Offsets
    first: int


def frame(record: bytes) -> bytes:
    length = _LENGTH.pack(len(record))
    return b"".join((length, _checksum(length), record, _checksum(record)))


def read_blocks(path: str) -> Iterator[Block]:
    """A file's records, with their checksums verified."""
    with open_binary(path) as file, naming(path):
        head = file.read(HEAD)
    plain = _head_is_sound(head)  # A record of 559,903 bytes starts just as gzip does.
    with open_binary(path, decompress=not plain) as file, naming(path):
        rewinds = plain and not is_url(path)  # Reading part of a record again costs less than copying a block to it.
        data, first = b"", 0
        wanted = block_bytes = _block_bytes(_LENGTH.unpack_from(head)[0] if plain else 0)
        while more := file.read(wanted):
            data += more
            bounds = _find_records(data)
            if len(bounds) > 1:
                edges = np.array(bounds)
                block = Block(data, edges[:-1] + HEAD, edges[1:] - TAIL, first)
                _verify(block, path)
                yield block
                data, first = data[bounds[-1] :], first + len(bounds) - 1
                block_bytes = _block_bytes(bounds[-1] // len(bounds))
            wanted = block_bytes
            if len(data) >= HEAD:
                (length,) = _LENGTH.unpack_from(data)
                if not _head_is_sound(data) or length > MAX_RECORD_BYTES:
                    raise _damaged(path, first, data)
                wanted = max(wanted, HEAD + length + TAIL - len(data))
                if rewinds and len(bounds) > 1:
                    file.seek(-len(data), os.SEEK_CUR)
                    data, wanted = b"", wanted + len(data)
        if data:
            raise FileError(f"{path!r} is cut short: it ends {len(data):,} bytes into record {first:,}")


def _block_bytes(record_bytes: int) -> int:
    """Parsing a block costs much the same for one record as for a hundred."""
    return min(max(BLOCK_BYTES, FEW_RECORDS * record_bytes), 4 * BLOCK_BYTES)


def _find_records(data: bytes) -> list[int]:
    """Where each whole record starts, and where the last one ends."""
    bounds, at, size, unpack = [], 0, len(data), _LENGTH.unpack_from
    try:
        while at <= size:
            bounds.append(at)
            at += unpack(data, at)[0] + 16  # HEAD + TAIL
    except struct.error:
        pass
    return bounds


def _verify(block: Block, path: str) -> None:
    if len(block.starts) > FEW_RECORDS and _is_sound(block):
        return
    view = memoryview(block.data)
    for number, (start, end) in enumerate(zip(block.starts.tolist(), block.ends.tolist()), block.first):
        head = block.data[start - HEAD : start]
        if not _head_is_sound(head) or _checksum(view[start:end]) != view[end : end + TAIL]:
            raise _damaged(path, number, head)


def _is_sound(block: Block) -> bool:
    """Check all of a block's checksums in one call.

    A CRC that reads its own value, xored with a constant, is back in its first state. So with that written over each
    stored checksum, a sound block sums to 0, and damage anywhere carries through to the end.
    """
    copy = bytearray(memoryview(block.data)[: block.ends[-1] + TAIL])
    words = at_each_byte(copy, "<u4")
    places = np.concatenate([block.starts - TAIL, block.ends])
    rotated = words[places] - np.uint32(_MASK)
    words[places] = (rotated >> 17 | rotated << 15) ^ np.uint32(_RESET)
    return bool(_crc32c()(copy) == 0)


def _damaged(path: str, number: int, head: bytes) -> FileError:
    if number == 0 and not _head_is_sound(head):
        return FileError(f"{path!r} isn't a TFRecord file, plain or gzipped: its first checksum is wrong")
    return FileError(f"{path!r} is damaged: the checksum of record {number:,} is wrong")


def _head_is_sound(data: bytes) -> bool:
    return _checksum(data[:8]) == data[8:HEAD]


def _checksum(data: bytes | memoryview) -> bytes:
    crc: int = _crc32c()(data)
    return (((crc >> 15 | crc << 17) + _MASK) & 0xFFFF_FFFF).to_bytes(4, "little")


@functools.cache
def _crc32c() -> Any:
    return need("fastcrc", "formats").crc32.iscsi
