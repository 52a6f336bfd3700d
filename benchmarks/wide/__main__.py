"""Times every case through every interface, and prints a Markdown table."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any
from unittest import mock

import click
import torch

import feedline as fl
from benchmarks.data import WORKERS
from benchmarks.wide.cases import Case, cases

TENFOLD = "load, 10× the rows"


def steps_a_second(batches: Iterator[Any], seconds: float) -> float:
    """After the first batch and a warm-up. Batches are taken and not read."""
    next(batches)
    for _ in ("warm-up", "measured"):
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            steps += 1
    return steps / elapsed


def endlessly(epochs: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(repeat(epochs))


def loaded(case: Case, seconds: float, **options: Any) -> float:
    with fl.load(case.batched(), workers=WORKERS, **options) as loader:
        return steps_a_second(endlessly(loader), seconds)


def by_network(case: Case, seconds: float) -> float:
    with mock.patch.dict(os.environ, FEEDLINE_SHARED_MEMORY="0"):
        return loaded(case, seconds)


def awaited(case: Case, seconds: float) -> float:
    async def read(loader: Any) -> float:
        steps, start = 0, None
        while True:
            async for _ in loader:
                now = time.perf_counter()
                start = start or now + seconds
                steps += now > start
                if now > start + seconds:
                    return steps / (now - start)

    with fl.load(case.batched(), workers=WORKERS) as loader:
        return asyncio.run(read(loader))


WAYS: dict[str, Callable[[Case, float], float]] = {
    "load": loaded,
    TENFOLD: loaded,
    "network": by_network,
    "to torch": lambda case, seconds: loaded(case, seconds, to="torch"),
    "async for": awaited,
    "DataLoader": lambda case, seconds: steps_a_second(endlessly(case.dataloader(WORKERS)), seconds),
    "plain": lambda case, seconds: steps_a_second(endlessly(case.batched()), seconds),
    "DataLoader, 0 workers": lambda case, seconds: steps_a_second(endlessly(case.dataloader(0)), seconds),
}


@click.command()
@click.argument("words", nargs=-1)
@click.option("--rows", type=click.IntRange(min=1000), default=1_000_000, show_default=True, help="In an epoch.")
@click.option("--seconds", type=click.FloatRange(min=0, min_open=True), default=1.0, show_default=True)
@click.option("--way", "ways", type=click.Choice(list(WAYS)), multiple=True, help="All by default.")
def main(words: tuple[str, ...], rows: int, seconds: float, ways: tuple[str, ...]) -> None:
    """Thousands of samples a second, for the cases whose names hold one of WORDS, or for all."""
    torch.set_num_threads(1)
    chosen = list(ways or WAYS)
    click.echo(f"| Case | {' | '.join(chosen)} |\n|---{'|--:' * len(chosen)}|")
    for name in cases(rows):
        if not words or any(word in name for word in words):
            rates = []
            for way in chosen:
                case = cases(10 * rows if way == TENFOLD else rows)[name]()
                rates.append(WAYS[way](case, seconds) * (case.batch_size or 1) / 1000)
            click.echo(f"| {name} | {' | '.join(f'{rate:,.0f}' if rate >= 100 else f'{rate:.3g}' for rate in rates)} |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.wide")
