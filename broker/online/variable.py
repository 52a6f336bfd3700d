"""A variable: its latest value, and that value's version. No I/O."""

from __future__ import annotations

from typing import Any

from feedline.broker.online.kept import Change, Commons, Kept, Part, Record, Reply, needed
from feedline.protocol import calls as c
from feedline.protocol.errors import FeedlineError, ProtocolError
from feedline.protocol.stock import Parcel
from feedline.protocol.text import show_bytes


class Latest(Kept):
    kind = "variable"

    def __init__(self, commons: Commons, name: str, its_id: int) -> None:
        super().__init__(commons, name, its_id, durable=True)
        self.value: Parcel | None = None  # An older one stays for as long as someone is reading it.
        self._version = 0

    def open(self, opening: c.OpenVariable) -> c.Opened:
        return c.Opened(self.id, max_bytes=self.commons.memory_bytes // 2)

    def prepare(self, opening: c.OpenVariable, change: Change, parcel: Parcel | None) -> str | None:
        write, size = change.write, needed(parcel).size
        if not isinstance(write, c.Set) or needed(parcel).table().rows != 1:
            raise ProtocolError("a variable is set to one row")
        if self.value and write.version is not None and write.version <= self._version:
            raise FeedlineError(
                f"{self} is at version {self._version}, and versions only rise: {write.version} doesn't"
            )
        if size > self.commons.memory_bytes - self.commons.reserved_bytes:
            raise FeedlineError(f"a value of {show_bytes(size)} doesn't fit the broker's --store-memory")
        return None

    def apply(self, change: Change, parcel: Parcel | None) -> int:
        assert isinstance(change.write, c.Set)
        self._version = self._version + 1 if change.write.version is None else change.write.version
        self.value = self.commons.stock.adopt(needed(parcel))
        return self._version

    def read(self, read: c.Read) -> Reply | str:
        if not isinstance(read, c.Get):
            raise ProtocolError(f"a {type(read).__name__} is out of place")
        if self.value is None:
            return "its first value to be set"
        if self._version < read.at_least:
            return f"version {read.at_least}; the latest is {self._version}"
        return Reply(c.Done(self._version), None if read.held == (self.id, self._version) else self.value)

    def parts(self) -> list[Record]:
        return [(Part("value", (self._version,)), self.value)]

    def restore(self, part: Part, parcel: Parcel | None) -> None:
        self._version, self.value = part.numbers[0], parcel

    @property
    def held_bytes(self) -> int:
        return self.value.size if self.value else 0

    def report(self) -> dict[str, Any]:
        return {"version": self._version if self.value else None}
