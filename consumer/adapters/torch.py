"""Arrays as torch tensors on a device."""

from __future__ import annotations

from typing import Any

from feedline.protocol.errors import UsageError
from feedline.protocol.extras import need
from feedline.protocol.tensors import torch_converter
from feedline.protocol.text import counted
from feedline.protocol.tree import Convert


def torch_device(device: Any) -> Any:
    torch = need("torch")
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} isn't a torch device. For another framework, pass to=. {error}") from None
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"device={device!r} isn't there: torch sees {counted(count, 'GPU')}")
    return found


def torch_device_converter(device: Any) -> Convert:
    to_torch = torch_converter()
    if device is None:
        return to_torch
    device = torch_device(device)
    return lambda array: array if array.dtype.kind in "mM" else to_torch(array).to(device)
