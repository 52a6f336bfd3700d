"""Bounds the connections on a port that have yet to show the key, since each holds buffers."""

from __future__ import annotations

import socket
from contextlib import suppress

MAX_STRANGERS = 512
_GRACE_S = 1.0  # Enough for a handshake, so that a crowd of honest peers gets through in turn.


class Strangers:
    def __init__(self, port: int) -> None:
        self._port = port
        self.since: dict[int, float] = {}  # By descriptor, oldest first.

    def arrived(self, fd: int, now: float) -> None:
        self.forget(fd)
        self.since[fd] = now
        if len(self.since) > MAX_STRANGERS:
            oldest = next(iter(self.since))
            self._hang_up(oldest if now - self.since[oldest] > _GRACE_S else fd)

    def forget(self, fd: int) -> None:
        """It was admitted, or has gone."""
        self.since.pop(fd, None)

    def _hang_up(self, fd: int) -> None:
        """The descriptor is ZeroMQ's, which may have closed it. At worst, a newer peer must connect again."""
        self.forget(fd)
        with suppress(OSError), socket.fromfd(fd, socket.AF_INET6, socket.SOCK_STREAM) as connection:
            if connection.getsockname()[1:2] == (self._port,) and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)
