"""The interfaces that a case is read through, and how each is timed. Batches are taken and not read."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest import mock

import feedline as fl
from benchmarks.data import WORKERS
from benchmarks.systems.feedline_replay import broker
from benchmarks.wide.cases import Case, cases

WARM_UP = 0.5  # Of the time that is measured.


@dataclass(frozen=True)
class Trial:
    name: str
    rows: int
    seconds: float

    def case(self) -> Case:
        return cases(self.rows)[self.name]()

    def tenfold(self) -> "Trial":
        return replace(self, rows=10 * self.rows)


class Reading:
    """Epoch after epoch, from the second batch on."""

    def __init__(self, case: Case, epochs: Iterable[Any]) -> None:
        self._step_rows, self._batches = case.step_rows, chain.from_iterable(repeat(epochs))
        next(self._batches)

    def rate(self, seconds: float) -> float:
        """Samples a second."""
        batches, step_rows = self._batches, self._step_rows
        rows, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            batch = next(batches)
            rows += step_rows or len(batch)
            del batch  # Or a large one would hold its memory while the next is made.
        return rows / elapsed

    def warm_rate(self, seconds: float) -> float:
        self.rate(WARM_UP * seconds)
        return self.rate(seconds)


def loaded(trial: Trial, **options: Any) -> float:
    case = trial.case()
    with fl.load(case.batched(), workers=WORKERS, **options) as loader:
        return Reading(case, loader).warm_rate(trial.seconds)


def subscribed(trial: Trial) -> float:
    with mock.patch.dict(os.environ), broker(), tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "served.py")
        script.write_text(f"from {__name__} import Trial\ntrain = {trial!r}.case().batched()\n", encoding="utf-8")
        command = [sys.executable, "-m", "feedline", "produce", f"{script}:train", "--workers", str(WORKERS)]
        with subprocess.Popen(command) as producer:
            try:
                # The timeout turns a producer that failed to start into an error.
                with fl.subscribe("train", timeout=30) as loader:
                    return Reading(trial.case(), loader).warm_rate(trial.seconds)
            finally:
                producer.terminate()


def by_network(trial: Trial) -> float:
    with mock.patch.dict(os.environ, FEEDLINE_SHARED_MEMORY="0"):
        return loaded(trial)


def awaited(trial: Trial) -> float:
    async def read(loader: Any, step_rows: int | None) -> float:
        rows, start = 0, None
        while True:
            async for batch in loader:
                now = time.perf_counter()
                start = start or now + WARM_UP * trial.seconds
                if now > start:
                    rows += step_rows or len(batch)
                if now > start + trial.seconds:
                    return rows / (now - start)

    case = trial.case()
    with fl.load(case.batched(), workers=WORKERS) as loader:
        return asyncio.run(read(loader, case.step_rows))


def by_dataloader(trial: Trial) -> float:
    case = trial.case()
    return Reading(case, case.dataloader(WORKERS)).warm_rate(trial.seconds)


def plain(trial: Trial) -> Reading:
    case = trial.case()
    reading = Reading(case, case.batched())
    reading.rate(3 * WARM_UP * trial.seconds)  # At first, much of the time goes into rows made ahead in each shard.
    return reading


def plain_dataloader(trial: Trial) -> Reading:
    case = trial.case()
    return Reading(case, case.dataloader(0))


def in_turns(readings: dict[str, Reading], seconds: float, rounds: int) -> dict[str, float]:
    """Medians of short rounds that add up to `seconds` for each, so that the machine's drift hits all alike."""

    def one_round() -> Iterator[float]:
        return (reading.rate(seconds / rounds) for reading in readings.values())

    _warm_up, *measured = (list(one_round()) for _ in range(1 + rounds))
    return dict(zip(readings, map(statistics.median, zip(*measured))))


# In each table, the peer comes last.
WITH_WORKERS: dict[str, Callable[[Trial], float]] = {
    "load": loaded,
    "load, 10× the rows": lambda trial: loaded(trial.tenfold()),
    "subscribe": subscribed,
    "network": by_network,
    "to torch": lambda trial: loaded(trial, to="torch"),
    "async for": awaited,
    "DataLoader": by_dataloader,
}
IN_THIS_PROCESS: dict[str, Callable[[Trial], Reading]] = {
    "plain": plain,
    "plain, 10× the rows": lambda trial: plain(trial.tenfold()),
    "DataLoader, 0 workers": plain_dataloader,
}
