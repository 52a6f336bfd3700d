"""Writes a report into the performance page: its table, and a chart beside it."""

import math
import re
from html import escape
from pathlib import Path

from benchmarks.report import Json

START, END = "<!-- measured -->", "<!-- end of measured -->"


def results(report: Json) -> list[tuple[Json, Json, Json]]:
    """Each of Feedline's entries that was timed beside a peer, with its work and the best peer."""
    return [
        (work, entry, next(other for other in work["entries"] if other["label"] == work["best_peer"]))
        for work in report["works"]
        for entry in work["entries"]
        if work["best_peer"] and "ratios" in entry
    ]


def table(report: Json, chart_name: str) -> str:
    def rate(entry: Json) -> str:
        lowest, highest = (pick(entry["rates"]) / entry["median"] for pick in (min, max))
        return f"{entry['median']:,.0f} ({lowest:.2f}–{highest:.2f})"

    settings = report["settings"]
    lines = [
        f"![Feedline's rate over the best peer's]({chart_name})",
        "",
        f"Medians of {settings['rounds']} rounds of {settings['seconds']:g} s, "
        "with the lowest and highest round as fractions of that. "
        f"{report['hardware']}. {', '.join(f'{name} {version}' for name, version in report['versions'].items())}.",
        "",
        "| Work | Entry | A second | Feedline's ratio |",
        "|---|---|--:|--:|",
    ]
    for work in report["works"]:
        timed = [entry for entry in work["entries"] if entry["median"]]
        ours = next((entry for entry in timed if "ratios" in entry), {"ratios": {}})
        for entry in timed:
            name = f"**{work['name']}**: {work['title']}" if entry is timed[0] else ""
            ratio = f"{ours['ratios'][entry['label']]:.2f}" if entry["label"] in ours["ratios"] else ""
            ratio = f"**{ratio}**" if entry["label"] == work["best_peer"] else ratio
            label = entry["label"] + " (not a peer)" * (entry["role"] == "reference")
            lines.append(f"| {name} | {label} | {rate(entry)} | {ratio} |")
    return "\n".join(lines)


def chart(report: Json) -> str:
    """A bar for each ratio, on a logarithmic axis that starts at one half."""
    bars = [
        (f"{work['name']}: {entry['label']}", entry["ratios"][peer["label"]], peer)
        for work, entry, peer in results(report)
    ]
    left, doubling, row = 330, 70, 20

    def x(ratio: float) -> float:
        return left + doubling * min(6.0, max(0.0, math.log2(ratio) + 1))

    height = row * len(bars) + 34
    parts = [f'<rect width="1000" height="{height}" fill="white"/>']
    for tick in (1, 2, 4, 8, 16, 32):
        parts.append(f'<path d="M{x(tick):.0f} 20V{height - 8}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick):.0f}" y="14" text-anchor="middle">{tick}×</text>')
    for number, (label, ratio, peer) in enumerate(bars):
        y, start, stop = 26 + row * number, min(x(1), x(ratio)), max(x(1), x(ratio))
        colour = "#2a6fb0" if ratio >= 1 else "#c0392b"
        parts += [
            f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{start:.0f}" y="{y}" width="{stop - start:.0f}" height="14" fill="{colour}"/>',
            f'<text x="{stop + 6:.0f}" y="{y + 11}">{ratio:.2f}× {escape(peer["label"])}</text>',
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>", ""])


def rewrite(page: Path, report: Json) -> None:
    picture = page.with_suffix(".svg")
    picture.write_text(chart(report), encoding="utf-8")
    measured = f"{START}\n{table(report, picture.name)}\n{END}"
    text = re.sub(f"{START}.*{END}", lambda _: measured, page.read_text(encoding="utf-8"), flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")
