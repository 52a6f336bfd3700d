"""The broker's sockets."""

from __future__ import annotations

import logging
import socket
import threading
import time
from typing import TYPE_CHECKING, Any

from feedline.broker.relay import set_up_relay
from feedline.broker.state import BrokerState
from feedline.broker.switchboard import Switchboard
from feedline.protocol.address import Address, bound_address, is_loopback, listen
from feedline.protocol.keys import Key, random_id
from feedline.protocol.link import ControlServer, Loop, LoopThread
from feedline.protocol.messages import ProducerWelcome

if TYPE_CHECKING:
    from feedline.broker.online.service import StoreService, StoreSettings

log = logging.getLogger("feedline")
_GATHER_S = 0.01


class Broker:
    def __init__(
        self, loop: Loop, listener: socket.socket, key: Key, data_port: int = 0, store: StoreSettings | None = None
    ) -> None:
        """Without `store` it is `fl.load`'s own: it serves one job's pipeline, and touches no disk."""
        self._loop = loop
        self.address = bound_address(listener)
        self._data_listener, gate = listen(Address(self.address.host, data_port)), random_id()
        welcome = ProducerWelcome(not is_loopback(self.address.host), gate, bound_address(self._data_listener).port)
        self.switchboard = Switchboard(BrokerState(welcome, private=store is None))
        self._lock = threading.RLock()  # Over the state, whose live streams the store's thread adds to.
        self._changed = False
        self._store: StoreService | None = None
        if store:
            from feedline.broker.online import service

            state = self.switchboard.state
            self._store = service.StoreService(store, self.address, key, state, self._lock, self._on_news, loop.stop)
            state.online.store = self._store
        self._relay = LoopThread(
            "feedline-relay", lambda its: set_up_relay(its, self._data_listener, key, gate), loop.stop
        )
        self._link = ControlServer(loop, listener, key, self._on_readable)
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._flush)
        log.info("broker listening on %s", self.address)

    def status(self) -> dict[str, Any]:
        """From any thread."""
        with self._lock:
            return self.switchboard.state.status()

    def _on_news(self) -> None:
        self._changed = True
        self._loop.wake()

    def _on_readable(self) -> None:
        self._changed = True
        for frames in self._link.received():
            with self._lock:
                self.switchboard.receive(
                    frames[0].bytes, self._link.sender_host(frames[-1]), frames[-1].bytes, self._loop.now
                )

    def _tick(self) -> None:
        self._changed = True
        with self._lock:
            self.switchboard.tick(self._loop.now)

    def _flush(self) -> None:
        while self._changed:
            self._changed = False
            with self._lock:
                frames = self.switchboard.frames(self._loop.now)
            for session, route, frame in frames:
                if not self._link.send(route, frame) and session in self.switchboard.lines:
                    with self._lock:
                        self.switchboard.unreachable(session, self._loop.now)
                    self._changed = True
            if self._store:
                self._store.readers_moved()
            if self.switchboard.crowded:
                time.sleep(_GATHER_S)  # Planning costs the same after one message as after a hundred.

    def close(self) -> None:
        self._link.close()
        self._relay.close()
        self._data_listener.close()
        if self._store:
            self._store.close()
        if self._relay.error:
            raise self._relay.error
