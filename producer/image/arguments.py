"""Checks of the image steps' arguments, made when a pipeline is built."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from feedline.protocol.errors import UsageError
from feedline.protocol.values import kind_of

LARGEST_SIDE = 2**15 - 1  # OpenCV's limit for warps, and far above any network's input.

Span = tuple[float, float]
Numbers = float | Sequence[float]


def numbers(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, ...]:
    """One number or several, each finite and from `low` to `high`."""
    if kind_of(value) in ("image", "bytes") or (isinstance(value, np.ndarray) and value.size > 256):
        raise UsageError(
            f"{name} was given a picture. Call the step to make its function, as in .map(fl.image.flip())."
        )
    values = np.ravel(value if isinstance(value, np.ndarray) else np.array(value, object)).tolist()
    if not values or not all(
        isinstance(item, int | float | np.number) and math.isfinite(item) and low <= item <= high for item in values
    ):
        raise UsageError(f"{name} takes finite numbers from {low:g} to {high:g}, not {value!r:.80}")
    return tuple(float(item) for item in values)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    first, *more = numbers(name, value, low, high)
    if more:
        raise UsageError(f"{name} takes one number, not {value!r:.80}")
    return first


def sides(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """A number of pixels for both axes, or one for each."""
    values = numbers(name, value, least, LARGEST_SIDE)
    if len(values) > 2 or not all(item.is_integer() for item in values):
        raise UsageError(f"{name} takes a whole number of pixels, or (height, width), not {value!r:.80}")
    return int(values[0]), int(values[-1])


def span(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, around: float | None = None) -> Span:
    """(least, most). With `around`, one number is the distance from there to either end."""
    if around is not None and np.isscalar(value):
        reach = number(name, value, 0, high - around)
        return max(low, around - reach), around + reach
    values = numbers(name, value, low, high)
    if len(values) != 2 or values[0] > values[1]:
        raise UsageError(f"{name} takes a range, (least, most), not {value!r:.80}")
    return values[0], values[1]


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise UsageError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r:.80}")
    return value


def for_each_channel(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise UsageError(f"{name} has {len(values)} values, but the picture has {channels} channel(s)")
    return values * (channels // len(values))
