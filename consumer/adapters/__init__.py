"""Arrays as a framework's tensors."""

from __future__ import annotations

from typing import Any

from feedline.consumer.adapters.jax import jax_converter
from feedline.consumer.adapters.tensorflow import tensorflow_converter
from feedline.consumer.adapters.torch import torch_device_converter
from feedline.protocol.errors import UsageError
from feedline.protocol.tree import Convert

_CONVERTERS = {"torch": torch_device_converter, "jax": jax_converter, "tensorflow": tensorflow_converter}
FRAMEWORKS = ("numpy", *_CONVERTERS)


def converter(to: str | None, device: Any) -> Convert | None:
    """None leaves the choice to the data: torch if it has a tensor, else NumPy."""
    if to == "numpy":
        if device is not None:
            raise UsageError('to="numpy" has no devices. Leave out one of the two.')
        return lambda array: array
    return None if to is None and device is None else _CONVERTERS[to or "torch"](device)
