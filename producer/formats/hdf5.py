"""Read the datasets of HDF5 files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedline.producer.formats.columns import Columns, Selection
from feedline.producer.formats.columns_arrays import Array, ArrayFiles, Indices, Mapped, Take, Unpacker, copy_tiles
from feedline.producer.formats.hdf5_chunks import Chunks
from feedline.producer.formats.paths import FileError, Paths, expand, is_plain, open_binary
from feedline.producer.sources import indexed
from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need

if TYPE_CHECKING:
    from feedline.producer.pipeline import Pipeline


def read_hdf5(paths: Paths, *, columns: Columns = None, fill: Any = None) -> Pipeline:
    """The rows of HDF5 files: a dict with an item from each dataset, by its path, such as "train/images".

    `columns` chooses among the datasets; a single name gives that value alone. `fill` replaces NaN.
    """
    files = expand(paths, (".h5", ".hdf5", ".hdf", ".he5"))
    return indexed(ArrayFiles(files, _survey, Selection(columns, fill), "hdf5"))


def open_file(path: str) -> Any:
    source = path if is_plain(path) else open_binary(path, decompress=True)
    return need("h5py", "formats").File(source, "r")


@contextlib.contextmanager
def damage(path: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FileError(f"can't read {path!r} as HDF5: {error}") from None


def prepare(path: str, name: str, unpacker: Unpacker, axes: tuple[int, ...] | None = None, dtype: Any = None) -> Array:
    """The quickest way to a dataset's rows, after a transposition by `axes` and a view as `dtype`."""
    h5py = need("h5py", "formats")
    with damage(path), open_file(path) as file:
        dataset = file[name]
        axes = axes or tuple(range(dataset.ndim))
        is_text = h5py.check_string_dtype(dataset.dtype) is not None
        if h5py.check_ref_dtype(dataset.dtype):
            raise FileError(f"{name!r} in {path!r} holds references, not values. Leave it out with columns=[...].")
        dtype = np.dtype(object if is_text else dtype or dataset.dtype)
        array = _Dataset(path, name, (*(dataset.shape[axis] for axis in axes), *dtype.shape), dtype.base, axes)
        if dtype.hasobject or dtype.shape:
            return array
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        as_in_memory = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        is_mappable = as_in_memory and dataset.file.filename == path and file.driver != "fileobj"
        if offset is not None and is_mappable:
            return unpacker.by_rows(f"{path}:{name}", Mapped(path, offset, dtype, dataset.shape, axes))
        if not unpacker.affords(array):
            is_as_stored = is_mappable and dtype == dataset.dtype and list(axes) == sorted(axes)
            return (Chunks.of(path, dataset) if is_as_stored else None) or array

        def fill(target: NDArray[Any]) -> None:
            with damage(path):
                copy_tiles(dataset, target.view(dataset.dtype).transpose(np.argsort(axes)), dataset.chunks)

        return unpacker.copy(f"{path}:{name}", array.shape, dtype, fill)


def _survey(path: str, unpacker: Unpacker) -> dict[str, Callable[[], Array]]:
    with damage(path), open_file(path) as file:
        links: list[str] = []
        file.visit_links(links.append)
        names = [name for name in links if getattr(file.get(name), "shape", None)]
    return {name: functools.partial(prepare, path, name, unpacker) for name in names}


@dataclass(frozen=True)
class _Dataset:
    """A dataset that is read through the library."""

    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...]

    def open(self) -> Take:
        with damage(self.path):
            return functools.partial(self._take, open_file(self.path)[self.name])

    def _take(self, dataset: Any, indices: Indices) -> NDArray[Any]:
        rows, places = np.unique(indices, return_inverse=True)
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        # Slices, because for a list of rows HDF5 visits every chunk between the first and the last.
        gaps = np.flatnonzero(np.diff(rows) > 1) + 1
        if dataset.chunks and (dataset.compression or dataset.fletcher32):  # A chunk is then read whole anyway.
            gaps = np.flatnonzero(np.diff(rows // dataset.chunks[self.axes[0]])) + 1
        before = (slice(None),) * self.axes[0]
        with damage(self.path):
            pieces = [
                dataset[(*before, slice(run[0], run[-1] + 1))].take(run - run[0], axis=self.axes[0])
                for run in np.split(rows, gaps)
            ]
        values = np.concatenate(pieces, axis=self.axes[0])
        values = values.transpose(*self.axes, *range(len(self.axes), values.ndim))[places]
        if need("h5py", "formats").check_string_dtype(dataset.dtype):
            return _as_text(values.astype(object))
        return values if values.dtype.hasobject else values.astype(dataset.dtype.base, copy=False).view(self.dtype)


def _decoded(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:  # HDF5 has one type for both text and bytes.
        return value


_as_text: Callable[[NDArray[Any]], NDArray[Any]] = np.frompyfunc(_decoded, 1, 1)
