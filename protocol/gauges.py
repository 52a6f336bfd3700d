"""The messages that measure where time goes. Each is sent about once a second, and none affects any row."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from msgspec import Meta

from feedline.protocol.messages import Message, Text
from feedline.protocol.order import Count
from feedline.protocol.stream import Name

GAUGE_S = 1.0
MAX_STEPS = 100  # That are told apart in one pipeline.
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e12)]


class Spent(Message):
    """From a producer: what one worker has done for a stream since it last said."""

    stream: Name
    steps: Annotated[dict[Text, Seconds], Meta(max_length=MAX_STEPS + 1)]
    queued_s: Seconds = 0.0  # Of that, ready to run and without a core.


class Pulse(Message):
    """From a reader: its trainer's place, and totals since the loader began."""

    clock_s: Seconds
    epoch: Count
    row: Count
    step: Count
    samples: Count
    ready: Count  # Batches.
    wait_s: Seconds
    fetch_wait_s: Seconds  # The part spent on rows that were made already.
    network_bytes: Count


class Verdict(Message):
    """To a reader, after a Pulse: what limits its job."""

    cause: str = "measuring"
    line: str = "still measuring"
    more_workers: Count = 0

    def as_stats(self) -> dict[str, str | int]:
        return {"cause": self.cause, "bottleneck": self.line, "more_workers": self.more_workers}


def largest_first(steps: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(steps.items(), key=lambda step: -step[1])
