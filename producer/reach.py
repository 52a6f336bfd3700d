"""What a pipeline's functions and objects can reach: their code, their settings, and the generators that they keep."""

from __future__ import annotations

import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from feedline.producer.context import die_for
from feedline.protocol.values import ATOMS, kind_of

_MOST_VALUES = 20_000
_MOST_ITEMS = 64  # Of one container, evenly spaced.
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")


def is_users(thing: Any) -> bool:
    """Whether a function, class or module is the user's own, and not an installed library's."""
    name = thing.__name__ if isinstance(thing, ModuleType) else str(getattr(thing, "__module__", ""))
    if name.partition(".")[0] in ("feedline", *sys.builtin_module_names):
        return False
    if isinstance(thing, FunctionType):
        return not thing.__code__.co_filename.startswith(_LIBRARIES)
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)


def reachable(root: Any, *, private: bool = False, mutable: bool = True) -> Iterator[tuple[str, Any]]:
    """Named values, nearest first, in an order that is the same in every process.

    `private` includes library objects' private attributes. Without `mutable`, lists, dicts and arrays that code
    holds are left out, since they may be caches.
    """
    queue: deque[tuple[str, Any, bool]] = deque([("", root, False)])
    seen: dict[int, Any] = {}
    for _ in range(_MOST_VALUES):
        if not queue:
            return
        name, value, held = queue.popleft()
        if not hasattr(value, "__class__"):  # Such as the `f` of an open .npz file, on which isinstance raises.
            continue
        changeable = isinstance(value, list | dict | set | deque) or kind_of(value) in ("array", "tensor")
        if held and changeable and not mutable:
            continue
        yield name, value
        if type(value) in ATOMS or (id(value) in seen and not isinstance(value, tuple | frozenset)):
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple | set | frozenset):
            queue += [(name, item, held) for item in _items(value)]
        else:
            queue += [(child_name, child, True) for child_name, child in _parts(value, private)]


def _items(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        value = sorted((item for item in value if type(item) in ATOMS), key=repr)
    step = len(value) // _MOST_ITEMS + 1
    if isinstance(value, dict):
        keys = list(value)
        if all(type(key) is str for key in keys):
            keys.sort()  # It may have been built from a set.
        return [item for key in keys[::step] for item in (key, value[key])]
    return list(islice(value, 0, None, step))


def _parts(value: Any, private: bool) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, MethodType):
        return [(value.__name__, value.__func__), ("self", value.__self__)]
    if isinstance(value, partial):
        return [("function", value.func), ("arguments", value.args), *sorted(value.keywords.items())]
    if isinstance(value, staticmethod | classmethod | property):
        return [("method", value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, type):
        if not is_users(value):
            return []
        members = [(name, item) for name, item in sorted(vars(value).items()) if _counts(name, item)]
        return [*members, ("bases", value.__bases__)]
    cls = type(value)
    ours = cls.__module__.startswith("feedline.")
    # Other libraries' objects, such as loggers and clients, lead to all that differs between two processes.
    if isinstance(value, ModuleType) or not (ours or is_users(cls) or callable(value) or hasattr(cls, "__getitem__")):
        return []
    attributes = getattr(value, "__dict__", None) or {}
    slots = {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ()) if not name.startswith("__")}
    shown = private or ours or is_users(cls)
    parts = [(n, v) for n, v in sorted({**attributes, **slots}.items()) if shown or n[:1] != "_" or n == "__wrapped__"]
    return [(cls.__name__, cls), *parts]


def _counts(name: str, member: Any) -> bool:
    """Whether a class's member is something that the user wrote."""
    if isinstance(member, FunctionType):
        return not member.__code__.co_filename.startswith("<string>") and is_users(member)
    return not name.startswith("_")


def _parts_of_function(fn: FunctionType) -> list[tuple[str, Any]]:
    parts: list[tuple[str, Any]] = [("defaults", fn.__defaults__), *sorted((fn.__kwdefaults__ or {}).items())]
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        with suppress(ValueError):  # Not yet assigned.
            parts.append((name, cell.cell_contents))
    if is_users(fn):
        names = sorted(set(_names(fn.__code__)))
        parts += [(name, fn.__globals__[name]) for name in names if name in fn.__globals__ and name[:2] != "__"]
        for module in [value for _, value in parts if isinstance(value, ModuleType) and is_users(value)]:
            parts += [(name, vars(module)[name]) for name in names if name in vars(module) and name[:2] != "__"]
    return parts


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def kept_generators(root: Any) -> list[Any]:
    """Random generators of its own that user code keeps, as augmentation libraries do."""
    shared = [getattr(sys.modules.get(m), n, None) for m, n in _GLOBAL_GENERATORS]
    values = (
        getattr(value, "__self__", value) if callable(value) else value for _, value in reachable(root, private=True)
    )
    found = {id(value): value for value in values if not isinstance(value, ModuleType) and die_for(value)}
    return [value for value in found.values() if all(value is not other for other in shared)]


_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
