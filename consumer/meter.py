"""Measures a trainer's waits for the broker, which names the bottleneck."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from feedline.protocol.gauges import GAUGE_S, Pulse

Progress = tuple[int, int, int, int]  # The epoch, the row in it, and the steps and samples so far.


class Meter:
    def __init__(self) -> None:
        self._source: Callable[[], Callable[[], Progress] | None] = lambda: None
        self._began = self._told_at = time.monotonic()
        self._waits: tuple[float, float, float | None, bool] = 0.0, 0.0, None, False  # Replaced whole, for the thread.

    def follow(self, progress: Callable[[], Progress]) -> None:
        self._source = weakref.WeakMethod(progress)  # A cycle would keep a dropped loader's batches.

    @contextmanager
    def waiting(self, *, fetching: bool) -> Iterator[None]:
        self._waits = *self._waits[:2], time.monotonic(), fetching
        try:
            yield
        finally:
            self._waits = *self._totals(), None, False

    def _totals(self) -> tuple[float, float]:
        wait_s, fetch_wait_s, since, fetching = self._waits
        going_on_s = 0.0 if since is None else time.monotonic() - since
        return wait_s + going_on_s, fetch_wait_s + going_on_s * fetching

    def pulses(self, ready: int, network_bytes: int) -> list[Pulse]:
        """One, if it is due."""
        now = time.monotonic()
        if now - self._told_at < 0.9 * GAUGE_S:  # Ticks come a little early or late.
            return []
        self._told_at, progress = now, self._source()
        place = progress() if progress else (0, 0, 0, 0)
        return [Pulse(now - self._began, *place, ready, *self._totals(), network_bytes)]
