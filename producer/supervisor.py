"""A producer's own process. It owns the sockets and the arena and runs no user code, so nothing stops its heartbeat."""

from __future__ import annotations

import logging
import mmap
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from feedline.producer.crew import Crew
from feedline.producer.host import Host
from feedline.protocol.address import Address, bound_address, everywhere, is_loopback, listen, process_name
from feedline.protocol.errors import FeedlineError
from feedline.protocol.holder import Holder
from feedline.protocol.keys import Key, random_id
from feedline.protocol.limits import GIB, KIB, SAMPLE_TIMEOUT_S
from feedline.protocol.link import Loop, LoopThread
from feedline.protocol.memory import STAMP, memory_limit, shared_file, usable_cores
from feedline.protocol.messages import ProducerHello, ProducerWelcome
from feedline.protocol.stream import StreamInfo
from feedline.protocol.text import counted, plain, show_bytes
from feedline.protocol.uplink import Uplink, Wait

log = logging.getLogger("feedline")
_LEAST_MEMORY_BYTES = 4 * KIB


@dataclass(frozen=True)
class ProducerSettings:
    source: list[str] | int  # Targets such as "pipeline.py:train", or the descriptor of a pickle.
    workers: int | None = None
    memory_bytes: int | None = None
    sample_timeout_s: float = SAMPLE_TIMEOUT_S
    advertise: str | None = None
    data_port: int = 0
    relay: bool = False


class Supervisor:
    def __init__(self, loop: Loop, settings: ProducerSettings, broker: Address, key: Key | Path) -> None:
        self._loop, self._settings, self._broker, self._key = loop, settings, broker, key
        self._advertised = Address.parse(settings.advertise, 0) if settings.advertise else Address("", 0)
        self._id, limit = random_id(), memory_limit()
        self._memory_bytes = min(4 * GIB, limit // 4) if settings.memory_bytes is None else settings.memory_bytes
        if not _LEAST_MEMORY_BYTES <= self._memory_bytes <= limit:
            raise FeedlineError(
                f"--memory is {show_bytes(self._memory_bytes)}. It must be at least {show_bytes(_LEAST_MEMORY_BYTES)}, "
                f"and at most the {show_bytes(limit)} that this machine or container has."
            )
        try:
            self._arena_fd = shared_file(self._memory_bytes)
            self._arena = mmap.mmap(self._arena_fd, 0)
        except OSError as error:
            raise FeedlineError(
                f"can't have {show_bytes(self._memory_bytes)} of shared memory (--memory): {error}"
            ) from None
        self._host: Host | None = None
        self._uplink: Uplink | None = None
        self._serving: tuple[Holder, LoopThread, socket.socket | None, tuple[bool, Key]] | None = None
        self._wait: Wait | None = None
        self._crew = Crew(loop, settings.source, self._arena_fd, settings.sample_timeout_s, self._on_loaded)
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._flush)

    def _on_loaded(self, streams: list[StreamInfo]) -> Host:
        workers = self._settings.workers or usable_cores()
        hello = ProducerHello(self._id, process_name(), workers, self._memory_bytes, streams)
        self._host = Host(hello, lambda offset, stamp: STAMP.pack_into(self._arena, offset, stamp), self._listen)
        self._uplink = Uplink(self._loop, self._broker, self._key, self._host)
        log.info("loaded %s; starting %s", plain(", ".join(info.name for info in streams)), counted(workers, "worker"))
        return self._host

    def _listen(self, welcome: ProducerWelcome) -> tuple[str, int]:
        """The data port is open to other hosts only if the broker is."""
        assert self._uplink
        settings, key, found = self._settings, self._uplink.key, self._uplink.numeric
        public = welcome.public or bool(settings.advertise) or not is_loopback(found.host)
        if self._serving is None or self._serving[3] != (public, key):
            self._stop_serving()
            listener = (
                None if settings.relay else listen(Address(everywhere() if public else found.host, settings.data_port))
            )
            holder = Holder(self._id, self._arena_fd, key, listener)
            self._serving = (
                holder,
                LoopThread("feedline-holder", holder.set_up, self._loop.stop),
                listener,
                (public, key),
            )
        holder, thread, listener, _ = self._serving
        holder.become_reachable(thread.loop, Address(found.host, welcome.relay_port), welcome.relay_gate)
        port = self._advertised.port or bound_address(listener).port if listener else 0
        log.info("joined the broker at %s; serving rows %s", self._broker, f"on port {port}" if port else "through it")
        return self._advertised.host, port

    def _tick(self) -> None:
        if self._host and self._uplink:
            self._host.tick()
            trouble = self._uplink.trouble
            self._wait = (self._wait or Wait("this producer")) if trouble else None
            if self._wait and trouble:
                self._wait.check(trouble)

    def _flush(self) -> None:
        if self._host and self._uplink:
            self._host.plan()
            self._crew.send_orders()
            self._uplink.flush()

    def _stop_serving(self) -> None:
        if self._serving:
            (_, thread, listener, _), self._serving = self._serving, None
            thread.close()
            if listener:
                listener.close()
            if thread.error:
                raise thread.error

    def close(self) -> None:
        """The goodbye comes first, so that the broker hands this producer's work to others at once."""
        if self._uplink:
            self._uplink.close()
        self._crew.close()
        self._stop_serving()
        os.close(self._arena_fd)
