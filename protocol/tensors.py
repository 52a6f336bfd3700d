"""torch tensors to arrays and back, sharing memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from feedline.protocol.dtypes import ML_DTYPES, Array, name_of, named
from feedline.protocol.extras import need


def from_torch(tensor: Any) -> Array:
    try:
        return tensor.numpy(force=True)  # type: ignore[no-any-return]
    except TypeError:  # NumPy lacks the dtype, so pass it as integers of the same width.
        name = str(tensor.dtype).removeprefix("torch.")
        if name not in ML_DTYPES:
            raise
        bits = getattr(need("torch"), f"int{8 * tensor.element_size()}")
        return from_torch(tensor.detach().view(bits)).view(named(name))


@cache
def torch_converter() -> Callable[[Array], Any]:
    torch = need("torch")
    from_numpy = torch.from_numpy

    def to_torch(array: Array) -> Any:
        try:
            return from_numpy(array)
        except TypeError:
            array = np.asarray(array)  # A single sample's leaf may be a NumPy scalar.
        name = name_of(array.dtype)
        if name in ML_DTYPES:
            return from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, name))
        return array if array.dtype.kind in "mM" else from_numpy(array)  # torch has no dates.

    return to_torch
