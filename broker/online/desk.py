"""Where the broker's sessions meet online data: it seats live streams' readers, and sends clients to the store."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import count
from typing import Any, Protocol

from feedline.broker.directory import Stream
from feedline.broker.online.endless import Endless
from feedline.broker.online.live import LiveStream
from feedline.broker.peers import Peer, Producer, Reader
from feedline.broker.report import reader_name
from feedline.protocol import messages as m

log = logging.getLogger("feedline")


class Storekeeper(Protocol):
    """The store, which runs on another thread."""

    def invite(self, number: int) -> m.StoreAt: ...

    def dismiss(self, salt: bytes) -> None: ...

    def damage(self, name: str) -> m.Refused | None: ...

    def report(self) -> list[dict[str, Any]]: ...


class Desk:
    def __init__(self, readers: dict[int, Reader], random_id: int) -> None:
        self.streams: dict[str, LiveStream] = {}  # The store adds and removes those that are pushed.
        self.store: Storekeeper | None = None
        self._readers, self._logs = readers, count(random_id)
        self._offered: dict[str, LiveStream] = {}  # `streams`, when waiting readers were last seated.

    def invite(self, peer: Peer, hello: m.StoreHello) -> None:
        self.dismiss(peer)
        if self.store is None:
            peer.send(m.Refused("error", "this broker keeps no online data"))
        else:
            peer.send(at := self.store.invite(hello.number))
            peer.channel = at.salt

    def dismiss(self, peer: Peer) -> None:
        if self.store and peer.channel:
            self.store.dismiss(peer.channel)
        peer.channel = b""

    def pushed_among(self, names: Iterable[str]) -> str | None:
        return next((n for n in names if n in self.streams and not isinstance(self.streams[n], Endless)), None)

    def seat(self, reader: Reader) -> None:
        name = reader.hello.stream
        if stream := self.streams.get(name):
            stream.seat(reader)
            log.info("%s joined", reader_name(reader))
        elif damage := self.store and self.store.damage(name):
            reader.peer.send(damage)

    def plan(self, now: float) -> None:
        if self.streams != self._offered:
            self._offered = dict(self.streams)
            self._seat_all()
        for stream in self.streams.values():
            stream.plan(now)

    def _seat_all(self) -> None:
        for reader in self._readers.values():
            if reader.stream is None and reader.live is None:
                self.seat(reader)

    def tick(self, now: float) -> None:
        self._seat_all()
        for stream in self.streams.values():
            stream.tick(now)

    def add_to(self, status: dict[str, Any]) -> dict[str, Any]:
        for entry in status["streams"]:
            if stream := self.streams.get(entry["name"]):
                entry.update(readers=len(stream.followers), rows_read=round(stream.rows_read))
        return {**status, "stored": self.store.report() if self.store else []}

    # The producers of fl.live.

    def producer_serves(self, stream: Stream, at: m.HolderAt) -> None:
        name = stream.info.name
        if stream.info.live:
            live = self.streams[name] = self.streams.get(name) or Endless(stream, next(self._logs))
            live.holders[at.holder], live.changed = at, True
            for reader in live.followers:
                reader.peer.send(at)

    def producer_left(self, stream: Stream, producer: Producer) -> None:
        live = self.streams.get(stream.info.name)
        if isinstance(live, Endless):
            live.holders.pop(producer.hello.holder, None)
            for reader in list(live.followers):
                reader.peer.send(m.HolderGone(producer.hello.holder))
                if not stream.producers:
                    live.unseat(reader, vanished=False)
            if not stream.producers:
                del self.streams[stream.info.name]

    def made(self, stream: Stream, producer: Producer, made: m.Made) -> None:
        live = self.streams.get(stream.info.name)
        if isinstance(live, Endless):
            live.made(producer, made)
