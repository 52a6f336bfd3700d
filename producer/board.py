"""Where a worker notes what it is doing, in memory that its supervisor can read after a crash or a hang."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

BOARD_BYTES = 4096
READS, ROW, _TEXT_BYTES = range(3)
_TEXT_AT = 24


class _Source(Protocol):
    def origin(self) -> str: ...


class Board:
    def __init__(self, memory: Any = None) -> None:
        self._memory = memoryview(bytearray(BOARD_BYTES) if memory is None else memory)
        self.cells = self._memory[:_TEXT_AT].cast("q")
        self.careful = False  # Whether each sample's origin is noted, which is slow. Set when a chunk has killed.

    def reading(self, source: _Source) -> None:
        self.cells[READS] += 1
        if self.careful:
            self.note(source.origin)

    def note(self, origin: Callable[[], str]) -> None:
        text = origin().encode("utf-8", "backslashreplace")[: BOARD_BYTES - _TEXT_AT]
        self._memory[_TEXT_AT : _TEXT_AT + len(text)] = text
        self.cells[_TEXT_BYTES] = len(text)

    @property
    def origin(self) -> str:
        return bytes(self._memory[_TEXT_AT : _TEXT_AT + self.cells[_TEXT_BYTES]]).decode(errors="replace")

    @property
    def progress(self) -> tuple[int, int]:
        return self.cells[READS], self.cells[ROW]
