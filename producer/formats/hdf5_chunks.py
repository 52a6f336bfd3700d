"""Rows straight from the chunks of a large HDF5 dataset, at a fraction of the library's cost for each read."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from feedline.producer.formats.columns import size_of
from feedline.producer.formats.columns_arrays import Indices, Mapped, Take, alike
from feedline.producer.formats.paths import FileError, naming
from feedline.protocol.extras import need

GZIP, SHUFFLE = 1, 2  # HDF5's numbers for its filters.


@dataclass(frozen=True, eq=False)
class Chunks:
    """A dataset in a local file, whose chunks hold whole rows, plain or gzipped."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    filters: tuple[int, ...]
    places: NDArray[np.int64]  # Each chunk's offset and size.

    @classmethod
    def of(cls, path: str, dataset: Any) -> Chunks | None:
        """None if the dataset is stored in another way, or has chunks that were never written."""
        settings = dataset.id.get_create_plist()
        filters = tuple(settings.get_filter(number)[0] for number in range(settings.get_nfilters()))
        if not (dataset.chunks and dataset.size and dataset.chunks[1:] == dataset.shape[1:]):
            return None
        if filters not in ((), (GZIP,), (SHUFFLE, GZIP)) or dataset.file.userblock_size:
            return None
        rows = dataset.chunks[0]
        places = np.zeros((-(-len(dataset) // rows), 2), np.int64)

        def note(chunk: Any) -> None:
            if not chunk.filter_mask and chunk.chunk_offset[0] < len(dataset):
                places[chunk.chunk_offset[0] // rows] = chunk.byte_offset, chunk.size

        dataset.id.chunk_iter(note)
        return cls(path, dataset.shape, dataset.dtype, rows, filters, places) if places.all() else None

    def open(self) -> Take:
        if self.filters:
            return self._take_packed
        size = int(self.places.sum(axis=1).max())
        row_bytes = size_of(self.shape[1:], self.dtype)
        anywhere = sliding_window_view(Mapped(self.path, 0, np.dtype(np.uint8), (size,)).view(), row_bytes)

        def take(indices: Indices) -> NDArray[Any]:
            chunks, within = np.divmod(indices, self.chunk_rows)
            return self._typed(anywhere[self.places[chunks, 0] + within * row_bytes])

        return take

    def _typed(self, rows: NDArray[np.uint8]) -> NDArray[Any]:
        return rows.view(self.dtype).reshape(len(rows), *self.shape[1:])

    def _take_packed(self, indices: Indices) -> NDArray[Any]:
        chunks, within = np.divmod(indices, self.chunk_rows)
        rows = np.empty((len(indices), size_of(self.shape[1:], self.dtype)), np.uint8)
        with naming(self.path), open(self.path, "rb", buffering=0) as file:
            for chunk, at in alike(chunks):
                rows[at] = self._unpack(file.fileno(), chunk, within[at])
        return self._typed(rows)

    def _unpack(self, file: int, chunk: int, rows: Indices) -> NDArray[np.uint8]:
        zlib = need("isal.isal_zlib", "formats")
        start, size = self.places[chunk].tolist()
        values = size_of(self.shape[1:], self.dtype) // self.dtype.itemsize
        try:
            whole = self.chunk_rows * values * self.dtype.itemsize
            data = np.frombuffer(zlib.decompress(os.pread(file, size, start), bufsize=whole), np.uint8)
            if SHUFFLE in self.filters:  # All values' first bytes, then their second, and so on.
                planes = data.reshape(self.dtype.itemsize, self.chunk_rows, values)
                return planes[:, rows].transpose(1, 2, 0).reshape(len(rows), -1)
            return data.reshape(self.chunk_rows, values * self.dtype.itemsize)[rows]
        except (zlib.error, ValueError) as error:
            raise FileError(f"{self.path!r} is damaged at byte {start:,}: {error}") from None
