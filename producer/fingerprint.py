"""Digests that tell whether two pipelines have the same code, or at least the same order of rows."""

from __future__ import annotations

import hashlib
import os
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.producer.digest import digest
from feedline.producer.node import Node, sendable
from feedline.producer.reach import is_users, reachable
from feedline.protocol.stream import Part
from feedline.protocol.values import ATOMS, kind_of

_MOST_DETAILS = 100


def fingerprint(node: Node) -> tuple[Part, ...]:
    parts = []
    for traits in (part.traits() for part in node.walk()):
        order = _hash([_describe(value) for _, value in reachable(traits.order, mutable=False)])
        by_name: dict[str, list[str]] = {}
        for name, value in reachable((traits.order, traits.code)):
            crowded = len(by_name) >= _MOST_DETAILS and name not in by_name
            by_name.setdefault("" if crowded else sendable(name, 80), []).append(_describe(value))
        details = {name: _hash(descriptions) for name, descriptions in by_name.items()}
        parts.append(Part(sendable(traits.label, 400), order if traits.reorders else None, details))
    return tuple(parts)


def _hash(descriptions: list[str]) -> str:
    return hashlib.sha256(ascii(descriptions).encode()).hexdigest()[:12]


def _describe(value: Any) -> str:
    """One value, without what it holds. Nothing here names a folder, a module or a line, so copies are alike."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        return os.path.basename(os.path.normpath(text)) if text.startswith("/") else text[:10_000]
    if isinstance(value, FunctionType):
        return _describe_code(value.__code__) if is_users(value) else value.__qualname__
    if isinstance(value, type | Enum):
        return value.__name__ if isinstance(value, type) else value.name
    if kind_of(value) in ("array", "tensor", "bytes"):
        return str(digest(value))
    if type(value) in ATOMS or isinstance(value, range | slice):
        return repr(value)
    if isinstance(value, list | tuple) and len(value) < 1_000_000 and all(type(item) in ATOMS for item in value):
        return _hash(list(map(_describe, value)))  # All of it: one more shard in the middle counts.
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
