"""What a loader must know about a stream, and how two pipelines differ."""

from __future__ import annotations

from collections.abc import ValuesView
from itertools import zip_longest
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from feedline.protocol.errors import UsageError
from feedline.protocol.limits import MAX_NAME_CHARS, MAX_NESTING
from feedline.protocol.order import Order, Positive

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise UsageError(f"{what} must be a string of 1 to {MAX_NAME_CHARS} characters, not {repr(name)[:80]}")
    return name.encode("utf-8", "backslashreplace").decode()


class Part(Struct, frozen=True, array_like=True):
    """The fingerprint of one source or step."""

    label: str
    order: str | None  # A digest of what decides which rows there are. None for a step that has no say in that.
    details: dict[str, str]  # Digests of its code and settings, by the name of each.


class StreamInfo(Struct, frozen=True):
    name: Name
    order: Order
    batch_size: Positive | None = None
    pad: Any = None
    whole: bool = False  # Whether each row is a batch that producers made.
    parts: tuple[Part, ...] = ()
    python: str = ""  # Digests of code can be compared only within one version of Python.
    # For rows that are made once: by fl.live, by writers that come and go, or by a declared number of writers.
    live: Literal["endless", "open", "declared"] | None = None

    def __post_init__(self) -> None:
        level = [self.pad]
        for _ in range(MAX_NESTING + 1):
            nests = (item.values() if isinstance(item, dict) else item for item in level)
            level = [inner for nest in nests if isinstance(nest, list | tuple | ValuesView) for inner in nest]
        if level:
            raise UsageError(f"pad is nested more than {MAX_NESTING} levels deep")

    def difference(self, other: StreamInfo) -> str | None:
        """How `other` differs from this pipeline, if it does."""
        for ours, theirs in zip_longest(self.parts, other.parts):
            if ours is None or theirs is None or ours.label != theirs.label:
                return f"it has {theirs.label if theirs else 'nothing'} in place of {ours.label if ours else 'nothing'}"
            if self.python != other.python:  # Digests of code can't be compared, so a difference would go unseen.
                return f"it runs on Python {other.python} in place of {self.python}"
            if ours != theirs:
                names = [name for name, digest in theirs.details.items() if name and ours.details.get(name) != digest]
                return f"the code or data of {ours.label} differs" + (f", in {', '.join(names[:5])}" if names else "")
        if (self.order, self.batch_size, repr(self.pad)) != (other.order, other.batch_size, repr(other.pad)):
            return "its closing take or batch differs"
        return None
