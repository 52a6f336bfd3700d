"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from feedline.protocol.address import LOCAL
from feedline.protocol.limits import DEFAULT_PORT

_Command = Callable[..., Any]
Decorator = Callable[[_Command], _Command]


def seconds(value: str) -> float:
    if not float(value) > 0:  # Nor is NaN.
        raise ValueError(f"{value} isn't a number of seconds above 0")
    return float(value)


def port(name: str, about: str) -> Decorator:
    return click.option(name, type=click.IntRange(0, 65535), default=0, show_default="any", help=about)


def timeout(default: float, about: str) -> Decorator:
    return click.option("--timeout", type=seconds, default=default, metavar="SECONDS", help=about)


broker = click.option("--broker", metavar="HOST:PORT", help=f"[default: FEEDLINE_BROKER, else {LOCAL}:{DEFAULT_PORT}]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
