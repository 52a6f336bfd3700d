"""Shared memory: making it, handing it to readers on this host, and reading chunks that may be reused meanwhile.

A chunk's first eight bytes hold a stamp that is never used again. The holder clears it before the memory is reused, so
a reader that copies rows and then still finds the stamp has the right bytes. No reader can hold up the holder.
"""

from __future__ import annotations

import mmap
import os
import socket
import sys
import tempfile
import threading
from contextlib import suppress

import numpy as np

from feedline.protocol.chunk import ALIGNMENT, read_chunk
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import ProtocolError
from feedline.protocol.keys import Key
from feedline.protocol.link import Loop
from feedline.protocol.memory import STAMP
from feedline.protocol.messages import Place
from feedline.protocol.table import Table

_NONCE_BYTES = 16
_ATTACH_TIMEOUT_S = 0.5
_MOST_KNOCKING = 64
_MOST_OPEN_CHUNKS = 512


class ArenaReader:
    """A read-only view of an arena, for one thread."""

    def __init__(self, fd: int) -> None:
        self._map = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
        self._memory = np.frombuffer(self._map, np.uint8)
        self._open: dict[int, Table] = {}
        self._fence = threading.Lock()

    def holds(self, place: Place) -> bool:
        """Whether the chunk is still there, and so whether all that was read from it before is right."""
        # Python has no fence, but a release and then an acquire keep earlier loads before later ones, on Arm too.
        with self._fence:
            pass
        with self._fence:
            inside = place.offset + max(place.size, ALIGNMENT) <= len(self._memory)
            return inside and STAMP.unpack_from(self._map, place.offset)[0] == place.stamp

    def bytes_at(self, place: Place) -> Array:
        return self._memory[place.offset : place.offset + place.size]

    def table(self, place: Place) -> Table | None:
        """Views of the chunk, or None if it is gone."""
        table = self._open.get(place.stamp)
        if table is None:
            try:
                table = read_chunk(self.bytes_at(place))
            except ProtocolError:
                if self.holds(place):
                    raise
            if table is None or not self.holds(place):
                return None
            if len(self._open) >= _MOST_OPEN_CHUNKS:
                del self._open[next(iter(self._open))]
            self._open[place.stamp] = table
        return table


def _door_name(holder: int) -> str:
    """On Linux the name belongs to the network namespace, and vanishes with its process."""
    return f"\0feedline-{holder:x}" if sys.platform == "linux" else f"{tempfile.gettempdir()}/feedline-{holder:x}"


class Door:
    """Gives the arena's descriptor to processes on this host that prove they have the key."""

    def __init__(self, loop: Loop, holder: int, fd: int, key: Key) -> None:
        self._loop, self._holder, self._key = loop, holder, key
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY) if sys.platform == "linux" else os.dup(fd)
        self._knocking: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_door_name(holder))
        self._listener.listen(1024)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            visitor = self._listener.accept()[0]
            visitor.setblocking(False)
            self._knocking.append(visitor)
            challenge = os.urandom(_NONCE_BYTES)
            self._loop.watch(visitor.fileno(), lambda: self._answer(visitor, challenge))
            visitor.send(challenge)
        if len(self._knocking) > _MOST_KNOCKING:
            self._send_away(self._knocking[0])

    def _answer(self, visitor: socket.socket, challenge: bytes) -> None:
        with suppress(OSError):
            reply, holder = visitor.recv(256), STAMP.pack(self._holder)
            if self._key.proves(reply[_NONCE_BYTES:], "knock", holder, challenge):
                socket.send_fds(visitor, [self._key.derive("open", holder, reply[:_NONCE_BYTES])], [self._fd])
        self._send_away(visitor)

    def _send_away(self, visitor: socket.socket) -> None:
        self._loop.unwatch(visitor.fileno())
        self._knocking.remove(visitor)
        visitor.close()

    def close(self) -> None:
        for visitor in (self._listener, *self._knocking):
            self._loop.unwatch(visitor.fileno())
            visitor.close()
        os.close(self._fd)
        if sys.platform != "linux":
            os.unlink(_door_name(self._holder))


def attach(holder: int, key: Key) -> ArenaReader | None:
    """The holder's arena if it is on this host. Raises TimeoutError if it is here but doesn't answer."""
    nonce, name, fds = os.urandom(_NONCE_BYTES), STAMP.pack(holder), list[int]()
    try:
        with socket.socket(socket.AF_UNIX) as door:
            door.settimeout(_ATTACH_TIMEOUT_S)
            door.connect(_door_name(holder))
            door.sendall(nonce + key.derive("knock", name, door.recv(_NONCE_BYTES)))
            proof, fds, _, _ = socket.recv_fds(door, 64, 1)
        return ArenaReader(fds[0]) if fds and key.proves(proof, "open", name, nonce) else None
    except TimeoutError:
        raise
    except OSError:
        return None
    finally:
        for fd in fds:
            os.close(fd)
