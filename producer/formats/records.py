"""Files of fixed-length records: raw ones, such as CIFAR-10's, and IDX, such as MNIST's."""

from __future__ import annotations

import math
import mmap
import os
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns_scratch import Scratch
from feedline.producer.formats.paths import FileError, Paths, expand, is_plain, naming, open_binary, relative_names
from feedline.producer.pipeline import Pipeline
from feedline.producer.reader import Reader
from feedline.producer.sources import indexed
from feedline.protocol.errors import whole_number

MAX_MAPPED_FILES = 64  # Rows are quickest to pick from a mapping, but each one holds a descriptor.
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Part(NamedTuple):
    path: str
    header: int
    rows: int


class Records(Reader):
    """Rows of one dtype and shape that lie back to back in each of `parts`."""

    columnar = True

    def __init__(self, parts: list[Part], dtype: str, shape: tuple[int, ...]) -> None:
        self.parts = parts
        self.dtype = np.dtype(dtype)
        self.shape = shape
        self.size = self.dtype.itemsize * math.prod(shape)
        self.firsts = np.cumsum([0] + [part.rows for part in parts])
        self.packed = {part.path for part in parts if not is_plain(part.path)}  # Too slow to read out of order.
        self.scratch = Scratch(sorted(self.packed), "records")
        self._mappings: dict[int, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mappings": {}}

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.columns(np.array([range(len(self))[index]]))[0]

    def columns(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        rows = np.empty((len(indices), self.size), np.uint8)
        owners = np.searchsorted(self.firsts, indices, side="right") - 1
        for number in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == number)
            self._read(number, indices[places] - self.firsts[number], rows, places)
        values = rows.view(self.dtype).reshape(len(indices), *self.shape)
        return values.astype(self.dtype.newbyteorder("="), copy=False)

    def _read(self, number: int, wanted: NDArray[np.int64], rows: NDArray[np.uint8], places: NDArray[np.intp]) -> None:
        """Set `rows[places]` to the `wanted` rows of one file."""
        (path, start, count), size = self.parts[number], self.size
        with naming(path), open(self.scratch.plain(path) if path in self.packed else path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            if places[-1] - places[0] + 1 == len(places) and (np.diff(wanted) == 1).all():
                _fill(rows[places[0] : places[-1] + 1], descriptor, start + int(wanted[0]) * size)
            elif number < MAX_MAPPED_FILES and os.fstat(descriptor).st_size >= start + count * size:  # Else SIGBUS.
                if number not in self._mappings:
                    self._mappings[number] = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
                stored = np.ndarray((count, size), np.uint8, self._mappings[number], start)
                rows[places] = stored.take(wanted, axis=0)
            else:
                view = rows.reshape(-1).data
                for at, offset in zip((places * size).tolist(), (start + wanted * size).tolist()):
                    if os.preadv(descriptor, [view[at : at + size]], offset) < size:
                        _fill(rows[at // size], descriptor, offset)

    def identity(self) -> Any:
        names = relative_names([part.path for part in self.parts])
        return ["records", names, [[part.header, part.rows] for part in self.parts], self.dtype.str, list(self.shape)]

    def origin(self, index: int) -> str:
        number = int(np.searchsorted(self.firsts, index, side="right")) - 1
        return f"record {index - self.firsts[number]} of {self.parts[number].path}"


def _fill(rows: NDArray[np.uint8], descriptor: int, offset: int) -> None:
    view = rows.reshape(-1).data
    while view:
        count = os.preadv(descriptor, [view], offset)
        if count == 0:
            raise EOFError("it has become shorter since the pipeline was built")
        view, offset = view[count:], offset + count


def read_records(paths: Paths, size: int, header: int = 0) -> Pipeline:
    """A uint8 array for each record of `size` bytes, after the first `header` bytes of each file. Indexed.

    cifar = fl.read_records("cifar-10-batches-bin/data_batch_*.bin", 1 + 3 * 32 * 32)
    """
    size, header = whole_number("size", size), whole_number("header", header, 0)
    parts = []
    for path in expand(paths):
        with open_binary(path, decompress=True) as file:
            length = file.seek(0, os.SEEK_END)
        rows, extra = divmod(length - header, size)
        if rows < 0 or extra:
            raise FileError(
                f"{path!r} has {length:,} bytes, which isn't a header of {header:,} and whole records of {size:,}. "
                "It is cut short or isn't a file of records, or else size or header is wrong."
            )
        parts.append(Part(path, header, rows))
    return indexed(Records(parts, "u1", (size,)))


def read_idx(paths: Paths) -> Pipeline:
    """An array, or a number, for each row of IDX files, plain or gzipped. Indexed.

    mnist = fl.zip(fl.read_idx("train-images-idx3-ubyte.gz"), fl.read_idx("train-labels-idx1-ubyte.gz"))
    """
    parts, layouts = zip(*map(_describe_idx, expand(paths)))
    for part, layout in zip(parts, layouts):
        if layout != layouts[0]:
            raise FileError(
                f"the rows of {part.path!r} are {layout}, but those of {parts[0].path!r} are {layouts[0]}. "
                "To pair images with labels, read each apart and join them with fl.zip."
            )
    return indexed(Records(list(parts), *layouts[0]))


def _describe_idx(path: str) -> tuple[Part, tuple[str, tuple[int, ...]]]:
    with open_binary(path, decompress=True) as file:
        zeros, code, axes = struct.unpack(">HBB", file.read(4).ljust(4, b"\0"))
        if zeros or code not in IDX_TYPES or not 0 < axes < 32:
            raise FileError(
                f"{path!r} isn't an IDX file: it doesn't start with two zero bytes, a type and an axis count"
            )
        rows, *shape = struct.unpack(f">{axes}I", file.read(4 * axes).ljust(4 * axes, b"\0"))
        length = file.seek(0, os.SEEK_END)
    header = 4 + 4 * axes
    declared = header + rows * math.prod(shape) * np.dtype(IDX_TYPES[code]).itemsize
    if length != declared or 0 in shape:
        raise FileError(f"{path!r} is damaged or cut short: it has {length:,} bytes, but its header says {declared:,}")
    return Part(path, header, rows), (IDX_TYPES[code], tuple(shape))
