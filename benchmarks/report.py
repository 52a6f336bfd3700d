"""Turns outcomes into medians and ratios, as JSON and as text."""

import os
import platform
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.plan import Call, Entry, Settings, Work
from benchmarks.runner import Outcome

Json = dict[str, Any]
Outcomes = Mapping[Call, list[Outcome]]


def build(works: Iterable[Work], outcomes: Outcomes, settings: Settings, rounds: int) -> Json:
    versions = {"python": platform.python_version(), "numpy": np.__version__}
    for each in outcomes.values():
        versions |= {name: version for name, version in each[0].versions.items() if version}
    return {
        "format": 1,
        "hardware": hardware(),
        "versions": versions,
        "settings": {**asdict(settings), "rounds": rounds},
        "works": [summarise_work(work, outcomes) for work in works],
    }


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model}, {memory_gib:.0f} GiB, Linux {platform.release()}"


def summarise_work(work: Work, outcomes: Outcomes) -> Json:
    entries = [summarise_entry(entry, outcomes[entry.call]) for entry in work.entries if entry.call in outcomes]
    timed = [entry for entry in entries if entry["median"]]
    best = max((entry for entry in timed if entry["role"] == "peer"), key=lambda entry: entry["median"], default=None)
    others = [entry for entry in timed if entry["role"] != "feedline"]
    for entry in timed:
        if entry["role"] == "feedline":
            entry["ratios"] = {other["label"]: entry["median"] / other["median"] for other in others}
    return {
        "name": work.name,
        "title": work.title,
        "unit": work.unit,
        "best_peer": best and best["label"],
        "entries": entries,
    }


def summarise_entry(entry: Entry, outcomes: list[Outcome]) -> Json:
    rates = [outcome.rate for outcome in outcomes if outcome.rate is not None]
    return {
        "label": entry.label,
        "role": entry.role,
        "rates": rates,
        "median": statistics.median(rates) if rates else None,
        "skipped": outcomes[0].skipped,
        "failures": [outcome.failed for outcome in outcomes if outcome.failed],
    }


def render(report: Json) -> str:
    settings = report["settings"]
    lines = [
        report["hardware"],
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        f"Median (lowest to highest) of {settings['rounds']} rounds of {settings['seconds']:g} s.",
    ]
    for work in report["works"]:
        lines += ["", f"{work['name']}: {work['title']} ({work['unit']})"]
        lines += [f"  {entry['label']:<38}{render_entry(entry, work)}".rstrip() for entry in work["entries"]]
    return "\n".join(lines)


def render_entry(entry: Json, work: Json) -> str:
    if entry["skipped"]:
        return f"skipped: {entry['skipped']}"
    notes = [f"failed {len(entry['failures'])}×: {entry['failures'][0]}"] if entry["failures"] else []
    if not entry["rates"]:
        return notes[0]
    if entry["label"] == work["best_peer"]:
        notes.append("best peer")
    if entry["role"] == "reference":
        notes.append("for reference, not a peer")
    references = {other["label"] for other in work["entries"] if other["role"] == "reference"}
    for label, ratio in entry.get("ratios", {}).items():
        if label == work["best_peer"]:
            notes.append(f"{ratio:.2f}× the best peer")
        elif label in references:
            notes.append(f"{ratio:.2f}× {label}")
    spread = f"({min(entry['rates']):,.0f} to {max(entry['rates']):,.0f})"
    return f"{entry['median']:>11,.0f}  {spread:<28}{'; '.join(notes)}"
