"""The broker's sockets."""

from __future__ import annotations

import logging
import socket

from feedline.broker.relay import set_up_relay
from feedline.broker.state import BrokerState
from feedline.broker.switchboard import Switchboard
from feedline.protocol.address import Address, bound_address, is_loopback, listen
from feedline.protocol.keys import Key, random_id
from feedline.protocol.link import ControlServer, Loop, LoopThread
from feedline.protocol.messages import ProducerWelcome

log = logging.getLogger("feedline")


class Broker:
    def __init__(self, loop: Loop, listener: socket.socket, key: Key, data_port: int = 0) -> None:
        self._loop = loop
        self.address = bound_address(listener)
        self._data_listener, gate = listen(Address(self.address.host, data_port)), random_id()
        self._relay = LoopThread(
            "feedline-relay", lambda its: set_up_relay(its, self._data_listener, key, gate), loop.stop
        )
        welcome = ProducerWelcome(not is_loopback(self.address.host), gate, bound_address(self._data_listener).port)
        self.switchboard = Switchboard(BrokerState(welcome))
        self._link = ControlServer(loop, listener, key, self._on_readable)
        self._changed = False
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._flush)
        log.info("broker listening on %s", self.address)

    def _on_readable(self) -> None:
        self._changed = True
        for frames in self._link.received():
            self.switchboard.receive(
                frames[0].bytes, self._link.sender_host(frames[-1]), frames[-1].bytes, self._loop.now
            )

    def _tick(self) -> None:
        self._changed = True
        self.switchboard.tick(self._loop.now)

    def _flush(self) -> None:
        while self._changed:
            self._changed = False
            for session, route, frame in self.switchboard.frames(self._loop.now):
                if not self._link.send(route, frame) and session in self.switchboard.lines:
                    self.switchboard.unreachable(session, self._loop.now)
                    self._changed = True

    def close(self) -> None:
        self._link.close()
        self._relay.close()
        self._data_listener.close()
        if self._relay.error:
            raise self._relay.error
