"""The commands that look at things: `status`, `inspect` and `bench`."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from feedline import options
from feedline.protocol import keys
from feedline.protocol.address import broker_address, process_name
from feedline.protocol.client import ask
from feedline.protocol.messages import AskStatus, Status
from feedline.protocol.text import counted, plain, show_bytes
from feedline.protocol.uplink import Wait


@click.command()
@options.broker
@options.as_json
@click.option("--watch", is_flag=True, help="Refresh every second.")
@options.timeout(5.0, "For the broker's answer.")
def status(broker: str | None, as_json: bool, watch: bool, timeout: float) -> None:
    """Show jobs and what limits each, streams, producers and recent errors."""
    from feedline import status as view

    address = broker_address(broker)

    def fetch() -> view.Report:
        report: view.Report = ask(address, keys.key_path(), AskStatus(), Status, Wait("status", timeout)).report
        return report

    with suppress(KeyboardInterrupt):
        if as_json:
            click.echo(json.dumps(fetch()))
            while watch:
                time.sleep(1)
                click.echo(json.dumps(fetch()))
        elif watch:
            view.watch(str(address), fetch)
        else:
            view.show(fetch())


@click.command()
@click.argument("target", metavar="FILE.py:ATTRIBUTE")
@click.option("--rows", type=click.IntRange(1), default=256, help="How many samples to describe and compare.")
@click.option("--seconds", type=options.seconds, default=2.0, metavar="SECONDS", help="How long to time the steps.")
@click.option("--images", type=click.Path(dir_okay=False, path_type=Path), help="Draw samples into this picture file.")
def inspect(target: str, rows: int, seconds: float, images: Path | None) -> None:
    """Run a pipeline here: its fields, the time for each step, and whether it repeats. Fails if it doesn't."""
    from feedline import contact_sheet, inspection
    from feedline.producer.loading import load_streams

    ((name, pipeline),) = load_streams([target]).items()
    click.echo(plain(f"{name}: {repr(pipeline).removeprefix('<Pipeline ')[:-1]}") + "\n")
    description = pipeline.describe(rows)
    if not description.rows_seen:
        raise click.ClickException("the pipeline gives no rows")
    click.echo(plain(description, keep="\n"))
    if images:
        drawn = contact_sheet.draw(inspection.first_rows(pipeline, contact_sheet.TILES), images)
        click.echo(f"\nDrew {counted(drawn, 'picture')} in {plain(images)}.")
    rows_per_s, steps = inspection.timing(pipeline, seconds)
    click.echo(f"\nOne worker makes about {rows_per_s:,.{0 if rows_per_s > 10 else 2}f} rows/s.")
    for step, share in steps.items():
        click.echo(f"{share:5.0%} {1000 * share / rows_per_s:10.3g} ms a row  {plain(step)}")
    if pipeline.info(name).live:
        click.echo("\nIt is live, so its rows aren't meant to repeat.")
    elif (row := inspection.first_difference(target, rows)) is None:
        click.echo(f"\nIt repeats: two new processes gave the same {counted(description.rows_seen, 'row')}.")
    else:
        raise click.ClickException(
            f"it doesn't repeat: two new processes differ at row {row}. Draw random numbers from fl.context().rng, "
            "sort lists of files, and leave out clocks and counters."
        )


@click.command()
@click.argument("stream")
@options.broker
@options.as_json
@click.option("--seconds", type=options.seconds, default=10.0, metavar="SECONDS", help="How long to read.")
@click.option("--batch-size", type=click.IntRange(1), help="[default: the pipeline's]")
@options.timeout(60.0, "For a wait with no progress.")
def bench(stream: str, broker: str | None, as_json: bool, seconds: float, **reading: Any) -> None:
    """Read a stream as fast as it comes, and report the rate and what limits it."""
    from feedline.consumer.subscribe import subscribe
    from feedline.protocol.errors import Finished

    began = time.perf_counter()
    job = f"bench {process_name()}"[:200]
    with subscribe(stream, broker=broker, job=job, world_size=1, to="numpy", **reading) as loader:
        batches = loader.steps()
        next(batches)
        first_s, before, began = time.perf_counter() - began, loader.stats(), time.perf_counter()
        with suppress(Finished, KeyboardInterrupt):
            while time.perf_counter() - began < seconds:
                next(batches)
        took_s, after = time.perf_counter() - began, loader.stats()
    rate = {key: (after[key] - before[key]) / took_s for key in ("samples", "step", "wait_s")}
    moved = {way: after[f"{way}_bytes"] - before[f"{way}_bytes"] for way in ("shared_memory", "network")}
    report = {
        "seconds": took_s,
        "first_batch_s": first_s,
        "rows_per_s": rate["samples"],
        "batches_per_s": rate["step"],
        **{f"{way}_bytes_per_s": size / took_s for way, size in moved.items()},
        "waiting": rate["wait_s"],
        **{key: after[key] for key in ("cause", "bottleneck")},
    }
    ways = "".join(f", {show_bytes(size / took_s)}/s by {way.replace('_', ' ')}" for way, size in moved.items() if size)
    lines = (
        f"{rate['samples']:,.0f} rows/s, {rate['step']:,.1f} batches/s{ways}",
        f"Read for {took_s:.1f} s, and waited {rate['wait_s']:.0%} of it. The first batch took {first_s:.2f} s.",
        f"Bottleneck: {plain(after['bottleneck'])}",
    )
    click.echo(json.dumps(report) if as_json else "\n".join(lines))
