"""Where a loader gets its blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from feedline.consumer.meter import Progress
from feedline.protocol.cut import Cut
from feedline.protocol.messages import ReaderWelcome
from feedline.protocol.order import Cursor
from feedline.protocol.plan import Block


class Feed(Protocol):
    """Only `wait` waits. What isn't there yet is None."""

    def welcome(self) -> ReaderWelcome | None: ...

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None: ...

    def change_params(self, epoch: int, next_params: str) -> None:
        """Use other params after `epoch`."""

    def begin(self, epoch: int, step: int | None) -> None:
        """This rank has begun the epoch."""

    def next_block(self) -> Block | None:
        """The first that isn't marked as used."""

    def ready_blocks(self) -> Sequence[Block]:
        """In order, without taking any."""

    def fill_into(self, allocate: Callable[[int], memoryview]) -> None:
        """Take large buffers from `allocate`, which any thread may call."""

    def ranks_behind(self, epoch: int) -> list[int] | None:
        """None once all ranks have begun the epoch."""

    def wait(self, seconds: float) -> None:
        """Return early if there may be news."""

    def why_waiting(self) -> tuple[str, int]:
        """The reason, and a number that changes when there is progress."""

    def follow(self, progress: Callable[[], Progress]) -> None:
        """`progress` says where the trainer is, from any thread."""

    def stats(self) -> dict[str, Any]: ...

    def close(self) -> None: ...
