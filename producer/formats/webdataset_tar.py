"""Walk the files in a tar archive.

The tarfile module takes about ten times as long for each member, and reads an archive that was cut between two members
as if it were whole.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from feedline.producer.formats.paths import FileError, naming, open_binary

BLOCK = 512
MAX_MEMBER_BYTES = 4 << 30  # A member is held in memory whole.

_ZEROS = bytes(BLOCK)
_FILE_KINDS = b"0\x007"
_DESCRIBING_KINDS = b"xXL"  # A pax header or GNU long name, which belongs to the next member.
_UNREADABLE_KINDS = {ord("1"): "a hard link", ord("2"): "a symbolic link", ord("S"): "a sparse file"}


def read_members(path: str, *, contents: bool = True) -> Iterator[tuple[str, bytes]]:
    """(name, contents) for each file in the archive, which may be gzipped, or several archives end to end."""
    with open_binary(path, decompress=True) as file, naming(path):
        overrides: dict[bytes, bytes] = {}
        name, ended = None, False
        while len(header := file.read(BLOCK)) == BLOCK:
            if ended := header == _ZEROS:
                continue
            try:
                size, kind = _checked_size(header), header[156]
                if kind in _DESCRIBING_KINDS:
                    text = _read(file, size)
                    overrides |= {b"path": text.rstrip(b"\0")} if kind == ord("L") else _pax_fields(text)
                    continue
                stored = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    stored = header[345:500].partition(b"\0")[0] + b"/" + stored
                if overrides:
                    stored, size = overrides.get(b"path", stored), int(overrides.get(b"size", size))
                    kind = ord("S") if any(key.startswith(b"GNU.sparse") for key in overrides) else kind
                    overrides = {}
                name = stored.decode(errors="surrogateescape")
                if kind in _UNREADABLE_KINDS:
                    raise FileError(
                        f"{name!r} in {path!r} is {_UNREADABLE_KINDS[kind]}. "
                        "Pack the shard with tar --dereference --hard-dereference, and without --sparse."
                    )
                if contents or size < 0:
                    data = _read(file, size)
                else:
                    data = b""
                    file.seek(size + -size % BLOCK, os.SEEK_CUR)
            except ValueError as error:
                raise _damaged(path, name, str(error)) from None
            if kind in _FILE_KINDS:
                yield name, data
        if not ended:
            raise _damaged(path, name, "it has no end-of-archive mark")


def _damaged(path: str, name: str | None, cause: str) -> FileError:
    if name is None:
        return FileError(f"{path!r} isn't a tar archive, plain or gzipped, or is damaged at its start: {cause}")
    return FileError(f"{path!r} is damaged or cut short, at or after its member {name!r}: {cause}")


def _checked_size(header: bytes) -> int:
    # Adler-32's low half is 1 + the sum of the bytes, for up to 256 of them. The checksum counts itself as spaces.
    total = (zlib.adler32(header[:148]) & 0xFFFF) + (zlib.adler32(header[156:400]) & 0xFFFF)
    total += (zlib.adler32(header[400:]) & 0xFFFF) - 3 + 8 * ord(" ")
    if header[148:156].strip(b"\0 ").lstrip(b"0") != b"%o" % total:
        raise ValueError("a header's checksum is wrong")
    return (
        int.from_bytes(header[125:136], "big") if header[124] == 0x80 else int(header[124:136].strip(b"\0 ") or b"0", 8)
    )


def _read(file: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= MAX_MEMBER_BYTES:
        raise ValueError(f"a member claims {size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}")
    data = file.read(size)
    if len(data) < size:
        raise ValueError(f"{len(data):,} of a member's {size:,} bytes are there")
    file.read(-size % BLOCK)
    return data


def _pax_fields(text: bytes) -> dict[bytes, bytes]:
    """Records of the form "LENGTH key=value\\n"."""
    fields, start = {}, 0
    while start < len(text):
        space = text.index(b" ", start)
        end = start + int(text[start:space])
        key, value = text[space + 1 : max(end - 1, 0)].split(b"=", 1)
        fields[key], start = value, end
    return fields
