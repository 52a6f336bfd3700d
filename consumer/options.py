"""The options that `subscribe` and `load` share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from feedline.consumer.adapters import FRAMEWORKS
from feedline.consumer.ranks import check_rank
from feedline.protocol.cut import TAILS
from feedline.protocol.errors import UsageError, check_timeout, whole_number

_LEAST = {"batch_size": 1, "rank": 0, "world_size": 1, "prefetch": 1}
_IN_PLACE_OF = {  # DataLoader's options.
    "shuffle": "Add .shuffle(seed=0) to the pipeline.",
    "generator": "Give the pipeline's .shuffle a seed.",
    "sampler": "Give it to the source: fl.indexed(dataset, sampler=...).",
    "batch_sampler": "Pass batch_size=, or group by length with the pipeline's .bucket(...).",
    "num_workers": "Pass workers= to fl.load, or --workers to a producer.",
    "drop_last": 'Pass tail="drop" to leave out short batches.',
    "pin_memory": 'Pass device="cuda", which pins the batches and sends them ahead.',
    "prefetch_factor": "Pass prefetch=, which counts batches for all workers together.",
    "persistent_workers": "Leave it out: workers always stay.",
    "worker_init_fn": "Leave it out: each row is seeded. Open connections on first use, in the data set.",
}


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
            name = min(unknown)
            way_out = _IN_PLACE_OF.get(name, f"The options are: {', '.join(known)}.")
            raise UsageError(f"there is no option {name!r}. {way_out}")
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
        if self.rank is not None and self.world_size is not None:
            check_rank(self.rank, self.world_size)
