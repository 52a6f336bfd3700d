"""The broker's report, drawn for a terminal."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from feedline.protocol.errors import Timeout
from feedline.protocol.text import plain, show_bytes

Report = dict[str, Any]
_WIDE = 120  # From this many columns on, there is room for more.
_MOST_ROWS = 12  # Of ranks or producers, while watching.
_GAP = 2
_COLOURS = {"trainer": "green", "measuring": "dim", "stalled": "red", "no producer": "red"}


def _amount(number: float | None) -> str:
    if number is None:
        return "-"
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if number >= size:
            return f"{number / size:,.1f}{unit}"
    return f"{number:,.0f}" if number >= 10 else f"{round(number, 1):g}"


def _share(part: float | None, whole: float = 1) -> str:
    return "-" if part is None or not whole else f"{min(1, part / whole):.0%}"


def _bar(part: float, whole: float) -> str:
    filled = round(8 * min(1, part / whole))
    return "#" * filled + "." * (8 - filled)


def _table(width: int, heads: list[str], rows: list[list[object]], most: int | None = None) -> RenderableType:
    """Heads that end in "<" are over users' text, which is what gets shortened. The others are over numbers."""
    cells = [[head.rstrip("<") for head in heads], *([plain(cell) for cell in row] for row in rows[:most])]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    texts = [index for index, head in enumerate(heads) if head.endswith("<")]
    for _ in range(sum(widths) + _GAP * (len(heads) - 1) - width):
        longest = max(texts, key=widths.__getitem__)
        widths[longest] = max(4, widths[longest] - 1)
    table = Table.grid(padding=(0, _GAP))
    for index, size in enumerate(widths):
        table.add_column(max_width=size, no_wrap=True, justify="left" if index in texts else "right")
    for number, row in enumerate(cells):
        table.add_row(*map(Text, row), style=None if number else "bold")
    left_out = len(rows) + 1 - len(cells)
    return Group(table, Text(f"and {left_out:,} more", "dim")) if left_out else table


def _note(name: str, line: str, style: str) -> RenderableType:
    return Padding(Text.assemble((plain(name), "bold"), ": ", (plain(line), style)), (0, 0, 0, 2), expand=False)


def _streams(report: Report, width: int) -> Iterator[RenderableType]:
    heads = ["STREAM<", "rows", "workers", "busy", "wanted", "made/s", "read/s", "read/made"]
    rows: list[list[object]] = [
        [
            s["name"],
            _amount(s["rows"]),
            s["workers"],
            _share(s["workers_busy"], s["workers"]),
            s["workers_wanted"],
            _amount(s["made_per_s"]),
            _amount(s["read_per_s"]),
            f"{s['rows_read'] / s['rows_made']:.1f}" if s["rows_made"] else "-",
            _amount(s["rows_made"]),
            ", ".join(f"{share:.0%} {step}" for step, share in list(s["steps"].items())[:3] if share >= 0.01),
        ][: None if width >= _WIDE else len(heads)]
        for s in report["streams"]
    ]
    heads += ["made", "time goes to<"] * (width >= _WIDE)
    yield _table(width, heads, rows) if rows else Text("No producer serves a stream.")


def _jobs(report: Report, width: int) -> Iterator[RenderableType]:
    rows: list[list[object]] = [
        [
            j["name"],
            j["stream"],
            j["ranks"] if j["ranks_present"] == j["ranks"] else f"{j['ranks_present']} of {j['ranks']}",
            _amount(j["epoch"]),
            _amount(j["row"]),
            _amount(j["rows_per_s"]),
            _amount(j["batches_ready"]),
            _share(j["waiting"]),
            f"{j['wait_s']:,.0f} s",
        ]
        for j in report["jobs"]
    ]
    if not rows:
        yield Text("No job is reading.")
        return
    heads = ["JOB<", "stream<", "ranks", "epoch", "row", "rows/s", "ready", "waits", "in all"]
    notes = (_note(j["name"], j["bottleneck"], _COLOURS.get(j["cause"], "yellow")) for j in report["jobs"])
    yield Group(_table(width, heads, rows), *notes)


def _ranks(report: Report, width: int, most: int | None) -> Iterator[RenderableType]:
    ranks = sorted((r for r in report["readers"] if r["ranks"] > 1), key=lambda r: (r["job"], r["rank"]))
    if most and len(ranks) > most:
        ranks.sort(key=lambda r: -(r["waiting"] or 0))
    rows: list[list[object]] = [
        [
            f"{r['rank']} of {r['job']}",
            r["process"],
            _amount(r["step"]),
            _amount(r["batches_ready"]),
            _share(r["waiting"]),
            f"{show_bytes(round(r['network_bytes_per_s']))}/s" if r["network_bytes_per_s"] else "-",
        ]
        for r in ranks
    ]
    if rows:
        yield _table(width, ["RANK<", "process<", "step", "ready", "waits", "network"], rows, most)


def _producers(report: Report, width: int, most: int | None) -> Iterator[RenderableType]:
    rows: list[list[object]] = [
        [
            p["name"],
            ", ".join(p["streams"]),
            p["workers"],
            _share(p["workers_busy"], p["workers"]),
            _amount(p["made_per_s"]),
            f"{_bar(p['used_bytes'], p['memory_bytes'])} {_share(p['used_bytes'], p['memory_bytes']):>4}",
            show_bytes(p["memory_bytes"]),
        ]
        for p in report["producers"]
    ]
    if rows:
        yield _table(width, ["PRODUCER<", "streams<", "workers", "busy", "made/s", "buffer", "of"], rows, most)


def _stored(report: Report, width: int) -> Iterator[RenderableType]:
    kept = report.get("stored", [])
    rows: list[list[object]] = [
        [
            k["name"],
            k["kind"],
            *(_amount(k.get(key)) for key in ("rows", "capacity", "pushed", "version")),
            show_bytes(k["bytes"]),
            "yes" if k["durable"] else "no",
        ]
        for k in kept
    ]
    if rows:
        heads = ["STORED<", "kind<", "rows", "capacity", "pushed", "version", "size", "on disk"]
        yield Group(_table(width, heads, rows), *(_note(k["name"], k["trouble"], "red") for k in kept if k["trouble"]))


def _errors(report: Report) -> Iterator[RenderableType]:
    notes = [
        _note(
            f"{e['stream']}, {e['age_s']:,.0f} s ago{', skipped' * e['skipped']}",
            f"{e['summary'][:300]}, in {e['origin'][:200]}",
            "yellow" if e["skipped"] else "red",
        )
        for e in report["errors"][:5]
    ]
    if notes:
        yield Group(Text("RECENT ERRORS", "bold"), *notes)


def draw(report: Report, width: int, most_rows: int | None = None) -> Group:
    sections = [
        *_jobs(report, width),
        *_errors(report),
        *_streams(report, width),
        *_stored(report, width),
        *_producers(report, width, most_rows),
        *_ranks(report, width, most_rows),
    ]
    return Group(*[part for section in sections for part in (Text(), section)][1:])


def show(report: Report) -> None:
    console = Console()
    console.print(draw(report, console.width))


def watch(broker: str, fetch: Callable[[], Report]) -> None:
    """Until interrupted. A broker that restarts is waited for."""
    console = Console()
    with Live(console=console, screen=console.is_terminal, auto_refresh=False) as live:
        while True:
            body: RenderableType
            try:
                body = draw(fetch(), console.width, _MOST_ROWS)
            except Timeout as error:
                body = Text(plain(error), "red")
            view = Group(Text(f"Feedline at {broker}, {time.strftime('%H:%M:%S')}\n", "dim"), body)
            live.update(view, refresh=True) if console.is_terminal else console.print(view, "")
            time.sleep(1)
