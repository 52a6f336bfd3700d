"""The broker's report, drawn for a terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from feedline.protocol.text import plain, show_bytes


def _table(title: str, columns: list[str], rows: list[list[object]]) -> Table | Text:
    if not rows:
        return Text(f"No {title.lower()}.")
    table = Table(*columns, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    return table


def draw(report: dict[str, Any]) -> Group:
    streams = [
        [s["name"], s["rows"], s["workers"], s["readers"], s["rows_made"], s["rows_read"]] for s in report["streams"]
    ]
    producers = [
        [
            p["name"],
            p["workers"],
            ", ".join(p["streams"]),
            p["rows_made"],
            f"{show_bytes(p['used_bytes'])} of {show_bytes(p['memory_bytes'])}",
        ]
        for p in report["producers"]
    ]
    readers = [
        [r["job"], r["stream"], f"{r['rank']}/{r['ranks']}", r["epoch"], r["row"], r["waiting_for"]]
        for r in report["readers"]
    ]
    return Group(
        _table("Streams", ["name", "rows", "workers", "readers", "made", "read"], streams),
        _table("Producers", ["name", "workers", "streams", "made", "memory"], producers),
        _table("Readers", ["job", "stream", "rank", "epoch", "row", "waiting for"], readers),
    )
