"""Read NumPy's .npy and .npz files."""

from __future__ import annotations

import contextlib
import functools
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from feedline.producer.formats.columns import UNNAMED, Columns, Selection
from feedline.producer.formats.columns_arrays import Array, ArrayFiles, Mapped, Unpacker
from feedline.producer.formats.columns_scratch import COPY_BYTES
from feedline.producer.formats.paths import FileError, Paths, expand, is_plain, naming
from feedline.producer.sources import indexed

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline

ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field, which follow it.


def read_numpy(paths: Paths, *, columns: Columns = None, fill: Any = None) -> Pipeline:
    """The rows of .npy and .npz files, along the first axis.

    A row of a plain .npy is an array. One of an .npz, or of a structured dtype, is a dict.
    `columns` chooses among its names; a single name gives that value alone. `fill` replaces NaN.
    """
    return indexed(ArrayFiles(expand(paths, (".npy", ".npz")), _survey, Selection(columns, fill), "numpy"))


def _survey(path: str, unpacker: Unpacker) -> dict[str, Callable[[], Array]]:
    local = path if is_plain(path) else unpacker.scratch.plain(path)
    with _damage(path), open(local, "rb") as file:
        if file.read(2) != b"PK":
            return {UNNAMED: functools.partial(_array, path, local, 0, unpacker)}
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            return {
                member.filename.removesuffix(".npy"): functools.partial(_member, path, local, member, unpacker)
                for member in members
                if _header(archive.open(member))[0]
            }


def _member(path: str, local: str, member: zipfile.ZipInfo, unpacker: Unpacker) -> Array:
    name = f"{path}:{member.filename}"
    with _damage(path), open(local, "rb") as file, zipfile.ZipFile(file) as archive:
        if member.compress_type != zipfile.ZIP_STORED:
            return _array(name, unpacker.scratch.copy_of(name, lambda: archive.open(member)), 0, unpacker)
        with archive.open(member) as contents:
            while contents.read(COPY_BYTES):  # The checksum is verified at the end.
                pass
        file.seek(member.header_offset)
        skipped = sum(ZIP_LOCAL_HEADER.unpack(file.read(ZIP_LOCAL_HEADER.size)))
        return _array(name, local, file.tell() + skipped, unpacker)


def _array(name: str, local: str, start: int, unpacker: Unpacker) -> Array:
    """The array whose .npy header is at `start` in the file `local`. Errors call it `name`."""
    with _damage(name), open(local, "rb") as file:
        file.seek(start)
        shape, fortran_order, dtype = _header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise FileError(
            f"{name!r} holds Python objects as a pickle, which could run code when it is read. "
            "Save arrays of numbers or strings, or if you trust the file, pass what np.load gives to fl.indexed."
        )
    if not shape:
        raise FileError(f"{name!r} holds a single value, and no rows")
    if fortran_order:
        return unpacker.by_rows(name, Mapped(local, offset, dtype, shape[::-1], tuple(range(len(shape)))[::-1]))
    return unpacker.by_rows(name, Mapped(local, offset, dtype, shape))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy: Any = np.lib.format
    version = npy.read_magic(file)
    read = npy.read_array_header_1_0 if version[0] == 1 else npy.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*created on Python 2")
        shape, fortran_order, dtype = read(file)
    if version[0] == 3:  # The same as version 2 but for its names, which are UTF-8.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    return shape, fortran_order, dtype


@contextlib.contextmanager
def _damage(path: str) -> Iterator[None]:
    try:
        with naming(path):
            yield
    except (ValueError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile) as error:
        raise FileError(f"{path!r} is damaged, cut short, or not a NumPy file: {error}") from None
