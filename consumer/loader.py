"""The public Loader, and its rules for passes."""

from __future__ import annotations

import json
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from contextlib import ExitStack
from typing import Any, TypeVar

from feedline.consumer import checkpoint
from feedline.consumer.adapters import converter
from feedline.consumer.adapters.ahead import items_for
from feedline.consumer.adapters.lightning import pass_for_the_caller
from feedline.consumer.feed import Feed
from feedline.consumer.options import Options
from feedline.consumer.passes import Pass
from feedline.consumer.position import END_OF_EPOCH, NOT_YET, Position
from feedline.consumer.ranks import Ranks, find_ranks, launched_ranks
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError, UsageError, whole_number
from feedline.protocol.limits import TICK_S
from feedline.protocol.order import NO_PARAMS, Cursor
from feedline.protocol.stream import StreamInfo
from feedline.protocol.unpack import Unpacker
from feedline.protocol.uplink import Wait

T = TypeVar("T")


class Loader:
    """Hands out one rank's batches. Each `for` is one epoch. Get one from `fl.subscribe` or `fl.load`."""

    batch_sampler = None  # Lightning reads it beside `sampler`.

    def __init__(self, name: str, options: Options, connect: Callable[[Ranks], Feed], owned: ExitStack) -> None:
        self._name, self._options, self._connect, self._owned = name, options, connect, owned
        self._finalizer = weakref.finalize(self, owned.close)
        self._convert = converter(options.to, options.device)
        self._feed: Feed | None = None
        self._connecting = threading.Lock()
        self._opened: Position | None = None
        self._first = Cursor(options.start if isinstance(options.start, int) else 0)  # Counts until it is opened.
        self._joins = options.start == "current"
        self._pass: weakref.ref[Pass] | None = None  # The open one.
        self._handed = 0  # By that pass.
        self._interrupted = False  # Whether its last `next` raised.
        self._peeked = False  # Whether the pass before it stopped after one batch.
        self._broke = False  # Whether the next pass leaves out the rest of this epoch.
        self._begun: int | None = None  # The epoch that the broker was last told of.
        self._behind: list[int] | None = None
        self._wait_s = 0.0
        self._trained_up_to: dict[str, Any] | None = None  # The state to save, while a trainer holds a batch for later.

    def __iter__(self) -> Iterator[Any]:
        self._notice_late_ranks()
        return pass_for_the_caller(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        self._notice_late_ranks()
        return Pass(self)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch. TypeError if that isn't known ahead."""
        self._notice_late_ranks()
        self._position()
        length = self._info.order.length
        if length is None:
            raise TypeError(f"the length of {self._name} isn't known ahead")
        return self._cut.count_steps(length)

    def __bool__(self) -> bool:
        return True

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """Yield the next `n` batches, or batches without end, going on into later epochs and skipping nothing."""
        self._notice_late_ranks()
        return self._steps(None if n is None else whole_number("n", n, 0))

    def as_keras(self) -> Any:
        """This loader as the `x` or `validation_data` of a Keras 3 model."""
        from feedline.consumer.adapters.keras import KerasInput

        return KerasInput(self)

    @property
    def sampler(self) -> Loader:
        """For `loader.sampler.set_epoch(epoch)`, as written for a DataLoader."""
        return self

    @property
    def dataset(self) -> Sized:
        """Its `len` is the samples in an epoch, for all ranks together."""
        return _Samples(self)

    @property
    def epoch(self) -> int:
        """The epoch of the open pass, else of the next."""
        if self._opened is None and not self._joins:
            return self._first.epoch
        return self._settled().epoch + self._broke

    @property
    def step(self) -> int:
        """Batches handed out so far."""
        if self._trained_up_to:
            return int(self._trained_up_to["step"])
        return self._settled().step if self._opened else 0

    @property
    def samples(self) -> int:
        """Rows in those steps, for all of the job's ranks together."""
        if self._trained_up_to:
            return int(self._trained_up_to["samples"])
        return self._settled().samples if self._opened else 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, from its start. `set_epoch(loader.epoch)` does nothing."""
        epoch = whole_number("epoch", epoch, 0)
        if epoch == self.epoch:
            return
        if self._opened is None:
            self._first = Cursor(epoch, self._first.params)
        else:
            self._jump(Cursor(epoch, self._opened.next_params))

    def set_params(self, **params: Any) -> None:
        """Update `fl.context().params` for this job, from the next epoch to begin."""
        position = self._settled() if self._opened or self._joins else None
        if position and self._info.live:
            raise UsageError(_no_params(self._name))
        text = checkpoint.encoded_params(
            {**json.loads(position.next_params if position else self._first.params), **params}
        )
        if position is None:
            self._first = Cursor(self._first.epoch, text)
        else:
            position.set_params(text, this_epoch=position.at_start)

    def state_dict(self) -> dict[str, Any]:
        """The first row not handed out, as plain JSON data. It is the same on all ranks."""
        state = self._state_now()
        return {**self._trained_up_to, "next_params": state["next_params"]} if self._trained_up_to else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state, on any number of ranks and with any batch size."""
        saved = checkpoint.parsed(state)
        position = self._position()
        checkpoint.check_fits(saved, self._info)
        self._check_tail(saved.cursor)
        self._jump(saved.cursor, (saved.step, saved.samples))
        position.next_params = saved.next_params
        position.seek()

    def stats(self) -> dict[str, Any]:
        position, feed = self._opened, self._feed
        return {
            "epoch": self.epoch if position or not self._joins else None,
            "step": self.step,
            "samples": self.samples,
            "wait_s": self._wait_s,
            "skipped_errors": position.skipped_errors if position else 0,
            "rows_passed_over": position.rows_passed_over if position else 0,
            **(feed.stats() if feed else {}),
        }

    def close(self) -> None:
        """Disconnect, and end the processes that `fl.load` started. `state_dict` still works."""
        self._finalizer()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader of {self._name}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Loader can't be pickled. Save its state_dict(), and make a loader in each process.")

    # Opening, which waits for the first use so that ranks can be found then.

    def _connected(self) -> Feed:
        if not self._finalizer.alive:
            raise UsageError("this loader is closed")
        return self._feed or self._connect_once()

    def _connect_once(self) -> Feed:
        with self._connecting:  # A cancelled `async for` may have left a thread here.
            if self._feed is None:
                self._ranks = find_ranks(self._options.rank, self._options.world_size)
                self._feed = self._connect(self._ranks)
                self._owned.callback(self._feed.close)
            return self._feed

    def _notice_late_ranks(self) -> None:
        """A `len` or a peek before the ranks were started must not leave each of them reading every row."""
        told = self._options.rank is not None or self._options.world_size is not None
        if self._feed is None or told or self._ranks.detected or (launched_ranks() or (0, 1))[1] == 1:
            return
        feed = self._connected()
        if self._opened:
            self._close_pass(self._opened)
        state, broke = self._opened and self._state_now(), self._broke
        feed.close()
        self._feed = self._opened = None
        if state:
            self.load_state_dict(state)
            self._broke = broke

    def _try_to_open(self) -> Position:
        if self._opened:
            return self._opened
        feed, options = self._connected(), self._options
        if (welcome := feed.welcome()) is None:
            return NOT_YET  # type: ignore[no-any-return]
        info: StreamInfo = welcome.info
        if info.live and self._first.params != NO_PARAMS:
            self._first = Cursor(self._first.epoch)
            raise UsageError(_no_params(self._name))
        if info.whole and (options.batch_size or options.collate_fn):
            raise UsageError(
                f"{self._name} comes in whole batches, made by bucket, batch(collate_fn=) or a step after batch. "
                "Leave out the loader's batch_size and collate_fn."
            )
        size = options.batch_size or info.batch_size
        if options.collate_fn and not size:
            raise UsageError("collate_fn needs batches: pass batch_size=, or end the pipeline with .batch(size)")
        self._info, self._cut = info, Cut(size or 1, self._ranks.size, self._ranks.rank, options.tail)
        self._check_tail(Cursor())
        unpacker = Unpacker(self._name, size is not None, info.pad, self._convert, options.collate_fn)
        first = (welcome.cursor if self._joins else None) or self._first
        self._opened = Position(feed, self._cut, unpacker, items_for(options, unpacker, feed, self._owned), first)
        feed.follow(self._opened.progress)
        return self._opened

    def _check_tail(self, cursor: Cursor) -> None:
        length = self._info.order.length
        if length is None and self._info.live in ("endless", "open"):
            return  # There are no last rows, or they open the next epoch.
        self._cut.check(None if length is None else length - cursor.row, resumed=cursor.row > 0)

    def _position(self) -> Position:
        return self._opened or self._wait_for(self._try_to_open)

    # Waiting.

    def _waits(self) -> Iterator[Callable[[], None]]:
        """Calls that each block for a moment. Between them, the wait is logged and timed out."""
        feed, wait = self._connected(), Wait(self._name, self._options.timeout)
        pause_s = min(TICK_S, self._options.timeout or TICK_S)

        def pause() -> None:
            began = time.monotonic()
            feed.wait(pause_s)
            self._wait_s += time.monotonic() - began

        while True:
            reason, progress = feed.why_waiting()
            if self._behind is not None:
                reason, progress = _rank_wait(self._behind, self.epoch), 0
            wait.check(reason, progress)
            yield pause

    def _wait_for(self, attempt: Callable[[], T]) -> T:
        waits = self._waits()
        while (result := attempt()) is NOT_YET:
            next(waits)()
        return result

    # For trainers that read ahead, or count an epoch's steps themselves.

    def _state_now(self) -> dict[str, Any]:
        position = self._settled()
        return checkpoint.saved(self._info, position.cursor, position.next_params, position.step, position.samples)

    def _return_unread(self) -> None:
        if self._trained_up_to:
            self.load_state_dict(self.state_dict())

    def _leave_a_finished_epoch(self) -> None:
        position, current = self._position(), self._pass and self._pass()
        if current and position.at_end:
            self._close_pass(position)
            current.ended = True

    # Passes.

    def _settled(self) -> Position:
        """The position, once a pass whose iterator has been dropped is closed."""
        position = self._position()
        if self._pass and self._pass() is None:
            self._close_pass(position)
        return position

    def _close_pass(self, position: Position) -> None:
        was_open, self._pass = self._pass, None
        if not was_open or not self._handed or self._interrupted:
            return
        peek = self._handed == 1 and not position.at_end
        if position.at_end:
            position.next_epoch()
        elif peek and not self._peeked:
            position.undo()
        else:
            self._broke = True
        self._peeked = peek

    def _jump(self, cursor: Cursor, counts: tuple[int, int] | None = None) -> None:
        position = self._settled()
        counts = counts or (self.step, self.samples)
        if self._pass and (open_pass := self._pass()):
            open_pass.ended = True
        self._pass, self._broke, self._peeked, self._begun, self._trained_up_to = None, False, False, None, None
        position.move_to(cursor, counts)

    def _open_pass(self, new: Pass, position: Position) -> None:
        self._close_pass(position)
        if self._broke:
            position.next_epoch()
        self._pass, self._handed, self._broke = weakref.ref(new), 0, False

    def _advance(self, position: Position, *, copy: bool = False) -> Any:
        """The next batch, NOT_YET, or END_OF_EPOCH, after which the position is in the next epoch."""
        feed = self._connected()
        if self._begun != position.epoch:
            self._begun = position.epoch
            feed.begin(position.epoch, position.step if position.at_start and self._cut.tail != "uneven" else None)
        self._behind = self._trained_up_to = None
        item = position.next(copy=copy)
        if item is END_OF_EPOCH:
            self._behind = feed.ranks_behind(position.epoch)
            if self._behind is not None:
                return NOT_YET
            position.next_epoch()
        return item

    def _next_of(self, current: Pass) -> Any:
        position = self._try_to_open()
        if position is NOT_YET:
            return NOT_YET
        if not self._pass or self._pass() is not current:
            if current.started:
                raise UsageError("another pass over this loader has begun since. Use a loader for each loop.")
            self._open_pass(current, position)
            current.started = True
        self._interrupted = True
        # The first batch is a copy, so that it can be handed out again if this was only a peek.
        item = self._advance(position, copy=not self._handed)
        if item is END_OF_EPOCH:
            self._pass, self._peeked, current.ended = None, False, True
        elif item is not NOT_YET:
            self._handed, self._interrupted = self._handed + 1, False
        return item

    def _steps(self, left: int | None) -> Iterator[Any]:
        while left is None or left > 0:
            position = self._position()
            if self._pass or self._broke:
                self._close_pass(position)
                self._broke = False
            at_start, epoch = position.at_start, position.epoch
            item = self._advance(position)
            if item is NOT_YET:
                item = self._wait_for(lambda: self._advance(self._position()))
            if item is not END_OF_EPOCH:
                left, self._peeked = left and left - 1, False
                yield item
            elif at_start and self._info.live in (None, "endless"):
                raise FeedlineError(
                    f"epoch {epoch} of {self._name} has no batch for this rank, so steps() would never end. "
                    f"The pipeline gives no rows, or too few for {self._cut.ranks} × {self._cut.batch} a step."
                )


class _Samples:
    """Only for `len(loader.dataset)`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        len(self._loader)
        if self._loader._info.whole:
            raise TypeError(f"{self._loader._name} comes in whole batches, so its samples aren't counted ahead")
        return self._loader._info.order.length or 0


def _no_params(name: str) -> str:
    return (
        f"set_params can't steer {name}, which is live and shared by all jobs. Set an fl.Variable that its code reads."
    )


def _rank_wait(behind: list[int], epoch: int) -> str:
    who = f"rank {', '.join(map(str, behind))}" if behind else "the other ranks"
    return (
        f"{who} to begin epoch {epoch}. This rank has read only its own share of the rows. "
        "To read all of them on one rank, pass world_size=1"
    )
