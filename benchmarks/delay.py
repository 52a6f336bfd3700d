"""A far link: a process that forwards TCP on loopback, and holds every byte back for a while in each direction."""

import multiprocessing
import queue
import socket
import threading
import time
from contextlib import suppress

DELAY_S = 0.02
READ_BYTES, READS_IN_FLIGHT = 2**20, 256


def delayed(port: int) -> int:
    """A port that leads to `port`, until this process ends. Call it before any thread or socket is made."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.get_context("fork").Process(target=forward, args=(listener, port), daemon=True).start()
        return int(listener.getsockname()[1])


def forward(listener: socket.socket, port: int) -> None:
    while True:
        near = listener.accept()[0]
        try:
            far = socket.create_connection(("127.0.0.1", port))
        except OSError:
            near.close()
            continue
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire: queue.Queue[tuple[float, bytes]] = queue.Queue(READS_IN_FLIGHT)
            threading.Thread(target=take_in, args=(source, wire), daemon=True).start()
            threading.Thread(target=hand_on, args=(wire, sink), daemon=True).start()


def take_in(source: socket.socket, wire: "queue.Queue[tuple[float, bytes]]") -> None:
    with suppress(OSError):
        while data := source.recv(READ_BYTES):
            wire.put((time.monotonic() + DELAY_S, data))
    wire.put((0.0, b""))


def hand_on(wire: "queue.Queue[tuple[float, bytes]]", sink: socket.socket) -> None:
    with suppress(OSError):
        for due, data in iter(wire.get, (0.0, b"")):
            time.sleep(max(0.0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
