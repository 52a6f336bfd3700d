"""Options that several commands share."""

from __future__ import annotations

import click

from feedline.protocol.address import LOCAL
from feedline.protocol.limits import DEFAULT_PORT


def seconds(value: str) -> float:
    if not float(value) > 0:  # Nor is NaN.
        raise ValueError(f"{value} isn't a number of seconds above 0")
    return float(value)


broker = click.option("--broker", metavar="HOST:PORT", help=f"[default: FEEDLINE_BROKER, else {LOCAL}:{DEFAULT_PORT}]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
