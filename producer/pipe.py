"""Messages between a supervisor and its own children."""

from __future__ import annotations

import socket
import struct
from collections import deque
from contextlib import suppress
from typing import Any

from feedline.protocol.messages import Decoder, Lease, Message, encode
from feedline.protocol.order import Extent, Failure, LaneId
from feedline.protocol.stream import StreamInfo

_SIZE = struct.Struct("<I")


class Make(Message):
    lease: Lease
    offset: int
    size: int
    careful: bool = False
    fatal: tuple[int, Failure] | None = None


class Grant(Message):
    """The answer to NeedRoom. It voids every Make that the worker hasn't begun. With no size, the chunk is given up."""

    offset: int
    size: int


class Release(Message):
    """Close the generator that would give `row` next."""

    stream: str
    lane: LaneId
    row: int


class Ready(Message):
    """The pipelines are loaded."""

    streams: list[StreamInfo]


class Failed(Message):
    reason: str


class NeedRoom(Message):
    size: int
    row: int  # The first.


class Done(Message):
    extent: Extent
    size: int
    name: str
    seconds: float


class Changed(Message):
    """From the zygote, about a worker."""

    worker: int
    pid: int
    state: str  # "running", "stopped", or how it ended.


def _framed(message: Message) -> bytes:
    data = encode(message)
    return _SIZE.pack(len(data)) + data


class Pipe:
    def __init__(self, sock: socket.socket, kinds: Any) -> None:
        self.socket = sock
        self.messages: deque[Any] = deque()
        self._decode = Decoder(kinds)
        self._buffer, self.unsent = bytearray(), bytearray()

    def send(self, message: Message) -> None:
        with suppress(OSError):  # The other end's death is noticed by reading.
            self.socket.sendall(_framed(message))

    def post(self, message: Message) -> None:
        """Like `send`, for a reader that may be busy or hung. What doesn't fit waits for `flush`."""
        self.unsent += _framed(message)
        self.flush()

    def flush(self) -> None:
        with suppress(OSError):
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_DONTWAIT)]

    def read(self, flags: int = 0) -> bool:
        """Add whole messages that have arrived to `messages`. False at the end of the pipe."""
        try:
            data = self.socket.recv(2**16, flags)
        except OSError:
            return False
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _SIZE.size and len(buffer) >= (end := _SIZE.size + _SIZE.unpack_from(buffer)[0]):
            self.messages.append(self._decode(buffer[_SIZE.size : end]))
            del buffer[:end]
        return bool(data)

    def next(self) -> Any:
        """Wait for a message. None at the end of the pipe."""
        while not self.messages:
            if not self.read():
                return None
        return self.messages.popleft()
