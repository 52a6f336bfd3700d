"""A loader's link to its feed: opening it at first use, when ranks can be found, and waiting for it."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeVar

from feedline.consumer.adapters import converter
from feedline.consumer.adapters.ahead import items_for
from feedline.consumer.feed import Feed
from feedline.consumer.options import Options
from feedline.consumer.position import NOT_YET, Position
from feedline.consumer.ranks import Ranks, find_ranks, launched_ranks
from feedline.protocol.cut import Cut
from feedline.protocol.errors import UsageError
from feedline.protocol.limits import TICK_S
from feedline.protocol.order import NO_PARAMS, Cursor
from feedline.protocol.stream import StreamInfo
from feedline.protocol.unpack import Unpacker
from feedline.protocol.uplink import Wait

T = TypeVar("T")


class Connection:
    """It is connected once it has a `feed`, and open once it has a `position`."""

    info: StreamInfo  # These two are known once it is open.
    cut: Cut

    def __init__(self, name: str, options: Options, connect: Callable[[Ranks], Feed], owned: ExitStack) -> None:
        self.name, self._options, self._connect, self._owned = name, options, connect, owned
        self.close = weakref.finalize(self, owned.close)
        self._convert = converter(options.to, options.device)
        self._connecting = threading.Lock()
        self.feed: Feed | None = None
        self.position: Position | None = None
        self.first = Cursor(options.start if isinstance(options.start, int) else 0)  # Counts until it is open.
        self.joins = options.start == "current"
        self.ranks_behind: list[int] | None = None  # Not None while they hold up the end of this rank's epoch.
        self.wait_s = 0.0

    def connected(self) -> Feed:
        if not self.close.alive:
            raise UsageError("this loader is closed")
        return self.feed or self._connect_once()

    def _connect_once(self) -> Feed:
        with self._connecting:  # A cancelled `async for` may have left a thread here.
            if self.feed is None:
                self._ranks = find_ranks(self._options.rank, self._options.world_size)
                self.feed = self._connect(self._ranks)
                self._owned.callback(self.feed.close)
            return self.feed

    def missed_its_ranks(self) -> bool:
        """Whether it connected as the only rank, and a launcher has started several since."""
        told = self._options.rank is not None or self._options.world_size is not None
        return self.feed is not None and not told and not self._ranks.detected and (launched_ranks() or (0, 1))[1] > 1

    def disconnect(self) -> None:
        """The next use connects again."""
        self.connected().close()
        self.feed = self.position = None

    def opened(self) -> Position:
        return self.position or self.wait_for(self.try_to_open)

    def try_to_open(self) -> Position:
        """Or NOT_YET."""
        if self.position:
            return self.position
        feed, options = self.connected(), self._options
        if (welcome := feed.welcome()) is None:
            return NOT_YET  # type: ignore[no-any-return]
        info = self.info = welcome.info
        if info.live and self.first.params != NO_PARAMS:
            self.first = Cursor(self.first.epoch)
            raise self.takes_no_params()
        if info.whole and (options.batch_size or options.collate_fn):
            raise UsageError(
                f"{self.name} comes in whole batches, made by bucket, batch(collate_fn=) or a step after batch. "
                "Leave out the loader's batch_size and collate_fn."
            )
        size = options.batch_size or info.batch_size
        if options.collate_fn and not size:
            raise UsageError("collate_fn needs batches: pass batch_size=, or end the pipeline with .batch(size)")
        self.cut = Cut(size or 1, self._ranks.size, self._ranks.rank, options.tail)
        self.check_tail(Cursor())
        unpacker = Unpacker(self.name, size is not None, info.pad, self._convert, options.collate_fn)
        first = (welcome.cursor if self.joins else None) or self.first
        self.position = Position(feed, self.cut, unpacker, items_for(options, unpacker, feed, self._owned), first)
        feed.follow(self.position.progress)
        return self.position

    def check_tail(self, cursor: Cursor) -> None:
        length = self.info.order.length
        if length is None and self.info.live in ("endless", "open"):
            return  # There are no last rows, or they open the next epoch.
        self.cut.check(None if length is None else length - cursor.row, resumed=cursor.row > 0)

    def takes_no_params(self) -> UsageError:
        return UsageError(
            f"set_params can't steer {self.name}, which is live and shared by all jobs. "
            "Set an fl.Variable that its code reads."
        )

    def waits(self) -> Iterator[Callable[[], None]]:
        """Calls that each block for a moment. Between them, the wait is logged and timed out."""
        feed, wait = self.connected(), Wait(self.name, self._options.timeout)
        pause_s = min(TICK_S, self._options.timeout or TICK_S)

        def pause() -> None:
            began = time.monotonic()
            feed.wait(pause_s)
            self.wait_s += time.monotonic() - began

        while True:
            reason, progress = feed.why_waiting()
            if self.ranks_behind is not None and self.position:
                reason, progress = _rank_wait(self.ranks_behind, self.position.epoch), 0
            wait.check(reason, progress)
            yield pause

    def wait_for(self, attempt: Callable[[], T]) -> T:
        waits = self.waits()
        while (result := attempt()) is NOT_YET:
            next(waits)()
        return result


def _rank_wait(behind: list[int], epoch: int) -> str:
    who = f"rank {', '.join(map(str, behind))}" if behind else "the other ranks"
    return (
        f"{who} to begin epoch {epoch}. This rank has read only its own share of the rows. "
        "To read all of them on one rank, pass world_size=1"
    )
