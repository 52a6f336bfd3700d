"""What a benchmark is made of: works, the entries that compete in each, and the systems behind them."""

import sys
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Settings:
    """What the command line tells every measurement."""

    seconds: float
    photos: str | None = None

    @property
    def warm_up_s(self) -> float:
        return self.seconds / 2

    def longer(self, factor: float) -> "Settings":
        return replace(self, seconds=self.seconds * factor)


@dataclass(frozen=True)
class System:
    """A library that is timed."""

    name: str  # As `--only` takes it.
    module: str  # Holds the functions that time it. Only the measuring process imports it.
    needs: tuple[str, ...] = ()  # Top-level modules without which it is skipped. Their versions are reported.
    slow_start: bool = False  # One process a round then times all its entries.
    opens_ports: bool = False  # Listens beyond loopback whatever it is told, so it gets a network namespace.
    python: str = sys.executable


@dataclass(frozen=True)
class Call:
    """One measurement: `function(settings, *args)` in the system's module returns the rate.

    Works that hold equal calls share the result.
    """

    system: System
    function: str
    args: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class Entry:
    """A line of a work's table. A "reference" is shown, but never counts as the best peer."""

    label: str
    role: Literal["feedline", "peer", "reference"]
    call: Call


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    entries: tuple[Entry, ...]
    unit: str = "samples/s"
    needs_photos: bool = False
