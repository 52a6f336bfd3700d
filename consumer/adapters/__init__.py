"""Arrays as a framework's tensors."""

from __future__ import annotations

from typing import Any

from feedline.protocol.errors import UsageError
from feedline.protocol.tensors import torch_converter
from feedline.protocol.tree import Convert

FRAMEWORKS = ("numpy", "torch")


def converter(to: str | None, device: Any) -> Convert | None:
    """None leaves the choice to the data: torch if it has a tensor, else NumPy."""
    if to == "numpy":
        if device is not None:
            raise UsageError('to="numpy" has no devices. Leave out one of the two.')
        return lambda array: array
    if device is None:
        return torch_converter() if to else None
    to_torch = torch_converter()
    return lambda array: array if array.dtype.kind in "mM" else to_torch(array).to(device)
