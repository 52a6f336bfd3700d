"""Runs user code, and writes its rows into the arena. It has no sockets but the pipe to its supervisor."""

from __future__ import annotations

import faulthandler
import mmap
import os
import signal
import socket
import sys
import time

import numpy as np

from feedline.producer import children, loading
from feedline.producer.board import BOARD_BYTES, Board
from feedline.producer.local import maker_for
from feedline.producer.maker import Maker, Request
from feedline.producer.node import sendable
from feedline.producer.pipe import Done, Failed, Grant, Make, NeedRoom, Pipe, Ready, Release
from feedline.producer.pipeline import Pipeline
from feedline.producer.sampler import Sampler
from feedline.protocol.buffers import keep_freed_memory
from feedline.protocol.chunk import NoRoom, Slot, chunk_bytes
from feedline.protocol.errors import FeedlineError
from feedline.protocol.logs import log_as_the_daemon_does

PRIVATE_STREAM = "pipeline"  # The name that `fl.load` serves under.


def load(source: list[str] | int, pipe: Pipe) -> dict[str, Pipeline]:
    """Load the pipelines, and tell the supervisor how that went."""
    log_as_the_daemon_does()
    try:
        streams = (
            {PRIVATE_STREAM: loading.unpickled(source)} if isinstance(source, int) else loading.load_streams(source)
        )
        pipe.send(Ready([pipeline.info(name) for name, pipeline in streams.items()]))
    except FeedlineError as error:
        pipe.send(Failed(sendable(str(error))))
        sys.exit(1)
    return streams


def main(
    parent: int,
    pipe_fd: int,
    board_fd: int,
    arena_fd: int,
    source: list[str] | int,
    streams: dict[str, Pipeline] | None = None,
) -> None:
    children.die_with_parent(parent)
    os.set_inheritable(pipe_fd, False)
    pipe = Pipe(socket.socket(fileno=pipe_fd), Make | Grant | Release)
    os.lseek(board_fd, BOARD_BYTES, os.SEEK_SET)  # A stack goes after the board.
    faulthandler.enable(board_fd)
    faulthandler.register(signal.SIGUSR1, board_fd, chain=True)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)  # Workers end by being killed, which flushes nothing.
    keep_freed_memory()
    if streams is None:
        streams = load(source, pipe)
    else:
        np.random.seed()  # Whatever escapes seeding must not repeat in every fork.
        pipe.send(Ready([]))
    _Worker(pipe, Board(mmap.mmap(board_fd, BOARD_BYTES)), arena_fd, streams).run()


class _Worker:
    def __init__(self, pipe: Pipe, board: Board, arena_fd: int, streams: dict[str, Pipeline]) -> None:
        self._pipe, self._board = pipe, board
        self._arena = np.frombuffer(mmap.mmap(arena_fd, 0), np.uint8)
        self._makers = {name: maker_for(stream.node, board, whole=stream.whole) for name, stream in streams.items()}
        self._sampler = Sampler({name: stream.node for name, stream in streams.items()})

    def run(self) -> None:
        while order := self._pipe.next():
            if isinstance(order, Make):
                self._sampler.stream = order.lease.stream
                self._make(order, self._makers[order.lease.stream])
                self._sampler.stream = None
                for spent in self._sampler.due():
                    self._pipe.send(spent)
            else:
                self._release(order)

    def _release(self, order: Release) -> None:
        self._makers[order.stream].forget(order.lane, order.row)

    def _slot(self, order: Make | Grant) -> Slot:
        return Slot(self._arena[order.offset : order.offset + order.size])

    def _make(self, order: Make, maker: Maker) -> None:
        lease, slot, began = order.lease, self._slot(order), time.perf_counter()
        self._board.careful = order.careful
        if order.careful:
            self._board.note(lambda: maker.name(lease.lane))
        request = Request(lease.lane, lease.params, lease.start, lease.rows, lease.most_bytes, slot.empty, order.fatal)
        request.most_s = lease.most_s
        extent, table = maker.make(request)
        try:
            size = slot.write(table) if table.rows else 0
            seconds = time.perf_counter() - began
        except NoRoom:
            table, seconds = table.copy(), time.perf_counter() - began  # Part of it may lie in the old slot.
            self._pipe.send(NeedRoom(chunk_bytes(table), lease.start))
            grant = self._await_grant()
            if not grant.size:
                maker.forget(lease.lane, extent.stop)
                return
            size = self._slot(grant).write(table)
        self._pipe.send(Done(extent, size, maker.name(lease.lane), seconds))

    def _await_grant(self) -> Grant:
        while not isinstance(order := self._pipe.next(), Grant):
            if order is None:
                sys.exit(0)
            if isinstance(order, Release):
                self._release(order)
        return order
