"""What a sample may hold, and copying one."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from feedline.protocol.dtypes import Array, name_of
from feedline.protocol.errors import ShapeError
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.tensors import from_torch
from feedline.protocol.text import a_type

Sample: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_BUILT_IN: tuple[tuple[Any, str], ...] = (
    (str, "str"),
    ((bytes, bytearray, memoryview), "bytes"),
    ((np.ndarray, np.generic), "array"),
    (tuple(NUMBERS), "python"),
    (tuple, "tuple"),
    (list, "list"),
    (Mapping, "dict"),
    (type(None), "none"),
)
# How many objects `snapshot` couldn't copy. One such as an open file or a parser's element may be good only until the
# next sample is asked for, so those who read ahead stop when this moves.
SHARED = SimpleNamespace(objects=0)
_OPTIONAL = (("torch", "Tensor", "tensor"), ("PIL.Image", "Image", "image"))


@lru_cache(maxsize=1024)
def _kind_of_type(cls: type) -> str:
    for bases, kind in _BUILT_IN:
        if issubclass(cls, bases):
            return "named" if kind == "tuple" and hasattr(cls, "_fields") else kind
    for module, name, kind in _OPTIONAL:
        if issubclass(cls, getattr(sys.modules.get(module), name, ())):
            return kind
    return "foreign" if hasattr(cls, "__array__") else "unknown"


def kind_of(value: Any) -> str:
    cls: type = type(value)
    return _kind_of_type(cls)


def field_name(path: Path) -> str:
    return "field " + "".join(f"[{key!r}]" for key in path) if path else "the sample"


@lru_cache(maxsize=256)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class made here from the names alone, so that nothing is imported on a peer's word."""
    return namedtuple(name, fields, rename=True)


def as_array(value: Any, path: Path = ()) -> Array:
    """An array, tensor or image as an array in native byte order, sharing memory where it can."""
    try:
        array = from_torch(value) if kind_of(value) == "tensor" else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShapeError(f"{field_name(path)} can't be made an array: {error}") from None
    if name_of(array.dtype) is None:
        raise ShapeError(
            f"{field_name(path)} has dtype {array.dtype}, which can't be sent. "
            "Use an array of numbers, a list of strings, or a dict with an array for each column."
        )
    if isinstance(value, np.ma.MaskedArray):
        raise ShapeError(f"{field_name(path)} is a masked array. Send `.filled(...)` and `.mask` as two fields.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def checked_key(key: Any, path: Path) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer) and -(2**63) <= key < 2**63:
        return int(key)
    raise ShapeError(f"{field_name(path)} has the key {key!r}. Keys must be strings or integers.")


def canonical(value: Any, path: Path = ()) -> Sample:
    """A private copy of a sample, made only of the types that travel. Raises ShapeError for any other."""
    if type(value) in ATOMS:
        return value
    if len(path) > MAX_NESTING:
        raise ShapeError(f"a sample is nested more than {MAX_NESTING} levels deep, at {field_name(path[:4])}...")
    kind = kind_of(value)
    if kind == "list":
        return _canonical_list(value, path)
    if kind in ("tuple", "named"):
        items = [canonical(item, (*path, index)) for index, item in enumerate(value)]
        return tuple(items) if kind == "tuple" else named_tuple(type(value).__name__, value._fields)(*items)
    if kind == "dict":
        return {checked_key(key, path): canonical(item, (*path, key)) for key, item in value.items()}
    if kind == "array" and value.dtype.kind in "USTO":
        return canonical(value.tolist(), (*path, 0) if value.ndim == 0 else path)
    if kind in ("array", "image", "foreign"):
        array = as_array(value, path)
        return array.copy() if array.ndim else array[()]
    if kind == "tensor":
        as_array(value, path)
        return value.detach().to("cpu", copy=True)
    if kind == "str":
        return str.__str__(value)
    if kind == "bytes":
        return bytes(value)
    if kind == "python":
        return next(cls(value) for cls in NUMBERS if isinstance(value, cls))
    raise ShapeError(
        f"{field_name(path)} is {a_type(value)}, which can't be sent. A sample holds arrays, tensors, images, "
        "numbers, strings, bytes and None, in tuples, named tuples, dicts and lists. Convert it in a .map(...), "
        "with dataclasses.asdict or str, say."
    )


def _canonical_list(value: list[Any], path: Path) -> Sample:
    """A list of numbers is one array, so its numbers get one type here, whichever way it then travels."""
    types = set(map(type, value))
    if types <= ATOMS:
        items = list(value)
    else:
        items = [canonical(item, (*path, index)) for index, item in enumerate(value)]
        types = set(map(type, items))
    if not types <= NUMBERS.keys() and all(issubclass(cls, (np.number, np.bool_, *NUMBERS)) for cls in types):
        with suppress(ShapeError):  # No dtype holds them all, so they stay apart.
            arrays = [numbers_array(item, path) if type(item) in NUMBERS else np.asarray(item) for item in items]
            return widened(arrays, path, stack=True)
    flat = items
    while types == {list}:
        flat = list(chain.from_iterable(flat))
        types = set(map(type, flat))
    if len(types) > 1 and types <= NUMBERS.keys() and list_role(items) == "python":
        with suppress(ShapeError):  # Only a batch has to refuse it.
            return numbers_array(items, path).tolist()
    return items


def snapshot(value: Any, depth: int = 0) -> Sample:
    """A copy that keeps every type, for user code to hold or change. Objects of unknown kinds are shared."""
    cls: Any = type(value)
    if cls is tuple and len(value) == 2:
        first, second = value
        if type(first) is ndarray and type(second) in ATOMS:
            return first.copy(), second  # An array and its label, as most samples are.
    elif cls is ndarray:
        return value.copy()
    if cls in ATOMS or depth > MAX_NESTING:
        return value
    kind = _kind_of_type(cls)
    if kind in ("tuple", "named", "list"):
        if ATOMS.issuperset(map(type, value)):
            return value.copy() if cls is list else copy.copy(value) if kind == "list" else value
        items = [item if type(item) in ATOMS else snapshot(item, depth + 1) for item in value]
        if kind != "list":
            return cls._make(items) if kind == "named" else tuple(items)
        if cls is list:
            return items
        result = copy.copy(value)
        result[:] = items
        return result
    if cls is dict or isinstance(value, dict | UserDict):
        result = {} if cls is dict else copy.copy(value)
        for key, item in value.items():
            result[key] = item if type(item) in ATOMS else snapshot(item, depth + 1)
        return result
    if kind == "tensor":
        return value.clone()
    if kind in ("array", "image") or cls in (bytearray, set):
        return value.copy()
    if cls is memoryview:
        return memoryview(bytearray(value))
    if (names := _attributes(value)) is None:
        SHARED.objects += cls.__hash__ in (None, object.__hash__)  # A path or a date, say, can't change.
        return value
    result = copy.copy(value)
    for name in names:
        object.__setattr__(result, name, snapshot(getattr(value, name), depth + 1))  # It may be frozen.
    return result


def _attributes(value: Any) -> list[str] | None:
    """The names in a dataclass or a namespace."""
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    if hasattr(type(value), "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return None


def holds_tensor(value: Sample) -> bool:
    kind = kind_of(value)
    if kind in ("tuple", "named", "list", "dict"):
        items = value.values() if kind == "dict" else value
        return not ATOMS.issuperset(map(type, items)) and any(map(holds_tensor, items))
    return kind == "tensor"


def size_of(value: Any, depth: int = 0) -> int:
    """Roughly how many bytes a sample holds, for those who read ahead."""
    kind = kind_of(value) if depth <= MAX_NESTING else "none"
    if kind in ("tuple", "named") or isinstance(value, dict | UserDict):
        return sum(size_of(item, depth + 1) for item in (value.values() if kind == "dict" else value))
    if kind == "list":
        return len(value) and len(value) * max(size_of(value[0], depth + 1), size_of(value[-1], depth + 1))
    if kind in ("array", "tensor"):
        return int(value.nbytes)
    if kind in ("unknown", "foreign") and (names := _attributes(value)) is not None:
        return sum(size_of(getattr(value, name), depth + 1) for name in names)
    return 3 * value.width * value.height if kind == "image" else len(value) if kind in ("str", "bytes") else 8


def list_role(items: list[Any]) -> str:
    """How a canonical list is batched: as one "python" array, kept "whole" for each row, or as a "list" of fields."""
    regular = True
    while (types := set(map(type, items))) == {list}:
        regular = regular and len(set(map(len, items))) == 1
        items = list(chain.from_iterable(items))
    if types <= NUMBERS.keys():
        return "python" if regular else "whole"
    if types <= ATOMS | {list} and all(list_role(item) != "list" for item in items if type(item) is list):
        return "whole"
    return "list"


def widened(arrays: list[Array], path: Path, *, stack: bool = False) -> Any:
    """The arrays in one dtype that holds every value exactly."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        problem = (
            f"{field_name(path)} mixes {' and '.join(sorted(map(str, dtypes)))}, and no dtype holds all its values"
        )
        try:
            dtype = np.result_type(*dtypes)
        except TypeError:
            raise ShapeError(problem) from None
        wide = [array.astype(dtype) for array in arrays]
        for before, after in zip(arrays, wide):
            if before.dtype.kind in "iu" and before.tolist() != after.tolist():
                raise ShapeError(f"{problem}. Give it one dtype in every row.")
        arrays = wide
    return np.stack(arrays) if stack else arrays


def numbers_array(value: Any, path: Path = ()) -> Array:
    """A Python number, or regular lists of them, as an array that holds every value exactly."""
    objects = np.array(value, dtype=object)
    flat = objects.reshape(-1).tolist()
    types = set(map(type, flat))
    dtype = np.result_type(*(NUMBERS[cls] for cls in types or {int}))
    try:
        array = objects.astype(dtype)
    except OverflowError:
        array = None
    if array is None or any(type(a) is int and a != b for a, b in zip(flat, array.reshape(-1).tolist())):
        raise ShapeError(f"{field_name(path)} has an integer that {dtype} can't hold exactly. Send it as a string.")
    return array
