"""The broker and producer behind `fl.load`, in a child process."""

from __future__ import annotations

import os
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

from feedline.producer import children
from feedline.producer.loading import pickled
from feedline.producer.pipeline import Pipeline
from feedline.protocol.errors import FeedlineError
from feedline.protocol.keys import Key

_MOST_RESTARTS = 100
_STOP_S = 5.0


class PrivateCluster:
    """`feedline serve` in a child, on a listener that is lent to it. If the child is killed, another takes its port."""

    def __init__(self, pipeline: Pipeline, workers: int | None, listener: socket.socket, key: Key) -> None:
        self._pipeline = pipeline  # Its readers may hold temporary files.
        self._workers, self._listener, self._key, self._pid = workers, listener, key, os.getpid()
        self._pipeline_fd = pickled(pipeline)
        self._lock = threading.Lock()
        self._closed = False
        self.error: FeedlineError | None = None
        self._fail: Callable[[FeedlineError], None] | None = None
        self._start()
        self._keeper = threading.Thread(target=self._keep, name="feedline-keeper", daemon=True)
        self._keeper.start()

    def _start(self) -> None:
        self._pipe, theirs = socket.socketpair()
        with theirs:
            fds = {"pipe_fd": theirs.fileno(), "listener_fd": self._listener.fileno(), "pipeline_fd": self._pipeline_fd}
            self._child = children.spawn(
                "feedline.daemon", fds.values(), parent=self._pid, workers=self._workers, **fds
            )
            self._pipe.sendall(self._key.secret)

    def _keep(self) -> None:
        for restarts in range(_MOST_RESTARTS + 1):
            code, said = self._child.wait(), b""
            with suppress(OSError):
                said = self._pipe.recv(2**16, socket.MSG_DONTWAIT)
            with self._lock:
                self._pipe.close()
                if self._closed:
                    return
                if said or code > 0 or restarts == _MOST_RESTARTS:
                    ended = f"the process that serves the pipeline {children.how_it_ended(code)}"
                    self.error = FeedlineError(said.decode(errors="replace") or ended)
                    break
                self._start()
        if self._fail:
            self.on_failure(self._fail)

    def on_failure(self, fail: Callable[[FeedlineError], None]) -> None:
        self._fail = fail
        if self.error:
            fail(self.error)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, suppress(OSError):
            self._closed = True
            self._pipe.shutdown(socket.SHUT_WR)
        try:
            self._child.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
        if threading.current_thread() is not self._keeper:
            self._keeper.join()
        os.close(self._pipeline_fd)
