"""The options that `subscribe` and `load` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from feedline.consumer.adapters import FRAMEWORKS
from feedline.protocol.cut import TAILS
from feedline.protocol.errors import UsageError, check_timeout, whole_number

_LEAST = {"batch_size": 1, "rank": 0, "world_size": 1, "prefetch": 1}


@dataclass
class Options:
    batch_size: int | None = None
    tail: str = "even"
    collate_fn: Callable[[list[Any]], Any] | None = None
    rank: int | None = None
    world_size: int | None = None
    start: int | str = 0
    to: str | None = None
    device: Any = None
    prefetch: int | None = None
    timeout: float | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - known:
            raise UsageError(f"there is no option {min(unknown)!r}. The options are: {', '.join(known)}.")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), least, 2**31))
        if self.start != "current":
            self.start = whole_number('start, unless it is "current",', self.start, 0)
        for name, value, choices in (("tail", self.tail, TAILS), ("to", self.to or "numpy", FRAMEWORKS)):
            if value not in choices:
                raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise UsageError(f"collate_fn must be a function, not {type(self.collate_fn).__name__}")
        check_timeout(self.timeout)
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise UsageError(f"rank must be below world_size, but it is {self.rank} of {self.world_size}")
