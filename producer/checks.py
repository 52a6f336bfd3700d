"""Checks of a pipeline's arguments, made as it is built."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.protocol.errors import UsageError
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.values import checked_key


def function(what: str, fn: Any) -> Any:
    if not callable(fn):
        raise UsageError(
            f"{what} needs a function, not {type(fn).__name__}. Pass the function itself, without calling it."
        )
    return fn


def padding(pad: Any, depth: int = 0) -> Any:
    """`pad` as plain data that can be sent to loaders."""
    if depth <= MAX_NESTING:
        if isinstance(pad, dict):
            return {checked_key(key, ()): padding(value, depth + 1) for key, value in pad.items()}
        if isinstance(pad, list | tuple):
            return [padding(value, depth + 1) for value in pad]
        pad = pad.item() if isinstance(pad, np.generic) else pad
        if pad is None or isinstance(pad, float) or (isinstance(pad, int) and -(2**63) <= pad < 2**64):
            return pad
    raise UsageError(f"pad must be a number, or a sample's nesting with a number or None for each leaf, not {pad!r}")
