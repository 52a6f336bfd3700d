"""The public Loader."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from contextlib import ExitStack
from typing import Any

from feedline.consumer import checkpoint
from feedline.consumer.adapters.lightning import pass_for_the_caller
from feedline.consumer.connection import Connection
from feedline.consumer.feed import Feed
from feedline.consumer.options import Options
from feedline.consumer.passes import Pass, Passes
from feedline.consumer.ranks import Ranks
from feedline.protocol.errors import whole_number
from feedline.protocol.order import Cursor


class Loader:
    """Hands out one rank's batches. Each `for` is one epoch. Get one from `fl.subscribe` or `fl.load`."""

    batch_sampler = None  # Lightning reads it beside `sampler`.

    def __init__(self, name: str, options: Options, connect: Callable[[Ranks], Feed], owned: ExitStack) -> None:
        self._connection = Connection(name, options, connect, owned)
        self._passes = Passes(self._connection)

    def __iter__(self) -> Iterator[Any]:
        self._notice_late_ranks()
        return pass_for_the_caller(self, self._passes)

    def __aiter__(self) -> AsyncIterator[Any]:
        self._notice_late_ranks()
        return Pass(self._passes)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch. TypeError if that isn't known ahead."""
        self._notice_late_ranks()
        connection = self._connection
        connection.opened()
        if (length := connection.info.order.length) is None:
            raise TypeError(f"the length of {connection.name} isn't known ahead")
        return connection.cut.count_steps(length)

    def __bool__(self) -> bool:
        return True

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """Yield the next `n` batches, or batches without end, going on into later epochs and skipping nothing."""
        self._notice_late_ranks()
        return self._passes.steps(None if n is None else whole_number("n", n, 0))

    def as_keras(self) -> Any:
        """This loader as the `x` or `validation_data` of a Keras 3 model."""
        from feedline.consumer.adapters.keras import KerasInput

        return KerasInput(self, self._passes)

    @property
    def sampler(self) -> Loader:
        """For `loader.sampler.set_epoch(epoch)`, as written for a DataLoader."""
        return self

    @property
    def dataset(self) -> Sized:
        """Its `len` is the samples in an epoch, for all ranks together."""
        return _Samples(self, self._connection)

    @property
    def epoch(self) -> int:
        """The epoch of the open pass, else of the next."""
        if self._connection.position is None and not self._connection.joins:
            return self._connection.first.epoch
        return self._passes.settled().epoch + self._passes.broke

    @property
    def step(self) -> int:
        """Batches handed out so far."""
        return self._count("step")

    @property
    def samples(self) -> int:
        """Rows in those steps, for all of the job's ranks together."""
        return self._count("samples")

    def _count(self, name: str) -> int:
        if state := self._passes.trained_up_to:
            return int(state[name])
        return getattr(self._passes.settled(), name) if self._connection.position else 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch, from its start. `set_epoch(loader.epoch)` does nothing."""
        epoch, connection = whole_number("epoch", epoch, 0), self._connection
        if epoch == self.epoch:
            return
        if connection.position is None:
            connection.first = Cursor(epoch, connection.first.params)
        else:
            self._passes.jump(Cursor(epoch, connection.position.next_params), (self.step, self.samples))

    def set_params(self, **params: Any) -> None:
        """Update `fl.context().params` for this job, from the next epoch to begin."""
        connection = self._connection
        position = self._passes.settled() if connection.position or connection.joins else None
        if position and connection.info.live:
            raise connection.takes_no_params()
        so_far = json.loads(position.next_params if position else connection.first.params)
        text = checkpoint.encoded_params({**so_far, **params})
        if position is None:
            connection.first = Cursor(connection.first.epoch, text)
        else:
            position.set_params(text, this_epoch=position.at_start)

    def state_dict(self) -> dict[str, Any]:
        """The first row not handed out, as plain JSON data. It is the same on all ranks."""
        state, trained = self._passes.state_now(), self._passes.trained_up_to
        return {**trained, "next_params": state["next_params"]} if trained else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state, on any number of ranks and with any batch size."""
        saved = checkpoint.parsed(state)
        position = self._connection.opened()
        checkpoint.check_fits(saved, self._connection.info)
        self._connection.check_tail(saved.cursor)
        self._passes.jump(saved.cursor, (saved.step, saved.samples))
        position.next_params = saved.next_params
        position.seek()

    def stats(self) -> dict[str, Any]:
        """The place, the time spent waiting, the rows left out and, with workers, what limits this job."""
        position, feed = self._connection.position, self._connection.feed
        return {
            "epoch": self.epoch if position or not self._connection.joins else None,
            "step": self.step,
            "samples": self.samples,
            "wait_s": self._connection.wait_s,
            "skipped_errors": position.skipped_errors if position else 0,
            "rows_passed_over": position.rows_passed_over if position else 0,
            **(feed.stats() if feed else {}),
        }

    def close(self) -> None:
        """Disconnect, and end the processes that `fl.load` started. `state_dict` still works."""
        self._connection.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loader of {self._connection.name}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Loader can't be pickled. Save its state_dict(), and make a loader in each process.")

    def _notice_late_ranks(self) -> None:
        """A `len` or a peek before the ranks were started must not leave each of them reading every row."""
        connection, passes = self._connection, self._passes
        if not connection.missed_its_ranks():
            return
        if connection.position:
            passes.close(connection.position)
        state, broke = connection.position and passes.state_now(), passes.broke
        connection.disconnect()
        if state:
            self.load_state_dict(state)
            passes.broke = broke


class _Samples:
    """Only for `len(loader.dataset)`."""

    def __init__(self, loader: Loader, connection: Connection) -> None:
        self._loader, self._connection = loader, connection

    def __len__(self) -> int:
        len(self._loader)
        if self._connection.info.whole:
            raise TypeError(f"{self._connection.name} comes in whole batches, so its samples aren't counted ahead")
        return self._connection.info.order.length or 0
