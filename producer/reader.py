"""What an indexed file reader can tell Feedline beyond `__len__` and `__getitem__`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Reader(ABC):
    """A source for `fl.indexed` whose samples are fresh objects, which a step may change.

    It is pickled and forked, so it opens its files on first use in each process.
    """

    columnar = False  # Whether `columns` works.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abstractmethod
    def identity(self) -> Any:
        """Plain data that changes when the rows or their order do, and is the same for a copy in another folder."""

    def columns(self, indices: NDArray[np.int64]) -> Any:
        """Those rows in a sample's nesting. Each leaf is an array or a list, with an item for each row."""
        raise NotImplementedError

    def origin(self, index: int) -> str:
        """Where a row comes from, for error messages."""
        return f"row {index}"

    def feeding(self, fn: Callable[..., Any], field: Any) -> Reader:
        """The reader to use when `.map(fn, field=field)` is the first step that sees the samples."""
        return self
