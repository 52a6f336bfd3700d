"""Runs a range of seeds: `python -m tests.sim 0 100000`. One seed alone prints its last events if it fails."""

import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from .scenario import SeedFailed, simulate

_SEEDS_AT_A_TIME = 250


def run(seeds, scale):
    began, seen, failures = time.process_time(), Counter(), []
    for seed in seeds:
        try:
            seen.update(name for name, count in simulate(seed, scale).seen.items() if count)
        except SeedFailed as failure:
            failures.append(str(failure).partition("\n")[0][:300])
    return failures, seen, time.process_time() - began


@click.command(help="Simulate the seeds from FIRST up to STOP, or FIRST alone.")
@click.argument("first", type=int)
@click.argument("stop", type=int, required=False)
@click.option("--scale", default=1, help="Multiplies the rows and the faults.")
@click.option("--processes", default=1)
def main(first, stop, scale, processes):
    if stop is None:
        try:
            simulate(first, scale)
        except SeedFailed:
            sys.exit(traceback.format_exc())
        click.echo(f"seed {first} passed")
        return
    seeds = range(first, stop)
    shares = [seeds[start : start + _SEEDS_AT_A_TIME] for start in range(0, len(seeds), _SEEDS_AT_A_TIME)]
    failed, seen, cpu_s = 0, Counter(), 0.0
    with ProcessPoolExecutor(processes) as pool:
        for failures, its_seen, its_cpu_s in pool.map(partial(run, scale=scale), shares):
            failed, seen, cpu_s = failed + len(failures), seen + its_seen, cpu_s + its_cpu_s
            for failure in failures:
                click.echo(failure)
    click.echo("Seeds with: " + ", ".join(f"{name} {count}" for name, count in sorted(seen.items())))
    click.echo(f"{len(seeds) - failed} seeds passed and {failed} failed, in {cpu_s:.0f} s of CPU")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
