"""The options that every table reader shares: which columns to give, and what stands for a missing value."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.protocol.errors import UsageError
from feedline.protocol.table import Table
from feedline.protocol.tree import samples

Columns = str | Iterable[str] | None

UNNAMED = ""  # The only column of a format that names none. A row is then its value, and no dict.
NAMES_SHOWN = 30


class Selection:
    """A reader's `columns` and `fill` arguments."""

    def __init__(self, columns: Columns, fill: Any) -> None:
        self.bare = isinstance(columns, str)
        self.wanted: list[str] | None = None
        if columns is not None:
            names = list(columns) if isinstance(columns, Iterable) and not self.bare else [columns]
            if not names or not all(isinstance(name, str) for name in names):
                raise UsageError(f"columns must be a name or a list of names, not {columns!r:.80}")
            self.wanted = sorted(map(str, names)) if isinstance(columns, set | frozenset) else list(map(str, names))
        if not (fill is None or isinstance(fill, Mapping) or np.isscalar(fill)):
            raise UsageError(f"fill must be a number, a string, or a dict of those by column, not {fill!r:.80}")
        self.fill = dict(fill) if isinstance(fill, Mapping) else fill

    def choose(self, found: Collection[str], path: str) -> dict[str, str]:
        """For each column to give, its name in the file."""
        if self.wanted is None:
            return {name: name for name in found}
        return match(self.wanted, found, path)

    def choose_like(self, first: Collection[str], found: Collection[str], path: str) -> dict[str, str]:
        """As `choose`, for a file that must give the same columns as the first did."""
        if self.wanted is None and len(found) != len(first):
            raise UsageError(
                f"{path!r} has the columns {listed(found)}, but the first file has {listed(first)}. "
                "Name those that they share with columns=[...]."
            )
        return match(first, found, path)

    def check_fill(self, names: Collection[str]) -> None:
        for key in self.fill if isinstance(self.fill, dict) else ():
            if not any(key == name or str(key).startswith(f"{name}.") for name in names):
                raise UsageError(f"fill names {key!r}, but the columns are {listed(names)}")

    def sample(self, columns: dict[str, Any]) -> Any:
        return next(iter(columns.values())) if self.bare or list(columns) == [UNNAMED] else columns

    def fill_for(self, name: str, kinds: type | tuple[type, ...]) -> Any:
        """The column's own fill; else the general one, if it is of the column's kind; else None."""
        if isinstance(self.fill, dict):
            return self.fill.get(name)
        return self.fill if isinstance(self.fill, kinds) else None

    def numbers(self, name: str, values: NDArray[Any], missing: NDArray[np.bool_] | None = None) -> Any:
        """The values with the missing ones filled in place, or else as a list that has None for them."""
        kind = values.dtype.kind
        times = {"M": np.datetime64, "m": np.timedelta64}
        fill = self.fill_for(name, times.get(kind) or (int, float, np.number, np.bool_))
        if kind in "fc":
            if missing is not None:
                values[missing] = np.nan
            missing = None if fill is None else np.isnan(values)
        if missing is None or not missing.any():
            return values
        if fill is None:
            return self.objects(name, list(values), missing, ())
        values[missing] = _fitted(fill, values.dtype, name)
        return values

    def objects(self, name: str, items: list[Any], missing: NDArray[np.bool_], kinds: Any) -> list[Any]:
        fill = self.fill_for(name, kinds)
        if kinds and fill is not None and not isinstance(fill, kinds):
            raise UsageError(f"the column {name!r} holds text or bytes, so {fill!r} can't be its fill")
        for row in np.flatnonzero(missing).tolist():
            items[row] = fill
        return items


def _fitted(fill: Any, dtype: np.dtype[Any], name: str) -> Any:
    try:
        with np.errstate(all="ignore"):
            value = np.array(fill).astype(dtype)
        if dtype.kind in "Mm" or (not isinstance(fill, str) and (dtype.kind in "fc" or value.item() == fill)):
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(
        f"the column {name!r} has missing values, and as {dtype} it can't hold fill={fill!r}. "
        f"Give it a fill of its own, as in fill={{{name!r}: 0}}."
    )


def match(wanted: Iterable[str], found: Collection[str], path: str) -> dict[str, str]:
    """Each wanted name's spelling in the file. Letter case counts only where it tells two columns apart."""
    exact = set(found)
    matched = {}
    for name in wanted:
        alike = [name] if name in exact else [one for one in found if one.casefold() == name.casefold().lstrip("/")]
        if len(alike) != 1:
            has = "it names no columns" if list(found) == [UNNAMED] else f"it has {listed(found)}"
            raise UsageError(f"{path!r} has no column {name!r}: {has}")
        matched[name] = alike[0]
    return matched


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return (", ".join(f"{name!r:.80}" for name in list(names)[:NAMES_SHOWN]) or "none") + more


def rows_of(column: Any, count: int) -> list[Any]:
    """A column, or a dict of columns, as a list with an item for each row."""
    if not isinstance(column, dict):
        return list(samples(column) if isinstance(column, Table) else column)
    fields = [rows_of(field, count) for field in column.values()]
    return [dict(zip(column, values)) for values in zip(*fields)] if fields else [{} for _ in range(count)]


def size_of(shape: Iterable[int], dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * dtype.itemsize
