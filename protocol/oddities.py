"""One value to bytes and back, for fields whose rows don't share a type or a nesting."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np

from feedline.protocol.dtypes import bytes_of, name_of, named
from feedline.protocol.errors import ProtocolError
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.tensors import torch_converter
from feedline.protocol.values import Sample, as_array, kind_of, named_tuple

_TUPLE, _NAMED, _ARRAY, _TENSOR, _COMPLEX, _BIG_INTEGER = range(6)


def _packer() -> Any:
    return msgpack.Packer(default=_extension, strict_types=True, unicode_errors="surrogatepass", buf_size=256)


def pack(value: Sample) -> bytes:
    """Encode a canonical value."""
    return _packer().pack(value)  # type: ignore[no-any-return]


def pack_each(values: Iterable[Sample]) -> list[bytes]:
    return list(map(_packer().pack, values))


def _extension(value: Sample) -> Any:
    kind = kind_of(value)
    if kind == "tuple":
        return msgpack.ExtType(_TUPLE, pack(list(value)))
    if kind == "named":
        return msgpack.ExtType(_NAMED, pack([type(value).__name__, list(value._fields), list(value)]))
    if type(value) is complex:
        return msgpack.ExtType(_COMPLEX, pack([value.real, value.imag]))
    if type(value) is int:
        return msgpack.ExtType(_BIG_INTEGER, pack([hex(value)]))
    array = as_array(value)
    fields = [name_of(array.dtype), list(array.shape), bytes_of(array).tobytes()]
    return msgpack.ExtType(_TENSOR if kind == "tensor" else _ARRAY, pack(fields))


def unpack(data: bytes) -> Sample:
    try:
        return _unpack(data, 0)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ProtocolError(f"a damaged value: {error!r}") from None


def unpack_each(data: bytes, count: int) -> list[Sample]:
    """`count` values that lie end to end. In one call, as the items of an array."""
    return unpack(b"\xdd" + count.to_bytes(4, "big") + data)  # type: ignore[no-any-return]


def _unpack(data: bytes, depth: int) -> Sample:
    def extension(code: int, payload: bytes) -> Sample:
        if depth > MAX_NESTING + 1:
            raise ProtocolError(f"a value is nested more than {MAX_NESTING} levels deep")
        fields = _unpack(payload, depth + 1)
        if code == _TUPLE:
            return tuple(fields)
        if code == _NAMED:
            return named_tuple(fields[0], tuple(fields[1]))(*fields[2])
        if code == _COMPLEX:
            return complex(*fields)
        if code == _BIG_INTEGER:
            return int(fields[0], 16)
        dtype, shape, content = fields
        array = np.frombuffer(content, np.uint8).copy().view(named(dtype)).reshape(shape)
        return torch_converter()(array) if code == _TENSOR else array[()]

    return msgpack.unpackb(data, ext_hook=extension, strict_map_key=False, unicode_errors="surrogatepass")
