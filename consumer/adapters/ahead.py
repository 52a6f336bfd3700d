"""Sending the next batches to a device while the trainer works on this one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

from feedline.consumer.adapters.cuda import CudaTransfer
from feedline.consumer.adapters.torch import torch_device
from feedline.consumer.feed import Feed
from feedline.consumer.options import Options
from feedline.protocol.plan import Block
from feedline.protocol.unpack import Unpacker

_BATCHES_AHEAD = 2
Items = Callable[..., Iterator[Any]]  # Like `Unpacker.items`.


def items_for(options: Options, unpacker: Unpacker, feed: Feed, owned: ExitStack) -> Items:
    """How a loader with these options turns a block into batches."""
    if options.device is None:
        return unpacker.items
    if options.to in ("jax", "tensorflow"):  # Converting starts the copy, and they keep the order themselves.
        return Ahead(unpacker, feed.ready_blocks, lambda batch: batch, lambda batch: batch).items
    if (device := torch_device(options.device)).type != "cuda":
        return unpacker.items
    gpu = CudaTransfer(device)
    owned.callback(gpu.close)
    feed.fill_into(gpu.pinned)
    on_the_host = replace(unpacker, convert=None if options.collate_fn else lambda array: array)
    return Ahead(on_the_host, feed.ready_blocks, gpu.send, gpu.receive).items


class _Sent(NamedTuple):
    block: Block
    step: int
    parcel: Any


class Ahead:
    """It only guesses what comes next, and moves no position. After a jump, what it has sent is dropped."""

    def __init__(
        self,
        unpacker: Unpacker,
        ready_blocks: Callable[[], Sequence[Block]],
        send: Callable[[Any], Any],
        receive: Callable[[Any], Any],
    ) -> None:
        self._unpacker, self._ready_blocks, self._send, self._receive = unpacker, ready_blocks, send, receive
        self._sent: deque[_Sent] = deque()
        self._rest: tuple[Block, int, Iterator[Any]] | None = None  # A block's batches from a step on.

    def items(self, block: Block, first: int = 0, *, share: bool = True) -> Iterator[Any]:
        """Nothing that is handed out can change the block, so `share` doesn't matter."""
        for step in range(first, block.steps):
            if self._sent and self._sent[0][:2] != (block, step):
                self._sent.clear()
            this = self._sent.popleft() if self._sent else self._sent_now(block, step)
            with suppress(Exception):  # A batch that can't be made raises again in its own turn.
                while len(self._sent) < _BATCHES_AHEAD and (place := self._after(*(self._sent or [this])[-1][:2])):
                    self._sent.append(self._sent_now(*place))
            yield self._receive(this.parcel)

    def _after(self, block: Block, step: int) -> tuple[Block, int] | None:
        if step + 1 < block.steps:
            return block, step + 1
        later = list(dropwhile(lambda ready: ready is not block, self._ready_blocks()))[1:]
        return next(((ready, 0) for ready in later if ready.steps), None)

    def _sent_now(self, block: Block, step: int) -> _Sent:
        rest, self._rest = self._rest, None
        batches = rest[2] if rest and rest[:2] == (block, step) else self._unpacker.items(block, step)
        sent = _Sent(block, step, self._send(next(batches)))
        self._rest = block, step + 1, batches
        return sent
