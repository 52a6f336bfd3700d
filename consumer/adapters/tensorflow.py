"""Arrays as TensorFlow tensors."""

from __future__ import annotations

from typing import Any

from feedline.protocol.dtypes import Array
from feedline.protocol.errors import UsageError
from feedline.protocol.extras import need
from feedline.protocol.limits import KIB
from feedline.protocol.tree import Convert

_ALIGNMENT = 64  # TensorFlow's kernels abort the process on less.
_SHARED_BYTES = 64 * KIB  # Below this, a copy is quicker than DLPack.


def tensorflow_converter(device: Any) -> Convert:
    """`device` is a name such as "GPU:0"."""
    tf = need("tensorflow")

    def to_tensorflow(array: Array) -> Any:
        if array.dtype.kind in "mM":  # TensorFlow has no dates.
            return array
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if _shareable(array) else tf.constant(array)

    if device is None:
        return to_tensorflow
    # Under soft placement, the default, a device that isn't there would quietly become the CPU.
    names = [known.name.removeprefix("/device:") for known in tf.config.list_logical_devices()]
    wanted = str(getattr(device, "name", device)).upper().lstrip("/").removeprefix("DEVICE:")
    if (name := wanted if ":" in wanted else f"{wanted}:0") not in names:
        raise UsageError(f"device={device!r} isn't one of TensorFlow's: {', '.join(names)}")

    def to_device(array: Array) -> Any:
        with tf.device(name):
            return array if array.dtype.kind in "mM" else tf.identity(to_tensorflow(array))

    return to_device


def _shareable(array: Array) -> bool:
    plain = array.nbytes >= _SHARED_BYTES and array.dtype.isbuiltin == 1 and array.dtype.kind in "iuf"
    return plain and array.flags.c_contiguous and array.flags.writeable and not array.ctypes.data % _ALIGNMENT
