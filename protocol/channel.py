"""Numbered letters between a client and the broker's store, each with a chunk or none. No sockets.

Both ends are alike. A small chunk travels in its letter. A large one is read from the sender's arena if the other end
maps that, and otherwise follows in sealed pieces, a few at a time.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw, Struct

from feedline.protocol.arena import ArenaReader
from feedline.protocol.buffers import BufferPool
from feedline.protocol.chunk import ALIGNMENT
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import ProtocolError
from feedline.protocol.keys import Key
from feedline.protocol.limits import MIB
from feedline.protocol.memory import STAMP
from feedline.protocol.messages import Decoder, Message, Place, encode
from feedline.protocol.order import Count
from feedline.protocol.seal import INLINE_BYTES, SALT_BYTES, Seal
from feedline.protocol.stock import Parcel

# In the clear, and covered by the seal: 0 where a fetch has its holder, the salt, the frame's number, and its kind.
HEAD = struct.Struct(f"<Q{SALT_BYTES}sQ?")
_PIECE_BYTES = MIB
_PIECES_IN_FLIGHT = 16
_LETTERS_IN_A_FRAME = 128


class _Letter(Struct, array_like=True):
    number: Count
    message: Raw
    size: Count = 0  # Of its chunk without the stamp.
    inline: bytes = b""
    place: Place | None = None


class _Frame(Struct, array_like=True):
    received: Count  # Frames so far.
    letters: list[_Letter]
    holder: Count = 0  # The sender's arena, if it is worth trying to map.
    maps: bool = False  # Whether the sender maps the receiver's.


class Letter(NamedTuple):
    number: int
    message: Any
    parcel: Parcel | None = None


_decode_frame = Decoder(_Frame)


class Channel:
    def __init__(
        self, key: Key, store: int, salt: bytes, decode: Decoder, room: Callable[[int], Parcel], *, at_store: bool
    ) -> None:
        """`room` gives the memory for a chunk that comes over the network."""
        ways = ("answer", "call") if at_store else ("call", "answer")
        self._outgoing, self._incoming = (Seal(key, way, store, salt) for way in ways)
        self._salt, self._decode, self._room = salt, decode, room
        self.offered = self.their_holder = 0  # The arena that each end asks the other to map.
        self.theirs: ArenaReader | None = None
        self._they_map = False
        self._pool = BufferPool()
        self._letters: deque[Letter] = deque()
        self._unsent: deque[Array] = deque()  # Pieces.
        self._flying: deque[int] = deque()  # The numbers of pieces' frames that haven't been acknowledged.
        self._lent: deque[tuple[int, Parcel]] = deque()  # Until the frame with that number has been.
        self._filling: tuple[Letter, int] | None = None  # With the bytes that have come.
        self._sent = self._received = self._acknowledged = 0
        self._owed = False  # Whether to send a frame even with no letters.

    def post(self, number: int, message: Message, parcel: Parcel | None = None) -> None:
        self._letters.append(Letter(number, message, parcel))

    def tick(self) -> None:
        self._owed |= self._acknowledged < self._received

    def frames(self) -> Iterator[Array]:
        while True:
            while self._unsent and len(self._flying) < _PIECES_IN_FLIGHT:
                self._flying.append(self._sent)
                yield self._sealed(self._unsent.popleft().data, piece=True)
            letters: list[_Letter] = []
            while self._letters and not self._unsent and len(letters) < _LETTERS_IN_A_FRAME:
                letters.append(self._wrapped(*self._letters.popleft()))
            if not (letters or self._owed):
                return
            self._owed, self._acknowledged = False, self._received
            frame = _Frame(self._received, letters, self.offered, self.theirs is not None)
            yield self._sealed(encode(frame), piece=False)

    def _sealed(self, content: Any, *, piece: bool) -> Array:
        self._sent += 1
        return self._outgoing.seal(HEAD.pack(0, self._salt, self._sent - 1, piece), content, self._pool.empty)

    def _wrapped(self, number: int, message: Message, parcel: Parcel | None) -> _Letter:
        letter = _Letter(number, Raw(encode(message)))
        if parcel:
            content = parcel.memory[STAMP.size :]
            letter.size = len(content)
            if letter.size <= INLINE_BYTES:
                letter.inline = content.tobytes()
            elif self._they_map and parcel.place:
                letter.place = parcel.place
                self._lent.append((self._sent, parcel))
            else:
                self._unsent += [content[at : at + _PIECE_BYTES] for at in range(0, letter.size, _PIECE_BYTES)]
        return letter

    def take(self, data: memoryview) -> list[Letter]:
        """The letters that this frame completes. A parcel that lies in the sender's arena is only borrowed."""
        if len(data) < HEAD.size:
            raise ProtocolError("a frame is too short")
        _, _, number, piece = HEAD.unpack_from(data)
        if number != self._received:
            raise ProtocolError("a frame is missing")
        if piece:
            letters = self._fill(data)
        else:
            frame: _Frame = _decode_frame(self._incoming.open(data, HEAD.size))
            self.their_holder, self._they_map = frame.holder, frame.maps
            while self._flying and self._flying[0] < frame.received:
                self._flying.popleft()
            while self._lent and self._lent[0][0] < frame.received:
                self._lent.popleft()
            letters = [whole for letter in frame.letters if (whole := self._unwrapped(letter))]
        self._received += 1
        return letters

    def _unwrapped(self, letter: _Letter) -> Letter | None:
        size, message = letter.size + STAMP.size, self._decode(letter.message)
        if self._filling or (letter.size and size < ALIGNMENT):
            raise ProtocolError("a letter came in the middle of a chunk, or its chunk is too short")
        if not letter.size:
            return Letter(letter.number, message)
        if letter.place:
            if not (self.theirs and self.theirs.holds(letter.place)):
                raise ProtocolError("a letter's chunk isn't in a mapped arena")
            memory = self.theirs.bytes_at(letter.place)
            return Letter(letter.number, message, Parcel(memory, letter.place))
        parcel = self._room(size)
        if not letter.inline:
            self._filling = Letter(letter.number, message, parcel), STAMP.size
            return None
        if len(letter.inline) != letter.size:
            raise ProtocolError("a letter's chunk doesn't have the size that it says")
        parcel.memory[STAMP.size :] = np.frombuffer(letter.inline, np.uint8)
        return Letter(letter.number, message, parcel)

    def _fill(self, data: memoryview) -> list[Letter]:
        if self._filling is None:
            raise ProtocolError("a piece belongs to no chunk")
        letter, filled = self._filling
        assert letter.parcel
        into = letter.parcel.memory[filled : filled + _PIECE_BYTES]
        self._incoming.open(data, HEAD.size, into=into.data)
        filled += len(into)
        self._filling = (letter, filled) if filled < letter.parcel.size else None
        self._owed |= self._received - self._acknowledged >= _PIECES_IN_FLIGHT // 4
        return [] if self._filling else [letter]
