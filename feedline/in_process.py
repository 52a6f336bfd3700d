"""The feed behind `fl.load(workers=0)`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from feedline.producer.board import Board
from feedline.producer.local import local_blocks, maker_for
from feedline.producer.pipeline import Pipeline
from feedline.protocol.cut import Cut
from feedline.protocol.messages import ReaderWelcome
from feedline.protocol.order import Cursor
from feedline.protocol.plan import Block, Planner


class InProcessFeed:
    """Makes each block when it is waited for, which `async for` does on another thread."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._blocks: Iterator[Block] | None = None
        self._made: Block | None = None  # Kept until it is used, so that an interrupt can't lose it.
        self._count = 0  # Of blocks made.
        self._lock = threading.RLock()

    def welcome(self) -> ReaderWelcome:
        return ReaderWelcome(self._pipeline.info("pipeline"))

    def seek(self, cursor: Cursor, cut: Cut, next_params: str) -> None:
        planner = Planner(self._pipeline.order, cut, cursor, next_params)
        with self._lock:
            self._planner, self._blocks, self._made = planner, None, None

    def change_params(self, epoch: int, next_params: str) -> None:
        with self._lock:
            self._planner.next_params = next_params
            if self._planner.cursor.epoch > epoch:
                made = self._made if self._made and self._made.start.epoch <= epoch else None
                self.seek(Cursor(epoch + 1, next_params), self._planner.cut, next_params)
                self._made = made

    def begin(self, epoch: int, step: int | None) -> None:
        """No other rank is in this process."""

    def next_block(self) -> Block | None:
        return self._made if self._made and not self._made.used else None

    def ready_blocks(self) -> tuple[Block, ...]:
        return ()

    def fill_into(self, allocate: Callable[[int], memoryview]) -> None:
        """Blocks are made on the trainer's time, so there is nothing to overlap."""

    def ranks_behind(self, epoch: int) -> None:
        return None

    def wait(self, seconds: float) -> None:
        with self._lock:
            if self.next_block():
                return
            planner, pipeline = self._planner, self._pipeline
            cursor = planner.cursor
            try:
                if self._blocks is None:
                    self._blocks = local_blocks(maker_for(pipeline.node, Board(), whole=pipeline.whole), planner)
                self._made, self._count = next(self._blocks), self._count + 1
            except BaseException:  # An interrupt, say. The next call starts from the same row.
                self.seek(cursor, planner.cut, planner.next_params)
                raise

    def why_waiting(self) -> tuple[str, int]:
        return "the pipeline, in this process", self._count

    def follow(self, progress: object) -> None:
        """No broker asks."""

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._blocks = self._made = None
