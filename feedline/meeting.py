"""Where the ranks of one host find each other, to share what is behind `fl.load`. Linux only.

Every rank holds the meeting's door, the cluster's listener and key, and the roll of begun epochs. So any rank can admit
a newcomer, any can run the cluster, and any can leave. The names are abstract sockets, which vanish with their holders.
"""

from __future__ import annotations

import errno
import hashlib
import mmap
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from feedline.consumer.feed import Feed
from feedline.consumer.ranks import Ranks, launched_job
from feedline.private_cluster import PrivateCluster
from feedline.protocol.address import LOCAL, Address, listen
from feedline.protocol.errors import FeedlineError
from feedline.protocol.keys import Key
from feedline.protocol.limits import FIRST_NOTICE_S, TICK_S
from feedline.protocol.memory import shared_file
from feedline.protocol.stream import StreamInfo
from feedline.protocol.uplink import Wait

_CREDENTIALS = struct.Struct("iII")
_ROLL_POLL_S = 0.005
_open: weakref.WeakSet[Meeting] = weakref.WeakSet()
# For each outline of a pipeline, the loads so far. One that ended no epoch may have been this rank's alone, so it
# leaves its digest here, and the next load of the same pipeline takes its number.
_loads: dict[bytes, list[bytes | None]] = {}


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(ascii(facts).encode()).digest()


class Meeting:
    """The ranks' n-th loads of pipelines with one outline meet."""

    def __init__(self, info: StreamInfo, ranks: Ranks, timeout: float | None) -> None:
        self._ranks, self._pid = ranks, os.getpid()
        parts = [(part.order, sorted(part.details.items())) for part in info.parts]
        self._digest = _digest(parts, info.order, info.batch_size, info.pad)
        outline = _digest([part.label for part in info.parts], info.order.length, ranks.size)
        self._loads = _loads.setdefault(outline, [])
        if self._digest not in self._loads:
            self._loads.append(self._digest)
        self._number = self._loads.index(self._digest)
        self._loads[self._number] = None
        launch = launched_job(default=str(os.getppid()))
        self._name = f"\0feedline-{_digest(os.geteuid(), launch, outline, self._number).hex()}"
        self._welcome, fds = self._enter(Wait("fl.load", timeout))
        self._door, self.listener = socket.socket(fileno=fds[0]), socket.socket(fileno=fds[1])
        self._door.setblocking(False)
        self._roll_fd = fds[2]
        self._roll = memoryview(mmap.mmap(self._roll_fd, 0)).cast("q")  # By rank: its latest epoch, plus 1.
        self.key, self.same_pipeline = Key(self._welcome[:32]), self._welcome[32:] == self._digest
        self._ended_an_epoch = self._closed = False
        self._wake, self._waker = socket.socketpair()
        self._seat: socket.socket | None = None
        self._cluster: PrivateCluster | None = None
        self._offer: tuple[Callable[[], PrivateCluster], Callable[[FeedlineError], None]] | None = None
        _open.add(self)
        self._thread = threading.Thread(target=self._attend, name="feedline-meeting", daemon=True)
        self._thread.start()

    def _enter(self, wait: Wait) -> tuple[bytes, list[int]]:
        while not (door := _claim(self._name)):
            with socket.socket(socket.AF_UNIX) as knock, suppress(ConnectionError, TimeoutError, BlockingIOError):
                knock.settimeout(FIRST_NOTICE_S)
                knock.connect(self._name)
                if not _is_ours(knock):
                    raise FeedlineError("another user holds this launch's meeting place. Pass rank= and world_size=.")
                welcome, fds, _, _ = socket.recv_fds(knock, 64, 3)
                for fd in fds:
                    os.set_inheritable(fd, False)
                if welcome:
                    return welcome, fds
            wait.check("another rank on this host to answer")
            time.sleep(_ROLL_POLL_S)
        door.listen(socket.SOMAXCONN)
        fds = [door.detach(), listen(Address(LOCAL, 0)).detach(), shared_file(8 * self._ranks.size)]
        return Key().secret + self._digest, fds

    def offer(self, start: Callable[[], PrivateCluster], fail: Callable[[FeedlineError], None]) -> None:
        """Run the cluster whenever no other rank does."""
        self._offer = start, fail
        self._waker.send(b"!")

    def _attend(self) -> None:
        poll = select.poll()
        for sock in (self._door, self._wake):
            poll.register(sock, select.POLLIN)
        while not self._closed:
            if self._wake.fileno() in dict(poll.poll(1000 * TICK_S)):
                self._wake.recv(16)
            with suppress(OSError), self._door.accept()[0] as guest:  # Another rank may have been quicker.
                if _is_ours(guest):
                    fds = [self._door.fileno(), self.listener.fileno(), self._roll_fd]
                    socket.send_fds(guest, [self._welcome], fds)
            if self._offer and not self._closed:
                self._serve_if_nobody_does(*self._offer)
        self._stop_serving()
        self._let_go()

    def _serve_if_nobody_does(self, start: Callable[[], PrivateCluster], fail: Callable[[FeedlineError], None]) -> None:
        try:
            if self._cluster and self._cluster.error:
                raise self._cluster.error
            if not self._seat and (seat := _claim(f"{self._name}-serves")):
                self._seat = seat
                self._cluster = start()
        except Exception as error:  # The next rank takes its turn, and finds the error too.
            self._offer = None
            self._stop_serving()
            fail(error if isinstance(error, FeedlineError) else FeedlineError(f"can't start the workers: {error}"))

    def _stop_serving(self) -> None:
        for held in (self._cluster, self._seat):
            if held:
                held.close()
        self._cluster = self._seat = None

    def begin(self, epoch: int) -> None:
        self._roll[self._ranks.rank] = max(self._roll[self._ranks.rank], epoch + 1)

    def ranks_behind(self, epoch: int) -> list[int] | None:
        rank, here, roll = self._ranks.rank, self._ranks.on_this_host, self._roll.tolist()
        if sum(begun > epoch for begun in roll) >= here:
            self._ended_an_epoch = True
            return None
        first = rank - rank % here
        return [first + n for n, begun in enumerate(roll[first : first + here]) if begun <= epoch][:8]

    def _let_go(self) -> None:
        _open.discard(self)
        for sock in (self._door, self.listener, self._seat, self._wake, self._waker):
            if sock:
                sock.close()
        os.close(self._roll_fd)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        with suppress(OSError):
            self._waker.send(b"!")
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if not self._ended_an_epoch:
            self._loads[self._number] = self._digest


class RollCall:
    """A feed whose epochs end only once the meeting's ranks have all begun them."""

    def __init__(self, feed: Feed, meeting: Meeting) -> None:
        self._feed, self._meeting = feed, meeting
        self._held = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._feed, name)

    def begin(self, epoch: int, step: int | None) -> None:
        self._meeting.begin(epoch)
        self._feed.begin(epoch, step)
        self._held = False

    def ranks_behind(self, epoch: int) -> list[int] | None:
        behind = self._meeting.ranks_behind(epoch)
        self._held = behind is not None
        return behind

    def wait(self, seconds: float) -> None:
        if self._held:
            time.sleep(min(seconds, _ROLL_POLL_S))
        else:
            self._feed.wait(seconds)


def _claim(name: str) -> socket.socket | None:
    """None if another process has the name."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(name)
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return sock


def _is_ours(sock: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _leave_all() -> None:
    """A forked child has no thread to answer the door, so it must not keep the names alive."""
    for meeting in list(_open):
        meeting._let_go()


os.register_at_fork(after_in_child=_leave_all)
