"""The command line's part in online data: a broker's options for it, and `feedline remove`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from feedline import options
from feedline.broker.online.service import StoreSettings
from feedline.protocol.endpoint import Remover
from feedline.protocol.text import parse_bytes, plain


def store_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command these options, as one argument named `store`."""

    @click.option(
        "--state",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where pushed streams, tables and variables are kept. [default: the user's state folder]",
    )
    @click.option("--store-memory", metavar="SIZE", help="For all of those together. [default: half of the memory]")
    @options.port("--store-port", "The port that they use.")
    @wraps(command)
    def with_store(state: Path | None, store_memory: str | None, store_port: int, **others: Any) -> Any:
        memory_bytes = None if store_memory is None else parse_bytes(store_memory)
        return command(store=StoreSettings(state, memory_bytes, store_port), **others)

    return with_store


@click.command()
@click.argument("name")
@options.broker
@options.timeout(30.0, "For the broker's answer.")
def remove(name: str, broker: str | None, timeout: float) -> None:
    """Delete a pushed stream, a table or a variable, from the broker's memory and from its disk."""
    Remover(name, broker, timeout).close()
    click.echo(f"Removed {plain(name)}.")
