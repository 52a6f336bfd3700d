"""Digests that tell whether two pipelines have the same code, or at least the same order of rows."""

from __future__ import annotations

import hashlib
import linecache
import os
import re
import sys
from collections.abc import Iterable, Set
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.producer.digest import digest
from feedline.producer.node import Node, sendable
from feedline.producer.reach import is_users, reachable
from feedline.protocol.stream import Part
from feedline.protocol.values import ATOMS, kind_of

_MOST_DETAILS = 100


def fingerprint(node: Node) -> tuple[Part, ...]:
    steps = [part.traits() for part in node.walk()]
    reached = [list(reachable((traits.order, traits.code))) for traits in steps]
    describe = partial(_describe, homes=_homes(value for values in reached for _, value in values))
    parts = []
    for traits, values in zip(steps, reached):
        order = _hash([describe(value) for _, value in reachable(traits.order, mutable=False)])
        by_name = {"the files' sizes": _sizes(traits.order), "the installed package": _installed_source(values)}
        for name, value in values:
            crowded = len(by_name) >= _MOST_DETAILS and name not in by_name
            by_name.setdefault("" if crowded else sendable(name, 80), []).append(describe(value))
        details = {name: _hash(descriptions) for name, descriptions in by_name.items() if descriptions}
        parts.append(Part(sendable(traits.label, 400), order if traits.reorders else None, details))
    return tuple(parts)


def _homes(values: Iterable[Any]) -> Set[str]:
    """The folders around the user's code. A path to one came from `__file__`, unless the code spells it out."""
    files = {value.__code__.co_filename for value in values if isinstance(value, FunctionType) and is_users(value)}
    files = set(filter(os.path.isfile, files))
    source = "".join(line for file in files for line in linecache.getlines(file))
    paths = [path for file in files for path in (Path(os.path.abspath(file)), Path(file).resolve())]
    folders = {str(folder) for path in paths for folder in path.parents}
    return {folder for folder in folders if not re.search(f"['\"]{re.escape(folder)}/?['\"]", source)}


def _sizes(source: Any) -> list[str]:
    """Of some files that a source lists. Folders don't count, so names alone can't tell v1/0.tar from v2/0.tar."""
    sizes = []
    for name, value in reachable(source, mutable=False):
        if not name and isinstance(value, str | os.PathLike) and os.path.isfile(value):  # Not held by code, like a log.
            sizes.append(str(os.path.getsize(value)))
    return sizes


def _installed_source(values: list[tuple[str, Any]]) -> list[str]:
    """A package that imports Feedline is no mere library, so the files that these values come from must be alike."""
    names = {str(v.__module__) for _, v in values if isinstance(v, FunctionType | type) and not is_users(v)}
    packages = {name.partition(".")[0] for name in names} - {"feedline", *sys.stdlib_module_names}
    users = {
        package
        for name, module in list(sys.modules.items())
        if (package := name.partition(".")[0]) in packages
        and any(map(_is_ours, list(getattr(module, "__dict__", {}).values())))
    }
    files = [getattr(sys.modules.get(name), "__file__", "") for name in sorted(names) if name.split(".")[0] in users]
    return ["".join(linecache.getlines(file)) for file in files if file]


def _is_ours(value: Any) -> bool:
    return value is sys.modules["feedline"] or str(type(value).__module__).startswith("feedline.")


def _hash(descriptions: list[str]) -> str:
    return hashlib.sha256(ascii(descriptions).encode()).hexdigest()[:12]


def _describe(value: Any, homes: Set[str] = frozenset()) -> str:
    """One value, without what it holds. Nothing here names a folder, a module or a line, so copies are alike."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        if not text.startswith("/"):
            return text[:10_000]
        path = os.path.normpath(text)
        return "" if path in homes else os.path.basename(path)
    if isinstance(value, FunctionType):
        return _describe_code(value.__code__) if is_users(value) else value.__qualname__
    if isinstance(value, type | Enum):
        return value.__name__ if isinstance(value, type) else value.name
    if kind_of(value) in ("array", "tensor", "bytes"):
        return str(digest(value))
    if type(value) in ATOMS or isinstance(value, range | slice):
        return repr(value)
    if isinstance(value, list | tuple) and len(value) < 1_000_000 and all(type(item) in ATOMS for item in value):
        return _hash([_describe(item, homes) for item in value])  # All of it: one more shard in the middle counts.
    if isinstance(value, dict | list | tuple | set | frozenset):
        return str(len(value))
    named = callable(value) and not isinstance(value, ModuleType)
    return str(getattr(value, "__name__", type(value).__name__)) if named else type(value).__name__


def _describe_code(code: CodeType) -> str:
    def constant(value: Any) -> str:
        if isinstance(value, CodeType):
            return _describe_code(value)
        if isinstance(value, frozenset):
            return repr(sorted(map(repr, value)))
        return _describe(value) if isinstance(value, str) else repr(value)

    return _hash([code.co_code.hex(), *code.co_names, *map(constant, code.co_consts)])
