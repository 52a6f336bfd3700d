"""Arrays as JAX arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.protocol.dtypes import Array
from feedline.protocol.errors import ShapeError, UsageError
from feedline.protocol.extras import need
from feedline.protocol.tree import Convert


def jax_converter(device: Any) -> Convert:
    """`device` is what `jax.device_put` takes, or a name such as "gpu:1". On the CPU, aligned arrays aren't copied."""
    jax = need("jax")
    if isinstance(device, str):
        platform, _, index = device.lower().partition(":")
        try:
            device = jax.local_devices(backend=platform)[int(index or 0)]
        except (RuntimeError, ValueError, IndexError):
            raise UsageError(f"device={device!r} isn't one of JAX's: {jax.local_devices()}") from None

    def to_jax(array: Array) -> Any:
        if array.dtype.kind in "mM":  # JAX has no dates.
            return array
        if array.dtype.kind in "iu" and array.itemsize == 8 and array.size and not jax.config.jax_enable_x64:
            _check_fits_32_bits(array)
        return jax.device_put(array, device)

    return to_jax


def _check_fits_32_bits(array: Array) -> None:
    """JAX would keep the low half without a word."""
    limits = np.iinfo(f"{array.dtype.kind}4")
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            raise ShapeError(
                f"a batch holds {value}, which doesn't fit the {limits.dtype} that JAX would make of it. "
                'Call jax.config.update("jax_enable_x64", True), or leave that field out.'
            )
