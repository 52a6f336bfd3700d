"""Checks of a pipeline's arguments, made as it is built."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.protocol.errors import UsageError
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.text import a_type
from feedline.protocol.values import checked_key


def is_torch(value: Any, cls: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.utils.data"), cls, ()))


def has_rows(value: Any) -> bool:
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__") and not isinstance(value, str)


def source_for(value: Any) -> str:
    """How to make a pipeline of what was given in place of one, or to the wrong source."""
    if isinstance(value, str | os.PathLike):
        return "For files, use a reader such as fl.image_folder or fl.read_csv. For a served stream, use fl.subscribe."
    if isinstance(value, type):
        return f"Make an object of it first: {value.__name__}(...)."
    if is_torch(value, "DataLoader"):
        return "Feedline takes a DataLoader's place: use fl.indexed(dataset) on its .dataset."
    if is_torch(value, "IterableDataset"):
        return "Use fl.sharded(dataset, count)."
    if has_rows(value):
        return "Use fl.indexed(dataset), or fl.arrays for columns."
    if isinstance(value, Iterator):
        return "It can be read only once: use fl.sharded(fn, shards) with the function that makes it."
    if callable(value):
        return "If it returns a pipeline, call it first. If it yields samples, use fl.sharded(fn, shards)."
    return "Begin with fl.indexed(dataset), fl.sharded(generator_function, shards) or a reader."


def function(what: str, fn: Any) -> Any:
    if not callable(fn):
        raise UsageError(f"{what} needs a function, not {a_type(fn)}. Pass the function itself, without calling it.")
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
