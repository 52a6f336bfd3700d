"""How long a trainer waits for an epoch's first batch, beside its other batches."""

import statistics
import time
from typing import Any

import click
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks import data

STEPS, EPOCHS, STEP_S = 20, 8, 0.02


def waits_ms(loader: Any) -> tuple[float, float]:
    """Medians, after the first epoch. The trainer sleeps, as it does while a GPU works."""
    firsts, others = [], []
    for epoch in range(EPOCHS):
        asked = time.perf_counter()
        for step, _ in enumerate(loader):
            if epoch:
                (others if step else firsts).append(1000 * (time.perf_counter() - asked))
            time.sleep(STEP_S)
            asked = time.perf_counter()
    return statistics.median(firsts), statistics.median(others)


@click.command()
def main() -> None:
    click.echo("| Work | System | First batch, ms | Other batches, ms |\n|---|---|--:|--:|")
    for work in ("large", "small"):
        size = data.BATCH_SIZES[work]
        rows = data.ReadyRows(work, STEPS * size)
        with fl.load(fl.indexed(rows).shuffle().batch(size), workers=data.WORKERS) as loader:
            click.echo("| {} | Feedline | {:.2f} | {:.2f} |".format(work, *waits_ms(loader)))
        peer = DataLoader(rows, size, shuffle=True, num_workers=data.WORKERS, persistent_workers=True)
        click.echo("| {} | DataLoader, persistent workers | {:.2f} | {:.2f} |".format(work, *waits_ms(peer)))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.epoch_start")
