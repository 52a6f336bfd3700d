"""Passes sealed frames between readers and producers that can't be reached. It can't open them, and keeps none."""

from __future__ import annotations

import socket

from feedline.protocol.holder import PING
from feedline.protocol.keys import Key
from feedline.protocol.link import DataServer, Loop
from feedline.protocol.memory import STAMP
from feedline.protocol.seal import Gate


def set_up_relay(loop: Loop, listener: socket.socket, key: Key, gate: int) -> None:
    def forward() -> None:
        for sender, *frames in link.received():
            if len(frames) == 2:  # A holder's reply, after the reader's route.
                link.send(frames[0].bytes, frames[1].buffer)
            elif len(frames[0]) == len(PING):
                link.send(sender.bytes, PING)
            else:  # A request, which begins with its holder.
                link.send(b"h" + frames[0].bytes[: STAMP.size], sender.bytes, frames[0].buffer)

    link = DataServer(loop, listener, Gate(key, gate).admits, forward)
