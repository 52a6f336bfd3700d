"""Longer blocks for a trainer that holds the GIL.

Beside one, the background thread waits a whole switch interval after each copy, and so falls behind until the trainer
stops and waits for it. With several batches in each copy it keeps up. Other trainers keep short blocks, which stay in
the cache and take less memory.
"""

from __future__ import annotations

import math
import sys
import time

_INTERVALS_IN_A_BLOCK = 4
_SHORTEST_STEP_S = 0.0015  # A quicker trainer waits for the copy itself.


class Pace:
    """On the trainer's thread."""

    def __init__(self) -> None:
        self.least_steps = 1
        self._taken: tuple[float, int] | None = None  # The thread's CPU time when it took a block, and its steps.
        self._slow_step_s = 0.0  # What `least_steps` was chosen for.

    def took(self, steps: int) -> None:
        self._taken = (time.thread_time(), steps) if steps else None

    def finished(self, *, starved: bool) -> None:
        """`starved`: the next block's rows are made, but not yet copied."""
        taken, self._taken = self._taken, None
        if taken is None:
            return
        step_s = (time.thread_time() - taken[0]) / taken[1]
        if step_s < self._slow_step_s / 2:
            self.least_steps, self._slow_step_s = 1, 0.0
        if starved and step_s >= _SHORTEST_STEP_S:
            steps = math.ceil(_INTERVALS_IN_A_BLOCK * sys.getswitchinterval() / step_s)
            if steps > self.least_steps:
                self.least_steps, self._slow_step_s = steps, step_s
