"""Rows at random from files of equally long arrays: what the NumPy, HDF5 and MAT readers share."""

from __future__ import annotations

import functools
import math
import mmap
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns import UNNAMED, Selection, listed, rows_of, size_of
from feedline.producer.formats.columns_scratch import UNPACK_LIMIT_BYTES, Scratch
from feedline.producer.formats.paths import FileError, naming
from feedline.producer.reader import Reader

Indices = NDArray[np.int64]
Take = Callable[[Indices], NDArray[Any]]

TILE_BYTES = 16 << 20  # Copied at a time when an array is unpacked.
MOST_OPEN_ARRAYS = 4096


class Array(Protocol):
    """Plain data that says where an array lies. Its rows are along the first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def open(self) -> Take: ...


@dataclass(frozen=True)
class Mapped:
    """An array that lies in a local file as it would in memory. `axes` transposes it."""

    path: str
    offset: int
    dtype: np.dtype[Any]
    stored_shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape if self.axes is None else tuple(self.stored_shape[axis] for axis in self.axes)

    def view(self) -> NDArray[Any]:
        size = size_of(self.shape, self.dtype)
        if size == 0:
            return np.zeros(self.shape, self.dtype)
        with naming(self.path), open(self.path, "rb") as file:
            has = os.fstat(file.fileno()).st_size
            if has < self.offset + size:
                raise FileError(f"{self.path!r} is cut short: it has {has:,} bytes of {self.offset + size:,}")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.stored_shape, self.dtype, pages, self.offset).transpose(
            self.axes or range(len(self.shape))
        )

    def open(self) -> Take:
        array = self.view()
        if not array.flags.c_contiguous or array.nbytes == 0:
            return array.__getitem__
        # As bytes, because `take` would first copy the whole of an unaligned array, such as a member of a zip.
        rows = array.reshape(-1).view(np.uint8).reshape(len(array), -1)
        return lambda indices: rows.take(indices, axis=0).view(self.dtype).reshape(len(indices), *self.shape[1:])


class Unpacker:
    """Copies arrays whose rows are slow to reach into scratch files, a row after another."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self._room = UNPACK_LIMIT_BYTES

    def affords(self, array: Array) -> bool:
        """Whether to make a copy that isn't strictly needed. A yes is counted against the limit."""
        size = size_of(array.shape, array.dtype)
        if not 0 < size <= self._room:
            return False
        self._room -= size
        return True

    def copy(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Callable[[Any], None]) -> Mapped:
        """A scratch array, whose values `fill(array)` sets."""

        def write(path: str) -> None:
            with open(path, "wb") as file:
                # Written, not sparse: through a mapping, a full disk is a bus error.
                for start in range(0, size_of(shape, dtype), TILE_BYTES):
                    file.write(bytes(min(TILE_BYTES, size_of(shape, dtype) - start)))
            if size_of(shape, dtype):
                fill(np.memmap(path, dtype, "r+", shape=shape))

        return Mapped(self.scratch.entry(name, write), 0, dtype, shape)

    def by_rows(self, name: str, array: Mapped) -> Mapped:
        view = array.view()
        if view.flags.c_contiguous or not self.affords(array):
            return array
        return self.copy(f"{name}, by rows", array.shape, array.dtype, functools.partial(copy_tiles, view))


def copy_tiles(source: Any, target: NDArray[Any], grain: Sequence[int] | None = None) -> None:
    """Copy piece by piece, each piece a whole number of `grain`s."""
    tile = list(grain or [1] * target.ndim)
    growing = True
    while growing:  # Evenly on all axes, which suits the cache whichever way each side is laid out.
        growing = False
        for axis, length in enumerate(target.shape):
            if tile[axis] < length and 2 * size_of(tile, target.dtype) <= TILE_BYTES:
                tile[axis] *= 2
                growing = True
    for corner in np.ndindex(*(math.ceil(length / step) for length, step in zip(target.shape, tile))):
        piece = tuple(slice(at * step, (at + 1) * step) for at, step in zip(corner, tile))
        target[piece] = source[piece]


def groups(starts: Indices, indices: Indices) -> Iterator[tuple[int, Indices]]:
    """For each part that holds some of the rows: its number, and those rows' places in `indices`."""
    return alike(np.searchsorted(starts, indices, side="right") - 1)


def alike(numbers: Indices) -> Iterator[tuple[int, Indices]]:
    """Each number that occurs, in rising order, with its places."""
    if len(numbers):
        order = np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield int(numbers[places[0]]), places


class TableReader(Reader):
    """Files of rows, one after another, read by column."""

    columnar = True
    files: list[str]
    scratch: Scratch
    selection: Selection
    starts: Indices  # Each file's first row, then the total.

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Any:
        return rows_of(self.columns(np.array([range(len(self))[index]])), 1)[0]

    def identity(self) -> Any:
        return self.scratch.stamps, self.starts.tolist(), self.scratch.recipe, ascii(vars(self.selection))

    def origin(self, index: int) -> str:
        part = int(np.searchsorted(self.starts, index, side="right")) - 1
        return f"row {index - int(self.starts[part])} of {self.files[part]}"


# Finds a file's arrays. It gives each one's name and a function that prepares it, so that only those chosen cost work.
Survey = Callable[[str, Unpacker], dict[str, Callable[[], Array]]]


class ArrayFiles(TableReader):
    """Files that each hold the same arrays, with any number of rows."""

    def __init__(self, files: list[str], survey: Survey, selection: Selection, recipe: Any) -> None:
        self.files = files
        self.scratch = Scratch(files, recipe)
        self._survey = survey
        self.selection = selection
        self._prepare()
        self._open: Callable[[int, str], Take] | None = None
        self._opened_by = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def columns(self, indices: Indices) -> Any:
        columns = {name: self._take(name, indices) for name in self._dtypes}
        if self._fields is not None:
            columns = {name: columns[UNNAMED][field] for name, field in self._fields.items()}
        return self.selection.sample({name: self._present(name, values) for name, values in columns.items()})

    def _prepare(self) -> None:
        unpacker = Unpacker(self.scratch)
        self._parts: list[dict[str, Array]] = []
        self._fields: dict[str, str] | None = None
        for path in self.files:
            found = self._survey(path, unpacker)
            if not found:
                raise FileError(f"{path!r} holds no arrays with rows")
            if self._parts:
                names = self.selection.choose_like(self._parts[0], found, path)
            elif list(found) == [UNNAMED] and (fields := found[UNNAMED]().dtype.names):
                self._fields, names = self.selection.choose(fields, path), {UNNAMED: UNNAMED}
            else:
                names = self.selection.choose(found, path)
            self._parts.append({name: found[stored]() for name, stored in names.items()})
        self.selection.check_fill(self._fields or self._parts[0])
        self.starts = np.cumsum([0, *map(_count_rows, self.files, self._parts)], dtype=np.int64)
        self._dtypes = {name: self._common_dtype(name) for name in self._parts[0]}
        arrays = (array for part in self._parts for array in part.values())
        self._copies = {array.path for array in arrays if isinstance(array, Mapped)} - set(self.files)

    def _common_dtype(self, name: str) -> np.dtype[Any]:
        filled = [(path, part[name]) for path, part in zip(self.files, self._parts) if part[name].shape[0]]
        first_path, first = filled[0] if filled else (self.files[0], self._parts[0][name])
        dtype = first.dtype.newbyteorder("=")
        for path, array in filled:
            wider = _widened(dtype, array.dtype.newbyteorder("="))
            if wider is None:
                raise FileError(
                    f"{name or 'the array'!r} is {array.dtype} in {path!r} but {first.dtype} in {first_path!r}, "
                    "and no dtype holds both. Read these files apart, and cast them with map."
                )
            dtype = wider
        return dtype

    def _take(self, name: str, indices: Indices) -> NDArray[Any]:
        if self._open is None or self._opened_by != os.getpid():
            self._start()
        assert self._open is not None
        dtype = self._dtypes[name]
        if len(self._parts) == 1 or not len(indices):
            return self._open(0, name)(indices).astype(dtype, copy=False)
        pieces = [
            (places, self._open(part, name)(indices[places] - self.starts[part]))
            for part, places in groups(self.starts, indices)
        ]
        shapes = {piece.shape[1:] for _, piece in pieces}
        if len(shapes) > 1:
            rows = np.empty(len(indices), object)
            for places, piece in pieces:
                rows[places] = np.fromiter(rows_of(self._present(name, piece.astype(dtype)), len(piece)), object)
            return rows
        values = np.empty((len(indices), *shapes.pop()), dtype)
        for places, piece in pieces:
            values[places] = piece
        return values

    def _start(self) -> None:
        if self._copies:
            self.scratch.hold()
            if not all(map(os.path.exists, self._copies)):  # On another machine, or after their maker has gone.
                self._prepare()
        parts = self._parts
        most = min(MOST_OPEN_ARRAYS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._open = functools.lru_cache(most)(lambda part, name: parts[part][name].open())
        self._opened_by = os.getpid()

    def _present(self, name: str, values: NDArray[Any]) -> Any:
        if values.dtype.names:
            return {field: self._present(f"{name}.{field}", values[field]) for field in values.dtype.names}
        if values.dtype.kind in "OSUT" or values.dtype.type is np.void:
            return values.tolist()
        return self.selection.numbers(name, np.ascontiguousarray(values))


def _widened(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype that holds every value of both."""
    if one == other:
        return one
    if one.kind != other.kind and not {one.kind, other.kind} <= set("biufc"):
        return None
    try:
        wider = np.result_type(one, other)
    except TypeError:
        return None
    rounds = wider.kind in "fc" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (one, other))
    return None if rounds else wider


def _count_rows(path: str, arrays: dict[str, Array]) -> int:
    by_length: dict[int, list[str]] = {}
    for name, array in arrays.items():
        by_length.setdefault(array.shape[0], []).append(name)
    if len(by_length) > 1:
        lengths = "; ".join(f"{rows:,} in {listed(names)}" for rows, names in list(by_length.items())[:12])
        raise FileError(
            f"the arrays of {path!r} have unequal numbers of rows: {lengths}. "
            "Name those that belong together with columns=[...]."
        )
    return next(iter(by_length))
