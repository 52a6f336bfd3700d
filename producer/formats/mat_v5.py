"""Copy a real, dense variable out of a MAT-file of version 5 to 7, piece by piece. SciPy would hold all of it."""

from __future__ import annotations

import os
import shutil
import struct
import tempfile
import zlib
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns import size_of
from feedline.producer.formats.columns_arrays import Mapped, copy_tiles
from feedline.producer.formats.paths import is_plain, open_binary

HEADER_BYTES = 128  # Ends with the version and the byte order.
HEAD_BYTES = 4096  # Enough for a variable's flags, dimensions and name.
PIECE_BYTES = 1 << 16
COMPRESSED = 15
LOGICAL, COMPLEX = 0x200, 0x800
CLASSES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6))
STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}


@dataclass(frozen=True)
class Dense:
    """A variable. MATLAB may store its values in a narrower type than its class."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stored: np.dtype[Any]
    start: int  # Of its element in the file; of the zlib stream, if `packed_bytes`.
    packed_bytes: int
    values_at: int  # From the start of the element, unpacked.

    def copy(self, path: str, axes: list[int], target: NDArray[Any]) -> None:
        """Fill `target` with the variable, transposed by `axes`."""
        with open_binary(path, decompress=True) as file, tempfile.NamedTemporaryFile() as plain:
            file.seek(self.start)
            local, offset = plain.name, self.values_at
            if self.packed_bytes:
                _inflate(file, self.packed_bytes, plain)
            elif not is_plain(path):
                shutil.copyfileobj(file, plain)
            else:
                local, offset = path, self.start + self.values_at
            plain.flush()
            if os.path.getsize(local) < offset + size_of(self.shape, self.stored):
                raise ValueError("it is cut short")
            copy_tiles(Mapped(local, offset, self.stored, self.shape[::-1]).view().T.transpose(axes), target)


def find_dense(file: IO[bytes], name: str) -> Dense | None:
    """That variable, unless it is of another kind or the file is of version 4."""
    order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(file.read(HEADER_BYTES)[-4:])
    while order and (tag := file.read(8)):
        kind, size = struct.unpack(f"{order}II", tag)
        start, head = file.tell(), file.read(min(size, HEAD_BYTES))
        file.seek(start + size)
        head = zlib.decompressobj().decompress(head, HEAD_BYTES) if kind == COMPRESSED else tag + head
        (flags,) = struct.unpack_from(f"{order}I", head, 16)
        if flags & 0xFF not in CLASSES or flags & COMPLEX:
            continue
        _, shape_at, shape_bytes, at = _element(head, 24, order)
        _, name_at, name_bytes, at = _element(head, at, order)
        if head[name_at : name_at + name_bytes].decode("latin-1") != name:
            continue
        shape = struct.unpack_from(f"{order}{shape_bytes // 4}i", head, shape_at)
        code, values_at, values_bytes, _ = _element(head, at, order)
        stored = np.dtype(order + STORED[code])
        if size_of(shape, stored) != values_bytes:
            raise ValueError(f"the variable {name!r} has {values_bytes:,} bytes, which don't make the shape {shape}")
        dtype = np.dtype(bool if flags & LOGICAL else CLASSES[flags & 0xFF])
        if kind == COMPRESSED:
            return Dense(shape, dtype, stored, start, size, values_at)
        return Dense(shape, dtype, stored, start - len(tag), 0, values_at)
    return None


def _element(head: bytes, at: int, order: str) -> tuple[int, int, int, int]:
    """Its type, where its data starts, the data's size, and where the next element starts."""
    kind, size = struct.unpack_from(f"{order}II", head, at)
    if kind >> 16:  # Up to four bytes lie in the tag itself.
        return kind & 0xFFFF, at + 4, kind >> 16, at + 8
    return kind, at + 8, size, at + 8 + (size + 7) // 8 * 8


def _inflate(source: IO[bytes], size: int, target: IO[bytes]) -> None:
    inflater = zlib.decompressobj()
    for start in range(0, size, PIECE_BYTES):
        target.write(inflater.decompress(source.read(min(PIECE_BYTES, size - start))))
