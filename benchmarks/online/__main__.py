"""Times every online call, and prints a Markdown table. REVERB_PYTHON names the Python that has Reverb."""

from dataclasses import dataclass, replace

import click

from benchmarks import markdown
from benchmarks.online.work import EPISODE_ROWS
from benchmarks.plan import Call, Settings, System
from benchmarks.runner import run_round
from benchmarks.works import replay

FEEDLINE = System("feedline", "benchmarks.online.feedline_calls", ("feedline",), slow_start=True)
QUEUE = System("queue", "benchmarks.online.queue_calls", ("torch",), slow_start=True)
REVERB = replace(replay.REVERB, module="benchmarks.online.reverb_calls")
WAYS = {"one host": ("memory", 1), "10× the size": ("memory", 10), "network": ("network", 1), "durable": ("durable", 1)}
PEER = "peer"
KINDS = {"small": "floats", "large": "frames"}


@dataclass(frozen=True)
class Timed:
    owner: str
    call: str
    peer: System | None
    detail: str = ""

    def cells(self, kind: str) -> dict[str, Call | None]:
        function = self.owner.lower()
        cells: dict[str, Call | None] = {
            way: Call(FEEDLINE, function, (self.call, kind, *args)) for way, args in WAYS.items()
        }
        if self.owner == "Variable":  # It is durable in every column.
            cells["durable"] = None
        return {**cells, PEER: self.peer and Call(self.peer, function, (self.call, kind))}


CALLS = [
    Timed("Writer", "push", QUEUE),
    Timed("Writer", "push_batch", QUEUE),
    Timed("Writer", "flush", QUEUE, f" after {EPISODE_ROWS} pushes"),
    Timed("Writer", "end_epoch", QUEUE, f" after {EPISODE_ROWS} pushes"),
    Timed("Replay", "push", REVERB),
    Timed("Replay", "push_batch", None),
    Timed("Replay", "sample", REVERB),
    Timed("Replay", "update", REVERB),
    Timed("Replay", "replace", None),
    Timed("Replay", "remove", REVERB),
    Timed("Replay", "pop", REVERB),
    Timed("Variable", "set", REVERB),
    Timed("Variable", "get", REVERB),
    Timed("Variable", "get, unchanged", REVERB),
]


@click.command()
@click.argument("words", nargs=-1)
@click.option(
    "--seconds", type=click.FloatRange(min=0, min_open=True), default=0.5, show_default=True, help="For each cell."
)
@click.option("--way", "ways", type=click.Choice([*WAYS, PEER]), multiple=True, help="All by default.")
def main(words: tuple[str, ...], seconds: float, ways: tuple[str, ...]) -> None:
    """Thousands of rows a second, for the lines whose names hold one of WORDS, or for all.

    A row is a step with 4 floats (small) or 4×84×84 uint8 (large). A call takes 256, and a table, stream or queue holds
    51,200 small or 5,120 large ones. For a Variable a row is one of the value's 10 arrays, of 4 kB or 1 MB. "10× the
    size" multiplies all those counts. Only the last of Feedline's columns is durable, but a Variable always is.

    The peer is a multiprocessing queue for a Writer, and Reverb for the others. Neither encrypts or writes to disk.
    """
    columns = [way for way in (*WAYS, PEER) if not ways or way in ways]
    lines = {
        name: timed.cells(kind)
        for timed in CALLS
        for size, kind in KINDS.items()
        for name in [f"{timed.owner}.{timed.call}{timed.detail}, {size}"]
        if not words or any(word in name for word in words)
    }
    if not lines:
        raise click.UsageError("No line's name holds that. They read like 'Replay.sample, small'.")
    calls = [call for cells in lines.values() for way in columns if (call := cells[way])]
    outcomes = dict(run_round(calls, Settings(seconds)))
    rates = {call: outcome.rate / 1000 for call, outcome in outcomes.items() if outcome.rate is not None}
    click.echo(markdown.head("Call", columns))
    for name, cells in lines.items():
        click.echo(markdown.line(name, {way: rates.get(cells[way]) for way in columns}, PEER))
    for reason in {outcome.skipped for outcome in outcomes.values()} - {None}:
        click.echo(f"\nSome cells are empty because {reason}.")
    if failures := [f"{call.function}{call.args}: {out.failed}" for call, out in outcomes.items() if out.failed]:
        raise click.ClickException("\n".join(failures))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.online")
