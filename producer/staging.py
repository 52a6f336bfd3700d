"""Where small arrays are put end to end before they go to their column. Nothing copies one with less ado."""

from __future__ import annotations

from collections.abc import Callable
from io import BytesIO
from typing import Any

import numpy as np

from feedline.protocol.dtypes import Array, Dtype, bytes_of
from feedline.protocol.limits import CHUNK_BYTES
from feedline.protocol.table import Allocator


class Stage:
    def __init__(self) -> None:
        self._file = BytesIO()

    def emptied(self) -> Callable[[Any], int]:
        """Start again. Returns the function that adds an array, which raises ValueError unless that is C-ordered."""
        try:
            self._file.write(b"")
        except BufferError:  # What it lent is still in use.
            self._file = BytesIO()
        self._file.seek(0)
        return self._file.write

    def _move(self, into: Array) -> int:
        size = self._file.tell()
        self._file.seek(0)
        self._file.readinto(into[:size].data)
        self._file.seek(0)
        return size

    def spiller(self, column: Array) -> Callable[[], None]:
        """A function that moves what has been added to the next rows of `column`."""
        rest = bytes_of(column)

        def spill() -> None:
            nonlocal rest
            rest = rest[self._move(rest) :]

        return spill

    def copied(self, dtype: Dtype, empty: Allocator) -> Array:
        data = empty((self._file.tell() // dtype.itemsize,), dtype)
        if self._move(data.view(np.uint8)) > 2 * CHUNK_BYTES:
            self._file = BytesIO()  # One huge row must not keep its memory for good.
        return data

    def lent(self, dtype: Dtype) -> Array:
        """What has been added, with no copy."""
        file, size = self._file, self._file.tell()
        if size > 2 * CHUNK_BYTES:
            self._file = BytesIO()
        return np.frombuffer(file.getbuffer(), dtype, size // dtype.itemsize)
