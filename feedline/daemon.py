"""Runs a broker, a producer or both in this process, until it is told to stop."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from feedline.broker.server import Broker
from feedline.producer.supervisor import ProducerSettings, Supervisor
from feedline.protocol.address import LOCAL, Address
from feedline.protocol.errors import FeedlineError
from feedline.protocol.keys import Key
from feedline.protocol.link import Loop
from feedline.protocol.memory import allow_many_descriptors

if TYPE_CHECKING:
    from feedline.broker.online.service import StoreSettings

METRICS_PORT = 9770


@contextmanager
def running() -> Iterator[tuple[Loop, ExitStack]]:
    """Set up the roles in the block. The loop runs after it, and then all that is on the stack is closed."""
    allow_many_descriptors()
    with closing(Loop()) as loop, ExitStack() as roles:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.stop())
        yield loop, roles
        loop.run()


def add_both(
    loop: Loop,
    roles: ExitStack,
    listener: socket.socket,
    key: Key,
    settings: ProducerSettings,
    store: StoreSettings | None = None,
) -> Broker:
    broker = roles.enter_context(closing(Broker(loop, listener, key, store=store)))
    host = {"0.0.0.0": LOCAL, "::": "::1"}.get(broker.address.host, broker.address.host)
    if store:  # For a Variable or Writer in the pipelines' code. Under fl.load those reach the user's broker.
        os.environ["FEEDLINE_BROKER"] = str(Address(host, broker.address.port))
    roles.enter_context(closing(Supervisor(loop, settings, Address(host, broker.address.port), key)))
    return broker


def add_metrics(loop: Loop, roles: ExitStack, broker: Broker, address: str | None) -> None:
    if address is not None:
        from feedline.metrics import MetricsPort

        roles.enter_context(closing(MetricsPort(loop, Address.parse(address, METRICS_PORT), broker.status)))


def main(parent: int, pipe_fd: int, listener_fd: int, pipeline_fd: int, workers: int | None) -> None:
    """The child behind `fl.load`. Its key comes down the pipe, and an error goes back up it."""
    with socket.socket(fileno=pipe_fd) as pipe, socket.socket(fileno=listener_fd) as listener:
        key = Key(pipe.recv(32, socket.MSG_WAITALL))
        try:
            with running() as (loop, roles):
                add_both(loop, roles, listener, key, ProducerSettings(pipeline_fd, workers))
                loop.watch(pipe_fd, loop.stop)
                # The trainer's forked children may keep its end of the pipe open.
                loop.on_tick.append(lambda: loop.stop() if os.getppid() != parent else None)
        except FeedlineError as error:
            pipe.sendall(str(error).encode(errors="backslashreplace"))
