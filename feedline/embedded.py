"""`fl.load`: a loader on a private broker and producer."""

from __future__ import annotations

import os
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from typing import Any

from feedline.consumer.feed import Feed
from feedline.consumer.fetcher import ServedFeed
from feedline.consumer.loader import Loader
from feedline.consumer.options import Options
from feedline.consumer.ranks import Ranks
from feedline.in_process import InProcessFeed
from feedline.producer import children
from feedline.producer.loading import pickled
from feedline.producer.pipeline import Pipeline
from feedline.producer.worker import PRIVATE_STREAM
from feedline.protocol.address import LOCAL, Address, bound_address, listen, process_name
from feedline.protocol.errors import FeedlineError, UsageError, whole_number
from feedline.protocol.keys import Key, random_id
from feedline.protocol.messages import ReaderHello

_MOST_RESTARTS = 100
_STOP_S = 5.0


def load(pipeline: Pipeline, *, workers: int | None = None, **options: Any) -> Loader:
    """Read a pipeline with worker processes of its own: one for each core by default. With 0 it runs in this process.

    The options are those of `subscribe`.
    """
    if not isinstance(pipeline, Pipeline):
        raise UsageError(f"load needs a pipeline, not {type(pipeline).__name__}. Wrap a data set in fl.indexed(...).")
    checked, count = Options.of(options), None if workers is None else whole_number("workers", workers, 0, 4096)
    with ExitStack() as owned:
        cluster = None if count == 0 else owned.enter_context(closing(PrivateCluster(pipeline, count)))

        def connect(ranks: Ranks) -> Feed:
            if cluster is None:
                return InProcessFeed(pipeline)
            hello = ReaderHello(random_id(), process_name(), PRIVATE_STREAM, None, ranks.rank, ranks.size)
            feed = ServedFeed(cluster.address, cluster.key, hello, checked.prefetch)
            cluster.tell_of_failure(feed)
            return feed

        return Loader("the pipeline", checked, connect, owned.pop_all())


class PrivateCluster:
    """`feedline serve` in a child, with a throwaway key. If the child is killed, another takes its port."""

    def __init__(self, pipeline: Pipeline, workers: int | None) -> None:
        self._pipeline = pipeline  # Its readers may hold temporary files.
        self._workers, self._pid = workers, os.getpid()
        self._pipeline_fd = pickled(pipeline)
        self._listener = listen(Address(LOCAL, 0))
        self.address, self.key = bound_address(self._listener), Key()
        self._lock = threading.Lock()
        self._closed = False
        self._error: FeedlineError | None = None
        self._feed: ServedFeed | None = None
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
            self._pipe.sendall(self.key.secret)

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
                    self._error = FeedlineError(said.decode(errors="replace") or ended)
                    break
                self._start()
        if self._feed:
            self.tell_of_failure(self._feed)

    def tell_of_failure(self, feed: ServedFeed) -> None:
        self._feed = feed
        if self._error:
            feed.fail(self._error)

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
        self._listener.close()
        os.close(self._pipeline_fd)
