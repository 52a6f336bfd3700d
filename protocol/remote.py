"""A client's calls to the broker's store: sent by a thread, and sent again on each new channel until answered."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from feedline.protocol import calls as c
from feedline.protocol.address import Address
from feedline.protocol.arena import Door, attach
from feedline.protocol.buffers import BufferPool
from feedline.protocol.channel import Channel, Letter
from feedline.protocol.errors import FeedlineError, ProtocolError, Timeout, UsageError
from feedline.protocol.holder import shares_memory
from feedline.protocol.keys import key_path, random_id
from feedline.protocol.limits import FETCH_SILENCE_S, TICK_S
from feedline.protocol.link import DataClient, Loop, LoopThread
from feedline.protocol.memory import memory_limit
from feedline.protocol.messages import Decoder, Message, Refused, StoreAt, StoreHello
from feedline.protocol.seal import new_ticket
from feedline.protocol.stock import Parcel, Stock
from feedline.protocol.table import Table
from feedline.protocol.uplink import Uplink, Wait

_decode_answer = Decoder(c.Answer)
_BYTE = np.dtype(np.uint8)
_MOST_POSTED = 32  # Writes that the store has been sent and hasn't answered.
_OPENING = 0  # The number of each channel's first call.


@dataclass(eq=False)
class Call:
    message: Message
    parcel: Parcel | None = None
    rows: int = 0
    pending: c.Pending | None = None
    answer: Any = None
    table: Table | None = None  # That came with the answer. It is private.


class Client:
    """What a Remote asks of its owner, on its own thread and with its lock held."""

    def opening(self) -> Message:
        raise NotImplementedError

    def opened(self, answer: Any) -> None:
        """On each new channel, before the calls that have no answer are sent again."""

    def answered(self, call: Call) -> None:
        pass

    def idle(self) -> None:
        """No write is on its way, so this is the time to send what has gathered."""


class Remote:
    """Use it with `lock` held."""

    decode = Decoder(StoreAt | Refused)

    def __init__(self, who: str, broker: Address, timeout: float | None, client: Client) -> None:
        self._who, self._broker, self.timeout, self._client = who, broker, timeout, client
        self._key_file, self._pid = key_path(), os.getpid()
        self.lock = threading.RLock()
        self._news = threading.Condition(self.lock)
        self.outbox: list[Message] = []
        self.writes: dict[int, Call] = {}  # With no answer yet, by number.
        self._reads: dict[int, Call] = {}
        self._unposted: deque[int] = deque()
        self._withdrawn: list[int] = []
        self._numbers = count(1)
        self.stock = Stock(random_id(), 2 * memory_limit())
        self._pool = BufferPool()
        self.error: FeedlineError | None = None  # It lasts.
        self.opened: Any = None  # The latest answer to the opening call.
        self._opening: Call | None = None
        self._hellos = self._progress = 0
        self._channel: Channel | None = None
        self._link: DataClient | None = None
        self._uplink: Uplink | None = None
        self._heard_at, self._patience_s, self._trouble = 0.0, FETCH_SILENCE_S, ""
        self._thread_id = 0
        self.timeouts: weakref.WeakSet[BaseException] = weakref.WeakSet()  # Those that it has raised.

    def start(self) -> None:
        self._thread = LoopThread("feedline-client", self._set_up, self._notify)

    @property
    def forked(self) -> bool:
        """A forked child has no thread, and must leave the sockets alone."""
        return os.getpid() != self._pid

    @property
    def on_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def send(self, message: Message, table: Table | None = None) -> Call:
        call = Call(message, self.stock.pack(table), table.rows) if table else Call(message)
        number = next(self._numbers)
        (self._reads if isinstance(message, c.Read) else self.writes)[number] = call
        self._unposted.append(number)
        self.wake()
        return call

    def wake(self) -> None:
        self._thread.loop.wake()

    def result(self, call: Call) -> Any:
        self.wait(lambda: call.answer is not None, call)
        if isinstance(call.answer, Refused):
            raise call.answer.error()
        return call.answer

    def cancel(self, call: Call) -> None:
        """Give up a read, so that it doesn't stand in the way of later ones."""
        for number in [number for number, other in self._reads.items() if other is call]:
            del self._reads[number]
            self._withdrawn.append(number)
            self.wake()

    def check(self) -> None:
        if error := self.error or self._thread.error:
            raise error

    def wait(self, done: Callable[[], object], call: Call | None = None, timeout: float | None = None) -> None:
        """Until `done()`. The reason given is that of `call`, or else of the oldest write."""
        wait, timeout = None, timeout or self.timeout
        while not done():
            self.check()
            wait = wait or Wait(self._who, timeout)
            waiting = self._opening or call or next(iter(self.writes.values()), None)
            pending = waiting.pending if waiting else None
            if pending and pending.failing:
                raise FeedlineError(f"{self._who}: {pending.reason}")
            trouble = (self._uplink.trouble if self._uplink else None) or self._trouble
            try:
                wait.check(trouble or (pending.reason if pending else "the broker's answer"), self._progress)
            except Timeout as error:
                self.timeouts.add(error)
                raise
            self._news.wait(min(TICK_S, timeout or TICK_S))

    def close(self) -> None:
        """Without the lock."""
        self.error = UsageError(f"{self._who} is closed")
        if not self.forked:
            self._thread.close()

    # The rest runs on the thread.

    def _set_up(self, loop: Loop) -> Callable[[], None]:
        self._loop, self._thread_id = loop, threading.get_ident()
        self._door: Door | None = None
        uplink = self._uplink = Uplink(loop, self._broker, self._key_file, self, self.lock)
        loop.on_tick.append(self._tick)
        loop.after_round.append(self._work)

        def tear_down() -> None:
            uplink.close()
            self._hang_up()
            if self._door:
                self._door.close()
            self.stock.close()

        return tear_down

    def _notify(self) -> None:
        with self._news:
            self._news.notify_all()

    def greet(self) -> None:
        self._hang_up()
        self._hellos += 1
        self.outbox.append(StoreHello(self._hellos))

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        self._link = self._channel = self._opening = None
        for call in (*self.writes.values(), *self._reads.values()):
            call.pending = None

    def handle(self, message: StoreAt | Refused) -> None:
        assert self._uplink
        if isinstance(message, Refused):
            raise message.error()
        if message.number != self._hellos or self.error:
            return
        self._hang_up()
        key, self._address = self._uplink.key, Address(self._uplink.numeric.host, message.port)
        channel = self._channel = Channel(key, message.holder, message.salt, _decode_answer, self._room, at_store=False)
        with suppress(TimeoutError):
            channel.theirs = attach(message.holder, key) if shares_memory() else None
        if channel.theirs:
            # One for all channels: a forked child would keep a closed one's name from being bound again.
            self._door = self._door or Door(self._loop, self.stock.holder, self.stock.fd, key)
            channel.offered = self.stock.holder
        self._link = DataClient(self._loop, self._address, new_ticket(key, message.holder), self._on_readable)
        self._opening, self._heard_at = Call(self._client.opening()), self._loop.now
        channel.post(_OPENING, self._opening.message)

    def _room(self, size: int) -> Parcel:
        return Parcel(self._pool.empty((size,), _BYTE))

    def _on_readable(self) -> None:
        link, channel = self._link, self._channel
        assert link and channel
        try:
            for frames in link.received():
                self._heard_at, self._trouble = self._loop.now, ""
                letters = [self._private(letter, channel) for letter in channel.take(frames[-1].buffer)]
                with self._news:
                    self._progress += len(frames[-1]) > 2**16  # A piece.
                    for letter in letters:
                        self._take(letter)
                    self._news.notify_all()
        except ProtocolError as error:
            self._start_over(f"sent a bad frame ({error})")

    def _private(self, letter: Letter, channel: Channel) -> Letter:
        if not (letter.parcel and letter.parcel.place and channel.theirs):
            return letter
        copy = self._room(letter.parcel.size)
        copy.memory[:] = letter.parcel.memory
        if not channel.theirs.holds(letter.parcel.place):
            raise ProtocolError("a chunk was gone before it had been read")
        return letter._replace(parcel=copy)

    def _take(self, letter: Letter) -> None:
        number, answer = letter.number, letter.message
        call = self._opening if number == _OPENING else self.writes.get(number) or self._reads.get(number)
        if number == _OPENING and isinstance(answer, Refused):
            self.error = self.error or answer.error()
        elif call and isinstance(answer, c.Pending):
            call.pending = answer
        elif call and number == _OPENING:
            self._client.opened(answer)
            self._opening, self.opened, self._unposted = None, answer, deque([*self._reads, *self.writes])
        elif call:
            call.table = letter.parcel and letter.parcel.table()
            call.answer, call.parcel = answer, None
            self._progress += 1
            self._reads.pop(number, None)
            self.writes.pop(number, None)
            self._client.answered(call)

    def _start_over(self, problem: str) -> None:
        self._trouble = f"the broker's store at {self._address}, which {problem}. Its --store-port must be open too"
        with self.lock:
            self.greet()

    def _tick(self) -> None:
        if self._channel and (self._opening or self.writes or self._reads):
            if self._loop.now - self._heard_at > self._patience_s and not self.error:
                self._patience_s *= 2
                self._start_over("doesn't answer")
        else:
            self._heard_at, self._patience_s = self._loop.now, FETCH_SILENCE_S
        if self._channel:
            self._channel.tick()
        with self.lock:
            self.stock.trim()

    def _work(self) -> None:
        assert self._uplink
        self._uplink.flush()
        if not (self._channel and self._link):
            return
        with self.lock:
            if not (self._opening or self.error):
                while self._withdrawn:
                    self._channel.post(self._withdrawn.pop(), c.Withdraw())
                if not self.writes:
                    self._client.idle()
                posted = len(self.writes) - len(self._unposted)
                for _ in range(min(len(self._unposted), _MOST_POSTED - posted)):
                    number = self._unposted.popleft()
                    if call := self.writes.get(number) or self._reads.get(number):
                        self._channel.post(number, call.message, call.parcel)
        for frame in self._channel.frames():
            self._link.send(frame)
