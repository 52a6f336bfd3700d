"""Times every case through every interface, and prints two Markdown tables."""

from collections.abc import Callable

import click
import torch

from benchmarks import markdown
from benchmarks.wide.cases import cases
from benchmarks.wide.ways import IN_THIS_PROCESS, WITH_WORKERS, Trial, in_turns

WAYS = [*WITH_WORKERS, *IN_THIS_PROCESS]


@click.command()
@click.argument("words", nargs=-1)
@click.option("--rows", type=click.IntRange(min=10_000), default=1_000_000, show_default=True, help="In an epoch.")
@click.option(
    "--seconds", type=click.FloatRange(min=0, min_open=True), default=0.8, show_default=True, help="For each cell."
)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="The turns that a cell's time is cut into, in this process.",
)
@click.option("--way", "ways", type=click.Choice(WAYS), multiple=True, help="All by default.")
def main(words: tuple[str, ...], rows: int, seconds: float, rounds: int, ways: tuple[str, ...]) -> None:
    """Thousands of samples a second, for the cases whose names hold one of WORDS, or for all."""
    torch.set_num_threads(1)
    names = [name for name in cases(rows) if not words or any(word in name for word in words)]
    if not names:
        raise click.UsageError(f"No case's name holds that. They are: {'; '.join(cases(rows))}.")

    def one_by_one(trial: Trial, chosen: list[str]) -> dict[str, float]:
        return {way: WITH_WORKERS[way](trial) for way in chosen}

    def taking_turns(trial: Trial, chosen: list[str]) -> dict[str, float]:
        return in_turns({way: IN_THIS_PROCESS[way](trial) for way in chosen}, seconds, rounds)

    def table(title: str, columns: list[str], measure: Callable[[Trial, list[str]], dict[str, float]]) -> None:
        if chosen := [way for way in columns if not ways or way in ways]:
            click.echo(markdown.head(title, chosen))
            for name in names:
                rates = measure(Trial(name, rows, seconds), chosen)
                click.echo(markdown.line(name, {way: rate / 1000 for way, rate in rates.items()}, peer=columns[-1]))
            click.echo()

    table("With workers", list(WITH_WORKERS), one_by_one)
    table("In this process", list(IN_THIS_PROCESS), taking_turns)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.wide")
