"""Every ZeroMQ socket: admission, size caps, and the loop that polls them. All belong to their loop's thread."""

from __future__ import annotations

import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import zmq
from zmq.utils import z85

from feedline.protocol.address import Address, bound_address, unmapped
from feedline.protocol.keys import Key
from feedline.protocol.limits import KIB, MAX_MESSAGE_BYTES, SILENCE_S, TICK_S
from feedline.protocol.strangers import Strangers

# As plain integers, because arithmetic on pyzmq's enums is slow.
_NOBLOCK, _MORE, _POLLIN = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.POLLIN)
_EVENTS, _SRCFD, _ACCEPTED = int(zmq.EVENTS), int(zmq.SRCFD), int(zmq.EVENT_ACCEPTED)
_EVENT = struct.Struct("=HI")  # From a monitor: what happened, and a descriptor or a code.
# ZeroMQ buffers a whole frame even from a peer that isn't admitted yet, so servers take only small ones. A client sends
# more in parts: one of exactly this size goes on in the next.
PART_BYTES = 128 * KIB
_MOST_AT_ONCE = 256  # From one socket, so that a flood can't starve the others.
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class Loop:
    """Calls back for readable sockets, then after each round, and on each tick."""

    def __init__(self) -> None:
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 16384)
        self.now = 0.0  # Seconds awake. Time spent frozen doesn't count, so a stall of our own expires no one.
        self.after_round: list[Callable[[], None]] = []
        self.on_tick: list[Callable[[], None]] = []
        self.admit: dict[bytes, Callable[[list[bytes]], bool]] = {}  # By ZAP domain, from the credentials.
        self._watched: dict[Any, Callable[[], object]] = {}
        self._polled: list[tuple[Any, int]] = []
        self._clock, self._next_tick, self._stopped = time.monotonic(), 0.0, False
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.watch(self._wakeups.fileno(), self._woken)

    def watch(self, source: Any, callback: Callable[[], object]) -> None:
        """`source` is a descriptor or a ZeroMQ socket."""
        self._watched[source] = callback
        self._polled = [(source, _POLLIN) for source in self._watched]

    def unwatch(self, source: Any) -> None:
        self._watched.pop(source, None)
        self._polled = [(source, _POLLIN) for source in self._watched]

    def wake(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._waker.send(b".")

    def _woken(self) -> None:
        self._wakeups.recv(4096)

    def stop(self) -> None:
        """From any thread, or a signal handler."""
        self._stopped = True
        self.wake()

    def run(self) -> None:
        while not self._stopped:
            ready = zmq.zmq_poll(self._polled, max(0, int(1000 * (self._next_tick - self.now)) + 1))
            clock = time.monotonic()
            self.now, self._clock = self.now + min(clock - self._clock, 4 * TICK_S), clock
            for source, callback in [(source, self._watched[source]) for source, _ in ready]:
                if self._watched.get(source) is callback:  # An earlier one may have closed it, and reused its number.
                    callback()
            if self.now >= self._next_tick:
                self._next_tick = self.now + TICK_S
                for callback in self.on_tick:
                    callback()
            for callback in self.after_round:
                callback()

    def close(self) -> None:
        self.context.destroy()
        self._wakeups.close()
        self._waker.close()

    def guard(self, domain: bytes, admit: Callable[[list[bytes]], bool]) -> None:
        """Answer ZeroMQ's admission requests. Without an answer no handshake completes."""
        if not self.admit:
            zap = self.context.socket(zmq.REP)
            zap.linger = 0
            zap.bind("inproc://zeromq.zap.01")

            def answer() -> None:
                version, request, domain, _, _, _, *credentials = zap.recv_multipart()
                status = b"200" if self.admit[domain](credentials) else b"400"
                zap.send_multipart([version, request, status, b"", b"", b""])

            self.watch(zap, answer)
        self.admit[domain] = admit


class LoopThread:
    """Runs a loop until closed. `set_up` runs on the thread, and may return what to run there at the end."""

    def __init__(
        self, name: str, set_up: Callable[[Loop], Callable[[], None] | None], on_crash: Callable[[], None]
    ) -> None:
        self.loop = Loop()
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(set_up, on_crash), name=name, daemon=True)
        self._thread.start()

    def _run(self, set_up: Callable[[Loop], Callable[[], None] | None], on_crash: Callable[[], None]) -> None:
        tear_down = None
        try:
            tear_down = set_up(self.loop)
            self.loop.run()
        except BaseException as error:
            self.error = error
            on_crash()
        finally:
            if tear_down:
                tear_down()
            self.loop.close()

    def close(self) -> None:
        self.loop.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()


def _curve_keys(key: Key, role: str) -> tuple[bytes, bytes]:
    secret = z85.encode(key.derive(f"curve {role}"))
    return zmq.curve_public(secret), secret


class Joined:
    """A frame that came in parts."""

    def __init__(self, parts: list[zmq.Frame]) -> None:
        self.bytes = b"".join(part.buffer for part in parts)
        self.buffer, self.get = memoryview(self.bytes), parts[0].get

    def __len__(self) -> int:
        return len(self.bytes)


Frame = zmq.Frame | Joined


class Link:
    """One socket. Options are all set before it binds or connects, since later ones don't apply."""

    def __init__(self, loop: Loop, kind: int, on_readable: Callable[[], None], **options: Any) -> None:
        self._loop = loop
        self._socket: zmq.Socket[bytes] = loop.context.socket(kind)
        self._monitor: zmq.Socket[bytes] | None = None
        for name, value in {"linger": 0, "handshake_ivl": int(3000 * SILENCE_S), **options}.items():
            setattr(self._socket, name, value)
        loop.watch(self._socket, on_readable)

    def _watch_for(self, events: int) -> None:
        name = f"inproc://monitor-{os.urandom(8).hex()}"
        self._socket.monitor(name, events)
        self._monitor = self._loop.context.socket(zmq.PAIR)
        self._monitor.linger = self._monitor.rcvhwm = 0  # A full queue would block ZeroMQ's own thread.
        self._monitor.connect(name)
        self._loop.watch(self._monitor, self._read_events)

    def _read_events(self) -> None:
        assert self._monitor is not None
        for _ in range(_MOST_AT_ONCE):
            if not _readable(self._monitor):
                return
            self._on_event(*_EVENT.unpack(self._monitor.recv_multipart()[0]))

    def _on_event(self, event: int, value: int) -> None:
        raise NotImplementedError

    def received(self) -> Iterator[list[Frame]]:
        for _ in range(_MOST_AT_ONCE):
            if not _readable(self._socket):
                return
            frames = [self._socket.recv(_NOBLOCK, copy=False)]
            while frames[-1].more:
                frames.append(self._socket.recv(_NOBLOCK, copy=False))
            if message := self._message(frames):
                yield message

    def _message(self, frames: list[zmq.Frame]) -> list[Frame]:
        return [*frames]

    def send(self, *frames: Any) -> bool:
        """False if the peer is gone, or too far behind."""
        try:
            for frame in frames[:-1]:
                self._socket.send(frame, _NOBLOCK | _MORE)
            self._socket.send(frames[-1], _NOBLOCK, copy=False)
        except zmq.ZMQError:
            return False
        return True

    def close(self, linger_s: float = 0) -> None:
        if self._monitor is not None:
            self._loop.unwatch(self._monitor)
            self._socket.disable_monitor()
            self._monitor.close()
        self._loop.unwatch(self._socket)
        self._socket.close(int(1000 * linger_s))


def _readable(sock: zmq.Socket[bytes]) -> bool:
    return not sock.closed and bool(sock.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


class _Server(Link):
    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        domain: bytes,
        admit: Callable[[list[bytes]], bool],
        on_readable: Callable[[], None],
        **options: Any,
    ) -> None:
        address = bound_address(listener)
        options |= {"zap_domain": domain, "router_mandatory": 1, "ipv6": ":" in address.host}
        super().__init__(loop, zmq.ROUTER, on_readable, maxmsgsize=PART_BYTES + 64, **options)  # CURVE adds 33.
        loop.guard(domain, admit)
        self._socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._strangers = Strangers(address.port)
        self._watch_for(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        listener.setblocking(False)
        self._socket.setsockopt(zmq.USE_FD, os.dup(listener.fileno()))
        self._socket.bind(f"tcp://{address}")

    def _on_event(self, event: int, value: int) -> None:
        if event == _ACCEPTED:
            self._strangers.arrived(value, self._loop.now)
        else:
            self._strangers.forget(value)

    def received(self) -> Iterator[list[Frame]]:
        self._read_events()  # A peer's arrival must be known before its first message clears it.
        return super().received()

    def _message(self, frames: list[zmq.Frame]) -> list[Frame]:
        if self._strangers.since:
            self._strangers.forget(frames[-1].get(_SRCFD))
        if len(frames[-2]) != PART_BYTES:
            return [*frames]
        first = next(index for index, frame in enumerate(frames) if len(frame) == PART_BYTES)
        fits = sum(map(len, frames[first:])) <= MAX_MESSAGE_BYTES
        return [*frames[:first], Joined(frames[first:])] if fits else []


class _Client(Link):
    def __init__(self, loop: Loop, on_readable: Callable[[], None], **options: Any) -> None:
        super().__init__(loop, zmq.DEALER, on_readable, maxmsgsize=MAX_MESSAGE_BYTES, **options)

    def _connect(self, address: Address) -> None:
        """`address` is numeric: ZeroMQ would resolve a name on its I/O thread, and hide a failure."""
        self._socket.ipv6 = ":" in address.host
        self._socket.connect(f"tcp://{address}")

    def send(self, *frames: Any) -> bool:
        last = memoryview(frames[-1])
        parts = [last[start : start + PART_BYTES] for start in range(0, len(last) + 1, PART_BYTES)]
        return super().send(*frames[:-1], *parts)


class ControlServer(_Server):
    def __init__(self, loop: Loop, listener: socket.socket, key: Key, on_readable: Callable[[], None]) -> None:
        client = z85.decode(_curve_keys(key, "peer")[0])
        options = {"curve_secretkey": _curve_keys(key, "broker")[1], "curve_server": True, "rcvhwm": 64}
        super().__init__(loop, listener, b"control", lambda shown: shown == [client], on_readable, **options)

    @staticmethod
    def sender_host(frame: Frame) -> str:
        return unmapped(str(frame.get("Peer-Address")))


class ControlClient(_Client):
    def __init__(self, loop: Loop, address: Address, key: Key, on_readable: Callable[[], None]) -> None:
        public, secret = _curve_keys(key, "peer")
        keys = {"curve_serverkey": _curve_keys(key, "broker")[0], "curve_publickey": public, "curve_secretkey": secret}
        super().__init__(loop, on_readable, **keys, reconnect_ivl=50, reconnect_ivl_max=200)
        self.refused = False  # Whether the last handshake failed. A wrong key shows in no other way.
        self._watch_for(_REFUSALS | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._connect(address)

    def _on_event(self, event: int, value: int) -> None:
        self.refused = bool(event & _REFUSALS)


def greets_like_a_broker(address: Address) -> bool | None:
    """Whether what listens there offers CURVE, which needs no key to ask. None if nothing listens. It blocks."""
    try:
        connection = socket.create_connection(address, SILENCE_S)
    except OSError:
        return None
    with connection, connection.makefile("rb") as answer, suppress(OSError):
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")  # How a greeting of ZMTP 3 begins.
        return answer.read(17)[12:] == b"CURVE"
    return False


class DataServer(_Server):
    """Carries sealed frames. Tickets are checked in the handshake, since a connection can be made to buffer much."""

    def __init__(
        self, loop: Loop, listener: socket.socket, admit: Callable[[list[bytes]], bool], on_readable: Callable[[], None]
    ) -> None:
        # No limit on queued frames: each was asked for by a reader, within its budget.
        options = {"router_handover": 1, "sndhwm": 0, "tcp_keepalive": 1, "tcp_keepalive_idle": 30}
        super().__init__(loop, listener, b"data", admit, on_readable, plain_server=True, **options)


class DataClient(_Client):
    def __init__(
        self, loop: Loop, address: Address, ticket: tuple[bytes, bytes], on_readable: Callable[[], None], **options: Any
    ) -> None:
        name, proof = ticket
        super().__init__(loop, on_readable, plain_username=name, plain_password=proof, sndhwm=0, **options)
        self._connect(address)
        self._address, self._least_bytes = address, 1
        self._tcp: socket.socket | None = None

    def wake_for(self, least_bytes: int) -> None:
        """Let that much gather in the kernel before it is read. Waking for each packet costs a tenth of the speed."""
        if self._tcp and least_bytes != self._least_bytes:
            self._least_bytes = least_bytes
            self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, least_bytes)

    def _message(self, frames: list[zmq.Frame]) -> list[Frame]:
        if self._tcp is None and sys.platform == "linux" and len(frames[-1]) > PART_BYTES:
            # ZeroMQ has no such option. The descriptor is its own, and may since have been closed and used again.
            with suppress(OSError), ExitStack() as unused:
                tcp = unused.enter_context(socket.fromfd(frames[-1].get(_SRCFD), socket.AF_INET6, socket.SOCK_STREAM))
                if tcp.getpeername()[1:2] == (self._address.port,):
                    self._tcp, _ = tcp, unused.pop_all()
        return [*frames]

    def close(self, linger_s: float = 0) -> None:
        if self._tcp:
            self._tcp.close()
        super().close(linger_s)
