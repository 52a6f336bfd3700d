"""Loads the pipelines once, and then only starts and reaps workers."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import stat
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from feedline.producer import children, worker
from feedline.producer.pipe import Changed, Pipe, Ready
from feedline.producer.pipeline import Pipeline


def main(parent: int, control_fd: int, arena_fd: int, source: list[str] | int) -> None:
    children.die_with_parent(parent)
    pipe = Pipe(socket.socket(fileno=control_fd), Ready)
    os.set_inheritable(control_fd, False)
    before = _unshareable()
    streams = worker.load(source, pipe)
    # Threads don't survive a fork, and an open file's offset would be shared.
    can_fork = sys.platform == "linux" and _unshareable() <= before
    gc.freeze()  # Or each worker's collector would copy every page that holds an object.
    signals, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    numbers: dict[int, int] = {}
    while True:
        readable = select.select([pipe.socket, signals], [], [])[0]
        if signals in readable:
            signals.recv(4096)
            _reap(numbers, pipe)
        if pipe.socket in readable:
            try:
                request, fds, _, _ = socket.recv_fds(pipe.socket, 4, 2)
            except OSError:
                request = b""
            if not request:
                os.killpg(0, signal.SIGKILL)
            sys.stdout.flush()
            zygote, pid = os.getpid(), os.fork()
            if not pid:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for sock in (pipe.socket, signals, signal_writer):
                    sock.close()
                _become_worker(streams if can_fork else None, zygote, fds[0], fds[1], arena_fd, source)
            numbers[pid] = int.from_bytes(request, "little")
            pipe.send(Changed(numbers[pid], pid, "running"))
            for fd in fds:
                os.close(fd)


def _unshareable() -> set[str]:
    """This process's threads, and its open files that have a position."""
    found = {f"thread {thread.ident}" for thread in threading.enumerate()}
    with suppress(OSError):
        found |= {f"task {task}" for task in os.listdir("/proc/self/task")}
    for fd in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(fd))
            ours = sys.platform == "linux" and "memfd:feedline" in os.readlink(f"/dev/fd/{fd}")
            if not (stat.S_ISDIR(status.st_mode) or ours):
                found.add(f"descriptor {fd}")
    return found


def _reap(numbers: dict[int, int], pipe: Pipe) -> None:
    for pid in list(numbers):
        changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            continue
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            pipe.send(Changed(numbers[pid], pid, "stopped" if os.WIFSTOPPED(status) else "running"))
        else:
            pipe.send(Changed(numbers.pop(pid), pid, children.how_it_ended(os.waitstatus_to_exitcode(status))))


def _become_worker(
    streams: dict[str, Pipeline] | None,
    parent: int,
    pipe_fd: int,
    board_fd: int,
    arena_fd: int,
    source: list[str] | int,
) -> NoReturn:
    try:
        if streams is not None:
            worker.main(parent, pipe_fd, board_fd, arena_fd, source, streams)
            os._exit(0)
        for fd in (pipe_fd, board_fd):
            os.set_inheritable(fd, True)
        fds = {"pipe_fd": pipe_fd, "board_fd": board_fd, "arena_fd": arena_fd}
        os.execv(sys.executable, children.command(worker.__name__, parent=parent, source=source, **fds))
    except SystemExit as error:
        os._exit(error.code if isinstance(error.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
