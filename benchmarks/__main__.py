"""The benchmark's command line."""

import json
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import TextIO

import click

from benchmarks import page, report
from benchmarks.data import find_photos
from benchmarks.plan import Call, Settings, Work
from benchmarks.runner import Outcome, run_round
from benchmarks.works import find_works

WORKS = find_works()


def names_of(call: Call) -> set[str]:
    return {call.system.name, f"{call.system.name}:{call.function}"}


def choose_works(names: tuple[str, ...], photos: Path | None) -> list[Work]:
    works = [WORKS[name] for name in dict.fromkeys(names or WORKS)]
    if photos:
        if not find_photos(str(photos)):
            raise click.UsageError(f"{photos} holds no .jpg or .jpeg file.")
    elif wanting := ", ".join(work.name for work in works if work.needs_photos):
        if names:
            raise click.UsageError(f"Pass --photos FOLDER for {wanting}.")
        click.echo(f"Skipping {wanting}: no --photos FOLDER was given.", err=True)
    return [work for work in works if photos or not work.needs_photos]


def choose_calls(works: list[Work], only: str | None) -> list[Call]:
    calls = [entry.call for work in works for entry in work.entries]
    if only is None:
        return calls
    wanted = {name.strip().lower() for name in only.split(",")}
    known = set().union(*map(names_of, calls))
    if unknown := wanted - known:
        raise click.UsageError(f"These works have no {min(unknown)!r}. --only takes {', '.join(sorted(known))}.")
    return [call for call in calls if wanted & names_of(call)]


@click.command(epilog=f"Works: {', '.join(WORKS)}. All of them by default.")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKS), case_sensitive=False), metavar="[WORK]...")
@click.option("--photos", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of JPEG files.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True, help="Turns that each entry takes.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=3.0,
    show_default=True,
    help="Length of a measurement, after a warm-up half as long. Photographs and Ray get twice that.",
)
@click.option("--only", metavar="SYSTEM,...", help="Such as feedline,ray or feedline:load.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every figure to this file.")
@click.option(
    "--page",
    "page_file",
    type=click.Path(exists=True, dir_okay=False, writable=True, path_type=Path),
    help="Also rewrite this page's table and chart, as for docs/performance.md.",
)
def main(
    names: tuple[str, ...],
    photos: Path | None,
    rounds: int,
    seconds: float,
    only: str | None,
    json_file: TextIO | None,
    page_file: Path | None,
) -> None:
    """Time Feedline beside its peers, in turn, on Linux. benchmarks/requirements.txt lists what to install."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    settings = Settings(seconds, str(photos.resolve()) if photos else None)
    works = choose_works(names, photos)
    calls = choose_calls(works, only)
    outcomes: dict[Call, list[Outcome]] = defaultdict(list)
    for number in range(1, rounds + 1):
        for call, outcome in run_round(calls, settings):
            outcomes[call].append(outcome)
            what = " ".join(map(str, (call.system.name, call.function, *call.args)))
            result = outcome.skipped or outcome.failed or f"{outcome.rate:,.0f}"
            click.echo(f"[{number}/{rounds}] {what}: {result}", err=True)
    summary = report.build(works, outcomes, settings, rounds)
    click.echo(report.render(summary))
    if json_file:
        json.dump(summary, json_file, indent=2)
    if page_file:
        page.rewrite(page_file, summary)
    if any(outcome.failed for each in outcomes.values() for outcome in each):
        sys.exit(1)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
