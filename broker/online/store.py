"""The store's decisions: clients' calls go in, and answers and work for the disk come out. No I/O and no clock."""

from __future__ import annotations

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from feedline.broker.online.kept import Change, Commons, Head, Kept, Part, Record, Reply
from feedline.broker.online.pushed import Pushed, StreamState
from feedline.broker.online.table import ReplayTable, TableState
from feedline.broker.online.variable import Latest
from feedline.protocol import calls as c
from feedline.protocol.channel import Letter
from feedline.protocol.errors import DataLost, FeedlineError, ProtocolError
from feedline.protocol.limits import MAX_STREAMS, MIB
from feedline.protocol.messages import Refused
from feedline.protocol.text import plain

log = logging.getLogger("feedline")
_KINDS = {c.OpenStream: "stream", c.OpenTable: "table", c.OpenVariable: "variable"}
_MOST_WAITING = 1024  # Calls of one client.


def file_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32] + ".log"


class Save(NamedTuple):
    """Work for the disk. Answer it with `Store.saved` or `Store.failed`."""

    kept: Kept
    records: Iterable[Record] | None  # None to delete the file.
    after_bytes: int  # Where they go in the file. 0 for a new file in its place.
    count: int  # type: ignore[assignment]  # Of the unsaved records that this covers.


@dataclass(eq=False)
class Line:
    """One channel."""

    opening: Any = None
    kept: Kept | None = None
    writes: deque[Letter] = field(default_factory=deque)  # The opening call is the first.
    reads: deque[Letter] = field(default_factory=deque)
    reason: str = ""  # Why the first write waits,
    read_reason: str = ""  # and the first read.
    gated: list[tuple[int, Letter]] = field(default_factory=list)  # Answers, until that many records are saved.
    outbox: list[Letter] = field(default_factory=list)


class Store:
    def __init__(self, commons: Commons) -> None:
        self.commons, self.kept = commons, commons.kept
        self.lines: dict[Line, None] = {}
        self.with_mail: dict[Line, None] = {}
        self.damaged: dict[str, str] = {}  # What is wrong, by file name.
        self.unfinished = False  # Whether to plan again at once.
        self._busy: dict[Line, None] = {}  # Those with calls or answers that wait.
        self._resting: set[Kept] = set()  # Until the next tick, after their disk failed.

    def recover(self, file: str, records: Iterator[Record]) -> Kept | None:
        kept: Kept | None = None
        try:
            for record, parcel in records:
                if isinstance(record, Head):
                    kept = self._made_from(record)
                elif kept and isinstance(record, Change):
                    kept.redo(record, parcel)
                elif kept and isinstance(record, Part):
                    kept.restore(record, parcel)
            if kept is None or file_name(kept.name) != file:
                raise DataLost(f"{file} doesn't begin with the name that it is the log of")
        except FeedlineError as error:
            log.error("%s can't be used: %s", plain(kept or "a log"), plain(error))
            self.damaged[file] = str(error)
            if kept:
                kept.release()
            return None
        self.kept[kept.name] = kept
        kept.recovered()
        return kept

    def _made_from(self, head: Head) -> Kept:
        kept: Kept
        if head.kind == "stream":
            kept = Pushed(self.commons, head.name, head.id, msgspec.convert(head.state, StreamState))
        elif head.kind == "table":
            kept = ReplayTable(self.commons, head.name, head.id, msgspec.convert(head.state, TableState))
        else:
            kept = Latest(self.commons, head.name, head.id)
        kept.last_writes = {client: (number, value) for client, number, value in head.last_writes}
        return kept

    def damage(self, name: str) -> Refused | None:
        problem = self.damaged.get(file_name(name))
        advice = "Restore that file from a copy and restart the broker, or give it up with `feedline remove`."
        return Refused("lost", f"{name!r} can't be used: {problem}. {advice}") if problem else None

    # Clients.

    def take(self, line: Line, letter: Letter) -> None:
        if isinstance(letter.message, c.Withdraw):
            line.reads = deque(read for read in line.reads if read.number != letter.number)
            return
        first = line not in self.lines
        if first != isinstance(letter.message, c.Opening) or len(line.writes) + len(line.reads) > _MOST_WAITING:
            raise ProtocolError(f"a {type(letter.message).__name__} is out of place, or too many calls are waiting")
        if isinstance(letter.message, c.Size):  # It has no need to wait with a draw.
            line.reads.appendleft(letter)
        else:
            (line.reads if isinstance(letter.message, c.Read) else line.writes).append(letter)
        self.lines[line] = self._busy[line] = None

    def drop(self, line: Line) -> None:
        for lines in (self.lines, self._busy, self.with_mail):
            lines.pop(line, None)
        kept = line.kept
        unset = isinstance(kept, Latest) and kept.value is None and not kept.removed
        if kept and unset and not any(other.kept is kept for other in self.lines):
            del self.kept[kept.name]

    def plan(self, now: float) -> None:
        """After any number of events. All writes come first, since reads may be waiting for them."""
        self.commons.now, self.unfinished = now, False
        busy = list(self._busy)
        for line in busy:
            line.reason = self._work(line, line.writes)
        for line in busy:
            line.read_reason = self._work(line, line.reads) if line.kept else line.reason
            saved = line.kept.saved if line.kept else 0
            for letter in [letter for records, letter in line.gated if records <= saved]:
                self._post(line, letter)
            line.gated = [(records, letter) for records, letter in line.gated if records > saved]
            if not (line.writes or line.reads or line.gated):
                del self._busy[line]
        if busy and busy[0] in self._busy:  # To the back, so that the same client isn't always first to get room.
            self._busy[busy[0]] = self._busy.pop(busy[0])

    @property
    def writers_wait(self) -> bool:
        return any(line.writes for line in self._busy)

    def _post(self, line: Line, letter: Letter) -> None:
        line.outbox.append(letter)
        self.with_mail[line] = None

    def _work(self, line: Line, calls: deque[Letter]) -> str:
        """Returns what the first call that is left waits for."""
        while calls:
            number, message, _ = call = calls[0]
            try:
                reply = self._attempt(line, call)
            except FeedlineError as error:
                self._post(line, Letter(calls.popleft().number, Refused.of(error)))
                continue
            if isinstance(reply, str):
                return reply
            calls.popleft()
            kept = line.kept
            records = 0 if kept is None else kept.urgent if isinstance(message, c.Read) else kept.logged
            line.gated.append((records, Letter(number, *reply)))
            if calls and reply.parcel and reply.parcel.size > MIB:  # Its client copies it while the next is made.
                self.unfinished = True
                return "its turn"
        return ""

    def _attempt(self, line: Line, call: Letter) -> Reply | str:
        message, kept = call.message, line.kept
        if isinstance(message, c.Delete):
            return self._delete(line, message.name)
        if isinstance(message, c.Open):
            return self._open(line, message)
        if kept is None or kept.removed:
            raise DataLost(f"{kept} has been removed" if kept else "this channel has opened nothing")
        if isinstance(message, c.Read):
            return kept.read(message)
        return kept.write(line.opening, call.number, message, call.parcel)

    def _open(self, line: Line, opening: c.Open) -> Reply | str:
        name, kind = opening.name, _KINDS[type(opening)]
        if damage := self.damage(name):
            raise damage.error()
        kept = self.kept.get(name)
        if kept and kept.removed:
            return f"{kept} to be removed first"
        if kept and kept.kind != kind:
            raise FeedlineError(f"{name!r} is a {kept.kind}, not a {kind}. Use another name, or `feedline remove` it.")
        settings = getattr(opening, "settings", None)
        if opening.known and settings and settings.durable and (kept is None or kept.id != opening.known):
            raise DataLost(f"the {kind} {name!r} is gone: it was removed, or the broker has another --state folder now")
        if kept is None and isinstance(opening, c.OpenTable) and not settings:
            tables = ", ".join(repr(other.name) for other in self.kept.values() if other.kind == kind)[:500]
            return f"someone to create it, by passing capacity=. The broker's tables are: {tables or 'none'}"
        kept = kept or self._create(opening)
        line.opening, line.kept, answer = opening, kept, kept.open(opening)
        return Reply(answer)

    def _create(self, opening: c.Open) -> Kept:
        commons, name = self.commons, opening.name
        if len(self.kept) >= MAX_STREAMS:
            raise FeedlineError(f"the broker has its limit of {MAX_STREAMS} names. Free some with `feedline remove`.")
        kept: Kept
        if isinstance(opening, c.OpenStream):
            if commons.taken(name):
                raise FeedlineError(f"producers serve a stream {name!r} already. Use another name.")
            if opening.index >= (opening.settings.writers or c.NO_LIMIT):
                raise FeedlineError(f"index must be below writers, but it is {opening.index}")
            kept = Pushed(commons, name, commons.new_id(), StreamState(opening.settings))
        elif isinstance(opening, c.OpenTable) and opening.settings:
            keys = (opening.next_key,) * 3
            kept = ReplayTable(commons, name, commons.new_id(), TableState(opening.settings, b"", *keys))
            kept.check_fits(b"")
        else:
            kept = Latest(commons, name, commons.new_id())
        if not isinstance(kept, Latest):
            kept.log(Part("created"))  # The first save writes a whole log, in place of its records.
        self.kept[name] = kept
        return kept

    def _delete(self, line: Line, name: str) -> Reply | str:
        if line.opening is None:
            kept = self.kept.get(name)
            if self.damaged.pop(file_name(name), None):
                kept = self.kept[name] = Latest(self.commons, name, 1)
            if kept is None:
                known = ", ".join(map(repr, sorted(self.kept)[:20])) or "none"
                raise FeedlineError(f"the broker has no pushed stream, table or variable {name!r}. It has: {known}")
            line.opening = kept
            if not kept.removed:
                kept.removed = True
                kept.release()
                for other in [other for other in self.lines if other.kept is kept]:
                    self._post(other, Letter(0, Refused("lost", f"{kept} has been removed")))
                    other.gated.clear()
            if not kept.durable:
                del self.kept[name]
        if line.opening.trouble:
            raise FeedlineError(line.opening.trouble)
        return "the broker's disk" if self.kept.get(name) is line.opening else Reply(c.Done())

    def tick(self) -> None:
        self._resting.clear()
        for line in self._busy:
            trouble = line.kept.trouble if line.kept else ""
            waits = [
                (calls[0], why) for calls, why in ((line.writes, line.reason), (line.reads, line.read_reason)) if calls
            ]
            for letter, why in (*waits, *((letter, "the broker's disk") for _, letter in line.gated)):
                self._post(line, Letter(letter.number, c.Pending(trouble or why, bool(trouble))))

    # The disk.

    def saves(self) -> list[Save]:
        """What to write now. All that gathers during one write goes with the next, under one fsync."""
        saves = []
        for kept in self.kept.values():
            kept.catch_up()
            if (kept.unsaved or kept.removed) and not kept.saving and kept not in self._resting:
                kept.saving, count = True, len(kept.unsaved)
                if kept.removed:
                    saves.append(Save(kept, None, 0, count))
                elif kept.file_bytes and not kept.bloated:
                    saves.append(Save(kept, list(kept.unsaved), kept.file_bytes, count))
                else:
                    kept.rewriting = True
                    saves.append(Save(kept, chain([(kept.head(), None)], kept.parts()), 0, count))
        return saves

    def saved(self, save: Save, file_bytes: int) -> None:
        kept = save.kept
        kept.saving = kept.rewriting = False
        kept.rewrite_after_bytes *= bool(save.after_bytes)
        kept.mark_saved(save.count, file_bytes)
        if save.records is None:
            del self.kept[kept.name]

    def failed(self, save: Save, problem: str, *, file_intact: bool) -> None:
        """Nothing is given up: the records wait, and so does all that would reveal them."""
        kept = save.kept
        kept.saving = kept.rewriting = False
        if not file_intact:
            kept.file_bytes = 0
        elif save.records and kept.file_bytes and not save.after_bytes:
            kept.rewrite_after_bytes = 2 * (kept.file_bytes + kept.held_bytes)
            return
        if not kept.trouble:
            log.error("can't save %s: %s", plain(kept), plain(problem))
        kept.trouble = f"the broker can't save {kept}: {problem}. Nothing is lost while it runs, and it keeps trying"
        self._resting.add(kept)

    def report(self) -> list[dict[str, Any]]:
        return [
            {"name": kept.name, "kind": kept.kind, "bytes": kept.held_bytes, "durable": kept.durable, **kept.report()}
            | {"trouble": kept.trouble or None}
            for kept in self.kept.values()
        ]
