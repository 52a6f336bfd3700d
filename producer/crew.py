"""A supervisor's child processes: the zygote and its workers, started, watched and replaced."""

from __future__ import annotations

import logging
import mmap
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from feedline.producer import children
from feedline.producer.board import BOARD_BYTES, Board
from feedline.producer.host import Death, Host
from feedline.producer.pipe import Changed, Done, Failed, NeedRoom, Pipe, Ready
from feedline.protocol.errors import FeedlineError, Mismatch
from feedline.protocol.gauges import Spent
from feedline.protocol.limits import DEATHS_FOR_AN_ERROR, MAX_TRACEBACK_CHARS, SILENCE_S
from feedline.protocol.link import Loop
from feedline.protocol.memory import shared_file
from feedline.protocol.messages import Working
from feedline.protocol.stream import StreamInfo
from feedline.protocol.text import plain

log = logging.getLogger("feedline")
_MOST_FALSE_STARTS = 10  # Deaths in a row before the pipelines had loaded.


@dataclass(eq=False)
class _Process:
    pipe: Pipe
    board_fd: int
    board: Board
    moved_at: float
    pid: int = 0
    progress: object = None
    stopped_at: float | None = None
    verdict: tuple[str, int] | None = None  # Why we are killing it, and the blame for that.


class Crew:
    def __init__(
        self,
        loop: Loop,
        source: list[str] | int,
        arena_fd: int,
        sample_timeout_s: float,
        on_loaded: Callable[[list[StreamInfo]], Host],
    ) -> None:
        self._loop, self._source, self._arena_fd = loop, source, arena_fd
        self._sample_timeout_s, self._on_loaded = sample_timeout_s, on_loaded
        self._host: Host | None = None
        self._workers: dict[int, _Process] = {}
        self._false_starts = 0
        self._start_zygote()
        loop.on_tick.append(self._watch)

    def _start_zygote(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), self._arena_fd, *([self._source] if isinstance(self._source, int) else [])]
            arguments = {"control_fd": theirs.fileno(), "arena_fd": self._arena_fd, "source": self._source}
            self._zygote = children.spawn("feedline.producer.zygote", fds, parent=os.getpid(), **arguments)
        self._pipe = Pipe(ours, Ready | Failed | Changed)
        self._loop.watch(ours.fileno(), self._on_zygote)

    def _on_zygote(self) -> None:
        alive = self._pipe.read()
        while self._pipe.messages:
            message = self._pipe.messages.popleft()
            if isinstance(message, Changed):
                self._changed(message)
                continue
            streams = self._loaded(message)
            self._host = self._host or self._on_loaded(streams)
            for worker in self._host.workers:
                self._start(worker.number)
        if not alive:
            code = self.close()
            how = children.how_it_ended(code)
            if self._host is None and (code != -signal.SIGKILL or self._false_starts + 1 >= DEATHS_FOR_AN_ERROR):
                raise FeedlineError(f"the process that was loading the pipelines {how}")
            log.warning("the workers' parent %s; loading the pipelines again", how)
            for number in list(self._workers):
                self._bury(number, how, blame=0)
            self._false_start(how)
            self._start_zygote()

    def _loaded(self, message: Ready | Failed) -> list[StreamInfo]:
        if isinstance(message, Failed):
            raise FeedlineError(message.reason)
        for first, now in zip(self._host.hello.streams if self._host else (), message.streams):
            if difference := first.difference(now):
                raise Mismatch(f"loaded again for a new worker, the stream {first.name!r} had changed: {difference}")
        return message.streams

    def _false_start(self, how: str) -> None:
        self._false_starts += 1
        if self._false_starts > _MOST_FALSE_STARTS + len(self._workers):
            raise FeedlineError(f"workers keep dying as they start. The last {how}.")

    def _start(self, number: int) -> None:
        ours, theirs = socket.socketpair()
        board_fd = shared_file(BOARD_BYTES)
        with theirs, suppress(OSError):
            socket.send_fds(self._pipe.socket, [number.to_bytes(4, "little")], [theirs.fileno(), board_fd])
        board = Board(mmap.mmap(board_fd, BOARD_BYTES))
        pipe = Pipe(ours, Ready | Failed | Done | NeedRoom | Spent)
        self._workers[number] = _Process(pipe, board_fd, board, self._loop.now)
        self._loop.watch(ours.fileno(), lambda: self._on_worker(number))

    def _on_worker(self, number: int) -> bool:
        assert self._host
        process = self._workers[number]
        alive = process.pipe.read(socket.MSG_DONTWAIT)
        if not alive:
            self._loop.unwatch(process.pipe.socket.fileno())  # The zygote will say how it ended.
        while process.pipe.messages:
            message = process.pipe.messages.popleft()
            process.moved_at = self._loop.now
            if isinstance(message, Done):
                self._host.done(number, message)
            elif isinstance(message, NeedRoom):
                self._host.need_room(number, message)
            elif isinstance(message, Spent):
                self._host.outbox += [message] * self._host.serving
            else:
                self._loaded(message)
                self._false_starts = 0
                self._host.worker_ready(number)
        return alive

    def _changed(self, change: Changed) -> None:
        assert self._host
        process = self._workers[change.worker]
        process.pid = change.pid
        if change.state in ("running", "stopped"):
            process.stopped_at = self._loop.now if change.state == "stopped" else None
            return
        while self._on_worker(change.worker):
            pass
        how, blame = process.verdict or (change.state, 1)
        log.warning("worker %d %s; starting another", change.pid, how)
        if not self._host.workers[change.worker].ready:
            self._false_start(how)
        self._bury(change.worker, how, blame)
        self._start(change.worker)

    def _bury(self, number: int, how: str, blame: int) -> None:
        assert self._host
        process = self._workers.pop(number)
        stack = os.pread(process.board_fd, MAX_TRACEBACK_CHARS, BOARD_BYTES).decode(errors="replace")
        self._host.worker_died(number, Death(how, process.board.progress[1], process.board.origin, stack, blame))
        self._loop.unwatch(process.pipe.socket.fileno())
        process.pipe.socket.close()
        os.close(process.board_fd)

    def _watch(self) -> None:
        now, host = self._loop.now, self._host
        if host is None:
            return
        os.kill(self._zygote.pid, signal.SIGCONT)  # Frozen, it could neither report a death nor start a worker.
        if self._workers and (added := host.add_worker_if_starved()):
            log.warning("other streams hold every worker; adding one for %s", plain(added.only))
            self._start(added.number)
        for number, process in self._workers.items():
            worker, progress = host.workers[number], process.board.progress
            if progress != process.progress or not worker.jobs or worker.stalled:
                process.progress, process.moved_at = progress, now
                if worker.jobs and worker.jobs[0].current:
                    host.outbox.append(Working(worker.jobs[0].lease.id, progress[1], sum(progress)))
            if process.pipe.unsent:
                process.pipe.flush()
            if process.verdict:
                self._signal(process, signal.SIGKILL)
            elif process.stopped_at is not None and now - process.stopped_at > SILENCE_S / 2:
                process.verdict = "was frozen", 0
            elif now - process.moved_at > self._sample_timeout_s:
                hung = f"hung on one sample for {self._sample_timeout_s:g} s (--sample-timeout)"
                process.verdict = hung, DEATHS_FOR_AN_ERROR - 1
                self._signal(process, signal.SIGUSR1)  # It writes its stack, and dies.

    @staticmethod
    def _signal(process: _Process, number: int) -> None:
        if process.pid:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def send_orders(self) -> None:
        if self._host:
            for number, order in self._host.orders:
                self._workers[number].pipe.post(order)
            self._host.orders.clear()

    def close(self) -> int:
        """End the zygote, the workers and whatever they started. Returns the zygote's exit code."""
        if self._zygote.returncode is None:
            self._loop.unwatch(self._pipe.socket.fileno())
            self._pipe.socket.close()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._zygote.pid, signal.SIGKILL)
        return self._zygote.wait()
